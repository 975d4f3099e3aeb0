"""`il.steered`, against uncached loops on eager attention with a bias in every softmax."""

import asyncio
import copy
import gc
import multiprocessing.pool
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from types import MethodType

import families
import pytest
import tiny
import torch
import transformers as hf
from test_attach import BOOST, GREEDY, RULE, TEXTS, batch_of, close, generated, greedy, last_logits
from test_attach import eager as eager
from test_attach import plain as plain
from test_attach import tokenizer as tokenizer
from test_attach_blocks import WAIT, state

import instrlens as il


def steered(model, method=BOOST):
    return il.steered(model, tiny.tokenizer(), method, instruction=RULE)


def logits_of(model):
    with torch.no_grad():
        return model(**batch_of(tiny.tokenizer(), TEXTS[:1])).logits[0, -1]


def test_it_shares_every_weight_and_leaves_the_original_untouched(plain, eager):
    before = state(plain)
    served = steered(plain)
    assert type(served) is type(plain) and not set(served.modules()) & set(plain.modules())
    for tensors in ("parameters", "buffers"):
        assert list(map(id, getattr(served, tensors)())) == list(map(id, getattr(plain, tensors)()))
    served.generation_config.max_new_tokens = 3
    served.train()
    assert state(plain) == before and plain.generation_config.max_new_tokens is None and not plain.training
    close(logits_of(served), last_logits(eager, TEXTS[0]))
    close(logits_of(plain), last_logits(eager, TEXTS[0], bias=0))


def test_it_is_freed_when_nothing_holds_it(plain):
    served = steered(plain)
    generated(served, tiny.tokenizer(), TEXTS[:1])
    alive = weakref.ref(served.model.layers[0])
    del served
    gc.collect()
    assert alive() is None


def in_threads(work, jobs):
    found = [None] * len(jobs)
    threads = [
        threading.Thread(target=lambda at=at: found.__setitem__(at, work(jobs[at])))
        for at in range(len(jobs))
    ]
    for step in (threading.Thread.start, threading.Thread.join):
        list(map(step, threads))
    return found


def in_an_executor(work, jobs):
    with ThreadPoolExecutor(4) as pool:
        return list(pool.map(work, jobs))


def in_a_pool(work, jobs):
    with multiprocessing.pool.ThreadPool(4) as pool:
        return pool.map(work, jobs, chunksize=1)


def in_tasks(work, jobs):
    async def main():
        return await asyncio.gather(*(asyncio.to_thread(work, job) for job in jobs))

    return asyncio.run(main())


@pytest.mark.parametrize("run", [in_threads, in_an_executor, in_a_pool, in_tasks])
def test_steered_attached_and_unsteered_work_share_the_weights_at_once(plain, eager, run):
    models = {0: plain, 3.0: steered(plain), -3.0: steered(plain, il.InstABoost(-3.0))}
    attached = steered(plain, il.InstABoost(0.0))

    def work(job):
        bias, text = job
        if bias in models:
            return generated(models[bias], tiny.tokenizer(), [text])[0]
        with il.attach(attached, tiny.tokenizer(), il.InstABoost(bias), instruction=RULE):
            return generated(attached, tiny.tokenizer(), [text])[0]

    jobs = [(bias, text) for text in TEXTS for bias in (0, 3.0, 1.5, -3.0, 6.0)]
    wanted = [greedy(eager, text, bias) for bias, text in jobs]
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-4)
    try:
        assert run(work, jobs) == wanted
    finally:
        sys.setswitchinterval(interval)


def test_a_streamer_and_a_lazy_pipeline(plain, eager, tokenizer):
    served, wanted = steered(plain), greedy(eager, TEXTS[0])
    streamer = hf.TextIteratorStreamer(tokenizer, skip_prompt=True, timeout=WAIT)
    options = {**batch_of(tokenizer, TEXTS[:1]), **GREEDY, "streamer": streamer}
    threading.Thread(target=served.generate, kwargs=options).start()
    assert "".join(streamer) == tokenizer.decode(wanted)
    pipeline = hf.pipeline("text-generation", served, tokenizer=tokenizer, device="cpu")
    results = pipeline((text for text in TEXTS[:1] * 3), return_tensors=True, **GREEDY)
    assert [one[0]["generated_token_ids"][-5:] for one in results] == [wanted] * 3


def test_lm_eval_scores_and_generates_with_it(plain, eager, tokenizer):
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM

    model = HFLM(steered(plain), tokenizer=tokenizer, batch_size=2)
    scored = model.loglikelihood([Instance("loglikelihood", {}, (text, " red"), 0) for text in TEXTS])
    [red] = tokenizer.encode(" red")
    wanted = [last_logits(eager, text).log_softmax(dim=-1)[red] for text in TEXTS]
    close(torch.tensor([score for score, _ in scored]), torch.stack(wanted))
    options = {"until": ["\0"], "max_gen_toks": 5}
    replies = model.generate_until([Instance("generate_until", {}, (text, options), 0) for text in TEXTS])
    assert replies == [tokenizer.decode(greedy(eager, text)) for text in TEXTS]


def test_generate_tells_it_the_prompt(plain, tokenizer):
    served = steered(plain, il.PASTA(None, alpha=0.05))
    batch = batch_of(tokenizer, TEXTS[:1])
    new = []
    for _ in range(5):
        tokens = torch.tensor([*batch["input_ids"][0], *new])
        mask = torch.full((len(tokens),) * 2, -1e9).triu(1)
        mask[:, [0, 1, 2, 5]] += torch.tensor(0.05).log()
        new.append(int(plain(tokens[None], attention_mask=mask[None, None]).logits[0, -1].argmax()))
    for options in ({}, {"prefill_chunk_size": 2}, {"use_cache": False}, {"cache_implementation": "static"}):
        assert served.generate(batch["input_ids"], **GREEDY, **options)[0, -5:].tolist() == new


def test_a_cache_stays_with_its_model(plain, tokenizer):
    models = plain, steered(plain), steered(plain, il.InstABoost(1.0))
    for first, second in ((0, 1), (1, 0), (1, 2)):
        cache = models[first](**batch_of(tokenizer, TEXTS[:1])).past_key_values
        with pytest.raises(il.InputError, match="empty cache"):
            models[second](torch.tensor([[50]]), past_key_values=cache)


def test_it_keeps_the_users_hooks_and_its_own_steering_but_no_open_block(plain, eager, tokenizer):
    plain.lm_head.register_forward_hook(lambda _module, _args, logits: 2 * logits)
    with il.attach(plain, tokenizer, il.InstABoost(5.0), instruction=RULE):
        logits_of(plain)
        once = steered(plain, il.InstABoost(1.0))
        close(logits_of(once), 2 * last_logits(eager, TEXTS[0], bias=1.0))
    twice = steered(once, il.InstABoost(2.0))
    assert generated(twice, tokenizer) == [greedy(eager, text) for text in TEXTS]
    close(logits_of(once), 2 * last_logits(eager, TEXTS[0], bias=1.0))


def test_offloaded_layers_run_on_the_copy(folder, eager, tmp_path):
    places = dict.fromkeys(["model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"], "cpu")
    places |= {f"model.layers.{layer}": "disk" if layer % 2 else "cpu" for layer in range(tiny.LAYERS)}
    model = families.plain(folder("llama"), device_map=places, offload_folder=tmp_path)
    close(logits_of(steered(model)), last_logits(eager, TEXTS[0]))
    close(logits_of(model), last_logits(eager, TEXTS[0], bias=0))


def test_a_lora_stays_a_peft_model(plain, eager, tokenizer):
    import peft

    def adapted(model):
        torch.manual_seed(0)
        config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj"], init_lora_weights=False)
        return peft.get_peft_model(model, config).eval()

    served = steered(adapted(plain))
    merged = adapted(eager).merge_and_unload()
    assert isinstance(served, peft.PeftModel)
    assert generated(served, tokenizer) == [greedy(merged, text) for text in TEXTS]


@pytest.mark.parametrize("what", ["the model", "its forward", "the copy"])
def test_compiling_skips_no_steering(plain, eager, what):
    if what == "its forward":
        plain.forward = torch.compile(plain.forward, backend="eager")
    served = steered(torch.compile(plain, backend="eager") if what == "the model" else plain)
    served = torch.compile(served, backend="eager") if what == "the copy" else served
    close(logits_of(served), last_logits(eager, TEXTS[0]))


def test_a_forward_that_is_tied_to_the_original_is_refused(plain):
    forward = plain.model.layers[1].forward
    plain.model.layers[1].forward = lambda *args, **kwargs: forward(*args, **kwargs)
    with pytest.raises(il.ModelError, match=r"replaced.*il\.attach"):
        steered(plain)


def test_ctrl_c_in_the_copy_leaves_the_original_unsteered(plain, eager):
    def interrupt(*_):
        raise KeyboardInterrupt

    served, unsteered = steered(plain), last_logits(eager, TEXTS[0], bias=0)
    hook = served.model.layers[2].self_attn.q_proj.register_forward_hook(interrupt)
    with hook, pytest.raises(KeyboardInterrupt):
        logits_of(served)
    close(logits_of(plain), unsteered)
    close(logits_of(served), last_logits(eager, TEXTS[0]))


@pytest.mark.parametrize("kernel", ["sdpa", "eager"])
def test_attention_that_attends_twice_is_steered_twice(tmp_path, kernel):
    model = families.plain(families.save("diffllama", tmp_path), attn_implementation=kernel)
    tokens = batch_of(tiny.tokenizer(), TEXTS[:1])["input_ids"]
    mask = torch.full((6, 6), -1e9).triu(1) + 3.0 * torch.tensor([0, 0, 0, 1, 1, 0])
    close(logits_of(steered(model)), model(tokens, attention_mask=mask[None, None]).logits[0, -1])


@pytest.mark.filterwarnings("ignore:This table")
def test_a_check_of_changed_weights_leaves_its_pass_steered(plain, eager):
    served = steered(plain, il.HeadBoost(torch.full((4, 4), 3.0), fingerprint=[0.0]))
    plain.lm_head.weight.detach().add_(0)
    close(logits_of(served), last_logits(eager, TEXTS[0]))


def test_prompts_may_be_written_into_one_tensor(plain, eager, tokenizer):
    served, tokens = steered(plain), torch.zeros(1, 6, dtype=torch.long)
    for text in ("be brief and say red now", "say red and now be brief"):
        tokens[0] = torch.tensor(tokenizer.encode(text))
        assert served.generate(tokens, **GREEDY)[0, -5:].tolist() == greedy(eager, text)


@pytest.mark.parametrize("name", ["generate", "forward"])
def test_a_method_that_wraps_the_originals_is_refused(plain, name):
    before = getattr(plain, name)
    setattr(plain, name, MethodType(lambda _self, *args, **kwargs: before(*args, **kwargs), plain))
    with pytest.raises(il.ModelError, match="replaced"):
        steered(plain)


def test_a_lora_that_one_model_merges_acts_once_in_the_other(plain, eager):
    import peft

    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj"], init_lora_weights=False)
    adapted = peft.get_peft_model(plain, config).eval()
    before = logits_of(adapted)
    steered(adapted).merge_and_unload()
    close(logits_of(adapted), before)


def test_its_own_reply_is_scored_as_any_other_prompt(plain, tokenizer):
    method = il.PASTA(None, alpha=0.05)
    served = steered(plain, method)
    output = served.generate(**batch_of(tokenizer, TEXTS[:1]), **GREEDY)
    close(served(output).logits, steered(plain, method)(output).logits)


def test_a_copy_of_it_is_refused_with_the_way_to_get_one(plain):
    with pytest.raises(il.InputError, match="Copy the original"):
        copy.deepcopy(steered(plain))
