"""The forms of a task's scorer: a function of one reply, or a named rule or judge that takes them all."""

from collections.abc import Callable, Sequence
from typing import Any

from instrlens.judges import Judge, identity_of
from instrlens.scoring import Example, Reply, Rule, Scorer, name_of

TaskScorer = Callable[[Example, str], bool | float | None]
Ask = Callable[[list[str], list[str]], Sequence[float | None]]


def scorer_of(function: TaskScorer | Rule, name: str | None = None, **options: Any) -> Scorer:
    """The scorer of a rule, or of a function of an example and a reply's text. `options` are fields of `Scorer`."""
    if isinstance(function, Scorer | Rule):
        return Scorer.of(function) if isinstance(function, Rule) else function

    def batch(replies: Sequence[Reply]) -> list[bool | float | None]:
        return [function(reply.example, reply.text) for reply in replies]

    return Scorer(name or name_of(function), batch, **options)


def by_rule(function: TaskScorer, **options: Any) -> Scorer:
    """Name one of our own scoring functions "rule"."""
    return scorer_of(function, "rule", **options)


def judged(judge: Judge, ask: Ask, passes: Callable[[float], bool]) -> Scorer:
    """A scorer that asks a judge. A blank reply fails without being judged.

    Args:
        judge: The judge that `ask` uses. Results record its name.
        ask: `ask(requests, texts)` gives a verdict on each text, or None where it can't be parsed.
        passes: Says whether a verdict is a success.

    Returns:
        A scorer for `Task`, which judges many replies at once.

    Examples:
        >>> judge = il.judges.ZeroShot()
        >>> polite = il.tasks.judged(judge, lambda _, texts: judge.probability(texts, "politeness"), lambda p: p > 0.5)
        >>> il.Task("polite", "Be polite.", polite, validation=["Fix it."], test=["Go away."])
    """

    def batch(replies: Sequence[Reply]) -> list[bool | None]:
        asked = [i for i, reply in enumerate(replies) if reply.text.strip()]
        verdicts = ask([replies[i].example.text for i in asked], [replies[i].text for i in asked])
        scores: list[bool | None] = [False] * len(replies)
        for i, verdict in zip(asked, verdicts, strict=True):
            scores[i] = None if verdict is None else passes(verdict)
        return scores

    # The user's own functions may change between runs, so their verdicts are never checkpointed.
    own = str(getattr(getattr(ask, "func", ask), "__module__", "")).startswith("instrlens.")
    return Scorer(judge.name, batch, is_judge=True, identity=identity_of(judge) if own else None)
