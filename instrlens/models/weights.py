"""Read a checkpoint into a transformers model, and refuse one that would be left with random weights."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from instrlens.models.checkpoint import ADAPTER_CONFIG, Location, refusal

if TYPE_CHECKING:
    from transformers import PreTrainedModel

# What torch.compile and DistributedDataParallel put in the names of a model's weights.
_WRAPPERS = {r"^(?:_orig_mod\.|module\.)+": "", r"\._orig_mod\.": "."}


def read_weights(model_class: type["PreTrainedModel"], base: Location, **options: Any) -> "PreTrainedModel":
    """A `model_class` with the weights at `base` and no adapter. `options` go to its `from_pretrained`."""
    options |= {"revision": base.revision, "output_loading_info": True, "ignore_mismatched_sizes": True}
    with _without_adapter(base) as source:
        model, report = model_class.from_pretrained(source, **options)
        if any(key.startswith("module.") or "_orig_mod." in key for key in report["unexpected_keys"]):
            del model
            model, report = model_class.from_pretrained(source, key_mapping=_WRAPPERS, **options)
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
    return model


@contextmanager
def _without_adapter(base: Location) -> Iterator[str]:
    """A name for the weights alone. If transformers sees an adapter, it reports on that and not on them."""
    if not (base.is_folder and base.has(ADAPTER_CONFIG)):
        yield base.name
        return
    with TemporaryDirectory() as links:
        for file in Path(base.name).resolve().iterdir():
            if file.name != ADAPTER_CONFIG:
                Path(links, file.name).symlink_to(file)
        yield links
