"""Whose passes a `with` block steers, and what becomes of work that outlives it."""

import asyncio
import contextvars
import copy
import multiprocessing.pool
import pickle
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import families
import pytest
import tiny
import torch
import transformers as hf
from test_attach import BOOST, GREEDY, RULE, TEXTS, batch_of, close, generated, greedy, last_logits
from test_attach import eager as eager
from test_attach import plain as plain
from test_attach import tokenizer as tokenizer
from torch.utils.checkpoint import checkpoint

import instrlens as il
from instrlens.models import blocks

WAIT = 120


@pytest.fixture
def steered(plain, tokenizer):
    return il.attach(plain, tokenizer, BOOST, instruction=RULE)


@pytest.fixture
def reply(plain):
    """The model's reply to the first text, in whatever thread."""
    batch = batch_of(tiny.tokenizer(), TEXTS[:1])
    return lambda **options: plain.generate(**batch, **GREEDY, **options)[
        0, -GREEDY["max_new_tokens"] :
    ].tolist()


@pytest.fixture
def expected(eager):
    """The steered reply, then the unsteered one."""
    both = greedy(eager, TEXTS[0]), greedy(eager, TEXTS[0], 0)
    assert both[0] != both[1]
    return both


def state(model):
    ours = [
        (id(vars(m).get("config")), len(m._forward_hooks), len(m._forward_pre_hooks)) for m in model.modules()
    ]
    return ours, threading.Thread.start, ThreadPoolExecutor.submit, hf.GenerationMixin.generate


@pytest.mark.filterwarnings("ignore:This table")
def test_threads_that_attach_at_once_each_get_their_own_result(folder, eager):
    biases = [3.0, -3.0, 1.5, 6.0]
    wanted = [greedy(eager, TEXTS[0], bias) for bias in biases]
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        for _ in range(3):
            model = families.plain(folder("llama"))
            model.model.norm.register_forward_hook(lambda *_: None)  # The user's own.
            before = state(model)

            def run(bias, model=model):
                table = il.HeadBoost(torch.full((4, 4), bias), fingerprint=[0.0])
                found = []
                for _ in range(3):
                    model.lm_head.weight.detach().add_(0)  # So that the weights are checked each time.
                    with il.attach(model, (own := tiny.tokenizer()), table, instruction=RULE):
                        found += generated(model, own, TEXTS[:1])
                return found

            with ThreadPoolExecutor(4) as pool:
                assert list(pool.map(run, biases)) == [[one] * 3 for one in wanted]
            assert state(model) == before
    finally:
        sys.setswitchinterval(interval)


def test_only_threads_and_jobs_that_start_inside_a_block_are_steered(steered, reply, expected):
    opened, found = threading.Event(), {}

    def run(name):
        thread = threading.Thread(target=lambda: found.update({name: reply()}))
        thread.start()
        thread.join()

    def server():
        opened.wait(WAIT)
        found["older"] = reply()
        run("started by another")
        found["another's job"] = pool.submit(reply).result()

    with ThreadPoolExecutor(1) as pool:
        unrelated = threading.Thread(target=server)
        unrelated.start()
        with steered:
            found["job"] = pool.submit(reply).result()
            run("inside")
            opened.set()
            unrelated.join()
    assert [name for name in found if found[name] == expected[0]] == ["job", "inside"]
    assert list(found.values())[2:] == [expected[1]] * 3


def test_an_unrelated_coroutine_is_not_steered(steered, reply, expected):
    async def both():
        opened, done = asyncio.Event(), asyncio.Event()

        async def ours():
            with steered:
                opened.set()
                await done.wait()
                loop = asyncio.get_running_loop()
                return reply(), await asyncio.to_thread(reply), await loop.run_in_executor(None, reply)

        async def theirs():
            await opened.wait()
            found = reply(), await asyncio.to_thread(reply)
            done.set()
            return found

        return await asyncio.gather(ours(), theirs())

    assert asyncio.run(both()) == [(expected[0],) * 3, (expected[1],) * 2]


@pytest.mark.filterwarnings("error:The model didn't run")
@pytest.mark.parametrize("tokens_inside", [0, 2])
def test_a_streaming_thread_that_outlives_the_block_is_steered_throughout(
    plain, steered, reply, expected, tokens_inside
):
    before, reached, left, found = state(plain), threading.Event(), threading.Event(), []

    class Streamer:
        calls = 0

        def put(self, _):
            if self.calls == tokens_inside:
                reached.set()
                left.wait(WAIT)
            self.calls += 1

        def end(self):
            pass

    with steered:
        thread = threading.Thread(target=lambda: found.append(reply(streamer=Streamer())))
        thread.start()
        reached.wait(WAIT)
    meanwhile = reply()
    left.set()
    thread.join()
    assert (found[0], meanwhile) == expected and state(plain) == before


def test_a_task_that_outlives_the_block_is_steered(plain, steered, reply, expected):
    async def main():
        with steered:
            task = asyncio.create_task(asyncio.to_thread(reply))
        return await task, reply()

    before = state(plain)
    assert asyncio.run(main()) == expected and state(plain) == before


def test_generators_that_share_an_attachment_each_close_their_own_block(plain, steered, reply, expected):
    def stream():
        with steered:
            yield reply()
            yield reply()

    before, contexts, streams = (
        state(plain),
        [contextvars.Context(), contextvars.Context()],
        [stream(), stream()],
    )
    assert [context.run(next, one) for context, one in zip(contexts, streams, strict=True)] == [
        expected[0]
    ] * 2
    contextvars.Context().run(streams[0].close)
    assert contexts[1].run(list, streams[1]) == [expected[0]] and state(plain) == before


@pytest.mark.filterwarnings("error:The model didn't run")
@pytest.mark.parametrize("read_inside", [0, 1])
def test_a_lazy_pipeline_is_steered_throughout(plain, tokenizer, steered, expected, read_inside):
    pipeline = hf.pipeline("text-generation", plain, tokenizer=tokenizer, device="cpu")
    with steered:
        results = iter(pipeline((text for text in TEXTS[:1] * 3), return_tensors=True, **GREEDY))
        found = [next(results) for _ in range(read_inside)]
    found += [next(results) for _ in range(3 - read_inside)]
    assert [one[0]["generated_token_ids"][-5:] for one in found] == [expected[0]] * 3


@pytest.mark.parametrize(
    "clone", [lambda cache: cache, copy.deepcopy, lambda c: pickle.loads(pickle.dumps(c))]
)
def test_a_steered_cache_goes_on_only_under_its_attachment(plain, eager, tokenizer, steered, clone):
    with steered, torch.no_grad():
        cache = clone(plain(**batch_of(tokenizer, TEXTS[:1])).past_key_values)
    with pytest.raises(il.InputError, match="half steered"):
        plain(torch.tensor([[50]]), past_key_values=cache)
    with steered:
        close(
            plain(torch.tensor([[50]]), past_key_values=cache).logits[0, -1],
            last_logits(eager, TEXTS[0], [50]),
        )


def test_the_models_own_static_cache_is_of_use_after_the_block(steered, reply, expected):
    with steered:
        first = reply(cache_implementation="static")
    assert (first, reply(cache_implementation="static")) == expected


@pytest.mark.parametrize(
    ("change", "argument", "rows"),
    [
        ("reorder_cache", torch.tensor([1, 0]), [1, 0]),
        ("batch_select_indices", torch.tensor([1]), [1]),
        ("batch_repeat_interleave", 2, [0, 0, 1, 1]),
    ],
)
def test_spans_follow_the_rows_of_a_reordered_cache(plain, eager, tokenizer, steered, change, argument, rows):
    texts = ["be brief and say red now", "say red and now be brief"]
    with steered, torch.no_grad():
        cache = plain(**batch_of(tokenizer, texts)).past_key_values
        getattr(cache, change)(argument)
        found = plain(torch.full((len(rows), 1), 50), past_key_values=cache).logits[:, -1]
    close(found, torch.stack([last_logits(eager, texts[row], [50]) for row in rows]))


@pytest.mark.parametrize("method", [BOOST, il.PASTA(None, alpha=0.05)], ids=repr)
@pytest.mark.parametrize("options", [{"prompt_lookup_num_tokens": 4}, {"prefill_chunk_size": 3}], ids=str)
def test_prompt_lookup_and_chunks_give_the_uncached_tokens(plain, llama, tokenizer, method, options):
    text = "say red now be brief and say red"  # What lookup guesses first is a second copy of the rule.
    prompt = il.encode(llama, text, chat=False)
    prompt = il.Encoded(
        "", prompt.tokens[1:], {"instruction": il.SpanMask.from_indices([3, 4], 8)}, (), tokenizer
    )
    [wanted] = il.generate(llama, prompt, steer=method, max_new_tokens=5, fast=False)
    with il.attach(plain, tokenizer, method, instruction=RULE):
        output = plain.generate(**batch_of(tokenizer, [text]), **GREEDY | options | {"eos_token_id": 0})
    assert output[0, 8:13].tolist() == wanted.tokens.tolist()


def test_pasta_on_a_prompts_last_token_is_exact_in_generate_and_refused_by_hand(plain, tokenizer):
    batch = batch_of(tokenizer, TEXTS[:1])
    options = GREEDY | {"return_dict_in_generate": True, "output_logits": True}
    with il.attach(plain, tokenizer, il.PASTA(None, alpha=0.05), instruction=RULE), torch.no_grad():
        whole = plain(**batch).logits[:, -1]
        cache = plain(batch["input_ids"][:, :-1]).past_key_values
        with pytest.raises(il.InputError, match="could be either"):
            plain(batch["input_ids"][:, -1:], past_key_values=cache)
        close(plain.generate(**batch, **options, past_key_values=cache).logits[0], whole)


@pytest.mark.filterwarnings("ignore:The model didn't run")
def test_what_generate_cannot_steer_is_refused_before_any_work(plain, tokenizer, steered, reply):
    passes = []
    with steered, plain.model.layers[0].mlp.register_forward_pre_hook(lambda *_: passes.append(1)):
        with pytest.raises(il.InputError, match="generate_batch"):
            plain.generate_batch([tokenizer.encode(TEXTS[0])], hf.GenerationConfig(max_new_tokens=2))
        with pytest.raises(il.InputError, match="guidance_scale"):
            reply(guidance_scale=1.5)
    assert not passes


def test_a_users_copy_of_the_rule_is_not_steered(plain, llama, tokenizer):
    chat = [{"role": "system", "content": RULE}, {"role": "user", "content": "say be brief now"}]
    prompt = il.encode(llama, il.Chat(chat))
    with BOOST.apply(llama, prompt):
        wanted = llama(prompt.tokens[None])
    with il.attach(plain, tokenizer, BOOST, instruction=RULE):
        close(plain(prompt.tokens[None]).logits, wanted)


@pytest.mark.filterwarnings("ignore:The model didn't run")
@pytest.mark.parametrize("reentrant", [True, False])
def test_gradient_checkpointing_is_refused_where_a_backward_pass_may_follow(
    plain, eager, tokenizer, steered, reentrant
):
    tokens = batch_of(tokenizer, TEXTS[:1])["input_ids"]
    with steered, pytest.raises(il.InputError, match="checkpointing"):
        checkpoint(lambda _: plain(tokens).logits, torch.ones(1, requires_grad=True), use_reentrant=reentrant)
    plain.train().gradient_checkpointing_enable({"use_reentrant": reentrant})
    unsteered = plain(tokens, use_cache=False).logits.sum()
    with steered:
        for run in (unsteered.backward, lambda: plain(tokens, use_cache=False)):
            with pytest.raises(il.InputError, match="gradient_checkpointing_disable"):
                run()
        with torch.no_grad():
            close(plain(tokens, use_cache=False).logits[0, -1], last_logits(eager, TEXTS[0]))


def test_gradients_are_exact_without_checkpointing_even_after_the_block(plain, eager, tokenizer, steered):
    tokens = batch_of(tokenizer, TEXTS[:1])["input_ids"]
    with steered:
        loss = plain(tokens, labels=tokens).loss
    loss.backward()
    mask = torch.full((6, 6), -1e9).triu(1) + 3.0 * torch.tensor([0, 0, 0, 1, 1, 0])
    eager(tokens, labels=tokens, attention_mask=mask[None, None]).loss.backward()
    close(plain.model.embed_tokens.weight.grad, eager.model.embed_tokens.weight.grad)


def test_a_generator_keeps_its_block_in_whatever_thread_or_task_resumes_it(plain, steered, reply, expected):
    def stream():
        with steered:
            yield from (reply() for _ in range(3))

    async def streamed():
        with steered:
            for _ in range(3):
                yield await asyncio.to_thread(reply)

    async def main():
        first = stream()
        second = streamed()
        found = [await asyncio.to_thread(next, first, None) for _ in range(4)]
        return found + [await asyncio.ensure_future(anext(second, None)) for _ in range(4)]

    before = state(plain)
    assert asyncio.run(main()) == [*[expected[0]] * 3, None] * 2 and state(plain) == before


def test_each_task_holds_a_block_once(plain, steered, reply, expected, monkeypatch):
    async def late(steps):
        for _ in range(3 * steps):
            await asyncio.sleep(0)

    async def main():
        with steered:
            tasks = [asyncio.create_task(late(steps)) for steps in range(12)]
            reply()
        await asyncio.gather(*tasks)

    released = []
    release = blocks._release
    monkeypatch.setattr(blocks, "_release", lambda some: released.append(release(some)))
    before = state(plain)
    asyncio.run(main())
    assert len(released) == 13 and state(plain) == before


def test_a_librarys_daemon_thread_does_not_keep_a_block_open(plain, steered, reply, expected):
    before = state(plain)
    with steered:
        queue = multiprocessing.Queue()
        queue.put(reply())
        pool = multiprocessing.pool.ThreadPool(1)
        inside = pool.apply(reply)
    assert state(plain) == before and (inside, pool.apply(reply)) == expected
    pool.close()


@pytest.mark.filterwarnings("ignore:The model didn't run")
def test_a_threads_block_on_another_model_leaves_the_inherited_one(
    eager, tokenizer, steered, reply, expected
):
    def work():
        with il.attach(eager, tokenizer, BOOST, instruction=RULE):
            return reply()

    with steered, ThreadPoolExecutor(1) as pool:
        assert pool.submit(work).result() == expected[0]


def test_generate_may_be_bound_before_the_block(plain, tokenizer):
    bound = plain.generate
    with il.attach(plain, tokenizer, il.PASTA(None, alpha=0.05), instruction=RULE):
        found = bound(**batch_of(tokenizer), **GREEDY)
        assert found[:, -5:].tolist() == generated(plain, tokenizer, use_cache=False)


def test_apply_follows_a_reordered_cache_and_refuses_it_outside(plain, eager, tokenizer):
    texts = ["be brief and say red now", "say red and now be brief"]
    spans = [il.SpanMask.from_indices(at, 6) for at in ([0, 1], [4, 5])]
    lens = il.Lens(plain, tokenizer=tokenizer)
    with BOOST.apply(lens, spans), torch.no_grad():
        cache = plain(**batch_of(tokenizer, texts)).past_key_values
    cache.reorder_cache(torch.tensor([1, 0]))
    with pytest.raises(il.InputError, match="half steered"):
        plain(torch.full((2, 1), 50), past_key_values=cache)
    with BOOST.apply(lens, spans):
        found = plain(torch.full((2, 1), 50), past_key_values=cache).logits[:, -1]
    close(found, torch.stack([last_logits(eager, text, [50]) for text in texts[::-1]]))
