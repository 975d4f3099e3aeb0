"""Read answers off clean and patched runs. A run that begins an answer is followed until its word ends."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import product
from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor

from instrlens.engine import PatchBranch, PromptContinuation, Rerun, Runs, Variant, followers
from instrlens.experiment.labels import Label, margin
from instrlens.experiment.replies import AnswerReader
from instrlens.prompts import Spelling


class Asked(NamedTuple):
    """A label, the pair's other one, and the clean run of the prompt that the first answers."""

    label: Label
    other: Label
    group: int
    side: int


def find_answer_tokens(runs: Runs, asked: Sequence[Asked]) -> list[Label]:
    """Follow each label's best whole token, and the longer spellings that outrank it, to see where they lead."""
    replies: dict[tuple[int, Spelling], AnswerReader] = {}
    for at, (label, other, group, side) in enumerate(asked):
        for way in _worth_following(label, runs.logits[group][side, -1]):
            replies[at, way] = AnswerReader(runs.model.tokenizer, (label, other))
            replies[at, way].add(way[0])
    chances: dict[tuple[int, Spelling], float] = {}
    feeds = {(at, way): way for (at, way), reply in replies.items() if reply.answer is None}
    while feeds:
        continuations = [
            PromptContinuation(asked[at].group, asked[at].side, fed) for (at, _), fed in feeds.items()
        ]
        later = runs.logits_after(continuations)
        for key, (group, side, fed), rest in zip(feeds, continuations, later, strict=True):
            logits = torch.cat([runs.logits[group][side, -1:], rest]).float()
            chances.setdefault(key, float(logits.log_softmax(dim=-1)[range(len(fed)), fed].sum()))
            replies[key].read(tuple(fed), rest.argmax(dim=-1).tolist())
        feeds = {key: replies[key].guess() for key in feeds if replies[key].answer is None}
    outcomes: list[dict[Spelling, AnswerReader]] = [{} for _ in asked]
    for at, way in sorted(replies, key=lambda key: -chances.get(key, 0.0)):
        outcomes[at][way] = replies[at, way]
    return [_with_tokens(one.label, found) for one, found in zip(asked, outcomes, strict=True)]


def _worth_following(label: Label, logits: Float[Tensor, " vocab"]) -> list[Spelling]:
    longer = [way for way in label.spellings if len(way) > 1 and way[0] not in label.shared]
    if not label.whole:
        return longer
    best = label.whole[int(logits[label.whole].argmax())]
    return [(best,), *(way for way in longer if logits[way[0]] > logits[best])]


def _with_tokens(label: Label, replies: Mapping[Spelling, AnswerReader]) -> Label:
    """The label, given the reply that each spelling began, the likeliest first."""
    right = [way for way, reply in replies.items() if reply.answer == 0]
    spelled = tuple(way for way in right if len(way) > 1)
    if right:
        return replace(label, spelled=spelled, clean_reply=replies[(spelled or right)[0]].tokens)
    return replace(label, spelled=() if label.whole else (next(iter(replies)),), unspelled=True)


def warn_of_unspelled(labels: Sequence[Label], warn: Callable[[str], None]) -> None:
    """Say so where an analysis that drops nothing has to score a token that leads elsewhere."""
    if texts := [label.text for label in labels if label.unspelled]:
        warn(
            f"For {len(texts)} of the answers, such as {texts[0]!r}, the model doesn't go on to spell the answer "
            "from its first token, or runs on into a longer word. Each is scored by the first token of its "
            "likeliest spelling, which may stand for other words too. Choose pairs that find_onset keeps."
        )


def chosen_token(
    logits: Float[Tensor, "*run vocab"], labels: Sequence[Label], scoring: str
) -> Int[Tensor, "*run"]:
    """The top token of the vocabulary or, for "choice", of the answers. A tie goes to the later one."""
    if scoring == "argmax":
        return logits.argmax(dim=-1).cpu()
    tokens = [token for label in reversed(labels) for token in label.tokens]
    return torch.tensor(tokens)[logits[..., tokens].argmax(dim=-1).cpu()]


def score_branches(
    runs: Runs,
    branches: Sequence[PatchBranch | Rerun],
    variants: Sequence[Variant],
    labels: Sequence[Sequence[Label]],
    scoring: str,
) -> tuple[Int[Tensor, "branch variant"], Float[Tensor, "branch variant"]]:
    """Which of its branch's `labels` each run gives, or `NEITHER`, and the first's margin over the second.

    Every run is taken to its reply's first token. Only one that may then be giving an answer is fed more: a guess
    at the rest, of which one pass shows how far it holds.
    """
    replies = [[AnswerReader(runs.model.tokenizer, both) for _ in variants] for both in labels]
    margins = torch.empty(len(branches), len(variants), dtype=torch.float32)
    guesses = []
    for branch, both in zip(branches, labels, strict=True):
        changes_nothing = (
            isinstance(branch, PatchBranch) and not (branch.span & runs.groups[branch.group].differs).any()
        )
        guesses.append(both[1 if changes_nothing else 0].clean_reply[:-1])
    for follower in followers(runs, branches, variants):
        for at, logits in follower.begin(guesses):
            margins[at, follower.under] = margin(logits[:, 0], *labels[at][:2])
            firsts = chosen_token(logits[:, 0], labels[at], scoring).tolist()
            tops = logits[:, 1:].argmax(dim=-1).tolist()
            for variant, first, top in zip(follower.under, firsts, tops, strict=True):
                replies[at][variant].add(first)
                replies[at][variant].read(guesses[at][: len(top)], top)
        followed = product(follower.some, follower.under)
        going = {(at, variant): replies[at][variant] for at, variant in followed}
        while feeds := {run: reply.guess() for run, reply in going.items() if reply.answer is None}:
            for run, top in follower.top_tokens(feeds).items():
                going[run].read(feeds[run], top)
    return torch.tensor([[reply.answer for reply in row] for row in replies]), margins
