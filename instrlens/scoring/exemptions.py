"""What a rule itself asks of a reply is no harm. Its check is asked what that is, on replies that a method mended.

1. It asks for other content if it rejects the model's own reply between the start and the end of a passing one. So
   does a conditional rule, which says what to answer.
2. It asks for a shorter reply if it also rejects a passing one that is repeated to the old length.
3. It asks for another language if it asks for other content, and the mended replies' words are new to the requests
   and to the unsteered replies that don't keep it.
"""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool

from instrlens.prompts import Encoded
from instrlens.scoring.scorer import Reply, Scorer
from instrlens.scoring.trials import ScoredReply
from instrlens.scoring.verdicts import FAILS, NOT_APPLICABLE, PASSES

PROBES = 8  # Replies by which a rule is tested.
EDGE = 80  # Characters of a reply's start, and of its end, that may be the rule's own.
NEW_WORDS = 0.5  # With a larger share of new words, replies are in another language.

Pair = tuple[ScoredReply, ScoredReply]  # The unsteered reply, and the steered one.


class Exemptions(NamedTuple):
    """For each request, whether a rule asks for that change to its reply."""

    content: Bool[np.ndarray, " request"]
    length: Bool[np.ndarray, " request"]
    language: Bool[np.ndarray, " request"]


def exemptions(
    prompts: Sequence[Encoded], scorers: Sequence[Scorer], by_rule: Sequence[Sequence[Pair]]
) -> Exemptions:
    """What any of some rules asks for. It asks nothing of a reply that keeps it already."""
    asked = [_asked(prompts, scorer, pairs) for scorer, pairs in zip(scorers, by_rule, strict=True)]
    return Exemptions(*np.any(asked, axis=0))


def _asked(prompts: Sequence[Encoded], scorer: Scorer, pairs: Sequence[Pair]) -> Exemptions:
    mended = [
        at for at, (before, after) in enumerate(pairs) if (before.verdict, after.verdict) == (FAILS, PASSES)
    ]
    longest = sorted(mended, key=lambda at: -len(pairs[at][0].text))[:PROBES]

    def rejects(probe: Callable[[str, str], str]) -> bool:
        probes = [
            Reply.to(prompts[at], probe(*(one.text for one in pairs[at])), "end", None) for at in longest
        ]
        return sum((value or 0) < 0.5 for value in scorer.values(probes)) > len(probes) / 2

    is_conditional = scorer.when is not None
    content = is_conditional or rejects(lambda old, new: f"{new[:EDGE]} {old} {new[-EDGE:]}")
    length = is_conditional or (
        content and rejects(lambda old, new: " ".join([new] * (1 + len(old) // len(new))))
    )
    known = [prompt.text for prompt in prompts]
    known += [before.text for before, _ in pairs if before.verdict != PASSES]
    language = content and _are_new([pairs[at][1].text for at in mended], known)
    broken = np.array([before.verdict not in (PASSES, NOT_APPLICABLE) for before, _ in pairs])
    return Exemptions(broken & content, broken & length, broken & language)


def _are_new(texts: Sequence[str], known: Sequence[str]) -> bool:
    """Whether most words of some texts are new, both in all and among the distinct ones. One stock phrase is not."""
    words, old = (re.findall(r"\w+", " ".join(some).casefold()) for some in (texts, known))
    new = set(words).difference(old)
    n_new = sum(word in new for word in words)
    return n_new > NEW_WORDS * len(words) and len(new) > NEW_WORDS * len(set(words))
