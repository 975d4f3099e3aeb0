"""Tell models apart. The `of_` functions give what can change a number, as a JSON value to key stored work by."""

import hashlib
import json
import zlib
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn

from instrlens.errors import InputError
from instrlens.models.adapter import Adapter
from instrlens.models.checkpoint import Checkpoint, find_checkpoint, load_errors
from instrlens.models.load import Device, DeviceMap, device_and_dtype
from instrlens.models.peft_adapters import adapter_state
from instrlens.models.precision import coarse_arithmetic, rounding_step
from instrlens.models.quantised import stored_tensors
from instrlens.models.sharing import evaluating, has_user_hooks, user_hooks_paused
from instrlens.results import digest, library_versions

# The files of a folder that hold weights, a configuration, a tokenizer or a chat template.
_MODEL_FILES = (".safetensors", ".bin", ".json", ".jinja", ".model", ".txt", ".tiktoken")
# A fingerprint holds the logits of so many tokens, at so many positions.
POSITIONS = 8
TOKENS = 16
_KNOWN: WeakKeyDictionary[nn.Module, tuple[object, tuple[float, ...]]] = WeakKeyDictionary()


def weights_state(model: Adapter) -> object:
    """A value that changes when a weight is replaced or written to, or an adapter is changed or switched."""
    weights = stored_tensors(model.model.parameters())
    versions = [(weight.data_ptr(), weight.is_inference() or weight._version) for weight in weights]
    return versions, adapter_state(model.modules)


def fingerprint(model: Adapter) -> tuple[float, ...]:
    """The model's rounding step, then some centred logits on fixed tokens.

    A checksum would differ between dtypes, and between TransformerLens and transformers. A few logits don't.
    """
    step = rounding_step(model.dtype)
    state = weights_state(model), step
    if model.model not in _KNOWN or _KNOWN[model.model][0] != state:
        # Low ids, which are the same tokens however far a vocabulary is padded.
        ids = torch.arange(TOKENS) * 37 % min(model.n_vocab, 1000)
        with evaluating(model), user_hooks_paused(model):
            logits = model.forward(ids[None, : min(POSITIONS, model.n_ctx)])[0].float().cpu()[:, ids]
        centred = logits - logits.mean(dim=1, keepdim=True)
        _KNOWN[model.model] = state, (step, *centred.flatten().tolist())
    return _KNOWN[model.model][1]


def are_alike(first: Sequence[float], second: Sequence[float]) -> bool:
    """Whether two fingerprints differ by no more than the coarser one's rounding explains."""
    if len(first) != len(second):
        return False
    one = torch.tensor(first[1:])
    other = torch.tensor(second[1:])
    return bool((one - other).norm() <= max(16 * first[0], 16 * second[0], 2e-3) * one.norm())


def of_loaded(model: Adapter) -> list[Any]:
    """A model by its weights, so that one that was fine-tuned or edited never meets stale work."""
    if has_user_hooks(model):
        raise InputError("A checkpoint can't tell what the model's hooks do. Remove them, or the checkpoint.")
    about = model.provenance()
    checksum = _crc(model.model.parameters())
    weights = [about.model, about.revision, about.dtype, model.device.type, checksum, repr(model.config)]
    return [*weights, library_versions(), model.tokenizer.chat_template, sorted(model.stop_ids())]


def of_buffers(model: Adapter) -> int:
    """A loaded model's tensors that aren't weights, such as its rotary frequencies."""
    return _crc(model.model.buffers())


def _crc(tensors: Iterable[torch.Tensor]) -> int:
    checksum = 0
    for tensor in stored_tensors(tensors):
        if not tensor.is_meta:
            as_bytes = tensor.detach().cpu().contiguous().flatten().view(torch.uint8)
            checksum = zlib.crc32(as_bytes.numpy().data, checksum)
    return checksum


def of_tokenizer(model: Adapter) -> list[Any]:
    """All else that decides how a loaded model's prompts are encoded."""
    rules = json.loads(model.tokenizer.backend_tokenizer.to_str())
    rules |= {"padding": None, "truncation": None}  # These hold the last call's arguments.
    return [digest(rules), repr(model.tokenizer.special_tokens_map), model.prepend_bos, model.n_ctx]


def of_source(
    name: str,
    *,
    device: Device | None = None,
    dtype: str | torch.dtype | None = None,
    device_map: DeviceMap | None = None,
    revision: str | None = None,
) -> dict[str, Any]:
    """What `load` would give on this machine with these arguments, without loading it."""
    target, dtype_name = device_and_dtype(device=device, dtype=dtype, device_map=device_map)
    checkpoint = find_checkpoint(name, revision)
    with load_errors(name):
        source = _contents(checkpoint)
        if checkpoint.base != checkpoint.given:
            source["base"] = _contents(Checkpoint(checkpoint.base, checkpoint.base, has_adapter=False))
    machine = {"dtype": dtype_name, "device": target.type, "device_map": device_map}
    return {"model": name, **source, **machine, **coarse_arithmetic(), "versions": library_versions()}


def _contents(checkpoint: Checkpoint) -> dict[str, Any]:
    """A hub commit, or a checksum of each of a folder's files."""
    if not checkpoint.given.is_folder:
        return {"commit": checkpoint.commit()}
    path = Path(checkpoint.given.name)
    if checkpoint.given.is_gguf:
        files = [path]
    else:
        files = [file for file in path.iterdir() if file.suffix in _MODEL_FILES and file.is_file()]
    return {"files": {file.name: _checksum(file.resolve(), _version(file)) for file in files}}


def _version(file: Path) -> tuple[int, ...]:
    stat = file.stat()
    return stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns


@cache
def _checksum(file: Path, _version: tuple[int, ...]) -> str:
    total = hashlib.sha256()
    with file.open("rb") as stream:
        while block := stream.read(2**24):
            total.update(block)
    return total.hexdigest()
