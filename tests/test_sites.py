"""Each site of the table of edits, on both paths, against hooks on a plain transformers model."""

import functools
from contextlib import ExitStack

import families
import plain_reference
import pytest
import reference
import tiny
import torch
from tiny import LEGACY

import instrlens as il
from instrlens.engine import Edits, adapter_of
from instrlens.engine.running import running
from instrlens.engine.runs import Group, Rerun
from instrlens.engine.sweep import sweep
from instrlens.engine.walk import Variant
from instrlens.models.points import Point

pytestmark = pytest.mark.filterwarnings("error:Taking the slower")

SITES = ["resid_pre", "scores", "head", "attn_out", "mlp_out", "resid_post"]
TOKENS = torch.randint(10, 250, [12], generator=torch.Generator().manual_seed(4))
MARKED = [5, 8, 11]
LAYERS = [1, 2]
# The output map, the modules that end each branch, and what the block multiplies those by.
MODULES = {
    "llama": ("self_attn.o_proj", "self_attn", "mlp", 1),
    "gemma2": ("self_attn.o_proj", "post_attention_layernorm", "post_feedforward_layernorm", 1),
    "olmo2": ("self_attn.o_proj", "post_attention_layernorm", "post_feedforward_layernorm", 1),
    "granite": ("self_attn.o_proj", "self_attn", "mlp", 0.4),
    "gpt2": ("attn.c_proj", "attn", "mlp", 1),
    "gpt_neox": ("attention.dense", "attention", "mlp", 1),
    "mixtral": ("self_attn.o_proj", "self_attn", "mlp", 1),
    "deepseek_v3": ("self_attn.o_proj", "self_attn", "mlp", 1),
}


def shift(values):
    """A change that tells heads, positions and any scale apart. `values` is [batch, position, feature]."""
    values = values.clone()
    values[:, MARKED] += torch.linspace(-1, 1, values.shape[-1])
    return values


def edit(site):
    def ours(values, place):
        if site == "scores":
            return values + 2.0 * torch.isin(place.keys, torch.tensor(MARKED))[:, None, None]
        flat = values.flatten(2)
        marked = torch.isin(place.queries, torch.tensor(MARKED))[:, :, None]
        assert site != "head" or values.shape[2] == families.HEADS
        return (flat + marked * torch.linspace(-1, 1, flat.shape[-1])).view(values.shape)

    return ours


def expected(model, family, site, layers):
    output_map, attention, mlp, scale = MODULES[family]

    def before(_, args):
        return shift(args[0]), *args[1:]

    def after(_, args, output, scale=1):
        first = shift((output[0] if isinstance(output, tuple) else output) * scale) / scale
        return (first, *output[1:]) if isinstance(output, tuple) else first

    def mask(_, args, kwargs):
        bias = 2.0 * torch.isin(torch.arange(len(TOKENS)), torch.tensor(MARKED))
        return args, kwargs | {"attention_mask": kwargs["attention_mask"] + bias}

    with ExitStack() as hooks:
        for block in (plain_reference.blocks(model)[layer] for layer in layers):
            if site == "scores":
                handle = block.get_submodule(output_map.split(".")[0]).register_forward_pre_hook(
                    mask, with_kwargs=True
                )
            elif site in ("resid_pre", "head"):
                handle = block.get_submodule(output_map if site == "head" else "").register_forward_pre_hook(
                    before
                )
            elif site == "resid_post":
                handle = block.register_forward_hook(after)
            else:
                module = block.get_submodule(attention if site == "attn_out" else mlp)
                handle = module.register_forward_hook(functools.partial(after, scale=scale))
            hooks.enter_context(handle)
        return plain_reference.logits(model, TOKENS)


def check(model, site, wanted, n_layers):
    """`wanted(layers)` gives the logits with the edit in those layers. Check a batch, and a sweep's branches."""
    for fast in (True, False):
        with running(model, fast=fast) as engine:
            session = engine.session(Edits.at(site, LAYERS, edit(site)), 2, len(TOKENS))
            found = session.start([TOKENS, TOKENS[:9]], [2, 1])
            torch.testing.assert_close(found, wanted(LAYERS)[[10, 11, 8]], atol=1e-3, rtol=0)
            variants = [Variant(layer, Edits.at(site, [layer], edit(site))) for layer in range(n_layers)]
            [(_, branched)] = sweep(
                engine,
                [[Group(TOKENS[None], earliest=MARKED[0])]],
                lambda runs, _, variants=variants: list(runs.branch([Rerun(0, 0, MARKED[0])], variants)),
            )
        each = torch.stack([wanted([layer])[-1] for layer in range(n_layers)])
        torch.testing.assert_close(branched[:, 0], each, atol=1e-3, rtol=0)
    assert (wanted(LAYERS) - wanted([])).abs().max() > 0.01


@pytest.mark.parametrize("family", MODULES)
def test_every_site_equals_hooks_on_transformers(family, tmp_path):
    folder = families.save(family, tmp_path)
    eager = families.plain(folder, attn_implementation="eager")
    models = [il.load(folder), il.Lens(families.plain(folder), tokenizer=tiny.tokenizer())]
    for site in SITES:
        for model in models:
            check(model, site, functools.partial(expected, eager, family, site), families.LAYERS)


@pytest.mark.model
@pytest.mark.skipif(not LEGACY, reason="TransformerLens 4 has no HookedTransformer")
@pytest.mark.parametrize("site", SITES)
def test_every_site_of_a_hooked_transformer(shared, site):
    model = shared("hooked-gemma")

    def wanted(layers):
        if site == "scores":
            return reference.logits(model, TOKENS, reference.boost_hooks(MARKED, 2.0, layers))
        name = "attn.hook_z" if site == "head" else f"hook_{site}"
        hooks = [
            (f"blocks.{layer}.{name}", lambda v, hook: shift(v.flatten(2)).view(v.shape)) for layer in layers
        ]
        return reference.logits(model, TOKENS, hooks)

    check(model, site, wanted, tiny.LAYERS)


def test_a_site_that_no_module_gives_is_refused(tmp_path):
    model = il.load(families.save("bloom", tmp_path))  # Its attention adds the residual itself.
    with running(model, fast=False) as engine, pytest.raises(il.ModelError, match="no attn_out in layer 1"):
        engine.session(Edits.at("attn_out", LAYERS, edit("attn_out")), 1, 12).start([TOKENS], [1])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    ("family", "settings"), [("granitemoeshared", {"shared_intermediate_size": 16}), ("gemma2", {})]
)
def test_a_huge_dimension_hides_no_third_branch(tmp_path, dtype, family, settings):
    model = families.plain(families.save(family, tmp_path, **settings), dtype=dtype)
    model.get_input_embeddings().weight.data[:, 0] = 300
    adapter = adapter_of(il.Lens(model, tokenizer=tiny.tokenizer()))
    if family == "gemma2":
        assert adapter.point("mlp_out", 1) == Point("post_feedforward_layernorm")
    else:
        with pytest.raises(il.ModelError, match="no mlp_out"):
            adapter.point("mlp_out", 1)
