"""`Guidance` and `Gated`, which choose tokens by a second pass, and the `Decoder` that runs each token's passes."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from itertools import repeat
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from instrlens.engine import Edits, Engine, Logits, Prefix, Splice, Steering, bind
from instrlens.errors import InputError, check_finite
from instrlens.models import Adapter, Tokens
from instrlens.prompts import INSTRUCTION, Encoded, SpanMask
from instrlens.steering.method import Method, SpansByRow, check_fraction


@dataclass(frozen=True)
class Guidance(Method):
    """Classifier-free guidance on a span (arXiv 2306.17806).

    `generate` also runs the prompt without the span's tokens, and chooses from without + scale × (with − without).

    Attributes:
        scale: 1 changes nothing, and more follows the span more.
        span: The name of the span.

    Raises:
        InputError: `scale` is not a finite number, or `span` is not a name.

    Examples:
        >>> il.generate(model, prompt, steer=il.Guidance(1.5))
    """

    scale: float
    _: KW_ONLY
    span: str = INSTRUCTION

    _acts_on_decoding = True

    def __post_init__(self) -> None:
        check_finite("scale", self.scale)
        if not isinstance(self.span, str):
            raise InputError(f"span is a span's name, such as 'instruction', not {self.span!r}.")

    def _check(self, spans: Mapping[str, SpanMask]) -> None:
        if not spans[self.span] or not ~spans[self.span]:
            raise InputError(
                f"Guidance needs a span {self.span!r} that marks some of the prompt, and not all."
            )

    def _mix(self, whole: Logits, without: Logits) -> Logits:
        """The guided logits. A token that the model rules out stays out."""
        return torch.where(whole.isneginf(), whole.float(), without.float().lerp(whole.float(), self.scale))

    def _edits(self, model: Adapter, rows: SpansByRow) -> Edits:
        raise InputError(
            "Guidance mixes the logits of two prompts, so it works only where instrlens generates, as in "
            "il.generate."
        )

    def __repr__(self) -> str:
        return f"Guidance({self.scale}{'' if self.span == INSTRUCTION else f', span={self.span!r}'})"


@dataclass(frozen=True)
class Gated(Method):
    """Any method, behind the plausibility gate of DIRECTER (arXiv 2603.06745).

    `generate` runs the unsteered model beside the steered one. Where it refuses a steered token, the
    unsteered model's own choice takes its place.

    Attributes:
        method: The method, or a sum of methods.
        beta: A steered token needs this share of the best token's unsteered probability. Lower lets more by.

    Raises:
        InputError: `method` is not a method or has a gate already, or `beta` is not above 0 and at most 1.

    Examples:
        >>> il.generate(model, prompt, steer=il.Gated(il.InstABoost(3.0)))
    """

    method: Method
    _: KW_ONLY
    beta: float = 0.5

    _acts_on_decoding = True

    def __post_init__(self) -> None:
        if not isinstance(self.method, Method) or isinstance(self.method, Gated):
            raise InputError(f"Gated takes a method that has no gate yet, not {self.method!r}.")
        check_fraction("beta", self.beta)

    def _recipe_parts(self) -> Sequence[Method]:
        return [*self.method._recipe_parts(), self]

    def _accepts(self, tokens: Sequence[int], unsteered: Float[Tensor, "row vocab"]) -> list[bool]:
        """Whether each row's token is plausible under these logits."""
        chosen = unsteered.gather(1, torch.tensor(tokens, device=unsteered.device)[:, None])[:, 0]
        return (chosen.float() - unsteered.amax(dim=1).float() >= math.log(self.beta)).tolist()

    def _edits(self, model: Adapter, rows: SpansByRow) -> Edits:
        raise InputError(
            "A gate chooses between two models' tokens, so it works only where instrlens generates, as in "
            "il.generate. Here, pass its .method to steer without the gate."
        )

    def __repr__(self) -> str:
        return f"Gated({self.method!r}, beta={self.beta})"


def ungated(method: Method) -> Method:
    """The method that acts on the model."""
    return method.method if isinstance(method, Gated) else method


@dataclass(frozen=True)
class Decoding:
    """A `steer=` taken apart. Binding it checks a prompt for all of its parts."""

    steer: Steering | None = None
    guidance: Guidance | None = None
    gate: Gated | None = None

    @classmethod
    def of(cls, steer: Steering | None) -> "Decoding":
        """The parts of any method."""
        gate, steer = (steer, steer.method) if isinstance(steer, Gated) else (None, steer)
        return cls(None, steer, gate) if isinstance(steer, Guidance) else cls(steer, None, gate)

    @property
    def passes(self) -> int:
        """How many passes a token takes."""
        return 1 if self.guidance is None and self.gate is None else 2

    def _edits(self, model: Adapter, rows: SpansByRow) -> Edits:
        if self.guidance is not None:
            for spans in rows:
                self.guidance._check(spans)
        return bind(self.steer, model, rows)


class StepLogits(NamedTuple):
    """The logits to choose from, and those by which a gate judges the choice. With no gate, ignore those."""

    steered: Logits
    unsteered: Logits


class PatchedFrom(NamedTuple):
    """What a prompt's instruction is patched with while it is answered, and the spans of that source."""

    splice: Splice
    spans: Mapping[str, SpanMask]


def room_for(prompts: Sequence[Encoded], patches: Sequence[PatchedFrom]) -> list[int]:
    """How many places of a cache each prompt takes. Under a patch, its source may take more."""
    longer = [max(len(splice.source_opening) - splice.opening, 0) for splice, _ in patches]
    return [len(prompt.tokens) + more for prompt, more in zip(prompts, longer or repeat(0), strict=False)]


class Decoder:
    """One batch of prompts, read in every pass that a `Decoding` needs."""

    def __init__(
        self,
        engine: Engine,
        decoding: Decoding,
        prompts: Sequence[Encoded],
        new: int,
        patches: Sequence[PatchedFrom] = (),
    ) -> None:
        self.guidance = decoding.guidance
        whole = [prompt.tokens.cpu() for prompt in prompts]
        size = len(prompts), max(room_for(prompts, patches)) + new
        edits = bind(decoding, engine.model, [one.spans for one in prompts] + [one.spans for one in patches])
        self.sessions = [engine.session(edits, *size, [patch.splice for patch in patches])]
        self.prompts = [whole]
        if decoding.passes == 2:
            self.sessions.append(engine.session(Edits(), *size))
            if self.guidance is not None:
                spans = [prompt.spans[self.guidance.span] for prompt in prompts]
                whole = [tokens[~span.mask] for tokens, span in zip(whole, spans, strict=True)]
            self.prompts.append(whole)

    def start(
        self, replies: Sequence[Tokens], prefix: Prefix | None, *, only_last: bool = False
    ) -> StepLogits:
        """Read each prompt and the start of its reply. Give logits from each prompt's last token on, or the last."""
        keep = [1 if only_last else len(reply) + 1 for reply in replies]
        found = list[Logits]()
        for session, prompts in zip(self.sessions, self.prompts, strict=True):
            rows = [torch.cat(both) for both in zip(prompts, replies, strict=True)]
            found.append(session.start(rows, keep, None if found else prefix))
        return self._combined(found)

    def feed(self, tokens: Sequence[int]) -> StepLogits:
        """Add a token to each row."""
        rows = [torch.tensor([token]) for token in tokens]
        return self._combined([session.feed(rows, [1] * len(rows)) for session in self.sessions])

    def select(self, rows: Sequence[int]) -> None:
        """Keep these rows, in this order."""
        for session in self.sessions:
            session.select(rows)

    def _combined(self, logits: Sequence[Logits]) -> StepLogits:
        if self.guidance is not None:  # Its first pass is the unsteered one.
            return StepLogits(self.guidance._mix(*logits), logits[0])
        return StepLogits(logits[0], logits[-1])
