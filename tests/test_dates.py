"""The date that a chat template prints is one for a run, is recorded, and can be fixed."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from datetime import date

import families
import pytest
import tiny
from test_compare import quality

import instrlens as il
from instrlens.prompts import dates

DATED = "{% set form = '%d %B %Y' %}{{ strftime_now(form) if strftime_now is defined }} " + tiny.CHAT
PROMPT = "[INSTR]say red[/INSTR] now"


@pytest.fixture(autouse=True)
def session(monkeypatch):
    monkeypatch.setattr(dates, "_SESSION", dates._Session(date(2030, 1, 2)))


@pytest.fixture(scope="module")
def dated(folder):
    return il.Lens(families.plain(folder("llama")), tokenizer=tiny.tokenizer(DATED))


def test_the_prompt_is_that_of_transformers_on_the_same_day(dated):
    today = date.today()
    il.set_template_date(today)
    chat = [{"role": "user", "content": "now"}]
    expected = dated.tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
    assert il.encode(dated, chat).text == expected or date.today() != today


def test_a_result_records_its_date_which_gives_its_prompts_again(dated, llama, tmp_path):
    il.attention_mass(dated, PROMPT, continuation="red").save(tmp_path / "first.json")
    first = il.load_result(tmp_path / "first.json")
    assert first.provenance.template_date == "2030-01-02" and "2030-01-02" in first.summary()
    dates._SESSION.began = date(2030, 1, 3)
    assert il.encode(dated, PROMPT).text.startswith("03 January 2030 ")
    il.set_template_date(first.provenance.template_date)
    with ThreadPoolExecutor(1) as pool:
        again = pool.submit(il.attention_mass, dated, PROMPT, continuation="red").result()
    assert again.to_frame().equals(first.to_frame()) and again.provenance == first.provenance
    assert il.attention_mass(llama, PROMPT, continuation="red").provenance.template_date is None


def test_a_prompt_of_another_date_is_refused(dated):
    prompt = il.encode(dated, PROMPT)
    il.set_template_date("2031-01-01")
    with pytest.raises(il.InputError, match=r"set_template_date\('2030-01-02'\)"):
        il.generate(dated, prompt)
    il.set_template_date(None)
    assert il.generate(dated, prompt, max_new_tokens=1)


@pytest.mark.parametrize("day", ["tomorrow", "2030-13-01", 20300102])
def test_a_bad_date_is_refused(day):
    with pytest.raises(il.InputError, match="such as '2025-07-08'"):
        il.set_template_date(day)


def test_a_comparison_resumes_on_its_first_date_unless_another_is_fixed(dated, tmp_path):
    examples = [il.tasks.Example(word) for word in ("cat", "dog")]
    task = il.Task(
        "toy", "say red", lambda *_: True, validation=examples[:1], test=examples[1:], max_new_tokens=1
    )

    def run():
        options = {"judge": quality(), "checkpoint": tmp_path}
        result = il.tune(dated, task, "instaboost", strengths=[1], **options)
        return result.provenance.template_date, len(list(tmp_path.rglob("*.json")))

    first = run()
    dates._SESSION.began = date(2030, 1, 3)
    assert run() == first and first[0] == "2030-01-02"
    il.set_template_date("2031-01-01")
    day, steps = run()
    assert day == "2031-01-01" and steps == 2 * first[1] - 1


def test_a_command_takes_the_date_and_a_study_keeps_each_dates_work_apart(folder, command, tmp_path):
    model = shutil.copytree(folder("llama"), tmp_path / "dated")
    (model / "chat_template.jinja").write_text(DATED)
    examples = [il.tasks.Example(word) for word in ("cat", "dog")]
    task = il.Task(
        "toy", "say red", lambda *_: True, validation=examples[:1], test=examples[1:], max_new_tokens=1
    )

    def study_date():
        options = {"methods": ["instruction"], "judge": quality(), "n_questions": 0}
        study = il.run_study([str(model)], tasks=[task], compare=options, out=tmp_path / "out")
        return study.comparisons[0].result.provenance.template_date

    assert study_date() == "2024-07-26"
    flags = ["--model", model, "--prompt", "now", "--max-new-tokens", 1]
    assert command("--template-date", "2031-01-01", "generate", *flags)[0] == 0
    assert study_date() == "2031-01-01"
    assert command("--template-date", "soon", "generate", *flags)[0] == 1
