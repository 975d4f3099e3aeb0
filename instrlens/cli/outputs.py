"""Where a command may write, and how it keeps the work of a run that stops early.

A command replaces a file only if instrlens wrote it, and it is of the kind that the command writes. So no list of
inputs is needed. A new file harms nothing, unless a model would then load differently.
"""

import json
import os
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from fnmatch import fnmatchcase
from glob import escape, glob
from itertools import permutations, product
from pathlib import Path
from typing import Any

from instrlens.cli.flags import with_flags
from instrlens.errors import InputError

PARTIAL = "partial"
# What transformers and peft read from a model's folder if it is there.
_LOADED_NAMES = """
    config.json config.*.json generation_config.json custom_generate quantize_config.json sentence_bert_config.json
    model.safetensors model.safetensors.index.json model-*-of-*.safetensors pytorch_model*.bin*
    adapter_config.json adapter_model.*
    tokenizer.json tokenizer.*.json tokenizer_config.json special_tokens_map.json added_tokens.json tekken.json
    vocab.json vocab.txt merges.txt *.model tokenizer.model.* *.tiktoken
    chat_template.jinja chat_template.json additional_chat_templates *processor_config.json
""".split()


def labelled(path: Path, label: str) -> Path:
    """The name beside `path` for work that is not finished, such as r.partial.json."""
    return path.parent / f"{path.stem}.{label}{path.suffix}"


def check_outputs(
    out: Path | None,
    html: Path | None,
    *,
    formats: Collection[str],
    models: Sequence[str] = (),
    labels: Sequence[str] = (PARTIAL,),
    checkpoint: Path | None = None,
    junit: Path | None = None,
    method: Path | None = None,
) -> None:
    """Refuse, before any work, an output that can't be written or that would do harm.

    Each path is None if its flag was not given. `formats` are those that the command writes to `out`, `models` are the
    hub ids and folders that it loads, and `labels` are those under which it may keep unfinished work beside a file.
    """
    from instrlens.results import JUNIT, PAGE, check_writable, format_of
    from instrlens.steering import METHOD

    paths = {}
    for flag, given, kinds in (
        ("--out", out, formats),
        ("--html", html, [PAGE]),
        ("--junit", junit, [JUNIT]),
        ("--save-method", method, [METHOD]),
    ):
        if given is None:
            continue
        beside = {f"The file for {label} work beside {flag}": labelled(given, label) for label in labels}
        for name, path in ({flag: given} | beside).items():
            check_writable(path)
            if _real(path).exists() and format_of(_real(path)) not in kinds:
                raise InputError(
                    f"{name} is {path}, and would replace a file that this command didn't write. "
                    "Choose another path, or move that file."
                )
            paths[name] = path
    if checkpoint is not None:
        check_writable(checkpoint / "step.json")
        paths["A file of --checkpoint"] = checkpoint / "step.json"
    for (name, path), model in product(paths.items(), models):
        if harm := _harm_to_model(path, model):
            raise InputError(f"{name} is {path}, and {harm}. Choose another path.")
    for (name, path), (other_name, other) in permutations(paths.items(), 2):
        if _real(path) == _real(other):
            raise InputError(f"{name} and {other_name} name the same file. Give two different files.")
        if _real(path) in _real(other).parents:
            raise InputError(f"{name} is the file {path}, which {other_name} needs as a folder. Change one.")


def report(result: Any, out: Path | None, html: Path | None) -> None:
    """Save a result and print it. Saving comes first, since a stopped run may have nowhere left to print."""
    savers = {path: save for path, save in ((out, result.save), (html, result.save_html)) if path is not None}
    try:
        for path, save in savers.items():
            save(path)
    finally:
        print(with_flags(result.summary()))
    for path in savers:
        print(f"Wrote {path}")


def saving_partial(out: Path | None, html: Path | None) -> AbstractContextManager[None]:
    """If a `with` block stops early, report the result that it has so far, under names that say so."""
    out, html = (path and labelled(path, PARTIAL) for path in (out, html))
    return saving_work(lambda result: report(result, out, html))


@contextmanager
def saving_work(save: Callable[[Any], None]) -> Iterator[None]:
    """If Ctrl-C or an error ends a `with` block, call `save` on the work that it holds as its `result`."""
    try:
        yield
    except (Exception, KeyboardInterrupt) as error:
        work = vars(error).get("result")
        if work is not None:
            # Else the message would point to an attribute, which a command's user can't see.
            vars(error)["result"] = None
            save(work)
        raise


def _harm_to_model(path: Path, model: str) -> str | None:
    """What a file at `path` would do to the hub id or folder `model`, as the rest of a sentence, or None."""
    if not os.path.exists(os.path.expanduser(model)) and _real(path).is_relative_to(_real(model)):
        return f"would be found in place of the model {model} when that is loaded"
    for folder in _folders(model):
        for place in (_real(path.parent) / path.name, _real(path)):  # These differ if `path` is a link.
            if folder in place.parents:
                name = place.relative_to(folder).parts[0].lower()
                if any(fnmatchcase(name, pattern) for pattern in _LOADED_NAMES):
                    return f"would change the model in {folder}"
    return None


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
        return [_real(model)]
    snapshots = os.path.join(constants.HF_HUB_CACHE, "models--" + model.replace("/", "--"), "snapshots")
    return [_real(folder) for folder in glob(f"{escape(snapshots)}/*")]


def _real(path: str | Path) -> Path:
    """Where `path` leads, through `~` and any links."""
    return Path(os.path.realpath(os.path.expanduser(path)))
