import csv
import dataclasses
import json
import os
import stat

import numpy as np
import pandas as pd
import plotly.io as pio
import pytest

import instrlens as il

HOSTILE = "<script>alert(1)</script>$x$"


def test_a_result_survives_saving_whole(planted_result, tmp_path):
    path = tmp_path / "new folder" / "r.json"
    planted_result.save(path)
    again = il.load_result(path)
    np.testing.assert_equal(dataclasses.asdict(again), dataclasses.asdict(planted_result))
    assert again.interval == (4, 4) and again.curves["keyword"].flips.dtype == bool
    saved = json.loads(path.read_text())
    assert (saved["format_version"], saved["seed"], saved["provenance"]["dtype"]) == (4, 0, "float32")
    assert {"torch", "transformers", "transformer-lens", "instrlens"} <= set(saved["provenance"]["versions"])


def test_a_failed_write_leaves_the_old_file(planted_result, tmp_path, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    (tmp_path / "r.json").write_text("old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(il.InputError, match="No space"):
        planted_result.save(tmp_path / "r.json")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("r.json", "old")]


@pytest.mark.parametrize("mode", [0o600, 0o640, 0o666, None])
def test_a_save_keeps_the_permissions_from_its_first_byte(planted_result, tmp_path, monkeypatch, mode):
    def permissions(status):
        return stat.S_IMODE(status.st_mode), status.st_uid, status.st_gid

    def watched_open(name, flags, *arguments, real=os.open):
        descriptor = real(name, flags, *arguments)
        if flags & os.O_CREAT:
            at_creation.append(stat.S_IMODE(os.fstat(descriptor).st_mode))
        return descriptor

    path = tmp_path / "file"
    path.touch()
    if mode is not None:
        path.chmod(mode)
        if os.getuid() == 0:
            os.chown(path, 1234, 5678)
    expected = permissions(path.stat())
    at_creation = []
    monkeypatch.setattr(os, "open", watched_open)
    savers = [planted_result.save, planted_result.save_html, il.InstABoost(1.0).save]
    for save in [*savers, lambda path: il.save_csv(planted_result, path)]:
        if mode is None:
            path.unlink()
        else:
            os.utime(path, (0, 0))
        save(path)
        assert permissions(path.stat()) == expected and path.stat().st_mtime > 0
    assert len(at_creation) == 4 and not any(first & ~expected[0] for first in at_creation)


def test_a_formula_stays_text_in_a_column_of_arrows_strings(tmp_path):
    il.save_csv(pd.DataFrame({"a": ["=1+1"]}).convert_dtypes(dtype_backend="pyarrow"), tmp_path / "t.csv")
    assert (tmp_path / "t.csv").read_text().split() == ["a", "'=1+1"]


def test_a_formula_stays_text_anywhere_in_a_csv(tmp_path):
    texts = ["=1+1", " +1", "-x", "@SUM(A1)", "\tx", "a=1"]
    columns = {
        "=head": texts,
        "kind": pd.Categorical(texts),
        "number": -1.5,
        "count": pd.array([-1, None] * 3),
    }
    il.save_csv(pd.DataFrame(columns, index=pd.Index(texts, name="row")), tmp_path / "t.csv")
    with open(tmp_path / "t.csv", newline="") as file:
        head, *rows = csv.reader(file)
    safe = ["'=1+1", "' +1", "'-x", "'@SUM(A1)", "'\tx", "a=1"]
    assert head == ["row", "'=head", "kind", "number", "count"]
    assert rows == [[text] * 3 + ["-1.5", count] for text, count in zip(safe, ["-1", ""] * 3, strict=True)]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[:200], "not a whole JSON"),
        (lambda text: "[1]", "not an instrlens result"),
        (lambda text: text.replace('"format_version": 4', '"format_version": 9'), "version 9.*Upgrade"),
        (lambda text: text.replace("instrlens.onset", "instrlens.future"), "Upgrade"),
        (lambda text: text.replace('"curves"', '"carves"'), "damaged at 'curves'"),
        (lambda text: text.replace('"shape": [12, 7]', '"shape": [84]'), "damaged at 'curves"),
    ],
)
def test_a_damaged_file_is_refused(planted_result, tmp_path, damage, message):
    path = tmp_path / "r.json"
    planted_result.save(path)
    path.write_text(damage(path.read_text()))
    with pytest.raises(il.InputError, match=message):
        il.load_result(path)


def test_the_table_has_a_row_for_each_span_and_layer(planted_result):
    frame = planted_result.to_frame().set_index(["span", "layer"])
    assert len(frame) == 21 and frame.loc[("keyword", 4), "flip_rate"] == 1
    assert frame.loc[("keyword", 4), "low"] == pytest.approx(12 / (12 + 1.959964**2))
    assert frame.loc[("keyword", 4), "logit_diff"] > 0 > frame.loc[("keyword", 5), "logit_diff"]


def test_figures_hold_the_curves_and_the_onset(planted_result):
    renderer, step = pio.renderers.default, [1, 1, 1, 1, 1, 0, 0]
    figure = planted_result.plot()
    lines = {trace.name: list(trace.y) for trace in figure.data if trace.fill is None}
    assert lines["keyword"] == step and len(lines) == 3 and len(figure.data) == 6
    assert [shape.x0 for shape in figure.layout.shapes if shape.type == "line"] == [4]
    elsewhere = dataclasses.replace(planted_result.provenance, model="other")
    results = [planted_result, planted_result, dataclasses.replace(planted_result, provenance=elsewhere)]
    grid = il.plot_grid(results)
    assert {trace.xaxis for trace in grid.data} == {"x", "x2", "x3"}
    assert [list(row) for row in il.plot_heatmap(results).data[0].z] == [[1 - rate for rate in step]] * 3
    assert pio.renderers.default == renderer
    with pytest.raises(il.InputError, match="has no 'typo'"):
        il.plot_grid(results, span="typo")


def test_users_text_stays_text(planted_result, tmp_path):
    result = dataclasses.replace(
        planted_result, dataset=HOSTILE, curves={HOSTILE: planted_result.curves["keyword"]}
    )
    result.save_html(tmp_path / "r.html")
    figures = [result.plot(), il.plot_grid([result], span=HOSTILE), il.plot_heatmap([result], span=HOSTILE)]
    for page in (
        result._repr_html_(),
        (tmp_path / "r.html").read_text(),
        *(str(f.to_dict()) for f in figures),
    ):
        assert "<script>alert" not in page and "alert(1)" in page
