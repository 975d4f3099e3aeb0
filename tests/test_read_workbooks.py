"""Excel workbooks: what their cells show, and which sheet and rows are read."""

import datetime
import sys
import tracemalloc
import zipfile

import openpyxl
import pytest
from openpyxl.styles import Font

import instrlens as il
from instrlens.tables import limits

pytestmark = pytest.mark.filterwarnings("error")

NAMES = ["base", "source", "base_answer", "source_answer"]
ROW = ["say a", "say b", "007", "NA"]
PAIR = il.ContrastPair("say [INSTR]a[/INSTR]", "say [INSTR]b[/INSTR]", "007", "NA")


@pytest.fixture(autouse=True)
def in_scratch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def workbook(**sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    return book


def read(book):
    book.save("p.xlsx")
    return il.datasets.read("p.xlsx")


def with_answer(value, number_format=None):
    book = workbook(Pairs=[NAMES, [*ROW[:3], value]])
    if number_format:
        book["Pairs"]["D2"].number_format = number_format
    return book


def read_with_cell(xml):
    """openpyxl can't write a formula's result, so the last cell is put in as a spreadsheet saves it."""
    with_answer(123).save("plain.xlsx")
    with zipfile.ZipFile("plain.xlsx") as plain, zipfile.ZipFile("p.xlsx", "w") as edited:
        for name in plain.namelist():
            edited.writestr(name, plain.read(name).replace(b'<c r="D2" t="n"><v>123</v></c>', xml.encode()))
    return il.datasets.read("p.xlsx")


def test_the_table_is_found_below_a_title_and_beside_other_sheets():
    rows = [["My pairs"], [], [None, "Base", "Source ", "Base Answer", "source_answer", "made"], []]
    rows += [[None, *ROW, datetime.date(2024, 1, 2)], [None, " "], [None, *ROW]]
    book = workbook(Notes=[["Read me"]], Empty=[], Pairs=rows)
    book["Pairs"].merge_cells("A1:F1")
    pairs = read(book)
    assert list(pairs) == [PAIR, PAIR] and pairs.name == "p"
    assert [pair.origin for pair in pairs] == [f"p.xlsx, sheet 'Pairs', row {n}" for n in (5, 7)]


@pytest.mark.parametrize(
    ("value", "number_format", "text"),
    [
        (42, None, "42"),
        (0, None, "0"),
        (0.1 + 0.2, None, "0.3"),
        (7, "000", "007"),
        (1.5, "0.00", "1.50"),
        (-2.5, "0", "-3"),
        (False, None, "FALSE"),
        ("a_x000D_\nb", None, "a\nb"),
    ],
)
def test_a_cell_is_read_as_it_is_shown(value, number_format, text):
    assert read(with_answer(value, number_format))[0].source_answer == text


@pytest.mark.parametrize(
    ("value", "number_format", "message"),
    [
        (datetime.date(2024, 1, 2), None, "cell D2 is a date"),
        (0.5, "0%", "format '0%'"),
        (12345678901234567890, None, "more digits"),
        ("#N/A", None, "holds the error #N/A"),
        ("=1+1", None, "never saved"),
        (None, None, "source_answer is blank"),
    ],
)
def test_a_cell_whose_text_is_lost_is_a_bad_row(value, number_format, message):
    with pytest.raises(il.InputError, match=f"sheet 'Pairs', row 2: .*{message}"):
        read(with_answer(value, number_format))


def test_a_formula_gives_its_saved_result():
    assert read_with_cell('<c r="D2" t="str"><f>UPPER("na")</f><v>NA</v></c>')[0] == PAIR
    with pytest.raises(il.InputError, match="source_answer is blank"):
        read_with_cell('<c r="D2" t="str"><f>""</f><v></v></c>')
    with pytest.raises(il.InputError, match=r"row 2: cell D2 is the formula '=1\+1' with the result 0"):
        read_with_cell('<c r="D2"><f>1+1</f><v>0</v></c>')


def test_several_sheets_with_the_columns_are_refused():
    book = workbook(New=[NAMES, ROW], Old=[NAMES, ROW])
    book["Old"].sheet_state = "hidden"
    with pytest.raises(il.InputError, match=r"several sheets: 'New', 'Old' \(hidden\)"):
        read(book)


def test_what_may_be_misread_gets_a_warning():
    with pytest.warns(UserWarning, match="sheet 'More' was not read, since it lacks source_answer"):
        read(workbook(Pairs=[NAMES, ROW], More=[[*NAMES[:3], "other"], ROW]))
    with pytest.warns(UserWarning, match="row 1 lies above the header"):
        read(workbook(Pairs=[ROW, NAMES, ROW]))
    book = workbook(Pairs=[NAMES, ROW, ROW])
    book["Pairs"].row_dimensions[3].hidden = True
    with pytest.warns(UserWarning, match="hidden or filtered rows.*from row 3"):
        assert len(read(book)) == 2


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([], "has nothing"),
        ([NAMES], "no rows"),
        ([["Title"], ["a", "b", "c"]], r"row 2: there is no column 'base'.*\['a', 'b', 'c'\]"),
        ([NAMES, ROW, NAMES], "row 3: this repeats the header"),
    ],
)
def test_faulty_sheets(rows, message):
    with pytest.raises(il.InputError, match=message):
        read(workbook(Pairs=rows))


def test_damage_and_other_archives():
    with pytest.raises(il.InputError, match=r"Can't read p\.xlsx as a workbook"):
        read_with_cell("<c")
    with zipfile.ZipFile("p.zip", "w") as archive:
        archive.writestr("pairs.csv", "a")
    with pytest.raises(il.InputError, match="zip archive"):
        il.datasets.read("p.zip")


def test_limits(monkeypatch):
    book = workbook(Pairs=[NAMES, *[ROW] * 1000])
    monkeypatch.setattr(limits, "MAX_ROWS", 999)
    with pytest.raises(il.InputError, match="limit of 999 rows"):
        read(book)
    monkeypatch.setattr(limits, "MAX_BYTES", 60_000)
    with pytest.raises(il.InputError, match="once unpacked"):
        read(book)


def test_without_the_library(monkeypatch):
    with_answer("x").save("p.xlsx")
    monkeypatch.setitem(sys.modules, "openpyxl", None)
    with pytest.raises(il.InputError, match=r"Run: pip install 'openpyxl"):
        il.datasets.read("p.xlsx")


def test_a_task_with_merged_cells():
    rows = [["request", "kind", "answer"], ["1+1?", "sum", 2], ["1+2?", None, 3], ["Peru?", None, "Lima"]]
    book = workbook(Task=rows)
    book["Task"].merge_cells("B2:B3")
    book.save("task.xlsx")
    task = il.tasks.read("task.xlsx", "Be brief.", lambda example, text: True)
    found = {(example.kind, example.answer) for example in [*task.validation, *task.test]}
    assert found == {("sum", "2"), ("sum", "3"), ("", "Lima")}


def save_task(rows, *merges, change=lambda sheet: None):
    """The merges are only declared, so covered cells keep their values, as LibreOffice may leave them."""
    book = workbook(Task=rows)
    change(book["Task"])
    book.save("plain.xlsx")
    areas = "".join(f'<mergeCell ref="{area}"/>' for area in merges)
    ending = f"</sheetData><mergeCells>{areas}</mergeCells>".encode()
    with zipfile.ZipFile("plain.xlsx") as plain, zipfile.ZipFile("task.xlsx", "w") as edited:
        for name in plain.namelist():
            edited.writestr(name, plain.read(name).replace(b"</sheetData>", ending))


def contexts():
    task = il.tasks.read("task.xlsx", "Be brief.", lambda example, text: True)
    return sorted((example.request, example.context) for example in [*task.validation, *task.test])


MERGED = {
    "down": ([["context", "request"], ["doc", "a"], ["old", "b"], [None, "c"]], ["A2:A4"]),
    "from a column to the left": (
        [["id", "context", "request"], ["doc", None, "a"], [None, None, "b"], [None, None, "c"]],
        ["A2:B4"],
    ),
    "past the last row": ([["context", "request"], ["doc", "a"], [None, "b"], [None, "c"]], ["A2:A9"]),
    "rows of double height": (
        [["context", "request"], ["doc", "a"], [None, "old"], [None, "b"], [], [None, "c"]],
        ["A2:A7", "B2:B3", "B4:B5", "B6:B7"],
    ),
    "below a header of two rows": (
        [["context", "Questions"], [None, "request"], ["doc", "a"], [None, "b"], [None, "c"]],
        ["A1:A2", "A3:A5"],
    ),
    "below a header of two columns": (
        [["request", "context"], ["a", "doc"], ["b"], ["c"]],
        ["B1:C1", "B2:C4"],
    ),
}


@pytest.mark.parametrize("layout", MERGED)
def test_each_row_has_its_merged_context(layout):
    rows, merges = MERGED[layout]
    save_task(rows, *merges)
    assert contexts() == [("a", "doc"), ("b", "doc"), ("c", "doc")]


@pytest.mark.parametrize(
    ("rows", "merge", "message"),
    [
        ([["request", "context", "id"], ["a"]], "A2:B2", "A2:B2 is merged across .*'request' and 'context'"),
        ([["request", "id"], ["Part one"]], "A2:B2", "A2:B2 is merged across .*'request' and 'id'"),
        ([["request", "context"], ["a", None, "doc"]], "B1:C1", "cell C2 lies under the merged header"),
        ([["request", "context"], ["a"]], "B1:B2", "context is merged with its header"),
    ],
)
def test_a_merge_that_could_mean_two_things_is_a_bad_row(rows, merge, message):
    save_task([*rows, ["b"], ["c"]], merge)
    with pytest.raises(il.InputError, match=f"row 2: {message}"):
        contexts()


def add_far_note(sheet):
    sheet["XFD1"] = "a note"


def add_bold_last_row(sheet):
    sheet["A1048576"].font = Font(bold=True)


@pytest.mark.parametrize(
    ("merges", "change"),
    [
        (["A2:A31"], add_far_note),
        (["A2:A31"], add_bold_last_row),
        (["A2:A1048576", "D1:E1048576"], lambda sheet: None),
    ],
    ids=["note", "bold", "merged columns"],
)
def test_memory_follows_the_filled_cells(merges, change):
    requests = [f"question {number:02}" for number in range(30)]
    rows = [["context", "request"], ["doc", requests[0]], *([None, request] for request in requests[1:])]
    save_task(rows, "A2:A31")
    contexts()  # Imports are not to be counted.
    save_task(rows, *merges, change=change)
    tracemalloc.start()
    try:
        found = contexts()
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert found == [(request, "doc") for request in requests]
    assert peak < 2_000_000
