"""Every figure explains itself, and every saved page can be read in a narrow window."""

import io
import json
import re
from pathlib import Path

import numpy as np
import planted
from PIL import Image, ImageStat
from playwright.sync_api import sync_playwright
from plotly.graph_objects import Figure

import instrlens as il
from instrlens.results import styled

SAVED = Path(__file__).parent / "saved"
TEXT = "say 猫 [INSTR]red[/INSTR] now"


def load(name):
    return il.load_result(SAVED / f"{name}.json")


def every_figure(model):
    """By name: those of the newest saved file of each kind of result, and all that take other arguments."""
    newest = {json.loads(path.read_text())["format"]: path.stem for path in sorted(SAVED.glob("*-?.json"))}
    figures = {name: load(name).plot() for name in newest.values() if not name.startswith("study")}
    figures |= {f"study {name}": figure for name, figure in load("study-3").figures().items()}
    onset = load("onset-4")
    onsets = {"early": onset, "late": onset}
    for plot in (il.plot_grid, il.plot_heatmap, il.plot_overlay, il.plot_checkpoints):
        figures[plot.__name__] = plot(onsets)
    comparison = load("comparison-3")
    return figures | {
        "cost": comparison.plot_cost(),
        "strength": comparison.plot_strength(),
        "hybrid": load("knockout-3-hybrid").plot(),
        "mass by head": load("attention_mass-1").plot(by="head"),
        "table": il.load_method(SAVED / "method-3.safetensors").plot(),
        "attention": il.plot_attention(model, TEXT, il.InstABoost(2.0), chat=False),
    }


def has_points(trace):
    values = trace.z if trace.type == "heatmap" else trace.y
    return values is not None and any(value is not None for value in values)


def test_every_figure_has_named_hovers_a_full_legend_and_a_title_that_fits(
    llama, planted_model, planted_result, planted_pairs
):
    depth = il.boost_by_depth(planted_model, planted_pairs[:2], modes="after", chat=False)
    figures = every_figure(llama) | {"depth over an onset": depth.plot(planted_result)}
    assert len(figures) > 25
    for name, figure in figures.items():
        entries = {trace.name for trace in figure.data if trace.showlegend is not False}
        entries |= {shape.name for shape in figure.layout.shapes if shape.showlegend}
        assert {shape.name for shape in figure.layout.shapes} <= entries - {None}, name
        groups = {
            trace.legendgroup
            for trace in figure.data
            if trace.name in entries and "band" not in str(trace.name)
        }
        for trace in filter(has_points, figure.data):
            assert (
                len(figure.data) == 1
                or trace.type == "heatmap"
                or trace.name in entries
                or (trace.legendgroup in groups - {None} and trace.fill is None)
            ), name
            if trace.hoverinfo == "skip":  # It lies on a point that has a hover.
                continue
            hovers = (
                np.ravel(np.array(trace.hovertext, dtype=object))
                if trace.hoverinfo == "text"
                else [trace.hovertemplate]
            )
            assert all(
                hover and re.search(r"\w:|It falls", re.sub("%{.*?}", "", hover)) for hover in hovers
            ), (name, trace.name)
        assert max(map(len, figure.layout.title.text.split("<br>"))) < 50, name
        assert "sendChartToCloud" in figure.layout.modebar.remove, name


def test_a_character_of_several_tokens_stands_once_in_labels(llama):
    labels = "".join(il.plot_attention(llama, TEXT, il.InstABoost(2.0), chat=False).layout.yaxis.ticktext)
    mass = il.attention_mass(llama, TEXT, continuation="猫", chat=False)
    assert labels.count("猫") == 1 and "\ufffd" not in labels
    assert len(mass.tokens) > 1 and "".join(mass.tokens).strip() == "猫"


def test_a_label_is_no_template_of_a_hover(planted_result):
    hovers = [trace.hovertemplate or "" for trace in il.plot_overlay({"at %{y}": planted_result}).data]
    assert "<b>at &#37;{y}</b>" in "".join(hovers)


def test_a_patch_map_shows_both_prompts(llama):
    result = il.patch_map(llama, il.ContrastPair(TEXT, TEXT.replace("red", "blue"), "cat", "dog"), chat=False)
    assert result.plot().layout.yaxis.ticktext[0].startswith(" red →  blue")
    assert "say 猫 blue now" in re.sub("<.*?>", "", result._repr_html_())


def test_a_table_has_every_measured_layer_and_no_other(planted_model, planted_pairs, planted_result):
    assert planted_result._repr_html_().count("<td>keyword</td>") == planted.DEPTH
    some = il.find_onset(planted_model, planted_pairs, layers=[0, 3], chat=False)
    assert some._repr_html_().count("<td>keyword</td>") == 2 and "NaN" not in some._repr_html_()


def test_a_saved_page_fits_400_pixels_names_its_values_and_sends_nothing(chromium, tmp_path):
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium).new_page(
            viewport={"width": 400, "height": 2000}
        )
        requests = []
        page.on("request", lambda request: requests.append(request.url))
        for name, scheme in {"diagnosis-1": "dark", "fit_report-1": "dark", "onset-4": "light"}.items():
            result = load(name)
            result.save_html(tmp_path / f"{name}.html")
            page.emulate_media(color_scheme=scheme)
            page.goto((tmp_path / f"{name}.html").as_uri())
            title = page.locator(".gtitle").bounding_box()
            assert (
                page.evaluate("document.documentElement.scrollWidth") <= 400
                and title["x"] + title["width"] <= 400
            )
            assert result.provenance.model.rpartition("/")[2] in page.title()
            assert page.locator(".modebar-btn").count() and not page.locator('[data-title^="Share"]').count()
            text = page.evaluate("getComputedStyle(document.body).color")
            assert text == ("rgb(255, 255, 255)" if scheme == "dark" else "rgb(0, 0, 0)")
            drawn = Image.open(io.BytesIO(page.locator(".plotly-graph-div").first.screenshot()))
            lightness = ImageStat.Stat(drawn.convert("L")).median[0]
            assert lightness < 40 if scheme == "dark" else lightness > 215
        assert (
            page.title().endswith(f" on {result.dataset}") and page.locator('meta[name="viewport"]').count()
        )
        page.locator(".scatterlayer .point").nth(1).hover(force=True)
        hover = page.locator(".hovertext").text_content()
        assert re.search(
            rf"layer: 1flip rate: [\d.]+95% interval: [\d.]+ to [\d.]+pairs: {result.n_pairs}", hover
        )
        assert all(url.startswith("file:") for url in requests)


def test_a_title_keeps_an_interval_on_one_line_wherever_it_falls():
    for length in range(30, 60):
        title = f"{'a' * length} onset 18 [16, 18]"
        assert "onset 18 [16, 18]" in styled(Figure(), title).layout.title.text
