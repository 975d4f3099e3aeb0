"""Two models that read the same tokens: whether they match, and the prompts that both get."""

from dataclasses import replace
from typing import Any

from instrlens.engine import adapter_of
from instrlens.errors import ModelError
from instrlens.experiment.options import Options
from instrlens.models import Adapter, load_encoder
from instrlens.prompts import Encoder


def encoder_for(model: Adapter, options: Options) -> Encoder:
    """What encodes an analysis's prompts: the model's own tokenizer and template, or those of `tokens_of`."""
    chat = options.get("chat")
    thinking = options.get("thinking", False)
    other = options.get("tokens_of")
    if other is None:
        return model.encoder(chat, thinking=thinking)
    if isinstance(other, str):
        name = other
        encoder = load_encoder(other, chat=chat)
    else:
        name = adapter_of(other).name
        encoder = adapter_of(other).encoder(chat)
    _check_vocabulary(model, name, encoder.tokenizer)
    return replace(encoder, thinking=thinking, n_ctx=model.n_ctx, n_vocab=model.n_vocab)


def check_match(model: Adapter, other: Adapter) -> None:
    """Refuse two models unless each activation of one has its counterpart in the other."""
    shapes: dict[str, Any] = {
        "architecture": [getattr(one.config, "model_type", None) for one in (model, other)],
        "layers": (model.n_layers, other.n_layers),
        "residual width": (model.d_model, other.d_model),
        "heads": (model.n_heads, other.n_heads),
        "kinds of layer": (model.kinds, other.kinds),
    }
    for what, (mine, theirs) in shapes.items():
        if mine != theirs:
            raise ModelError(
                f"{model.name} and {other.name} differ in their {what}: {mine} against {theirs}. "
                "Give two versions of one model, such as a base and its fine-tune."
            )
    _check_vocabulary(model, other.name, other.tokenizer)


def _check_vocabulary(model: Adapter, name: str, tokenizer: Any) -> None:
    """Tuning may add or rename control tokens, so only the others must agree."""
    both = model.tokenizer, tokenizer
    controls = {token for one in both for token in one.added_tokens_decoder}
    mine, theirs = (
        {text: token for text, token in one.get_vocab().items() if token not in controls} for one in both
    )
    if mine != theirs:
        raise ModelError(
            f"{model.name} and {name} have different tokenizers, so they can't read the same tokens. "
            "Give two versions of one model, such as a base and its fine-tune."
        )
