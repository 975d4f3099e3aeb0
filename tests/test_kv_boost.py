"""`KVBoost`, against a hand-written loop over plain transformers."""

import dataclasses
import functools
from contextlib import ExitStack

import families
import pytest
import tiny
import torch
import transformers as hf

import instrlens as il
from instrlens.engine import adapter_of, running
from instrlens.steering import reply_logits

RULE = "pick the first color"
QUESTIONS = ["red cat", "name the last animal and then say blue", "sun"]
TOKENIZER = tiny.tokenizer()
TOKENIZER.padding_side = "left"
NEW = 3
GREEDY = {"max_new_tokens": NEW, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}


def _apart(block):
    return [
        (getattr(block.self_attn, name), lambda out: out.unflatten(-1, (-1, 8)))
        for name in ("k_proj", "v_proj")
    ]


def _phi3(block):
    return [
        (block.self_attn.qkv_proj, lambda out, at=at: out.unflatten(-1, (8, 8))[:, at : at + 2])
        for at in (4, 6)
    ]


def _neox(block):
    fused = block.attention.query_key_value
    return [(fused, lambda out, at=at: out.unflatten(-1, (4, 3, 8))[:, :, at]) for at in (1, 2)]


def _gpt2(block):
    return [(block.attn.c_attn, lambda out, at=at: out.unflatten(-1, (3, 4, 8))[:, at]) for at in (1, 2)]


# For a block: the modules that give its keys and its values, each with a view of those as [token, kv_head, d_head].
VIEWS = {"llama": _apart, "qwen3": _apart, "gemma2": _apart, "phi3": _phi3, "neox": _neox, "gpt2": _gpt2}


def by_hand(network, views, change, ids, positions):
    """The logits of one whole pass, with each of these positions' keys and values changed."""

    def add(view, amounts, _module, _args, output):
        output = output.clone()
        heads = view(output[0])
        own = heads[positions]
        heads[positions] = own + amounts * own.pow(2).mean(-1, keepdim=True).sqrt()
        return output

    blocks = next(one for one in network.modules() if isinstance(one, torch.nn.ModuleList))
    attending = [block for block in blocks if not hasattr(block, "conv")]
    with ExitStack() as hooks:
        for block, both in zip(attending, change, strict=True):
            for (module, view), amounts in zip(views(block), both, strict=True):
                hooks.enter_context(module.register_forward_hook(functools.partial(add, view, amounts)))
        return network(torch.tensor([ids])).logits[0]


@torch.no_grad()
def loop(network, views, change, prompt, new=NEW):
    """Greedy tokens after an encoded prompt, and their logits."""
    ids = prompt.tokens.tolist()
    logits = []
    for _ in range(new):
        logits.append(by_hand(network, views, change, ids, prompt.spans["instruction"].indices)[-1])
        ids.append(int(logits[-1].argmax()))
    return ids[-new:], torch.stack(logits)


def chat(question, before=""):
    messages = [{"role": "system", "content": before + RULE}, {"role": "user", "content": question}]
    return il.Chat(messages, instruction=RULE)


CHATS = [chat(QUESTIONS[0]), chat(QUESTIONS[1], "be brief please\n"), chat(QUESTIONS[2], "now ")]


def random_boost(model, prompt=CHATS[0], **fields):
    blank = il.KVBoost._blank(adapter_of(model), [il.encode(model, prompt).spans], "instruction")
    change = torch.randn(blank.change.shape, generator=torch.Generator().manual_seed(0))
    return dataclasses.replace(blank, change=change, instruction=RULE, **fields)


def batch_of(chats):
    texts = [
        TOKENIZER.apply_chat_template(list(one.messages), tokenize=False, add_generation_prompt=True)
        for one in chats
    ]
    return TOKENIZER(texts, padding=True, add_special_tokens=False, return_tensors="pt")


def close(found, expected):
    torch.testing.assert_close(found, expected, atol=2e-4, rtol=0)


@pytest.fixture(scope="module")
def plain(folder):
    # Only eager attention applies Gemma 2's soft cap.
    kernels = {"gemma2": "eager"}
    return functools.cache(
        lambda family: hf.AutoModelForCausalLM.from_pretrained(
            folder(family), attn_implementation=kernels.get(family)
        )
    )


@pytest.mark.parametrize("family", VIEWS)
def test_it_equals_a_hand_written_loop_wherever_the_rule_stands(family, plain, shared):
    network = plain(family)
    lens = il.Lens(network, tokenizer=TOKENIZER)
    boost = random_boost(lens)
    prompts = [il.encode(lens, one) for one in CHATS]
    assert len({prompt.spans["instruction"].indices[0] for prompt in prompts}) == 3
    tokens, logits = zip(
        *(loop(network, VIEWS[family], boost.change, prompt) for prompt in prompts), strict=True
    )
    _, unsteered = loop(network, VIEWS[family], 0 * boost.change, prompts[0], new=1)
    assert (logits[0][0] - unsteered[0]).abs().max() > 0.05

    expected = torch.stack(logits).log_softmax(-1).gather(-1, torch.tensor(tokens)[..., None])[..., 0]
    # With so little memory, the span is read in several chunks.
    for model, options in [(lens, {"memory_mb": 0.06}), (lens, {"fast": False}), (shared(family), {})]:
        found = il.log_prob(model, CHATS, list(tokens), steer=boost, **options)
        close(torch.stack([one.per_token for one in found]), expected)
    replies = il.generate(lens, CHATS, steer=boost, max_new_tokens=NEW)
    assert [reply.text for reply in replies] == TOKENIZER.batch_decode(tokens)

    with il.attach(network, TOKENIZER, boost):
        close(torch.stack(network.generate(**batch_of(CHATS), **GREEDY).logits, dim=1), torch.stack(logits))
    served = il.steered(network, TOKENIZER, boost)
    for options in ({}, {"use_cache": False}, {"prefill_chunk_size": 6}):
        close(torch.cat(served.generate(**batch_of(CHATS[:1]), **GREEDY, **options).logits), logits[0])


@pytest.mark.model
def test_a_change_of_zero_alters_no_logit_and_the_paths_agree_on_any_other(model):
    boost = random_boost(model)
    zero = dataclasses.replace(boost, change=0 * boost.change)
    prompt = il.encode(model, CHATS[1])
    with zero.apply(model, prompt):
        found = model(prompt.tokens[None])
    assert torch.equal(found, model(prompt.tokens[None]))
    clean, unchanged, fast, hooked = (
        il.log_prob(model, prompt, " red blue", **options)[0].per_token
        for options in ({}, {"steer": zero}, {"steer": boost}, {"steer": boost, "fast": False})
    )
    torch.testing.assert_close(unchanged, clean, atol=1e-5, rtol=0)
    close(fast, hooked)
    assert (fast - clean).abs().max() > 0.01


@pytest.mark.parametrize("memory_mb", [None, 0.03])
def test_gradients_equal_those_of_the_hand_written_pass(plain, memory_mb):
    network = plain("qwen3")
    lens = il.Lens(network, tokenizer=TOKENIZER)
    boost = random_boost(lens)
    prompts = [il.encode(lens, chat(question)) for question in QUESTIONS]  # They share the rule's keys.
    reply = torch.tensor(TOKENIZER.encode(" red blue", add_special_tokens=False))
    change = (0.3 * boost.change).requires_grad_()
    with running(lens, memory_mb=memory_mb) as engine, torch.enable_grad():
        edits = boost._edits_with(change, engine.model, [prompt.spans for prompt in prompts])
        logits = reply_logits(engine, [(prompt, reply) for prompt in prompts], edits)
        [found] = torch.autograd.grad(sum(one.log_softmax(-1)[[0, 1], reply].sum() for one in logits), change)
    loss = 0
    for prompt in prompts:
        ids = [*prompt.tokens.tolist(), int(reply[0])]
        logits = by_hand(network, _apart, change, ids, prompt.spans["instruction"].indices)
        loss += logits[-2:].log_softmax(-1)[[0, 1], reply].sum()
    [expected] = torch.autograd.grad(loss, change)
    assert expected.abs().amax(dim=(2, 3, 4)).min() > 1e-3
    close(found, expected)


def test_a_hybrid_is_changed_in_its_attention_layers(tmp_path):
    network = families.plain(families.save("lfm2", tmp_path))
    lens = il.Lens(network, tokenizer=TOKENIZER)
    boost = random_boost(lens)
    assert boost.attention_layers == [1, 3]
    tokens, logits = loop(network, _apart, boost.change, il.encode(lens, CHATS[1]))
    [found] = il.log_prob(lens, CHATS[1], [tokens], steer=boost)
    close(found.per_token, logits.log_softmax(-1)[range(NEW), tokens])
    served = il.steered(network, TOKENIZER, boost)
    close(torch.cat(served.generate(**batch_of(CHATS[1:2]), **GREEDY).logits), logits)


@pytest.mark.parametrize("family", ["deepseek_v3", "codegen"])
def test_latent_attention_and_an_unknown_order_of_columns_are_refused(family, llama, tmp_path):
    network = families.plain(families.save(family, tmp_path))
    with pytest.raises(il.ModelError, match="no projection gives those of each head"):
        il.attach(network, TOKENIZER, random_boost(llama))
