"""Open a saved result of any kind."""

import os
import pkgutil
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from instrlens.errors import InputError
from instrlens.results import from_saved, read_json

# A file names a key of this table and never a class, so opening one can't run other code.
_FORMATS = {
    "instrlens.onset": "instrlens.analyses:OnsetResult",
    "instrlens.rule_onset": "instrlens.analyses:RuleOnset",
    "instrlens.audit": "instrlens.auditing:Audit",
    "instrlens.diagnosis": "instrlens.auditing:Diagnosis",
    "instrlens.attention_mass": "instrlens.steering:AttentionMass",
    "instrlens.head_profile": "instrlens.steering:HeadProfile",
    "instrlens.fit_report": "instrlens.steering:FitReport",
    "instrlens.tuning": "instrlens.evaluation:Tuning",
    "instrlens.comparison": "instrlens.evaluation:Comparison",
    "instrlens.repairs": "instrlens.evaluation:Repairs",
    "instrlens.knockout": "instrlens.analyses:KnockoutResult",
    "instrlens.reader_heads": "instrlens.analyses:ReaderHeads",
    "instrlens.depth": "instrlens.analyses:DepthResult",
    "instrlens.onset_difference": "instrlens.analyses:OnsetDifference",
    "instrlens.patch_map": "instrlens.analyses:PatchMap",
    "instrlens.token_onsets": "instrlens.analyses:TokenOnsets",
    "instrlens.screening": "instrlens.analyses:Screening",
    "instrlens.sites": "instrlens.analyses:SiteEffects",
    "instrlens.faithfulness": "instrlens.analyses:Faithfulness",
    "instrlens.logit_lens": "instrlens.analyses:LogitLens",
    "instrlens.task_vectors": "instrlens.analyses:TaskVectors",
    "instrlens.reply_knockout": "instrlens.analyses:ReplyKnockout",
    "instrlens.theory": "instrlens.theory:TheoryResult",
    "instrlens.study": "instrlens.studies:Study",
}
# The keys of `settings` that a result of each format reads.
_SETTINGS = {
    "instrlens.onset": "method scoring direction align steer max_pairs",
    "instrlens.rule_onset": "method scoring direction steer max_pairs check max_new_tokens",
    "instrlens.screening": "dataset scoring",
    "instrlens.sites": "dataset direction steer seed span metric site method steps receiver",
    "instrlens.faithfulness": "dataset direction steer seed span metric",
    "instrlens.logit_lens": "dataset direction steer seed",
    "instrlens.task_vectors": "dataset direction steer instruction own_directions",
    "instrlens.reply_knockout": "dataset direction steer seed span check",
    "instrlens.tuning": "seed",
    "instrlens.comparison": "seed",
    "instrlens.study": "spans",
}


def load_result(path: str | os.PathLike[str]) -> Any:
    """Open a saved result of any kind. No model is needed.

    Args:
        path: A file written by a result's `save()`.

    Returns:
        A result of the class that was saved, such as an `OnsetResult`.

    Raises:
        InputError: The file can't be read, is damaged, is not a result, or is from a later version.

    Examples:
        >>> il.find_onset(model, dataset).save("onset.json")
        >>> il.load_result("onset.json").plot()
    """
    saved = read_json(path)
    name = saved.get("format") if isinstance(saved, dict) else None
    if not isinstance(name, str) or not name.startswith("instrlens."):
        raise InputError(f"{path} is not an instrlens result. Give a file written by a result's save().")
    if name not in _FORMATS:
        raise InputError(f"{path} has the format {name!r}, unknown to this version. Upgrade instrlens.")
    result = from_saved(pkgutil.resolve_name(_FORMATS[name]), saved, str(path))
    for place, is_whole in _conditions(result):
        if not is_whole:
            raise InputError(f"{path} is damaged at {place!r}: a part of it is missing. Save it again.")
    return result


def _conditions(result: Any) -> Iterator[tuple[str, bool]]:
    """Each place in a result that its types can't check, such as a mapping's keys, and whether it is whole."""
    for key in _SETTINGS.get(result.format, "").split():
        yield f"settings.{key}", key in result.settings
    match result.format.removeprefix("instrlens."):
        case "onset":
            yield "curves", bool(result.curves)
        case "rule_onset":
            yield "curves", bool(result.curves)
            for step in [*result.steps, *result.graded_steps]:
                yield "steps", step.gradual is not None or None not in (step.layer, step.interval)
        case "onset_difference":
            yield from _conditions(result.first)
            yield from _conditions(result.second)
        case "task_vectors":
            yield from _conditions(result.onset)
        case "reply_knockout":
            yield "replies", bool(result.replies)
        case "study":
            for cell in [*result.onsets, *result.comparisons, *result.sites]:
                yield from _conditions(cell.result) if cell.result else ()
        case "audit" | "diagnosis":
            yield "turns", all(turn.rules.keys() >= set(result.rules) for turn in result.turns)
        case "head_profile":
            yield "scores", bool(result.scores)
        case "theory":
            yield "curves", "state_coercion" in result.curves
        case "repairs":
            rules = [one.verdicts.keys() for one in result.repairs]
            yield "verdicts", bool(rules) and all(one == rules[0] and result.rule in one for one in rules)
        case "tuning":
            yield from _task_conditions(result.task, [result.search])
        case "comparison":
            yield "tasks", result.tasks.keys() == result.outcomes.keys()
            for label, outcomes in result.outcomes.items():
                yield "outcomes", "instruction" in outcomes
                yield "answers", len({len(outcome.test.answers) for outcome in outcomes.values()}) == 1
                searches = [outcome.search for outcome in outcomes.values() if outcome.search]
                yield from _task_conditions(result.tasks[label], searches)


def _task_conditions(task: Any, searches: list[Any]) -> Iterator[tuple[str, bool]]:
    """The same for one task, and the methods that were tuned on it."""
    yield "judges", task.judges.keys() >= {"success", "fluency", "relevance"}
    yield "measures", task.measures.keys() >= {"fluency", "relevance"}
    for search in searches:
        try:
            with suppress(InputError):  # A user's own class, say, is never saved.
                search.rebuild()
        except (KeyError, TypeError):
            yield "recipe", False
