"""`knockout_over_reply` against a hand-written mask on plain transformers."""

from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import plain_reference
import pytest
import scripted
import torch
from four_families import NAMES, both
from test_thinking import ASKS, TAGS

import instrlens as il
from instrlens.analyses.reply_result import HiddenReply
from instrlens.prompts import sentence_starts, split_at

PROMPTS = ["please [INSTR]say red[/INSTR] to the cat now", "[INSTR]be brief[/INSTR] and pick a name"]
NEW = 7
RAW = {"chat": False, "max_new_tokens": NEW, "progress": False}


def hidden_logits(plain, tokens, span, position, layer=0):
    """With each attention module's mask changed, so that no token from `position` on reads the span."""
    blocked = torch.zeros(len(tokens), len(tokens), dtype=torch.bool)
    blocked[position:, span] = True
    blocked[span] = False

    def hide(_, args, options):
        return args, options | {"attention_mask": options["attention_mask"].masked_fill(blocked, -1e30)}

    with ExitStack() as hooks:
        for block in plain_reference.blocks(plain)[layer:]:
            if attention := getattr(block, "self_attn", getattr(block, "attn", None)):
                hooks.enter_context(attention.register_forward_pre_hook(hide, with_kwargs=True))
        return plain_reference.logits(plain, tokens)


@pytest.fixture
def short_sentences(monkeypatch):
    """A random model writes no full stops, so a sentence begins at every third token."""
    monkeypatch.setattr(
        "instrlens.analyses.reply_knockout.sentence_starts", lambda _, tokens: list(range(0, len(tokens), 3))
    )
    monkeypatch.setattr("instrlens.scoring.scorer.is_broken", lambda *_: False)


@pytest.mark.parametrize(("family", "fast"), [*((name, True) for name in NAMES), ("llama", False)])
def test_the_changes_and_the_rewritten_replies_equal_a_hook_loop(family, fast, short_sentences):
    model, plain = both(family)
    own = {reply.text for reply in il.generate(model, PROMPTS, chat=False, max_new_tokens=NEW)}
    result = il.knockout_over_reply(model, PROMPTS, check=own.__contains__, fast=fast, **RAW)
    assert result.layers == model.attention_layers and result.n_pairs == 2
    assert ("states still carry" in result.summary()) == (family == "qwen3_5")
    for text, found in zip(PROMPTS, result.replies, strict=True):
        prompt = il.encode(model, text, chat=False)
        span, size = prompt.spans["instruction"].indices, len(prompt.tokens)

        def written(position, prompt=prompt, span=span):
            tokens = prompt.tokens
            for _ in range(NEW):
                tokens = torch.cat([tokens, hidden_logits(plain, tokens, span, position)[-1:].argmax(-1)])
            return tokens

        whole = written(99)

        def score(position, layer, whole=whole, span=span):
            return float(
                hidden_logits(plain, whole[:-1], span, position, layer)[-1].log_softmax(-1)[whole[-1]]
            )

        positions = [0, size - 1, size + 2, size + 5]
        expected = [[score(at, layer) - score(99, 0) for layer in result.layers] for at in positions]
        np.testing.assert_allclose(found.change, expected, atol=1e-3)
        assert abs(found.change).max() > 0.01 and found.answer_place == 3
        texts = [model.tokenizer.decode(written(at)[size:], skip_special_tokens=True) for at in positions]
        assert found.rewritten == texts
        assert found.verdicts == ["passes" if one in own else "fails" for one in texts]


def test_place_0_is_the_knockout_sweep_also_under_steering():
    model, steer = both("llama")[0], il.InstABoost(2.0)
    [reply] = il.generate(model, PROMPTS[0], chat=False, max_new_tokens=3, steer=steer)
    result = il.knockout_over_reply(model, PROMPTS[0], steer=steer, **RAW | {"max_new_tokens": 3})
    sweep = il.knockout_sweep(model, PROMPTS[0], reply.tokens, chat=False, steer=steer)
    np.testing.assert_allclose(result.change.value[0], sweep.change[0], atol=1e-3)
    assert result.passes is None and result.plot_map(sweep).data and result.plot().data


@pytest.fixture(scope="module")
def thinker():
    trace = ["?", "<think>", "Sun is up. ", "Moon too.\n", "Go on. ", "</think>", "Red. ", "Blue."]
    return scripted.model(trace, template=ASKS, added=[*TAGS, *(one for one in trace[2:] if one not in TAGS)])


def test_the_final_answer_follows_the_trace(thinker, monkeypatch, tmp_path):
    monkeypatch.setattr(
        "instrlens.steering.generation.STAGES", (2, 4)
    )  # Some replies are begun beyond a stage.
    pairs = il.datasets.from_rule(il.Rule("be brief", "Red. Blue.".__eq__), ["say", "say", "pick"])
    il.knockout_over_reply(thinker, pairs, thinking=True).save(tmp_path / "r.json")
    result = il.load_result(tmp_path / "r.json")
    reply = result.replies[0]
    assert reply.sentences == ["<think>Sun is up. ", "Moon too.\n", "Go on. ", "</think>", "Red. ", "Blue."]
    assert (reply.answer_place, reply.needed_until, result.dropped) == (5, None, {"duplicate": 1})
    assert reply.rewritten == ["".join(reply.sentences)] * 7 and "never (2)" in result.summary()
    [expected] = il.log_prob(
        thinker, il.encode(thinker, pairs[0].base, thinking=True), reply.rewritten[0] + "<eos>"
    )
    assert reply.clean == pytest.approx(float(expected.per_token[-3:].sum()), rel=0.01, abs=1e-5)
    assert "fragment" not in result.summary() and "stretched" not in result.summary()


@pytest.fixture(scope="module")
def sparse(thinker):
    """Of six sentences, the first and the fourth are measured, and the fifth, which begins the answer."""
    return il.knockout_over_reply(
        thinker, "[INSTR]be brief[/INSTR] say", check=lambda reply: "Red" in reply, thinking=True, every=3
    )


def test_places_are_sentence_numbers_when_some_are_skipped(sparse):
    [reply] = sparse.replies
    places = [0, 1, 4, 5]
    assert (reply.starts, reply.places, reply.answer_place) == ([0, 4, 5], places, 5)
    assert sparse.sentences()["place"].tolist() == sparse.to_frame()["place"].unique().tolist() == places
    assert sparse.sentences()["in_answer"].tolist() == [False, False, False, True]
    assert [list(line.x) for line in sparse.plot().data if line.name and "pass" in line.name][-1] == places
    assert list(map(int, sparse.plot_map().layout.yaxis.ticktext)) == places
    assert replace(reply, verdicts=["fails", "fails", "loops", "passes"]).needed_until == 4


def test_traces_and_answers_are_stretched_separately(sparse):
    def reply(trace, answer):
        change = np.array([0] + [-1] * trace + [-10] * answer)[:, None].repeat(2, axis=1)
        return HiddenReply(["A. "] * (trace + answer), [], trace + 1, 0.0, change, [], [])

    mixed = replace(sparse, replies=[reply(4, 1), reply(1, 3)])
    assert mixed.places == list(range(8)) and mixed.change.value[:, 0].tolist() == [0] + [-1] * 4 + [-10] * 3
    assert "lined up at place 5" in mixed.summary()


def test_a_rewritten_reply_that_is_cut_off_is_counted_apart(sparse):
    [whole] = sparse.replies
    cut = replace(whole, verdicts=["fails", "passes", "cut_off", "passes"])
    mixed = replace(sparse, replies=[whole, cut])
    assert cut.needed_until == 0 and mixed.passes.value.tolist() == [0.5, 1, 1, 1]
    assert mixed.to_frame()["n_cut_off"].dropna().tolist() == [0, 0, 1, 0]
    assert "never (1); not known, since a rewritten reply was cut off (1)" in mixed.summary()


def test_a_final_answer_that_the_limit_cuts_is_counted(thinker):
    result = il.knockout_over_reply(thinker, "[INSTR]be brief[/INSTR] say", thinking=True, max_new_tokens=6)
    assert result.replies[0].sentences[-1] == "Red. " and "cut 1 of 1 replies short" in result.summary()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_new_tokens": 2}, "never leave their trace"),
        ({"check": str.isdigit}, "doesn't pass the check"),
        ({"every": 0}, "every"),
        ({"layers": [7]}, "layer"),
        ({"span": "context"}, "No span is named"),
    ],
)
def test_what_cannot_be_measured_is_refused(thinker, options, message):
    with pytest.raises(il.InputError, match=message):
        il.knockout_over_reply(thinker, "[INSTR]be brief[/INSTR] say", thinking=True, **options)


@pytest.mark.parametrize(
    "sentences",
    [
        ["It is 1.5, e.g. here. ", 'He said "Go!" ', "Then 42.\n\n", "1. Tea\n", "2. Milk.\n"],
        ["<think>\nHm.\n", "</think>\n\nYes."],
        ["你好。", "再见。"],
    ],
)
def test_sentences(sentences):
    model = both("llama")[0]
    prompt = il.encode(model, "say")
    tokens = model.tokenizer.encode("".join(sentences))
    assert split_at(prompt, tokens, sentence_starts(prompt, tokens)) == sentences
