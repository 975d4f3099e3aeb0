"""What `fix` returns: each repair as it was measured, and the choice among them."""

from dataclasses import astuple, dataclass, replace
from typing import Any, ClassVar

import numpy as np
import pandas as pd
from plotly.graph_objects import Figure

from instrlens.errors import InputError
from instrlens.evaluation import repair_views
from instrlens.evaluation.repair import HarmedReply, Repair
from instrlens.results import Provenance, Result, model_notes
from instrlens.scoring import CUT_OFF, NOT_APPLICABLE, PASSES, describe_limit
from instrlens.stats import Counts, change_over_chats, rate_over_chats
from instrlens.steering import FEWEST_BEFORE, RIGHT_ANSWERS, harm_of

UNCHANGED = "unchanged"


@dataclass(frozen=True, eq=False, repr=False)
class Repairs(Result):
    """Repairs of one rule, each measured on the same test turns. `fix` returns it.

    Attributes:
        repairs: The unchanged prompt, and then each candidate that was measured, the cheapest first.
        places: Which chat each test turn is in, and which turn of it, both from 0.
        requests: The last message of each test turn.
        skipped: Why each other candidate was not measured.
        left_out: How many turns of the log were not used, by cause.
        good_enough: The rate at which the search stops.
        max_harm: The budget of harm.
        max_new_tokens: So many tokens of each reply were judged. None if replies were read to their end.
        seed: That of the run.
        partial: Whether Ctrl-C or an error ended the run.
        provenance: The model and libraries behind the result.

    Examples:
        >>> repairs = il.fix(model, chats, rules)
        >>> repairs.best, repairs.reason, repairs["examples"], repairs.to_frame()
    """

    format: ClassVar[str] = "instrlens.repairs"
    format_version: ClassVar[int] = 2

    repairs: list[Repair]
    places: list[tuple[int, int]]
    requests: list[str]
    skipped: dict[str, str]
    left_out: dict[str, int]
    good_enough: float | None
    max_harm: float
    max_new_tokens: int | None
    seed: int
    partial: bool
    provenance: Provenance

    @property
    def rule(self) -> str:
        """The text of the rule that was to be repaired."""
        return self.repairs[0].change.rule

    @property
    def best(self) -> Repair | None:
        """Of the repairs that work, the cheapest that isn't shown to be worse than another. None if none works."""
        working = [one for one in self.repairs[1:] if not self._fault(one)]
        for repair in working:
            if not any(self._gain(repair, self.rule, over=other)[2] < 0 for other in working):
                return repair
        return None

    @property
    def needs_repair(self) -> bool:
        """Whether the unchanged prompt falls short of `good_enough`."""
        return self._good_enough() is not self.repairs[0]

    @property
    def reason(self) -> str:
        """Why `best` is what it is."""
        if best := self.best:
            return f"{best.name} is the cheapest repair that works and isn't shown to be worse than another."
        if not self.needs_repair:
            return f"The rule needs no repair: it is kept at a rate of {self._rate(self.repairs[0], self.rule)[0]:.2f}."
        unchanged = self._counts(self.repairs[0], self.rule)
        perfect = unchanged[:, [1, 1]]
        if not change_over_chats(unchanged, perfect, paired=True)[1] > 0:
            return "No repair can be shown to help, since too few test chats break the rule. Give more chats."
        faults = [f"{one.name} {self._fault(one)}" for one in self.repairs[1:]]
        return f"No repair works: {'; '.join(faults) or 'none was measured'}."

    def __getitem__(self, name: str) -> Repair:
        by_name = {one.name: one for one in self.repairs}
        if name not in by_name:
            raise InputError(f"{name!r} was not measured. Name one of {list(by_name)}.")
        return by_name[name]

    def _counts(self, repair: Repair, rule: str) -> Counts:
        """For each chat, how many of its turns keep a rule, and to how many that applies."""
        _, chats = np.unique([chat for chat, _ in self.places], return_inverse=True)
        verdicts = np.array(repair.verdicts[rule])
        return np.stack(
            [np.bincount(chats, verdicts == PASSES), np.bincount(chats, verdicts != NOT_APPLICABLE)], 1
        )

    def _rate(self, repair: Repair, rule: str) -> tuple[float, float, float]:
        return rate_over_chats(self._counts(repair, rule))

    def _gain(self, repair: Repair, rule: str, over: Repair | None = None) -> tuple[float, float, float]:
        """How much more often it keeps a rule than another does, or else the unchanged prompt."""
        other = over or self.repairs[0]
        if other is repair:
            return 0.0, 0.0, 0.0
        return change_over_chats(self._counts(other, rule), self._counts(repair, rule), paired=True)

    def _fault(self, repair: Repair) -> str:
        """Why a candidate doesn't work, as the rest of a sentence. It is empty if it does."""
        if not self._gain(repair, self.rule)[1] > 0:
            return "is not shown to help"
        if lowered := [rule for rule in repair.verdicts if self._gain(repair, rule)[2] < 0]:
            return f"lowers the rate of {lowered[0]!r}"
        if harm_of(repair.losses) > self.max_harm:
            return f"does too much harm, to {_harmed(repair)}"
        return ""

    def _shortfall(self, repair: Repair) -> tuple[bool, float]:
        """It is least for the candidate that helps with the least harm."""
        return not self._gain(repair, self.rule)[0] > 0, harm_of(repair.losses)

    def _good_enough(self) -> Repair | None:
        """The first that needs no bettering, which may be the unchanged prompt."""
        working = [self.repairs[0], *(one for one in self.repairs[1:] if not self._fault(one))]
        return next(
            (one for one in working if self._rate(one, self.rule)[0] >= (self.good_enough or np.inf)), None
        )

    def to_frame(self) -> pd.DataFrame:
        """A row for each candidate. `rate` and `gain` are of the repaired rule, and `rate[text]` is of any."""
        rates = self.rates().set_index(["candidate", "rule"])
        unchanged = self.repairs[0]
        rows = []
        for repair in self.repairs:
            row: dict[Any, Any] = {"candidate": repair.name, "setting": repair.setting}
            row |= rates.loc[repair.name].loc[self.rule].to_dict()
            row |= {"harm": harm_of(repair.losses), "harm_to": _harmed(repair)}
            row["harm_low"] = harm_of(replace(loss, share=loss.low) for loss in repair.losses)
            row["harm_high"] = harm_of(replace(loss, share=min(loss.high, 1)) for loss in repair.losses)
            row |= {"added_tokens": repair.prompt_tokens - unchanged.prompt_tokens}
            row |= {"time": repair.seconds / unchanged.seconds, "setup_seconds": repair.setup_seconds}
            row |= {"fault": "" if repair is unchanged else self._fault(repair)}
            rows.append(row | {f"rate[{rule}]": self._rate(repair, rule)[0] for rule in repair.verdicts})
        return pd.DataFrame(rows)

    def rates(self) -> pd.DataFrame:
        """A row for each candidate and rule. `gain` is the paired change from the unchanged prompt's rate."""
        rows = []
        for repair in self.repairs:
            for rule, verdicts in repair.verdicts.items():
                counts = len(verdicts) - verdicts.count(NOT_APPLICABLE), verdicts.count(CUT_OFF)
                estimates = *self._rate(repair, rule), *self._gain(repair, rule)
                rows.append((repair.name, rule, *counts, *estimates))
        columns = "candidate rule n cut_off rate low high gain gain_low gain_high".split()
        return pd.DataFrame(rows, columns=columns)

    def generations(self) -> pd.DataFrame:
        """Each candidate's reply to each test turn, with its verdict under the repaired rule.

        As in an audit, chats count from 0 and turns from 1.
        """
        rows = [
            (repair.name, chat, turn + 1, request, reply, verdict)
            for repair in self.repairs
            for (chat, turn), request, reply, verdict in zip(
                self.places, self.requests, repair.replies, repair.verdicts[self.rule], strict=True
            )
        ]
        return pd.DataFrame(rows, columns=["candidate", "chat", "turn", "request", "reply", "verdict"])

    def harms(self) -> pd.DataFrame:
        """List each reply that a candidate harms, to a test turn or to a question.

        Returns:
            The `candidate`, the `measure` of harm, the `request`, and the reply `before` and `after`.

        Raises:
            InputError: The result is from a file of version 1, which holds no such replies.

        Examples:
            >>> repairs.harms().query("measure == 'right answers'")
        """
        if self.repairs[0].harmed is None:
            raise InputError("This result was saved without its harmed replies. Run il.fix again.")
        rows = [(repair.name, *astuple(reply)) for repair in self.repairs for reply in repair.harmed or ()]
        return pd.DataFrame(rows, columns=["candidate", "measure", "request", "before", "after"])

    def plot(self) -> Figure:
        """Each candidate's rate on the rule, and its harm, with 95% intervals."""
        return repair_views.figure(self.to_frame(), self.rule, self.max_harm)

    def _heading(self) -> list[str]:
        n_chats = len({chat for chat, _ in self.places})
        n_covered = sum(verdict != NOT_APPLICABLE for verdict in self.repairs[0].verdicts[self.rule])
        return [
            f"Repairs of {self.rule!r} on {self.provenance.model}",
            f"Measured on {len(self.places)} turns of {n_chats} chats that no candidate was made from, judging "
            f"{describe_limit(self.max_new_tokens)}, with 95% intervals.",
            *([f"The rule applies to {n_covered} of those turns."] if n_covered < len(self.places) else []),
            *(["The run ended early, and this is what was measured until then."] if self.partial else []),
            self.reason,
        ]

    def _notes(self) -> list[str]:
        # With no best, the reason names each fault.
        faulty = [one for one in self.repairs[1:] if self._fault(one)] if self.best else []
        notes = [f"{one.name} {self._fault(one)}." for one in faulty]
        if not self.best and self.repairs[1:]:
            nearest = min(self.repairs[1:], key=self._shortfall)
            notes.append(
                f"The budget of harm is {self.max_harm:g}. The nearest miss is repairs[{nearest.name!r}], which you "
                "can use all the same. Read its replies first, in generations() and harms()."
            )
            notes += map(repair_views.harm_text, _worst_harmed(nearest)[:1])
        notes += [f"{name} was not measured: {cause}" for name, cause in self.skipped.items()]
        n_right = [
            sum(loss.n for loss in one.losses if loss.measure == RIGHT_ANSWERS) for one in self.repairs[1:]
        ]
        if n_right and min(n_right) < FEWEST_BEFORE:
            notes.append(
                f"Only {min(n_right)} right answers could be compared, so the harm to those is not known. Raise "
                "n_questions, or pass questions= that the model can answer in these chats."
            )
        if self.left_out:
            notes.append(
                f"Turns left out: {', '.join(f'{count} {cause}' for cause, count in self.left_out.items())}."
            )
        if n_cut_off := sum(one.verdicts[self.rule].count(CUT_OFF) for one in self.repairs):
            notes.append(f"Cut off: {n_cut_off} replies didn't end, and are no passes.")
        return notes

    def _use(self) -> list[str]:
        """How to put the best repair to work: a sentence, and then code."""
        best = self.best
        if best is None:
            return []
        if best.recipe:
            steered = (
                f"served = il.steered(hf_model, tokenizer, repairs.best.method, instruction={best.rule!r})"
            )
            return ["To use it:", f'repairs.best.save("fix.safetensors")\n{steered}']
        shown = best.messages(
            [{"role": "system", "content": f"… {self.rule} …"}, {"role": "user", "content": "…"}]
        )
        return [
            "To use it, send these messages, as repairs.best.messages(messages) makes them:",
            repair_views.as_json(shown),
        ]

    def _view(self, notes: list[str]) -> repair_views.Summary:
        return repair_views.Summary(self._heading(), self.to_frame(), self.rates(), notes, self._use())

    def _finding(self) -> str:
        return self._view(self._notes()).as_plain()

    def _summary_html(self) -> str:
        return self._view([*self._notes(), *model_notes(self)]).as_html()

    def _details_html(self) -> str:
        harmed = {repair.name: _worst_harmed(repair) for repair in self.repairs}
        return repair_views.replies_html(self.generations()) + repair_views.harms_html(harmed)


def _worst_harmed(repair: Repair) -> list[HarmedReply]:
    """The replies behind its greatest loss."""
    measure = _harmed(repair)
    return [reply for reply in repair.harmed or () if reply.measure == measure]


def _harmed(repair: Repair) -> str:
    """The measure whose loss is the harm. It is empty if there is no harm."""
    harm = harm_of(repair.losses)
    return next((loss.measure for loss in repair.losses if 0 < harm == loss.weight * loss.share), "")
