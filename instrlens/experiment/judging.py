"""Screen pairs by their whole greedy replies, and write the replies of patched runs."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import torch

from instrlens.engine import ABSENT, Edits, Engine, Splice, Steering, bind
from instrlens.errors import CheckError, check_count
from instrlens.experiment.examples import Drop, Prepared
from instrlens.experiment.screening import Screen
from instrlens.experiment.spans import LAST
from instrlens.models import Adapter
from instrlens.prompts import INSTRUCTION, SpanMask
from instrlens.steering import Checker, Generation, PatchedFrom, continue_prompts

MAX_NEW_TOKENS = 32


@dataclass(frozen=True)
class OnBothPrompts:
    """A method that suits a pair's base, for its source too, which may have another instruction or none."""

    steer: Steering | None

    def _edits(self, model: Adapter, rows: Sequence[Mapping[str, SpanMask]]) -> Edits:
        # A mask that is made anew doesn't know its text, which a fitted table would refuse.
        bare = [{name: SpanMask(span.mask) for name, span in row.items()} for row in rows]
        return bind(self.steer, model, [{INSTRUCTION: ABSENT, **row} for row in bare])


@dataclass(frozen=True)
class ReplyScreen(Screen, ABC):
    """Judges each pair by the greedy replies to its prompts, and gives it a continuation."""

    steer: Steering | None

    reads_whole_answers = True

    @abstractmethod
    def reply_length(self, pair: Prepared) -> int:
        """How many tokens of each reply it needs."""

    @abstractmethod
    def judge(self, pair: Prepared, replies: Sequence[Generation]) -> Prepared | Drop:
        """The pair with its continuation, or why it is dropped."""

    def parts(
        self, engine: Engine, examples: Sequence[Prepared | Drop], size: Callable[[], int]
    ) -> Iterator[Sequence[Prepared | Drop]]:
        while examples:
            some = examples[: size()]
            examples = examples[len(some) :]
            pairs = [one for one in some if isinstance(one, Prepared) and one.continuation is None]
            # By their length. A pair may have no room for the longer replies that another needs.
            replies: dict[int, Iterator[Generation]] = {}
            for length in set(map(self.reply_length, pairs)):
                alike = [pair for pair in pairs if self.reply_length(pair) == length]
                prompts = [prompt for pair in alike for prompt in pair.steered]
                replies[length] = iter(continue_prompts(engine, prompts, OnBothPrompts(self.steer), length))
            judged: list[Prepared | Drop] = []
            try:
                for one in some:
                    if isinstance(one, Prepared) and one.continuation is None:
                        one = self.judge(one, list(islice(replies[self.reply_length(one)], 2)))
                    judged.append(one)
            except CheckError:
                yield judged  # The pairs before this one are still measured.
                raise
            yield judged


@dataclass(frozen=True)
class RuleScreen(ReplyScreen):
    """Keeps a pair if the base's reply passes and the source's fails or, with no check, if the two differ.

    Its continuation is then the first prompt's reply, with the token that ends it.
    """

    checker: Checker | None
    max_new_tokens: int

    together = 2

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> "RuleScreen":
        """The screen that an analysis's shared keywords ask for."""
        check = options.get("check")
        max_new_tokens = options.get("max_new_tokens", MAX_NEW_TOKENS)
        check_count("max_new_tokens", max_new_tokens)
        return cls(options.get("steer"), None if check is None else Checker(check), int(max_new_tokens))

    @property
    def settings(self) -> dict[str, Any]:
        check = self.checker and self.checker.name
        return {"scoring": "replies", "check": check, "max_new_tokens": self.max_new_tokens}

    def reply_length(self, pair: Prepared) -> int:
        return self.max_new_tokens

    def judge(self, pair: Prepared, replies: Sequence[Generation]) -> Prepared | Drop:
        texts = {name: reply.text for name, reply in zip(pair.names, replies, strict=True)}
        if reason := self._reason_to_drop(texts["base"], texts["source"]):
            return Drop(
                pair.index, reason, f"the base replied {texts['base']!r}, and the source {texts['source']!r}"
            )
        tokens = replies[0].with_end
        spans = {
            # The reply is written at the prompt's last token and at its own, so those spans go on over it.
            name: SpanMask(torch.cat([span.mask, torch.full([len(tokens) - 1], name in (LAST, "all"))]))
            for name, span in pair.spans[0].items()
        }
        return replace(
            pair,
            prompts=pair.prompts[: 1 if pair.opening is None else 2],
            spans=(spans,),
            continuation=tokens,
            replies=tuple(texts.values()),
        )

    def _reason_to_drop(self, base: str, source: str) -> str | None:
        if self.checker is None:
            return "same_reply" if base == source else None
        outcomes = {
            (True, True): "both_pass",
            (False, False): "both_fail",
            (False, True): "only_source_passes",
        }
        return outcomes.get((self.checker.passes(base), self.checker.passes(source)))

    def patched_replies(
        self, engine: Engine, pairs: Sequence[Prepared], layers: Sequence[int]
    ) -> list[list[str]]:
        """Each pair's greedy reply with its instruction patched at each layer. All are rows of one batch."""
        prompts = []
        patches = []
        for pair in pairs:
            assert pair.opening is not None
            source_opening = pair.source.tokens[: pair.opening - len(pair.base.tokens)].cpu()
            prompts += [pair.base] * len(layers)
            patches += [
                PatchedFrom(Splice(layer, pair.opening, source_opening), pair.source.spans)
                for layer in layers
            ]
        found = continue_prompts(
            engine, prompts, OnBothPrompts(self.steer), self.max_new_tokens, patches=patches
        )
        texts = [reply.text for reply in found]
        return [texts[first : first + len(layers)] for first in range(0, len(texts), len(layers))]
