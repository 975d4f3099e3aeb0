"""The parts of the summaries of tunings and comparisons."""

from collections.abc import Iterable, Sequence
from typing import Any

import pandas as pd

from instrlens.evaluation.task_record import SOUND, TaskRecord
from instrlens.scoring import CUT_OFF, WHOLES, Trial, accuracy_frame, describe_limit

LEVEL = 0.05
PARTIAL = "Partial result: the run ended early, and this is what was measured until then."
AT_END = "The best setting lies at an end of those tried. Look beyond it with strengths=."
SOUND_NOTE = (
    "A reply that loops, recites the instruction or is broken is no sound pass. The raw rate counts it too."
)
RIGHT_NOTE = (
    "right answers: to unrelated questions, asked in the task's prompt. Its instruction may forbid them."
)


def describe_task(task: TaskRecord, frame: pd.DataFrame, tests: Sequence[Trial]) -> list[str]:
    """One task's tables, from its rows of the comparison's frame and its test trials."""
    rows: list[Any] = frame.to_dict("records")
    size = f"n = {rows[0]['n']}, judged on {describe_limit(task.max_new_tokens)}"
    lines = [f"{task.label} ({size}): {task.describe_judges()}"]
    lines += [_table(list(map(_success, rows))), "", _table(list(map(_costs, rows)))]
    if count := rows[0]["right_answers_n"]:
        lines += ["", f"On {count} unrelated questions:", _table(list(map(_right_answers, rows)))]
    if tests[0].replies[0].checks:
        lines += ["", "The checkers' raw accuracies:", _table(list(map(_accuracies, tests)))]
    if task.majority:
        lines += [f"Always replying {task.majority.reply!r} scores {task.majority.success:.2f}."]
    if lost := task.options.get("test_left_out"):
        lines += [f"This is a part of the task: {lost} of its test prompts are left out."]
    return lines + [f"Not run: {cause}" for cause in task.skipped.values()]


def describe_unparsed(trials: Iterable[Trial]) -> list[str]:
    """Lines that count what couldn't be parsed and what was cut off, if anything."""
    replies = [reply for trial in trials for reply in trial.replies]
    found = [what for reply in replies for what in reply.unparsed]
    answers = found.count("answer")
    line = f"Unparseable: {answers} answers (counted as failures), {len(found) - answers} verdicts (left out of means)"
    n_cut_off = sum(reply.verdict == CUT_OFF for reply in replies)
    cut_off = (
        f"Cut off: {n_cut_off} of {len(replies)} replies didn't end, and are no passes. To judge only their start, "
        "give the task max_new_tokens."
    )
    return ([line] if found else []) + ([cut_off] if n_cut_off else [])


def footnotes(frame: pd.DataFrame) -> list[str]:
    """What the tables' marks mean."""
    n_tests = frame["p_holm"].count()
    any_below_floor = not frame["passed_floors"].all()
    notes = {
        SOUND_NOTE: (frame["success_measure"] == SOUND).any(),
        "* No setting reached the floors on validation. The nearest is shown.": any_below_floor,
        f"† p < {LEVEL} after Holm's correction for {n_tests} comparisons.": n_tests,
        f"‡ {AT_END}": frame["at_grid_end"].any(),
        "runs: the budget of tuning, in runs of the validation split.": frame["validation_runs"].any(),
        RIGHT_NOTE: frame["right_answers_n"].any(),
    }
    return [note for note, applies in notes.items() if applies]


def _success(row: dict[str, Any]) -> dict[str, Any]:
    gain = _with_interval(row, "difference", "+.2f") + ("†" if row["p_holm"] < LEVEL else " ")
    return {
        "method": row["method"] if row["passed_floors"] else f"{row['method']}*",
        "success": _with_interval(row, "success"),
        **({"raw": row["raw_success"]} if row["success_measure"] == SOUND else {}),
        "against instruction": "" if row["method"] == "instruction" else gain,
        "scored": row["success_n"],
        "runs": f"{row['validation_runs']:.1f}",
        "setting": f"{row['setting']}‡" if row["at_grid_end"] else row["setting"],
    }


def _costs(row: dict[str, Any]) -> dict[str, Any]:
    names = ("method", "fluency", "relevance", "divergence", "degenerate", "added_tokens", "time")
    return {name.replace("_", " "): row[name] for name in names}


def _right_answers(row: dict[str, Any]) -> dict[str, Any]:
    change = _with_interval(row, "right_answers_difference", "+.2f")
    return {
        "method": row["method"],
        "right answers": _with_interval(row, "right_answers"),
        "against instruction": "" if row["method"] == "instruction" else change,
    }


def _with_interval(row: dict[str, Any], column: str, form: str = ".2f") -> str:
    return f"{row[column]:{form}} [{row[column + '_low']:{form}}, {row[column + '_high']:{form}}]"


def _accuracies(test: Trial) -> dict[str, Any]:
    found = accuracy_frame([reply.checks for reply in test.replies]).set_index("of")
    return {"method": test.method} | {
        f"{of}, {way}": found[way][of] for of in WHOLES for way in ("strict", "loose")
    }


def _table(rows: list[dict[str, Any]]) -> str:
    return pd.DataFrame(rows).to_string(index=False, float_format="{:.2f}".format, na_rep="-")
