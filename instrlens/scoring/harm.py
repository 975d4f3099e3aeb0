"""What a method costs: its replies against the unsteered model's replies to the same requests.

1. Leave out what the rule itself asks for (`exemptions`): other words, a shorter reply, or another language.
2. Measure the loss of right answers, of sound replies, of length, of content, and of each rule's passes.
"""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

from instrlens.prompts import Encoded
from instrlens.scoring.examples import Example
from instrlens.scoring.exemptions import Pair, exemptions
from instrlens.scoring.questions import ENGLISH, find_answer
from instrlens.scoring.scorer import Scorer
from instrlens.scoring.trials import ScoredReply, Trial
from instrlens.scoring.verdicts import CUT_OFF, NOT_APPLICABLE, PASSES
from instrlens.stats import difference_interval, estimate, estimate_mean, wilson
from instrlens.steering import FEWEST_BEFORE, RIGHT_ANSWERS, Loss, instruction_in, is_broken

ANY_REPLY = Scorer("any sound reply", lambda replies: [True] * len(replies))
"""The scorer to evaluate with where there is no rule."""
LENGTH_WEIGHT = 0.5  # Replies that are a fifth shorter do as much harm as a tenth fewer right answers.
LEAST_SIMILARITY = 0.1  # A reply that is less like the unsteered one says something else.


def measure_harm(
    prompts: Sequence[Encoded],
    questions: Sequence[Example | None],
    scorers: Sequence[Scorer],
    unsteered: Sequence[Trial],
    steered: Sequence[Trial],
    n_taught: int = 1,
) -> list[Loss]:
    """Each loss that the replies can show. `harm_of` makes one number of them.

    Args:
        prompts: What the unsteered model read.
        questions: For each prompt, the question with a known answer that it asks, or None.
        scorers: Every rule, whether the method is meant for it or not. With none, give `[ANY_REPLY]`.
        unsteered: A trial for each scorer, as from `evaluate_rules`.
        steered: The same under the method, which may also be a change to the prompts.
        n_taught: How many of the first scorers the method is meant for. Only those can ask for a change.
    """
    by_rule = [_pairs(*both) for both in zip(unsteered, steered, strict=True)]
    pairs = by_rule[0]
    exempt = exemptions(prompts, scorers[:n_taught], by_rule[:n_taught])
    right = [
        [bool(find_answer(question, reply.text)) for reply in pair]
        for question, pair, is_translated in zip(questions, pairs, exempt.language, strict=True)
        if question and question.answer and not (is_translated and question.kind == ENGLISH)
    ]
    sound = np.array(
        [
            [is_sound(prompt, reply) and reply.verdict != CUT_OFF for reply in pair]
            for prompt, pair in zip(prompts, pairs, strict=True)
        ]
    )
    losses = _lost(RIGHT_ANSWERS, right) + _lost("sound replies", sound.tolist())
    losses += _length_lost([pairs[at] for at in np.flatnonzero(sound.all(axis=1) & ~exempt.length)])
    losses += _content_lost([pairs[at] for at in np.flatnonzero(sound.all(axis=1) & ~exempt.content)])
    for scorer, judged in zip(scorers, by_rule, strict=True):
        passes = [
            [one.verdict == PASSES for one in pair] for pair in judged if pair[0].verdict != NOT_APPLICABLE
        ]
        if scorer is not ANY_REPLY and any(before for before, _ in passes):
            losses += _lost(f"passes of {scorer.rule or scorer.name!r}", passes)
    return losses


def _pairs(unsteered: Trial, steered: Trial) -> list[Pair]:
    return list(zip(unsteered.replies, steered.replies, strict=True))


def is_sound(prompt: Encoded, reply: ScoredReply) -> bool:
    """Whether a reply neither loops, recites nor is broken. A verdict doesn't tell where the rule doesn't apply."""
    return not reply.flags and not is_broken(reply.text, instruction_in(prompt))


def _lost(measure: str, outcomes: Sequence[Sequence[bool]]) -> list[Loss]:
    """The net loss among yeses before and after, as a share of those before. One of very few counts for less."""
    if not outcomes:
        return []
    before, after = np.array(outcomes, dtype=float).T
    scale = len(before) / max(before.sum(), FEWEST_BEFORE)
    low, high = difference_interval(before - after, seed=0)
    share = (before - after).sum() / max(before.sum(), FEWEST_BEFORE)
    return [Loss(measure, float(share), float(scale * low), float(scale * high), int(before.sum()))]


def _length_lost(pairs: Sequence[Pair]) -> list[Loss]:
    """The share of tokens that is lost. Under a user's limit, a reply counts up to that."""
    if len(pairs) < 2:
        return []
    before, after = np.array([[reply.new_tokens for reply in pair] for pair in pairs], dtype=float).T
    lost = estimate(lambda old, new: 1 - new.sum(axis=1) / old.sum(axis=1), before, after, seed=0)
    return [Loss("length", float(lost.value), float(lost.low), float(lost.high), len(pairs), LENGTH_WEIGHT)]


def _content_lost(pairs: Sequence[Pair]) -> list[Loss]:
    """The share of replies that say something else, and how far the wording moves in the mean.

    The least change to a model sends greedy replies another way, so the wording is no part of the harm.
    """
    if len(pairs) < 2:
        return []
    similarities = _similarities(pairs)
    n_moved = int((similarities < LEAST_SIMILARITY).sum())
    low, high = wilson(n_moved, len(pairs))
    moved = estimate_mean(1 - similarities, seed=0)
    return [
        Loss("content", n_moved / len(pairs), float(low), float(high), len(pairs)),
        Loss("wording", float(moved.value), float(moved.low), float(moved.high), len(pairs), weight=0.0),
    ]


def _similarities(pairs: Sequence[Pair]) -> Float[np.ndarray, " pair"]:
    """The cosine of each pair's TF-IDF vectors. They count runs of characters, which every script has."""
    from sklearn.feature_extraction.text import TfidfVectorizer  # It takes a second to import.

    texts = [reply.text for pair in pairs for reply in pair]
    vectors = TfidfVectorizer(analyzer="char_wb", ngram_range=(4, 4)).fit_transform(texts)
    return np.asarray(vectors[::2].multiply(vectors[1::2]).sum(axis=1)).ravel().clip(max=1)
