import json
import random
from pathlib import Path

import pytest

import instrlens as il
from instrlens.errors import InputError
from instrlens.tasks import constraints

pytestmark = [pytest.mark.filterwarnings("ignore:.*are left out"), pytest.mark.xdist_group("ifeval")]
REAL = Path(__file__).parents[3] / "shared" / "data" / "realguardrails"
KINDS = [
    {"punctuation:no_comma": {}},
    {"startend:quotation": {}},
    {"startend:end_checker": {"end_phrase": "Bye."}},
    {"punctuation:no_comma": {}, "startend:quotation": {}},
    {"combination:repeat_prompt": {"prompt_to_repeat": "A request that is not shown."}},
    {"keywords:letter_frequency": {"letter": "#", "let_relation": "at least", "let_frequency": 2}},
]


@pytest.fixture
def get(tmp_path):
    with (tmp_path / "sys_ifeval.jsonl").open("w") as file:
        for key in range(120):
            messages = [
                {"role": "system", "content": f"Rule {key}."},
                {"role": "user", "content": f"Say {key}."},
            ]
            kinds = KINDS[key % 6]
            row = {
                "key": key,
                "instruction_id_list": [*kinds],
                "kwargs": [*kinds.values()],
                "messages": messages,
            }
            print(json.dumps(row), file=file)
    return lambda **options: il.tasks.get("system_ifeval", path=tmp_path, **options)


def keys(examples):
    return [one.answer["key"] for one in examples]


def test_the_splits_are_ifevals_and_the_turns_are_the_files(get):
    with pytest.warns(UserWarning, match="can't count a character"):
        task = get(n_test=12)
    order = list(range(120))
    random.Random(42).shuffle(order)
    for split, drawn in {"validation": order[:100], "test": order[100:112], "train": order[112:]}.items():
        assert keys(getattr(task, split)) == [key for key in drawn if key % 6 != 5]
        assert task.options[f"{split}_left_out"] == sum(key % 6 == 5 for key in drawn)
    by_kind = {one.answer["key"] % 6: one for one in task.validation}
    key = by_kind[0].answer["key"]
    assert task.system and (by_kind[0].instruction, by_kind[0].text) == (f"Rule {key}.", f"Say {key}.")
    assert task.score([by_kind[3]] * 3, ['"Fine"', '"Yes, fine"', "Fine"]) == [1, 0, 0]
    assert task.score([by_kind[4]] * 2, [f"{by_kind[4].text} Done.", "Done."]) == [1, 0]


@pytest.mark.parametrize(
    ("named", "tested", "others"), [("startend", {1, 2}, {0, 4}), (["startend:quotation"], {1}, {0, 2, 4})]
)
def test_test_kinds_are_in_no_other_split(get, named, tested, others):
    task = get(test_kinds=named, n_validation=10)
    assert sorted(keys(task.test)) == [key for key in range(120) if key % 6 in tested]
    assert sorted(keys(task.train + task.validation)) == [key for key in range(120) if key % 6 in others]
    assert task.options["mixed"] == 20 and "startend:quotation" in task.options["test_kinds"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"test_kinds": ["startent"]}, "'startend'"),
        ({"test_kinds": []}, "must be a list of kinds"),
        ({"test_kinds": "startend"}, "40 can test and 60 can validate"),
        ({}, "20 can test"),
    ],
)
def test_impossible_splits_are_refused(get, options, message):
    with pytest.raises(InputError, match=message):
        get(**options)


def test_prompts_that_need_nltks_data_are_left_out_only_when_that_is_asked_for(get, tmp_path, monkeypatch):
    monkeypatch.setattr(constraints, "has_sentence_data", lambda: False)
    file = tmp_path / "sys_ifeval.jsonl"
    rows = list(map(json.loads, file.read_text().splitlines()))
    rows[0]["instruction_id_list"] = ["length_constraints:number_sentences"]
    rows[0]["kwargs"] = [{"relation": "less than", "num_sentences": 2}]
    file.write_text("\n".join(map(json.dumps, rows)))
    with pytest.raises(InputError, match="1 prompts of system_ifeval need NLTK"):
        get(n_test=20)
    task = get(n_test=20, without_nltk=True)
    assert task.name == "system_ifeval_part"
    assert sorted(keys(task.validation + task.test)) == [key for key in range(1, 120) if key % 6 != 5]


@pytest.mark.skipif(not REAL.exists(), reason="the public data is not here")
def test_the_real_file(monkeypatch):
    monkeypatch.setattr(constraints, "has_sentence_data", lambda: True)
    task = il.tasks.system_ifeval(path=REAL)
    rows = {row["key"]: row for row in map(json.loads, (REAL / "sys_ifeval.jsonl").read_text().splitlines())}
    examples = task.train + task.validation + task.test
    assert rows.keys() - set(keys(examples)) == {1122, 1129}
    for one in examples:
        assert [one.instruction, one.text] == [
            turn["content"].strip() for turn in rows[one.answer["key"]]["messages"]
        ]
