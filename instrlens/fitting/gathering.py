"""Find replies that pass a check, for a fit that is given none.

Each source is tried on the prompts that still lack a reply, from the one that is likeliest to be right. A reply must
pass, be sound, and answer its own request.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from instrlens.engine import Model
from instrlens.errors import InputError
from instrlens.fitting.checks import Checker
from instrlens.fitting.measuring import is_sound
from instrlens.prompts import Encoded, PromptLike, as_reply, without_history
from instrlens.scoring import Question
from instrlens.steering import Generation, Guidance, generate, log_prob

FEWEST_REPLIES = 4
SAMPLES = 2
TEMPERATURE = 0.8
GUIDANCE = 2.0
# In nats. A reply answers its request if it is this much likelier there than after another. A bare word is not.
LEAST_RELEVANCE = 4.0

Writer = Callable[[Sequence[PromptLike]], list[Generation]]


class Gathered(NamedTuple):
    """The replies by their prompts' places, how many came from each source, and how many passed without answering."""

    replies: dict[int, Generation]
    sources: dict[str, int]
    bare: int


@dataclass(frozen=True)
class Gatherer:
    """Who writes the replies, and how. `running` holds `chat`, `fast` and `memory_mb`."""

    model: Model
    teacher: Model | None
    checker: Checker
    span: str
    seed: int
    max_new_tokens: int
    progress: bool
    running: dict[str, Any]

    def replies(self, prompts: Sequence[PromptLike]) -> Gathered:
        """Passing replies to the user's prompts. Too few are an error."""
        if self.teacher is not None and any(isinstance(prompt, Encoded) for prompt in prompts):
            raise InputError("A teacher encodes prompts for itself. Give their text, not il.encode's tokens.")
        short = list(map(without_history, prompts))
        if len(set(map(repr, short))) < 2:
            raise InputError(
                "The prompts have one request. To fit from a check, give a few dozen different ones."
            )

        def answers(at: int, reply: Generation) -> bool:
            other = next(one for one in [*short[at:], *short] if repr(one) != repr(short[at]))
            text = as_reply(reply.prompt, reply.text)
            here, there = log_prob(self.model, [short[at], other], text, **self.running)
            return here.total - there.total >= LEAST_RELEVANCE

        found = self._gather(prompts, answers, SAMPLES)
        if len(found.replies) < FEWEST_REPLIES:
            aside = f" Another {found.bare} passed, but didn't answer their requests." if found.bare else ""
            raise InputError(
                f"Only {len(found.replies)} of the {len(prompts)} prompts got a reply that passes the check, and a "
                f"fit needs {FEWEST_REPLIES}.{aside} Give replies of your own, name a larger model as teacher=, or "
                f"give more prompts. If the check needs more than {self.max_new_tokens} tokens, raise max_new_tokens."
            )
        return found

    def right_answers(self, questions: Sequence[Question], asked: Sequence[PromptLike]) -> Gathered:
        """Replies that pass and are right. `asked` holds each question under the rule."""
        return self._gather(asked, lambda at, reply: questions[at].is_answered_by(reply.text), samples=0)

    def _gather(
        self, prompts: Sequence[PromptLike], answers: Callable[[int, Generation], bool], samples: int
    ) -> Gathered:
        found: dict[int, Generation] = {}
        counts = Counter[str]()
        bare = 0
        for source, write, asked in self._sources(prompts, samples):
            lacking = [at for at in range(len(prompts)) if at not in found]
            if not lacking:
                break
            for at, reply in zip(lacking, write([asked[at] for at in lacking]), strict=True):
                if not is_sound(reply) or not self.checker.passes(reply.text):
                    continue
                if answers(at, reply):
                    found[at] = reply
                    counts[source] += 1
                else:
                    bare += 1
        return Gathered(dict(sorted(found.items())), dict(counts), bare)

    def _sources(
        self, prompts: Sequence[PromptLike], samples: int
    ) -> Iterator[tuple[str, Writer, Sequence[PromptLike]]]:
        """Each source's name, its writer, and the prompts as that is to read them."""
        short = list(map(without_history, prompts))
        write = partial(generate, max_new_tokens=self.max_new_tokens, progress=self.progress, **self.running)
        own = partial(write, self.model)
        yield "the model's own", own, prompts
        if any(brief is not whole for brief, whole in zip(short, prompts, strict=True)):
            yield "from a short chat", own, short
        if self.teacher is not None and not any(isinstance(prompt, Encoded) for prompt in prompts):
            yield "the teacher's", partial(write, self.teacher), short
        yield "guided", partial(own, steer=Guidance(GUIDANCE, span=self.span)), short
        for draw in range(samples):
            yield "sampled", partial(own, temperature=TEMPERATURE, seed=samples * self.seed + draw), short
