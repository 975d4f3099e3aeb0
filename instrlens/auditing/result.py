"""What `audit` returns."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, fields
from functools import cached_property
from typing import Any, ClassVar, Literal

import numpy as np
import pandas as pd
from plotly.graph_objects import Figure

from instrlens.auditing import baselines, views
from instrlens.auditing.causes import Mending
from instrlens.auditing.findings import Finding, rate_row
from instrlens.auditing.records import AuditedTurn, by_chat, describe_left_out, failures_of
from instrlens.auditing.retrying import changes_for
from instrlens.errors import InputError, check_choice, warn
from instrlens.results import Provenance, Result, counted, model_notes
from instrlens.scoring import describe_limit
from instrlens.stats import mean_over_chats


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Audit(Result):
    """Each rule of a system prompt on each turn of some chats. Every interval is at 95%, with the chat as its unit.

    Attributes:
        rules: The rules' texts.
        checks: The name of each one's check.
        turns: Each judged turn's `chat`, `number`, `request` and `reply`, and in `rules` each rule's `verdict`.
        wordings: Each sentence that was weighed, with how many wordings it has among the chats.
        left_out: How much was left out, by reason. The summary says it in words.
        max_new_tokens: So many tokens of the model's replies were judged. None if they were read to their end.
        max_failures: The most failures of each rule that were tried again.
        steer: The method that was applied, if any.
        is_edited: The system prompt was edited.
        thinking: The model could think before it answered.
        provenance: The model and the library versions behind it. None if there was no model.
        partial: Ctrl-C or an error ended the run, and this holds only the work until then.

    Examples:
        >>> audit = il.audit(chats, rules, model=model)
        >>> audit.rates(), audit.causes(), audit.sentences(), audit.failures()
    """

    format: ClassVar[str] = "instrlens.audit"
    format_version: ClassVar[int] = 2

    rules: list[str]
    checks: list[str] = field(default_factory=list)
    turns: Sequence[AuditedTurn]
    wordings: dict[str, int] = field(default_factory=dict)
    left_out: dict[str, int] = field(default_factory=dict)
    max_new_tokens: int | None
    max_failures: int = 0
    steer: str | None = None
    is_edited: bool = False
    thinking: bool = False
    provenance: Provenance | None
    partial: bool = False

    @classmethod
    def _migrated(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """An older audit took the logged replies for the model's own."""
        changes = changes_for(fields.get("rules", []))
        for turn in fields.get("turns", []):
            for found in turn.get("rules", {}).values():
                found.setdefault("anyway", dict.fromkeys(changes, found.get("verdict")))
        return fields

    def to_frame(self) -> pd.DataFrame:
        """A row for each turn and rule, with the verdict and the reply. Chats count from 0, and turns from 1."""
        rows = [
            (turn.chat, turn.number, rule, turn.rules[rule].verdict, turn.reply)
            for turn in self.turns
            for rule in self.rules
        ]
        return pd.DataFrame(rows, columns=["chat", "turn", "rule", "verdict", "reply"])

    def failures(self) -> pd.DataFrame:
        """The rows of `to_frame` in which a rule is broken, each with its `request` and its `origin` in a file."""
        rows = [
            (turn.chat, turn.number, rule, turn.rules[rule].verdict, turn.reply, turn.request, turn.origin)
            for rule in self.rules
            for turn in failures_of(self.turns, rule)
        ]
        return pd.DataFrame(rows, columns=["chat", "turn", "rule", "verdict", "reply", "request", "origin"])

    def rates(self, by: Literal["rule", "turn"] = "rule") -> pd.DataFrame:
        """Count each rule's verdicts.

        Args:
            by: "turn" gives a row for each rule and turn.

        Returns:
            The columns `rule`, `passes`, `fails`, `cut_off`, `not_applicable`, `rate`, `low` and `high`. A reply that
            loops, recites or is broken fails. The rate is the share of passes among the turns where the rule applies.

        Raises:
            InputError: `by` is neither "rule" nor "turn".

        Examples:
            >>> audit.rates(by="turn")
        """
        check_choice("by", by, ("rule", "turn"))
        if by == "rule":
            return pd.DataFrame({"rule": one.rule, **one.rate._asdict()} for one in self._findings)
        numbered = defaultdict(list)
        for turn in self.turns:
            numbered[turn.number].append(turn)
        return pd.DataFrame(
            {"rule": rule, "turn": number, **rate_row(numbered[number], rule)._asdict()}
            for rule in self.rules
            for number in sorted(numbered)
        )

    def causes(self) -> pd.DataFrame:
        """A row for each broken rule and each change that was tried on its failures.

        Of the failures that were `sampled`, some are `not_reproduced` by this model. Of the others, the change alters
        the prompts of `tried`, and the rule is then kept in `mended`. `share`, from `low` to `high`, is their share of
        the reproduced failures. If it mends more than the control, `anyway` is the rate at which the model keeps the
        rule unchanged, in turns that it would alter. `p` is of the tests against both, and `is_cause` says whether the
        data show it.
        """
        self._check_model("causes")
        rows = [asdict(mending) for finding in self._findings for mending in finding.mendings]
        return pd.DataFrame(rows, columns=[one.name for one in fields(Mending)])

    def sentences(self) -> pd.DataFrame:
        """A row for each sentence or list item of the system prompt.

        `effect`, from `low` to `high`, is the log-probability that a reply loses without it, in nats, as a mean over
        `n_replies`. `size` is the mean and `largest` the greatest of those changes, up or down. It has several
        `wordings` if chats fill in a date or a name.
        """
        self._check_model("sentences")
        rows = []
        for sentence, wordings in self.wordings.items():
            effects = [(turn.chat, turn.effects[sentence]) for turn in self.turns if sentence in turn.effects]
            sizes = [abs(effect) for _, effect in effects] or [np.nan]
            spread = np.mean(sizes), max(sizes), len(effects), wordings
            rows.append((sentence, *mean_over_chats(by_chat(effects)), *spread))
        return pd.DataFrame(rows, columns="sentence effect low high size largest n_replies wordings".split())

    def against(self, baseline: Audit) -> pd.DataFrame:
        """Set each rule's rate against that in an earlier audit.

        Args:
            baseline: The earlier audit. If its chats have the same requests, the two are `paired` chat by chat.

        Returns:
            A row for each rule: the `baseline_rule` that it is set against, the rates `before` and `after`, and the
            `change` from `low` to `high`. `p` has Holm's correction over the rules. A rule `is_worse` if its rate has
            fallen, and `p` is below 0.05.

        Raises:
            InputError: One of the two is partial, they share no rule, or they judge different lengths of reply.

        Examples:
            >>> il.audit(chats, rules, model=model, system=edited).against(audit)
        """
        if not isinstance(baseline, Audit):
            raise InputError(f"A baseline must be an audit, not {type(baseline).__name__}.")
        if self.partial or baseline.partial:
            raise InputError(
                "An audit that ended early can't be set against another. Run it again, to its end."
            )
        if self.max_new_tokens != baseline.max_new_tokens:
            raise InputError(
                f"This audit judges {describe_limit(self.max_new_tokens)}, and the baseline "
                f"{describe_limit(baseline.max_new_tokens)}. Give both the same max_new_tokens."
            )
        is_logged = any(turn.is_logged for turn in baseline.turns)
        if is_logged and (self.is_edited or self.steer):
            warn(
                "The baseline judges logged replies, so a change may come from the model, and not from your repair. "
                "Audit the baseline with the same model and regenerate=True."
            )
        matches = baselines.matched(self.rules, self.checks, baseline.rules, baseline.checks)
        return baselines.changes(baseline.turns, self.turns, matches)

    def plot(self) -> Figure:
        """Each rule's rate by turn."""
        return views.rates_figure(self.rates(by="turn"), self.rules)

    @cached_property
    def _findings(self) -> list[Finding]:
        has_model = self.provenance is not None
        return [Finding(self.turns, rule, self.rules, has_model=has_model) for rule in self.rules]

    def _check_model(self, method: str) -> None:
        if self.provenance is None:
            raise InputError(f"{method}() needs a model. Run il.audit(chats, rules, model=model).")

    def _header(self) -> list[str]:
        """What was judged, and what was not."""
        n_logged = sum(turn.is_logged for turn in self.turns)
        n_written = len(self.turns) - n_logged
        n_chats = len({turn.chat for turn in self.turns})
        sizes = counted(len(self.rules), "rule"), counted(len(self.turns), "turn"), counted(n_chats, "chat")
        sentences = ["{} on {} of {}.".format(*sizes)]
        if n_logged:
            sentences.append(f"The log has {counted(n_logged, 'reply', 'replies')}.")
        if self.provenance is not None:
            steered = f" under {self.steer}" if self.steer else ""
            edited = " with an edited prompt" if self.is_edited else ""
            wrote = f", and wrote {counted(n_written, 'reply', 'replies')}" if n_written else ""
            sentences.append(f"The model is {self.provenance.model}{steered}{edited}{wrote}.")
            sentences.append(f"It is judged on {describe_limit(self.max_new_tokens)}.")
        lines = [" ".join(sentences), *describe_left_out(self.left_out)]
        if self.partial:
            lines.append("Partial result: the run ended early, and this is the work until then.")
        openings = [(turn.request, turn.reply) for turn in self.turns if turn.number == 1 and turn.is_logged]
        if len(openings) > 2 and len(set(openings)) == 1:
            lines.append("Every chat opens with the same turn. If that is a solved example, pass n_examples.")
        return lines

    def _finding(self) -> str:
        return views.summary_text(self._header(), self._findings, self._sentence_rows())

    def _summary_html(self) -> str:
        return views.overview_html(
            [*self._header(), *model_notes(self)], self._findings, self.rates(by="turn")
        )

    def _details_html(self) -> str:
        return views.findings_html(self._findings) + views.sentences_html(self._sentence_rows())

    def _sentence_rows(self) -> list[Any]:
        return list(self.sentences().itertuples()) if self.provenance else []

    def _measured_frame(self) -> pd.DataFrame:
        return self.rates()

    def _appendix_html(self, *, is_whole: bool) -> str:
        return views.failures_html(self._findings, is_whole=is_whole)
