"""PEFT adapters: merge a saved one into a model's weights, and tell the state of those that lie in its layers.

A bridge copies fused matrices, and would lose an adapter there that wasn't merged. One that lies in the layers can
change with no write to a weight.
"""

import re
import zlib
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from instrlens.models.checkpoint import Location, refusal, summary
from instrlens.models.quantised import note_unpacked, quantisation

if TYPE_CHECKING:
    from peft import PeftConfig, PeftModel
    from transformers import PreTrainedModel

_MERGEABLE = "Use an adapter that merges, such as a LoRA."
SAMPLES = 64  # Values read of each of an adapter's weights, and rounded so that any dtype gives the same.
_STATE = re.compile(r"with (?:its adapters switched off|the adapter .* (\(\w{8}\)))$")


def read_adapter_config(adapter: Location) -> "PeftConfig":
    """The settings of the adapter at `adapter`, if it is of a kind that changes weights."""
    if find_spec("peft") is None:
        raise refusal(
            adapter.name,
            "it holds an adapter, which needs peft. Run: pip install 'peft>=0.18'",
        )
    from peft import PeftConfig

    config = PeftConfig.from_pretrained(adapter.name, revision=adapter.revision)
    if config.is_prompt_learning or config.is_adaption_prompt:
        raise refusal(
            adapter.name, f"its adapter adds virtual tokens, which can't be merged into weights. {_MERGEABLE}"
        )
    if getattr(config, "alora_invocation_tokens", None):
        raise refusal(
            adapter.name, f"its adapter acts on some tokens only, and can't be merged. {_MERGEABLE}"
        )
    if not (adapter.has("adapter_model.safetensors") or adapter.has("adapter_model.bin")):
        raise refusal(adapter.name, "it has an adapter_config.json but no adapter_model.safetensors. Add it.")
    config.inference_mode = True
    return config


def is_for_multimodal(adapter: Location) -> bool:
    """Whether an adapter was made on a model with an image encoder, whose weights have other names."""
    from peft import load_peft_weights

    saved = load_peft_weights(adapter.name, "cpu", revision=adapter.revision)
    return any(".language_model." in key for key in saved)


def apply_adapter(model: "PreTrainedModel", adapter: Location, config: "PeftConfig") -> "PreTrainedModel":
    """`model`, changed to compute what it would with the adapter at `adapter`, whose settings are `config`.

    bitsandbytes' 8-bit layers round their inputs too, which no plain matrix does. So there the adapter isn't merged.
    """
    stays_packed = getattr(model, "is_loaded_in_8bit", False)
    if (how := quantisation(model)) and not stays_packed:
        _unpack(model, adapter, how)
    _resize_embeddings(model, adapter)
    adapted = _attach(model, adapter, config)
    changed = adapted.get_base_model() if stays_packed else _merge(adapted, adapter)
    if any(table.weight.isnan().any() for table in _embeddings(changed)):
        raise refusal(
            adapter.name,
            "its adapter adds tokens, but lacks some of their weights. "
            "Save it with both the embedding and the output layer in modules_to_save.",
        )
    return changed


def _merge(adapted: "PeftModel", adapter: Location) -> "PreTrainedModel":
    from peft.tuners.tuners_utils import BaseTunerLayer

    model: Any = adapted.get_base_model()
    tokens = torch.arange(1, 9, device=model.device)[None]
    with torch.no_grad():
        expected = adapted(input_ids=tokens).logits.float()
        for table in _embeddings(model):
            if isinstance(table, BaseTunerLayer):  # Merging into a tied table would change the other too.
                layer = table.get_base_layer()
                layer.weight = nn.Parameter(layer.get_parameter("weight").clone())
        try:
            merged = adapted.merge_and_unload()
        except (NotImplementedError, AttributeError, ValueError) as error:
            raise refusal(adapter.name, f"its adapter can't be merged ({error}). {_MERGEABLE}") from error
        found = merged(input_ids=tokens).logits.float()
    if (found - expected).norm() > max(1e-3, 8 * torch.finfo(merged.dtype).eps) * expected.norm():
        raise refusal(adapter.name, f"merging its adapter changes the logits. {_MERGEABLE}")
    for weight in merged.parameters():
        weight.requires_grad_(weight.is_floating_point())  # peft froze them.
    return merged


def _unpack(model: "PreTrainedModel", adapter: Location, how: str) -> None:
    """Make quantised weights plain. Merged into them as they are, an adapter would be rounded away."""
    try:
        model.dequantize()
    except NotImplementedError as error:
        raise refusal(
            adapter.name,
            f"its base is quantised ({how}), in a way that no adapter can be merged into. Load it with peft, and pass "
            "il.Lens(model, tokenizer=tokenizer) as the model.",
        ) from error
    note_unpacked(model, how)


def _attach(model: "PreTrainedModel", adapter: Location, config: "PeftConfig") -> "PeftModel":
    """As `PeftModel.from_pretrained`, which at most warns of weights that don't load."""
    from peft import PeftModel

    fix = "Check the base that its adapter_config.json names, and save the adapter from outside any wrapper."
    renamed = getattr(model, "_checkpoint_conversion_mapping", None)
    adapted = PeftModel(model, config).eval()
    try:
        report = adapted.load_adapter(
            adapter.name, "default", torch_device="cpu", revision=adapter.revision, key_mapping=renamed
        )
    except (RuntimeError, KeyError) as error:  # A weight has another shape, or a saved module is absent.
        raise refusal(adapter.name, f"its adapter doesn't fit its base ({summary(error)}). {fix}") from error
    # peft saves a resized table in modules_to_save twice, and reads only the other copy.
    unused = [key for key in report.unexpected_keys if ".modules_to_save." not in key]
    if unmatched := [*unused, *report.missing_keys]:
        raise refusal(
            adapter.name,
            f"{len(unmatched)} of its adapter's weights didn't load, such as {unmatched[0]}. {fix}",
        )
    return adapted


def _resize_embeddings(model: "PreTrainedModel", adapter: Location) -> None:
    """Give the model the adapter's vocabulary. New rows are NaN until the adapter fills them."""
    from peft import load_peft_weights

    tables = _embeddings(model)
    names = [name.rpartition(".")[2] for name, module in model.named_modules() if module in tables]
    endings = tuple(f".{name}{part}.weight" for name in names for part in ("", ".base_layer"))
    saved = load_peft_weights(adapter.name, "cpu", revision=adapter.revision)
    before = len(tables[0].weight)
    size = max((len(weight) for key, weight in saved.items() if key.endswith(endings)), default=before)
    if size != before:
        model.resize_token_embeddings(size, mean_resizing=False)
        for table in _embeddings(model):
            table.weight.data[before:] = torch.nan


def _embeddings(model: "PreTrainedModel") -> tuple[nn.Embedding, nn.Linear]:
    return model.get_input_embeddings(), model.get_output_embeddings()


def adapter_layers_that_run(model: nn.Module, device: torch.device) -> set[nn.Module]:
    """Those layers with an adapter in them that a pass of a few tokens goes through."""
    layers = _adapter_layers(model.modules())
    found: set[nn.Module] = set()
    with ExitStack() as hooks, torch.no_grad():
        for layer in layers:
            hooks.enter_context(layer.register_forward_pre_hook(lambda module, _: found.add(module)))
        if layers:
            model(torch.arange(1, 9, device=device)[None])
    return found


def _adapter_layers(modules: Iterable[nn.Module]) -> list[Any]:
    return [module for module in modules if "_disable_adapters" in vars(module)]


def adapter_state(modules: Iterable[nn.Module]) -> str:
    """Which adapters act, with a checksum of their scales and weights. Empty for a model that has none."""
    layers = _adapter_layers(modules)
    if not layers:
        return ""
    names = sorted({name for layer in layers for name in _acting(layer)})
    if not names:
        return "its adapters switched off"
    switches = [[vars(layer).get("scaling", {}).get(name) for name in _acting(layer)] for layer in layers]
    samples = [
        weight.detach().flatten()[:: max(weight.numel() // SAMPLES, 1)].bfloat16()
        for layer in layers
        for path, weight in layer.named_parameters()
        if not weight.is_meta and set(names) & set(path.split("."))
    ]
    values = torch.cat([sample.to(samples[0].device) for sample in samples]).tolist() if samples else []
    return f"the adapter {' and '.join(names)} ({zlib.crc32(repr((switches, values)).encode()):08x})"


def adapters_differ(first: str, second: str) -> bool:
    """Whether two names of models, each with its `adapter_state`, show different adapters at work."""
    states = [_STATE.search(name) for name in (first, second)]
    return len({state[1] for state in states if state}) == 2


def _acting(layer: Any) -> Sequence[str]:
    return [] if layer.disable_adapters else layer.active_adapters
