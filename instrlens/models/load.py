"""Load a model as a plain `TransformerBridge`, or only what encodes its prompts."""

import copy
import os
from collections.abc import Iterable
from importlib.metadata import version
from typing import TYPE_CHECKING, Any, Literal, get_args

import torch

from instrlens.errors import InputError, check_choice
from instrlens.models.checkpoint import (
    Checkpoint,
    Location,
    find_checkpoint,
    load_errors,
    read_weights,
    refusal,
    summary,
)
from instrlens.models.kinds import adapt, context_length, prepends_bos
from instrlens.models.peft_adapters import (
    adapter_layers_that_run,
    apply_adapter,
    is_for_multimodal,
    read_adapter_config,
)
from instrlens.models.quantised import quantisation
from instrlens.prompts import Encoder

if TYPE_CHECKING:
    from transformer_lens.model_bridge import TransformerBridge
    from transformers import PreTrainedModel, PreTrainedTokenizerBase

Dtype = Literal["float32", "bfloat16", "float16", "float64"]
DTYPES = get_args(Dtype)
Device = str | torch.device
DeviceMap = str | dict[str, Device | int]
_USE_LENS = "Load it with transformers, and pass il.Lens(model, tokenizer=tokenizer) as the model."
# The bridges of these need torchvision, and those of their text models don't.
_TEXT_PARTS = {
    "Qwen3_5ForConditionalGeneration": "Qwen3_5ForCausalLM",
    "Qwen3_5MoeForConditionalGeneration": "Qwen3_5MoeForCausalLM",
}


def load(
    name: str | os.PathLike[str],
    *,
    device: Device | None = None,
    dtype: Dtype | torch.dtype | None = None,
    device_map: DeviceMap | None = None,
    revision: str | None = None,
) -> "TransformerBridge":
    """Load a model. Weights are not folded or centred, so logits equal those of transformers.

    Args:
        name: A hub id or a folder, of a whole model or of a PEFT adapter, which is put on its base.
            A GGUF file is named by its path, or as "owner/repository/file.gguf", and is unpacked to `dtype`.
            TransformerLens's short names, such as "gpt2-small", work too.
        device: Where to put the weights, such as "cuda:1". By default CUDA when present, otherwise the CPU.
        dtype: The weights' precision. By default bfloat16 on a CUDA device that has it, otherwise float32.
        device_map: As in transformers, to spread layers over GPUs. Use it in place of `device`.
        revision: A branch, tag or commit on the hub.

    Returns:
        A plain `TransformerBridge` of TransformerLens, with its tokenizer.

    Raises:
        InputError: An argument can't be used.
        ModelError: The checkpoint is incomplete or unsupported, or the hub can't give it.

    Examples:
        >>> model = il.load("Qwen/Qwen2.5-0.5B-Instruct", device="cpu", dtype="float32")
    """
    target, dtype_name = device_and_dtype(device=device, dtype=dtype, device_map=device_map)
    checkpoint = find_checkpoint(_official_name(name), revision)
    with load_errors(checkpoint.given.name), torch.random.fork_rng(devices=[]):
        model = _boot(checkpoint, getattr(torch, dtype_name), target, device_map)
        adapt(model)  # Refuses what is not a stack of blocks with attention.
    return model


def load_encoder(name: str, *, chat: bool | None = None, revision: str | None = None) -> Encoder:
    """The encoder of `load(name, revision=revision)`, without its weights. `chat` is as in `encode`."""
    checkpoint = find_checkpoint(name, revision)

    from transformers import AutoTokenizer

    with load_errors(checkpoint.given.name), checkpoint.tokenizer().as_arguments() as place:
        config = checkpoint.config()
        tokenizer = AutoTokenizer.from_pretrained(**place, trust_remote_code=False)
    n_vocab = None if checkpoint.has_adapter else getattr(config.get_text_config(), "vocab_size", None)
    return Encoder(tokenizer, context_length(config), prepends_bos(config), chat, n_vocab=n_vocab)


def _official_name(name: str | os.PathLike[str]) -> str | os.PathLike[str]:
    """The hub id for one of TransformerLens's short names, such as gpt2-small."""
    from transformer_lens.supported_models import MODEL_ALIASES

    if os.path.exists(name):
        return name
    return next((official for official, aliases in MODEL_ALIASES.items() if name in aliases), name)


def _boot(
    checkpoint: Checkpoint, dtype: torch.dtype, device: torch.device, device_map: DeviceMap | None
) -> "TransformerBridge":
    """The steps of `boot_transformers`, which checks no weights and may run pip for a multimodal model."""
    from transformer_lens.factories.architecture_adapter_factory import ArchitectureAdapterFactory
    from transformer_lens.model_bridge import sources
    from transformer_lens.utilities import multi_gpu

    name = checkpoint.given.name
    base = checkpoint.base
    adapter_config = read_adapter_config(checkpoint.given) if checkpoint.has_adapter else None
    config = checkpoint.config(attn_implementation="eager", output_attentions=True)
    tokenizer_files = checkpoint.tokenizer()
    if "pad_token_id" not in vars(config):  # Some multimodal models read it, though their configs lack it.
        config.pad_token_id = None
    if getattr(config, "position_embedding_type", "") is None:  # Granite's bridge takes None for rotary.
        config.position_embedding_type = "nope"
    try:
        architecture = sources.transformers.determine_architecture_from_hf_config(config)
    except ValueError as error:
        raise refusal(name, f"TransformerLens has no bridge for {config.model_type}. {_USE_LENS}") from error
    if architecture in _TEXT_PARTS and not (checkpoint.has_adapter and is_for_multimodal(checkpoint.given)):
        architecture = _TEXT_PARTS[architecture]
    family = ArchitectureAdapterFactory.select_architecture_adapter(
        sources.build_bridge_config_from_hf(config, architecture, name, dtype)
    )
    options: dict[str, Any] = {"config": config, "dtype": dtype, "attn_implementation": "eager"}
    family.prepare_loading(base.name, options)

    if isinstance(device_map, dict):
        _check_placement(checkpoint, device_map.values())
    model_class = sources.transformers.get_hf_model_class_for_architecture(architecture)
    model = read_weights(model_class, base, device_map=device_map, trust_remote_code=False, **options)
    _check_placement(checkpoint, getattr(model, "hf_device_map", {}).values())
    if misplaced := multi_gpu.find_misplaced_modules(model):
        raise refusal(
            name, f"device_map parts {misplaced[0][0]} from its tied weights. Give them one device."
        )
    if adapter_config is not None:
        model = apply_adapter(model, checkpoint.given, adapter_config)
    if device_map is None:
        model.to(device)
    multi_gpu.maybe_cast_floating_params(model, dtype)
    model.config.name_or_path = name
    model.config._commit_hash = checkpoint.commit()

    tokenizer = _read_tokenizer(tokenizer_files)
    entry = model.get_input_embeddings().weight.device
    bridge = _bridge_around(model, architecture, tokenizer, name)
    bridge.cfg.device = "cpu" if entry.type == "meta" else str(entry)
    bridge.cfg.n_devices = multi_gpu.count_unique_devices(model)
    return bridge


def _bridge_around(
    model: "PreTrainedModel", architecture: str, tokenizer: "PreTrainedTokenizerBase", name: str
) -> "TransformerBridge":
    """A bridge splits fused matrices into copies. It can't read a quantised one, and a copy would lack an adapter."""
    from transformer_lens.model_bridge.sources import build_bridge_from_module

    adapted = adapter_layers_that_run(model, model.device)
    config = copy.deepcopy(model.config)
    try:
        bridge = build_bridge_from_module(
            model, architecture, hf_config=config, tokenizer=tokenizer, model_name=name
        )
    except RuntimeError as error:
        if not quantisation(model):
            raise
        reason = f"TransformerLens can't read its quantised weights ({summary(error)}). {_USE_LENS}"
        raise refusal(name, reason) from error
    if adapter_layers_that_run(bridge, model.device) != adapted:
        raise refusal(name, f"TransformerLens would leave out a part of its adapter. {_USE_LENS}")
    return bridge


def _read_tokenizer(location: Location) -> "PreTrainedTokenizerBase":
    from transformer_lens.utilities.hf_utils import autotokenizer_with_special_token_compat as read

    with location.as_arguments() as place:
        name = place.pop("pretrained_model_name_or_path")
        try:
            # A bridge expects a BOS to be added.
            tokenizer = read(name, add_bos_token=True, trust_remote_code=False, **place)
        except ValueError:  # It has no BOS to add.
            return read(name, trust_remote_code=False, **place)
    # A GGUF file overrules the argument, and the bridge would then look for a tokenizer in the file's folder.
    if location.is_gguf:
        tokenizer.init_kwargs["add_bos_token"] = True
    return tokenizer


def _check_placement(checkpoint: Checkpoint, devices: Iterable[Device | int]) -> None:
    """Refuse the offloading that a bridge can't run."""
    places = set(map(str, devices))
    offloaded = places & {"cpu", "disk", "meta"}
    if "meta" in places:
        problem = "puts layers on 'meta', where they have no weights"
    elif offloaded and places - offloaded:
        problem = "spills from the GPU to the CPU or disk, which TransformerLens can't run"
    elif "disk" in places and checkpoint.has_adapter:
        problem = "leaves layers on disk, where an adapter can't be merged into them"
    elif "disk" in places and version("transformer-lens").startswith("3."):
        problem = "leaves layers on disk, which needs TransformerLens 4"
    else:
        return
    raise refusal(
        checkpoint.given.name,
        f"device_map {problem}. Use more GPUs, dtype='bfloat16', a smaller model, or device='cpu'.",
    )


def device_and_dtype(
    *, device: Device | None, dtype: str | torch.dtype | None, device_map: DeviceMap | None
) -> tuple[torch.device, str]:
    """Check `load`'s `device`, `dtype` and `device_map`, and give the device and dtype that they come to here."""
    if device is not None and device_map is not None:
        raise InputError("Pass device or device_map, not both.")
    default = "cuda" if torch.cuda.is_available() else "cpu"
    target = parse_device(default if device is None or device == "" else device)
    if target.type == "cuda" and not torch.cuda.is_available():
        raise InputError("PyTorch finds no CUDA device here. Use the device 'cpu'.")
    if dtype is None:
        on_cuda = target.type == "cuda" and device_map != "cpu"
        has_bfloat16 = on_cuda and torch.cuda.is_bf16_supported(including_emulation=False)
        dtype = "bfloat16" if has_bfloat16 else "float32"
    dtype_name = str(dtype).removeprefix("torch.")
    check_choice("dtype", dtype_name, DTYPES)
    return target, dtype_name


def parse_device(device: Device) -> torch.device:
    """The device that `device` names, whether or not this machine has it."""
    try:
        return torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise InputError(f"{device!r} is not a device. Use 'cpu', 'cuda' or 'cuda:1'.") from error
