"""Right answers on unrelated questions, in `compare`."""

import json

import numpy as np
import pytest
import reference
import tiny
import torch
from scipy import stats
from test_compare import EXAMPLES, boosted, quality, task

import instrlens as il
from instrlens.evaluation import evaluator, neutral
from instrlens.scoring import checked_questions
from instrlens.tasks import Example

SMALL = {"validation": EXAMPLES[:1], "test": EXAMPLES[1:3], "max_new_tokens": 1}


@pytest.fixture(autouse=True)
def short_replies(monkeypatch):
    monkeypatch.setattr(neutral, "REQUESTS", ("say red",))
    monkeypatch.setattr(neutral, "NEW_TOKENS", 1)
    monkeypatch.setattr(evaluator, "QUESTION_TOKENS", 3)


@pytest.fixture
def asked(monkeypatch):
    """The prompts that hold a question. Unsteered, the model says "red" to all, and steered to every fourth."""
    texts = []

    def scripted(_model, prompts, steer, **_):
        texts.extend(prompt.text for prompt in prompts if "?" in prompt.text)
        said = ["reddish" if steer and at % 4 else "It is Red." for at in range(len(prompts))]
        return [
            il.Generation(text, torch.ones(1), "end", one, "fast")
            for text, one in zip(said, prompts, strict=True)
        ]

    monkeypatch.setattr("instrlens.scoring.evaluating.generate", scripted)
    return texts


def test_each_method_answers_as_a_hand_written_loop_does(llama):
    def said(text, hooks=lambda _: ()):
        prompt = il.encode(llama, text)
        return llama.tokenizer.decode(reference.greedy(llama, prompt.tokens, 3, hooks(prompt)))

    shot = [{"role": "user", "content": "be brief\n\npick"}, {"role": "assistant", "content": "cat"}]
    expected = {
        "instruction": said("be brief\n\nname the sun"),
        "none": said("name the sun"),
        "examples": said([*shot, {"role": "user", "content": "be brief\n\nname the sun"}]),
        "instaboost": said("[INSTR]be brief[/INSTR]\n\nname the sun", boosted(50)),
    }
    assert len(set(expected.values())) == 4
    result = il.compare(
        llama,
        task(train=[Example("pick", reply="cat")], **SMALL),
        methods=list(expected),
        strengths={"examples": [1], "instaboost": [50]},
        questions={"name the sun": ["sol", expected["instaboost"].strip()]},
        judge=quality(),
    )
    assert result.answers().set_index("method")["text"].to_dict() == expected
    assert result.to_frame()["right_answers"].tolist() == [0, 0, 0, 1]


def test_the_rate_and_its_change_are_in_the_table_the_summary_and_the_file(llama, asked, tmp_path):
    questions = {f"{word}?": "red" for word in tiny.WORDS[:16]}
    methods = {"boost": [il.InstABoost(1.0), il.InstABoost(2.0)]}
    il.compare(llama, task(**SMALL), methods=methods, questions=questions, judge=quality()).save(
        tmp_path / "r.json"
    )
    assert len(asked) == 2 * 16  # Only the chosen setting answers them.
    result = il.load_result(tmp_path / "r.json")
    alone, boost = result.to_frame().itertuples()
    assert (alone.right_answers, boost.right_answers, boost.right_answers_n) == (1, 0.25, 16)
    wilson = stats.binomtest(16, 16).proportion_ci(method="wilson")
    assert (alone.right_answers_low, alone.right_answers_high) == pytest.approx(tuple(wilson))
    assert boost.right_answers_difference_low < boost.right_answers_difference == -0.75
    assert -0.75 < boost.right_answers_difference_high < 0
    assert f"0.25 [{boost.right_answers_low:.2f}, {boost.right_answers_high:.2f}] -0.75 [" in result.summary()
    assert result.costs()["right_answers"].tolist() == [1, 0.25]


@pytest.mark.parametrize(
    ("options", "count"),
    [({}, 64), ({"quick": True}, 16), ({"n_questions": 500}, 128), ({"n_questions": 0}, 0)],
)
def test_ours_are_asked_by_default(llama, asked, options, count):
    result = il.compare(llama, task(**SMALL), methods=[], judge=quality(), **options)
    assert len(asked) == result.to_frame()["right_answers_n"][0] == count
    assert all(one.request in text for one, text in zip(checked_questions(None), asked, strict=False))
    assert ("unrelated" in result.summary()) == bool(count)
    if not count:
        assert np.isnan(result.to_frame()["right_answers"][0])
        with pytest.raises(il.InputError, match="asked no"):
            result.answers()


def test_tuning_asks_none(llama, asked):
    il.tune(llama, task(**SMALL), [il.InstABoost(1.0)], judge=quality())
    assert not asked


def test_questions_take_the_examples_instructions_and_histories_but_not_their_contexts(llama, asked):
    history = [{"role": "user", "content": "pick"}, {"role": "assistant", "content": "owl"}]
    test = [Example("now", context="snow", history=history), Example("then", instruction="say gold")]
    questions = {"a?": "red", "b?": "red", "c?": "red"}
    il.compare(llama, task(**SMALL | {"test": test}), methods=[], questions=questions, judge=quality())
    openings = [
        [{"role": "system", "content": "be brief"}, *history],
        [{"role": "system", "content": "say gold"}],
    ]
    chats = [[*openings[at % 2], {"role": "user", "content": text}] for at, text in enumerate(questions)]
    assert asked == [
        llama.tokenizer.apply_chat_template(one, tokenize=False, add_generation_prompt=True) for one in chats
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"questions": ["Who?"]}, "maps each question"),
        ({"questions": {"Who?": 4}}, "maps each question"),
        ({"questions": False}, "n_questions=0"),
        ({"n_questions": -1}, "at least 0"),
        ({"questions": {"Who?": "red"}, "n_questions": 0}, "Leave out one"),
        ({"questions": {"red " * 250: "red"}}, "context holds 256.*n_questions=0"),
    ],
)
def test_bad_questions_are_refused_before_any_generation(llama, monkeypatch, options, message):
    monkeypatch.setattr("instrlens.scoring.evaluating.generate", None)
    with pytest.raises(il.InputError, match=message):
        il.compare(llama, task(), methods=[], judge=quality(), **options)


def test_a_study_checks_its_questions_before_it_loads_a_model(tmp_path):
    with pytest.raises(il.InputError, match="maps each question"):
        il.run_study(["./missing"], tasks=["privacy"], compare={"questions": ["Who?"]}, out=tmp_path)


def test_the_command_reads_questions_from_a_file(command, folder, asked, monkeypatch, tmp_path):
    monkeypatch.setattr(evaluator, "quality", lambda *_, **__: quality())
    monkeypatch.setattr(il.tasks, "get", lambda *_, **__: task(**SMALL))
    file = tmp_path / "questions.json"
    file.write_text(
        json.dumps({"Qué?": ["red", "rojo"], "Who?": "Ana", "Why?": "red"}, ensure_ascii=False), "utf-8"
    )
    options = ["compare", "--task", "format", "--method", "instruction", "--questions", file]
    code, out, _ = command(*options, "--model", folder("llama"), "--n-questions", 2, "--raw")
    assert code == 0 and "On 2 unrelated questions" in out and "raw passes" in out and "Qué?" in asked[0]
    assert "would replace a file" in command(*options, "--model", "./missing", "--out", file)[2]
    for text in ("null", '{"Who?": 4}', "Who?,Ana", '{"Who?": "Ana", "Who?": "Bo"}'):
        file.write_text(text)
        code, _, errors = command(*options, "--model", "./missing")
        assert code and str(file) in errors
