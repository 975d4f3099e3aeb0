"""Whether writing a file would harm a model that is on this machine. Nothing is downloaded or loaded."""

import json
import os
import re
from contextlib import suppress
from fnmatch import fnmatchcase
from glob import escape, glob
from pathlib import Path

# What transformers and peft read from a model's folder if it is there.
_LOADED_NAMES = """
    config.json config.*.json generation_config.json custom_generate quantize_config.json sentence_bert_config.json
    model.safetensors model.safetensors.index.json model-*-of-*.safetensors pytorch_model*.bin*
    adapter_config.json adapter_model.*
    tokenizer.json tokenizer.*.json tokenizer_config.json special_tokens_map.json added_tokens.json tekken.json
    vocab.json vocab.txt merges.txt *.model tokenizer.model.* *.tiktoken
    chat_template.jinja chat_template.json additional_chat_templates *processor_config.json
""".split()
# The start of a result, a page and a method that instrlens wrote.
_OUR_FILE = re.compile(
    rb'\{"format": "instrlens\.|<!doctype html>.{0,80}(<title>instrlens\.|"generator" content="instrlens")'
    rb'|.{8}\{"__metadata__":.*"format":"instrlens\.',
    re.DOTALL,
)


def harm_to_model(path: Path, model: str) -> str | None:
    """What writing `path` would do to the hub id or folder `model`, as the rest of a sentence, or None."""
    if not os.path.exists(os.path.expanduser(model)) and real_path(path).is_relative_to(real_path(model)):
        return f"would be found in place of the model {model} when that is loaded"
    for folder in _folders(model):
        if _is_linked_from(folder, path) or _changes(folder, path):
            return f"would change the model in {folder}"
    return None


def harm_to_hub_cache(path: Path) -> str | None:
    """The same for any model that the hub's cache holds, whatever name it is loaded by."""
    for place in _places(path):
        for repository in place.parents:
            if repository.name.startswith("models--") and os.path.isdir(repository / "snapshots"):
                parts = place.relative_to(repository).parts
                is_in_snapshot = parts[0] == "snapshots" and len(parts) > 2
                if not is_in_snapshot or _changes(repository.joinpath(*parts[:2]), path):
                    return f"would change the model in {repository}"
    return None


def real_path(path: str | Path) -> Path:
    """Where `path` leads, through `~` and any links."""
    return Path(os.path.realpath(os.path.expanduser(path)))


def is_same_file(one: str | Path, other: str | Path) -> bool:
    """Whether the paths `one` and `other` lead to one file, which need not exist yet."""
    with suppress(OSError):
        return real_path(one).samefile(real_path(other))
    return real_path(one) == real_path(other)


def _folders(model: str) -> list[Path]:
    """The folders that hold a model's files, and those of the base that its adapter names."""
    own = _copies(model)
    bases = []
    for folder in own:
        # Most models have no adapter, and one with a damaged config is refused when it is loaded.
        with suppress(OSError, ValueError, LookupError, TypeError, RecursionError):
            adapter = json.loads((folder / "adapter_config.json").read_bytes())
            bases += _copies(adapter["base_model_name_or_path"])
    return own + bases


def _copies(model: str) -> list[Path]:
    """The folder `model`, or each revision of that hub id that is cached."""
    from huggingface_hub import constants

    if os.path.isdir(os.path.expanduser(model)):
        return [real_path(model)]
    snapshots = os.path.join(constants.HF_HUB_CACHE, "models--" + model.replace("/", "--"), "snapshots")
    return [real_path(folder) for folder in glob(f"{escape(snapshots)}/*")]


def _is_linked_from(folder: Path, path: Path) -> bool:
    """Whether one of a model's files is the file `path` under another name."""
    files = [*folder.glob("*"), *folder.glob("additional_chat_templates/*")]
    return any(is_same_file(file, path) for file in files) and _is_foreign(real_path(path))


def _changes(folder: Path, path: Path) -> bool:
    """Whether `path` is in a model's folder, and would be loaded or would replace a file that came with it."""
    for place in _places(path):
        if folder in place.parents:
            name = place.relative_to(folder).parts[0].lower()
            if _is_foreign(place) or any(fnmatchcase(name, pattern) for pattern in _LOADED_NAMES):
                return True
    return False


def _places(path: Path) -> list[Path]:
    """Where a path's last part lies, and where it leads. They differ if it is a link."""
    return [real_path(path.parent) / path.name, real_path(path)]


def _is_foreign(file: Path) -> bool:
    """Whether a file is there that instrlens didn't write."""
    if not os.path.isfile(file):
        return False
    with suppress(OSError), file.open("rb") as stream:
        return _OUR_FILE.match(stream.read(1_000_000)) is None
    return True
