"""`KVBoost`, against a hand-written loop over plain transformers."""

import dataclasses
import functools
from contextlib import ExitStack
from pathlib import Path

import families
import pytest
import tiny
import torch
import transformers as hf

import instrlens as il
from instrlens.engine import KVChange, adapter_of, running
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
        return network(torch.tensor([ids], device=network.device)).logits[0]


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


@pytest.mark.parametrize(
    ("fitted", "entries"),
    [
        (["p", "ick", " the", " first", " color"], [1, 2, 3, 4]),
        ([" pick", " the", " first", " col", "or", ".\n"], [0, 1, 2, 5]),
        (["pick", " first", " color"], [0, None, 1, 2]),
    ],
)
def test_a_rule_that_is_split_otherwise_is_lined_up_with_the_fitted_tokens(plain, fitted, entries):
    network = plain("llama")
    boost = il.KVBoost(torch.randn(tiny.LAYERS, 2, len(fitted), 2, 8), fitted, instruction=RULE)
    change = torch.stack(
        [0 * boost.change[:, :, 0] if at is None else boost.change[:, :, at] for at in entries], 2
    )
    lens = il.Lens(network, tokenizer=TOKENIZER)
    tokens, logits = loop(network, _apart, change, il.encode(lens, CHATS[0]), new=1)
    close(il.log_prob(lens, CHATS[0], [tokens], steer=boost)[0].per_token, logits.log_softmax(-1)[0, tokens])
    with il.attach(network, TOKENIZER, boost), torch.no_grad():
        close(network(**batch_of(CHATS[:1])).logits[:, -1], logits)


def test_rows_share_their_start_only_while_its_tokens_stand_for_the_same(llama):
    boost = il.KVBoost(torch.randn(tiny.LAYERS, 2, 4, 2, 8), ["red", " red", " red", " owl"])
    texts = ["[INSTR]red red red owl[/INSTR] say", "[INSTR]red red owl[/INSTR] say"]
    together = il.log_prob(llama, texts, " cat", steer=boost, chat=False)
    for text, found in zip(texts, together, strict=True):
        close(found.per_token, il.log_prob(llama, text, " cat", steer=boost, chat=False)[0].per_token)


def test_a_decoding_step_changes_nothing_and_any_kernel_will_do(folder, plain, monkeypatch):
    hf.AttentionInterface.register("own", hf.AttentionInterface()["sdpa"])
    hf.AttentionMaskInterface.register("own", hf.AttentionMaskInterface()["sdpa"])
    network = hf.AutoModelForCausalLM.from_pretrained(folder("llama"), attn_implementation="own")
    lens = il.Lens(plain("llama"), tokenizer=TOKENIZER)
    boost = random_boost(lens)
    widths = []
    edit = KVChange.__call__
    monkeypatch.setattr(KVChange, "__call__", lambda *args: widths.append(args[1].shape[1]) or edit(*args))
    found = il.steered(network, TOKENIZER, boost).generate(**batch_of(CHATS[:1]), **GREEDY)
    il.generate(lens, CHATS[0], steer=boost, max_new_tokens=NEW)
    prompt = il.encode(lens, CHATS[0])
    close(torch.cat(found.logits), loop(plain("llama"), _apart, boost.change, prompt)[1])
    assert widths == [len(prompt.tokens)] * (2 * 2 * tiny.LAYERS)


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_its_hooks_are_gone_after_the_prompt_even_if_that_pass_fails(plain, error):
    network = plain("llama")
    served = il.steered(network, TOKENIZER, random_boost(il.Lens(network, tokenizer=TOKENIZER)))
    expected = served.generate(**batch_of(CHATS[:1]), **GREEDY).logits

    def fail(*_):
        raise error

    with served.model.layers[2].mlp.register_forward_hook(fail), pytest.raises(error):
        served.generate(**batch_of(CHATS[:1]), **GREEDY)
    for block in served.model.layers[1:-1]:
        assert not any(module._forward_hooks or module._forward_pre_hooks for module in block.modules())
    assert torch.equal(
        torch.cat(served.generate(**batch_of(CHATS[:1]), **GREEDY).logits), torch.cat(expected)
    )


def test_a_row_without_the_rule_is_left_alone_and_layers_can_be_chosen(plain):
    network = plain("llama")
    lens = il.Lens(network, tokenizer=TOKENIZER)
    boost = random_boost(lens, layers=[1, 3])
    batch = batch_of([CHATS[0], il.Chat([{"role": "user", "content": "owl"}])])
    with torch.no_grad():
        found = il.steered(network, TOKENIZER, boost, allow_missing=True)(**batch).logits[:, -1]
        close(found[1], network(**batch).logits[1, -1])
    change = boost.change * torch.tensor([0, 1, 0, 1]).view(-1, 1, 1, 1, 1)
    close(found[:1], loop(network, _apart, change, il.encode(lens, CHATS[0]), new=1)[1])


def test_its_file_steers_in_the_command_and_in_the_widget(llama, folder, command, tmp_path):
    boost = random_boost(llama)
    path = tmp_path / "kv.safetensors"
    boost.save(path)
    opened = il.load_method(path)
    assert torch.equal(opened.change, boost.change) and (opened.tokens, opened.instruction) == (
        boost.tokens,
        RULE,
    )
    prompt = f"[INSTR]{RULE}[/INSTR] red cat"
    steered, unsteered = (
        il.generate(llama, prompt, steer=one, max_new_tokens=NEW)[0].text for one in (boost, None)
    )
    status, shown, _ = command(
        "generate", "--model", folder("llama"), "--prompt", prompt, "--method", path, "--max-new-tokens", NEW
    )
    assert status == 0 and steered.strip() in shown and steered != unsteered
    view = il.explore(llama, prompt, steer=path, max_new_tokens=NEW)
    view.wait()
    view.close()
    assert "".join(view._replies["steered"]["pieces"]) == steered


def test_a_saved_one_opens():
    boost = il.load_method(Path(__file__).parent / "saved" / "method-4-kv.safetensors")
    assert (boost.tokens, boost.instruction) == (("Be", " brief"), "Be brief")
    assert torch.equal(boost.change, torch.arange(24.0).view(1, 2, 2, 2, 3))
    assert boost.plot().data[0].z[1] == pytest.approx([float(boost.change[0, :, 1].square().mean().sqrt())])


def test_misuse_is_refused(llama, shared):
    boost = random_boost(llama)
    with pytest.raises(il.InputError, match="was fitted for 'pick the first color'"):
        il.generate(llama, "[INSTR]say red[/INSTR] owl", steer=boost)
    with pytest.raises(il.InputError, match=r"4 layers of 2 key-value heads, 8 wide, and .* has 4 of 4"):
        il.generate(shared("gpt2"), CHATS[0], steer=boost)
    with pytest.raises(il.InputError, match="is for 4 tokens, and the span has 2"):
        boost.apply(llama, il.SpanMask.from_indices([1, 2], 9))
    for fields, message in [
        ({"heads": [0]}, "takes no heads="),
        ({"tokens": ["one"]}, "a text for each"),
        ({"change": boost.change[:, 0]}, "finite tensor"),
        ({"change": boost.change / 0}, "finite tensor"),
    ]:
        with pytest.raises(il.InputError, match=message):
            dataclasses.replace(boost, **fields)
