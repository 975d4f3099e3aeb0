"""Answers in users' tables: token ids, lists, and the columns of EAP-IG and auto-circuit."""

import json

import pandas as pd
import pytest

import instrlens as il
from instrlens.cli.data import DatasetOptions
from instrlens.datasets import from_frame, from_huggingface, from_template
from instrlens.studies.config import read_config

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

STORY = "When Mary and John left the pier, {} threw a rope to"
BASE, THIRD, SWAPPED = (STORY.format(name) for name in ("John", "Omar", "Mary"))
EAP = {
    "clean": BASE,
    "corrupted": THIRD,
    "corrupted_hard": SWAPPED,
    "correct_idx": 5335,
    "incorrect_idx": 1757,
}


def marked(name):
    return STORY.format(f"[INSTR]{name}[/INSTR]")


def row(first, second, base="say a", source="say b"):
    return {"base": base, "source": source, "base_answer": first, "source_answer": second}


def answers(pairs):
    return [(pair.base_answer, pair.source_answer) for pair in pairs]


@pytest.fixture
def load(tmp_path):
    def load(form, rows, **options):
        frame, file = pd.DataFrame(rows), tmp_path / f"pairs.{form}"
        if form == "frame":
            return from_frame(frame, **options)
        if form == "arrays":
            frame.to_parquet(file)
            return from_frame(pd.read_parquet(file), **options)
        if form == "huggingface":
            return from_huggingface(pytest.importorskip("datasets").Dataset.from_list(rows), **options)
        if form in ("json", "jsonl"):
            frame.to_json(file, orient="records", lines=form == "jsonl")
        else:
            {"csv": frame.to_csv, "xlsx": frame.to_excel, "parquet": frame.to_parquet}[form](file)
        return il.datasets.read(file, **options)

    return load


@pytest.mark.parametrize(
    "form", ["csv", "xlsx", "json", "jsonl", "parquet", "frame", "arrays", "huggingface"]
)
class TestEveryForm:
    def test_ids_by_the_option(self, load, form):
        assert answers(load(form, [row(5335, 0)], token_ids=True)) == [(5335, 0)]
        assert answers(load(form, [row(5335, 0)], token_ids=False)) == [("5335", "0")]

    def test_ids_without_the_option_are_text_with_a_warning(self, load, form):
        with pytest.warns(UserWarning) as caught:
            assert answers(load(form, [row(5335, 1757)])) == [("5335", "1757")]
        assert "base_answer is 5335, and its column looks like token ids" in str(caught[-1].message)
        assert "token_ids=True" in str(caught[-1].message)

    def test_lists(self, load, form):
        rows = [row(["Peru", "Perú"], [" Côte d'Ivoire", "a, b"]), row(["007"], ['say "x"'])]
        assert answers(load(form, rows)) == [
            (("Peru", "Perú"), ("Côte d'Ivoire", "a, b")),
            (("007",), ('say "x"',)),
        ]
        assert answers(load(form, [row([5335, 24119], [1757])], token_ids=True)) == [((5335, 24119), (1757,))]

    def test_the_columns_of_eap_ig(self, load, form):
        assert list(load(form, [EAP])) == [il.ContrastPair(marked("John"), marked("Omar"), 5335, 1757)]
        hard = load(form, [EAP], columns={"source": "corrupted_hard"})
        assert list(hard) == [il.ContrastPair(marked("John"), marked("Mary"), 5335, 1757)]


@pytest.mark.parametrize(
    "rows",
    [
        [row("7", "42")],
        [row("1969", "2024")],
        [row("007", "05335")],
        [row("408", "46", "Multiply 12 and 34", "Add 12 and 34")],
        [row("5335", "8120", "pin: 5335, id: 8120. Say pin", "pin: 5335, id: 8120. Say id")],
        [row("8848", "Nepal"), row("Nile", "Egypt"), row("Rome", "Italy")],
    ],
)
def test_ordinary_numbers_are_text_without_a_warning(load, rows):
    assert answers(load("csv", rows)) == [(one["base_answer"], one["source_answer"]) for one in rows]


@pytest.mark.parametrize("cell", ["339", "(5335, 1757)"])
def test_small_ids_and_tuples_of_ids_get_the_warning(load, cell):
    with pytest.warns(UserWarning, match="looks like token ids"):
        load("csv", [row(cell, "x")])


@pytest.mark.parametrize("value", ["Mary", "007", "", "5,335", "5.000", -1, 1.5, True, None, ["Mary"], [[1]]])
def test_what_is_not_an_id_is_a_bad_row(load, value):
    with pytest.raises(il.InputError, match=r"line 1: .*source_answer must be a token id.*token_ids=False"):
        load("jsonl", [row(1, value)], token_ids=True)


def test_ids_that_pandas_made_floats(load):
    assert answers(load("csv", [row(5335.0, 1757)], token_ids=True)) == [(5335, 1757)]


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        ('[" Mary"]', ("Mary",)),
        ("['Peru' 'Perú'\n 'PE']", ("Peru", "Perú", "PE")),
        ("('Peru',)", ("Peru",)),
        (r'["Per\u00fa", "\ud83d\ude00"]', ("Perú", "😀")),
        ('["[1, 2]"]', ("[1, 2]",)),
        ("[MASK]", "[MASK]"),
        ("[", "["),
        ("(3, 4)", "(3, 4)"),
    ],
)
def test_a_list_in_a_cell(load, cell, expected):
    assert load("csv", [row(cell, "x")])[0].base_answer == expected


@pytest.mark.parametrize(
    "cell",
    ["[Peru, Perú]", "['Peru', 'Per", "[5335]", "[5335 1757]", "[]", "[“Peru”]", "[np.str_('a')]", "[['a']]"],
)
def test_a_doubtful_list_is_refused(load, cell):
    with pytest.raises(il.InputError, match=r"line 2: base_answer .*list turned into text"):
        load("csv", [row(cell, "x")])


@pytest.mark.parametrize(
    ("value", "message"), [([], "empty list"), (["a", " "], "blank"), ([None], "missing")]
)
def test_faulty_lists(load, value, message):
    with pytest.raises(il.InputError, match=f"line 1: .*{message}"):
        load("jsonl", [row(value, "x")])


def test_a_list_of_class_labels_gives_their_names():
    datasets = pytest.importorskip("datasets")
    labels = datasets.Sequence(datasets.ClassLabel(names=["no", "yes", "sure"]))
    data = datasets.Dataset.from_list([row([1, 2], "no")]).cast_column("base_answer", labels)
    assert answers(from_huggingface(data)) == [(("yes", "sure"), "no")]


def test_the_layout_of_auto_circuit(tmp_path):
    prompt = {"clean": BASE, "corrupt": SWAPPED, "answers": [" Mary"], "wrong_answers": [" John", " him"]}
    document = {"seq_labels": ["BOS", "When"], "word_idxs": {"IO": 2}, "prompts": [prompt]}
    (tmp_path / "ioi.json").write_text(json.dumps(document, indent=2))
    expected = il.ContrastPair(marked("John"), marked("Mary"), ["Mary"], ["John", "him"])
    assert list(il.datasets.read(tmp_path / "ioi.json")) == [expected]


def test_our_names_and_the_options_come_first(load):
    both = EAP | row("x", "y")
    assert list(load("csv", [both])) == list(load("csv", [row("x", "y")]))
    turned = {"base_answer": "incorrect_idx", "source_answer": "correct_idx"}
    assert answers(load("csv", [both], columns=turned)) == [(1757, 5335)]
    assert answers(load("csv", [EAP], token_ids=False)) == [("5335", "1757")]
    assert answers(load("csv", [both | {"answer_idx": 2}], columns={"base_answer": "answer_idx"})) == [
        ("2", "y")
    ]


def test_other_names_are_never_a_guess(load):
    with pytest.raises(il.InputError, match=r"\['corrupted', 'corrupt'\] could each be source.*columns="):
        load("csv", [EAP | {"corrupt": SWAPPED}])
    with pytest.raises(il.InputError, match="no column 'source'"):
        load("csv", [EAP], columns={"base": "corrupted"})


def test_a_template_takes_ids_and_lists():
    slots = {"base_who": "John", "source_who": "Mary"}
    template = STORY.format("{who}")
    by_option = from_template(template, [slots | row(5335, [1757])], token_ids=True)
    assert list(by_option) == [il.ContrastPair(marked("John"), marked("Mary"), 5335, [1757])]
    assert answers(from_template(template, pd.DataFrame([slots | EAP]))) == [(5335, 1757)]


def test_the_option_in_a_command_and_a_study(tmp_path, capsys):
    file = tmp_path / "ids.csv"
    pd.DataFrame([row(5335, 1757)]).to_csv(file)
    assert answers(DatasetOptions(token_ids=True).read(str(file))) == [(5335, 1757)]
    DatasetOptions().read(str(file))
    assert "token_ids=True" in capsys.readouterr().err
    with pytest.raises(il.InputError, match="--no-token-ids applies to files"):
        DatasetOptions(token_ids=False).read("key_value")

    study = tmp_path / "study.toml"
    study.write_text('datasets = [{name = "ids.csv", token_ids = true}]')
    assert answers(read_config(study)["datasets"][0]) == [(5335, 1757)]
    study.write_text('datasets = [{name = "ids.csv", token_ids = "yes"}]')
    with pytest.raises(il.InputError, match="token_ids must be True, False or None"):
        read_config(study)


def test_a_task_warns_of_a_list_in_a_cell(tmp_path):
    rows = [{"request": f"Question {n}", "answer": ["a", "b"]} for n in range(3)]
    pd.DataFrame(rows).to_csv(tmp_path / "task.csv")
    with pytest.warns(UserWarning, match="line 2: .*list turned into text"):
        task = il.tasks.read(tmp_path / "task.csv", "Be brief.", lambda example, text: True)
    assert task.test[0].answer == "['a', 'b']"
