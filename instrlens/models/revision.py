"""Find the hub commit of a model that someone else loaded. transformers keeps no record of it."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors
import torch
from huggingface_hub import constants
from torch import Tensor

ROWS = 2  # That are compared of each weight.


def find_revision(network: Any, tokenizer: Any) -> str | None:
    """The downloaded commit whose weights the model has. Of several with the same weights, the main branch's."""
    name = str(getattr(network, "name_or_path", ""))
    if not name or os.path.exists(name):
        return None
    folder = "--".join(["models", *name.split("/")])
    # With a cache_dir of the user's, only the paths of the tokenizer's files tell where that is.
    files = [Path(value) for key, value in tokenizer.init_kwargs.items() if key.endswith("_file") and value]
    caches = {parent for file in files for parent in file.parents if parent.name == folder}
    weights = {_bare(key, network): weight for key, weight in network.named_parameters()}
    for cache in sorted(caches | {Path(constants.HF_HUB_CACHE, folder)}):
        commits = [
            snapshot.name for snapshot in cache.glob("snapshots/*") if _holds(snapshot, weights, network)
        ]
        main = [ref.read_text(encoding="utf-8").strip() for ref in cache.glob("refs/main")]
        if len(commits) == 1:
            return commits[0]
        if main and main[0] in commits:
            return main[0]
    return None


def _bare(key: str, network: Any) -> str:
    """A weight's name without what wrappers, or a checkpoint of another class, add to it."""
    key = key.replace("._original_component", "").replace(".base_layer", "")
    return key.removeprefix(f"{network.base_model_prefix}.")


def _holds(snapshot: Path, weights: Mapping[str, Tensor], network: Any) -> bool:
    """Whether each saved weight that can be compared with the model's begins as that does."""
    compared = False
    for path in (path for path in snapshot.glob("*.safetensors") if path.exists()):
        with safetensors.safe_open(path, "pt") as file:
            for key in file.keys():  # noqa: SIM118
                weight = weights.get(_bare(key, network))
                saved = file.get_slice(key)
                if weight is None or not _is_plain(weight) or list(weight.shape) != saved.get_shape():
                    continue
                if not torch.equal(saved[: min(ROWS, len(weight))].to(weight.dtype), weight[:ROWS].cpu()):
                    return False
                compared = True
    return compared


def _is_plain(weight: Tensor) -> bool:
    """Whether a weight is in memory and not quantised."""
    is_stored = type(weight) is torch.nn.Parameter and weight.ndim > 0 and not weight.is_meta
    return is_stored and weight.is_floating_point() and weight.dtype.itemsize > 1
