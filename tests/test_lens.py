import pytest
import reference
import tiny
import torch
import transformers as hf
from tiny import LEGACY

import instrlens as il
from instrlens.engine import SpanRows, adapter_of
from instrlens.models import has_user_hooks

pytestmark = pytest.mark.model

TOKENS = torch.arange(20, 32)
SPAN = il.SpanMask.from_indices([2, 9], 12)


def test_scoped_hooks_change_only_the_span(model):
    lens = il.Lens(model)

    def halve(values, hook):
        return torch.where(SPAN.mask[:, None], values / 2, values)

    expected = reference.logits(
        model, TOKENS, [(reference.resid(1), halve), *reference.boost_hooks([2, 9], 2, [2])]
    )
    with (
        lens.resid_pre(SPAN, lambda resid, layer: resid.div_(2), layers=1),
        lens.attn_scores(SPAN, lambda scores, layer: scores + layer, layers=[2]),
    ):
        model.reset_hooks()
        torch.testing.assert_close(model(TOKENS[None])[0], expected, atol=1e-5, rtol=0)
    assert not has_user_hooks(adapter_of(model))


def test_an_interrupt_removes_our_hooks_and_keeps_the_users(fresh):
    seen, clean = [], reference.logits(fresh, TOKENS)
    fresh.add_hook(reference.resid(0), lambda values, hook: seen.append(values.shape[1]))

    def interrupt(values, layer):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), il.Lens(fresh).attn_scores(SPAN, interrupt):
        fresh(TOKENS[None])
    assert torch.equal(fresh(TOKENS[None])[0], clean) and seen == [12, 12]


def test_an_interrupted_sweep_leaves_the_model_as_it_was(fresh):
    def interrupt(values, hook):
        raise KeyboardInterrupt

    clean, side = reference.logits(fresh, TOKENS), fresh.tokenizer.padding_side
    fresh.train()
    with fresh.hooks([(reference.resid(3), interrupt)]), pytest.raises(KeyboardInterrupt):
        il.patch_sweep(fresh, TOKENS, TOKENS + 1, SPAN, fast=False)
    assert fresh.training and torch.is_grad_enabled() and fresh.tokenizer.padding_side == side
    assert not has_user_hooks(adapter_of(fresh)) and torch.equal(reference.logits(fresh, TOKENS), clean)


def test_a_lens_is_taken_wherever_a_model_is(llama):
    lens = il.Lens(il.Lens(llama))
    assert lens.model is llama and (lens.n_layers, lens.n_heads) == (tiny.LAYERS, tiny.HEADS)
    assert torch.equal(*(il.patch_sweep(given, TOKENS, TOKENS + 1, SPAN) for given in (lens, llama)))
    assert torch.equal(il.encode(lens, "say red", chat=False).tokens, llama.to_tokens("say red")[0])


def test_a_scores_hook_without_effect_is_refused(folder):
    from transformer_lens.model_bridge import TransformerBridge

    model = TransformerBridge.boot_transformers(folder("llama"), device="cpu")
    for block in model.blocks:
        point = block.attn.hook_attn_scores
        point.__class__ = type(
            "Late", (type(point),), {"__call__": lambda self, x: (self._call_impl(x.clone()), x)[1]}
        )
    with pytest.raises(il.ModelError, match="no effect"):
        il.InstABoost(1.0).apply(model, SPAN)


def test_models_that_are_not_causal_decoders_are_refused(folder, tmp_path):
    hf.T5ForConditionalGeneration(
        hf.T5Config(vocab_size=500, d_model=8, d_ff=8, num_layers=1)
    ).save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    for path in (folder("mamba"), tmp_path):
        with pytest.raises(il.ModelError, match="decoder-only"):
            il.load(path, device="cpu")
    if LEGACY:
        with pytest.raises(il.ModelError, match="later ones"):
            il.Lens(tiny.hooked("hooked-gpt2", attention_dir="bidirectional"))


def test_masks_follow_the_activations_device():
    found = SpanRows([SPAN]).at(torch.arange(2), torch.arange(15, device="meta")[None])
    assert (found.device.type, found.shape) == ("meta", (2, 15))


def test_loading(folder, tmp_path):
    assert il.Lens(il.load(folder("gpt2"), device="cpu")).dtype == torch.float32
    mapped = il.load(folder("llama"), device_map={"": "cpu"}, dtype=torch.float64)
    assert il.Lens(mapped).dtype == torch.float64
    for arguments, message in [
        ({"name": tmp_path}, "config.json"),
        ({"dtype": "int8"}, "dtype"),
        ({"device": "gpu"}, "not a device"),
        ({"device": "cpu", "device_map": "auto"}, "not both"),
        ({"revision": "main"}, "no revisions"),
    ]:
        with pytest.raises(il.InputError, match=message):
            il.load(**{"name": folder("llama")} | arguments)
    with pytest.raises(il.InputError, match=r"il\.load"):
        il.Lens("gpt2")


@pytest.mark.real
def test_a_hub_model_records_its_commit(smol):
    assert (
        len(il.find_onset(smol, il.datasets.key_value(n=1), spans=["answer_bottleneck"]).provenance.revision)
        == 40
    )


@pytest.mark.real
@pytest.mark.skipif(not LEGACY, reason="TransformerLens 4 has no HookedTransformer")
@pytest.mark.filterwarnings("error:Taking the slower")
def test_a_real_hooked_transformer():
    from transformer_lens import HookedTransformer

    model = HookedTransformer.from_pretrained("gpt2", device="cpu")
    base, source = (
        il.encode(model, f"The capital of [INSTR]{name}[/INSTR] is") for name in ("France", "Italy")
    )
    found = il.patch_sweep(model, base.tokens, source.tokens, base.spans["instruction"])
    layers = [0, 6, 11]
    expected = reference.patched(model, base.tokens, source.tokens, [4], layers=layers)
    torch.testing.assert_close(found[layers], expected[:, -1], atol=1e-3, rtol=0)
    expected = reference.greedy(model, base.tokens, 4, reference.boost_hooks([4], 2.0, range(12)))
    assert il.generate(model, base, steer=il.InstABoost(2.0), max_new_tokens=4)[0].tokens.tolist() == expected
