"""Load a model as a plain `TransformerBridge`."""

import os
from pathlib import Path
from typing import Any

import torch

from instrlens.errors import InputError, InstrlensError, ModelError, check_choice
from instrlens.models.lens import Lens

DTYPES = ("float32", "bfloat16", "float16", "float64")


def load(
    name: str | os.PathLike[str],
    *,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    device_map: str | dict[str, Any] | None = None,
    revision: str | None = None,
) -> Any:
    """Load a hub id or a folder. Weights are not folded or centred, so logits equal those of transformers.

    Args:
        device: By default CUDA when present, otherwise the CPU.
        dtype: By default bfloat16 on a CUDA device that has it, otherwise float32.
        device_map: As in transformers, to spread layers over devices. Use it in place of `device`.
        revision: A branch, tag or commit on the hub.
    """
    source = os.path.expanduser(name)
    target, dtype_name = settle(name, device=device, dtype=dtype, device_map=device_map, revision=revision)

    from transformer_lens.model_bridge import TransformerBridge

    placement = {"device": target} if device_map is None else {"device_map": device_map}
    try:
        with torch.random.fork_rng(devices=[]):
            model = TransformerBridge.boot_transformers(
                source, dtype=getattr(torch, dtype_name), revision=revision, **placement
            )
        Lens(model)
    except InstrlensError:
        raise
    except Exception as error:  # The loader's errors come from many libraries and share no base.
        raise load_error(source, error) from error
    if not Path(source).exists():
        _record_commit(model.original_model.config, revision)
    return model


def settle(
    name: str | os.PathLike[str], *, device: Any, dtype: Any, device_map: Any, revision: str | None
) -> tuple[torch.device, str]:
    """Check the arguments of `load`, and give the device and dtype that they come to on this machine."""
    source = os.path.expanduser(name)
    if device is not None and device_map is not None:
        raise InputError("Pass device or device_map, not both.")
    if Path(source).exists() or source.startswith(("/", ".")) or not isinstance(name, str):
        if not (Path(source) / "config.json").is_file():
            raise InputError(
                f"{name} is not a folder with a config.json. Give a save_pretrained folder or hub id."
            )
        if revision is not None:
            raise InputError(f"{name} is a folder, which has no revisions. Leave out revision.")
    target = _device(device)
    if dtype is None:
        on_cuda = target.type == "cuda" and device_map != "cpu"
        dtype = (
            "bfloat16" if on_cuda and torch.cuda.is_bf16_supported(including_emulation=False) else "float32"
        )
    dtype_name = str(dtype).removeprefix("torch.")
    check_choice("dtype", dtype_name, DTYPES)
    return target, dtype_name


def load_error(source: str, error: Exception) -> ModelError:
    """A library's failure to load, in a form that says what to check."""
    cause = (str(error).strip().splitlines() or [type(error).__name__])[0][:300]
    return ModelError(
        f"Can't load {source!r}: {cause}\nCheck the hub id or folder; a gated model needs `hf auth login`."
    )


def _record_commit(config: Any, revision: str | None) -> None:
    """Note which hub commit was loaded, for results to cite. Recent transformers versions no longer do."""
    from huggingface_hub import try_to_load_from_cache

    path = try_to_load_from_cache(config.name_or_path, "config.json", revision=revision)
    config._commit_hash = Path(path).parent.name if isinstance(path, str) else revision


def parse_device(device: str | torch.device) -> torch.device:
    """A device by its name, whether or not this machine has it."""
    try:
        return torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise InputError(f"{device!r} is not a device. Use 'cpu', 'cuda' or 'cuda:1'.") from error


def _device(device: str | torch.device | None) -> torch.device:
    default = "cuda" if torch.cuda.is_available() else "cpu"
    target = parse_device(default if device is None or device == "" else device)
    if target.type == "cuda" and not torch.cuda.is_available():
        raise InputError("PyTorch finds no CUDA device here. Use the device 'cpu'.")
    return target
