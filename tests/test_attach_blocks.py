"""Whose passes a `with` block steers, and what becomes of work that outlives it."""

import asyncio
import concurrent.futures
import contextvars
import copy
import multiprocessing.pool
import pickle
import re
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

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
    return [
        (id(vars(m).get("config")), sorted(vars(m)), len(m._forward_hooks), len(m._forward_pre_hooks))
        for m in model.modules()
    ]


class Pause:
    """Stops another thread at its `at`-th call, as a streamer or as a hook, until this one says `go`."""

    def __init__(self, at=0):
        self.at, self.calls, self.reached, self.go = at, 0, threading.Event(), threading.Event()

    def put(self, *_):
        self.calls += 1
        if self.calls == self.at + 1:
            self.reached.set()
            self.go.wait(WAIT)

    def end(self):
        pass


def test_no_library_is_changed_inside_a_block(plain, tokenizer, steered, reply):
    def libraries():
        names = [name for name in sys.modules if name.startswith("transformers.")]
        modules = [threading, concurrent.futures, concurrent.futures.thread, *map(sys.modules.get, names)]
        classes = [one for module in modules for one in vars(module).values() if isinstance(one, type)]
        return {(owner, name): value for owner in modules + classes for name, value in vars(owner).items()}

    pipeline = hf.pipeline("text-generation", plain, tokenizer=tokenizer, device="cpu")
    pipeline(TEXTS[0], **GREEDY)
    before = libraries()
    served = il.steered(plain, tokenizer, BOOST, instruction=RULE)
    with steered:
        reply()
        pipeline(TEXTS[0], **GREEDY)
        generated(served, tokenizer)
        inside = libraries()
    assert (threading.Thread, "start") in before and (hf.GenerationMixin, "generate") in before
    assert [key for key in before if inside[key] is not before[key]] == []


def test_the_package_reads_no_frames():
    reading = re.compile(r"_getframe|currentframe|walk_stack|inspect\.stack|f_back|f_locals|gc\.get_")
    assert [file for file in Path(il.__file__).parent.rglob("*.py") if reading.search(file.read_text())] == []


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


@pytest.mark.parametrize("kind", [ThreadPoolExecutor, multiprocessing.pool.ThreadPool])
def test_any_worker_is_steered_while_a_block_is_open_and_no_longer(plain, steered, reply, expected, kind):
    def ask(pool):
        return next(iter(pool.map(lambda _: reply(), [0])))

    before = state(plain)
    with kind(1) as older:
        assert ask(older) == expected[1]
        with steered:
            newer = kind(1)
            inside = ask(older), ask(newer)
        with newer:
            assert (inside, (ask(older), ask(newer))) == ((expected[0],) * 2, (expected[1],) * 2)
    assert state(plain) == before


def test_a_task_gets_its_own_block_and_one_with_none_gets_the_open_one(plain, eager, tokenizer, reply):
    async def main():
        turns = {name: asyncio.Event() for name in ("first", "alone", "second", "done")}

        async def own(bias, after, then):
            await asyncio.sleep(0) if after is None else await turns[after].wait()
            with il.attach(plain, tokenizer, il.InstABoost(bias), instruction=RULE):
                turns[then].set()
                await turns["done"].wait()
                return reply(), await asyncio.to_thread(reply)

        async def outsider():
            await turns["first"].wait()
            found = reply(), await asyncio.get_running_loop().run_in_executor(None, reply)
            turns["alone"].set()
            await turns["second"].wait()
            with pytest.raises(il.InputError, match="Different `with` blocks"):
                reply()
            turns["done"].set()
            return found

        return await asyncio.gather(own(3.0, None, "first"), own(-3.0, "alone", "second"), outsider())

    assert asyncio.run(main()) == [(greedy(eager, TEXTS[0], bias),) * 2 for bias in (3.0, -3.0, 3.0)]


@pytest.mark.filterwarnings("ignore:The model didn't run")
@pytest.mark.parametrize("use_cache", [True, False])
@pytest.mark.parametrize("tokens_inside", [0, 2])
def test_a_reply_that_outlives_its_block_is_an_error(
    plain, steered, reply, expected, tokens_inside, use_cache
):
    before, pause = state(plain), Pause(tokens_inside)
    with ThreadPoolExecutor(1) as pool:
        with steered:
            job = pool.submit(reply, streamer=pause, use_cache=use_cache)
            pause.reached.wait(WAIT)
        meanwhile = reply()
        pause.go.set()
        with pytest.raises(il.InputError, match=r"il\.steered"):
            job.result()
    assert pause.calls == tokens_inside + 1  # No unsteered token was streamed.
    assert meanwhile == expected[1] and state(plain) == before


def test_generate_that_was_taken_inside_a_block_does_not_run_after_it(plain, tokenizer, steered):
    with pytest.warns(UserWarning, match="didn't run"), steered:
        target = plain.generate
    with pytest.raises(il.InputError, match="outlived"):
        target(**batch_of(tokenizer), **GREEDY)


@pytest.mark.filterwarnings("ignore:The model didn't run")
@pytest.mark.parametrize("use_cache", [True, False])
def test_a_reply_from_before_a_block_is_an_error(steered, reply, use_cache):
    pause = Pause(2)
    with ThreadPoolExecutor(1) as pool:
        job = pool.submit(reply, streamer=pause, use_cache=use_cache)
        pause.reached.wait(WAIT)
        with steered:
            pause.go.set()
            with pytest.raises(il.InputError, match=r"il\.steered"):
                job.result()


@pytest.mark.filterwarnings("ignore:The model didn't run")
@pytest.mark.parametrize("began_inside", [True, False])
def test_a_pass_keeps_the_blocks_that_it_began_with(plain, eager, tokenizer, steered, began_inside):
    pause = Pause()
    plain.model.layers[1].mlp.register_forward_pre_hook(pause.put)
    before = state(plain)

    def begin():
        job = pool.submit(plain, **batch_of(tokenizer, TEXTS[:1]))
        pause.reached.wait(WAIT)
        return job

    with ThreadPoolExecutor(1) as pool:
        job = None if began_inside else begin()
        with steered:
            job = job or begin()
            if not began_inside:
                pause.go.set()
                job.result()
        pause.go.set()
        close(job.result().logits[0, -1], last_logits(eager, TEXTS[0], bias=3.0 * began_inside))
    assert state(plain) == before


def test_ctrl_c_inside_a_block_leaves_later_passes_exact(plain, eager, tokenizer, steered):
    def interrupt(*_):
        raise KeyboardInterrupt

    batch, unsteered = batch_of(tokenizer, TEXTS[:1]), last_logits(eager, TEXTS[0], bias=0)
    with steered:
        with plain.model.layers[2].self_attn.q_proj.register_forward_hook(interrupt):
            for run in (plain, plain.generate, plain):
                with pytest.raises(KeyboardInterrupt):
                    run(**batch)
        close(eager(**batch).logits[0, -1], unsteered)
        found = plain(**batch).logits[0, -1]
    close(found, last_logits(eager, TEXTS[0]))


@pytest.mark.filterwarnings("ignore:The model didn't run")
def test_a_reply_is_refused_if_its_block_was_closed_meanwhile(steered, reply):
    pause = Pause(1)
    with ThreadPoolExecutor(1) as pool:
        with steered:
            job = pool.submit(reply, streamer=pause, use_cache=False)
            pause.reached.wait(WAIT)
        with steered, pytest.raises(il.InputError, match="outlived"):
            pause.go.set()
            job.result()


@pytest.mark.filterwarnings("ignore:The model didn't run")
def test_generate_from_before_the_block_needs_a_cache_in_another_thread(plain, tokenizer, steered):
    bound = plain.generate

    async def main():
        with steered:
            await asyncio.to_thread(bound, **batch_of(tokenizer), **GREEDY, use_cache=False)

    with pytest.raises(il.InputError, match="from before it"):
        asyncio.run(main())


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
    with steered:
        with pytest.raises(il.InputError, match="gradient_checkpointing_disable"):
            plain(tokens, use_cache=False)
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


@pytest.mark.filterwarnings("ignore:The model didn't run")
def test_a_threads_block_on_another_model_leaves_the_inherited_one(
    eager, tokenizer, steered, reply, expected
):
    def work():
        with il.attach(eager, tokenizer, BOOST, instruction=RULE):
            return reply()

    with steered, ThreadPoolExecutor(1) as pool:
        assert pool.submit(work).result() == expected[0]


def test_generate_may_be_bound_before_the_block(plain, tokenizer, steered, expected):
    bound = plain.generate
    with steered:
        for use_cache in (True, False):
            found = bound(**batch_of(tokenizer, TEXTS[:1]), **GREEDY, use_cache=use_cache)
            assert found[0, -5:].tolist() == expected[0]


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
