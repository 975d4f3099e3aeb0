"""Make a comparison of several onsets on one dataset fair.

1. Set aside any result with too few pairs for an onset, as it would leave the others none.
2. Match the others' pairs by their prompts, and fit each onset again on the pairs that all of them can use.
3. Say which pairs the numbers rest on, and what differs beside the weights.
"""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Literal, TypeVar, get_args

import numpy as np

from instrlens.analyses.curves import NOT_SHARED, OnsetCurve, own_count
from instrlens.errors import check_choice
from instrlens.experiment import Drop
from instrlens.prompts import INSTRUCTION
from instrlens.results import short_name, shortened
from instrlens.stats import MIN_PAIRS

R = TypeVar("R", bound=OnsetCurve)
WhichPairs = Literal["shared", "own"]
PairKey = tuple[str, int]
# Settings that choose the pairs or the resamples, and can't change a pair's curve.
_BOOKKEEPING = ("dataset", "dataset_size", "dataset_seed", "max_pairs", "seed")
_IN_WORDS = {
    "chat": "chat template",
    "prompt_format": "prompt format",
    "steer": "steering",
    "align": "alignment",
    "template_date version": "date in the prompts",
}


def on_pairs(results: Mapping[str, R], pairs: WhichPairs) -> dict[str, R]:
    """The results on their shared pairs. If those are too few each keeps its own, and `describe_fairness` says so."""
    check_choice("pairs", pairs, get_args(WhichPairs))
    able = _able(results)
    shared = shared_keys(able.values())
    if pairs == "own" or len(shared) < MIN_PAIRS:
        return dict(results)
    return dict(results) | {label: _restricted(result, shared) for label, result in able.items()}


def rows_by_key(result: OnsetCurve) -> dict[PairKey, int]:
    """Each pair's row. A pair and its mirror image share a key, so repeats are numbered."""
    seen = Counter[str]()
    rows = {}
    for row, key in enumerate(result.pair_keys):
        rows[key, seen[key]] = row
        seen[key] += 1
    return rows


def shared_keys(results: Iterable[OnsetCurve]) -> list[PairKey]:
    """The pairs that all the results hold, in the first one's order. A file with no keys shares none."""
    each = [rows_by_key(result) for result in results]
    return [key for first in each[:1] for key in first if all(key in rows for rows in each)]


def _able(results: Mapping[str, R]) -> dict[str, R]:
    return {label: result for label, result in results.items() if result.n_pairs >= MIN_PAIRS}


def _restricted(result: R, keys: list[PairKey]) -> R:
    """The result that the analysis gives for these pairs alone. The others count as dropped."""
    by_key = rows_by_key(result)
    rows = sorted(by_key[key] for key in keys)
    if len(rows) == len(by_key):
        return result
    others = np.delete(result.pair_indices, rows).tolist()
    drops = [*result.drops, *(Drop(index, NOT_SHARED, "another result lacks it") for index in others)]
    return replace(result._on_rows(rows), drops=sorted(drops, key=lambda drop: drop.index))._fitted()


def name_differences(results: Mapping[str, OnsetCurve]) -> str:
    """All that differs beside the weights, the pairs included, as one cell of a table."""
    pairs = [] if _have_same_pairs(_able(results)) else ["pairs"]
    return ", ".join([*pairs, *_differences(results)])


def _have_same_pairs(results: Mapping[str, OnsetCurve]) -> bool:
    n_shared = len(shared_keys(results.values()))
    return all(result.n_pairs == n_shared for result in results.values())


def _differences(results: Mapping[str, OnsetCurve]) -> dict[str, dict[str, list[str]]]:
    """Each recorded thing that differs beside the weights, with the results' labels under each of its values."""
    found: dict[str, dict[str, list[str]]] = {}
    for label, result in results.items():
        for name, value in _conditions(result).items():
            found.setdefault(name, {}).setdefault(value, []).append(label)
    return {name: values for name, values in found.items() if len(values) > 1}


def _conditions(result: OnsetCurve) -> dict[str, str]:
    """All that a result records of how it was measured, in words."""
    given = {name: value for name, value in result.settings.items() if name not in _BOOKKEEPING}
    if "chat" in given:
        given["chat"] = "used" if given["chat"] else None
    if "prompt_format" in given:
        given["prompt_format"] = repr(given["prompt_format"])
    if "layers" in given:
        given["layers"] = given["layers"] or "all"
    given["span"] = "keyword" if result._span == INSTRUCTION else result._span  # One span, by two names.
    about = result.provenance
    given["measure"] = result.quantity
    given["precision"] = about.dtype
    given["device"] = about.device.partition(":")[0]
    given["model class"] = about.model_class
    given |= {f"{library} version": version for library, version in about.versions.items()}
    return {
        _IN_WORDS.get(name, name): "none" if value is None else str(value) for name, value in given.items()
    }


def describe_fairness(results: Mapping[str, OnsetCurve], *, brief: bool = False) -> list[str]:
    """Lines that say which pairs some results rest on, and what else differs. A figure has room for `brief` ones."""
    if len(results) < 2:
        return []
    lines = _describe_basis(_able(results))
    if unable := [f"{label} ({one.n_pairs})" for label, one in results.items() if one.n_pairs < MIN_PAIRS]:
        lines.append(f"Too few usable pairs to be compared: {', '.join(unable)}.")
    apart = _differences(results)
    if apart:
        lines.append(f"These differ beside the weights: {', '.join(apart)}.")
    if brief:
        return lines
    for name, values in apart.items():
        lines += [f"  {name} of {', '.join(labels)}: {shortened(value)}" for value, labels in values.items()]
    if _IN_WORDS["prompt_format"] in apart and len(set(model_labels(list(results.values())))) > 1:
        lines.append("To give two versions of a model the same tokens, run one with tokens_of= the other.")
    if unknown := [label for label, result in results.items() if "tokenizer" not in result.settings]:
        lines.append(f"The prompt format and the tokenizer are not recorded for {' or '.join(unknown)}.")
    return lines


def _describe_basis(able: Mapping[str, OnsetCurve]) -> list[str]:
    if len(able) < 2:
        return []
    n_shared = len(shared_keys(able.values()))
    everyone = "both" if len(able) == 2 else f"all {len(able)}"
    counts = ", ".join(f"{label}: {own_count(result)}" for label, result in able.items())
    if all(own_count(result) == n_shared for result in able.values()):
        return [f"Compared on the same {n_shared} pairs, which are all that each can use."]
    if _have_same_pairs(able):
        lines = [f"Compared on the {n_shared} pairs that {everyone} can use, out of their own ({counts})."]
    else:
        lacking = f", and {MIN_PAIRS} are needed" if n_shared < MIN_PAIRS else ""
        lines = [
            f"Not compared on the same pairs: they have {n_shared} in common{lacking}. "
            f"Each rests on its own ({counts}), which may explain a difference."
        ]
    if _datasets_differ(able.values()):
        lines.append("The datasets are not the same, so pairs are matched by their prompts.")
    elif stopped := [label for label, result in able.items() if _stopped_early(result)]:
        lines.append(f"max_pairs stopped {', '.join(stopped)} early. Raise it to share more pairs.")
    return lines


def _datasets_differ(results: Iterable[OnsetCurve]) -> bool:
    """Whether one index holds different pairs, or one pair has different indices."""
    places = {(one.pair_indices[row], key) for one in results for key, row in rows_by_key(one).items()}
    indices = {index for index, _ in places}
    keys = {key for _, key in places}
    return not len(places) == len(indices) == len(keys)


def _stopped_early(result: OnsetCurve) -> bool:
    screened_all = result.n_pairs + len(result.drops) == result.settings.get("dataset_size")
    return own_count(result) == result.settings.get("max_pairs") and not screened_all


def model_labels(results: list[OnsetCurve]) -> list[str]:
    """Each result's model by its name, with its owner or its revision where the name is not enough."""
    models = [(result.provenance.model, result.provenance.revision) for result in results]
    names = {name for name, _ in models}
    is_short = len(set(map(short_name, names))) == len(names)
    revisions = Counter(name for name, _ in set(models))
    labels = []
    for name, revision in models:
        label = short_name(name) if is_short else name
        labels.append(f"{label} {revision[:7]}" if revision and revisions[name] > 1 else label)
    return labels
