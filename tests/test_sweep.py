import warnings

import pytest
import reference
import tiny
import torch
from tiny import LEGACY

import instrlens as il

pytestmark = [pytest.mark.model, pytest.mark.filterwarnings("error:Taking the slower")]

LENGTH = 18  # Three sliding windows.
CASES = {
    "keyword": ([7, 8], [7, 8]),
    "last token": ([7, 8], [17]),
    "before the difference": ([7, 8], [2, 3]),
    "after the difference": ([7, 8], [10, 11]),
    "first half of the difference": ([7, 8], [7]),
    "second half of the difference": ([7, 8], [8]),
    "wider than the difference": ([7, 8], [5, 6, 7, 8, 9]),
    "scattered": ([3, 9, 14], [1, 3, 4, 9, 12, 17]),
    "difference at the start": ([0], [0]),
    "difference at the start, span later": ([0], [1]),
    "difference at the end": ([17], [17]),
    "everything": ([7], list(range(LENGTH))),
    "no difference": ([], [4]),
}


def pair(differences):
    base = torch.randint(10, 250, [LENGTH], generator=torch.Generator().manual_seed(1))
    source = base.clone()
    source[differences] += 7
    return base, source


def check(model, case="scattered", atol=1e-3, **options):
    differences, positions = CASES[case]
    base, source = pair(differences)
    found = il.patch_sweep(model, base, source, il.SpanMask.from_indices(positions, LENGTH), **options)
    expected = reference.patched(model, base, source, positions)[:, -1].float()
    torch.testing.assert_close(found, expected, atol=atol, rtol=0, msg=lambda text: f"{case}: {text}")
    return expected


def test_the_fast_sweep_equals_a_hook_loop_for_any_span(model):
    for case in CASES:
        check(model, case)
    keyword = check(model, "keyword")
    assert (keyword[0] - keyword[-1]).abs().max() > 0.05, "patches must matter for this test to mean anything"


def test_the_plain_path_equals_a_hook_loop(model):
    check(model, fast=False)


def test_a_tiny_budget_changes_nothing(model):
    check(model, "keyword", memory_mb=0.001)


def test_the_fast_sweep_does_not_run_the_models_forward(llama, monkeypatch):
    expected = check(llama, "keyword")
    monkeypatch.setattr(type(llama), "forward", None)
    found = il.patch_sweep(llama, *pair([7, 8]), il.SpanMask.from_indices([7, 8], LENGTH))
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("family", ["phi3", "qwen2"])
def test_other_families_are_fast_too(shared, family):
    check(shared(family))


def test_an_architecture_with_its_own_attention_falls_back(shared):
    with pytest.warns(UserWarning, match="plain path"):
        check(shared("bloom"))


@pytest.mark.skipif(not LEGACY, reason="TransformerLens 4 has no HookedTransformer")
def test_alibi_falls_back():
    with pytest.warns(UserWarning, match="alibi"):
        check(tiny.hooked("hooked-gpt2", positional_embedding_type="alibi"))


@pytest.mark.parametrize("family", ["gpt2", "neox", "llama"])
def test_weights_changed_after_a_first_run_are_used(build, family):
    model = build(family)
    before = check(model)
    model.blocks[1].attn.q.weight.data.mul_(-2)
    assert not torch.allclose(check(model), before, atol=1e-2)


@pytest.mark.parametrize("family", ["gpt2", "llama", "gemma2"])
def test_compatibility_mode_is_exact_on_either_path(build, family):
    model = build(family)
    check(model)
    model.enable_compatibility_mode(disable_warnings=True)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        check(model)


def test_bfloat16_stays_on_the_fast_path(folder):
    check(il.load(folder("llama"), device="cpu", dtype="bfloat16"), atol=0.3)


def test_the_users_hooks_see_whole_passes_and_stay(fresh):
    shapes = []

    def halve(values, hook):
        shapes.append(tuple(values.shape))
        return values / 2

    fresh.add_hook(reference.resid(2), halve, is_permanent=True)
    with pytest.warns(UserWarning, match="hooks attached"):
        check(fresh)
        shapes.clear()  # The reference runs all layers in one batch.
        il.patch_sweep(fresh, *pair([7, 8]), il.SpanMask.from_indices([7, 8], LENGTH))
    assert set(shapes) == {(1, LENGTH, 32)}


def test_dropout_is_off_and_modes_come_back(tmp_path):
    model = il.load(tiny.save("llama", tmp_path, attention_dropout=0.5), device="cpu")
    expected = check(model, "keyword")
    model.train()
    model.blocks[0].eval()
    modes, rng = [module.training for module in model.modules()], torch.get_rng_state()
    for fast in (True, False):
        found = il.patch_sweep(model, *pair([7, 8]), il.SpanMask.from_indices([7, 8], LENGTH), fast=fast)
        torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)
    assert [module.training for module in model.modules()] == modes
    assert torch.is_grad_enabled() and torch.equal(torch.get_rng_state(), rng)


@pytest.mark.parametrize("fast", [True, False])
def test_non_finite_logits_suggest_a_dtype(build, fast):
    model = build("llama")
    base, source = pair([7])
    model.embed.weight.data[base[3]] = torch.nan
    with pytest.raises(il.ModelError, match="float32"):
        il.patch_sweep(model, base, source, il.SpanMask.from_indices([7], LENGTH), fast=fast)


@pytest.mark.parametrize(
    ("base", "source", "span", "message"),
    [
        ([1, 2, 3], [1, 2], il.SpanMask.from_indices([1], 3), "3 tokens and the source 2"),
        ([1, 2, 3], [1, 2, 4], il.SpanMask.from_indices([1], 4), "some of 3 tokens"),
        ([1, 2, 3], [1, 2, 4], il.SpanMask.from_indices([], 3), "some of 3 tokens"),
        ([1, 2, 3], [1, 2, 4], [1], "SpanMask"),
        ("text", [1, 2, 4], il.SpanMask.from_indices([1], 3), "token ids"),
        ([1, 2, 9999], [1, 2, 4], il.SpanMask.from_indices([1], 3), "vocabulary"),
        ([1] * 300, [2] * 300, il.SpanMask.from_indices([1], 300), "300 tokens.*256"),
    ],
)
def test_bad_input(llama, base, source, span, message):
    with pytest.raises(il.InputError, match=message):
        il.patch_sweep(llama, base, source, span)


def test_autocast_keeps_the_fast_path_where_layers_have_biases(tmp_path):
    model = il.load(tiny.save("qwen2", tmp_path))
    base = torch.arange(10, 22)
    with torch.autocast("cpu", torch.bfloat16):
        assert il.generate(model, ["say red now"] * 5, max_new_tokens=2)[0].path == "fast"
        assert il.patch_sweep(model, base, base + (base == 12), il.SpanMask(base == 12)).isfinite().all()
