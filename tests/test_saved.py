"""Files saved by released versions. Never regenerate or edit them: a new format version adds a file."""

import json
import os
import pkgutil
from contextlib import suppress
from functools import partial, reduce
from operator import getitem
from pathlib import Path

import numpy as np
import pytest

import instrlens as il
from instrlens.loading import _FORMATS

SAVED = Path(__file__).parent / "saved"
IS_SLOW = bool(os.environ.get("INSTRLENS_SLOW"))
# Every file, with its figures, takes minutes. So by default a few are used, and not drawn.
FEW = "onset-4 rule_onset-1 audit-1 diagnosis-1 screening-2 sites-2 logit_lens-2 tuning-3 comparison-3-answers study-4"
TO_DAMAGE = [path for path in sorted(SAVED.glob("*.json")) if IS_SLOW or path.stem in FEW.split()]


def holds(new, old):
    """Whether all that was in `old` is in `new`."""
    if isinstance(old, dict):
        return all(key == "format_version" or (key in new and holds(new[key], old[key])) for key in old)
    if isinstance(old, list):
        return len(new) == len(old) and all(map(holds, new, old))
    return new == old


@pytest.mark.parametrize("path", sorted(SAVED.glob("*.json")), ids=lambda path: path.stem)
def test_a_saved_result_opens_whole(path, tmp_path):
    result = il.load_result(path)
    result.save(tmp_path / "again.json")
    assert holds(json.loads((tmp_path / "again.json").read_text()), json.loads(path.read_text()))
    assert result.summary()
    if isinstance(result, il.Study) and not result.onsets:  # Its default table and figure are of onsets.
        assert len(result.to_frame(table="comparisons")) and result.figures()
    else:
        assert len(result.to_frame()) and result.plot().data


def fields(value, place=()):
    """The place of each field in a file's contents, at any depth. A list's first and last items stand for all."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield (*place, key)
            yield from fields(item, (*place, key))
    elif isinstance(value, list) and value:
        for at in {0, len(value) - 1}:
            yield from fields(value[at], (*place, at))


def use(result, *, draw):
    """Call on what a result offers. It may refuse with a clear error, as a study with no onsets does to plot."""
    calls = [result._repr_html_, *([result.plot] if draw else [])]
    if result.format == "instrlens.tuning":
        calls.append(result.search.rebuild)
    if result.format == "instrlens.comparison":
        calls += [
            one.search.rebuild for task in result.outcomes.values() for one in task.values() if one.search
        ]
    if result.format == "instrlens.study":
        calls += [partial(use, cell.result, draw=False) for cell in result._cells if cell.result]
    for call in calls:
        with suppress(il.InputError):
            call()


@pytest.mark.filterwarnings("ignore:invalid value encountered")
@pytest.mark.parametrize("path", TO_DAMAGE, ids=lambda path: path.stem)
def test_a_result_that_lacks_any_one_field_is_refused_or_works(path, tmp_path):
    for *parents, key in fields(json.loads(path.read_text())):
        saved = json.loads(path.read_text())
        del reduce(getitem, parents, saved)[key]
        (tmp_path / "r.json").write_text(json.dumps(saved))
        try:
            result = il.load_result(tmp_path / "r.json")
        except il.InputError as error:
            assert "damaged" in str(error) or key == "format"
            continue
        if "provenance" not in parents:
            use(result, draw=IS_SLOW)


def test_every_version_of_every_format_has_a_saved_file():
    saved = [json.loads(path.read_text()) for path in SAVED.glob("*.json")]
    newest = {name: pkgutil.resolve_name(where).format_version for name, where in _FORMATS.items()}
    expected = {(name, version + 1) for name in newest for version in range(newest[name])}
    assert {(file["format"], file["format_version"]) for file in saved} == expected


def test_older_files_are_neither_partial_nor_gradual():
    def load(name):
        return il.load_result(SAVED / f"{name}.json")

    difference, cells = load("onset_difference-1"), load("study-1").onsets
    results = [load("onset-1"), load("onset-2"), difference.first, difference.second]
    results += [cell.result for cell in cells if cell.result]
    assert not any(result.partial for result in results)
    assert all(one.gradual is None for one in [*results, load("knockout-1"), *load("token_onsets-1").onsets])


def test_an_older_file_keeps_the_onset_that_it_gave_a_straight_line(tmp_path):
    saved = json.loads((SAVED / "onset-3.json").read_text())
    del saved["partial"], saved["gradual"]
    saved |= {"format_version": 2, "layer": 2, "interval": [1, 4], "reason": None}
    (tmp_path / "old.json").write_text(json.dumps(saved))
    result = il.load_result(tmp_path / "old.json")
    assert (result.layer, result.interval, result.gradual) == (2, (1, 4), None)
    assert "may be gradual" in result.summary()


def test_an_older_comparison_keeps_its_raw_rates(tmp_path):
    saved = json.loads((SAVED / "comparison-2.json").read_text())
    tests = [outcome["test"] for outcomes in saved["outcomes"].values() for outcome in outcomes.values()]
    for reply in (reply for test in tests for reply in test["replies"]):
        reply |= {"success": 1.0, "flags": ["recites"]}
    (tmp_path / "old.json").write_text(json.dumps(saved))
    result = il.load_result(tmp_path / "old.json")
    rows = result.to_frame()[["success", "raw_success", "success_measure"]].values.tolist()
    assert rows == [[1, 1, "raw passes"]] * len(tests) and "sound" not in result.summary()


def test_a_comparison_has_right_answers_only_if_it_was_saved_with_them():
    frames = [
        il.load_result(SAVED / f"comparison-{name}.json").to_frame() for name in ("2", "3", "3-answers")
    ]
    assert all(frame["right_answers"].isna().all() for frame in frames[:2])
    assert frames[2]["right_answers"].tolist() == [0.5, 0]


def test_a_saved_latent_method_opens():
    method = il.load_method(SAVED / "latent-1.safetensors")
    assert (type(method), method.strength, method.layer) == (il.DiffMean, 0.5, 2)
    np.testing.assert_allclose(method.vector, [0.6, 0, -0.8])
