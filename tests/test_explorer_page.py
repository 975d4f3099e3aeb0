"""The widget in real JupyterLab, against the Python API. INSTRLENS_SCREENSHOTS names a folder for pictures."""

import os
import re
import shutil
from pathlib import Path

import jupyter_lab
import nbformat
import pytest
import tiny
import torch
from playwright.sync_api import expect, sync_playwright

import instrlens as il

TEXT = "<img src=x onerror=window.ran=1> $a$ sun is the word [INSTR]red and blue[/INSTR] and then say"
PAIR = ("sun is [INSTR]red[/INSTR] and then say", "sun is [INSTR]blue[/INSTR] and then say", " cat", " dog")
LONG = "[INSTR]say red[/INSTR]" + " sun and moon rain" * 500


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return tiny.save("llama", tmp_path_factory.mktemp("long"), max_position_embeddings=4096)


@pytest.fixture(scope="module")
def model(saved):
    return il.load(saved, device="cpu")


@pytest.fixture(scope="module")
def lab(chromium, tmp_path_factory):
    folder = tmp_path_factory.mktemp("lab")
    with jupyter_lab.serving(folder) as address, sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium), address, folder


@pytest.fixture(scope="module")
def notebook(lab, saved):
    browser, address, folder = lab
    cells = [
        "import transformers as hf, instrlens as il, instrlens.models.checkpoint\n"
        "with instrlens.models.checkpoint.load_errors('tiny'):  # As in il.load, whose imports take long.\n"
        f"    model = hf.AutoModelForCausalLM.from_pretrained({saved!r})\n"
        f"model = il.Lens(model, tokenizer=hf.AutoTokenizer.from_pretrained({saved!r}))",
        f"one = il.explore(model, {TEXT!r}, max_new_tokens=12)\none",
        f"pair = il.explore(model, il.ContrastPair(*{PAIR!r}), max_new_tokens=4, chat=False)\npair",
        f"long = il.explore(model, '{LONG[:22]}' + '{LONG[22:40]}' * 500, max_new_tokens=4)\nlong",
        "rule = il.explore(model, il.Prompt(instruction='be brief', context='say 猫', system=True), max_new_tokens=4,\n"
        "    check=lambda reply: len(reply) % 2 == 0, steer=il.Gated(il.InstABoost(5.0), beta=0.01))\nrule",
        "import time, instrlens.results\n"
        "for _ in instrlens.results.progress_bar(range(3), 3, 'step', True):\n    time.sleep(1.1)",
    ]
    opened = jupyter_lab.Notebook(browser, address, folder / "live.ipynb", cells)
    opened.command("notebook:run-all-cells")
    return opened


def widget(notebook, at):
    found = notebook.page.locator(".instrlens-explorer").nth(at)
    found.scroll_into_view_if_needed()
    return settled(found)


def settled(view):
    expect(view).to_have_attribute("data-state", "done", timeout=180_000)
    return view


def picture(view, name):
    if folder := os.environ.get("INSTRLENS_SCREENSHOTS"):
        view.screenshot(path=Path(folder, f"{name}.png"))


def token(view, at):
    return view.locator(f'[data-at="{at}"]')


def cell(view, grid, row, layer):
    return view.get_by_role("grid", name=grid).locator("> div").nth(row + 1).locator("> div").nth(layer + 1)


def check_replies(view, model, prompt, steer, tokens=12):
    for name, method in {"unsteered": None, "steered": steer}.items():
        shown = settled(view).locator(f'[data-reply="{name}"]')
        assert shown.text_content() == il.generate(model, prompt, steer=method, max_new_tokens=tokens)[0].text
        titles = shown.locator("span").evaluate_all("spans => spans.map(span => span.title)")
        mass = il.attention_mass(model, prompt, steer=method, max_new_tokens=tokens).mass.mean(axis=(0, 1))
        assert [float(title.split()[-1]) for title in titles] == pytest.approx(list(mass), abs=1e-4)


def marked(model, text, positions):
    prompt = il.encode(model, text)
    return prompt.with_spans(instruction=il.SpanMask.from_indices(positions, len(prompt.tokens)))


def test_the_mouse_marks_boosts_and_picks(notebook, model):
    view = widget(notebook, 0)
    check_replies(view, model, TEXT, il.InstABoost(2.0))
    token(view, 9).drag_to(token(view, 5))
    token(view, 12).click(modifiers=["Control"])
    view.get_by_role("slider").fill("4.5")
    cell(view, "Heads", -1, 1).click()
    steer, prompt = il.InstABoost(4.5, layers=[1]), marked(model, TEXT, [5, 6, 7, 8, 9, 12])
    check_replies(view, model, prompt, steer)
    assert notebook.python("[one.span.indices, repr(one.method)]") == [[5, 6, 7, 8, 9, 12], repr(steer)]

    cell(view, "Heads", 2, 3).hover()
    mass = il.attention_mass(model, prompt, max_new_tokens=12).mass[3, 2].mean()
    expect(view.get_by_text(f"layer 3, head 2: {mass:.3f}")).to_be_visible()
    view.get_by_role("button", name="Code").click()
    names = {"model": model}
    exec(view.get_by_role("textbox", name="Code").input_value(), names)
    assert names["steered"].text == view.locator('[data-reply="steered"]').text_content()
    picture(view, "light")
    view.get_by_role("button", name="Boost every head").click()


def test_the_keys_do_the_same_and_dont_reach_the_notebook(notebook, model):
    view, keys = widget(notebook, 0), notebook.page.keyboard
    view.get_by_role("slider").fill("2")
    view.get_by_role("listbox").focus()
    keys.press("Delete")
    expect(settled(view).get_by_text("Mark some tokens")).to_be_visible()
    presses = ["Home", "ArrowRight", "Shift+ArrowRight", "Shift+ArrowRight", "ArrowDown", "Space"]
    presses += ["d", "d", "Tab", "ArrowRight", "Tab", "Tab", "Tab"]  # Two d's would delete the cell.
    for key in presses:
        keys.press(key)
    expect(view.get_by_role("grid")).to_be_focused()
    for key in ["End", "PageDown", "ArrowUp", "Enter"]:
        keys.press(key)
    lens = il.Lens(model)
    steer = il.InstABoost(2.1, heads=[(lens.n_layers - 1, lens.n_heads - 2)])
    check_replies(view, model, marked(model, TEXT, [1, 2, 3, 13]), steer)
    assert notebook.python("repr(one.method)") == repr(steer)
    assert notebook.page.locator(".jp-CodeCell").count() == 6


def test_a_file_loads_and_errors_show(notebook, model, tmp_path):
    view, lens = widget(notebook, 0), il.Lens(model)
    path = view.get_by_role("textbox", name="Saved method")
    before = view.locator('[data-reply="steered"]').text_content()
    path.fill("<b>gone</b>")
    path.press("Enter")
    expect(settled(view).get_by_role("alert")).to_contain_text("Can't open <b>gone</b>")
    assert before and view.locator('[data-reply="steered"]').text_content() == before
    expect(view.get_by_role("slider")).to_be_enabled()
    picture(view, "error")
    boost = il.HeadBoost(torch.arange(lens.n_layers * lens.n_heads).view(lens.n_layers, -1) / 4)
    boost.save(tmp_path / "rule.safetensors")
    path.fill(str(tmp_path / "rule.safetensors"))
    view.get_by_role("button", name="Load").click()
    check_replies(view, model, marked(model, TEXT, notebook.python("one.span.indices")), boost)
    expect(view.get_by_role("alert")).to_be_empty()
    expect(view.get_by_role("slider")).to_be_disabled()
    view.get_by_role("button", name="Use the slider").click()
    expect(settled(view).get_by_role("slider")).to_be_enabled()


def test_a_pair_has_its_patch_map_and_a_dark_theme_stays_readable(notebook, model):
    view, patches = widget(notebook, 1), il.patch_map(model, il.ContrastPair(*PAIR), chat=False)
    cell(view, "Patch map", 0, 1).click()
    effect = patches.effect[1, patches.first]
    expect(settled(view).get_by_text(f"layer 1, token {patches.first}: {effect:.3f}")).to_be_visible()
    base, source = (il.encode(model, text, chat=False) for text in PAIR[:2])
    shares = il.patch_sweep(model, base.tokens, source.tokens, base.spans["instruction"])[1].softmax(-1)
    first = view.locator('[data-top="patched"] td').all_inner_texts()[:2]
    assert first == [f'"{model.tokenizer.decode(shares.argmax())}"', f"{shares.max():.3f}"]
    for name, title in {"base": "Next token: base", "patched": "patched here", "lens": "Logit lens"}.items():
        heading, first = (view.locator(f'[data-top="{name}"] {tag}').first for tag in ("th", "td"))
        above, below = heading.bounding_box(), first.bounding_box()
        assert (
            title in heading.text_content() and above["y"] < below["y"] and abs(above["x"] - below["x"]) < 3
        )
    assert view.locator("[data-prompt]").all_text_contents() == [f"<bos>{base.text}", f"<bos>{source.text}"]

    def contrast():
        looks = view.evaluate(
            "node => [getComputedStyle(node).color, getComputedStyle(node).backgroundColor]"
        )
        text, behind = (int(re.search(r"\d+", look)[0]) for look in looks)
        return text - behind

    assert contrast() < -200
    notebook.command("apputils:change-theme", theme="JupyterLab Dark")
    notebook.page.wait_for_selector('body[data-jp-theme-light="false"]', state="attached")
    expect(notebook.page.locator("#jupyterlab-splash")).to_have_count(0, timeout=60_000)
    assert contrast() > 200
    picture(view, "dark")


def test_two_thousand_tokens(notebook, model):
    view = widget(notebook, 2)
    assert view.locator("[data-at]").count() == len(il.encode(model, LONG).tokens) > 2000
    token(view, 1990).drag_to(token(view, 1995))
    check_replies(view, model, marked(model, LONG, range(1990, 1996)), il.InstABoost(2.0), tokens=4)
    picture(view, "long")


def test_a_drag_between_tokens_marks_the_nearest_and_a_character_is_one(notebook, model):
    view, mouse = widget(notebook, 3), notebook.page.mouse
    prompt = il.encode(model, il.Prompt(instruction="be brief", context="say 猫", system=True))
    assert view.get_by_role("listbox").text_content().count("猫") == 1
    at = prompt.pieces.index("猫")
    box, first, cat = (
        one.bounding_box() for one in (view.get_by_role("listbox"), token(view, at - 2), token(view, at))
    )
    mouse.move(box["x"] + 3, first["y"] + 5)  # In the margin.
    mouse.down()
    mouse.move(cat["x"] + 2, cat["y"] + cat["height"] + 0.5)  # Between two lines.
    mouse.up()
    settled(view)
    assert model.tokenizer.decode(prompt.tokens[notebook.python("rule.span.indices")]) == "say 猫"


def test_a_rule_is_slid_through_the_layers(notebook):
    view = widget(notebook, 3)
    patched = notebook.python("rule._layers['patched']")
    assert len({reply["text"] for reply in patched}) > 1
    for layer in reversed(range(len(patched))):
        view.get_by_role("slider", name="Layer").fill(str(layer))
        assert view.locator('[data-reply="patched"]').text_content() == patched[layer]["text"]
        expect(
            view.get_by_text(re.compile(f"From layer {layer} upward: . {patched[layer]['verdict']}"))
        ).to_be_visible()
    assert view.locator(".il-strip span").last.text_content().startswith(f"{len(patched) - 1}\n")
    assert view.locator(".il-finding").text_content() == notebook.python("rule._layers['finding']")
    picture(settled(view), "rule")


def test_the_code_runs_in_a_new_cell_and_prints_the_same_reply(notebook):
    view = widget(notebook, 3)
    view.get_by_role("button", name="Code").click()
    code = view.get_by_role("textbox", name="Code").input_value()
    steered = view.locator('[data-reply="steered"]').text_content()
    for _ in range(2):
        assert f"Steered: {steered}\n" in notebook.run_new_cell(code)


@pytest.mark.parametrize("role", ["listbox", "slider", "grid", "textbox"])
def test_the_notebooks_chords_get_through(notebook, role):
    page, view = notebook.page, widget(notebook, 0)
    page.evaluate(
        "window.asked = []; window.note ??= jupyterapp.commands.commandExecuted.connect((_, {id}) => asked.push(id))"
    )
    view.get_by_role(role).first.focus()
    page.keyboard.press("Control+s")
    page.wait_for_function("asked.includes('docmanager:save')", timeout=5000)
    count = notebook.python("get_ipython().execution_count")
    page.keyboard.press("Shift+Enter")
    page.wait_for_function("asked.includes('notebook:run-cell-and-select-next')", timeout=5000)
    assert notebook.python("get_ipython().execution_count") == count + 1


def test_a_narrow_window_wraps_a_title(notebook):
    notebook.page.set_viewport_size({"width": 420, "height": 1400})
    view = widget(notebook, 1)
    assert view.evaluate(
        "node => [node, ...node.querySelectorAll('.il-title')].every(one => one.scrollWidth <= one.clientWidth)"
    )
    picture(view, "narrow")
    notebook.page.set_viewport_size({"width": 1200, "height": 1400})


def test_after_a_reload_what_is_on_screen_is_saved_and_shows_with_no_kernel(notebook, lab):
    browser, address, folder = lab
    widget(notebook, 0)
    notebook.command("docmanager:save")
    widget(notebook, 0).get_by_role("slider").fill("5.5")
    settled(widget(notebook, 0))
    notebook.reload()
    for bias in ("5.5", "3.5"):  # The change before the reload, and one after it.
        view = widget(notebook, 0)
        expect(view.get_by_role("slider")).to_have_value("5.5")
        view.get_by_role("slider").fill(bias)
        steered = settled(view).locator('[data-reply="steered"]').text_content()
        still = notebook.page.locator('[class^="instrlens-still"]').first
        expect(still).to_contain_text(f"bias={bias}")
        expect(still).to_be_hidden()
        notebook.command("docmanager:save")
        cells = nbformat.read(folder / "live.ipynb", 4).cells
        assert f"bias={bias}" in cells[1].outputs[1].data["text/html"] and len(cells[1].outputs) == 2
    bars = [output.data for at in (0, 5) for output in cells[at].outputs if "data" in output]
    assert len(bars) == 2 and not any(bars)

    shutil.copy(folder / "live.ipynb", folder / "copy.ipynb")
    again = jupyter_lab.Notebook(browser, address, folder / "copy.ipynb")
    stills = again.page.locator('[class^="instrlens-still"]')
    expect(stills.first).to_be_visible()
    assert steered in stills.first.text_content() and "<img src=x" in stills.first.text_content()
    for at, shown in {0: "head 3", 1: "Logit lens", 3: "taken out from one layer upward"}.items():
        assert shown in stills.nth(at).inner_text()
    expect(again.page.get_by_text("model not found").first).to_be_attached()
    assert "model not found" not in again.page.locator(".jp-Notebook").inner_text()
    picture(again.page, "saved")
    picture(stills.nth(1), "still pair")
    picture(stills.nth(3), "still rule")
    for one in (notebook, again):
        assert one.outside == [] and one.page.evaluate("window.ran") is None


def test_it_says_when_the_kernel_is_gone(notebook):
    view = widget(notebook, 0)
    notebook.page.evaluate("async () => { await jupyterapp.shell.currentWidget.sessionContext.shutdown() }")
    view.get_by_role("slider").fill("1")
    expect(view.locator(".il-status")).to_contain_text("The kernel is gone")
