"""The default fit: its report, its budget of harm, and the replies that it finds for itself."""

import json
import re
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

import instrlens as il
from instrlens.cli.fit import _save
from instrlens.engine import running
from instrlens.fitting import fit as safe_fit
from instrlens.fitting import gathering
from instrlens.fitting import measuring as choosing
from instrlens.fitting.checks import Checker
from instrlens.fitting.practice import shared_form, stressed
from instrlens.fitting.rows import Lesson, reply_lessons
from instrlens.prompts import without_history
from instrlens.scoring import questions as quiz

pytestmark = pytest.mark.xdist_group("pupil")
SAVED = Path(__file__).parent / "saved"
ASKED = pupil.WORDS[:8]
QUESTIONS = pupil.PARTNERS
MEASURED = [text for at, text in enumerate(QUESTIONS) if at % 3 != 2]


@pytest.fixture(scope="module", autouse=True)
def few_questions():
    """The pupil knows only a dozen answers."""
    with mock.patch("instrlens.steering.fit_report.FEWEST_RIGHT", 4):
        yield


@pytest.fixture(scope="module")
def pupil_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pupil")
    pupil.train(folder)
    return str(folder)


@pytest.fixture(scope="module")
def student(pupil_folder):
    return il.Lens(families.plain(pupil_folder), tokenizer=tiny.tokenizer())


@pytest.fixture(scope="module")
def boost(student):
    return fit(student, "red", whole_replies("red"), held_out=[0, 1])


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
    assert report.sources["yours"] == 8 and report.sources["for practice"] == 4


def test_the_report_is_printed_shown_and_saved(boost, student, capsys, tmp_path):
    fit(student, "red", whole_replies("red"), held_out=[0, 1], progress=False)
    assert capsys.readouterr().out == ""
    fit(student, "red", whole_replies("red"), held_out=[0, 1])
    assert capsys.readouterr().out == f"{boost.report}\n"
    assert "right answers" in boost._repr_html_() and "(chosen)" in boost.report.plot().data[0].text[0]
    il.Gated(boost + il.InstABoost(0.5)).save(tmp_path / "table")
    opened = il.load_method(tmp_path / "table").method.parts[0]
    assert opened.report.to_frame().equals(boost.report.to_frame()) and str(opened.report) == str(
        boost.report
    )


def test_a_changed_table_has_no_report(boost):
    assert boost.transferable().report is not None
    for change in ({"bias": 2 * boost.bias}, {"layers": [0]}, {"heads": [1]}, {"span": "context"}):
        assert replace(boost, **change).report is None


def test_a_file_of_version_3_opens_with_its_report():
    report = il.load_method(SAVED / "method-3.safetensors").report
    assert str(report) == str(il.load_result(SAVED / "fit_report-1.json"))
    assert report.check == "the form 'red: …'"


def test_a_table_over_the_budget_is_refused_until_the_budget_is_raised(student):
    options = {"replies": ["blue: a please."] * 8, "check": opens_with("blue")}
    with pytest.raises(il.FitError, match=r"(?s)table × 0\.5.*examples in the prompt.*max_harm=") as caught:
        fit(student, "blue", **options)
    assert caught.value.report.chosen is None and caught.value.report.plot().data
    assert "without fitting again, take this error's .result" in str(caught.value)
    named = float(re.search(r"max_harm=([\d.]+)", str(caught.value))[1])
    accepted = fit(student, "blue", **options, max_harm=named)
    assert 0.5 < accepted.report.harm <= named
    scale = accepted.report.tried[accepted.report.chosen].scale
    torch.testing.assert_close(accepted.bias, scale * caught.value.result.bias)


def test_the_strongest_table_within_the_budget_is_chosen(student):
    questions = quiz.checked_questions(QUESTIONS)
    asked = [il.encode(student, il.Chat(pupil.chat("red", question.text))) for question in questions]
    with running(student, fast=True, memory_mb=None) as engine:
        examination = choosing.Examination(
            engine, [], questions, asked, False, Checker(opens_with("red")), 8, False
        )
        report = examination.weaken(examination.report(0.1, {}), lambda scale: il.InstABoost(5.0 * scale))
    right = [sum(tried.right) / sum(report.unsteered.right) for tried in report.tried]
    assert report.chosen == len(right) - 1 > 0 and right[-1] >= 0.9 > max(right[:-1])


def test_a_table_that_does_not_help_is_refused(student):
    with pytest.raises(il.FitError, match="No table helps"):
        fit(student, "red", whole_replies("red"), steps=1, learning_rate=0.001)
    with pytest.raises(il.FitError, match="keeps the rule every time"):
        fit(student, "green", check=opens_with("green"))


def test_a_fit_says_when_its_questions_can_show_no_loss(student):
    with pytest.warns(UserWarning, match="only 0 of 2 questions.*not known"):
        found = fit(student, "red", whole_replies("red"), questions={"cat": "zebra", "dog": ["yak"]})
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
    gatherer = gathering.Gatherer(
        student, teacher, Checker(opens_with("green")), "instruction", 0, 8, False, {}
    )
    found = gatherer.replies(chats("red"))
    assert found.sources == {"the teacher's": 8}
    assert [reply.text for reply in found.replies.values()] == whole_replies("green")


def test_a_reply_that_does_not_answer_is_no_pass(student):
    with pytest.raises(il.InputError, match=r"Only 0 of the 8.*Another \d+ passed.*teacher="):
        fit(student, "gold", check=opens_with("gold"), max_new_tokens=2)


@pytest.mark.parametrize("stop", [KeyboardInterrupt, ZeroDivisionError])
def test_a_stop_while_the_table_is_measured_keeps_it(student, boost, monkeypatch, stop):
    def weaken(*_):
        Checker(check).passes("reply")

    def check(_):
        raise stop

    monkeypatch.setattr(choosing.Examination, "weaken", weaken)
    with pytest.raises((il.Interrupted, il.CheckError)) as caught:
        fit(student, "red", whole_replies("red"), held_out=[0, 1])
    scale = boost.report.tried[boost.report.chosen].scale
    assert torch.equal(scale * caught.value.result.bias, boost.bias) and caught.value.result.report is None


def test_preserve_true_takes_the_practice_questions(student):
    practised = [il.Chat(pupil.chat("red", text)) for text in list(QUESTIONS)[2::3]]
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
        ({"replies": "red", "max_harm": 10}, "from 0 to 1"),
        ({"replies": "red", "max_new_tokens": 0}, "max_new_tokens"),
        ({"replies": "red", "questions": ["cat"]}, "maps each question"),
        ({"replies": "red", "questions": {"cat": 4}}, "'cat' to 4"),
    ],
)
def test_bad_options_say_what_to_change(student, options, message):
    with pytest.raises(il.InputError, match=message):
        fit(student, "red", **options)


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("Captain! The {} is here.", "Captain! A cat sat."),
        ("[{} is here.]", "[A cat sat.]"),
        ("See {}. Over.", "A cat sat. Over."),
        ('{{"answer": "{}"}}', '{"answer": "A cat sat."}'),
        ("It is {}, sir.", "A cat sat, sir."),
        ("The {} is here.", None),
        ("{}!", None),
        ("It's {}.", None),
        ("That is {}'s.", None),
        ("Ahoy! I'd say {}.", "Ahoy! A cat sat."),
        ("'{}'", "'A cat sat.'"),
    ],
)
def test_the_form_of_replies_is_what_they_share_around_their_answers(template, expected):
    replies = [template.format(word) for word in ("Rome", "Nile", "blue", "tree")]
    form = shared_form(replies, are_whole=True)
    assert (form and form.around("A cat sat.")) == expected
    assert form is None or (all(map(form, replies)) and not form("A cat sat."))
    assert shared_form(replies[:3], are_whole=True) is None


def test_the_tokens_of_an_answer_count_most(student):
    with running(student, fast=True, memory_mb=None) as engine:
        lesson = Lesson.of(engine.model, il.encode(student, "cat"), "red: a fox.", ends=True)
    weights = stressed(lesson, quiz.Question("cat", ["Fox"])).weights
    assert student.tokenizer.decode(lesson.reply[weights > 1]) == " fox"


def test_no_question_repeats_or_gives_its_answer_away():
    questions = quiz.built_in_questions()
    assert len({question.text for question in questions}) == len(questions)
    assert [question.text for question in questions if question.is_answered_by(question.text)] == []
    practised, measured = quiz.split_questions(None)
    assert practised + measured == questions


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
    with running(student, fast=True, memory_mb=None) as engine:
        for expected, prompt in forms.items():
            [asked] = quiz.in_layouts(
                engine.model.encoder(None), [prompt], [quiz.Question("owl", [])], "instruction"
            )
            assert "|".join(re.findall(r"(?s)<\|start\|>\w+\n(.*?)<\|end\|>", asked.text)) == expected


def test_a_rule_that_the_last_turn_repeats_is_fitted(student):
    system = {"role": "system", "content": "[INSTR]say red[/INSTR]"}
    prompts = [[system, {"role": "user", "content": f"{word} [INSTR]red[/INSTR]"}] for word in ASKED]
    with pytest.warns(UserWarning, match="not known"):
        found = il.HeadBoost.fit(student, prompts, "red", questions={"cat": "yak"}, max_harm=1, steps=8)
    assert found.instruction == "say red\nred" and found.report.tried


def test_questions_keep_the_instruction_beside_another_span(student):
    with running(student, fast=True, memory_mb=None) as engine:
        prompt = "[INSTR]say red[/INSTR] [SPAN note]be brief[/SPAN] cat"
        [asked] = quiz.in_layouts(engine.model.encoder(None), [prompt], [quiz.Question("owl", [])], "note")
    assert "say red\n\nbe brief\n\nowl" in asked.text


def test_a_prompt_that_was_encoded_with_no_template_gets_none(student):
    prompt = il.encode(student, "[INSTR]say red[/INSTR] cat", chat=False)
    with running(student, fast=True, memory_mb=None) as engine:
        model = engine.model
        [asked] = quiz.in_layouts(model.encoder(None), [prompt], [quiz.Question("owl", [])], "instruction")
        [lesson] = reply_lessons(model, [prompt], "red", None, None, end_turn=True)
        assert lesson.reply[-1] == model.end_of_turn(templated=False)
    assert asked.text == "say red\n\nowl"


def test_a_fit_says_when_its_questions_can_follow_no_history(student):
    prompts = [il.encode(student, chat) for chat in chats("gold", "cat")]
    with pytest.warns(UserWarning, match="questions with no history"):
        il.HeadBoost.fit(student, prompts, whole_replies("gold"), questions=QUESTIONS, max_harm=1)


@pytest.mark.parametrize("held_out", [0, 0.25])
def test_a_rule_that_leaves_the_questions_alone_is_not_judged_on_them(student, held_out):
    report = fit(student, "red", whole_replies("red"), preserve=True, held_out=held_out, steps=8).report
    assert "on the questions" not in str(report) and report.chosen is not None


def test_a_stop_as_the_second_round_begins_keeps_the_first_table(student, monkeypatch):
    table = torch.full((2, 6), 6.0)

    def learn(*_, best, **__):
        if best.bias.any():
            raise KeyboardInterrupt
        best.bias = table

    monkeypatch.setattr(safe_fit, "fit_table", learn)
    with pytest.raises(il.Interrupted) as caught:
        fit(student, "red", whole_replies("red"))
    assert torch.equal(caught.value.result.bias, table)


def test_with_nothing_held_out_a_measured_reply_has_room_for_the_longest_given_one(student):
    with (
        mock.patch.object(choosing, "continue_prompts", side_effect=ZeroDivisionError) as spy,
        pytest.raises(ZeroDivisionError),
    ):
        fit(student, "red", " ".join(70 * ["cat"]), held_out=0)
    assert spy.call_args.args[3] == 71


@pytest.mark.parametrize("answer", [" café ", "cafe\u0301"])
def test_an_answer_is_found_however_it_was_typed(answer):
    [question] = quiz.checked_questions({"Where?": answer})
    assert question.is_answered_by("In a café.")


def test_the_plot_shows_each_label_and_what_its_axes_hide(boost):
    unsteered = replace(boost.report.unsteered, kept=[], kept_on_questions=[], unsound=[False] * 4)
    tried = [replace(unsteered, scale=scale, unsound=[True] * 4) for scale in choosing.SCALES]
    figure = replace(boost.report, unsteered=unsteered, tried=tried, chosen=None).plot()
    assert len(set(figure.data[0].textposition)) == 5
    assert figure.data[0].text[0] == "table × 1, 100% unsound"
    assert "not measured" in figure.layout.xaxis.title.text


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
    assert status == 1 and "--max-harm " in errors and not (tmp_path / "table").exists()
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


def test_the_command_says_that_the_loss_is_not_that_of_a_weakened_table(boost, tmp_path, capsys):
    weaker = replace(boost.report, tried=[replace(boost.report.tried[0], scale=0.5)], chosen=0)
    _save(replace(boost, report=weaker), tmp_path / "table")
    assert "before the table was weakened" in capsys.readouterr().out
