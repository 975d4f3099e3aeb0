"""`il.datasets.read`: formats, files as people save them, bad rows and limits."""

import csv
import io
import json

import pandas as pd
import pytest

import instrlens as il
from instrlens.tables import limits

pytestmark = pytest.mark.filterwarnings("error")

NAMES = ["base", "source", "base_answer", "source_answer"]
HEADER = ",".join(NAMES) + "\n"
ROWS = [
    [
        "café: 007\n\nthé: NA\nfield: café\nAnswer: ",
        "café: 007\n\nthé: NA\nfield: thé\nAnswer: ",
        "007",
        "NA",
    ],
    ['Say "1,5"; as [INSTR]price[/INSTR]', 'Say "1,5"; as [INSTR]truth[/INSTR]', "1.50", "true"],
]
EXPECTED = [
    il.ContrastPair(
        "café: 007\n\nthé: NA\nfield: [INSTR]café[/INSTR]\nAnswer: ",
        "café: 007\n\nthé: NA\nfield: [INSTR]thé[/INSTR]\nAnswer: ",
        "007",
        "NA",
    ),
    il.ContrastPair(*ROWS[1]),
]
OBJECTS = [dict(zip(NAMES, row, strict=True)) for row in ROWS]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in OBJECTS)


def delimited(rows=ROWS, header=NAMES, **options):
    text = io.StringIO()
    csv.writer(text, lineterminator="\n", **options).writerows([header, *rows])
    return text.getvalue()


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def read(content, file="pairs.csv", **options):
        (tmp_path / file).write_bytes(content.encode() if isinstance(content, str) else content)
        return il.datasets.read(file, **options)

    return read


SAVED = {
    "clean.csv": delimited(),
    "clean.tsv": delimited(delimiter="\t"),
    "clean.jsonl": LINES,
    "clean.json": json.dumps(OBJECTS, indent=2),
    "clean.parquet": pd.DataFrame(OBJECTS).to_parquet(),
    "excel.CSV": delimited(delimiter=";").replace("\n", "\r\n").encode("utf-8-sig"),
    "unicode.txt": delimited(delimiter="\t").replace("\n", "\r\n").encode("utf-16"),
    "unmarked.csv": delimited().encode("utf-16-be"),
    "mac.csv": delimited().replace("\n", "\r").replace("é", "e\u0301"),
    "header.csv": delimited(header=[" Base", "SOURCE ", "Base Answer", "source-answer"]),
    "title.csv": 'My "best, pairs; v2\n,,,\n\n' + delimited(),
    "sep.csv": "sep=;\n" + delimited(delimiter=";"),
    "blank.csv": delimited([[], ROWS[0], ["", " ", "", ""], [" "], ROWS[1], []]),
    "spaced.csv": "\n".join(
        ", ".join('"' + cell.replace('"', '""') + '"' for cell in row) for row in [NAMES, *ROWS]
    ),
    "stray.csv": delimited([[f" {row[0]} ", row[1], f" {row[2]}", f"{row[3]} ", ""] for row in ROWS]),
    "indexed.csv": pd.DataFrame(OBJECTS)[NAMES[::-1]].assign(notes="").to_csv(),
    "powershell.jsonl": LINES.replace("\n", "\r\n\r\n").encode("utf-16"),
    "lines.json": LINES,
    "list.jsonl": json.dumps(OBJECTS),
    "wrapped.json": json.dumps({"meta": {"by": [{"a": 1}]}, "pairs": OBJECTS}),
    "pandas.json": pd.DataFrame(OBJECTS).to_json(),
    "columns.json": json.dumps(pd.DataFrame(OBJECTS).to_dict("list")),
    "keys.json": json.dumps([{key.upper(): row[key] for key in NAMES[::-1]} for row in OBJECTS]),
    "bare": LINES,
}


@pytest.mark.parametrize("file", SAVED)
def test_every_saved_form_gives_the_same_pairs(read, file):
    pairs = read(SAVED[file], file)
    assert list(pairs) == EXPECTED and pairs.name == file.partition(".")[0] and pairs.seed is None


@pytest.mark.parametrize(
    ("encoding", "text"),
    [("cp1252", "“crème” – 5 €"), ("cp1251", "Переведи слово кошка"), ("cp932", "この単語を翻訳して")],
)
def test_a_named_encoding_is_trusted(read, encoding, text):
    content = f"{HEADER}{text} a,{text} b,x,y\n".encode(encoding)
    assert read(content, encoding=encoding)[0].source == f"{text} [INSTR]b[/INSTR]"


def test_json_numbers_keep_their_spelling(read):
    row = '{"base": "say a", "source": "say b", "base_answer": %s, "source_answer": %s}\n'
    pairs = read(row % ("1.50", "true") + row % ("1e3", "-0") + row % ("7", "false"), "pairs.jsonl")
    answers = [(pair.base_answer, pair.source_answer) for pair in pairs]
    assert answers == [("1.50", "true"), ("1e3", "-0"), ("7", "false")]


@pytest.mark.parametrize("file", ["chat.jsonl", "chat.parquet"])
def test_chat_messages(read, file):
    def chat(rule):
        return [{"role": "system", "content": rule}, {"role": "user", "content": "Hi", "name": "Ann"}]

    row = {"base": chat("Use French."), "source": chat("Use German."), "base_answer": "a", "source_answer": 2}
    [pair] = read(json.dumps(row) if file == "chat.jsonl" else pd.DataFrame([row]).to_parquet(), file)
    assert pair == il.ContrastPair(
        chat("Use [INSTR]French[/INSTR]."), chat("Use [INSTR]German[/INSTR]."), "a", "2"
    )


def test_options(read):
    content = delimited(header=["Corrupt", "base", "yes", "source_answer"])
    columns = {"base": "corrupt", "source": "base", "base_answer": "yes"}
    pairs = read(content, columns=columns, name="mine", match_case=True)
    assert [(pair.base, pair.base_answer) for pair in pairs] == [(p.base, p.base_answer) for p in EXPECTED]
    assert pairs.name == "mine" and all(pair.match_case for pair in pairs)


def test_a_pair_knows_the_line_where_it_starts(read):
    assert [pair.origin for pair in read("Title\n\n" + delimited())] == [
        "pairs.csv, line 4",
        "pairs.csv, line 13",
    ]
    listed = read(json.dumps({"pairs": OBJECTS}, indent=1), "p.json")
    assert listed[1:][0].swapped().origin == "p.json, line 9, item 2"


def test_bad_rows_are_reported_together(read):
    rows = [
        '"say\na","say\nb",x,',
        "fine a,fine b,x,y",
        "a, b,c,x,y",
        "same,same,x,y",
        "[INSTR]a[/INSTR],b,x,y",
        "[INSTR]a,b,x,y",
        HEADER.strip(),
        'say a, "say b",x,y',
        'a,"b,x,y',
        "fine c,fine d,x,y",
    ]
    with pytest.raises(il.InputError) as caught:
        read(HEADER + "\n".join(rows))
    first, *faults = str(caught.value).splitlines()
    causes = {2: "source_answer is blank", 6: "not 5", 7: "the same", 8: "only base", 9: "never closed"}
    causes |= {10: "repeats the header", 11: "opening quote", 12: "quotes don't pair up"}
    assert first.startswith("8 rows")
    for fault, (line, cause) in zip(faults, causes.items(), strict=True):
        assert fault.startswith(f"  pairs.csv, line {line}: ") and cause in fault


def test_a_long_report_counts_the_rest(read):
    with pytest.raises(il.InputError, match=r"(?s)^25 rows.*line 11:[^\n]*\n  \.\.\. and 15 more"):
        read(HEADER + "a,b,,y\n" * 25)


def test_a_row_above_the_header_is_not_passed_over_in_silence(read):
    with pytest.warns(UserWarning, match="line 1 lies above the header") as caught:
        assert len(read("a 1,a 2,x,y\n" + delimited())) == 2
    assert caught[0].filename == __file__


ONE = '{"base": "a", "source": "b", "base_answer": "x", "source_answer": %s}'


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        (
            "p.csv",
            "Title\nclean;source;base_answer;source_answer\n",
            "line 2: there is no column 'base'.*'clean'",
        ),
        ("p.csv", "Base," + HEADER, r"\['Base', 'base'\] could each be base"),
        ("p.csv", HEADER.strip() + ",notes\na,b,c,x,y,\n", "line 2: expected 5 fields"),
        ("p.csv", HEADER.strip() + ",\na,b,x,y,0\n", "give the header's last column a name"),
        ("p.csv", HEADER, "no rows"),
        ("p.csv", " \n", "is empty"),
        ("p.csv", HEADER + "a\0,b,x,y", "line 2: there is a zero byte"),
        ("p.csv", f"{HEADER}é é,è è,x,y\n".encode() + b"a\xe9,b,x,y", "line 3: this is not UTF-8.*encoding="),
        ("p.csv", delimited([[str([{"role": "user", "content": "a"}]), "b", "x", "y"]]), "turned into text"),
        ("p.xlsx", b"PK\x03\x04", "workbook"),
        (
            "p.jsonl",
            ONE % '"y"' + "\n\n{oops}\n[1]",
            "(?s)line 3: expected one whole.*line 4: expected an object",
        ),
        ("p.jsonl", ONE % "null", "line 1: source_answer is missing"),
        ("p.jsonl", ONE % "NaN", "line 1: source_answer is missing"),
        ("p.jsonl", ONE % '{"a": "y"}', "must be text"),
        ("p.jsonl", ONE % '"\\ud83d"', "half of a character"),
        ("p.jsonl", ONE % '"y", "base": "c"', "'base' occurs twice"),
        ("p.json", f"[\n{ONE % 1},\n{ONE % 2}", "line 3: this is not valid JSON"),
        ("p.json", f"[{ONE % 1}]\n[{ONE % 2}]", "line 2.*more text follows"),
        ("p.json", f'{{"train": [{ONE % 1}], "test": [{ONE % 2}]}}', "several lists"),
        ("p.json", json.dumps({name: ["a"] for name in NAMES} | {"base": []}), "differ in length"),
        (
            "p.parquet",
            pd.DataFrame([json.loads(ONE % 1.5)]).to_parquet(),
            "row 1: source_answer is the float",
        ),
        ("p.parquet", "text", "as Parquet"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "bytes",
)
def test_faulty_files(read, file, content, message):
    with pytest.raises(il.InputError, match=message):
        read(content, file)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"columns": {"clean": "base"}}, "from our name"),
        ({"columns": {"base": "source"}}, "both be the column"),
        ({"encoding": "klingon"}, "not an encoding"),
        ({"encoding": "ascii"}, "line 2: this is not ascii"),
        ({"match_case": "no"}, "True or False"),
    ],
)
def test_faulty_options(read, options, message):
    with pytest.raises(il.InputError, match=message):
        read(delimited(), **options)


def test_a_prompt_may_reach_the_limit_and_not_pass_it(read):
    before, text = csv.field_size_limit(), "word " * 199_999
    assert read(f"{HEADER}{text}first,{text}other,x,y")[0].base == text + "[INSTR]first[/INSTR]"
    with pytest.raises(il.InputError, match=r"line 2: .*limit of 1,000,000"):
        read(f"{HEADER}{text}second,b,x,y")
    with pytest.raises(il.InputError, match=r"line 1: source_answer has 1,000,001 characters"):
        read(ONE % f'"{text}second"', "p.jsonl")
    assert csv.field_size_limit() == before


def test_limits_on_size(read, tmp_path, monkeypatch):
    with (tmp_path / "huge.csv").open("wb") as file:
        file.truncate(200_000_001)
    with pytest.raises(il.InputError, match="limit of 200 MB"):
        il.datasets.read("huge.csv")
    monkeypatch.setattr(limits, "MAX_BYTES", 50_000)
    with pytest.raises(il.InputError, match="once unpacked"):
        read(pd.DataFrame(OBJECTS * 1000).to_parquet(), "p.parquet")
    monkeypatch.setattr(limits, "MAX_ROWS", 2)
    assert len(read(delimited())) == 2
    with pytest.raises(il.InputError, match="limit of 2 rows"):
        read(delimited(ROWS + ROWS[:1]))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "Add red.,Add blue.,a,b,\n" + HEADER.strip() + ",notes\nSay red.,Say blue.,a,b,\n",
            "line 1 lies above",
        ),
        (HEADER + 'A red,A blue,",b\nB red,B blue,",b\n', "line 2: a quote joins 2 lines"),
        (HEADER + "A red,A blue,a,b\nB red,B blue,a,b,\n", "line 3 ends with ','"),
    ],
)
def test_a_doubtful_row_is_named(tmp_path, text, message):
    (tmp_path / "pairs.csv").write_text(text)
    with pytest.warns(UserWarning, match=message):
        il.datasets.read(tmp_path / "pairs.csv")


@pytest.mark.parametrize("orient", ["split", "index"])
def test_other_layouts_of_pandas_are_refused_by_name(tmp_path, orient):
    pd.DataFrame(OBJECTS).to_json(tmp_path / "pairs.json", orient=orient)
    with pytest.raises(il.InputError, match="orient='records'"):
        il.datasets.read(tmp_path / "pairs.json")
