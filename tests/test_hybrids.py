"""Models with states, side channels or skipped blocks, against hand-written loops on plain transformers."""

import functools
import re
from itertools import pairwise
from pathlib import Path

import families
import numpy as np
import plain_reference
import pytest
import tiny
import torch
import transformers as hf

import instrlens as il
from instrlens.engine import adapter_of
from instrlens.experiment import NextLogits, Patch, run
from instrlens.models import mixers

pytestmark = pytest.mark.filterwarnings("ignore:Taking the slower")

A, S, BOTH, MLP = "attention", "state", "attention and state", "mlp"
# Each family's path, and the kinds of its layers.
EXPECTED = {
    "qwen3_5": ("fast", (S, A, S, A, S)),
    "qwen3_next": ("fast", (S, A, S, A, S)),
    "lfm2": ("fast", (S, A, S, A)),
    "granitemoehybrid": ("fast", (S, A, S, A, S)),
    "nemotron_h": ("fast", (S, MLP, A, S, A, MLP)),
    "jamba": ("fast", (S, A, S, A)),
    "falcon_h1": ("fast", (BOTH, BOTH, BOTH)),
    "gemma4": ("plain", (A, A, A, A, A)),
    "mllama": ("fast", (A, A, A)),
}
CONTEXTS = ["cat", "the dog and the fox", "owl sun", "moon rain"]
TEXTS = [f"please [INSTR]say red[/INSTR] {context} now" for context in CONTEXTS]
PAIRS = [
    il.ContrastPair(
        f"please {lead}[INSTR]say red[/INSTR] {context}",
        f"please {lead}[INSTR]say blue[/INSTR] {context}",
        "red",
        "blue",
    )
    for lead, context in zip(["", "be brief and ", "now "], CONTEXTS, strict=False)
]
RAW = {"chat": False}


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    """`both(family)` is that model in a `Lens`, and a copy with eager attention for the loops."""

    @functools.cache
    def make(family):
        folder = families.save(family, tmp_path_factory.mktemp(family))
        return il.Lens(families.plain(folder), tokenizer=tiny.tokenizer()), families.plain(
            folder, attn_implementation="eager"
        )

    return make


def close(found, expected):
    torch.testing.assert_close(torch.as_tensor(found).float(), expected, atol=1e-3, rtol=0)


def encoded(model, text):
    prompt = il.encode(model, text, **RAW)
    return prompt.tokens, prompt.spans["instruction"].indices


def table_for(model):
    shape = len(model.attention_layers), model.n_heads
    return 3 * torch.randn(shape, generator=torch.Generator().manual_seed(1))


def assert_patches_equal_the_loop(model, eager, path, **options):
    spans = ["instruction", "answer_bottleneck"]
    patches = [Patch(span, layer) for span in spans for layer in range(model.n_layers)]
    found = run(model, PAIRS, patches, NextLogits(), scoring=None, **RAW, **options)
    assert found.path == path
    for pair, values in zip(PAIRS, found.values(), strict=True):
        (base, span), (source, _) = encoded(model, pair.base), encoded(model, pair.source)
        expected = torch.cat(
            [plain_reference.patched(eager, base, source, at) for at in (span, [len(base) - 1])]
        )
        close(values, expected)
        close(values[0], plain_reference.logits(eager, source)[-1])  # A full patch at layer 0.


@pytest.mark.parametrize("family", EXPECTED)
def test_patches_of_a_batch_of_unequal_pairs_equal_the_loop(both, family):
    model, eager = both(family)
    path, kinds = EXPECTED[family]
    assert model.layer_kinds == kinds
    assert_patches_equal_the_loop(model, eager, path)


@pytest.mark.parametrize("family", EXPECTED)
def test_boosted_greedy_tokens_equal_the_loop_in_generate_and_under_attach(both, family):
    model, eager = both(family)
    table = table_for(model)
    prompts = [encoded(model, text) for text in TEXTS]
    expected = [plain_reference.greedy(eager, *prompt, table, 4).tolist() for prompt in prompts]
    assert expected != [plain_reference.greedy(eager, *prompt, 0.0, 4).tolist() for prompt in prompts]
    for reply, tokens in zip(
        il.generate(
            model, TEXTS, steer=il.HeadBoost(table, layer_kinds=model.layer_kinds), max_new_tokens=4, **RAW
        ),
        expected,
        strict=True,
    ):
        assert reply.with_end.tolist() == tokens[: len(reply.with_end)]
        assert len(reply.with_end) == 4 or reply.stop_reason == "end"

    rows = torch.nn.utils.rnn.pad_sequence(
        [tokens for tokens, _ in prompts], batch_first=True, padding_side="left"
    )
    with il.attach(
        model.model,
        model.tokenizer,
        il.HeadBoost(table, layer_kinds=model.layer_kinds),
        instruction="say red",
    ):
        found = model.model.generate(
            input_ids=rows, attention_mask=rows != 0, max_new_tokens=4, do_sample=False, eos_token_id=None
        )
    assert found[:, -4:].tolist() == expected


def test_small_batches_and_chunks_of_a_few_tokens_change_nothing(both):
    model, eager = both("qwen3_5")
    assert_patches_equal_the_loop(model, eager, "fast", memory_mb=0.015)
    whole, parts = (
        il.log_prob(model, TEXTS, "red and blue", steer=il.InstABoost(2.0), memory_mb=memory, **RAW)
        for memory in (None, 0.015)
    )
    close([one.total for one in parts], torch.tensor([one.total for one in whole]))


@pytest.mark.parametrize("family", ["qwen3_5", "falcon_h1"])
def test_a_rules_patched_replies_equal_the_loop(both, family, monkeypatch):
    # Random weights write stray bytes, and such a reply would never pass.
    monkeypatch.setattr("instrlens.steering.degenerate._GARBLED", re.compile("(?!)"))
    model, eager = both(family)
    pairs = il.datasets.from_rule("be brief and say the word now", CONTEXTS[:2], "say red")
    with_rule = {reply.text for reply in il.generate(model, [pair.base for pair in pairs], max_new_tokens=3)}
    result = il.find_onset(model, pairs, check=with_rule.__contains__, max_new_tokens=3)
    assert result.n_pairs == 2 and result.path == "fast"
    replies = result.replies().set_index(["pair", "layer"])["reply"]
    for at, pair in enumerate(pairs):
        base, source = il.encode(model, pair.base), il.encode(model, pair.source)
        ending = len(base.tokens) - base.spans["instruction"].indices[-1] - 1
        for layer in range(model.n_layers):
            new = torch.empty(0, dtype=torch.long)
            for _ in range(3):
                prompts = torch.cat([base.tokens, new]), torch.cat([source.tokens, new])
                new = torch.cat(
                    [new, plain_reference.spliced(eager, *prompts, ending + len(new), layer).argmax()[None]]
                )
            assert replies[at, layer] == model.tokenizer.decode(new)
    assert len(result.plot().layout.xaxis2.ticktext) == model.n_layers


def test_a_patch_of_equally_long_rules_takes_the_side_channels_along(both):
    """With one length, patching the whole opening is patching its positions, for which there is a loop."""
    model, eager = both("gemma4")
    pairs = il.datasets.from_rule("say red", CONTEXTS[1:2], "pick blue")
    [with_rule] = il.generate(model, pairs[0].base, max_new_tokens=1)
    result = il.find_onset(model, pairs, check=with_rule.text.__eq__, max_new_tokens=1)
    base, source = il.encode(model, pairs[0].base), il.encode(model, pairs[0].source)
    expected = plain_reference.patched(eager, base.tokens, source.tokens, base.spans["instruction"].indices)
    token = with_rule.tokens[0]
    clean = plain_reference.logits(eager, base.tokens)[-1].log_softmax(-1)[token]
    close(result.log_prob_change[0], expected.log_softmax(-1)[:, token] - clean)
    assert result.replies()["reply"].tolist() == [model.tokenizer.decode(row.argmax()) for row in expected]


def gap(model, logits):
    red, blue = (model.tokenizer.encode(word, add_special_tokens=False)[0] for word in (" red", " blue"))
    return logits[..., blue] - logits[..., red]


def sites(model, **options):
    return il.patch_sites(
        model, PAIRS[:1], scoring=None, metric=lambda logits, _: gap(model, logits), **RAW, **options
    )


@pytest.mark.parametrize(
    ("family", "site", "modules"),
    [
        ("qwen3_5", "attn_out", ["linear_attn", "self_attn", "linear_attn", "self_attn", "linear_attn"]),
        ("nemotron_h", "mlp_out", [None, "mixer", None, None, None, "mixer"]),
        ("falcon_h1", "attn_out", ["self_attn"] * 3),
        ("falcon_h1", "mlp_out", ["feed_forward"] * 3),
        ("granitemoehybrid", "attn_out", ["mamba", "self_attn", "mamba", "self_attn", "mamba"]),
        ("gemma4_text", "mlp_out", ["post_feedforward_layernorm"] * 3),
        ("mllama", "mlp_out", ["mlp"] * 3),
    ],
)
def test_a_site_is_its_modules_output_and_is_nan_where_a_layer_has_none(both, family, site, modules):
    model, eager = both(family)
    base, source = encoded(model, PAIRS[0].base)[0], encoded(model, PAIRS[0].source)[0]

    def patched(module):
        kept = []
        with module.register_forward_hook(lambda *call: kept.append(call[2])):
            plain_reference.logits(eager, source)
        with module.register_forward_hook(lambda *_: kept[0]):
            return float(gap(model, plain_reference.logits(eager, base)[-1]))

    blocks = plain_reference.blocks(eager)
    expected = [
        patched(getattr(block, name)) if name else np.nan for block, name in zip(blocks, modules, strict=True)
    ]
    np.testing.assert_allclose(sites(model, site=site, span="all").patched[0], expected, atol=1e-3)


def test_heads_are_only_in_the_layers_with_attention(both):
    model, eager = both("qwen3_5")
    base, source = encoded(model, PAIRS[0].base)[0], encoded(model, PAIRS[0].source)[0]
    output_map = plain_reference.blocks(eager)[3].self_attn.o_proj
    kept = []
    with output_map.register_forward_pre_hook(lambda _, args: kept.append(args[0])):
        plain_reference.logits(eager, source)
    with output_map.register_forward_pre_hook(
        lambda _, args: torch.cat([kept[0][..., :8], args[0][..., 8:]], -1)
    ):
        expected = gap(model, plain_reference.logits(eager, base)[-1])
    exact = sites(model, span="all")
    close(exact.patched[0, 3, 0], expected)

    estimated = sites(model, method="attribution", confirm=50)
    readers = il.reader_heads(model, TEXTS[0], "red", confirm=50, **RAW)
    profile = il.profile_heads(model, lambda method: float(len(repr(method))), top_layers=1)
    mass = il.attention_mass(model, TEXTS[0], continuation="red", **RAW)
    paths = sites(model, receiver="logits")
    for values in (
        exact.effect,
        estimated.effect,
        paths.effect,
        readers.estimate[0],
        readers.confirmed[0],
        mass.mass[..., 0],
    ):
        assert np.isfinite(values).all(axis=1).tolist() == [False, True, False, True, False]
    for result in (exact, estimated, readers, profile):
        assert {layer for layer, _ in result.top(4)} <= {1, 3}
    for result in (exact, readers, profile, mass, paths):
        assert (
            "3 recurrent or convolution, 2 attention" in result.summary()
            and "nan" not in result.summary().lower()
        )
        assert [tick[0] for tick in result.plot().layout.xaxis.ticktext] == list("○●○●○")
    assert np.isfinite(
        il.faithfulness(model, PAIRS[:1], exact.top(2), scoring=None, draws=2, **RAW).random
    ).all()
    assert il.plot_attention(model, TEXTS[0], il.InstABoost(2.0), **RAW).data[0].x == (1, 3)
    for wrong in (il.InstABoost(2.0, layers=[0, 2]), il.InstABoost(2.0, heads=[(1, 0), (2, 0)])):
        with pytest.raises(il.InputError, match=r"no attention in layer .*2.*\[1, 3\]"):
            il.generate(model, TEXTS[0], steer=wrong)


def test_boosting_by_depth_gains_nothing_from_a_layer_without_attention(both):
    model, eager = both("lfm2")
    tokens, span = encoded(model, TEXTS[0])
    red = model.tokenizer.encode(" red", add_special_tokens=False)
    clean, first, every = (
        plain_reference.boosted(eager, tokens, span, torch.tensor(rows))[-1].log_softmax(-1)[red[0]]
        for rows in ([[0.0], [0.0]], [[2.0], [0.0]], [[2.0], [2.0]])
    )
    result = il.boost_by_depth(model, TEXTS[0], torch.tensor(red), modes="up_to", **RAW)
    close(result.gains["up_to"][0], torch.stack([clean, first, first, every]) - clean)


@pytest.mark.parametrize("family", ["falcon_h1", "qwen3_5"])
def test_a_knockout_claims_no_onset_where_a_state_still_carries_the_span(both, family):
    model, _ = both(family)
    result = il.knockout_sweep(model, TEXTS * 2, "red", **RAW)
    assert result.layer is None and "through a recurrence" in result.summary()
    assert "attention alone" in result.plot().layout.title.text
    assert result.change[:, 0].all() and result.change[:, -1].any() == (family == "falcon_h1")
    more = [f"{word} {text}" for word in ("now", "sun") for text in TEXTS]
    first, second = (il.knockout_sweep(model, some, "red", **RAW) for some in (more[1:], more[:-1]))
    assert "through a recurrence" in il.compare_onsets(first, second).first.reason
    with pytest.raises(il.ModelError, match="need not cut the span off"):
        il.find_onset(model, PAIRS, method="knockout")


@pytest.mark.parametrize("family", ["qwen3_5", "granitemoehybrid"])
def test_a_fit_has_a_row_for_each_attention_layer_and_follows_the_true_gradient(both, family, tmp_path):
    model, eager = both(family)
    options = {"max_harm": None, "held_out": 0, "steps": 1, "end_turn": False, "progress": False}
    boost = il.HeadBoost.fit(model, TEXTS, ["red"] * len(TEXTS), **options, **RAW)
    assert boost.bias.shape == (2, 4) and boost.attention_layers == [1, 3]

    table = torch.zeros(2, 4, requires_grad=True)
    red = model.tokenizer.encode(" red", add_special_tokens=False)[0]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(plain_reference, "logits", plain_reference.logits.__wrapped__)
        sum(
            plain_reference.boosted(eager, *encoded(model, text), table)[-1].log_softmax(-1)[red]
            for text in TEXTS
        ).backward()
    assert torch.equal(boost.bias.sign(), table.grad.sign())  # Adam's first step.
    assert boost.top(1)[0][0] in (1, 3) and np.isnan(np.array(boost.plot().data[0].z)[:, 0]).all()
    boost.save(tmp_path / "table.safetensors")
    assert il.load_method(tmp_path / "table.safetensors").attention_layers == [1, 3]
    with pytest.raises(il.InputError, match=r"attention in the layers \[1, 3\].*\[2, 4\]"):
        il.generate(both("nemotron_h")[0], TEXTS[0], steer=boost)


def test_a_steered_cache_does_not_go_on_outside_its_block(both):
    model, _ = both("qwen3_5")
    tokens, _ = encoded(model, TEXTS[0])
    with il.attach(model.model, model.tokenizer, il.InstABoost(2.0), instruction="say red"), torch.no_grad():
        cache = model.model(tokens[None], use_cache=True).past_key_values
    state = cache.layers[0].conv_states[0].clone()
    with pytest.raises(il.InputError, match="half steered"), torch.no_grad():
        model.model(tokens[None, -1:], past_key_values=cache, position_ids=torch.tensor([[len(tokens)]]))
    assert torch.equal(cache.layers[0].conv_states[0], state)


class RunningMean(torch.nn.Module):
    """A mixer that no library has, in place of a block's attention or beside it."""

    def __init__(self, attention=None):
        super().__init__()
        self.attention = attention

    def forward(self, hidden_states, **options):
        mean = hidden_states.cumsum(1) / torch.arange(1, hidden_states.shape[1] + 1)[:, None]
        return mean + (self.attention(hidden_states, **options)[0] if self.attention else 0), None


def test_a_hybrid_that_we_never_saw_is_known_by_what_it_does(tmp_path):
    network = families.plain(families.save("llama", tmp_path), attn_implementation="eager")
    first, second, _ = network.model.layers
    first.self_attn = RunningMean()
    second.self_attn = RunningMean(second.self_attn)
    model = il.Lens(network, tokenizer=tiny.tokenizer())
    assert model.layer_kinds == (S, BOTH, A)
    assert_patches_equal_the_loop(model, network, "plain")
    with pytest.warns(UserWarning, match="layer 0 passes a state between tokens that we can't cache"):
        [reply] = il.generate(model, TEXTS[0], steer=il.InstABoost(3.0), max_new_tokens=3, **RAW)
    assert torch.equal(reply.with_end, plain_reference.greedy(network, *encoded(model, TEXTS[0]), 3.0, 3))


@pytest.mark.parametrize("channel", ["embeddings", "shared keys"])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_self_check_finds_either_side_channel_alone(tmp_path, channel, dtype):
    shared = 2 if channel == "shared keys" else 0
    network = families.plain(families.save("gemma4", tmp_path, num_kv_shared_layers=shared), dtype=dtype)
    for block in plain_reference.blocks(network) if shared else ():
        block.per_layer_projection.weight.data.zero_()
    assert adapter_of(il.Lens(network, tokenizer=tiny.tokenizer())).has_side_channel


def test_sites_take_a_side_channel_along_or_refuse(both):
    model, eager = both("gemma4")
    (base, span), (source, _) = encoded(model, PAIRS[0].base), encoded(model, PAIRS[0].source)
    found = sites(model, site="resid_pre", span="instruction").patched[0]
    close(found, gap(model, plain_reference.patched(eager, base, source, span)))
    assert all(one != other for one, other in pairwise(found))
    for options in ({"method": "attribution"}, {"receiver": "logits"}):
        with pytest.raises(il.ModelError, match="more of a token than its residual"):
            sites(model, site="resid_pre", **options)


@pytest.mark.parametrize("family", ["qwen3_5", "falcon_h1"])
def test_half_precision_finds_the_same_layers_and_path(tmp_path, family):
    model = il.load(families.save(family, tmp_path), dtype="bfloat16")
    assert (il.generate(model, TEXTS[0], max_new_tokens=2)[0].path, il.Lens(model).layer_kinds) == EXPECTED[
        family
    ]


def test_heads_256_wide_are_never_widened(tmp_path, monkeypatch):
    folder = families.save("qwen3", tmp_path, head_dim=256)
    model = il.Lens(families.plain(folder), tokenizer=tiny.tokenizer())
    eager = families.plain(folder, attn_implementation="eager")
    table = table_for(model)
    fused, widths = torch.nn.functional.scaled_dot_product_attention, set()

    def watched(query, *others, **options):
        widths.add(query.shape[-1])
        return fused(query, *others, **options)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", watched)
    monkeypatch.setattr("instrlens.models.interface.QUERIES_AT_ONCE", 3)
    prompts = [encoded(model, text) for text in TEXTS[:2]]
    for some in (prompts[:1], prompts):  # Only a padded batch has a mask.
        rows = torch.nn.utils.rnn.pad_sequence(
            [tokens for tokens, _ in some], batch_first=True, padding_side="left"
        )
        with (
            il.attach(
                model.model,
                model.tokenizer,
                il.HeadBoost(table, layer_kinds=model.layer_kinds),
                instruction="say red",
            ),
            torch.no_grad(),
        ):
            found = model.model(rows, attention_mask=rows != 0).logits
        for logits, (tokens, span) in zip(found, some, strict=True):
            close(logits[-len(tokens) :], plain_reference.boosted(eager, tokens, span, table))
    assert widths == {256}


def test_a_saved_table_and_result_of_a_hybrid_keep_their_kinds():
    saved = Path(__file__).parent / "saved"
    assert il.load_method(saved / "method-3-hybrid.safetensors").attention_layers == [1, 3]
    assert il.load_result(saved / "knockout-3-hybrid.json").provenance.layer_kinds == (S, A, S, A)


def test_attach_counts_the_tokens_of_a_cache_whose_first_layer_holds_none(tmp_path):
    kinds = ["linear_attention", "full_attention"] * 2
    folder = families.save("minimax", tmp_path, num_hidden_layers=4, layer_types=kinds)
    model = il.Lens(families.plain(folder), tokenizer=tiny.tokenizer())
    tokens, span = encoded(model, TEXTS[0])

    def logits(network):
        options = {
            "max_new_tokens": 4,
            "min_new_tokens": 4,
            "output_logits": True,
            "return_dict_in_generate": True,
        }
        return network.generate(tokens[None], attention_mask=tokens[None] != 0, **options).logits

    def boost(attention, args, kwargs):
        [cache] = (value for value in kwargs.values() if isinstance(value, hf.Cache))
        keys = cache.get_seq_length(attention.layer_idx) + kwargs["hidden_states"].shape[1]
        mask = kwargs["attention_mask"].expand(-1, -1, -1, keys).clone()
        mask[..., span] += 4.0
        return args, kwargs | {"attention_mask": mask}

    # transformers' own cached steps differ from whole passes in this family, so the reference is cached too.
    eager = families.plain(folder, attn_implementation="eager")
    for block in eager.model.layers[1::2]:
        block.self_attn.register_forward_pre_hook(boost, with_kwargs=True)
    with il.attach(model.model, model.tokenizer, il.InstABoost(4.0), instruction="say red"):
        found = logits(model.model)
    torch.testing.assert_close(found, logits(eager), atol=1e-4, rtol=0)


def test_a_head_is_found_in_attention_that_lies_deeper_in_its_block(tmp_path):
    sizes = {"n_mamba_heads": 8, "num_hidden_layers": 2, "layers_block_type": ["linear_attention", "hybrid"]}
    network = families.plain(
        families.save("zamba2", tmp_path, use_mamba_kernels=False, adapter_rank=4, **sizes)
    )
    point = adapter_of(il.Lens(network, tokenizer=tiny.tokenizer())).point("head", 1)
    assert point.path == "shared_transformer.self_attn.o_proj"


def test_half_precision_hides_no_small_branch(tmp_path):
    def small(family):
        folder = families.save(family, tmp_path / family, initializer_range=0.02)
        return il.Lens(families.plain(folder, dtype="bfloat16"), tokenizer=tiny.tokenizer())

    with pytest.raises(il.ModelError, match="no mlp_out"):  # Its experts stand beside a shared MLP.
        sites(small("granitemoehybrid"), site="mlp_out")
    assert adapter_of(small("falcon_h1")).point("mlp_out", 0).path == "feed_forward"


def test_half_precision_hides_no_state_that_a_mixer_forgets_when_it_reads_several_tokens(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(mixers, "_READS_SEVERAL", {})
    network = families.plain(families.save("jamba", tmp_path, initializer_range=0.02), dtype="bfloat16")
    mixer = mixers.CachedMixer(network.model.layers[0].mamba, hf.DynamicCache(config=network.config))
    inputs = torch.randn(1, 6, 32, generator=torch.Generator().manual_seed(0)).bfloat16()
    with torch.no_grad():
        _, whole = mixer(inputs, {})
        _, halves = mixer(inputs[:, 3:], mixer(inputs[:, :3], {})[1])
    for name, expected in whole.items():
        assert (halves[name] - expected).norm() < 0.03 * expected.norm()


def test_a_shared_start_goes_through_each_state_once_in_many_batches(both, monkeypatch):
    model, _ = both("lfm2")
    prompts = [f"[INSTR]say red[/INSTR]{' sun' * 100} {word}" for word in tiny.WORDS[:12]]
    whole = il.log_prob(model, prompts, "red", **RAW)
    mixer = type(model.model.model.layers[0].conv)
    forward, read = mixer.forward, []

    @functools.wraps(forward)
    def counted(module, inputs, *others, **options):
        read.append(inputs.shape[:2].numel() if module.layer_idx == 0 else 0)
        return forward(module, inputs, *others, **options)

    monkeypatch.setattr(mixer, "forward", counted)
    parts = il.log_prob(model, prompts, "red", memory_mb=0.2, **RAW)
    close([one.total for one in parts], torch.tensor([one.total for one in whole]))
    assert len(read) > 8 and sum(read) < 102 + 4 * len(prompts)


def test_a_lora_trains_on_a_hybrid(both):
    model, _ = both("nemotron_h")
    lora = il.train_lora(
        model, TEXTS, ["red"] * len(TEXTS), steps=3, learning_rate=0.01, progress=False, **RAW
    )
    before, after = (il.log_prob(one, TEXTS[0], " red", **RAW)[0].total for one in (model, lora.model))
    assert after > before
