"""Screen pairs by their whole greedy replies, and write the replies of patched runs."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

import torch
from typing_extensions import Self

from instrlens.engine import ABSENT, Edits, Engine, Splice, Steering, bind
from instrlens.errors import CheckError, check_count
from instrlens.experiment.examples import Drop, Prepared
from instrlens.experiment.screening import Screen
from instrlens.experiment.spans import LAST
from instrlens.models import Adapter
from instrlens.prompts import INSTRUCTION, Encoded, SpanMask, Spans, is_thinking, reasoning_length
from instrlens.scoring import NOT_APPLICABLE, PASSES, Reply, Scorer
from instrlens.steering import Generation, PatchedFrom, continue_prompts

SCORED_TOKENS = 32  # Of a reply that is read to its end, so many give the log-probability.


def trace_length(reply: Generation) -> int:
    """How many tokens a reply thinks before its answer. Its last token is never among them."""
    if not is_thinking(reply.prompt):
        return 0
    return min(reasoning_length(reply.prompt, reply.tokens.tolist()), len(reply.with_end) - 1)


@dataclass(frozen=True)
class OnBothPrompts:
    """A method that suits a pair's base, for its source too, which may have another instruction or none."""

    steer: Steering | None

    def _edits(self, model: Adapter, rows: Sequence[Mapping[str, SpanMask]]) -> Edits:
        return bind(self.steer, model, list(map(_for_any_instruction, rows)))


def _for_any_instruction(row: Mapping[str, SpanMask]) -> Spans:
    # A mask that is made anew doesn't know its text, which a fitted table would refuse.
    bare = {name: SpanMask(span.mask) for name, span in row.items()}
    return Spans({INSTRUCTION: ABSENT, **bare}, last_token=row.last_token if isinstance(row, Spans) else None)


@dataclass(frozen=True)
class ReplyScreen(Screen, ABC):
    """Judges each pair by the greedy replies to its prompts, and gives it a continuation."""

    steer: Steering | None

    reads_whole_answers = True

    @abstractmethod
    def reply_length(self, pair: Prepared) -> int:
        """How many tokens of each reply it needs."""

    def limit(self, pair: Prepared) -> int | None:
        """The most tokens to write. None reads each reply to its end."""
        return self.reply_length(pair)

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
            replies: dict[int | None, Iterator[Generation]] = {}
            for length in set(map(self.limit, pairs)):
                alike = [pair for pair in pairs if self.limit(pair) == length]
                prompts = [prompt for pair in alike for prompt in pair.steered]
                replies[length] = iter(continue_prompts(engine, prompts, OnBothPrompts(self.steer), length))
            judged: list[Prepared | Drop] = []
            try:
                for one in some:
                    if isinstance(one, Prepared) and one.continuation is None:
                        one = self.judge(one, list(islice(replies[self.limit(one)], len(one.prompts))))
                        one = self.unless_too_long(one, engine.model.n_ctx)
                    judged.append(one)
            except CheckError:
                yield judged  # The pairs before this one are still measured.
                raise
            yield judged


@dataclass(frozen=True)
class RuleScreen(ReplyScreen):
    """Keeps a pair if the base's reply passes and the source's fails or, with no check, if the two differ.

    Its continuation is then the first prompt's reply, with the token that ends it. Any trace in it is not scored.
    """

    scorer: Scorer | None
    max_new_tokens: int | None

    together = 2

    @classmethod
    def of(cls, options: Mapping[str, Any]) -> Self:
        """The screen that an analysis's shared keywords ask for."""
        check = options.get("check")
        limit = options.get("max_new_tokens")
        if limit is not None:
            check_count("max_new_tokens", limit)
        elif check is None:
            limit = SCORED_TOKENS
        return cls(options.get("steer"), None if check is None else Scorer.of(check), limit and int(limit))

    @property
    def settings(self) -> dict[str, Any]:
        check = self.scorer and self.scorer.name
        return {"scoring": "replies", "check": check, "max_new_tokens": self.max_new_tokens}

    def reply_length(self, pair: Prepared) -> int:
        if pair.continuation is not None:
            return len(pair.continuation)
        return self.max_new_tokens or SCORED_TOKENS

    def limit(self, pair: Prepared) -> int | None:
        return self.max_new_tokens

    def verdict(self, reply: Generation, base: Encoded) -> str:
        """The verdict on any of a pair's replies, under the rule of its `base`."""
        assert self.scorer is not None
        return self.scorer.verdict(self._under_rule(reply, base))

    def _under_rule(self, reply: Generation, base: Encoded) -> Reply:
        return Reply.to(base, reply.text, reply.stop_reason, self.max_new_tokens)

    def judge(self, pair: Prepared, replies: Sequence[Generation]) -> Prepared | Drop:
        named = dict(zip(pair.names, replies, strict=True))
        texts = {name: reply.text for name, reply in named.items()}
        if reason := self._reason_to_drop(named["base"], named["source"]):
            detail = f"the base replied {texts['base']!r}, and the source {texts['source']!r}"
            return Drop(pair.index, reason, detail)
        unscored = trace_length(replies[0])
        tokens = replies[0].with_end[: unscored + self.reply_length(pair)]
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
            unscored=unscored,
            replies=tuple(texts.values()),
        )

    def _reason_to_drop(self, base: Generation, source: Generation) -> str | None:
        if self.scorer is None:
            return "same_reply" if base.text == source.text else None
        replies = [self._under_rule(reply, base.prompt) for reply in (base, source)]
        scores = self.scorer.score(replies, asks_unsound=True)
        for name, (verdict, raw, _) in zip(("base", "source"), scores, strict=True):
            if verdict == NOT_APPLICABLE:
                return verdict
            if raw != 0 and verdict != PASSES:  # The check can't judge it, or is overruled.
                return f"{name}_{verdict}"
        base_passes, source_passes = (score.verdict == PASSES for score in scores)
        if source_passes:
            return "both_pass" if base_passes else "only_source_passes"
        return None if base_passes else "both_fail"

    def patched_replies(
        self, engine: Engine, pairs: Sequence[Prepared], layers: Sequence[int]
    ) -> list[list[Generation]]:
        """Each pair's greedy reply with its instruction patched at each layer. All are rows of one batch."""
        prompts = []
        patches = []
        for pair in pairs:
            assert pair.opening is not None
            source_opening = pair.source.tokens[: pair.opening - len(pair.base.tokens)].cpu()
            for layer in layers:
                prompts.append(pair.base)
                patches.append(PatchedFrom(Splice(layer, pair.opening, source_opening), pair.source.spans))
        steer = OnBothPrompts(self.steer)
        found = continue_prompts(engine, prompts, steer, self.max_new_tokens, patches=patches)
        return [found[first : first + len(layers)] for first in range(0, len(found), len(layers))]
