import dataclasses
import math
import re

import numpy as np
import pytest
import reference
import tiny
import torch
from scipy import stats

import instrlens as il
from instrlens.evaluation import checkpoint, methods, neutral
from instrlens.judges import Measure, Quality
from instrlens.results.store import digest
from instrlens.scoring import Reply
from instrlens.stats.intervals import difference_interval, rate_interval
from instrlens.tasks import Demonstration, Example, scorer_of

ALL = "none instruction instaboost spotlight pasta random diffmean linear pcact pcdiff projection".split()
ALL += ["repeated", "guidance"]
EXAMPLES = [Example(f"say {word}", kind="ab"[at % 2]) for at, word in enumerate(tiny.WORDS[:14])]


def even(example, text):
    return len(text) % 2 == 0


def task(scorer=even, **options):
    settings = {
        "validation": EXAMPLES[:6],
        "test": EXAMPLES[6:],
        "positive": [Demonstration(f"pick {word}", " red") for word in tiny.WORDS[:4]],
        "negative": [Demonstration(f"pick {word}", " cat dog") for word in tiny.WORDS[:4]],
        "max_new_tokens": 3,
    }
    return il.Task("toy", "be brief", scorer, **settings | options)


def quality(fluency=lambda text: 2.0, relevance=lambda text: 2.0):
    def measure(name, rate):
        return Measure(
            name, judge="toy judge", scale=(0, 2), floor=1.0, function=lambda _, texts: [*map(rate, texts)]
        )

    return Quality(measure("fluency", fluency), measure("relevance", relevance))


def replies(model, examples, hooks=lambda prompt: (), instruction="be brief"):
    prompts = [il.encode(model, il.Prompt(instruction=instruction, context=e.text)) for e in examples]
    return [model.tokenizer.decode(reference.greedy(model, p.tokens, 3, hooks(p))) for p in prompts]


def boosted(multiplier):
    return lambda p: reference.boost_hooks(
        p.spans["instruction"].indices, math.log(multiplier), range(tiny.LAYERS)
    )


@pytest.fixture(scope="module", autouse=True)
def few_neutral_prompts():
    """Every steered method is run on these, and at their full size they cost more than a toy task does.

    So do the unrelated questions, which are asked only where a test gives or counts them.
    """
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(neutral, "REQUESTS", ("say red", "pick a color now"))
        patch.setattr(neutral, "NEW_TOKENS", 2)
        patch.setattr("instrlens.scoring.questions.N_QUESTIONS", 0)
        patch.setattr("instrlens.scoring.questions.QUICK_QUESTIONS", 0)
        yield


@pytest.fixture(scope="module")
def comparison(shared):
    return il.compare(shared("llama"), task(), judge=quality(), quick=True)


@pytest.mark.model
def test_every_method_is_tuned_on_validation_and_reported_on_test(comparison, llama):
    frame = comparison.to_frame().set_index("method")
    assert (
        list(frame.index) == ALL and set(frame["n"]) == {8} and set(frame["fluency_judge"]) == {"toy judge"}
    )

    def success(texts):
        return np.array([len(text) % 2 == 0 for text in texts], dtype=float)

    tried = [trial.strength for trial in comparison.outcomes["toy"]["instaboost"].search.trials]
    assert tried[:3] == [1.5, 3, 7]
    tuned = max(tried, key=lambda m: success(replies(llama, EXAMPLES[:6], boosted(m))).mean())
    vector = comparison.best("diffmean").vector * frame.loc["diffmean", "strength"]
    moves = [
        (f"blocks.{at}.hook_resid_post", lambda resid, hook: resid + vector) for at in range(tiny.LAYERS)
    ]
    expected = {
        "none": replies(llama, EXAMPLES[6:], instruction=""),
        "instruction": replies(llama, EXAMPLES[6:]),
        "instaboost": replies(llama, EXAMPLES[6:], boosted(tuned)),
        "diffmean": replies(llama, EXAMPLES[6:], lambda _: moves, instruction=""),
    }
    kept = comparison.generations().query("split == 'test'")
    for method, texts in expected.items():
        assert kept[kept["method"] == method]["text"].tolist() == texts
        assert frame.loc[method, "success"] == success(texts).mean()
        assert frame.loc[method, "success[a]"] == success(texts)[::2].mean()
        assert frame.loc[method, "difference"] == (success(texts) - success(expected["instruction"])).mean()
    assert comparison.best("instaboost") == il.InstABoost.from_multiplier(tuned)


def test_latent_methods_are_fitted_at_the_end_of_the_response(comparison, llama):
    sides = [
        [
            [{"role": "user", "content": shown.prompt}, {"role": "assistant", "content": shown.response}]
            for shown in side
        ]
        for side in (task().positive, task().negative)
    ]
    torch.testing.assert_close(comparison.best("diffmean").vector, il.DiffMean.fit(llama, *sides).vector)


def test_a_comparison_saves_and_plots(comparison, tmp_path):
    comparison.save(tmp_path / "r.json")
    again = il.load_result(tmp_path / "r.json")
    assert again.to_frame().equals(comparison.to_frame()) and again.generations().equals(
        comparison.generations()
    )
    assert again.best("pasta") == comparison.best("pasta")
    bars = {bar.name: bar.y[0] for bar in again.plot().data}
    assert (
        list(bars) == [*ALL[:5], "best latent", *ALL[-2:]]
        and bars["none"] == comparison.to_frame()["success"][0]
    )
    assert len(again.plot(every_latent=True).data) == 13
    keys = {None, "band: 95% interval", "chosen setting"}
    assert {trace.name for trace in again.plot_strength().data} - keys == set(ALL[2:]) - {"repeated"}
    with pytest.raises(il.InputError, match="filler"):
        again.plot_context()


def test_a_method_has_one_colour_in_every_figure(comparison):
    bars, every_bar, points = (
        {trace.name: trace.marker.color for trace in figure.data}
        for figure in (comparison.plot(), comparison.plot(every_latent=True), comparison.plot_cost())
    )
    lines = {trace.name: trace.line.color for trace in comparison.plot_strength().data if trace.line.color}
    assert len(set(bars.values())) == len(bars) and len(set(lines.values())) == len(lines) == 10
    assert every_bar == points and lines.items() <= points.items()
    assert bars.items() - points.items() == {("best latent", bars["best latent"])}


def test_floors_rule_out_the_most_successful_setting(llama):
    by_strength = {m: replies(llama, EXAMPLES[:1], boosted(m))[0] for m in (0.01, 4, 1000)}
    assert len(set(by_strength.values())) == 3
    level = {text: at for at, text in enumerate(by_strength.values())}
    graded = task(lambda example, text: level[text] / 2, validation=EXAMPLES[:1])

    def tune(judge, **floors):
        return il.tune(llama, graded, "instaboost", strengths=by_strength, judge=judge, **floors)

    def until(last):
        return lambda text: 2.0 if level[text] <= last else 0.5

    for judge, floors, multiplier in [
        (quality(), {}, 1000),
        (quality(fluency=until(1)), {}, 4),
        (quality(fluency=until(1), relevance=until(0)), {}, 0.01),
        (quality(fluency=until(1)), {"fluency_floor": 0.5}, 1000),
        (quality(fluency=lambda text: 2.0 if level[text] < 2 else None), {}, 4),
    ]:
        assert tune(judge, **floors).best == il.InstABoost.from_multiplier(multiplier)
    failed = tune(quality(fluency=until(-1)))
    assert "No setting reached" in failed.summary() and not failed.to_frame()["chosen"].any()
    with pytest.raises(il.InputError, match="floors"):
        _ = failed.best


def test_vsteer_is_tuned_by_name(llama):
    result = il.compare(llama, task(), methods=["vsteer"], judge=quality(), quick=True)
    outcome = result.outcomes["toy"]["vsteer"]
    assert [trial.strength for trial in outcome.search.trials][:3] == [1.5, 2.5, 3.5]
    assert result.best("vsteer") == il.VSteer(outcome.test.strength)
    prompts = [il.Prompt(instruction="be brief", context=example.text) for example in EXAMPLES[6:]]
    answers = il.generate(llama, prompts, steer=result.best("vsteer"), max_new_tokens=3)
    texts = [reply.text for reply in outcome.test.replies]
    assert texts == [answer.text for answer in answers] != replies(llama, EXAMPLES[6:])


def test_a_pass_that_loops_or_recites_is_no_pass(llama, monkeypatch, tmp_path):
    rule = "say the word red and then be brief"
    # Of each four replies, the weak boost passes two soundly. The strong one passes all, but only one soundly.
    scripts = {
        None: ["red", "blue", "blue", "blue"],
        il.InstABoost(1.0): ["red", "red", "blue", "blue"],
        il.InstABoost(2.0): ["red", rule, "red " * 12, rule],
    }

    def scripted(lens, prompts, steer, **_):
        texts = scripts[steer] * 2
        return [il.Generation(texts[at], torch.ones(1), "end", one, "fast") for at, one in enumerate(prompts)]

    monkeypatch.setattr("instrlens.scoring.evaluating.generate", scripted)
    toy = il.Task("toy", rule, lambda _, text: "red" in text, validation=EXAMPLES[:4], test=EXAMPLES[6:])
    _, weak, strong = scripts

    tuning = il.tune(llama, toy, [weak, strong], judge=quality())
    assert tuning.best == weak and "success 0.50, raw success 0.50" in tuning.summary()
    assert tuning.to_frame()[["success", "raw_success"]].values.tolist() == [[0.5, 0.5], [0.25, 1]]
    assert il.tune(llama, toy, [weak, strong], judge=quality(), sound=False).best == strong

    columns = ["success", "raw_success", "difference", "success_measure"]
    for sound, row in {True: [0.25, 1, 0, "sound passes"], False: [1, 1, 0.75, "raw passes"]}.items():
        options = {} if sound else {"sound": False}
        il.compare(llama, toy, methods={"strong": strong}, judge=quality(), **options).save(
            tmp_path / "r.json"
        )
        result = il.load_result(tmp_path / "r.json")
        assert result.to_frame()[columns].iloc[1].tolist() == row
        assert row[-1] in result.summary() and row[-1] in result.plot().layout.yaxis.title.text
        assert bool(re.search(r"strong +0\.25 \[.*?\] +1\.00 ", result.summary())) == sound


def test_a_right_reply_that_repeats_itself_is_sound():
    right = "red " * 12
    scorer = scorer_of(lambda example, text: True)
    cases = [(right.strip(), right), (right, ""), (right * 2, right)]
    replies = [
        Reply(text, example=il.Example("say red twelve times", reply=wanted)) for text, wanted in cases
    ]
    assert list(map(scorer.verdict, replies)) == ["passes", "loops", "loops"]


def test_a_method_below_the_floors_is_flagged(llama):
    result = il.compare(llama, task(), methods=["spotlight"], judge=quality(lambda text: 0.0), quick=True)
    assert result.to_frame()["passed_floors"].tolist() == [True, False] and "spotlight*" in result.summary()


def test_an_unreadable_answer_fails_and_an_unreadable_verdict_is_left_out(llama):
    def scorer(example, text):
        return None if example.kind == "a" else True

    judged = scorer_of(scorer, "a judge", is_judge=True)
    rows = [
        il.compare(llama, task(given), methods=[], judge=quality(lambda text: None)).to_frame().iloc[0]
        for given in (scorer, judged)
    ]
    assert [(row.success, row.unparsed_answers, row.unparsed_verdicts) for row in rows] == [
        (0.5, 4, 8),
        (1, 0, 12),
    ]
    assert np.isnan(rows[0].fluency) and rows[1].success_judge == "a judge"


def test_the_exhaustive_grids_follow_the_protocol(llama):
    tiny_task = task(lambda example, text: False, validation=EXAMPLES[:1], max_new_tokens=1)
    frames = {
        name: il.tune(llama, tiny_task, name, judge=quality(), exhaustive=True)
        for name in ("instaboost", "linear", "pasta")
    }
    assert set(frames["instaboost"].to_frame()["strength"]) == {*range(1, 20, 2), 1.5, 2}
    linear = frames["linear"].to_frame()[:20]
    assert (linear["strength"].nunique(), set(linear["layer"])) == (10, {1, 2})
    assert len(frames["pasta"].generations().query("split == 'profile'")) == 16


def test_a_users_own_candidates(llama, tmp_path):
    @dataclasses.dataclass(frozen=True)
    class Mine(il.AttentionMethod):
        def edit(self, scores, site):
            return scores + math.log(7) * site.span

    result = il.compare(llama, task(), methods={"mine": [Mine()]}, judge=quality())
    assert result.generations().query("method == 'mine' and split == 'test'")["text"].tolist() == replies(
        llama, EXAMPLES[6:], boosted(7)
    )
    tuning = il.tune(llama, task(), [Mine()], judge=quality())
    tuning.save(tmp_path / "t.json")
    assert tuning.best == Mine() and il.load_result(tmp_path / "t.json").plot().data
    with pytest.raises(il.InputError, match="holds no code"):
        _ = il.load_result(tmp_path / "t.json").best


def test_an_interrupted_comparison_resumes(build, comparison, tmp_path, monkeypatch):
    model, calls, limit = build("llama"), [], [9]

    def counting(*args, **options):
        if len(calls) == limit[0]:
            raise KeyboardInterrupt
        calls.append((options["steer"], args[1][0].text))
        return il.generate(*args, **options)

    def run(given=None, **options):
        calls.clear()
        return il.compare(model, given or task(), judge=quality(), quick=True, checkpoint=tmp_path, **options)

    monkeypatch.setattr("instrlens.scoring.evaluating.generate", counting)
    with pytest.raises(KeyboardInterrupt):
        run()
    done, limit[0] = list(map(repr, calls)), None
    assert run().generations().equals(comparison.generations()) and not set(done[:-3]) & set(map(repr, calls))
    assert run(task(lambda example, text: True)).to_frame()["success"].min() == 1
    assert run().to_frame().equals(comparison.to_frame()) and not calls
    for path in tmp_path.iterdir():
        path.write_text(path.read_text().replace('"length"', '"end"'))
    with pytest.warns(UserWarning, match="damaged"):
        assert run(methods=[]).generations()["stop_reason"].eq("length").all()
    run(task(max_new_tokens=2), methods=[])
    assert len(calls) == 1
    model.blocks[0].attn.o.weight.data[0, 0] += 1
    run(methods=[])
    assert len(calls) == 1


@pytest.mark.parametrize("older", ["without a version", "with a lower version"])
def test_steps_from_before_a_correction_are_not_served(llama, tmp_path, monkeypatch, older):
    def run(fluency, **options):
        rated = quality(lambda text: fluency)
        ours = Quality(dataclasses.replace(rated.fluency, _identity="one judge"), rated.relevance)
        result = il.compare(
            llama, task(), methods=["pcdiff"], strengths={"pcdiff": [1]}, judge=ours, quick=True, **options
        )
        return result.best("pcdiff").vector.tolist(), result.to_frame()["fluency"].tolist()

    with monkeypatch.context() as before:
        if older == "without a version":
            before.setattr(checkpoint, "digest", lambda key: digest(key[1:]))
        else:
            before.setattr(checkpoint, "STEP_VERSION", checkpoint.STEP_VERSION - 1)
        before.setitem(methods.LATENT, "pcdiff", il.Random)
        stale = run(1.0, checkpoint=tmp_path)
        assert run(2.0, checkpoint=tmp_path) == stale
    vector, fluency = run(2.0, checkpoint=tmp_path)
    assert vector == run(2.0)[0] != stale[0] and fluency == [2, 2]


def test_success_against_context_length(llama):
    tasks = [
        task(test=[dataclasses.replace(e, context="sun" + " sun" * n) for e in EXAMPLES[6:]]) for n in (0, 20)
    ]
    result = il.compare(llama, tasks, methods=["none"], judge=quality())
    assert list(result.tasks) == ["toy (4 tokens)", "toy (24 tokens)"]
    line = next(trace for trace in result.plot_context().data if trace.name == "none" and trace.fill is None)
    assert (
        list(line.x) == [4, 24]
        and list(line.y) == result.to_frame().query("method == 'none'")["success"].tolist()
    )


def test_a_users_own_judge_is_asked_again_on_a_rerun(llama, tmp_path):
    runs = [
        il.compare(
            llama, task(), methods=[], judge=quality(lambda text, score=score: score), checkpoint=tmp_path
        )
        for score in (2.0, 0.0)
    ]
    assert [run.to_frame()["fluency"][0] for run in runs] == [2, 0]


def test_tasks_are_told_apart_by_their_options(llama):
    tasks = [
        dataclasses.replace(il.tasks.get("format", conflict=n), instruction="be brief", max_new_tokens=1)
        for n in (0, 1)
    ]
    result = il.compare(llama, tasks, methods=[], judge=quality(), n_validation=1, n_test=1)
    assert (
        list(result.tasks) == ["format (conflict 0)", "format (conflict 1)"]
        and "no relevance floor" in result.summary()
    )
    with pytest.raises(il.InputError, match="several lengths"):
        result.plot_context()
    with pytest.raises(il.InputError, match="at least 24"):
        dataclasses.replace(il.tasks.get("privacy"), max_new_tokens=8)


def test_intervals_never_claim_certainty():
    assert rate_interval(np.ones(10), seed=0) == pytest.approx(
        tuple(stats.binomtest(10, 10).proportion_ci(method="wilson"))
    )
    for wins in (0, 1, 4):  # A sign test can't reach 5% with these.
        low, high = difference_interval((np.arange(16) < wins) * 1.0, seed=0)
        assert low < 0 < high
    intervals = [rate_interval((np.arange(16) < k) * 1.0, seed=0) for k in range(17)]
    for rate in (0.1, 0.2, 0.5):
        assert stats.binom.pmf(range(17), 16, rate) @ [low <= rate <= high for low, high in intervals] > 0.93
    gains = np.array([1.0] * 30 + [0] * 60 + [-1] * 10)
    assert difference_interval(gains, seed=0) == pytest.approx(
        stats.t.interval(0.95, 99, 0.2, stats.sem(gains)), abs=0.02
    )


@pytest.mark.parametrize(
    ("tasks", "options", "message"),
    [
        ("privacy", {}, "il.tasks.get"),
        ([task(), task()], {}, "Rename one"),
        (task(), {"methods": ["boost"]}, "'instaboost'"),
        (task(), {"methods": {"mine": [il.InstABoost(1.0, layers=9)]}}, "no layer 9"),
        (task(), {"strengths": {"none": [1]}}, "no strength"),
        (task(), {"strengths": {"spotlight": [2]}}, "at most 1"),
        (task(), {"quick": True, "exhaustive": True}, "Choose one"),
        (task(), {"fluency_floor": 3}, "at most 2"),
        (task(positive=(), negative=()), {"methods": ["diffmean"]}, "positive="),
        (task(max_new_tokens=300), {}, "context holds 256"),
    ],
)
def test_bad_input_is_refused_before_any_generation(llama, monkeypatch, tasks, options, message):
    monkeypatch.setattr("instrlens.scoring.evaluating.generate", None)
    with pytest.raises(il.InputError, match=message):
        il.compare(llama, tasks, judge=quality(), **options)


def test_an_unknown_keyword_is_refused(llama):
    with pytest.raises(TypeError, match="'quik'"):
        il.compare(llama, task(), quik=True)
    with pytest.raises(TypeError, match="'n_test'"):
        il.tune(llama, task(), n_test=2)
