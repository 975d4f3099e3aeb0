"""`patch_sites(source_model=)` against hand-written hooks, and `tokens_of=`."""

import copy
from dataclasses import replace

import numpy as np
import plain_reference
import pytest
import tiny
from four_families import NAMES, both

import instrlens as il

RAW = {"chat": False, "progress": False}
PAIRS = [
    il.ContrastPair(f"{lead} [INSTR]red[/INSTR] now", f"{lead} [INSTR]blue and gold[/INSTR] now", 50, 60)
    for lead in ("say", "please be brief and say the word")
]
pytestmark = pytest.mark.filterwarnings("ignore:From one run to the other")


def module_of(plain, site, layer):
    """The module whose input, or for an MLP whose output, is the site. None if the layer has none."""
    block = plain_reference.blocks(plain)[layer]
    if site == "mlp_out":
        return block.post_feedforward_layernorm if hasattr(block, "post_feedforward_layernorm") else block.mlp
    if site == "head":
        return (
            block.attn.c_proj
            if hasattr(block, "attn")
            else getattr(getattr(block, "self_attn", None), "o_proj", None)
        )
    return block


def across(receiver, donor, tokens, site, layer, positions, columns=slice(None)):
    """The receiver's logits, with some of the donor's activations."""
    kept = []

    def put(value):
        value = value.clone()
        value[:, positions, columns] = kept[0][:, positions, columns]
        return value

    def run(plain, change):
        module = module_of(plain, site, layer)
        if site == "mlp_out":
            hook = module.register_forward_hook(lambda _, args, output: change(output))
        else:
            hook = module.register_forward_pre_hook(lambda _, args: (change(args[0]), *args[1:]))
        with hook:
            return plain_reference.logits(plain, tokens)

    run(donor, lambda value: kept.append(value.clone()) or value)
    return run(receiver, put)


def lead(logits):
    return float(logits[-1, 50] - logits[-1, 60])


@pytest.mark.parametrize(
    ("site", "span"), [("resid_pre", "keyword"), ("mlp_out", "all"), ("head", "answer_bottleneck")]
)
@pytest.mark.parametrize("family", NAMES)
def test_a_patch_across_models_equals_a_hook_loop(family, site, span):
    (model, receiver), (tuned, donor) = both(family), both(family, seed=1)
    result = il.patch_sites(model, PAIRS, site=site, span=span, source_model=tuned, scoring=None, **RAW)
    assert result.path == "fast" and "into" in result.summary()
    for row, pair in enumerate(PAIRS):
        prompt = il.encode(tuned, pair.base, chat=False)
        positions = {"keyword": prompt.spans["instruction"].indices, "all": slice(None)}.get(span, [-1])
        clean = [lead(plain_reference.logits(plain, prompt.tokens)) for plain in (receiver, donor)]
        np.testing.assert_allclose(result.clean[row], clean, atol=1e-3)
        for layer in range(model.n_layers):
            found = result.patched[row, layer]
            if module_of(receiver, site, layer) is None:
                assert np.isnan(found).all()
                continue
            columns = slice(None)
            if site == "head":
                width = len(module_of(receiver, site, layer).weight.T) // model.n_heads
                found, columns = found[1], slice(width, 2 * width)
            expected = lead(across(receiver, donor, prompt.tokens, site, layer, positions, columns))
            assert found == pytest.approx(expected, abs=1e-3)


def test_the_other_paths_and_the_other_direction_agree():
    model, tuned = both("llama")[0], both("llama", seed=1)[0]
    options = {"site": "mlp_out", "span": "all", "scoring": None, "steer": il.InstABoost(1.0), **RAW}
    expected = il.patch_sites(model, PAIRS, source_model=tuned, **options)
    for found in (
        il.patch_sites(model, PAIRS, source_model=tuned, fast=False, **options),
        il.patch_sites(
            tuned, PAIRS, source_model=model, direction="base_to_source", memory_mb=0.01, **options
        ),
        il.patch_sites(model, PAIRS, source_model=tuned, method="attribution", confirm=4, **options),
    ):
        np.testing.assert_allclose(found.patched, expected.patched, atol=1e-3)
        np.testing.assert_allclose(found.clean, expected.clean, atol=1e-3)


def test_only_the_layer_that_was_tuned_carries_the_change_in_a_rules_reply():
    model = both("llama")[0]
    network = copy.deepcopy(model.model)
    network.model.layers[-1].mlp.down_proj.weight.data *= -3
    tuned = il.Lens(network, tokenizer=model.tokenizer)
    pairs = il.datasets.from_rule("be brief and say the word", ["red cat", "the dog", "owl sun"])
    replies = il.generate(tuned, [pair.base for pair in pairs], max_new_tokens=4)
    texts = {reply.text for reply in replies}

    def check(reply, messages):
        return reply in texts and "cat" not in messages[-1]["content"]

    result = il.patch_sites(model, pairs, site="mlp_out", source_model=tuned, check=check, max_new_tokens=4)
    assert result.pair_indices.tolist() == [1, 2] and result.dropped == {"both_fail": 1}
    np.testing.assert_allclose(result.effect, [0, 0, 0, 1], atol=1e-4)
    for column, one in enumerate((model, tuned)):
        [expected] = il.log_prob(one, pairs[1].base, replies[1].with_end)
        assert result.clean[0, column] == pytest.approx(expected.total, abs=1e-3)


def test_with_no_usable_pair_the_result_says_why():
    result = il.patch_sites(both("llama")[0], PAIRS, source_model=both("llama", seed=1)[0], **RAW)
    assert result.dropped == {"wrong_answer": 2} and "answered" in result.summary()


def test_models_that_do_not_match_are_refused_by_name():
    model = both("llama")[0]
    with pytest.raises(il.ModelError, match="llama and gpt2 differ in their architecture"):
        il.patch_sites(model, PAIRS, source_model=both("gpt2")[0])
    shallow = copy.deepcopy(model.model)
    del shallow.model.layers[-1]
    shallow.config.num_hidden_layers -= 1
    with pytest.raises(il.ModelError, match="layers: 4 against 3"):
        il.patch_sites(model, PAIRS, source_model=il.Lens(shallow, tokenizer=model.tokenizer))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(tiny, "WORDS", tiny.WORDS[::2])
        other = il.Lens(copy.deepcopy(model.model), tokenizer=tiny.tokenizer())
    for option in ("source_model", "tokens_of"):
        with pytest.raises(il.ModelError, match="different tokenizers"):
            il.patch_sites(model, PAIRS, **{option: other})
    with pytest.raises(il.InputError, match="Leave out steps and align"):
        il.patch_sites(model, PAIRS, source_model=model, align="end")


@pytest.mark.parametrize("chat", [False, None])
def test_tokens_of_gives_a_model_anothers_first_token_and_template(chat, folder):
    tuned = both("llama")[0]
    tokenizer = tiny.tokenizer(template=None)
    tokenizer.bos_token = "<eos>"
    base = il.Lens(copy.deepcopy(tuned.model), tokenizer=tokenizer)
    expected = il.knockout_sweep(tuned, PAIRS, chat=chat)
    own = il.knockout_sweep(base, PAIRS, chat=chat)
    assert abs(own.clean - expected.clean).min() > 1e-2
    renamed = replace(own, provenance=replace(own.provenance, model="base"))
    assert "tokens_of=" in il.compare_onsets(renamed, expected).summary()
    for other in (tuned, folder("llama")):
        found = il.knockout_sweep(base, PAIRS, chat=chat, tokens_of=other)
        np.testing.assert_allclose(found.change, expected.change, atol=1e-4)
        assert found.settings == expected.settings


def test_a_study_gives_its_models_the_same_tokens(folder, tmp_path):
    tuned = both("llama")[0]
    base = il.Lens(copy.deepcopy(tuned.model), tokenizer=tiny.tokenizer(template=None))
    pairs = [il.ContrastPair("say [INSTR]red[/INSTR] now", "say [INSTR]blue[/INSTR] now", 50, 60)]
    formats = []
    for other in (None, folder("llama")):  # The second run must not take the first one's shards.
        study = il.run_study({"base": base}, {"d": pairs}, out=tmp_path, tokens_of=other, progress=False)
        formats.append(study.onsets[0].result.settings["prompt_format"])
    assert formats == ["<bos>...", il.encode(tuned, "...").text]


def test_an_error_in_screening_holds_a_result_of_the_same_kind(monkeypatch):
    monkeypatch.setattr(
        "instrlens.scoring.scorer.is_broken", lambda *_: False
    )  # A random model writes noise.

    def check(reply, messages):
        return 1 / ("dog" not in messages[-1]["content"]) > 0 and reply in own

    model, tuned = both("llama")[0], both("llama", seed=1)[0]
    pairs = il.datasets.from_rule("be brief and say the word", ["red cat", "owl sun", "the dog"])
    own = {reply.text for reply in il.generate(tuned, [pair.base for pair in pairs], max_new_tokens=3)}
    with pytest.raises(il.CheckError) as stopped:
        il.patch_sites(model, pairs, source_model=tuned, check=check, max_new_tokens=3)
    assert stopped.value.result.format == "instrlens.sites" and stopped.value.result.partial
