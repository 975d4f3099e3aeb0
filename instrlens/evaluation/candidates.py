"""The repairs that `fix` tries, the cheapest first. Each is made from the practice chats alone."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, Literal, get_args

from instrlens.errors import InputError
from instrlens.evaluation.evaluator import Evaluator
from instrlens.evaluation.logs import LoggedTurn, PromptChange
from instrlens.evaluation.search import make_grid, search
from instrlens.evaluation.settings import Setting
from instrlens.fitting import Fit, FitOptions
from instrlens.scoring import NOT_APPLICABLE, PASSES, Rule, Scorer
from instrlens.steering import FittedMethod, HeadBoost, KVBoost

CandidateName = Literal["repeated", "reworded", "examples", "instaboost", "headboost", "kvboost"]
CANDIDATES: tuple[str, ...] = get_args(CandidateName)
MOST_EXAMPLES = 6


@dataclass(frozen=True)
class Candidates:
    """The candidates for one rule.

    Attributes:
        evaluator: Its task is that rule, and its validation split is `practice`.
        others: The user's other rules.
    """

    evaluator: Evaluator
    practice: Sequence[LoggedTurn]
    rule: Rule
    others: Sequence[Rule]
    rewordings: Sequence[str]
    fit_options: FitOptions

    def named(self, names: Sequence[str]) -> Iterator[tuple[str, Callable[[], Setting]]]:
        """Each of these candidates' label, and what makes it. That raises an error if it can't be made."""
        makers: dict[str, Sequence[Callable[[], Setting]]] = {
            "repeated": [partial(self._changing, "said again after the request", repeated=True)],
            "reworded": [partial(self._changing, text, rewording=text) for text in self.rewordings],
            "examples": [self._examples],
            "instaboost": [self._boost],
            "headboost": [partial(self._fitted, HeadBoost)],
            "kvboost": [partial(self._fitted, KVBoost)],
        }
        for name in (name for name in CANDIDATES if name in names):
            for number, make in enumerate(makers[name], start=1):
                yield f"{name} {number}" if len(makers[name]) > 1 else name, make

    def _changing(self, label: str, **change: Any) -> Setting:
        return Setting(label, None, True, change=PromptChange(self.rule.text, **change))

    @cached_property
    def _solved(self) -> dict[tuple[int, int], str]:
        """The logged replies that keep the rule, by their turns' places. Those that break fewest others come first."""
        logged = [(turn.place, turn.logged) for turn in self.practice if turn.logged]
        own, *others = map(Scorer.of, [self.rule, *self.others])
        passing = [(place, reply) for place, reply in logged if own.verdict(reply) == PASSES]
        passing.sort(
            key=lambda one: sum(other.verdict(one[1]) not in (PASSES, NOT_APPLICABLE) for other in others)
        )
        return {place: reply.text for place, reply in passing}

    def _examples(self) -> Setting:
        asking = {turn.place: turn.request for turn in self.practice if turn.messages[-1]["role"] == "user"}
        replies = dict[str, str]()
        for place, reply in self._solved.items():
            if place in asking:
                replies.setdefault(asking[place], reply)
        if not replies:
            raise InputError(
                "No logged reply of the practice chats keeps the rule. Correct a few in the log."
            )
        examples = tuple(replies.items())[:MOST_EXAMPLES]
        return self._changing(f"{len(examples)} from the log", examples=examples)

    def _boost(self) -> Setting:
        _, best = search(make_grid(self.evaluator, "instaboost", "instaboost", None), [])
        return best

    @cached_property
    def _fit(self) -> Fit:
        """Both fits learn from the same replies, which are gathered once."""
        chats = [PromptChange(self.rule.text)(turn.chat) for turn in self.practice]
        replies = [self._solved.get(turn.place) for turn in self.practice]
        return Fit(chats, replies if self._solved else None, self.fit_options)

    def _fitted(self, kind: type[FittedMethod]) -> Setting:
        return Setting.of(self._fit.train(kind), f"fitted on {len(self.practice)} turns")
