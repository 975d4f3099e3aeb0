"""Find the files that a model's name stands for, in a folder or on the hub, and read its config and weights."""

import json
import os
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

import huggingface_hub
from huggingface_hub.errors import (
    EntryNotFoundError,
    HfHubHTTPError,
    HFValidationError,
    LocalEntryNotFoundError,
)

from instrlens.errors import InputError, InstrlensError, ModelError
from instrlens.models.loading_bars import clearing_bars
from instrlens.models.quantised import note_unpacked

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel

CONFIG = "config.json"
ADAPTER_CONFIG = "adapter_config.json"
_WEIGHTS = (
    "model.safetensors model.safetensors.index.json pytorch_model.bin pytorch_model.bin.index.json".split()
)
_VOCABULARIES = (
    "tokenizer.json tokenizer.model vocab.json vocab.txt spiece.model sentencepiece.bpe.model tekken.json"
).split()
# What torch.compile and DistributedDataParallel put in the names of a model's weights.
_WRAPPERS = {r"^(?:_orig_mod\.|module\.)+": "", r"\._orig_mod\.": "."}


@dataclass(frozen=True)
class Location:
    """A folder, or a hub repository at a revision, or a GGUF file in either."""

    name: str
    revision: str | None = None

    @property
    def is_folder(self) -> bool:
        """Whether the name is a path, even one with nothing at it."""
        return os.path.exists(self.name) or Path(self.name).is_absolute() or self.name.startswith(".")

    @property
    def is_gguf(self) -> bool:
        """Whether the name is that of a GGUF file. On the hub, that is "owner/repository/file.gguf"."""
        return self.name.lower().endswith(".gguf") and not os.path.isdir(self.name)

    @contextmanager
    def as_arguments(self) -> Iterator[dict[str, Any]]:
        """What names this place to a `from_pretrained` of transformers, within a `with` block.

        transformers prefers the files beside a GGUF file to what that holds, so it is shown the file alone. It gets the
        whole path, since it looks for a bare name in the working directory first.
        """
        if not self.is_gguf:
            yield {"pretrained_model_name_or_path": self.name, "revision": self.revision}
            return
        file = self.gguf_file()
        with _folder_of([file]) as folder:
            yield {"pretrained_model_name_or_path": folder, "gguf_file": os.path.join(folder, file.name)}

    def gguf_file(self) -> Path:
        """The path of the GGUF file that this names, which is downloaded if it is on the hub."""
        if self.is_folder:
            return Path(self.name)
        owner, repository, filename = self.name.split("/", 2)
        return Location(f"{owner}/{repository}", self.revision).file(filename)

    def file(self, filename: str) -> Path:
        """The path of the file `filename`, which is downloaded if it is on the hub."""
        if self.is_folder:
            return Path(self.name, filename)
        return Path(huggingface_hub.hf_hub_download(self.name, filename, revision=self.revision))

    def has(self, filename: str) -> bool:
        """Whether the file `filename` is here."""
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
        if self.given.is_gguf:
            return self.given.gguf_file().parents[self.given.name.count("/") - 2].name
        return self.given.file(ADAPTER_CONFIG if self.has_adapter else CONFIG).parent.name

    def config(self, **settings: Any) -> "PreTrainedConfig":
        """The full model's config, with `settings` changed."""
        from transformers import AutoConfig

        with self.base.as_arguments() as place:
            return AutoConfig.from_pretrained(**place, trust_remote_code=False, **settings)

    def tokenizer(self) -> Location:
        """Where the tokenizer is. Given no files, transformers would make an empty one."""
        for location in (self.given, self.base):
            if location.is_gguf or any(map(location.has, _VOCABULARIES)):
                return location
        raise refusal(
            self.given.name,
            "it has no tokenizer files, such as tokenizer.json. Add them with tokenizer.save_pretrained(folder).",
        )


def find_checkpoint(name: str | os.PathLike[str], revision: str | None = None) -> Checkpoint:
    """The checkpoint of the hub id or folder `name`, at `revision` if it is on the hub."""
    given = Location(os.path.expanduser(name), revision)
    if given.is_gguf:
        _check_gguf(given)
        return Checkpoint(given, given, has_adapter=False)
    if given.is_folder or not isinstance(name, str):
        if not any(os.path.isfile(Path(given.name, config)) for config in (CONFIG, ADAPTER_CONFIG)):
            raise InputError(
                f"{name} is not a folder with a config.json or adapter_config.json. "
                "Give a save_pretrained folder, a hub id or a GGUF file."
            )
        if revision is not None:
            raise InputError(f"{name} is a folder, which has no revisions. Leave out revision.")
    with load_errors(given.name):
        if not given.has(ADAPTER_CONFIG):
            return Checkpoint(given, given, has_adapter=False)
        # As in transformers, an adapter on the hub always goes on the base that it names.
        beside_weights = given.is_folder and given.has(CONFIG) and any(map(given.has, _WEIGHTS))
        return Checkpoint(given, given if beside_weights else _named_base(given), has_adapter=True)


def _check_gguf(given: Location) -> None:
    if not os.path.isfile(given.name) and (given.is_folder or given.name.count("/") < 2):
        raise InputError(
            f'There is no file {given.name}. Name one on the hub as "owner/repository/file.gguf".'
        )
    if given.is_folder and given.revision is not None:
        raise InputError(f"{given.name} is a file, which has no revisions. Leave out revision.")
    if find_spec("gguf") is None:
        raise refusal(
            given.name,
            "it needs the package gguf. Run: pip install 'gguf>=0.17'",
        )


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


def read_weights(model_class: type["PreTrainedModel"], base: Location, **options: Any) -> "PreTrainedModel":
    """A `model_class` with the weights at `base` and no adapter. `options` go to its `from_pretrained`.

    A checkpoint that would leave any weight random is refused.
    """
    options |= {"output_loading_info": True, "ignore_mismatched_sizes": True}
    if base.is_gguf:
        options |= _unpacking()
    with _without_adapter(base) as source, source.as_arguments() as place:
        model, report = model_class.from_pretrained(**place, **options)
        if any(key.startswith("module.") or "_orig_mod." in key for key in report["unexpected_keys"]):
            del model
            model, report = model_class.from_pretrained(**place, key_mapping=_WRAPPERS, **options)
    model.name_or_path = base.name
    missing = sorted(report["missing_keys"])
    unused = sorted(report["unexpected_keys"])
    if report["mismatched_keys"]:
        key, saved, expected = min(report["mismatched_keys"])
        raise refusal(
            base.name,
            f"{key} has the shape {list(saved)} in its files, but its config.json implies {list(expected)}. "
            "Use the config.json that was saved with these weights.",
        )
    if missing:
        instead = f" They hold {unused[0]}, which the model has no place for." if unused else ""
        raise refusal(
            base.name,
            f"its files lack {len(missing)} of the model's weights, such as {missing[0]}, which would be "
            f"random.{instead} Save the whole language model, outside any wrapper, with save_pretrained.",
        )
    # Older checkpoints also hold masks and rotary tables, which transformers now computes.
    if unused := [key for key in unused if key.endswith(".weight")]:
        warnings.warn(
            f"{base.name} holds {len(unused)} weights that the model doesn't use, such as {unused[0]}. "
            "Check that its config.json was saved with them.",
            stacklevel=2,
        )
    if base.is_gguf:
        vars(model.config).pop("quantization_config", None)
        note_unpacked(model, "a GGUF file")
    return model


def _unpacking() -> dict[str, Any]:
    """The options that turn a GGUF file's weights into plain ones. Older versions of transformers always do."""
    import transformers

    settings = getattr(transformers, "GgufConfig", None)
    return {} if settings is None else {"quantization_config": settings(dequantize=True)}


@contextmanager
def _without_adapter(base: Location) -> Iterator[Location]:
    """A place with the weights alone. If transformers sees an adapter, it reports on that and not on them."""
    if not (base.is_folder and base.has(ADAPTER_CONFIG)):
        yield base
        return
    with _folder_of(file for file in Path(base.name).iterdir() if file.name != ADAPTER_CONFIG) as folder:
        yield Location(folder)


@contextmanager
def _folder_of(files: Iterable[Path]) -> Iterator[str]:
    """A passing folder that holds a link to each of these files, and nothing else."""
    with TemporaryDirectory() as folder:
        for file in files:
            Path(folder, file.name).symlink_to(file.resolve())
        yield folder


def refusal(name: str, reason: str) -> ModelError:
    """The error for the model `name`. `reason` gives the cause and what to change."""
    return ModelError(f"Can't load {name!r}: {reason}")


def summary(error: Exception) -> str:
    """The start of what `error` says, on one line."""
    return " ".join(str(error).split())[:300] or type(error).__name__


@contextmanager
def load_errors(name: str) -> Iterator[None]:
    """Turn a library's failure to load the model `name` into a `ModelError`, and clear its bars."""
    try:
        with clearing_bars():
            yield
    except InstrlensError:
        raise
    except Exception as error:  # The errors come from many libraries and share no base.
        cause = summary(error)
        if _is_from_hub(error):
            cause += "\nCheck the hub id or folder, and the connection; a gated model needs `hf auth login`."
        raise refusal(name, cause) from error


def _is_from_hub(error: BaseException | None) -> bool:
    kinds = (HfHubHTTPError, HFValidationError, LocalEntryNotFoundError)
    return error is not None and (isinstance(error, kinds) or _is_from_hub(error.__cause__))
