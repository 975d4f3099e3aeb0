"""What a method costs: its replies against the unsteered model's replies to the same requests.

1. Leave out what the rule itself asks for (`exemptions`): other words, a shorter reply, or another language.
2. Measure the loss of right answers, of sound replies, of length, of content, and of each rule's passes.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import compress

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
Harm = dict[Loss, list[int]]  # Each loss, with the places of the replies that lose what it measures.


def measure_harm(
    prompts: Sequence[Encoded],
    questions: Sequence[Example | None],
    scorers: Sequence[Scorer],
    unsteered: Sequence[Trial],
    steered: Sequence[Trial],
    n_taught: int = 1,
) -> Harm:
    """Each loss that the replies can show, with the replies behind it. `harm_of` makes one number of the losses.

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
    right = {
        at: [bool(find_answer(question, reply.text)) for reply in pairs[at]]
        for at, question in enumerate(questions)
        if question and question.answer and not (exempt.language[at] and question.kind == ENGLISH)
    }
    sound = {
        at: [is_sound(prompt, reply) and reply.verdict != CUT_OFF for reply in pairs[at]]
        for at, prompt in enumerate(prompts)
    }
    both_sound = [at for at in sound if all(sound[at])]
    harm = _lost(RIGHT_ANSWERS, right) | _lost("sound replies", sound)
    harm |= _length_lost({at: pairs[at] for at in both_sound if not exempt.length[at]})
    harm |= _content_lost({at: pairs[at] for at in both_sound if not exempt.content[at]})
    for scorer, judged in zip(scorers, by_rule, strict=True):
        passes = {
            at: [one.verdict == PASSES for one in pair]
            for at, pair in enumerate(judged)
            if pair[0].verdict != NOT_APPLICABLE
        }
        if scorer is not ANY_REPLY and any(before for before, _ in passes.values()):
            harm |= _lost(f"passes of {scorer.rule or scorer.name!r}", passes)
    return harm


def _pairs(unsteered: Trial, steered: Trial) -> list[Pair]:
    return list(zip(unsteered.replies, steered.replies, strict=True))


def is_sound(prompt: Encoded, reply: ScoredReply) -> bool:
    """Whether a reply neither loops, recites nor is broken. A verdict doesn't tell where the rule doesn't apply."""
    return not reply.flags and not is_broken(reply.text, instruction_in(prompt))


def _lost(measure: str, outcomes: Mapping[int, Sequence[bool]]) -> Harm:
    """The net loss among yeses before and after, as a share of those before. One of very few counts for less."""
    if not outcomes:
        return {}
    before, after = np.array(list(outcomes.values()), dtype=float).T
    scale = len(before) / max(before.sum(), FEWEST_BEFORE)
    low, high = difference_interval(before - after, seed=0)
    share = (before - after).sum() / max(before.sum(), FEWEST_BEFORE)
    loss = Loss(measure, float(share), float(scale * low), float(scale * high), int(before.sum()))
    return {loss: list(compress(outcomes, before > after))}


def _length_lost(pairs: Mapping[int, Pair]) -> Harm:
    """The share of tokens that is lost, and the replies that lose most. Under a user's limit, they count up to that."""
    if len(pairs) < 2:
        return {}
    before, after = np.array([[reply.new_tokens for reply in pair] for pair in pairs.values()], dtype=float).T
    lost = estimate(lambda old, new: 1 - new.sum(axis=1) / old.sum(axis=1), before, after, seed=0)
    loss = Loss("length", float(lost.value), float(lost.low), float(lost.high), len(pairs), LENGTH_WEIGHT)
    tokens_lost = Counter(dict(zip(pairs, before - after, strict=True)))
    return {loss: [at for at, count in tokens_lost.most_common() if count > 0]}


def _content_lost(pairs: Mapping[int, Pair]) -> Harm:
    """The share of replies that say something else, and how far the wording moves in the mean.

    The least change to a model sends greedy replies another way, so the wording is no part of the harm.
    """
    if len(pairs) < 2:
        return {}
    similarities = _similarities(list(pairs.values()))
    unlike = list(compress(pairs, similarities < LEAST_SIMILARITY))
    low, high = wilson(len(unlike), len(pairs))
    moved = estimate_mean(1 - similarities, seed=0)
    content = Loss("content", len(unlike) / len(pairs), float(low), float(high), len(pairs))
    wording = Loss("wording", float(moved.value), float(moved.low), float(moved.high), len(pairs), weight=0.0)
    return {content: unlike, wording: []}


def _similarities(pairs: Sequence[Pair]) -> Float[np.ndarray, " pair"]:
    """The cosine of each pair's TF-IDF vectors. They count runs of characters, which every script has."""
    from sklearn.feature_extraction.text import TfidfVectorizer  # It takes a second to import.

    texts = [reply.text for pair in pairs for reply in pair]
    vectors = TfidfVectorizer(analyzer="char_wb", ngram_range=(4, 4)).fit_transform(texts)
    return np.asarray(vectors[::2].multiply(vectors[1::2]).sum(axis=1)).ravel().clip(max=1)
