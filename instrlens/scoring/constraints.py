"""Verdicts on the single constraints of an instruction, and the accuracies that IFEval reports of them."""

from collections.abc import Sequence
from dataclasses import dataclass

import pandas as pd

from instrlens.stats import wilson

WHOLES = ("prompts", "instructions")


@dataclass(frozen=True)
class Constraint:
    """Whether a reply keeps one constraint. `loose` forgives asterisks, and a first or last line."""

    kind: str
    strict: bool
    loose: bool


def accuracy_frame(replies: Sequence[Sequence[Constraint]]) -> pd.DataFrame:
    """A row for whole prompts, one for all their constraints, and one for each kind of constraint."""
    every = [check for checks in replies for check in checks]
    whole = [
        Constraint("", all(c.strict for c in checks), all(c.loose for c in checks)) for checks in replies
    ]
    groups = dict(zip(WHOLES, (whole, every), strict=True))
    groups |= {kind: [c for c in every if c.kind == kind] for kind in sorted({c.kind for c in every})}
    rows = []
    for name, checks in groups.items():
        row: dict[str, str | float] = {"of": name, "n": len(checks)}
        for way in ("strict", "loose"):
            passed = sum(getattr(check, way) for check in checks)
            low, high = wilson(passed, len(checks))
            row |= {way: passed / len(checks), f"{way}_low": float(low), f"{way}_high": float(high)}
        rows.append(row)
    return pd.DataFrame(rows)
