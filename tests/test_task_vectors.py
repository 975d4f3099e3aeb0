"""`task_vectors` against hand-written hooks on plain transformers."""

import functools
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import plain_reference
import pytest
import tiny
import torch
from four_families import NAMES, both
from scipy.stats import binomtest

import instrlens as il
from instrlens.analyses.task_probes import contents_of
from instrlens.analyses.task_result import find_window
from instrlens.experiment import TowardSource, run

CONTENTS = [" ".join(tiny.WORDS[at : at + 1 + at % 3]) for at in range(2, 36)]
RAW = {"chat": False, "progress": False}
LAYER = 2


def text(content, keyword):
    return f"{content} is[INSTR] {keyword}[/INSTR] now say"


def tokens(model, prompt):
    return il.encode(model, prompt, chat=False).tokens


def last_logits(plain, ids, layer=0, change=lambda resid: resid):
    def hook(_, args):
        resid = args[0].clone()
        resid[0, -1] = change(resid[0, -1])
        return resid, *args[1:]

    with plain_reference.blocks(plain)[layer].register_forward_pre_hook(hook):
        return plain_reference.logits(plain, ids)[-1]


def residual(plain, ids, layer):
    kept = []
    last_logits(plain, ids, layer, lambda resid: kept.append(resid.clone()) or resid)
    return kept[0]


@functools.cache
def dataset(family, source="blue"):
    """Pairs whose answers are the model's own top tokens. Every other one asks the other way round."""
    model, plain = both(family)
    pairs = []
    for content in CONTENTS:
        prompts = text(content, "red"), text(content, source)
        answers = [int(last_logits(plain, tokens(model, prompt)).argmax()) for prompt in prompts]
        if answers[0] != answers[1]:
            pair = il.ContrastPair(*prompts, *answers)
            pairs.append(pair.swapped() if len(pairs) % 2 else pair)
        if len(pairs) == 7:
            break
    return pairs


def partner_of(pairs, result, row):
    index, side = result.partners[row]
    return getattr(pairs[index], side), getattr(pairs[index], f"{side}_answer")


def outcome(logits, answers, scoring="choice"):
    if scoring == "choice":
        return int(logits[answers].argmax())
    return answers.index(top) if (top := int(logits.argmax())) in answers else -1


def assert_equals_the_loop(family, pairs, result, scoring):
    model, plain = both(family)
    assert result.n_pairs >= 3 and len(np.unique(result.outcomes)) >= 3
    for row, index in enumerate(result.pair_indices):
        pair = pairs[index]
        donor, answer = partner_of(pairs, result, row)
        answers = [pair.base_answer, pair.source_answer, answer]
        assert donor.partition("[INSTR]")[2] == pair.source.partition("[INSTR]")[2] and len(set(answers)) == 3
        for layer in range(model.n_layers):
            given = residual(plain, tokens(model, donor), layer)
            logits = last_logits(plain, tokens(model, pair.base), layer, lambda _, given=given: given)
            assert result.outcomes[row, layer] == outcome(logits, answers, scoring)


@pytest.mark.parametrize("family", NAMES)
def test_the_outcomes_and_the_vector_equal_a_hook_loop(family):
    (model, plain), pairs = both(family), dataset(family)
    result = il.task_vectors(model, pairs, layer=None, **RAW)
    assert result.path == "fast"
    assert_equals_the_loop(family, pairs, result, "argmax")
    np.testing.assert_allclose(sum(rate.value for rate in result.rates.values()), 1)
    np.testing.assert_array_equal(result.onset.by_pair, il.find_onset(model, pairs, **RAW).by_pair)

    def mean(keyword):
        prompts = [one for at in result.pair_indices for one in pairs[at].prompts if f"{keyword}[" in one]
        return torch.stack([residual(plain, tokens(model, one), LAYER) for one in prompts]).mean(dim=0)

    vector = mean("blue") - mean("red")
    torch.testing.assert_close(result.method(LAYER).vector, vector, atol=1e-4, rtol=1e-4)
    torch.testing.assert_close(result.method(LAYER, "red").vector, -vector, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("options", [{"fast": False}, {"memory_mb": 0.001}, {"align": "end"}], ids=str)
def test_so_do_other_paths_and_instructions_of_unequal_length(options):
    model = both("gpt2")[0]
    pairs = dataset("gpt2", "blue and green" if "align" in options else "blue")
    result = il.task_vectors(model, pairs, scoring="choice", layer=None, **RAW, **options)
    assert_equals_the_loop("gpt2", pairs, result, "choice")
    if "align" not in options:
        assert result.partners == il.task_vectors(model, pairs, scoring="choice", **RAW).partners


@pytest.mark.parametrize("family", NAMES)
def test_the_two_tests_use_only_other_content(family):
    (model, plain), pairs = both(family), dataset(family)
    result = il.task_vectors(model, pairs, scoring="choice", layer=LAYER, **RAW)
    used = [pairs[at] for at in result.pair_indices]
    answered = [frozenset([pair.base_answer, pair.source_answer]) for pair in pairs]
    contents = [list(dict.fromkeys(answered)).index(answered[at]) for at in result.pair_indices]
    folds = [list(dict.fromkeys(contents)).index(content) % 4 for content in contents]
    assert result.contents == result.steered_contents == contents and result.ranks

    @functools.cache
    def at_last(prompt):
        return residual(plain, tokens(model, prompt), LAYER)

    def toward(keyword, pair):
        return (at_last(pair.source) - at_last(pair.base)) * (1 if keyword in pair.source else -1)

    for row, pair in enumerate(used):
        donor, answer = partner_of(pairs, result, row)
        answers = [pair.base_answer, pair.source_answer, answer]
        keyword = "blue[" if "blue[" in pair.source else "red["
        others = torch.stack(
            [toward(keyword, one) for one, at in zip(used, folds, strict=True) if at != folds[row]]
        )

        def does_task(prompt, added, answers=answers):
            return outcome(last_logits(plain, tokens(model, prompt), LAYER, added.add), answers) == 1

        bare = pair.base.partition("[INSTR]")[0] + " now say"
        assert list(result.steered[row, :2]) == [
            does_task(bare, scale * others.mean(dim=0)) for scale in (0, 1)
        ]
        unseen = [
            toward(keyword, pairs[index])
            for index, at in zip(result.pair_indices, folds, strict=True)
            if at != folds[row] and answered[index] != answered[result.partners[row][0]]
        ]
        leading = torch.linalg.svd(torch.stack(unseen), full_matrices=False)[2]
        move = at_last(donor) - at_last(pair.base)
        expected = [does_task(pair.base, leading[:rank].T @ leading[:rank] @ move) for rank in result.ranks]
        assert list(result.projected[row, :, 0]) == expected


def test_a_content_is_one_under_any_instructions_and_in_any_wording():
    def pair(content, keyword, *answers):
        return il.ContrastPair(text(content, keyword), text(content, "blue"), *answers)

    pairs = [
        pair("cat", "red", 50, 51),
        pair("sun", "red", 52, 53),
        pair("cat", "green", 54, 51),
        pair("the cat", "red", 51, 50),
    ]
    found = run(both("llama")[0], pairs, [], TowardSource(), **RAW)
    assert contents_of(found.examples) == {0: 0, 1: 1, 2: 0, 3: 0}


def test_repeating_a_content_narrows_no_interval():
    saved = il.load_result(Path(__file__).parent / "saved" / "task_vectors-1.json")
    contents = np.repeat(range(saved.n_pairs), 4).tolist()
    rows = {name: getattr(saved, name).repeat(4, axis=0) for name in ("outcomes", "steered", "projected")}
    repeated = replace(saved, contents=contents, steered_contents=contents, **rows)
    exact = binomtest(int((saved.outcomes[:, 22] == 1).sum()), saved.n_pairs).proportion_ci()
    np.testing.assert_allclose(np.array(repeated.rates["task"].band)[:, 22], exact)
    for table in (il.TaskVectors.held_out, il.TaskVectors.by_rank):
        np.testing.assert_allclose(table(repeated)[["low", "high"]], table(saved)[["low", "high"]])
    window = find_window(repeated.outcomes, contents, seed=0)
    assert (window["window_interval"], window["window_support"]) == (
        saved.window_interval,
        saved.window_support,
    )


def test_a_users_directions_need_not_be_orthogonal_and_all_of_them_are_the_whole_patch():
    model, pairs = both("llama")[0], dataset("llama")
    rows = torch.randn(40, 32, generator=torch.Generator().manual_seed(0))
    whole = il.task_vectors(model, pairs, scoring="choice", layer=None, **RAW).outcomes == 1
    layer = int(whole.sum(axis=0).argmax())
    result = il.task_vectors(model, pairs, scoring="choice", layer=layer, directions=rows, **RAW)
    assert result.ranks == [1, 2, 4, 8, 16, 32, 40] and whole[:, layer].any()
    np.testing.assert_array_equal(result.projected[:, -1].T, [whole[:, layer]] * 2)
    assert result.dimensions in result.ranks and "given" in result.summary()


@pytest.mark.parametrize("family", ["llama", "qwen3_5"])
def test_the_method_acts_at_one_layer_on_the_prompts_last_token(family, tmp_path):
    model, plain = both(family)
    vector = 5 * torch.randn(model.model.config.hidden_size, generator=torch.Generator().manual_seed(0))
    il.TaskVector(vector, layer=LAYER).save(tmp_path / "v.safetensors")
    method = il.load_method(tmp_path / "v.safetensors")
    prompts, reply = ["say the", "say the word now"], [50, 60]
    found = il.log_prob(model, prompts, [reply, reply], steer=method, chat=False)
    for prompt, one in zip(prompts, found, strict=True):
        ids = torch.cat([tokens(model, prompt), torch.tensor(reply[:1])])
        added = torch.zeros(len(ids), len(vector)).index_copy(0, torch.tensor(len(ids) - 2), vector[None])
        block = plain_reference.blocks(plain)[LAYER]
        with block.register_forward_pre_hook(lambda _, args, added=added: (args[0] + added, *args[1:])):
            expected = plain_reference.logits(plain, ids)[-2:].log_softmax(dim=-1)[[0, 1], reply]
        torch.testing.assert_close(one.per_token, expected, atol=1e-3, rtol=0)
    with pytest.raises(il.InputError, match="where the prompt ends"):
        il.attach(plain, model.tokenizer, method)


def test_padding_is_not_a_prompts_last_token():
    prompts = [il.encode(both("llama")[0], prompt, chat=False) for prompt in ("say", "say the word")]
    ends = [one.spans.last_token.indices for one in il.pad_batch(prompts, side="right").prompts]
    assert ends == [[len(prompt.tokens) - 1] for prompt in prompts]


def test_the_window_is_the_longest_run_in_which_most_pairs_do_the_task():
    outcomes = np.array([[0, 1, 0, 1, 1, 1, 2]] * 20)
    outcomes[:9, 5] = 2
    found = find_window(outcomes, range(20), seed=0)
    assert (found["window"], found["window_interval"], found["window_support"]) == (
        (3, 5),
        ((3, 3), (4, 5)),
        1,
    )
    assert "different content (4" in find_window(outcomes, [0, 1, 2, 3] * 5, seed=0)["reason"]
    outcomes[10:] = 2
    assert (
        find_window(outcomes, range(20), seed=0)["reason"]
        == "the task alone moves in at most 50% of pairs, at layer 1"
    )


def test_a_pair_with_no_partner_is_counted_and_a_result_without_pairs_is_whole(tmp_path):
    model, pairs = both("llama")[0], dataset("llama")
    il.task_vectors(model, pairs[0], layer=1, **RAW).save(tmp_path / "r.json")
    result = il.load_result(tmp_path / "r.json")
    assert (result.window, result.dropped, result.dimensions) == (None, {"no_partner": 1}, None)
    assert "same instructions recur" in result.summary() and result.plot().data
    with pytest.raises(il.InputError, match="No pair was crossed"):
        result.method(1)
    wrong = replace(pairs[0], base_answer=pairs[0].source_answer, source_answer=pairs[0].base_answer)
    assert il.task_vectors(model, [wrong], **RAW).dropped == {"wrong_answer": 1}


def test_the_saved_result_of_a_real_model_has_its_findings():
    result = il.load_result(Path(__file__).parent / "saved" / "task_vectors-1.json")
    assert (result.window, result.onset.layer, result.dimensions) == ((22, 23), 18, 1)
    assert result.held_out()["rate"].round(2).tolist() == [0.04, 0.88, 0.0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"layer": 9}, "layer"),
        ({"layer": "best"}, "layer"),
        ({"directions": torch.ones(2, 32)}, "layer="),
        ({"layer": 1, "directions": torch.ones(2, 31)}, "direction, 32"),
        ({"layer": 1, "directions": torch.zeros(2, 32)}, "zeros"),
        ({"check": bool}, "no check"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(il.InputError, match=message):
        il.task_vectors(both("llama")[0], dataset("llama"), **options)


def test_ctrl_c_in_the_tests_keeps_the_crossings(monkeypatch):
    monkeypatch.setattr("instrlens.analyses.task_probes.run", mock.Mock(side_effect=KeyboardInterrupt))
    with pytest.raises(il.Interrupted) as stopped:
        il.task_vectors(both("llama")[0], dataset("llama"), layer=1, **RAW)
    result = stopped.value.result
    assert result.partial and result.n_pairs > 2 and result.layer is None and result.summary()
