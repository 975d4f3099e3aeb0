"""The LoRA baseline, against a training loop on plain peft and transformers."""

import copy
import sys
import time
from itertools import count

import families
import peft
import pytest
import tiny
import torch
from test_compare import EXAMPLES, few_neutral_prompts, quality, task  # noqa: F401

import instrlens as il
from instrlens.evaluation import fitted_grids, neutral
from instrlens.fitting import lora, train_lora
from instrlens.tasks import Example

PROMPTS = [
    il.Prompt(instruction="be brief", context=text) for text in ("pick a color", "say", "name the sun")
]
REPLIES = ["red", "cat dog fox", "gold moon"]
SOLVED = [Example(prompt.context, reply=reply) for prompt, reply in zip(PROMPTS, REPLIES, strict=True)]
TOKENS = torch.tensor([[5, 40, 300, 7, 90]])
TOKENIZER = tiny.tokenizer()


def ids_of(text, instruction="be brief"):
    chat = [{"role": "user", "content": f"{instruction}\n\n{text}"}]
    return TOKENIZER.apply_chat_template(chat, add_generation_prompt=True, return_dict=False)


def by_peft(folder, steps, end=0, scale=1):
    """Each step is on all three replies, so their order doesn't matter."""
    base = families.plain(folder, attn_implementation="eager")
    transposed = base.config.model_type == "gpt2"
    config = peft.LoraConfig(r=8, lora_alpha=16, target_modules="all-linear", fan_in_fan_out=transposed)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = peft.get_peft_model(base, config).eval()
    learnt = [weight for weight in model.parameters() if weight.requires_grad]
    adam = torch.optim.Adam(learnt, lr=1e-3)
    rows = [(ids_of(one.request), [*TOKENIZER.encode(one.reply), end]) for one in SOLVED]
    width = max(len(prompt + reply) for prompt, reply in rows)
    tokens = torch.tensor([(prompt + reply + [0] * width)[:width] for prompt, reply in rows])
    labels = torch.tensor([([-100] * len(prompt) + reply + [-100] * width)[:width] for prompt, reply in rows])
    losses = []
    for _ in range(steps):
        adam.zero_grad()
        loss = model(input_ids=tokens, attention_mask=torch.ones_like(tokens), labels=labels).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(learnt, 1)
        adam.step()
        losses.append(loss.item())
    for layer in model.modules():
        if isinstance(layer, peft.tuners.lora.LoraLayer):
            layer.scale_layer(scale)
    return model.requires_grad_(False), losses, sum(weight.nbytes for weight in learnt)


def greedy(model, text, steps, stops):
    tokens = torch.tensor([ids_of(text)])
    options = {"do_sample": False, "eos_token_id": list(stops), "max_new_tokens": steps}
    output = model.generate(input_ids=tokens, attention_mask=torch.ones_like(tokens), **options)
    return TOKENIZER.decode(output[0, tokens.shape[1] :], skip_special_tokens=True)


def state(model):
    """All that training might change."""
    network = getattr(model, "original_model", model)
    modules = [
        (name, id(one), one.training, sorted(vars(one)), len(one._forward_hooks), len(one._forward_pre_hooks))
        for name, one in network.named_modules()
    ]
    weights = [(id(one), one.requires_grad, one.grad, one.tolist()) for one in network.parameters()]
    return modules, weights, copy.deepcopy(vars(network.config)), torch.get_rng_state().tolist()


@pytest.mark.model
@pytest.mark.parametrize(
    ("family", "options"), [("llama", {}), ("llama", {"memory_mb": 0.2}), ("gpt2", {})], ids=str
)
def test_training_equals_plain_peft(shared, folder, family, options):
    expected, losses, size = by_peft(folder(family), 4)
    found = train_lora(shared(family), PROMPTS, REPLIES, steps=4, **options)
    assert found.losses == pytest.approx(losses, abs=1e-3) and losses[-1] < losses[0] - 0.3
    assert found.n_bytes == size
    torch.testing.assert_close(found.model.model(TOKENS).logits, expected(TOKENS).logits, atol=2e-3, rtol=0)
    answers = il.generate(found.model, PROMPTS, max_new_tokens=4)
    assert [answer.text for answer in answers] == [greedy(expected, one.request, 4, [0, 3]) for one in SOLVED]
    assert answers[0].path == "fast"


def test_a_model_without_the_fast_path_trains_too(folder):
    model = il.Lens(families.plain(folder("bloom")), tokenizer=TOKENIZER)
    with pytest.warns(UserWarning, match="plain path"):
        found = train_lora(model, PROMPTS, REPLIES, steps=3)
    assert found.losses == pytest.approx(by_peft(folder("bloom"), 3)[1], abs=1e-3)


def test_a_router_of_experts_is_left_alone(tmp_path):
    model = il.Lens(families.plain(families.save("phimoe", tmp_path)), tokenizer=TOKENIZER)
    found = train_lora(model, PROMPTS, REPLIES, steps=1)
    assert found.weights and all("self_attn" in name for name in found.weights)


def test_it_stops_after_the_step_in_which_the_time_runs_out(llama, monkeypatch):
    clock = count()
    monkeypatch.setattr(lora, "time", type("Time", (), {"perf_counter": lambda: next(clock)}))
    found = train_lora(llama, PROMPTS, REPLIES, 2.5)
    assert (len(found.losses), found.seconds) == (3, 3)


@pytest.mark.parametrize("failure", [None, KeyboardInterrupt, ZeroDivisionError])
@pytest.mark.parametrize("bridged", [True, False])
def test_the_users_model_stays_as_it_was(llama, folder, monkeypatch, bridged, failure):
    network = llama if bridged else families.plain(folder("llama")).train()
    model = network if bridged else il.Lens(network, tokenizer=TOKENIZER)
    answer = il.generate(model, PROMPTS[0], max_new_tokens=4)[0].text
    before = state(network)
    step = torch.optim.Adam.step

    def watched(adam):
        step(adam)
        assert state(network) == before
        if failure:
            raise failure

    monkeypatch.setattr(torch.optim.Adam, "step", watched)
    if failure:
        with pytest.raises(failure):
            train_lora(model, PROMPTS, REPLIES, steps=1)
    else:
        trained = train_lora(model, PROMPTS, REPLIES, steps=1, learning_rate=0.1).model
        assert il.generate(trained, PROMPTS[0], max_new_tokens=4)[0].text != answer
        assert trained.model.lm_head.weight.data_ptr() in {
            weight.data_ptr() for weight in network.parameters()
        }
    assert state(network) == before and torch.is_grad_enabled()
    assert il.generate(model, PROMPTS[0], max_new_tokens=4)[0].text == answer


def test_compare_trains_on_the_tables_replies_for_the_tables_time(llama, folder, monkeypatch, tmp_path):
    calls = []

    def slow_fit(_model, prompts, replies, **_):
        time.sleep(0.05)
        calls.append(([prompt.text for prompt in prompts], replies))
        return il.HeadBoost(torch.ones(tiny.LAYERS, tiny.HEADS))

    def four_steps(model, prompts, replies, seconds, **options):
        calls.append(([prompt.text for prompt in prompts], replies))
        assert 0.05 <= seconds < 5
        return train_lora(model, prompts, replies, steps=4, **options)

    def run():
        options = {"methods": ["lora", "headboost"], "strengths": {"lora": [3], "headboost": [1]}}
        options |= {"judge": quality(), "checkpoint": tmp_path, "questions": {"say red": "red"}}
        return il.compare(llama, task(train=SOLVED), **options)

    monkeypatch.setattr(il.HeadBoost, "fit", slow_fit)
    monkeypatch.setattr(fitted_grids, "train_lora", four_steps)
    result = run()
    assert len(calls) == 2 and calls[0] == calls[1] and calls[0][1] == REPLIES

    expected, _, _ = by_peft(folder("llama"), 4, scale=3)
    test, alone = (result.outcomes["toy"][name].test for name in ("lora", "instruction"))
    texts = [greedy(expected, example.request, 3, [0, 3]) for example in EXAMPLES[6:]]
    assert [reply.text for reply in test.replies] == texts != [reply.text for reply in alone.replies]
    assert test.answers[0].text == greedy(expected, "say red", 64, [0, 3]) != alone.answers[0].text
    assert test.setting.startswith("3 replies, 4 steps in ")
    for request, found in zip(neutral.REQUESTS, test.divergences, strict=True):
        prompt = ids_of(request, neutral.INSTRUCTION)
        with expected.disable_adapter():
            tokens = expected.generate(input_ids=torch.tensor([prompt]), max_new_tokens=2, do_sample=False)
            before = expected(tokens).logits[0, -3:].log_softmax(-1)
        after = expected(tokens).logits[0, -3:].log_softmax(-1)
        assert found == pytest.approx((before.exp() * (before - after)).sum(-1).mean().item(), rel=0.01)

    monkeypatch.setattr("instrlens.scoring.evaluating.generate", None)
    run().save(tmp_path / "r.json")
    again = il.load_result(tmp_path / "r.json")
    assert len(calls) == 2 and again.to_frame().equals(result.to_frame()) and again.plot_strength().data
    with pytest.raises(il.InputError, match="train_lora"):
        again.best("lora")


def test_compare_runs_it_alone_and_tunes_its_scale(llama, monkeypatch):
    monkeypatch.setattr(fitted_grids, "QUICK_STEPS", 1)
    given = task(train=SOLVED, validation=EXAMPLES[:1], test=EXAMPLES[1:2], max_new_tokens=1)
    result = il.compare(llama, given, methods=["lora"], judge=quality(), quick=True)
    assert [trial.strength for trial in result.outcomes["toy"]["lora"].search.trials][:2] == [0.5, 1]
    assert result.costs()["divergence"][1] > 0
    with pytest.raises(il.InputError, match=r"il\.compare"):
        il.tune(llama, given, "lora")
    with pytest.raises(il.InputError, match="reply="):
        il.compare(llama, task(), methods=["lora"], judge=quality())


def test_a_model_whose_copy_would_differ_is_refused_before_any_work(build, folder, monkeypatch):
    def refused(model, message):
        with pytest.raises(il.InstrlensError, match=message):
            il.compare(model, task(train=SOLVED), methods=["lora"], judge=quality())

    monkeypatch.setattr("instrlens.scoring.evaluating.generate", None)
    adapted = peft.get_peft_model(families.plain(folder("llama")), peft.LoraConfig())
    refused(il.Lens(adapted, tokenizer=TOKENIZER), "merge_and_unload")
    model = build("gpt2")
    with model.blocks[0].register_forward_hook(lambda *_: None):
        refused(model, "hooks")
    model.blocks[0].attn.v.weight.data = (
        2 * model.blocks[0].attn.v.weight
    )  # The bridge's own copy of a fused matrix.
    refused(model, "other logits")
    monkeypatch.setitem(sys.modules, "peft", None)
    refused(model, "pip install 'peft")


@pytest.mark.model
@pytest.mark.skipif(not tiny.LEGACY, reason="needs TransformerLens 3")
def test_a_hooked_transformer_is_refused(shared):
    with pytest.raises(il.ModelError, match=r"il\.load"):
        train_lora(shared("hooked-gpt2"), PROMPTS, REPLIES, steps=1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"seconds": None}, "how long"),
        ({"seconds": 0}, "above 0"),
        ({"seconds": float("inf")}, "finite"),
        ({"steps": 0}, "at least 1"),
        ({"rank": 0}, "rank"),
        ({"replies": ["red", "", "red"]}, "Reply 1"),
        ({"replies": REPLIES[:2]}, "one for each"),
        ({"prompts": [], "replies": []}, "nothing to fit"),
    ],
)
def test_bad_input_is_refused(llama, options, message):
    with pytest.raises(il.InputError, match=message):
        train_lora(llama, **{"prompts": PROMPTS, "replies": REPLIES, "seconds": 1} | options)
