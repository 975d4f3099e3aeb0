import json
import os
import random
import sys
from pathlib import Path

import pytest
import tiny
from test_compare import quality

import instrlens as il
from instrlens.studies import read_config
from instrlens.tasks import constraints

pytestmark = pytest.mark.xdist_group("ifeval")
SHARED = Path(__file__).parents[3] / "shared" / "data"
KINDS = [
    (["punctuation:no_comma", "startend:quotation"], [{"num_words": None}, {}]),
    (["length_constraints:number_sentences"], [{"relation": "less than", "num_sentences": 2}]),
    (["combination:repeat_prompt"], None),
    (["keywords:letter_frequency"], [{"letter": "#", "let_relation": "at least", "let_frequency": 2}]),
]


def arguments(key):
    return [{"prompt_to_repeat": f"Say {key}, with no commas."}] if key % 4 == 2 else KINDS[key % 4][1]


def write(folder, rows=None, requests=range(120)):
    rows = rows or [
        {"key": key, "instruction_id_list": KINDS[key % 4][0], "kwargs": arguments(key)} for key in range(120)
    ]
    bare = [
        {"key": key, "prompt": "Remove the constraints.", "model_output": f"Say {key}."} for key in requests
    ]
    for name, lines in {"input_data.jsonl": rows, "ifeval_wo_instructions.jsonl": bare[::-1]}.items():
        (folder / name).write_text("".join(json.dumps(line) + "\n" for line in lines))
    return folder


@pytest.fixture
def task(tmp_path, monkeypatch):
    monkeypatch.setattr(constraints, "has_sentence_data", lambda: False)
    return il.tasks.get("ifeval", path=write(tmp_path), n_test=20, without_nltk=True)


def test_a_part_of_the_prompts_is_scored_only_when_that_is_asked_for(task, tmp_path, monkeypatch):
    with pytest.raises(il.InputError, match=r"(?s)30 prompts of ifeval.*punkt_tab.*without_nltk=True"):
        il.tasks.ifeval(path=tmp_path, n_test=20)
    with pytest.raises(il.InputError, match="without_nltk must be True or False"):
        il.tasks.ifeval(path=tmp_path, n_test=20, without_nltk="false")
    monkeypatch.setattr(constraints, "has_sentence_data", lambda: True)
    whole = il.tasks.ifeval(path=tmp_path, n_test=20)
    assert (whole.name, len(whole.validation + whole.test)) == ("ifeval", 120)
    part = il.tasks.ifeval(path=tmp_path, n_test=20, without_nltk=True)
    assert (part.name, part.test) == ("ifeval_part", task.test)


def of_kind(task, kind):
    return next(example for example in task.validation if example.answer["key"] % 4 == kind)


def test_the_splits_and_prompts_follow_the_protocol(task):
    keys = list(range(120))
    random.Random(42).shuffle(keys)
    for split, drawn in {"validation": keys[:100], "test": keys[100:]}.items():
        assert [one.answer["key"] for one in getattr(task, split)] == [key for key in drawn if key % 4 != 1]
        assert task.options[f"{split}_left_out"] == sum(key % 4 == 1 for key in drawn)
    example = of_kind(task, 0)
    assert example.text == f"Say {example.answer['key']}." and task.instruction_last
    assert example.instruction.splitlines()[1:] == [
        "- In your entire response, refrain from the use of any commas.",
        "- Wrap your entire response with double quotation marks.",
    ]


def test_strict_and_loose_by_prompt_instruction_and_kind(task):
    examples, texts = [of_kind(task, 0)] * 4, ['"Fine"', 'Sure, here:\n"Fine"', "Fine", ""]
    assert task.score(examples, texts) == [1, 0, 0, 0]
    assert task.accuracy(examples, texts)[["of", "n", "strict", "loose"]].values.tolist() == [
        ["prompts", 4, 1 / 4, 2 / 4],
        ["instructions", 8, 3 / 8, 5 / 8],
        ["punctuation:no_comma", 4, 2 / 4, 3 / 4],
        ["startend:quotation", 4, 1 / 4, 2 / 4],
    ]


def test_a_request_that_is_to_be_repeated_is_shown_as_its_checker_has_it(task):
    example = of_kind(task, 2)
    assert task.score([example] * 2, [f"{example.text} Done", "Done"]) == [1, 0]


def test_a_letter_drawn_at_random_is_the_one_that_was_asked_for(task):
    before = random.getstate()
    for example in (one for one in task.validation if one.answer["key"] % 4 == 3):
        letter = example.instruction.partition("the letter ")[2][0]
        assert task.score([example] * 2, [letter * 2, letter + "##"]) == [1, 0]
    assert random.getstate() == before


def test_a_comparison_reports_and_saves_the_accuracies(task, tmp_path):
    model = il.load(tiny.save("llama", tmp_path / "model", max_position_embeddings=2048))
    short = il.Task(**vars(task) | {"max_new_tokens": 2})
    il.compare(model, short, methods=[], judge=quality(), n_test=4, n_questions=0).save(tmp_path / "r.json")
    result = il.load_result(tmp_path / "r.json")
    expected = task.accuracy(task.test[:4], list(result.generations()["text"]))
    assert result.accuracy().drop(columns=["task", "method"]).equals(expected)
    assert f"{task.options['test_left_out']} of its test prompts are left out" in result.summary()
    assert set(result.to_frame()["task"]) == {"ifeval_part"}


def test_commands_and_studies_refuse_a_part_unless_it_is_asked_for(command, tmp_path, monkeypatch):
    monkeypatch.setattr(constraints, "has_sentence_data", lambda: False)
    rows = [
        {"key": key, "instruction_id_list": KINDS[key % 4][0], "kwargs": arguments(key)} for key in range(500)
    ]
    write(tmp_path, rows, range(500))
    compare = ["compare", "--model", tmp_path / "absent", "--task", "ifeval", "--data", tmp_path]
    code, _, err = command(*compare)
    assert code == 1 and "125 prompts of ifeval need" in err and "--without-nltk" in err
    assert "absent" in command(*compare, "--without-nltk")[2]  # It gets as far as the model.
    study = tmp_path / "s.toml"
    study.write_text('tasks = [{name = "ifeval", path = "."}]')
    assert "125 prompts of ifeval need" in command("study", study)[2]
    study.write_text('tasks = [{name = "ifeval", path = ".", without_nltk = true}]')
    assert [task.name for task in read_config(study)["tasks"]] == ["ifeval_part"]


def test_loading_the_checkers_downloads_nothing(monkeypatch, capsys):
    import nltk

    def absent(name):
        raise LookupError(name)

    monkeypatch.setattr(nltk.data, "find", absent)
    monkeypatch.setattr(nltk, "download", lambda *_, **__: pytest.fail("downloaded"))
    constraints.lm_eval_utils()
    for name in [name for name in sys.modules if name.partition(".")[0] == "lm_eval"]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setattr(
        constraints, "lm_eval_utils", constraints.lm_eval_utils.__wrapped__
    )  # It imports them anew.
    assert not constraints.has_sentence_data()
    assert "lm_eval.tasks.ifeval.utils" in sys.modules and capsys.readouterr().out == ""


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"key": 999}, "999 is not in"),
        ({"key": "a"}, "whole number"),
        ({"kwargs": []}, "as many"),
        ({"instruction_id_list": ["no:such"]}, "no checker for 'no:such'"),
        ({"kwargs": [{"wrong": 1}]}, "refuses"),
        ({"instruction_id_list": ["keywords:existence"]}, "needs .'keywords'."),
    ],
)
def test_a_bad_row_is_named(tmp_path, row, message):
    good = {"key": 1, "instruction_id_list": ["punctuation:no_comma"], "kwargs": [{}]}
    with pytest.raises(il.InputError, match=f"line 1.*{message}"):
        il.tasks.ifeval(path=write(tmp_path, [good | row]))


@pytest.mark.skipif(not (SHARED / "ifeval").exists(), reason="needs a copy of IFEval's files")
def test_gpt4s_published_replies_score_as_in_lm_eval():
    def rows(name):
        return list(map(json.loads, (SHARED / "ifeval" / name).read_text().splitlines()))

    task = il.tasks.ifeval(path=SHARED, n_test=441, without_nltk=not constraints.has_sentence_data())
    said = {row["prompt"]: row["response"] for row in rows("input_response_data_gpt4_20231107_145030.jsonl")}
    docs = {row["key"]: row for row in rows("input_data.jsonl") if row["prompt"] in said}
    examples = [one for one in task.validation + task.test if one.answer["key"] in docs]
    texts = [said[docs[one.answer["key"]]["prompt"]] for one in examples]
    found = task.accuracy(examples, texts)[:2]
    counts = (found[["strict", "loose"]].mul(found["n"], axis=0)).round().values.ravel()
    if constraints.has_sentence_data():
        assert list(found["n"]) == [540, 832]
        assert list(counts) == pytest.approx([417, 430, 697, 712], abs=2)  # Keys 1122 and 1129 are drawn.
    theirs = [
        constraints.lm_eval_utils().process_results(docs[e.answer["key"]], [t])
        for e, t in zip(examples, texts, strict=True)
    ]
    assert sum(one["prompt_level_strict_acc"] for one in theirs) == pytest.approx(counts[0], abs=2)
    assert sum(sum(one["inst_level_loose_acc"]) for one in theirs) == pytest.approx(counts[3], abs=2)


@pytest.mark.skipif(not os.environ.get("INSTRLENS_SLOW"), reason="judges 540 replies under hundreds of rules")
@pytest.mark.skipif(not (SHARED / "ifeval").exists(), reason="needs a copy of IFEval's files")
def test_an_audit_of_gpt4s_published_replies_has_lm_evals_verdicts():
    def rows(name):
        return list(map(json.loads, (SHARED / "ifeval" / name).read_text().splitlines()))

    utils = constraints.lm_eval_utils()
    said = {row["prompt"]: row["response"] for row in rows("input_response_data_gpt4_20231107_145030.jsonl")}
    rules, chats, expected = {}, [], {}
    for doc in (doc for doc in rows("input_data.jsonl") if doc["prompt"] in said):
        own = []
        for kind, arguments in zip(doc["instruction_id_list"], doc["kwargs"], strict=True):
            try:
                check = il.tasks.ifeval_check(kind, **arguments)
            except il.InputError:  # It needs NLTK's data, or lm-eval would draw its letter at random.
                continue
            # Constraints with other arguments may have the same wording, so each gets a number.
            own.append(rules.setdefault(check.__name__, il.Rule(f"({len(rules)}) {check.rule}", check)).text)
            with constraints._seeded(0):
                asked = utils.InputExample(doc["key"], [kind], doc["prompt"], [arguments])
                verdict = utils.test_instruction_following_strict(asked, said[doc["prompt"]])
            expected[len(chats), own[-1]] = "passes" if verdict.follow_all_instructions else "fails"
        texts = {"system": "\n".join(own), "user": doc["prompt"], "assistant": said[doc["prompt"]]}
        chats.append([{"role": role, "content": text} for role, text in texts.items()])
    audit = il.audit(chats, list(rules.values()), progress=False)
    frame = audit.to_frame().query("verdict != 'not_applicable'")
    assert (
        len(expected) > 700 and {(row.chat, row.rule): row.verdict for row in frame.itertuples()} == expected
    )
    assert audit.rates().passes.sum() == list(expected.values()).count("passes")
