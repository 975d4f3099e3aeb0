"""The report in a real browser, and the exports."""

import csv
import dataclasses
import xml.etree.ElementTree as ElementTree

import pandas as pd
import pytest
from playwright.sync_api import sync_playwright

import instrlens as il
from instrlens.studies.outcomes import OnsetCell

MODEL = "<img src=x onerror=window.ran=1>"
DATASET = '=1+1 </script><script>window.ran=1</script> $x$ & "q"'
ERROR = "<a href='javascript:window.ran=1'>gone</a>"
NAME = "</title>{{ 7 * 7 }}<b>mine</b>"


@pytest.fixture(scope="module")
def marked_up(study):
    """The study with markup for labels, and a model that failed."""
    names = {"early": MODEL, "for early": DATASET}
    cells = [
        dataclasses.replace(
            cell, model=names.get(cell.model, cell.model), dataset=names.get(cell.dataset, cell.dataset)
        )
        for cell in study.onsets
    ]
    failed = [OnsetCell("absent", dataset, None, ERROR) for dataset in (DATASET, "for late")]
    return dataclasses.replace(study, name=NAME, onsets=[*cells, *failed])


def test_the_report_draws_offline_and_keeps_text_as_text(marked_up, chromium, tmp_path):
    marked_up.save_html(tmp_path / "report.html")
    requests, errors = [], []
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium).new_context(offline=True).new_page()
        page.on("request", lambda request: requests.append(request.url))
        page.on("pageerror", lambda error: errors.append(error))
        page.on("console", lambda message: message.type == "error" and errors.append(message.text))
        page.goto((tmp_path / "report.html").as_uri())
        page.wait_for_selector("#heatmap-answer_bottleneck .heatmaplayer image", state="attached")

        assert (page.title(), page.inner_text("h1")) == (NAME, NAME)
        rows = [row.locator("td").all_inner_texts() for row in page.locator("#onsets tr").all()[1:]]
        assert rows[0] == [MODEL, DATASET, "2 [2, 2] of 7", "0.29", "1.00", "0.00", "12", "12 of 12"]
        assert [row[2] for row in rows[1:]] == [
            *["can't do the task"] * 2,
            "4 [4, 4] of 7",
            "failed",
            "failed",
        ]
        assert page.inner_text("#failures").count(ERROR) == 2
        assert page.locator("#curves .cartesianlayer .subplot").count() == 6
        assert page.locator("#curves .scatterlayer .point").count() >= 2 * 3 * 7
        assert f"{DATASET}, {MODEL}" in page.locator("#curves .annotation-text").first.text_content()
        assert f"{DATASET}, {MODEL}" in page.locator("#heatmap-keyword .ytick").first.text_content()
        legend = page.locator("#overlay .legendtext").all_text_contents()
        assert legend == [MODEL, "late", "absent", "onset", "band: 95% interval"]
        assert f"On {DATASET}" in page.inner_text("#fairness")
        versions = marked_up.onsets[0].result.provenance.versions
        assert f"torch {versions['torch']}" in page.inner_text("#provenance")
        assert (
            page.evaluate("window.ran") is None and not page.locator("body img, body b, body a[href]").count()
        )
    assert not errors and [url for url in requests if not url.startswith(("data:", "blob:"))] == [page.url]


def test_a_study_in_which_all_failed_still_has_a_report(tmp_path):
    with pytest.warns(UserWarning, match="Some cells failed"):
        study = il.run_study([tmp_path / "none"], ["key_value"], out=tmp_path)
    assert "1 of 1 cells failed" in (tmp_path / "report.html").read_text()
    assert pd.read_csv(tmp_path / "onsets.csv").status.tolist() == ["failed"]
    with pytest.raises(il.InputError, match="failures"):
        study.plot()


def test_csv_holds_the_numbers_and_no_formula(marked_up, tmp_path):
    for table in ("onsets", "curves"):
        marked_up.save_csv(tmp_path / f"{table}.csv", table=table)
    with open(tmp_path / "onsets.csv", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [rows[0][key] for key in ("model", "dataset", "layer", "n_pairs")] == [
        MODEL,
        "'" + DATASET,
        "2",
        "12",
    ]
    assert (rows[1]["layer"], rows[4]["note"]) == ("", ERROR)
    curve = pd.read_csv(tmp_path / "curves.csv").query(
        "model == 'late' and dataset == 'for late' and span == 'keyword'"
    )
    assert curve.flip_rate.tolist() == [1, 1, 1, 1, 1, 0, 0] and (curve.logit_diff.tail(2) < 0).all()


def test_figures_for_papers(study, chromium, tmp_path):
    paths = study.save_figures(tmp_path, format="svg")
    assert [path.name for path in paths] == [
        "curves.svg",
        "overlay.svg",
        "heatmap-keyword.svg",
        "heatmap-answer_bottleneck.svg",
    ]
    drawing = ElementTree.parse(paths[0]).getroot()
    assert "onset 4 [4, 4], n = 12" in "".join(drawing.itertext()) and drawing.get("width") == "900"


def test_figures_without_kaleido_name_the_extra(study, tmp_path, monkeypatch):
    monkeypatch.setattr("instrlens.results.images.find_spec", lambda name: None)
    with pytest.raises(il.InputError, match=r"Run: pip install 'kaleido"):
        study.save_figures(tmp_path)
