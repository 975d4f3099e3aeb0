"""An answer ends where its word or number does, and a reply that is neither answer is no evidence of an onset."""

import re

import numpy as np
import planted
import pytest
import reference
import scripted
import torch

import instrlens as il

pytestmark = pytest.mark.filterwarnings("error:Taking the slower")

SPANS = {"keyword": "keyword"}


@pytest.mark.parametrize("scoring", ["argmax", "choice"])
@pytest.mark.parametrize(
    ("reply", "answer", "is_right"),
    [
        *[("123", answer, answer == "123") for answer in ("1", "12", "123")],
        ("1.5", "1", False),
        ("1,50", "1", False),
        ("1.5", "1.5", True),
        ("1. The", "1", True),
        ("1%", "1", True),
        *[(reply, "1", False) for reply in ("1/2", "1:45", "1^8", "1\u202f5")],
        (" cat-dog", "cat", False),
        (" cat_id", "cat", False),
        (" cat- the", "cat", True),
        (" cats", "cat", False),
        (" cat.", "cat", True),
        (" cat's", "cat", True),
        (" can't", "can", False),
        (" café", "caf", False),
        (" cat猫", "cat", True),
        ("北京", "北", True),
    ],
)
def test_an_answer_ends_where_its_word_or_number_does(reply, answer, is_right, scoring):
    model = scripted.model([" red", reply], [" blue", " sun"])
    pair = il.ContrastPair("say [INSTR]red[/INSTR]", "say [INSTR]blue[/INSTR]", answer, "sun")
    result = il.find_onset(model, [pair], spans=SPANS, scoring=scoring, chat=False)
    assert result.dropped == ({} if is_right else {"wrong_answer": 1})
    assert len(il.find_token_onsets(model, [pair], chat=False).answers) == is_right


def test_an_id_is_that_token_whatever_follows():
    model = scripted.model([" red", "123"], [" blue", " sun"])
    one = model.tokenizer.encode("1")[0]
    pair = il.ContrastPair("say [INSTR]red[/INSTR]", "say [INSTR]blue[/INSTR]", one, "sun")
    assert il.find_onset(model, [pair], spans=SPANS, chat=False).n_pairs == 1


def test_an_analysis_that_drops_nothing_warns_of_a_reply_that_runs_on():
    model = scripted.model([" red", "123"], [" blue", " sun"])
    pair = il.ContrastPair("say [INSTR]red[/INSTR]", "say [INSTR]blue[/INSTR]", "1", "sun")
    with pytest.warns(UserWarning, match="'1'.*runs on"):
        il.patch_map(model, pair, chat=False)


def patched_replies(model, pair, position):
    """The first three tokens of the greedy reply under the patch at each layer, as text."""
    replies = []
    for layer in range(model.cfg.n_layers):
        base, source = (prompt.tokens for prompt in planted.encoded(model, pair))
        for _ in range(3):
            top = reference.patched(model, base, source, [position], layers=[layer])[0, -1].argmax()[None]
            base = torch.cat([base, top])
            source = torch.cat([source, top])
        replies.append(model.tokenizer.decode(base[-3:]))
    return replies


@pytest.mark.model
def test_flips_and_neither_equal_patched_greedy_decoding(build):
    llama = build("llama")
    llama.unembed.W_U.data.mul_(planted.word_starts(llama.tokenizer).clamp(min=0.75))  # It ends some words.
    pairs = planted.pairs(llama, 8)
    spans = ["keyword", "answer_bottleneck"]
    results = [il.find_onset(llama, pairs, spans=spans, chat=False, fast=fast) for fast in (True, False)]
    ran_on = 0
    for row, pair in enumerate(pairs):
        base, _ = planted.encoded(llama, pair)
        positions = [*base.spans["instruction"].indices, len(base.tokens) - 1]
        for name, position in zip(spans, positions, strict=True):
            replies = patched_replies(llama, pair, position)
            words = [re.match(r"\s*(\w*)", reply)[1].lower() for reply in replies]
            ours, theirs = (answer.strip().lower() for answer in (pair.base_answer, pair.source_answer))
            for curve in (result.curves[name] for result in results):
                assert curve.flips[row].tolist() == [word == theirs for word in words]
                assert curve.neither[row].tolist() == [word not in (ours, theirs) for word in words]
            ran_on += sum(word.startswith(theirs) and word != theirs for word in words)
    assert ran_on


def located(flips_until, neither_until):
    from instrlens.stats.step import locate_onset, unless_into_neither

    layers = np.arange(30)
    flips = (layers <= np.array(flips_until)[:, None]).astype(float)
    neither = (layers <= np.array(neither_until)[:, None]) - flips
    return unless_into_neither(locate_onset(flips, seed=0), flips, neither)


@pytest.mark.parametrize(
    ("neither_until", "layer"),
    [
        ([4] * 8, 4),
        ([5] * 8, 4),
        ([29, 29, *[4] * 6], 4),
        ([9] * 8, None),
        ([23] * 8, None),
        ([29] * 8, None),
    ],
)
def test_a_fall_into_neither_is_no_onset_unless_it_is_brief_or_rare(neither_until, layer):
    onset = located([4] * 8, neither_until)
    assert onset.layer == layer and (layer or "neither answer" in onset.reason)


def test_a_slow_fall_into_neither_is_not_called_gradual():
    slow = list(range(2, 22))
    assert located(slow, slow).gradual and not located(slow, [29] * 20).gradual


@pytest.mark.real
def test_whole_replies_give_no_early_onset(smol):
    texts = ["Good morning.", "I like apples.", "The house is big.", "We are friends.", "It is cold today."]
    texts += ["I am hungry."]
    prompts = [
        [f"Answer in [INSTR]{name}[/INSTR]: {text}" for text in texts] for name in ("French", "German")
    ]
    replies = [[one.text for one in il.generate(smol, some, max_new_tokens=10)] for some in prompts]
    whole = [[reply.rpartition(" ")[0] for reply in some] for some in replies]
    result = il.find_onset(smol, list(map(il.ContrastPair, *prompts, *whole)), spans=["keyword"])
    assert result.n_pairs == 6 and result.layer is None and "neither answer" in result.reason
    assert "first words" in result.summary() and "neither" in result.plot().data[-1].name
