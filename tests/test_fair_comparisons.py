"""Baselines, budgets, costs and the correction for many comparisons."""

import dataclasses
import itertools
import math

import numpy as np
import pytest
import reference
import tiny
import torch
from scipy import stats
from test_compare import EXAMPLES, boosted, few_neutral_prompts, quality, task  # noqa: F401

import instrlens as il
from instrlens.evaluation import neutral
from instrlens.stats.significance import holm, paired_p
from instrlens.tasks import Example

SOLVED = [Example(f"pick {word}", reply=word) for word in ("red", "cat", "sun")]
MANY = [Example(f"{a} {b}") for a, b in itertools.permutations(tiny.WORDS[:7], 2)][:32]


def guided_logits(model, tokens, span, scale):
    without = torch.tensor([token for at, token in enumerate(tokens.tolist()) if at not in span])
    whole, bare = (reference.logits(model, row)[-1].log_softmax(-1) for row in (tokens, without))
    return bare + scale * (whole - bare)


@pytest.mark.model
@pytest.mark.parametrize("fast", [True, False])
def test_guidance_equals_a_hand_written_loop(llama, fast):
    prompts = [
        "say [INSTR]be brief[/INSTR] red",
        "[INSTR]pick[/INSTR] the color of [INSTR]the sun[/INSTR] now",
    ]
    answers = il.generate(llama, prompts, steer=il.Guidance(3.0), max_new_tokens=4, fast=fast)
    for answer in answers:
        tokens, span = answer.prompt.tokens, answer.prompt.spans["instruction"].indices
        for _ in range(4):
            tokens = torch.cat([tokens, guided_logits(llama, tokens, span, 3.0).argmax()[None]])
        assert answer.tokens.tolist() == tokens[-4:].tolist()
    plain, gated = (
        [answer.text for answer in il.generate(llama, prompts, steer=steer, max_new_tokens=4, fast=fast)]
        for steer in (None, il.Gated(il.Guidance(3.0), beta=1.0))
    )
    assert gated == plain != [answer.text for answer in answers]


def test_guidance_saves_and_is_refused_where_it_cannot_act(llama, tmp_path):
    il.Gated(il.Guidance(2.0, span="context")).save(tmp_path / "method")
    assert il.load_method(tmp_path / "method") == il.Gated(il.Guidance(2.0, span="context"))
    with pytest.raises(il.InputError, match="only where instrlens generates"):
        il.log_prob(llama, "[INSTR]say[/INSTR] red", " now", steer=il.Guidance(2.0))
    with pytest.raises(il.InputError, match=r"Prompt 1.*instruction"):
        il.side_by_side(llama, ["[INSTR]say[/INSTR] red", "red"], il.Guidance(2.0))


def turn(role, text):
    return f"<|start|>{role}\n{text}<|end|>\n"


@pytest.mark.parametrize(
    ("options", "repeated", "shown"),
    [
        (
            {"system": True},
            [("system", "be brief"), ("user", "say fox\n\nbe brief")],
            [("system", "be brief"), ("user", "pick red"), ("assistant", "red"), ("user", "say fox")],
        ),
        (
            {"instruction_last": True},
            [("user", "be brief\n\nsay fox\n\nbe brief")],
            [("user", "pick red\n\nbe brief"), ("assistant", "red"), ("user", "say fox\n\nbe brief")],
        ),
    ],
)
def test_the_prompt_baselines_send_these_chats(llama, options, repeated, shown):
    given = task(train=SOLVED, test=EXAMPLES[6:7], positive=(), negative=(), **options)
    result = il.compare(
        llama, given, methods=["repeated", "examples"], strengths={"examples": [1]}, judge=quality()
    )
    found = result.generations().query("split == 'test'").set_index("method")
    for method, turns in {"repeated": repeated, "examples": shown}.items():
        text = "<bos>" + "".join(turn(*one) for one in turns) + "<|start|>assistant\n"
        tokens = torch.tensor(tiny.tokenizer().encode(text))
        assert found["text"][method] == llama.tokenizer.decode(reference.greedy(llama, tokens, 3))
        added = result.costs().set_index("method")["added_tokens"][method]
        assert added == len(tokens) - found["prompt_tokens"]["instruction"] > 0
    with pytest.raises(il.InputError, match="only the prompt"):
        result.best("examples")


def test_a_default_baseline_that_cannot_run_is_named_and_a_named_one_refused(llama):
    result = il.compare(
        llama,
        task(validation=EXAMPLES[:1], test=EXAMPLES[6:7], max_new_tokens=1),
        judge=quality(),
        quick=True,
    )
    assert "Not run: examples needs 2 train examples" in result.summary()
    with pytest.raises(il.InputError, match="reply="):
        il.compare(llama, task(), methods=["examples"], judge=quality())


def test_each_example_may_have_its_own_instruction(llama, tmp_path):
    rows = ["instruction,request,split", "be brief,red,validation", "say cat,red,test", "pick a dog,red,test"]
    (tmp_path / "own.csv").write_text("\n".join(rows))
    own = il.tasks.read(tmp_path / "own.csv", None, lambda example, text: True, max_new_tokens=3)
    result = il.compare(llama, own, methods=["instaboost"], strengths={"instaboost": [30]}, judge=quality())
    found = result.generations().query("split == 'test' and method == 'instaboost'")
    prompts = [il.encode(llama, il.Prompt(instruction=text, context="red")) for text in found["instruction"]]
    assert list(found["instruction"]) == ["say cat", "pick a dog"]
    assert list(found["text"]) == [
        llama.tokenizer.decode(reference.greedy(llama, p.tokens, 3, boosted(30)(p))) for p in prompts
    ]
    with pytest.raises(
        il.InputError, match="repeats"
    ):  # With an instruction for all, the column is not read.
        il.tasks.read(tmp_path / "own.csv", "be brief", own.scorer)
    with pytest.raises(il.InputError, match="instruction is empty"):
        dataclasses.replace(own, train=["blue"])


def tuned_to(peak, llama, monkeypatch, validation=MANY, **options):
    """Tune InstABoost where success falls with the distance from one multiplier."""

    def generate(model, prompts, steer, **_):
        text = str(1 / (1 + abs(steer.bias - math.log(peak))))
        return [il.Generation(text, torch.zeros(1), "end", prompt, "fast") for prompt in prompts]

    monkeypatch.setattr("instrlens.scoring.evaluating.generate", generate)
    return il.tune(
        llama, task(lambda _, text: float(text), validation=validation), judge=quality(), **options
    )


def test_hopeless_settings_are_dropped_early(llama, monkeypatch):
    result = tuned_to(3.2, llama, monkeypatch)
    sizes = dict(result.to_frame()[["strength", "n"]].values)
    assert sizes == {1.25: 8, 1.5: 16, 2: 16, 3: 32, 5: 32, 7: 8, 11: 8, 19: 8}
    assert result.best == il.InstABoost.from_multiplier(3) and result.search.runs == 4
    assert list(result.generations().query("setting == 'multiplier 3'")["request"]) == [e.text for e in MANY]


@pytest.mark.parametrize(
    ("peak", "options", "beyond", "best", "at_end"),
    [
        (36, {}, [37, 73], 37, False),
        (500, {}, [37, 73], 73, True),
        (1.24, {}, [1.125], 1.25, False),
        (500, {"strengths": [2, 4]}, [], 4, True),
    ],
)
def test_a_grid_is_extended_or_its_end_is_reported(llama, monkeypatch, peak, options, beyond, best, at_end):
    result = tuned_to(peak, llama, monkeypatch, MANY[:2], **options)
    assert list(result.to_frame()["strength"][8:]) == beyond and result.best == il.InstABoost.from_multiplier(
        best
    )
    assert ("an end of those tried" in result.summary()) == at_end


@pytest.mark.parametrize(
    ("succeeds", "fluency", "best"),
    [
        (lambda m, at: at >= 8 and m > 6, lambda m, at: 2, 19),  # All tie at first.
        (lambda m, at: m >= 5, lambda m, at: 2 * (m < 5 or at < 12), 1.25),  # The finalists miss the floor.
        (lambda m, at: m == 5, lambda m, at: 1.9 * (at % 2) if m == 5 and at < 8 else 2, 5),  # An early dip.
    ],
)
def test_a_few_examples_do_not_drop_every_good_setting(llama, monkeypatch, succeeds, fluency, best):
    places = {example.text: at for at, example in enumerate(MANY)}

    def generate(model, prompts, steer, **_):
        asked = [prompt.text.partition("be brief\n\n")[2].partition("<")[0] for prompt in prompts]
        texts = [f"{round(math.exp(steer.bias), 3)} {places[text]}" for text in asked]
        return [il.Generation(text, torch.zeros(1), "end", prompts[0], "fast") for text in texts]

    def read(rule):
        return lambda *given: rule(*map(float, given[-1].split()))

    monkeypatch.setattr("instrlens.scoring.evaluating.generate", generate)
    result = il.tune(llama, task(read(succeeds), validation=MANY), judge=quality(read(fluency)))
    chosen = result.to_frame().query("chosen").iloc[0]
    assert chosen["n"] == 32 and chosen["success"] == np.mean([succeeds(best, at) for at in range(32)])


def test_a_gate_around_no_steering_costs_nothing_and_a_wanted_phrase_is_no_recital(llama, monkeypatch):
    phrase = "say if the sun is gold and the moon blue"

    def generate(model, prompts, steer, **_):
        return [il.Generation(f"{phrase}?", torch.zeros(1), "end", prompt, "fast") for prompt in prompts]

    monkeypatch.setattr("instrlens.scoring.evaluating.generate", generate)
    answers = [{"kwargs": [{"end_phrase": phrase}]}, np.array([1, 2])]
    examples = [Example(word, answer=answers[at % 2]) for at, word in enumerate(tiny.WORDS[:4])]
    given = il.Task(
        "toy",
        f"{phrase}? say so",
        lambda *_: True,
        validation=examples[:2],
        test=examples[2:],
        max_new_tokens=1,
    )
    result = il.compare(llama, given, methods={"gate": [il.Gated(il.InstABoost(0.0))]}, judge=quality())
    assert list(result.generations()["flags"][:2]) == [(), ("recites",)]
    assert result.costs()["divergence"][1] == pytest.approx(0, abs=1e-6)


def test_budgets_are_alike(llama, monkeypatch):
    rng = np.random.default_rng(0)

    def generate(model, prompts, **_):
        return [
            il.Generation(rng.choice(["red", "blue"]).item(), torch.zeros(1), "end", p, "fast")
            for p in prompts
        ]

    monkeypatch.setattr("instrlens.scoring.evaluating.generate", generate)
    methods = ["instaboost", "spotlight", "guidance", "diffmean", "pasta"]
    result = il.compare(llama, task(validation=MANY, max_new_tokens=1), methods=methods, judge=quality())
    replies = result.generations().query("split != 'test'").groupby("method").size()
    runs = result.to_frame().set_index("method")["validation_runs"][methods]
    assert list(runs) == list(replies[methods] / 32) and runs.between(2, 6).all()


def test_latent_strengths_follow_the_residuals_norm(llama):
    given = task(validation=EXAMPLES[:1], max_new_tokens=1)
    _, cache = llama.run_with_cache(il.encode(llama, EXAMPLES[0].text).tokens[None])
    norm = float(cache[reference.resid(tiny.LAYERS // 2)][0, -1].norm())
    ours, theirs = (
        il.tune(llama, given, "diffmean", judge=quality(), quick=True, strengths=s) for s in (None, [2.5])
    )
    assert list(ours.to_frame()["strength"][:3]) == pytest.approx(
        [norm * s for s in (0.01, 0.03, 0.06)], rel=0.01
    )
    assert theirs.best.strength == 2.5


@pytest.mark.parametrize("kind", ["boost", "gate", "guidance"])
def test_divergence_equals_a_hand_written_loop(llama, kind):
    boost, expected = il.InstABoost.from_multiplier(9), []
    for request in neutral.REQUESTS:
        prompt = il.encode(llama, il.Prompt(instruction=neutral.INSTRUCTION, context=request))
        tokens = prompt.tokens
        for _ in range(3):
            p, q = (
                reference.logits(llama, tokens, hooks)[-1].softmax(-1) for hooks in ((), boosted(9)(prompt))
            )
            if kind == "gate":
                q = p if p[q.argmax()] < 0.5 * p.max() else q
            if kind == "guidance":
                q = guided_logits(llama, tokens, prompt.spans["instruction"].indices, 2.0).softmax(-1)
            expected.append(stats.entropy(p, q))
            tokens = torch.cat([tokens, p.argmax()[None]])
    method = {"boost": boost, "gate": il.Gated(boost), "guidance": il.Guidance(2.0)}[kind]
    costs = il.compare(llama, task(max_new_tokens=1), methods={kind: [method]}, judge=quality()).costs()
    assert list(costs["divergence"]) == pytest.approx([0, np.mean(expected)], abs=1e-3)


def test_degenerate_replies_time_and_the_majority_answer_are_reported(llama, monkeypatch):
    def generate(model, prompts, steer, **_):
        texts = ["red " * 20 if steer and at < 2 else "red" for at in range(len(prompts))]
        return [
            il.Generation(text, torch.zeros(1), "end", p, "fast")
            for text, p in zip(texts, prompts, strict=True)
        ]

    monkeypatch.setattr("instrlens.scoring.evaluating.generate", generate)
    marked = [dataclasses.replace(e, answer="red" if at % 4 else "cat") for at, e in enumerate(EXAMPLES)]
    given = task(lambda example, text: text == example.answer, validation=marked[:6], test=marked[6:])
    result = il.compare(llama, given, methods={"boost": [il.InstABoost(1.0)]}, judge=quality())
    costs = result.costs()
    assert list(costs["degenerate"]) == [0, 0.25] and list(costs["time"]) == list(
        costs["seconds"] / costs["seconds"][0]
    )
    assert (
        "Always replying 'red' scores 0.75." in result.summary() and result.plot().layout.shapes[0].y0 == 0.75
    )
    assert [(point.x[0], point.y[0]) for point in result.plot_cost("degenerate").data] == [
        (0, 0.75),
        (0.25, 0.5),
    ]
    assert result.to_frame()["p_holm"][1] == 0.5


def test_p_values_and_their_correction():
    assert paired_p(np.array([1.0] * 9 + [-1] + [0] * 30), seed=0) == pytest.approx(2 * 11 / 1024)
    graded = np.array([0.5, 0.2, -0.1, 0.7, 0.3, -0.4, 0.6, 0.0, 0.25])
    exact = stats.permutation_test([graded], np.mean, permutation_type="samples").pvalue
    assert paired_p(graded, seed=0) == pytest.approx(exact, abs=0.01)
    np.testing.assert_allclose(
        holm(np.array([0.04, np.nan, 0.01, 0.03, 0.9])), [0.09, np.nan, 0.04, 0.09, 0.9]
    )
