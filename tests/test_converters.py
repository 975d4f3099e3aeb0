"""The span of an untagged pair, and pairs from DataFrames, Hugging Face datasets and templates."""

import io

import pandas as pd
import pytest

import instrlens as il
from instrlens.datasets import from_frame, from_huggingface, from_template

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

ROW = {"base": "say one", "source": "say two", "base_answer": "007", "source_answer": "NA"}
PAIR = il.ContrastPair("say [INSTR]one[/INSTR]", "say [INSTR]two[/INSTR]", "007", "NA")
ANSWERS = {"base_answer": "x", "source_answer": "y"}


def tagged(text):
    return text.replace("<", "[INSTR]").replace(">", "[/INSTR]")


def pair_of(base, source):
    return from_frame(pd.DataFrame([{"base": base, "source": source, **ANSWERS}]))[0]


def check_span(base, source):
    """The prompts are written with <> around the expected span, and are given without."""
    pair = pair_of(*(text.replace("<", "").replace(">", "") for text in (base, source)))
    assert (pair.base, pair.source) == (tagged(base), tagged(source))


@pytest.mark.parametrize(
    ("base", "source"),
    [
        ("Use <uppercase>.", "Use <lowercase>."),
        ("One <cat> here", "One <cats> here"),
        ("glyph: a\nfruit: b\nfield: <glyph>", "glyph: a\nfruit: b\nfield: <fruit>"),
        ("<Add> 2 and 3", "<Multiply> 2 and 3"),
        ("Go to <New York> now", "Go to <San Diego> now"),
        ("Go to <New York> now", "Go to <Rome> now"),
        ("Please <don't> go, 1.5", "Please <do> go, 1.5"),
        ("Round <1.25> up", "Round <1.75> up"),
        ("What is 2<+>3?", "What is 2<*>3?"),
        ("Be <brief> now", "Be <very brief> now"),
        ("Be <brief>.", "Be <brief please>."),
        ("<Answer> this", "<Now Answer> this"),
        ("Say <it>", "Say <it!>"),
        ("list:< a> b", "list:<\na> b"),
        ("把猫翻译成<法>语。", "把猫翻译成<德>语。"),
        ("请用<Python>写", "请用<Pascal>写"),
        ("यह <किताब> है", "यह <किताबें> है"),
        ("Draw <👨‍🔬> now", "Draw <👨‍🔧> now"),
        ("[SPAN context]a b[/SPAN] get <first>", "[SPAN context]a b[/SPAN] get <last>"),
        ("<First> of [SPAN context]a b[/SPAN]", "<Last> of [SPAN context]a b[/SPAN]"),
        ("a " * 50_000 + "<up> " + "a " * 50_000, "a " * 50_000 + "<down> " + "a " * 50_000),
    ],
    ids=lambda text: text[:20],
)
def test_the_span_is_the_words_that_differ(base, source):
    check_span(base, source)
    check_span(source, base)


@pytest.mark.parametrize(
    ("base", "source"),
    [
        ("In <French>: a cat. Only <French>.", "In <German>: a cat. Only <German>."),
        ("In <French: a cat. Only French>.", "In <Swiss German: a cat. Only Swiss German>."),
    ],
)
def test_several_differences_are_all_marked_with_a_warning(base, source):
    with pytest.warns(UserWarning, match="1 of 1 pairs.*several places.*index 0: 'French"):
        check_span(base, source)


@pytest.mark.parametrize("gap", ["\u00a0", "\u202f", "  ", "\t", " \u200b", "\u00ad "])
@pytest.mark.parametrize(
    ("base", "source"),
    [
        ("Reply_in <French> now.", "Reply in <German> now."),
        ("Reply in_<French>_now.", "Reply in <German> now."),
        ("Reply_in <French> and be_brief.", "Reply in <Swiss German> and be brief."),
    ],
)
def test_odd_spacing_in_one_prompt_does_not_widen_the_span(base, source, gap):
    def untagged(text):
        return text.replace("<", "").replace(">", "").replace("_", gap)

    pair = pair_of(untagged(base), untagged(source))
    assert (pair.base, pair.source) == (tagged(base.replace("_", " ")), tagged(source))
    assert pair_of(untagged(source), untagged(base)) == il.ContrastPair(
        pair.source, pair.base, pair.base_answer, pair.source_answer
    )


def test_odd_spacing_stays_if_both_prompts_have_it_or_nothing_else_differs():
    check_span("Dis\u00a0: <oui>\n  fin", "Dis\u00a0: <non>\n  fin")
    check_span("Add 1<\u00a0000> up", "Add 1< 000> up")

    def chat(rule, request):
        return [{"role": "system", "content": rule}, {"role": "user", "content": request}]

    pair = pair_of(chat("Use French.", "Hi\u00a0you \nall"), chat("Use German.", "Hi you\nall"))
    assert pair.base == chat(tagged("Use <French>."), "Hi you\nall")


def test_tags_are_kept_even_where_the_prompts_differ_elsewhere():
    pair = pair_of(tagged("a <b> c"), tagged("a <b> d"))
    assert (pair.base, pair.source) == (tagged("a <b> c"), tagged("a <b> d"))


@pytest.mark.parametrize(
    ("base", "source", "message"),
    [
        ("say a", "say a ", "are the same"),
        ("say a", tagged("say <b>"), "only source has"),
        ("say [instr]a[/instr]", "say [instr]b[/instr]", r"\[instr\] is not a tag"),
        ("[SPAN context]a b[/SPAN] c", "[SPAN context]a d[/SPAN] c", r"overlaps \[SPAN context\]"),
        ([{"role": "system", "content": "a"}], [{"role": "user", "content": "b"}], "same roles"),
        ([{"from": "human", "value": "a"}], "b", "a role and a content"),
    ],
)
def test_pairs_without_a_clear_span_are_refused(base, source, message):
    with pytest.raises(il.InputError, match=f"index 0: .*{message}"):
        pair_of(base, source)


def test_a_frame_is_refused_where_parsing_lost_its_text():
    text = "Clean,source,base_answer,source_answer\nsay one,say two,007,NA\n,,,\n"
    columns = {"base": "clean"}
    frame = pd.read_csv(io.StringIO(text), dtype=str, keep_default_na=False)
    assert list(from_frame(frame, columns=columns)) == [PAIR]
    with pytest.raises(il.InputError, match=r"index 0: base_answer is the float 7\.0.*dtype=str"):
        from_frame(pd.read_csv(io.StringIO(text)), columns=columns)
    with pytest.raises(il.InputError, match=r"index 'k': source_answer is missing.*keep_default_na=False"):
        from_frame(pd.DataFrame([ROW | {"source_answer": pd.NA}], index=["k"]))
    with pytest.warns(UserWarning, match="base_answer is not text, and is read as '7'"):
        assert from_frame(pd.DataFrame([ROW | {"base_answer": 7, "weight": 0.5}]))[0].base_answer == "7"


def test_huggingface():
    datasets = pytest.importorskip("datasets")
    data = datasets.Dataset.from_list([ROW | {"extra": 1.5}])
    for form in (data, data.with_format("pandas"), data.to_iterable_dataset()):
        assert list(from_huggingface(form)) == [PAIR]
    labelled = datasets.Dataset.from_list([ROW | {"label": 1}])
    labelled = labelled.cast_column("label", datasets.ClassLabel(names=["no", "yes"]))
    assert from_huggingface(labelled, columns={"base_answer": "label"})[0].base_answer == "yes"
    with pytest.raises(il.InputError, match=r"splits \['train'\]"):
        from_huggingface(datasets.DatasetDict(train=data))


def test_a_template_takes_rows_in_any_form(tmp_path):
    rows = [{"country": "Peru ", "base_ask": "capital", "source_ask": "main language", **ANSWERS}]
    pd.DataFrame(rows).to_csv(tmp_path / "slots.csv")
    expected = il.ContrastPair(tagged("{Peru} <capital>?"), tagged("{Peru} <main language>?"), "x", "y")
    for form in (rows, pd.DataFrame(rows), tmp_path / "slots.csv"):
        assert list(from_template("{{{country}}} {ask}?", form)) == [expected]


def test_a_template_may_be_messages_with_tags_of_their_own():
    template = [
        {"role": "system", "content": tagged("<Reply in{language}>")},
        {"role": "user", "content": "{n}"},
    ]
    rows = [{"a": " French", "source_language": " German", "n": 3, **ANSWERS}]
    [pair] = from_template(template, rows, columns={"base_language": "a"})
    assert pair.base == [
        {"role": "system", "content": tagged("<Reply in French>")},
        {"role": "user", "content": "3"},
    ]
    assert pair.source[0]["content"] == tagged("<Reply in German>")


@pytest.mark.parametrize(
    ("template", "row", "message"),
    [
        ("say {w}", {"base_w": "a"}, r"rows\[0\]: \{w\} needs either.*it has base_w"),
        ("say {w}", {"w": "a", "base_w": "a", "source_w": "b"}, "needs either"),
        ("say {w}", {"w": "a"}, "no slot differs"),
        ('{"key": 1} {w}', {"w": "a"}, "not a slot"),
        ("say {w", {"w": "a"}, "can't be read"),
        ("say w", {"w": "a"}, "has no slot"),
    ],
)
def test_faulty_templates(template, row, message):
    with pytest.raises(il.InputError, match=message):
        from_template(template, [row | ANSWERS])


def test_a_misspelt_keyword_is_refused_before_the_table_is_read():
    for make in (
        il.datasets.read,
        il.datasets.from_frame,
        il.datasets.from_huggingface,
        il.datasets.key_value,
    ):
        with pytest.raises(TypeError, match="unexpected keyword argument 'column'"):
            make("absent.csv", column={})
    with pytest.raises(TypeError, match="unexpected keyword argument 'column'"):
        il.datasets.from_template("{word}", "absent.csv", column={})


def test_a_name_of_none_is_the_default_one():
    frame = pd.DataFrame([{"base": PAIR.base, "source": PAIR.source, **ANSWERS}])
    assert from_frame(frame, name=None).name == "custom"
