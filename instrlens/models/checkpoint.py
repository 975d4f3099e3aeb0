"""Find the files that a model's name stands for, in a folder or on the hub."""

import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from instrlens.errors import InputError, InstrlensError, ModelError

CONFIG = "config.json"
ADAPTER_CONFIG = "adapter_config.json"
_WEIGHTS = (
    "model.safetensors model.safetensors.index.json pytorch_model.bin pytorch_model.bin.index.json".split()
)
_VOCABULARIES = (
    "tokenizer.json tokenizer.model vocab.json vocab.txt spiece.model sentencepiece.bpe.model tekken.json"
).split()


@dataclass(frozen=True)
class Location:
    """A folder, or a hub repository at a revision."""

    name: str
    revision: str | None = None

    @property
    def is_folder(self) -> bool:
        """Whether the name is a path, even one with nothing at it."""
        return os.path.exists(self.name) or Path(self.name).is_absolute() or self.name.startswith(".")

    def file(self, filename: str) -> Path:
        """The path of the file `filename`, which is downloaded if it is on the hub."""
        from huggingface_hub import hf_hub_download

        if self.is_folder:
            return Path(self.name, filename)
        return Path(hf_hub_download(self.name, filename, revision=self.revision))

    def has(self, filename: str) -> bool:
        """Whether the file `filename` is here."""
        from huggingface_hub.errors import EntryNotFoundError

        try:
            return self.file(filename).is_file()
        except EntryNotFoundError:
            return False


@dataclass(frozen=True)
class Checkpoint:
    """What the user named, and where its full weights are: elsewhere, if it holds only an adapter."""

    given: Location
    base: Location
    has_adapter: bool

    def commit(self) -> str | None:
        """The hub commit of what the user named, or None for a folder."""
        if self.given.is_folder:
            return None
        return self.given.file(ADAPTER_CONFIG if self.has_adapter else CONFIG).parent.name

    def tokenizer(self) -> Location:
        """Where the tokenizer is. Given no files, transformers would make an empty one."""
        for location in (self.given, self.base):
            if any(map(location.has, _VOCABULARIES)):
                return location
        raise refusal(
            self.given.name,
            "it has no tokenizer files, such as tokenizer.json. Add them with tokenizer.save_pretrained(folder).",
        )


def find_checkpoint(name: str | os.PathLike[str], revision: str | None = None) -> Checkpoint:
    """The checkpoint of the hub id or folder `name`, at `revision` if it is on the hub."""
    given = Location(os.path.expanduser(name), revision)
    if given.is_folder or not isinstance(name, str):
        if not any(os.path.isfile(Path(given.name, config)) for config in (CONFIG, ADAPTER_CONFIG)):
            raise InputError(
                f"{name} is not a folder with a config.json or adapter_config.json. "
                "Give a save_pretrained folder or hub id."
            )
        if revision is not None:
            raise InputError(f"{name} is a folder, which has no revisions. Leave out revision.")
    with load_errors(given.name):
        if not given.has(ADAPTER_CONFIG):
            return Checkpoint(given, given, has_adapter=False)
        # As in transformers, an adapter on the hub always goes on the base that it names.
        beside_weights = given.is_folder and given.has(CONFIG) and any(map(given.has, _WEIGHTS))
        return Checkpoint(given, given if beside_weights else _named_base(given), has_adapter=True)


def _named_base(adapter: Location) -> Location:
    settings = json.loads(adapter.file(ADAPTER_CONFIG).read_text(encoding="utf-8"))
    fix = "Set base_model_name_or_path in its adapter_config.json to the full model's hub id or folder."
    if not settings.get("base_model_name_or_path"):
        raise refusal(adapter.name, f"its adapter names no base model. {fix}")
    base = Location(os.path.expanduser(settings["base_model_name_or_path"]), settings.get("revision"))
    with load_errors(f"{base.name}, the base of {adapter.name}"):
        if base.has(ADAPTER_CONFIG):
            raise refusal(adapter.name, f"its base, {base.name}, holds an adapter too. {fix}")
        if not base.file(CONFIG).is_file():
            raise refusal(adapter.name, f"its base, {base.name}, is not a folder with a config.json. {fix}")
    return base


def refusal(name: str, reason: str) -> ModelError:
    """The error for the model `name`. `reason` gives the cause and what to change."""
    return ModelError(f"Can't load {name!r}: {reason}")


def summary(error: Exception) -> str:
    """The start of what `error` says, on one line."""
    return " ".join(str(error).split())[:300] or type(error).__name__


@contextmanager
def load_errors(name: str) -> Iterator[None]:
    """Turn a library's failure to load the model `name` into a `ModelError`."""
    try:
        yield
    except InstrlensError:
        raise
    except Exception as error:  # The errors come from many libraries and share no base.
        cause = summary(error)
        if _is_from_hub(error):
            cause += "\nCheck the hub id or folder, and the connection; a gated model needs `hf auth login`."
        raise refusal(name, cause) from error


def _is_from_hub(error: BaseException | None) -> bool:
    from huggingface_hub.errors import HfHubHTTPError, HFValidationError, LocalEntryNotFoundError

    if error is None:
        return False
    kinds = (HfHubHTTPError, HFValidationError, LocalEntryNotFoundError)
    return isinstance(error, kinds) or _is_from_hub(error.__cause__)
