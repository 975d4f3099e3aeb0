"""On a real GPU with 80 GB: tiny models against the CPU, and Llama-3.1-8B's shape in bfloat16 against hook loops.

Two loops in bfloat16 differ by their rounding. So both are set against the same loop in float32, and ours may be only
a little further from it than the loop in bfloat16 is.
"""

import dataclasses
import shutil

import full_size
import numpy as np
import plain_reference
import planted
import pytest
import tiny
import torch
import transformers as hf
from test_devices import everything
from test_kv_boost import TOKENIZER, batch_of, by_hand, chat, random_boost

import instrlens as il
from instrlens.experiment import NextLogits, Patch, run

DEVICE = "cuda"
pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="it needs a GPU"),
    pytest.mark.filterwarnings("error:Taking the slower"),
]
# The rule has several places, and the longest prompt has about 1,500 tokens.
CHATS = [chat("name the last animal"), chat("red cat and blue dog " * 300, "be brief please\n")]
REPLY = TOKENIZER.encode(" ".join(tiny.WORDS), add_special_tokens=False)


@pytest.mark.parametrize("fast", [True, False])
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_every_analysis_gives_the_cpus_result(folder, shared, family, fast):
    pairs = planted.pairs(shared(family), 2)
    found = everything(il.load(folder(family), device=DEVICE, dtype="float32"), pairs, fast)
    for ours, theirs in zip(found, everything(shared(family), pairs, fast), strict=True):
        np.testing.assert_allclose(np.asarray(ours, float), np.asarray(theirs, float), atol=1e-3)


@pytest.fixture(scope="module")
def large_folder(tmp_path_factory):
    path = full_size.save(tmp_path_factory.mktemp("large"), TOKENIZER, DEVICE)
    yield path
    shutil.rmtree(path)


@pytest.fixture(scope="module")
def large(large_folder):
    return il.load(large_folder, device=DEVICE, dtype="bfloat16")


@pytest.fixture(scope="module")
def references(large_folder):
    """The same weights with eager attention, in float32 and in bfloat16."""
    options = {"attn_implementation": "eager", "device_map": DEVICE}
    return [
        hf.AutoModelForCausalLM.from_pretrained(large_folder, dtype=dtype, **options).requires_grad_(False)
        for dtype in (torch.float32, torch.bfloat16)
    ]


def assert_rounds_as_the_loop(found, exact, rounded, unedited):
    """Also assert that the edit's effect is well above the rounding, so that a lost edit would show."""
    ours, theirs, effect = (
        float((torch.as_tensor(values).float().cpu() - exact.cpu()).norm())
        for values in (found, rounded, unedited)
    )
    print(f"Our error is {ours / theirs:.2f} of the loop's, and {ours / effect:.1%} of the effect.")
    assert ours < 1.5 * theirs
    assert ours < effect / 2


def views(block):
    width = block.self_attn.head_dim
    projections = (block.self_attn.k_proj, block.self_attn.v_proj)
    return [(projection, lambda out: out.unflatten(-1, (-1, width))) for projection in projections]


def steered_logits(network, method, prompt, reply, scale=1.0):
    """The logits that predict each token of a reply, from one whole pass."""
    tokens = torch.cat([prompt.tokens, torch.tensor(reply[:-1], device=DEVICE)])
    positions = prompt.spans["instruction"].indices
    if isinstance(method, il.KVBoost):
        change = (scale * method.change).to(DEVICE, network.dtype)
        logits = by_hand(network, views, change, tokens.tolist(), positions)
    else:
        bias = method.bias.to(DEVICE) if isinstance(method, il.HeadBoost) else method.bias
        logits = plain_reference.boosted(network, tokens, positions, scale * bias)
    return logits[-len(reply) :].float()


@pytest.fixture(params=["instaboost", "headboost", "kvboost"])
def method(request, large):
    if request.param == "kvboost":
        return random_boost(large)
    table = 3 + torch.randn(large.cfg.n_layers, large.cfg.n_heads, generator=torch.Generator().manual_seed(0))
    return il.HeadBoost(table) if request.param == "headboost" else il.InstABoost(3.0)


def test_a_sweep_rounds_as_the_hook_loop(large, references):
    pairs = [
        il.ContrastPair(f"{text} [INSTR]name[/INSTR] is", f"{text} [INSTR]color[/INSTR] is", [1], [2])
        for text in ("name cat color red pick the", "the color of the owl is gold and then say the")
    ]
    patches = [Patch("keyword", layer) for layer in range(large.cfg.n_layers)]
    found = run(large, pairs, patches, NextLogits(), scoring=None, chat=False).values()
    for pair, ours in zip(pairs, found, strict=True):
        base, source = (il.encode(large, prompt, chat=False) for prompt in (pair.base, pair.source))
        keyword = base.spans["instruction"].indices
        loops = [plain_reference.patched(one, base.tokens, source.tokens, keyword) for one in references]
        assert_rounds_as_the_loop(ours, *loops, plain_reference.logits(references[0], base.tokens)[-1])


def test_steered_log_probabilities_round_as_the_loop(large, references, method):
    found = il.log_prob(large, CHATS, [REPLY] * len(CHATS), steer=method)
    for one, ours in zip(CHATS, found, strict=True):
        loops = [
            steered_logits(network, method, il.encode(large, one), REPLY, scale).log_softmax(-1)
            for network, scale in [(references[0], 1), (references[1], 1), (references[0], 0)]
        ]
        assert_rounds_as_the_loop(ours.per_token, *(loop[range(len(REPLY)), REPLY] for loop in loops))


def test_each_generated_token_is_the_loops_best_within_rounding(large, references, method):
    for one, reply in zip(CHATS, il.generate(large, CHATS, steer=method, max_new_tokens=48), strict=True):
        tokens = reply.tokens.tolist()
        exact, rounded = (steered_logits(net, method, il.encode(large, one), tokens) for net in references)
        unsteered = steered_logits(references[0], method, il.encode(large, one), tokens, 0)
        ours, theirs = (
            exact.amax(-1) - exact[range(len(tokens)), chosen] for chosen in (tokens, unsteered.argmax(-1))
        )
        assert ours.max() <= 2 * (rounded - exact).abs().max()
        assert ours.sum() < theirs.sum() / 4


@pytest.mark.parametrize("kernel", ["sdpa", "eager"])
def test_transformers_generate_on_a_steered_model_rounds_as_the_loop(large, references, method, kernel):
    options = {
        "max_new_tokens": 16,
        "do_sample": False,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    references[1].set_attn_implementation(kernel)
    served = il.steered(references[1], TOKENIZER, method, instruction=CHATS[0].instruction)
    found = served.generate(**batch_of(CHATS).to(DEVICE), **options)
    references[1].set_attn_implementation("eager")
    for one, tokens, ours in zip(CHATS, found.sequences, torch.stack(found.logits, dim=1), strict=True):
        loops = [
            steered_logits(network, method, il.encode(large, one), tokens[-16:].tolist(), scale)
            for network, scale in [(references[0], 1), (references[1], 1), (references[0], 0)]
        ]
        assert_rounds_as_the_loop(ours, *loops)


@pytest.mark.parametrize("kind", [il.KVBoost, il.HeadBoost])
def test_a_fit_makes_its_replies_likelier(large, kind):
    chats = [chat(f"say {word}") for word in tiny.WORDS[:4]]
    options = {"questions": {"name the sun": "sun"}, "max_new_tokens": 4, "max_harm": 1.0, "held_out": 0}
    fitted = dataclasses.replace(kind.fit(large, chats, "gold owl", steps=8, **options), report=None)
    before, after = (
        sum(one.total for one in il.log_prob(large, chats, "gold owl", steer=steer))
        for steer in (None, fitted)
    )
    assert after > before + 1
