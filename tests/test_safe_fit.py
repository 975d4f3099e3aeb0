"""The default fit: its report, its budget of harm, and the replies that it finds for itself."""

import json
import re
import warnings
from dataclasses import replace
from pathlib import Path
from unittest import mock

import families
import pupil
import pytest
import tiny
import torch
from scipy.stats import binomtest
from test_head_boost import logits_under
from tqdm import tqdm

import instrlens as il
from instrlens.engine import adapter_of
from instrlens.fitting import Fit, FitOptions
from instrlens.fitting.learning import Learning
from instrlens.fitting.measuring import Measuring
from instrlens.fitting.rows import given_rows
from instrlens.prompts import without_history
from instrlens.scoring import checked_questions, find_answer, in_prompts, open_requests, split_questions

pytestmark = pytest.mark.xdist_group("pupil")
SAVED = Path(__file__).parent / "saved"
ASKED = pupil.WORDS[:8]
QUESTIONS = pupil.PARTNERS
# With the first two prompts held out, these are the questions that a fit learns neither as prompts nor as practice.
MEASURED = [*pupil.WORDS[:2], *pupil.WORDS[9:11]]


@pytest.fixture(scope="module", autouse=True)
def few_questions():
    """The pupil knows only a dozen answers, and no open request."""
    with (
        mock.patch("instrlens.steering.fit_report.FEWEST_BEFORE", 2),
        mock.patch("instrlens.scoring.harm.FEWEST_BEFORE", 2),
        mock.patch("instrlens.fitting.requests.open_requests", lambda: ([], [])),
    ):
        yield


@pytest.fixture(scope="module")
def student(pupil_folder):
    return il.Lens(families.plain(pupil_folder), tokenizer=tiny.tokenizer())


@pytest.fixture(scope="module")
def boost(student):
    return fit(student, "red", whole_replies("red"), check=opens_with("red"), held_out=[0, 1])


def chats(colour, history=None):
    return [il.Chat(pupil.chat(colour, word, history)) for word in ASKED]


def whole_replies(colour):
    return [f"{colour}: {pupil.answer(word)}" for word in ASKED]


def opens_with(colour):
    return lambda reply: reply.startswith(colour)


def fit(model, colour, replies=None, history=None, **options):
    return il.HeadBoost.fit(model, chats(colour, history), replies, **{"questions": QUESTIONS} | options)


def greedy(folder, table, messages):
    """A reply from plain transformers, with the table in every softmax."""
    eager, tokenizer = families.plain(folder, attn_implementation="eager"), tiny.tokenizer()
    prompt = tokenizer.encode(
        tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    )
    new = []
    while len(new) < 32 and 3 not in new:
        new.append(int(logits_under(eager, torch.tensor(prompt + new), [4, 5], table)[-1].argmax()))
    return tokenizer.decode(new, skip_special_tokens=True)


def test_the_report_holds_what_plain_transformers_replies(boost, pupil_folder):
    report = boost.report
    for tried, table in ((report.unsteered, 0 * boost.bias), (report.tried[report.chosen], boost.bias)):
        said = [greedy(pupil_folder, table, pupil.chat("red", text)) for text in [*ASKED[:2], *MEASURED]]
        assert tried.kept + tried.kept_on_questions == [reply.startswith("red:") for reply in said]
        assert tried.right == [
            QUESTIONS[text] in re.findall(r"\w+", reply)
            for text, reply in zip(MEASURED, said[2:], strict=True)
        ]
    assert report.unsteered.keeping < 0.2 and tried.keeping > 0.8 and report.harm <= 0.1
    [row] = report.to_frame().query("chosen and measure == 'right answers'").itertuples()
    interval = binomtest(sum(tried.right), len(MEASURED)).proportion_ci(method="wilson")
    assert (row.low, row.high) == pytest.approx(interval)
    assert report.sources["yours"] == 6 and sum(report.sources.values()) == 8


def test_the_report_is_printed_shown_and_saved(boost, student, capsys, tmp_path):
    options = {"check": opens_with("red"), "held_out": [0, 1]}
    fit(student, "red", whole_replies("red"), **options, progress=False)
    assert capsys.readouterr().out == ""
    fit(student, "red", whole_replies("red"), **options)
    assert capsys.readouterr().out == f"{boost.report}\n"
    assert "right answers" in boost._repr_html_() and boost.report.plot().data[1].x[0] == 1
    il.Gated(boost + il.InstABoost(0.5)).save(tmp_path / "table")
    opened = il.load_method(tmp_path / "table").method.parts[0]
    assert opened.report.to_frame().equals(boost.report.to_frame()) and str(opened.report) == str(
        boost.report
    )


def test_each_progress_bar_says_which_step_it_is_of(student, monkeypatch):
    labels = []

    def bar(items, desc, **options):
        labels.extend([] if options["disable"] else [desc])
        return tqdm(items, disable=True)

    monkeypatch.setattr("instrlens.results.progress.tqdm", bar)
    fit(student, "red", whole_replies("red"), check=opens_with("red"), held_out=[0, 1], progress=True)
    assert [label[:3] for label in dict.fromkeys(labels)] == ["1/4", "2/4", "3/4", "4/4"]


def test_a_changed_table_has_no_report(boost):
    assert boost.transferable().report is not None
    for change in ({"bias": 2 * boost.bias}, {"layers": [0]}, {"heads": [1]}, {"span": "context"}):
        assert replace(boost, **change).report is None


def test_a_file_of_version_3_opens_with_its_report():
    report = il.load_method(SAVED / "method-3.safetensors").report
    assert str(report) == str(il.load_result(SAVED / "fit_report-1.json"))
    assert report.check == "the form 'red: …'"
    assert "judging" not in str(report) and "cut off" not in str(report)


def test_a_file_of_version_4_opens_with_its_verdicts():
    report = il.load_method(SAVED / "method-4-report.safetensors").report
    assert str(report) == str(il.load_result(SAVED / "fit_report-2.json"))
    assert report.tried[0].verdicts == ["passes"] * 6 and report.judged == "whole replies"


def test_a_table_over_the_budget_is_refused_until_the_budget_is_raised(student):
    options = {"replies": ["blue: a please."] * 8, "check": opens_with("blue")}
    with pytest.raises(
        il.FitError, match=r"(?s)Lost: right answers.*examples in the prompt.*max_harm="
    ) as caught:
        fit(student, "blue", **options)
    assert caught.value.report.chosen is None and caught.value.report.plot().data
    assert "without fitting again, take this error's .result" in str(caught.value)
    named = float(re.search(r"max_harm=([\d.]+)", str(caught.value))[1])
    accepted = fit(student, "blue", **options, max_harm=named)
    assert 0.5 < accepted.report.harm <= named
    refused = caught.value.result
    assert torch.equal(refused.bias, accepted.bias) and refused.report.harm == accepted.report.harm


def test_a_table_that_does_not_help_is_refused(student):
    with pytest.raises(il.FitError, match="doesn't help"):
        fit(student, "red", whole_replies("red"), check=opens_with("red"), steps=1, learning_rate=0.001)
    with pytest.raises(il.FitError, match="keeps the rule every time"):
        fit(student, "green", check=opens_with("green"))


def test_a_fit_says_when_its_questions_can_show_no_loss(student):
    with pytest.warns(UserWarning, match="only 0 of 2 questions.*not known"):
        found = fit(student, "red", whole_replies("red"), questions={"pick": "zebra", "name": ["yak"]})
    assert "not known" in str(found.report) and found.report.harm is None


def test_a_gain_on_the_questions_alone_is_no_help(boost):
    before = replace(boost.report.unsteered, kept=[False] * 4)
    after = boost.report.tried[boost.report.chosen]
    report = replace(boost.report, unsteered=before)
    assert not report.helps(replace(after, kept=[False] * 4))
    assert report.helps(replace(after, kept=[True, False, False, False]))


def test_replies_that_fail_their_own_check_are_named(student):
    with pytest.warns(UserWarning, match="1 of your 8 replies fail the check.*reply 7"):
        fit(student, "red", [*whole_replies("red")[:7], "a fox."], check=opens_with("red"))


def test_a_rule_that_is_dropped_in_a_chat_is_fitted_from_a_check_alone(student, pupil_folder):
    found = fit(student, "gold", history="cat", check=opens_with("gold"))
    assert found.report.sources["from a short chat"] >= 6
    for word in pupil.WORDS[8:]:
        messages = pupil.chat("gold", word, "dog")
        assert greedy(pupil_folder, 0 * found.bias, messages) == pupil.answer(word)
        assert greedy(pupil_folder, found.bias, messages) == f"gold: {pupil.answer(word)}"


def test_a_teacher_writes_what_the_model_does_not(student, pupil_folder):
    template = tiny.CHAT.replace("m.content", "m.content.replace('red', 'green')")
    teacher = il.Lens(families.plain(pupil_folder), tokenizer=tiny.tokenizer(template))
    options = {"check": opens_with("green"), "max_harm": None, "steps": 2}
    taught = fit(student, "red", teacher=teacher, **options)
    assert torch.equal(taught.bias, fit(student, "red", whole_replies("green"), **options).bias)


def test_a_reply_that_does_not_answer_is_no_pass(student):
    with pytest.raises(il.InputError, match=r"Only 0 of the 7.*Another \d+ passed.*teacher="):
        fit(student, "gold", check=opens_with("gold"), max_new_tokens=2)


@pytest.mark.parametrize("stop", [KeyboardInterrupt, ZeroDivisionError])
def test_a_stop_while_the_table_is_measured_keeps_it(student, boost, monkeypatch, stop):
    monkeypatch.setattr(Measuring, "of", mock.Mock(side_effect=stop))
    with pytest.raises((il.Interrupted, ZeroDivisionError)) as caught:
        fit(student, "red", whole_replies("red"), check=opens_with("red"), held_out=[0, 1])
    assert torch.equal(caught.value.result.bias, boost.bias) and caught.value.result.report is None


def test_preserve_true_takes_the_practice_questions(student):
    practised = [il.Chat(pupil.chat("red", text)) for text in list(QUESTIONS)[8::3]]
    tables = [
        fit(student, "red", "red", preserve=kept, max_harm=None, steps=4).bias
        for kept in (True, practised, ())
    ]
    assert torch.equal(tables[0], tables[1]) and not torch.equal(tables[0], tables[2])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "or check="),
        ({"check": "red"}, "A check is a function"),
        ({"replies": "red", "teacher": "large"}, "Give check= too"),
        ({"check": [opens_with("red"), opens_with("gold")]}, "Give each once"),
        ({"replies": "red", "keep": [len]}, "keep is a list"),
        ({"replies": "red", "max_harm": 10}, "from 0 to 1"),
        ({"replies": "red", "max_new_tokens": 0}, "max_new_tokens"),
        ({"replies": "red", "questions": ["cat"]}, "maps each question"),
        ({"replies": "red", "questions": {"cat": 4}}, "'cat' to 4"),
    ],
)
def test_bad_options_say_what_to_change(student, options, message):
    with pytest.raises(il.InputError, match=message):
        fit(student, "red", **options)


def test_no_question_repeats_or_gives_its_answer_away():
    practised, measured = split_questions(None)
    assert len({one.request for some in (practised, measured, *open_requests()) for one in some}) == 320
    assert [one.request for one in practised + measured if find_answer(one, one.request)] == []


@pytest.mark.parametrize(
    ("answer", "right", "wrong"),
    [
        ("five", ["Five.", "It is five-", "**five**", "two fives"], ["twenty-five", "five-fold", "fiver"]),
        ("2", ["2.", "It is 2, yes", "(2)"], ["2.5", "1.2", "12", "1/2", "2,000"]),
        ("кот", ["Это Кот."], ["который", "скот"]),
        ("Italie", ["C'est l'Italie.", "Italie's"], ["Italien"]),
        ("東京", ["首都は東京です"], ["京都"]),
    ],
)
def test_a_right_answer_is_a_whole_word(answer, right, wrong):
    question = il.Example("Which?", answer=[answer])
    assert [text for text in right + wrong if find_answer(question, text)] == right


def asking_owl(model, prompt, span="instruction"):
    encoder = adapter_of(model).encoder(None)
    [asked] = in_prompts(encoder, [prompt], [il.Example("owl")], span)
    return encoder(asked)


def test_a_question_takes_the_place_of_the_last_request(student):
    history = pupil.chat("red", "cat", "dog")
    forms = {
        "say red|dog|please|owl": il.Chat(history),
        "say red|owl": without_history(il.Chat(history)),
        "say red\n\nowl": "[INSTR]say red[/INSTR] cat",
        "owl\n\nsay red": il.Prompt(instruction="say red", context="cat", instruction_last=True),
        "owl\n\nsay blue": "cat [INSTR]say blue[/INSTR]",
        "say gold|owl": il.encode(student, il.Chat(pupil.chat("gold", "cat"))),
        "say red|dog|please|be brief\n\nowl": pupil.chat("red", "[INSTR]be brief[/INSTR] cat", "dog"),
        "dog|please|owl|say red": il.Chat([*history[1:], history[0]]),
    }
    for expected, prompt in forms.items():
        text = asking_owl(student, prompt).text
        assert "|".join(re.findall(r"(?s)<\|start\|>\w+\n(.*?)<\|end\|>", text)) == expected


def test_a_rule_that_the_last_turn_repeats_is_fitted(student):
    system = {"role": "system", "content": "[INSTR]say red[/INSTR]"}
    prompts = [[system, {"role": "user", "content": f"{word} [INSTR]red[/INSTR]"}] for word in ASKED]
    with pytest.warns(UserWarning, match="not known"):
        found = il.HeadBoost.fit(student, prompts, "red", questions={"pick": "yak"}, max_harm=1, steps=8)
    assert found.instruction == "say red\nred" and found.report.tried


def test_questions_keep_the_instruction_beside_another_span(student):
    asked = asking_owl(student, "[INSTR]say red[/INSTR] [SPAN note]be brief[/SPAN] cat", "note")
    assert "say red\n\nbe brief\n\nowl" in asked.text


def test_a_prompt_that_was_encoded_with_no_template_gets_none(student):
    prompt = il.encode(student, "[INSTR]say red[/INSTR] cat", chat=False)
    model = adapter_of(student)
    [row] = given_rows(model, [prompt], "red", None, end_turn=True)
    assert row.reply[-1] == model.end_of_turn(templated=False)
    assert asking_owl(student, prompt).text == "say red\n\nowl"


def test_a_fit_says_when_its_questions_can_follow_no_history(student):
    prompts = [il.encode(student, chat) for chat in chats("gold", "cat")]
    with pytest.warns(UserWarning, match="questions with no history"):
        il.HeadBoost.fit(student, prompts, whole_replies("gold"), questions=QUESTIONS, max_harm=1)


@pytest.mark.parametrize("held_out", [0, 0.25])
def test_a_rule_that_leaves_the_questions_alone_is_not_judged_on_them(student, held_out):
    options = {"check": opens_with("red"), "preserve": True, "held_out": held_out, "steps": 8}
    report = fit(student, "red", whole_replies("red"), **options).report
    assert "on the questions" not in str(report) and report.chosen is not None


def test_a_report_counts_each_request_once_and_none_that_was_learnt(student):
    words = [*ASKED[1:], *["cat"] * 30, ASKED[1]]
    prompts = [pupil.chat("red", word) for word in words]
    replies = [f"red: {pupil.answer(word)}" for word in words]
    questions = {"name": "x", "Name": "x", "name!": "x", "Dog?": "x", "pick": "x"}
    options = {
        "questions": questions,
        "check": opens_with("red"),
        "held_out": range(7, 38),
        "steps": 8,
        "max_harm": 1,
    }
    with pytest.warns(UserWarning, match="not known"):
        report = il.HeadBoost.fit(student, list(map(il.Chat, prompts)), replies, **options).report
    assert (len(report.unsteered.kept), len(report.unsteered.right)) == (1, 2)
    assert report.left_out == {"that repeat another": 30, "that it learnt from": 2}
    assert "repeat another are not counted: 30" in str(report)
    with pytest.raises(il.InputError, match="every one of the questions"):
        fit(student, "red", whole_replies("red"), questions={ASKED[3]: "x"}, held_out=[0])


def test_a_held_out_prompt_is_neither_learnt_nor_chooses_the_method(student):
    with mock.patch.object(Learning, "run", autospec=True) as run, pytest.raises(il.FitError):
        fit(student, "red", whole_replies("red"), held_out=[0, 1, 7])
    _, rows, validation, _ = run.call_args.args
    learnt = {row.prompt.messages[-1]["content"] for row in rows}
    assert learnt and not learnt & {*ASKED[:2], ASKED[7], *MEASURED} and not validation


def test_with_no_check_the_harm_is_measured_and_the_rule_is_not(student):
    report = fit(student, "red", whole_replies("red"), held_out=[0, 1]).report
    assert "rule is not measured" in str(report) and "rule kept" not in str(report) and report.harm <= 0.1


def test_keys_and_values_are_fitted_on_the_same_rows_and_report(student, pupil_folder, tmp_path):
    options = FitOptions(model=student, check=opens_with("red"), questions=QUESTIONS, held_out=[0, 1])
    shared = Fit(chats("red"), whole_replies("red"), options)
    table, found = shared.run(il.HeadBoost), shared.run(il.KVBoost)
    assert found.report.unsteered == table.report.unsteered and "KVBoost" in str(found.report)
    found.save(tmp_path / "kv")
    opened = il.load_method(tmp_path / "kv")
    assert str(opened.report) == str(found.report) and replace(found, change=2 * found.change).report is None
    served = il.steered(families.plain(pupil_folder), tiny.tokenizer(), opened)
    for word in MEASURED:
        prompt = il.encode(student, pupil.chat("red", word)).tokens
        new = served.generate(prompt[None], max_new_tokens=12, do_sample=False)[0, len(prompt) :]
        assert tiny.tokenizer().decode(new, skip_special_tokens=True) == f"red: {pupil.answer(word)}"


def test_each_rule_is_reported_apart_and_one_that_was_kept_counts_as_harm(student):
    taught = [il.Rule("say", lambda reply: ":" in reply), il.Rule("red", opens_with("red"))]
    short = il.Rule("Be brief.", lambda reply: len(reply.split()) < 3)
    with pytest.raises(il.FitError, match=r"harm is 100%, in passes of 'Be brief\.'") as caught:
        fit(student, "red", whole_replies("red"), check=taught, keep=[short], held_out=[0, 1])
    found = caught.value.result
    assert found.instruction == "say red"
    assert found.report.tried[0].rules == {"say": [True] * 6, "red": [True] * 6, "Be brief.": [False] * 6}


@pytest.mark.parametrize("form", [list, il.Chat])
def test_a_rule_marks_its_text_and_counts_only_where_it_applies(student, form):
    covered = [*ASKED[1:7], MEASURED[-1]]
    rule = il.Rule("red", opens_with("red"), lambda messages: messages[-1]["content"] in covered)
    prompts = [form(pupil.chat("red", word)) for word in ASKED]
    replies = [*whole_replies("red")[:7], pupil.answer(ASKED[7])]
    options = {"check": rule, "questions": QUESTIONS, "held_out": [0, 1], "max_harm": 1}
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        found = il.HeadBoost.fit(student, prompts, replies, **options)
    assert found.instruction == "red"
    for result in (found.report.unsteered, *found.report.tried):
        applies = [verdict != "not_applicable" for verdict in result.verdicts]
        assert applies == [word in covered for word in [*ASKED[:2], *MEASURED]]
        assert (len(result.kept), len(result.kept_on_questions), len(result.right)) == (1, 2, 4)
    assert "doesn't apply to 3 of the 6" in str(found.report)
    with pytest.raises(il.InputError, match="Prompt 7: the rule 'red' is not in the system turn"):
        il.HeadBoost.fit(student, [*prompts[1:], form(pupil.chat("gold", "cat"))], replies, **options)


def test_replies_are_gathered_only_where_the_rule_applies(student):
    rule = il.Rule("say gold", opens_with("gold"), lambda messages: messages[-1]["content"] in ASKED[:3])
    with pytest.raises(il.InputError, match=r"Only 3 of the 8.*Another 5 prompts.*doesn't apply"):
        fit(student, "gold", check=rule, held_out=0)


@pytest.mark.parametrize("answer", [" café ", "cafe\u0301"])
def test_an_answer_is_found_however_it_was_typed(answer):
    [question] = checked_questions({"Where?": answer})
    assert find_answer(question, "In a café.")


@pytest.fixture
def fit_command(command, pupil_folder, tmp_path):
    def run(rows, *flags):
        (tmp_path / "chats.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        (tmp_path / "questions.json").write_text(json.dumps(QUESTIONS))
        files = ["--data", tmp_path / "chats.jsonl", "--questions", tmp_path / "questions.json"]
        return command("fit", "--model", pupil_folder, *files, "--out", tmp_path / "table", *flags)

    return run


def test_the_command_fits_chats_with_their_history_from_a_check(fit_command, student, tmp_path):
    rows = [{"messages": pupil.chat("gold", word, "cat")} for word in ASKED]
    status, printed, _ = fit_command(
        rows, "--check", "regex:^gold", "--learning-rate", 0.4, "--held-out", 0.25
    )
    expected = fit(student, "gold", history="cat", check=opens_with("gold"), learning_rate=0.4, held_out=0.25)
    saved = il.load_method(tmp_path / "table")
    assert status == 0 and str(saved.report) in printed
    torch.testing.assert_close(saved.bias, expected.bias, atol=0.02, rtol=0)


def test_the_command_writes_no_table_over_its_budget(fit_command, tmp_path):
    rows = [
        {"messages": [*pupil.chat("blue", word), {"role": "assistant", "content": "blue: a please."}]}
        for word in ASKED
    ]
    status, _, errors = fit_command(rows, "--check", "regex:^blue")
    assert status == 1 and "max_harm= is --max-harm" in errors and not (tmp_path / "table").exists()
    assert fit_command(rows, "--max-harm", "none", "--steps", 2, "--held-out", 0)[0] == 0
    assert il.load_method(tmp_path / "table").report is None


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--gather"], "goes with --check"),
        (["--max-harm", "10%"], "from 0 to 1"),
        (["--check", "regex:red"], "Only 1 of the 8 rows"),
    ],
)
def test_the_command_refuses_flags_that_do_not_fit(fit_command, flags, message):
    rows = [{"instruction": "say red", "request": word, "reply": "red"} for word in ASKED]
    rows[1:] = [row | {"reply": ""} for row in rows[1:]] if "--check" in flags else rows[1:]
    status, _, errors = fit_command(rows, *flags)
    assert status == 1 and message in errors


def test_the_command_names_its_flags_when_too_few_replies_pass(fit_command):
    rows = [{"messages": pupil.chat("red", word)} for word in ASKED]
    status, _, errors = fit_command(rows, "--check", "regex:^yak", "--max-new-tokens", 2)
    assert status == 1 and "--teacher" in errors and "--max-new-tokens" in errors
