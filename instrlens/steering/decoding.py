"""The passes behind each generated token: the steered one, and those that guidance and a gate add."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import repeat
from typing import NamedTuple

import torch

from instrlens.engine import Edits, Engine, Logits, Prefix, Splice, Steering, bind
from instrlens.models import Adapter, Tokens
from instrlens.prompts import Encoded, SpanMask
from instrlens.steering.gate import Gated
from instrlens.steering.guidance import Guidance
from instrlens.steering.method import SpansByRow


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
