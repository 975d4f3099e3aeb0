"""HeadBoost, against plain transformers with a bias in every softmax."""

import itertools
from unittest import mock

import families
import pytest
import reference
import tiny
import torch
from test_compare import quality

import instrlens as il
from instrlens.fitting.training import Trainer

PROMPTS = [f"[INSTR]say red[/INSTR] {word}" + " now" * (at % 3) for at, word in enumerate(tiny.WORDS[:8])]
REPLIES = ["red gold" if at % 2 else "red" for at in range(8)]
OTHERS = [f"[INSTR]say red[/INSTR] pick the {word}" for word in tiny.WORDS[8:12]]
TABLE = torch.randn(tiny.LAYERS, tiny.HEADS, generator=torch.Generator().manual_seed(0))
END = 0  # The only token that stops these models.


def logits_under(eager, tokens, positions, table):
    """Logits that keep the table's gradient."""
    softmax, layers = torch.nn.functional.softmax, itertools.count()
    marked = torch.isin(torch.arange(len(tokens)), torch.tensor(positions))

    def biased(scores, *args, **options):
        return softmax(scores + table[next(layers)][:, None, None] * marked, *args, **options)

    with mock.patch("torch.nn.functional.softmax", biased):
        return eager(tokens[None], use_cache=False).logits[0]


def mean_loss(model, eager, table, prompts=PROMPTS, replies=REPLIES, end=(END,)):
    losses = []
    for text, reply in zip(prompts, replies, strict=True):
        prompt, new = il.encode(model, text), torch.tensor([*tiny.tokenizer().encode(reply), *end])
        logits = logits_under(
            eager, torch.cat([prompt.tokens, new[:-1]]), prompt.spans["instruction"].indices, table
        )
        losses.append(torch.nn.functional.cross_entropy(logits[-len(new) :], new, reduction="none"))
    return torch.cat(losses).mean()


def fit(model, **options):
    return il.HeadBoost.fit(
        model, PROMPTS, REPLIES, **{"steps": 2, "held_out": 0, "max_harm": None} | options
    )


@pytest.fixture
def eager(folder):
    return families.plain(folder("llama"), attn_implementation="eager").requires_grad_(False)


@pytest.mark.model
def test_each_head_gets_its_own_bias(model):
    prompt = il.encode(model, PROMPTS[2])
    positions = prompt.spans["instruction"].indices
    hooks = [
        hook
        for layer, head in itertools.product(range(tiny.LAYERS), range(tiny.HEADS))
        for hook in reference.boost_hooks(positions, 3 * TABLE[layer, head], [layer], head)
    ]
    boost, expected = il.HeadBoost(3 * TABLE), reference.greedy(model, prompt.tokens, 4, hooks)
    for fast in (True, False):
        assert (
            il.generate(model, prompt, steer=boost, max_new_tokens=4, fast=fast)[0].tokens.tolist()
            == expected
        )
    with boost.apply(model, prompt):
        found = reference.logits(model, prompt.tokens)
    torch.testing.assert_close(found, reference.logits(model, prompt.tokens, hooks), atol=1e-3, rtol=0)


def test_it_adds_to_other_methods_and_takes_layers_and_heads(llama):
    def total(steer):
        return il.log_prob(llama, PROMPTS[0], "red gold", steer=steer)[0].total

    assert total(il.HeadBoost(TABLE) + il.InstABoost(1.0)) == pytest.approx(
        total(il.HeadBoost(TABLE + 1)), abs=1e-3
    )
    some = torch.zeros_like(TABLE)
    some[1:3, 2] = TABLE[1:3, 2]
    assert total(il.HeadBoost(TABLE, layers=[1, 2], heads=[2])) == pytest.approx(
        total(il.HeadBoost(some)), abs=1e-3
    )


@pytest.mark.parametrize("family", ["llama", "gemma2", "gpt2"])
@pytest.mark.parametrize("options", [{}, {"fast": False}, {"memory_mb": 0.01}, {"end_turn": False}], ids=str)
def test_a_fit_is_adam_on_the_replies_mean_log_loss(shared, folder, family, options):
    model, eager = shared(family), families.plain(folder(family), attn_implementation="eager")
    table = torch.zeros(tiny.LAYERS, tiny.HEADS, requires_grad=True)
    adam = torch.optim.Adam([table], lr=0.2)
    for _ in range(2):
        adam.zero_grad()
        mean_loss(model, eager, table, end=() if "end_turn" in options else (END,)).backward()
        adam.step()
    torch.testing.assert_close(
        fit(model, learning_rate=0.2, **options).bias, table.detach(), atol=2e-3, rtol=0
    )


def test_a_reply_ends_with_the_templates_token_if_that_stops_the_model(folder, eager):
    model = families.plain(folder("llama"))
    model.generation_config.eos_token_id = [0, 3]
    lens = il.Lens(model, tokenizer=tiny.tokenizer())
    start = il.HeadBoost.fit(lens, PROMPTS[:2], "red", max_harm=None, steps=8).losses[0]
    expected = [float(mean_loss(lens, eager, 0 * TABLE, [one], ["red"], end=[3])) for one in PROMPTS[:2]]
    assert pytest.approx(start, abs=1e-3) in expected


@pytest.mark.model
def test_a_fit_works_without_grad_mode_repeats_and_leaves_the_model_alone(fresh):
    fresh.train()
    weights = {name: (value.clone(), value.requires_grad) for name, value in fresh.named_parameters()}
    before, random_state = reference.logits(fresh, torch.arange(5, 12)), torch.get_rng_state()
    with torch.no_grad():
        first = fit(fresh, held_out=0.25, steps=8)
        assert not torch.is_grad_enabled()
    assert first.bias.any() and torch.equal(first.bias, fit(fresh, held_out=0.25, steps=8).bias)
    assert not torch.equal(first.bias, fit(fresh, held_out=0.25, steps=8, seed=1).bias)
    for name, value in fresh.named_parameters():
        assert value.grad is None and value.requires_grad == weights[name][1]
        assert torch.equal(value, weights[name][0])
    assert fresh.training and torch.equal(random_state, torch.get_rng_state())
    assert torch.equal(before, reference.logits(fresh, torch.arange(5, 12)))


def test_it_stops_on_held_out_replies_and_keeps_the_best_table(llama, eager):
    prompts, replies = PROMPTS[:2], ["red red red", "red red gold"]
    boost = il.HeadBoost.fit(llama, prompts, replies, max_harm=None, steps=400)
    assert len(boost.losses) < 50 and boost.losses.index(min(boost.losses)) == len(boost.losses) - 3
    ends = [
        [float(mean_loss(llama, eager, table, [prompt], [reply])) for table in (0 * TABLE, boost.bias)]
        for prompt, reply in zip(prompts, replies, strict=True)
    ]
    assert pytest.approx([boost.losses[0], min(boost.losses)], abs=1e-3) in ends


def test_sparsity_keeps_few_heads(llama):
    dense, sparse = (fit(llama, steps=16, sparsity=value).bias for value in (0.0, 0.05))
    assert 0 < sparse.count_nonzero() < dense.count_nonzero() == dense.numel()


@pytest.mark.parametrize("held_out", [0, 0.25])
@pytest.mark.parametrize("max_harm", [None, 0.1])
def test_a_fit_that_learns_nothing_fails(llama, held_out, max_harm):
    options = {"questions": {"rain": "dog"}, "max_new_tokens": 1, "max_harm": max_harm}
    with pytest.raises(il.FitError, match="No step lowered the loss") as caught:
        fit(llama, sparsity=100.0, held_out=held_out, **options)
    assert caught.value.result is None and (caught.value.report is None) == (max_harm is None)
    assert ".result" not in str(caught.value)


@pytest.mark.parametrize("error", [il.ModelError, ZeroDivisionError])
def test_any_error_in_a_fit_keeps_the_steps_before_it(llama, error):
    expected = fit(llama, steps=2).bias  # Both steps are at the full learning rate.
    steps = [Trainer.loss, Trainer.loss, mock.Mock(side_effect=error)]
    with (
        mock.patch.object(Trainer, "loss", lambda *given: steps.pop(0)(*given)),
        pytest.raises(error) as caught,
    ):
        fit(llama, steps=8)
    assert torch.equal(caught.value.result.bias, expected) and caught.value.result.instruction == "say red"


def test_a_stop_before_anything_is_learnt_gives_no_table(llama):
    with (
        mock.patch.object(torch.optim.Adam, "step", side_effect=KeyboardInterrupt),
        pytest.raises(KeyboardInterrupt) as caught,
    ):
        fit(llama)
    assert not isinstance(caught.value, il.Interrupted)


def test_a_comparison_names_a_fit_that_learnt_nothing_and_keeps_the_rest(llama):
    solved = [il.tasks.Example(word, reply="red") for word in tiny.WORDS[:4]]
    splits = {"train": solved[:2], "validation": solved[2:3], "test": solved[3:]}
    task = il.Task("toy", "say red", lambda _, text: "red" in text, **splits, max_new_tokens=1)
    with mock.patch("instrlens.fitting.learning.Learning.run"):
        result = il.compare(llama, task, methods=["headboost"], judge=quality(), n_questions=0)
        with pytest.raises(il.FitError, match="No step lowered"):
            il.tune(llama, task, "headboost", judge=quality())
    assert "headboost learnt nothing" in result.summary()
    assert list(result.to_frame()["method"]) == ["instruction"]


def test_preserving_keeps_other_answers_nearer_to_what_they_were(llama, eager, monkeypatch):
    # A random model's probability is spread over all of its tokens.
    monkeypatch.setattr("instrlens.fitting.targets.TOP_TOKENS", eager.config.vocab_size)

    def divergence(table):
        total = 0
        for answer in il.generate(llama, OTHERS, max_new_tokens=8):
            tokens, span = (
                torch.cat([answer.prompt.tokens, answer.tokens]),
                answer.prompt.spans["instruction"],
            )
            old, new = (
                logits_under(eager, tokens, span.indices, t)[-9:].log_softmax(-1) for t in (0 * TABLE, table)
            )
            total += (old.exp() * (old - new)).sum()
        return total

    free, kept = fit(llama, steps=12), fit(llama, steps=12, preserve=OTHERS, preserve_weight=10.0)
    assert divergence(kept.bias) < divergence(free.bias) / 3
    assert mean_loss(llama, eager, kept.bias) < mean_loss(llama, eager, 0 * TABLE)


@pytest.mark.filterwarnings("error:This table")
def test_another_shape_is_refused_and_other_weights_warn(llama, folder):
    boost = fit(llama)
    with pytest.raises(il.InputError, match="3 layers of 4 heads"):
        il.generate(llama, PROMPTS[0], steer=il.HeadBoost(TABLE[:3]))
    for dtype in (torch.bfloat16, torch.float32):
        same = il.Lens(families.plain(folder("llama"), dtype=dtype), tokenizer=tiny.tokenizer())
        il.generate(same, PROMPTS[0], steer=boost, max_new_tokens=1)
    with torch.no_grad():
        same.model.model.layers[2].mlp.down_proj.weight.mul_(1.2)
    with pytest.warns(UserWarning, match="not the same"):
        il.generate(same, PROMPTS[0], steer=boost, max_new_tokens=1)


def test_the_plot_and_the_top_heads_show_the_table():
    boost = il.HeadBoost(TABLE)
    assert boost.top(1) == [divmod(int(TABLE.argmax()), tiny.HEADS)]
    torch.testing.assert_close(torch.tensor(boost.plot().data[0].z).float(), TABLE.T)


@pytest.mark.parametrize(
    ("prompts", "replies", "options", "message"),
    [
        (PROMPTS, REPLIES[:3], {}, "one for each"),
        ([], [], {}, "nothing to fit|no prompts"),
        (PROMPTS[:1], REPLIES[:1], {}, "held_out=0"),
        (["say red", "say gold"], "red", {}, "instruction"),
        (PROMPTS, ["", *REPLIES[1:]], {}, "Reply 0 is"),
        (PROMPTS, [*REPLIES[1:], float("nan")], {}, "Reply 7 is nan"),
        (PROMPTS, "red " * 300, {}, "256"),
        (PROMPTS, REPLIES, {"held_out": 1}, "share"),
        (PROMPTS, REPLIES, {"sparsity": -1}, "at least 0"),
        (PROMPTS, REPLIES, {"steps": 0}, "steps"),
        (PROMPTS, REPLIES, {"preserve": ["no span"]}, "In preserve"),
    ],
)
def test_bad_input_says_what_to_change(llama, prompts, replies, options, message):
    with pytest.raises(il.InputError, match=message):
        il.HeadBoost.fit(llama, prompts, replies, **options)


def test_the_command_fits_what_the_library_does_and_generates_with_it(command, folder, llama, tmp_path):
    data, out, words = tmp_path / "replies.csv", tmp_path / "rule.safetensors", tiny.WORDS[:6]
    data.write_text("Question;reply\n" + "".join(f"{word}; red\n" for word in words), encoding="utf-8-sig")
    shared = ["--model", folder("llama"), "--instruction", "say red", "--system-turn"]
    status, _, errors = command("fit", *shared, "--data", data, "--out", out)
    assert status == 1 and "--column request=" in errors
    assert (
        command(
            "fit",
            *shared,
            "--data",
            data,
            "--out",
            out,
            "--column",
            "request=question",
            "--steps",
            4,
            "--max-harm",
            "none",
        )[0]
        == 0
    )
    prompts = [il.Prompt(instruction="say red", context=word, system=True) for word in words]
    boost = il.HeadBoost.fit(llama, prompts, "red", max_harm=None, steps=4)
    assert boost.bias.any() and torch.equal(il.load_method(out).bias, boost.bias)
    for flags, steer in (([], boost), (["--gate", 0.9], il.Gated(boost, beta=0.9))):
        printed = command(
            "generate", *shared, "--prompt", words[0], "--method", out, "--max-new-tokens", 4, *flags
        )
        assert printed[:2] == (
            0,
            il.generate(llama, prompts[0], steer=steer, max_new_tokens=4)[0].text + "\n",
        )


def test_compare_fits_on_a_files_train_replies(llama, tmp_path):
    splits = ["train"] * 4 + ["validation"] * 2 + ["test"] * 2
    rows = "".join(f"{word},{split},red\n" for word, split in zip(tiny.WORDS, splits, strict=False))
    (tmp_path / "task.csv").write_text("request,split,reply\n" + rows)
    task = il.tasks.read(tmp_path / "task.csv", "say red", lambda _, text: "red" in text, max_new_tokens=2)
    result = il.compare(
        llama,
        task,
        methods=["headboost"],
        strengths={"headboost": [1]},
        quick=True,
        judge=quality(),
        n_questions=0,
    )
    prompts = [il.Prompt(instruction="say red", context=word) for word in tiny.WORDS[:4]]
    result.save(tmp_path / "result.json")
    best = il.load_result(tmp_path / "result.json").best("headboost")
    assert best.bias.any() and torch.equal(
        best.bias, il.HeadBoost.fit(llama, prompts, "red", max_harm=None, steps=16).bias
    )
    untaught = il.Task("toy", "say red", task.scorer, validation=task.validation, test=task.test)
    with pytest.raises(il.InputError, match="reply="):
        il.compare(llama, untaught, methods=["headboost"], judge=quality())
