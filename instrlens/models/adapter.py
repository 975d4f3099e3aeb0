"""What the package needs of a model, under the same names for every kind."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import AbstractContextManager
from functools import cached_property
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from instrlens.errors import InputError, ModelError
from instrlens.models.peft_adapters import adapter_state
from instrlens.models.points import Change, Point, Projection, Site, Wrap, attach
from instrlens.models.precision import describe_precision
from instrlens.models.quantised import check_gradients
from instrlens.models.revision import find_revision
from instrlens.models.shape import Shape
from instrlens.models.stack import Stack
from instrlens.prompts import Encoder, prints_date, template_date, turn_marks
from instrlens.results import Provenance

Tokens = Int[Tensor, " pos"]


class Adapter(Shape, ABC):
    """One model, with its sizes, its tokenizer, and the places where it can be edited.

    Attributes:
        model: What the user gave.
        network: The module that holds the weights: a bridge's transformers model, or else `model`.
        config: The settings of `network`.
        blocks: The layers. `probe` leaves out blocks that don't run on text.
        kinds: What each layer does, as `probe` finds it.
        n_block_outputs: The length of the tuple that a block returns. None if it returns the residual alone.
        has_side_channel: Whether blocks get more of a token than its residual, such as an embedding for each layer,
            or the keys of a lower one. `probe` finds out.
        scores_hook_runs: Whether TransformerLens shows its own hook the attention scores. `probe` finds out.
        scores_problem: Why no hook can edit the scores, if none can. `probe` finds that too.
    """

    model: nn.Module
    network: nn.Module
    config: Any
    tokenizer: Any
    blocks: list[nn.Module]
    embedding: nn.Module
    unembedding: nn.Module
    d_model: int
    n_ctx: int
    n_vocab: int
    prepend_bos: bool
    n_block_outputs: int | None = None
    has_side_channel = False
    scores_hook_runs = True
    scores_problem: str | None = None

    @abstractmethod
    def forward(self, tokens: Int[Tensor, "batch pos"]) -> Float[Tensor, "batch pos vocab"]:
        """One whole pass through the model's own code, with every hook that is attached."""

    @abstractmethod
    def point(self, site: Site, layer: int) -> Point:
        """Where in its block a site is."""

    @property
    @abstractmethod
    def projections(self) -> Mapping[tuple[Site, int], Projection]:
        """Each "k_proj" and "v_proj" that the layers have. It raises `ModelError` if there is none."""

    @abstractmethod
    def stack(self) -> Stack:
        """The model taken apart for the fast path. It raises `UnsupportedError` if that can't be exact."""

    def hook(self, site: Site, layer: int, change: Change, wrap: Wrap) -> AbstractContextManager[object]:
        """Within a `with` block, pass a site's activation through `change`. Each torch hook goes through `wrap`."""
        return attach(self.blocks[layer], self.point(site, layer), change, wrap)

    def sinks(self, layer: int) -> Float[Tensor, " head"] | None:
        """A layer's attention sinks, which gpt-oss has."""
        weights = self.blocks[layer].named_parameters()
        return next((weight for name, weight in weights if name.endswith(".sinks")), None)

    @property
    def n_layers(self) -> int:
        """How many blocks there are."""
        return len(self.blocks)

    def layers_with(self, site: Site) -> list[int]:
        """The layers that have a site."""
        if site in ("resid_pre", "resid_post", "attn_out", "mlp_out"):
            return list(range(self.n_layers))
        return self.attention_layers

    @property
    def device(self) -> torch.device:
        """Where tokens go in."""
        device = next(self.embedding.parameters()).device
        return torch.device("cpu") if device.type == "meta" else device

    @property
    def dtype(self) -> torch.dtype:
        """The weights' dtype."""
        return next(self.embedding.parameters()).dtype

    @cached_property
    def modules(self) -> list[nn.Module]:
        """Every module. A bridge keeps the transformers model outside its own tree."""
        return list(nn.ModuleList([self.model, self.network]).modules())

    def encoder(self, chat: bool | None, **options: Any) -> Encoder:
        """What turns prompts into this model's tokens. `options` are fields of `Encoder`."""
        return Encoder(self.tokenizer, self.n_ctx, self.prepend_bos, chat, n_vocab=self.n_vocab, **options)

    def stop_ids(self) -> set[int]:
        """Every token that ends a turn."""
        own = turn_marks(self.tokenizer).end_token
        return {*self._configured_stops(), *([] if own is None else [own])}

    def _configured_stops(self) -> list[int]:
        """The tokens at which transformers' `generate` stops, the tokenizer's EOS first."""
        found = getattr(getattr(self.network, "generation_config", None), "eos_token_id", None)
        ids = [self.tokenizer.eos_token_id, *(found if isinstance(found, list | tuple) else [found])]
        return [token for token in ids if token is not None]

    def end_of_turn(self, *, templated: bool) -> int:
        """The token that ends a whole reply: the chat template's if that leads to a stop, or else the EOS."""
        marks = turn_marks(self.tokenizer)
        stops = self._configured_stops()
        if templated and marks.end_token is not None:
            is_configured = hasattr(self.network, "generation_config")  # A HookedTransformer isn't.
            follows = any(self.tokenizer.decode([token]) in marks.closing for token in stops)
            if marks.end_token in stops or follows or not (is_configured and stops):
                return marks.end_token
        if stops:
            return stops[0]
        raise InputError(f"{self.name} has no token that ends a turn. Pass end_turn=False.")

    @property
    def name_with_adapters(self) -> str:
        """The model's name, and the state of any PEFT adapters in its layers."""
        return " with ".join(filter(None, [self.name, adapter_state(self.modules)]))

    def provenance(self) -> Provenance:
        """What a result records of the model."""
        about = Provenance(
            model=self.name_with_adapters,
            revision=getattr(self.config, "_commit_hash", None)
            or find_revision(self.network, self.tokenizer),
            dtype=describe_precision(self.network),
            device=str(self.device),
            model_class=type(self.model).__name__,
            layer_kinds=self.hybrid_kinds,
        )
        return about.dated(template_date()) if prints_date(self.tokenizer) else about

    def check_gradients(self) -> None:
        """Refuse to go on if a gradient would not pass through all of the model."""
        check_gradients(self.network, self.dtype)

    def probe_tokens(self, rows: int, length: int) -> Int[Tensor, "row pos"]:
        """Fixed, arbitrary token ids, for checks of the model."""
        shape = (rows, min(length, self.n_ctx))
        return torch.randint(self.n_vocab, shape, generator=torch.Generator().manual_seed(0))


NO_BLOCKS = "it is not a single stack of decoder blocks"
NOT_CAUSAL = "its tokens attend to later ones"
NO_ATTENTION = "none of its layers has attention"


def unsupported(name: str, reason: str) -> ModelError:
    """The error for a model that can't be patched at all."""
    return ModelError(
        f"{name} is not supported: {reason}. Use a decoder-only transformer or hybrid, such as "
        "Llama, Mistral, Gemma, Qwen, GPT-NeoX or GPT-2."
    )
