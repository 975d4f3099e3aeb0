"""The widget's Python half. Choices are set as the page sets them."""

import threading
import time
from types import SimpleNamespace

import numpy as np
import planted
import pytest
import reference
import torch
from IPython.core.events import EventManager, available_events

import instrlens as il
from instrlens.engine.cancelling import stop_if_cancelled
from instrlens.explorer import work
from instrlens.explorer.layer_panel import finding_of
from instrlens.prompts import reply_pieces

pytestmark = pytest.mark.model
TEXT = "sun is the word [INSTR]red and blue[/INSTR] and then say"


@pytest.fixture
def opened():
    views = []

    def open_one(*args, **options):
        views.append(il.explore(*args, **{"max_new_tokens": 6} | options))
        views[-1].wait()
        return views[-1]

    yield open_one
    for view in views:
        view.close()
        view.wait()


def choose(view, wait=True, **changes):
    view._choices = view._choices | changes | {"revision": view._choices["revision"] + 1}
    if wait:
        view.wait()


def reply(view, name):
    return "".join(view._replies[name]["pieces"])


def run_code(view, **names):
    exec(view.code, names)
    return names


def test_replies_and_attention_equal_a_hook_loop(llama, opened):
    view = opened(llama, TEXT, chat=False)
    choose(view, marked=[1, 2, 5], bias=3.0, heads=[[1, head] for head in range(4)])
    assert (view.span.indices, view.method) == ([1, 2, 5], il.InstABoost(3.0, layers=[1]))
    tokens = view.prompt.tokens
    for name, hooks in {"unsteered": [], "steered": reference.boost_hooks([1, 2, 5], 3.0, [1])}.items():
        new = torch.as_tensor(reference.greedy(llama, tokens, 6, hooks))
        assert reply(view, name) == llama.tokenizer.decode(new)
        patterns = []
        keep = (lambda at: at.endswith("hook_pattern"), lambda p, hook, to=patterns: to.append(p[0].clone()))
        reference.logits(llama, torch.cat([tokens, new[:-1]]), [*hooks, keep])
        mass = torch.stack(patterns)[:, :, len(tokens) - 1 :, [1, 2, 5]].sum(-1)
        np.testing.assert_allclose(view._replies[name]["mass"], mass.mean((0, 1)), atol=1e-5)
        if name == "unsteered":
            np.testing.assert_allclose(view._heads, mass.mean(2).T, atol=1e-5)


def test_both_replies_stream_together_and_the_unsteered_one_is_kept(llama, opened, monkeypatch):
    sizes, show = [], work.Work._show_replies

    def watch(self, drafts):
        sizes.append({name: len(draft.new) for name, draft in drafts.items()})
        show(self, drafts)

    monkeypatch.setattr(work.Work, "_show_replies", watch)
    view = opened(llama, TEXT, chat=False)
    assert list(filter(None, sizes)) == [{"unsteered": n, "steered": n} for n in range(1, 7)]
    sizes.clear()
    choose(view, bias=1.0)
    assert list(filter(None, sizes)) == [{"steered": n} for n in range(1, 7)]


@pytest.mark.parametrize(
    "prompt",
    [
        TEXT,
        "no span's marked here, and there's a \\ and a \"",
        il.Prompt(instruction="say red", context="sun [INSTR]", system=True),
        il.Chat([{"role": "system", "content": "say red"}, {"role": "user", "content": "sun"}]),
        [{"role": "user", "content": TEXT}],
    ],
)
def test_the_code_gives_the_same_replies(llama, opened, prompt):
    view = opened(llama, prompt)
    for changes in ({}, {"marked": [3, 4, 7], "bias": 4.5, "heads": [[0, 1], [2, 3]]}):
        choose(view, **changes)
        names = run_code(view, model=llama)
        assert names["steer"] == view.method and names["unsteered"].text == reply(view, "unsteered")
    assert names["prompt"].spans["instruction"] == view.span
    assert names["steered"].text == reply(view, "steered")


def test_what_has_no_source_is_named_in_the_code(llama, opened):
    prompt, steer = il.encode(llama, TEXT), il.Gated(il.InstABoost(5.0), beta=0.01)
    view = opened(llama, prompt, steer=steer)
    assert view.method is steer and "model, prompt, steer" in view.code and not view._status["error"]
    assert run_code(view, model=llama, prompt=prompt, steer=steer)["steered"].text == reply(view, "steered")


def test_a_given_boost_sets_the_controls(llama, opened):
    view = opened(llama, TEXT, steer=il.InstABoost(1.25, heads=[2], layers=[0, 1]))
    assert (view._choices["bias"], view._choices["heads"]) == (1.25, [[0, 2], [1, 2]])


def test_a_saved_method_loads_and_a_bad_file_is_an_error_in_the_widget(llama, opened, tmp_path):
    lens, path = il.Lens(llama), tmp_path / "it's.safetensors"
    view = opened(llama, TEXT, steer=path)
    assert "Can't open" in view._status["error"] and view.method is None and "steered" not in view._replies
    il.HeadBoost(torch.ones(2, 2)).save(path)
    choose(view, loads=1)
    assert "2 layers of 2 heads" in view._status["error"] and view.method is None
    il.HeadBoost(torch.full((lens.n_layers, lens.n_heads), 4.0), fingerprint=[0, 1]).save(path)
    choose(view, loads=2)
    assert not view._status["error"] and "not the same" in view._status["warnings"][0]
    assert "fitted on another model" in view._status["warnings"][0]
    assert (
        reply(view, "steered") == il.generate(llama, TEXT, steer=il.InstABoost(4), max_new_tokens=6)[0].text
    )


def test_with_no_span_there_is_only_the_unsteered_reply(llama, opened):
    view = opened(llama, TEXT)
    choose(view, marked=[])
    assert view.method is None and not view.span and "instruction" not in view.prompt.spans
    assert list(view._replies) == ["unsteered"] and view._heads is None and not view._status["error"]


def test_a_saved_method_asks_for_marks(llama, opened, tmp_path):
    il.InstABoost(3.0).save(tmp_path / "boost.safetensors")
    view = opened(llama, TEXT, steer=tmp_path / "boost.safetensors")
    choose(view, marked=[])
    assert "Mark some tokens" in view._status["error"] and run_code(view, model=llama)["steer"] is None


def test_the_code_keeps_the_prompt_as_it_was_given(llama, opened):
    messages = [{"role": "user", "content": TEXT}]
    view = opened(llama, messages)
    messages += [{"role": "assistant", "content": "red"}, {"role": "user", "content": "moon"}]
    choose(view, bias=3.0)
    assert run_code(view, model=llama)["prompt"].text == view.prompt.text


@pytest.mark.filterwarnings("ignore:Taking the slower")
def test_nothing_is_kept_from_before_a_change_of_hooks_or_weights(build, opened):
    model = build("llama")
    model.add_hook(reference.resid(1), lambda resid, hook: resid.flip(-1))
    view = opened(model, TEXT, chat=False)
    assert "hooks attached" in view._status["warnings"][0]
    for change in (model.reset_hooks, lambda: next(model.parameters()).detach().neg_()):
        before = reply(view, "unsteered")
        change()
        choose(view)
        expected = model.tokenizer.decode(reference.greedy(model, view.prompt.tokens, 6, []))
        assert reply(view, "unsteered") == expected != before and view._status["warnings"] == []


def test_the_work_pauses_while_a_cell_runs(llama, monkeypatch):
    def endless(*_):
        while True:
            stop_if_cancelled()
            time.sleep(0.01)

    events = EventManager(None, available_events)
    monkeypatch.setattr("instrlens.explorer.widget.get_ipython", lambda: SimpleNamespace(events=events))
    with monkeypatch.context() as patch:
        patch.setattr(work.Work, "update", endless)
        view = il.explore(llama, TEXT, max_new_tokens=6)
        events.trigger("pre_run_cell", None)
        assert view._job.done() and view._replies is None
    events.trigger("post_run_cell", None)
    view._job.result()
    assert reply(view, "steered") == il.generate(llama, TEXT, steer=view.method, max_new_tokens=6)[0].text
    view.close()
    assert not events.callbacks["pre_run_cell"]


def test_the_code_follows_a_name_that_is_given_to_another_method(llama, monkeypatch):
    method = il.InstABoost(3.0) + il.InstABoost(1.0)
    names = {"model": llama, "mine": method}
    shell = SimpleNamespace(events=EventManager(None, available_events), user_ns=names)
    monkeypatch.setattr("instrlens.explorer.widget.get_ipython", lambda: shell)
    view = il.explore(llama, TEXT, steer=method, max_new_tokens=2)
    view.wait()
    assert "steer = mine" in view._status["code"]
    names["mine"] = il.InstABoost(0.0)
    shell.events.trigger("post_run_cell", None)
    view.wait()
    exec(view._status["code"], names)
    assert names["steer"] is method
    view.close()


def test_a_pairs_doubts_are_shown(llama, opened):
    pair = il.ContrastPair("[INSTR]red[/INSTR] say", "[INSTR]red and blue[/INSTR] say", "Zebra", "Quux")
    padded, unspelled = opened(llama, pair, align="pad")._status["warnings"]
    assert "padded base" in padded and "doesn't go on to spell" in unspelled


class Stuck(il.AttentionMethod):
    """Its first layer waits to be let go. With `fails`, it raises then."""

    entered, free, layers_run, fails = threading.Event(), threading.Event(), [], False

    def edit(self, scores, site):
        self.layers_run.append(site.layer)
        self.entered.set()
        assert self.free.wait(60)
        if self.fails:
            raise ZeroDivisionError("<b>mine</b>")
        return scores


def test_a_change_cancels_stale_work_within_a_layer(llama, opened, monkeypatch):
    view = il.explore(llama, TEXT, steer=Stuck(), max_new_tokens=6)
    assert Stuck.entered.wait(60)
    for bias in (1.0, 2.0, 3.0):
        choose(view, wait=False, uses_given=False, bias=bias)
    Stuck.free.set()
    view.wait()
    assert Stuck.layers_run == [0] and view._status["revision"] == 3 and view._status["is_done"]
    assert (
        reply(view, "steered") == il.generate(llama, TEXT, steer=il.InstABoost(3), max_new_tokens=6)[0].text
    )

    monkeypatch.setattr(Stuck, "fails", True)
    choose(view, uses_given=True)
    assert view._status["error"] == "ZeroDivisionError: <b>mine</b>" and "<b>mine" not in view._still_html
    choose(view, uses_given=False)
    assert not view._status["error"] and view._replies["steered"]["mass"]


@pytest.mark.filterwarnings("ignore:Taking the slower")
@pytest.mark.parametrize("is_plain", [False, True])
def test_a_cell_gives_the_patched_runs_top_tokens(planted_folder, planted_pairs, opened, is_plain):
    model, pair = planted.silence(il.load(planted_folder, device="cpu")), planted_pairs[0]
    base, source = planted.encoded(model, pair)
    layer, at = 3, base.spans["instruction"].indices[0]
    resid = model.run_with_cache(source.tokens[None])[1][reference.resid(layer)][0, at]
    expected = {
        "base": reference.logits(model, base.tokens)[-1],
        "source": reference.logits(model, source.tokens)[-1],
        "patched": reference.patched(model, base.tokens, source.tokens, [at], layers=[layer])[0, -1],
        "lens": model.unembed(model.ln_final(resid[None, None]))[0, 0].detach(),
    }
    if is_plain:
        model.blocks[0].register_forward_hook(lambda *_: None)
    view = opened(model, pair, chat=False)
    choose(view, cell=[layer, at])
    for name, logits in expected.items():
        shares, ids = logits.softmax(-1).topk(5)
        texts, found = zip(*view._top["columns"][name], strict=True)
        assert list(texts) == [model.tokenizer.decode(token) for token in ids]
        np.testing.assert_allclose(found, shares, atol=1e-4)
    patches = run_code(view, model=model)["patches"]
    np.testing.assert_allclose(view._patches["effect"], patches.effect[:, at:].T, atol=1e-4)


def test_a_character_of_several_tokens_is_shown_whole(llama):
    prompt = il.encode(llama, "say 猫🙂", chat=False)
    assert "\ufffd" in "".join(prompt.str_tokens) and "".join(prompt.pieces).endswith("say 猫🙂")
    tokens = llama.tokenizer(" 猫 é🙂", add_special_tokens=False)["input_ids"]
    pieces = reply_pieces(prompt, tokens, is_whole=True)
    assert len(pieces) == len(tokens) and "".join(pieces) == " 猫 é🙂"
    assert "".join(reply_pieces(prompt, tokens[:-1], is_whole=False)) == " 猫 é"


@pytest.mark.parametrize(
    ("prompt", "options", "message"),
    [
        (TEXT, {"max_new_tokens": 500}, "context holds"),
        (TEXT, {"steer": 2.0}, "must be a method"),
        (TEXT, {"align": "pad"}, "contrast pair"),
        (
            il.ContrastPair("[INSTR]red[/INSTR]", "[INSTR]red and blue[/INSTR]", "a", "b"),
            {},
            "unequal_length",
        ),
    ],
)
def test_bad_arguments_are_refused_at_once(llama, prompt, options, message):
    with pytest.raises(il.InputError, match=message):
        il.explore(llama, prompt, **options)


def test_without_the_extra_the_message_says_what_to_install(llama, monkeypatch):
    monkeypatch.setattr("instrlens.explorer.opening.find_spec", lambda name: None)
    with pytest.raises(il.InputError, match=r"Run: pip install 'anywidget"):
        il.explore(llama, TEXT)


@pytest.mark.parametrize(
    "prompt",
    [
        il.Prompt(instruction="be brief", context="say red", system=True),
        [{"role": "system", "content": "[INSTR]be brief[/INSTR]"}, {"role": "user", "content": "say red"}],
    ],
)
def test_a_check_gives_the_replies_of_find_onset_at_each_layer(llama, opened, prompt):
    check = il.generate(llama, prompt, max_new_tokens=6)[0].text.__eq__
    view = opened(llama, prompt, check=check)
    expected = il.find_onset(
        llama, il.datasets.from_rule("be brief", ["say red"]), check=check, max_new_tokens=6
    ).replies()
    assert [list(one.values()) for one in view._layers["patched"]] == expected[
        ["reply", "verdict"]
    ].values.tolist()
    assert [view._layers[side]["verdict"] for side in ("base", "source")] == ["passes", "fails"]
    assert run_code(view, model=llama, check=check)["by_layer"].equals(expected)
    with pytest.raises(il.InputError, match="in its system turn"):
        il.explore(llama, TEXT, check=check)
    assert "“be brief” taken out" in view._still_html and "Without the rule" in view._still_html
    assert "incomplete" not in view._still_html
    view._status = view._status | {"is_done": False}
    view._draw_still()
    assert "incomplete" in view._still_html


@pytest.mark.parametrize(
    ("base", "source", "layers", "words"),
    [
        (
            "passes",
            "fails",
            "fails fails passes passes",
            "at layers 0 to 1. By layer 2 the model has read the rule",
        ),
        ("passes", "fails", "fails passes fails loops", "at layers 0, 2. This is one prompt"),
        ("passes", "fails", "passes passes", "At no layer"),
        ("loops", "fails", "fails", "to begin with (loops)"),
        ("passes", "passes", "passes", "doesn't fail (passes)"),
    ],
)
def test_the_panel_of_layers_says_what_it_finds(base, source, layers, words):
    assert words in finding_of(base, source, layers.split(), "taken out")
