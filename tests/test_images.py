"""Saving a figure needs no network, and a figure that can't be drawn says so."""

import re
from pathlib import Path

import kaleido
import plotly
import pytest
from plotly.graph_objects import Figure, Scatter

import instrlens as il
from instrlens.results.images import write_images

SAVED = Path(__file__).parent / "saved"


def line(**layout):
    return Figure(Scatter(y=[1, 2]), layout)


@pytest.fixture
def browser(chromium, monkeypatch):
    monkeypatch.setenv("BROWSER_PATH", chromium)


@pytest.mark.parametrize(
    "save",
    [
        lambda folder: il.save_figure(line(), folder / "curves.png"),
        lambda folder: il.load_result(SAVED / "study-3.json").save_figures(folder, format="png"),
    ],
    ids=["figure", "study"],
)
def test_the_browser_loads_only_local_scripts(browser, tmp_path, monkeypatch, save):
    generate = kaleido.PageGenerator.generate_index
    scripts = []

    def checked(generator):
        page = generate(generator)
        scripts.extend(re.findall(r'src="(.*?)"', page))
        assert [script for script in scripts if not script.startswith("file:")] == []  # Before it is opened.
        return page

    monkeypatch.setattr(kaleido.PageGenerator, "generate_index", checked)
    save(tmp_path)
    assert (Path(plotly.__file__).parent / "package_data" / "plotly.min.js").as_uri() in scripts
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("format", ["pdf", "svg"])
def test_a_figure_that_cant_be_drawn_is_named_and_no_file_is_written(browser, tmp_path, format):
    good = tmp_path / f"good.{format}"
    bad = tmp_path / f"bad.{format}"
    bad.write_text("the last version")
    with pytest.raises(il.InputError, match=f"could not draw bad.{format}: .*control character") as raised:
        write_images({good: line(), bad: line(title="a\x1bb")}, format)
    assert "Chrome" not in str(raised.value)
    assert bad.read_text() == "the last version"
    assert not good.exists()


def test_a_png_that_is_too_large_for_the_browser_is_refused(browser, tmp_path):
    with pytest.raises(il.InputError, match=r"a\.png has more pixels.*PDF or SVG"):
        write_images({tmp_path / "a.png": line(height=80_000)}, "png")
    assert list(tmp_path.iterdir()) == []


def test_a_missing_browser_is_told_from_one_that_stops(tmp_path, monkeypatch):
    program = tmp_path / "chrome"
    monkeypatch.setenv("BROWSER_PATH", str(program))
    with pytest.raises(il.InputError, match=r"none was found.*plotly_get_chrome"):
        il.save_figure(line(), tmp_path / "a.pdf")
    program.write_text("#!/bin/sh\nexit 1\n")
    program.chmod(0o755)
    with pytest.raises(il.InputError, match=r"browser that draws figures stopped.*BROWSER_PATH"):
        il.save_figure(line(), tmp_path / "a.pdf")
