"""What about a model can change a number, as a JSON value to key stored work by."""

import hashlib
import json
import os
import zlib
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any

import torch

from instrlens.errors import InputError
from instrlens.models.hooks import has_user_hooks
from instrlens.models.lens import Lens
from instrlens.models.load import load_error, settle
from instrlens.results import library_versions
from instrlens.results.store import digest

# The files of a folder that hold weights, a configuration, a tokenizer or a chat template.
_MODEL_FILES = (".safetensors", ".bin", ".json", ".jinja", ".model", ".txt", ".tiktoken")


def of_loaded(lens: Lens) -> list[Any]:
    """A model by its weights, so that one that was fine-tuned or edited never meets stale work."""
    if has_user_hooks(lens.model):
        raise InputError("A checkpoint can't tell what the model's hooks do. Remove them, or the checkpoint.")
    checksum = _crc(lens.model.parameters())
    about = lens._provenance()
    config = getattr(getattr(lens.model, "original_model", None), "config", lens.model.cfg)
    model = [about.model, about.revision, about.dtype, lens.device.type, checksum, repr(config)]
    return [*model, library_versions(), lens.tokenizer.chat_template, sorted(lens._stop_ids())]


def of_buffers(lens: Lens) -> int:
    """A loaded model's tensors that aren't weights, such as its rotary frequencies."""
    return _crc(lens.model.buffers())


def _crc(tensors: Iterable[torch.Tensor]) -> int:
    checksum = 0
    for tensor in tensors:
        if not tensor.is_meta:
            checksum = zlib.crc32(
                tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data, checksum
            )
    return checksum


def of_arithmetic() -> dict[str, str]:
    """The settings in force, if any, that make torch round more coarsely than the model's dtype."""
    found = {
        f"autocast on {kind}": str(torch.get_autocast_dtype(kind))
        for kind in ("cpu", "cuda")
        if torch.is_autocast_enabled(kind)
    }
    try:
        precision = torch.get_float32_matmul_precision()
    except RuntimeError:  # It was set for each backend, in the newer way.
        precision = str(torch.backends.cuda.matmul.fp32_precision)
    return found | ({} if precision == "highest" else {"matmul precision": precision})


def of_tokenizer(lens: Lens) -> list[Any]:
    """All else that decides how a loaded model's prompts are encoded."""
    rules = json.loads(lens.tokenizer.backend_tokenizer.to_str())
    rules |= {"padding": None, "truncation": None}  # These hold the last call's arguments.
    cfg = lens.model.cfg
    return [digest(rules), repr(lens.tokenizer.special_tokens_map), bool(cfg.default_prepend_bos), cfg.n_ctx]


def of_source(
    name: str, *, device: Any = None, dtype: Any = None, device_map: Any = None, revision: str | None = None
) -> dict[str, Any]:
    """What `load` would give on this machine, without loading it: a hub commit, or a folder's contents."""
    target, dtype_name = settle(name, device=device, dtype=dtype, device_map=device_map, revision=revision)
    folder = Path(os.path.expanduser(name))
    if folder.exists():
        files = [file for file in folder.iterdir() if file.suffix in _MODEL_FILES and file.is_file()]
        source: dict[str, Any] = {"files": {file.name: _checksum(*_version(file)) for file in files}}
    else:
        from huggingface_hub import hf_hub_download

        try:
            source = {"commit": Path(hf_hub_download(name, "config.json", revision=revision)).parent.name}
        except Exception as error:  # The hub's errors come from several libraries and share no base.
            raise load_error(name, error) from error
    machine = {"dtype": dtype_name, "device": target.type, "device_map": device_map}
    return {"model": name, **source, **machine, **of_arithmetic(), "versions": library_versions()}


def _version(file: Path) -> tuple[Path, tuple[int, ...]]:
    stat = file.stat()
    return file.resolve(), (stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)


@cache
def _checksum(file: Path, _version: tuple[int, ...]) -> str:
    total = hashlib.sha256()
    with file.open("rb") as stream:
        while block := stream.read(2**24):
            total.update(block)
    return total.hexdigest()
