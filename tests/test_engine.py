"""What the engine promises beyond right numbers: fused attention, gradients, cheap failures and plain models."""

import dataclasses
import sys

import accelerate
import families
import numpy as np
import peft
import plain_reference
import planted
import pytest
import reference
import tiny
import torch
import transformers as hf

import instrlens as il
from instrlens.engine import Edits, KeyBias, SpanRows, adapter_of, attention, session, walk
from instrlens.engine.edits import Constant
from instrlens.engine.running import running
from instrlens.models.identity import of_loaded

pytestmark = [pytest.mark.model, pytest.mark.filterwarnings("error:Taking the slower")]

PROMPT = "say the color of the sun and [INSTR]be brief[/INSTR] now"
TOKENS = torch.arange(20, 32)
SPAN = il.SpanMask.from_indices([2, 9], 12)


@pytest.fixture
def written_out(monkeypatch):
    """The layers whose scores the fast path writes out."""
    layers, explicit = set(), attention._explicit
    monkeypatch.setattr(attention, "_explicit", lambda *args: layers.add(args[-1].layer) or explicit(*args))
    return layers


@pytest.fixture
def plain(folder):
    return il.Lens(families.plain(folder("llama")), tokenizer=tiny.tokenizer())


def test_a_declared_bias_needs_no_score_matrix(llama, written_out):
    for steer in (None, il.InstABoost(2.0), il.InstABoost(1.0, heads=[1]) + il.PASTA([(2, 3)])):
        assert len(il.generate(llama, PROMPT, steer=steer, max_new_tokens=3)[0].tokens) == 3
    il.knockout_sweep(llama, PROMPT, "red")
    assert not written_out
    il.generate(llama, PROMPT, steer=il.SpotLight(0.5, layers=2) + il.InstABoost(1.0), max_new_tokens=2)
    assert written_out == {2}


def test_a_subclass_with_its_own_edit_is_not_fused(llama):
    @dataclasses.dataclass(frozen=True)
    class Twice(il.InstABoost):
        def edit(self, scores, site):
            return super().edit(super().edit(scores, site), site)

    found, expected = (
        il.log_prob(llama, PROMPT, "red", steer=steer)[0].total for steer in (Twice(1.0), il.InstABoost(2.0))
    )
    assert found == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("steer", [il.InstABoost(2.0, heads=[0]), il.SpotLight(0.4)], ids=repr)
def test_a_sweep_in_tiles_equals_the_plain_path(llama, steer, monkeypatch):
    def make(content, word):
        return f"[INSTR]{word}[/INSTR] {content}" + " and then" * 8 + " say"

    pair = il.ContrastPair(make("sun", "red"), make("sun", "cat"), 40, 41)
    monkeypatch.setattr("instrlens.experiment.screening.AnswerScreen.could_pass", lambda *_: True)
    monkeypatch.setattr("instrlens.experiment.screening.AnswerScreen._is_right", lambda *_: True)
    tiled, whole = (
        il.find_onset(llama, [pair], spans=["keyword"], steer=steer, chat=False, **options).curves["keyword"]
        for options in ({"memory_mb": 0.01}, {"fast": False})
    )
    assert tiled.logit_diff.shape == (1, tiny.LAYERS)
    np.testing.assert_allclose(tiled.logit_diff, whole.logit_diff, atol=1e-3)


@pytest.mark.parametrize("memory_mb", [None, 0.03])
def test_the_walk_keeps_gradients_through_chunks_and_fused_attention(fresh, memory_mb, monkeypatch):
    monkeypatch.setattr(walk, "CPU_TOKENS", 5)
    ours, theirs = (torch.full([tiny.HEADS], 0.5, requires_grad=True) for _ in range(2))
    rows = SpanRows([SPAN])
    with running(fresh, memory_mb=memory_mb) as engine, torch.enable_grad():
        edits = Edits.at("scores", range(tiny.LAYERS), KeyBias(rows, Constant(ours)), rows)
        [found] = torch.autograd.grad(engine.session(edits, 1, 12).start([TOKENS], [1])[0, 7], ours)
    hooks = [
        (reference.scores(at), lambda s, hook: s + theirs[:, None, None] * SPAN.mask)
        for at in range(tiny.LAYERS)
    ]
    [expected] = torch.autograd.grad(fresh.run_with_hooks(TOKENS[None], fwd_hooks=hooks)[0, -1, 7], theirs)
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-3)


@pytest.mark.parametrize("frozen", [False, True])
def test_a_small_budget_keeps_less_for_the_backward_pass_and_gives_the_same(fresh, frozen):
    fresh.requires_grad_(not frozen)
    estimates, kept = [], []
    for memory_mb in (None, 0.05):
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(
            lambda x, saved=saved: saved.append(x.nbytes) or x, lambda x: x
        ):
            estimates.append(
                il.reader_heads(
                    fresh, "cat " * 30 + PROMPT, "red sun", confirm=0, memory_mb=memory_mb
                ).estimate
            )
        kept.append(sum(saved))
    np.testing.assert_allclose(*estimates, atol=1e-4)
    assert kept[1] < kept[0] / 2


def test_a_comparisons_budget_reaches_every_run_in_it(llama, monkeypatch):
    budgets, walker = set(), walk.Walker
    running = sys.modules["instrlens.engine.running"]  # The package exports a function of that name.
    monkeypatch.setattr(running, "Walker", lambda *args: budgets.add(args[-1]) or walker(*args))
    task = il.Task(
        "t",
        "be brief",
        lambda example, text: True,
        validation=["say red"],
        test=["say cat"],
        max_new_tokens=2,
    )
    fluency = il.judges.quality(None, llama).fluency
    il.tune(llama, task, [il.InstABoost(1.0)], judge=il.judges.Quality(fluency, fluency), memory_mb=3)
    assert budgets == {3 * 2**20}


def test_a_pair_whose_base_fails_costs_one_prompt(planted_model, planted_pairs, monkeypatch):
    first = planted_pairs[0]
    wrong = dataclasses.replace(first, base_answer=first.source_answer, source_answer=first.base_answer)
    il.find_onset(planted_model, [first], chat=False)
    fed, feed = [], session.CachedSession.feed
    monkeypatch.setattr(
        session.CachedSession, "feed", lambda s, rows, *rest: fed.extend(rows) or feed(s, rows, *rest)
    )
    assert il.find_onset(planted_model, [wrong], chat=False).dropped == {"wrong_answer": 1}
    assert sum(map(len, fed)) == len(il.encode(planted_model, wrong.base, chat=False).tokens)


def test_running_out_of_memory_is_no_reason_for_the_plain_path(build, monkeypatch):
    def cramped(*_, **__):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(walk.Walker, "read", cramped)
    with pytest.raises(il.ModelError, match="Out of memory"):
        il.generate(build("llama"), PROMPT)


def test_the_plain_path_unembeds_only_the_end_of_a_long_prompt(tmp_path, monkeypatch):
    model = families.plain(families.save("gpt2", tmp_path, vocab_size=20_000))
    lens, tokens = il.Lens(model, tokenizer=tiny.tokenizer()), torch.arange(250)
    expected, rows, linear = plain_reference.logits(model, tokens)[-1], [], torch.nn.functional.linear
    monkeypatch.setattr(
        torch.nn.functional, "linear", lambda x, *rest: rows.append(x.shape[1]) or linear(x, *rest)
    )
    found = il.patch_sweep(lens, tokens, tokens, il.SpanMask.from_indices([3], 250), fast=False)
    torch.testing.assert_close(found[0], expected, atol=1e-4, rtol=0)
    assert set(rows) == {1}


def test_a_plain_model_goes_wherever_a_bridge_goes(llama, plain, tmp_path):
    pairs = planted.pairs(llama, 3)
    for analysis in (
        lambda model: il.find_onset(model, pairs, chat=False).curves["keyword"].logit_diff,
        lambda model: il.reader_heads(model, pairs, confirm=1, chat=False).estimate,
        lambda model: il.attention_mass(model, PROMPT, max_new_tokens=3).mass,
        lambda model: il.DiffMean.fit(model, ["cat", "dog"], ["sun", "moon"]).vector,
        lambda model: (
            il.side_by_side(model, PROMPT, il.InstABoost(3.0), max_new_tokens=3)
            .answers["unsteered"][0]
            .tokens
        ),
        lambda model: (
            il.run_study(model, pairs, out=tmp_path / str(id(model)), chat=False).onsets[0].result.n_pairs
        ),
    ):
        np.testing.assert_allclose(analysis(plain), analysis(llama), atol=1e-3)
    assert plain.model.config._attn_implementation == "sdpa"


@pytest.mark.parametrize("family", ["llama", "mistral", "gpt2"])
def test_a_plain_models_own_cached_generate_is_steered(folder, shared, family):
    lens = il.Lens(families.plain(folder(family)), tokenizer=tiny.tokenizer())
    expected = reference.greedy(
        shared(family), TOKENS, 8, reference.boost_hooks([2, 9], 3.0, range(tiny.LAYERS))
    )
    with il.InstABoost(3.0).apply(lens, SPAN):
        found = lens.model.generate(TOKENS[None], max_new_tokens=8, min_new_tokens=8, do_sample=False)
    assert found[0, 12:].tolist() == expected != reference.greedy(shared(family), TOKENS, 8)


@pytest.mark.parametrize("error", [KeyboardInterrupt, ValueError])
def test_a_plain_model_is_as_it_was_after_an_error(plain, error):
    def fail(scores, layer):
        raise error

    clean = plain_reference.logits(plain.model, TOKENS)
    with pytest.raises(error), plain.attn_scores(SPAN, fail):
        plain.model(TOKENS[None])
    assert not torch.overrides._get_current_function_mode_stack()
    assert torch.equal(plain_reference.logits(plain.model, TOKENS), clean)


def test_a_plain_model_needs_its_tokenizer_and_its_head(plain):
    with pytest.raises(il.InputError, match=r"il\.Lens\(model, tokenizer=tokenizer\)"):
        il.generate(plain.model, PROMPT)
    with pytest.raises(il.ModelError, match="AutoModelForCausalLM"):
        il.Lens(plain.model.model, tokenizer=plain.tokenizer)


def test_masses_count_the_attention_that_goes_to_sinks(tmp_path):
    model = families.plain(families.save("gpt_oss", tmp_path), attn_implementation="eager")
    for block in model.model.layers:
        block.self_attn.sinks.data.fill_(3.0)
    model.save_pretrained(tmp_path)
    for given in [il.Lens(model, tokenizer=tiny.tokenizer()), *([] if tiny.LEGACY else [il.load(tmp_path)])]:
        prompt = il.encode(given, "say the [INSTR]red[/INSTR] now", chat=False)
        span = prompt.spans["instruction"].mask
        with torch.no_grad():
            mass = torch.cat(model(prompt.tokens[None], output_attentions=True).attentions)[
                :, :, -1, span
            ].sum(-1)
        np.testing.assert_allclose(
            il.attention_mass(given, prompt, continuation="a").mass[..., 0], mass, atol=1e-4
        )
        spotlight = il.SpotLight(0.9, layers=0)
        raised = il.attention_mass(given, prompt, continuation="a", steer=spotlight).mass[0, :, 0]
        np.testing.assert_allclose(raised, 0.9 / (1.9 - mass[0]), atol=1e-4)
        both = [
            il.log_prob(given, prompt, "a", steer=spotlight, fast=fast)[0].total for fast in (True, False)
        ]
        assert both[0] == pytest.approx(both[1], abs=1e-4)


def test_the_users_own_attention_function_is_kept(folder):
    def nearby(module, query, key, value, attention_mask, **options):
        band = torch.ones(query.shape[2], key.shape[2], dtype=torch.bool).tril().triu(-8)
        return hf.AttentionInterface()["sdpa"](module, query, key, value, band[None, None], **options)

    hf.AttentionInterface.register("nearby", nearby)
    model = families.plain(folder("llama"), attn_implementation="nearby")
    with pytest.warns(UserWarning, match="attention function of its own"):
        found = il.patch_sweep(il.Lens(model, tokenizer=tiny.tokenizer()), TOKENS, TOKENS, SPAN)
    torch.testing.assert_close(found[0], plain_reference.logits(model, TOKENS)[-1], atol=1e-4, rtol=0)


def test_accelerates_hook_hides_no_change_of_the_users(plain):
    mlp = plain.model.model.layers[1].mlp
    accelerate.hooks.add_hook_to_module(mlp, accelerate.hooks.AlignDevicesHook("cpu"))
    il.patch_sweep(plain, TOKENS, TOKENS, SPAN)
    mlp.forward = lambda resid: resid * 0
    with pytest.warns(UserWarning, match="hooks attached"):
        found = il.patch_sweep(plain, TOKENS, TOKENS, SPAN)
    torch.testing.assert_close(found[0], plain_reference.logits(plain.model, TOKENS)[-1], atol=1e-4, rtol=0)


def test_a_peft_model_runs_with_its_adapter_and_has_another_identity_without(plain):
    adapted = peft.get_peft_model(plain.model, peft.LoraConfig(init_lora_weights=False)).eval()
    lens = il.Lens(adapted, tokenizer=plain.tokenizer)
    found, identity = il.patch_sweep(lens, TOKENS, TOKENS, SPAN), of_loaded(adapter_of(lens))
    torch.testing.assert_close(found[0], plain_reference.logits(adapted, TOKENS)[-1], atol=1e-4, rtol=0)
    with adapted.disable_adapter():
        assert of_loaded(adapter_of(lens)) != identity
    tuned = peft.get_peft_model(
        adapted.unload(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    )
    with pytest.raises(il.ModelError, match="prompt tuning"):
        il.Lens(tuned, tokenizer=plain.tokenizer)


def test_cached_decoding_is_steered_where_later_layers_share_keys(tmp_path):
    kinds = ["sliding_attention", "full_attention"] * 2
    model = families.plain(
        families.save(
            "gemma4_text",
            tmp_path,
            num_hidden_layers=4,
            layer_types=kinds,
            num_kv_shared_layers=2,
            hidden_size_per_layer_input=8,
            vocab_size_per_layer_input=500,
        )
    )
    with il.InstABoost(3.0).apply(il.Lens(model, tokenizer=tiny.tokenizer()), SPAN):
        cached, whole = (
            model.generate(TOKENS[None], max_new_tokens=6, do_sample=False, use_cache=use)
            for use in (True, False)
        )
    assert torch.equal(cached, whole)
