"""An audit as a test in CI: which rules are under a floor or worse than before, and the JUnit file that says so."""

import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple
from xml.etree import ElementTree

from instrlens.auditing.findings import Finding
from instrlens.auditing.result import Audit
from instrlens.auditing.views import finding_text
from instrlens.errors import InputError

_NOT_IN_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


class Case(NamedTuple):
    """One rule as a test. It fails if it has `problems`. `change` says how it compares with the baseline."""

    finding: Finding
    change: str
    problems: list[str]


def cases_of(audit: Audit, min_kept: float | None, baseline: Audit | None) -> list[Case]:
    """A case for each rule. A rule that no chat has can't be tested, and must not pass for that."""
    changes = [None] * len(audit.rules) if baseline is None else list(audit.against(baseline).itertuples())
    cases = []
    for finding, change in zip(audit._findings, changes, strict=True):
        if finding.is_nowhere and (min_kept is not None or baseline is not None):
            raise InputError(
                f"{finding.rule!r} is in no chat's system prompt. Copy its text from there exactly."
            )
        problems = []
        if min_kept is not None and finding.rate.rate < min_kept:
            problems.append(f"Its rate of {finding.rate.rate:.4g} is under the floor of {min_kept:g}.")
        if change is not None and change.is_worse:
            problems.append("It is significantly worse than in the baseline.")
        cases.append(Case(finding, "" if change is None else _described(change), problems))
    return cases


def _described(change: Any) -> str:
    if not isinstance(change.baseline_rule, str):
        return "The baseline doesn't have it."
    if math.isnan(change.change):
        return "It applies to no turn in one of the two audits."
    wording = "" if change.baseline_rule == change.rule else f" It was {change.baseline_rule!r}."
    return (
        f"From {change.before:.0%} to {change.after:.0%}, a change of {100 * change.change:+.0f} points "
        f"({100 * change.low:+.0f} to {100 * change.high:+.0f}) on {'the same' if change.paired else 'other'} chats."
        f"{wording}"
    )


def junit_xml(cases: Sequence[Case]) -> bytes:
    """The report that CI servers show. A rule that applies to no turn is skipped."""
    counts = {
        "tests": str(len(cases)),
        "failures": str(sum(bool(case.problems) for case in cases)),
        "skipped": str(sum(not case.finding.n_applicable for case in cases)),
        "errors": "0",
    }
    root = ElementTree.Element("testsuites", name="instrlens")
    suite = ElementTree.SubElement(root, "testsuite", {"name": "audit", **counts})
    for finding, change, problems in cases:
        test = ElementTree.SubElement(suite, "testcase", classname="instrlens.audit", name=finding.rule)
        details = f"{finding_text(finding)}\n{change}".strip()
        if problems:
            ElementTree.SubElement(test, "failure", message=" ".join(problems)).text = details
        elif not finding.n_applicable:
            ElementTree.SubElement(test, "skipped", message=finding.how_often)
        else:
            ElementTree.SubElement(test, "system-out").text = details
    text = ElementTree.tostring(root, encoding="unicode")
    text = _NOT_IN_XML.sub(lambda found: ascii(found[0])[1:-1], text)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{text}\n'.encode()
