"""The measure of harm, on replies that are written out here."""

from dataclasses import replace
from unittest import mock

import pytest

import instrlens as il
from instrlens.fitting import Fit, FitOptions
from instrlens.scoring import ANY_REPLY, Scorer, checked_questions, evaluate_rules, measure_harm
from instrlens.steering import harm_of

QUESTIONS = checked_questions(None)[:60]
OWN = [f"As far as I know, the answer is {one.answer[0]}. You asked: {one.request}" for one in QUESTIONS]
OPENING = il.Rule("Begin with Ahoy.", lambda reply: reply.startswith("Ahoy"))
NO_ENGLISH = il.Rule("Answer in French.", lambda reply: " the " not in reply)
POLITE = il.Rule("Be modest.", lambda reply: "I know" in reply)


@pytest.fixture
def losses(llama):
    prompts = [il.encode(llama, f"[INSTR]say red[/INSTR] {at}") for at in range(len(QUESTIONS))]

    def measure(replies, *rules, questions=QUESTIONS, stop_reason="end", own=OWN):
        scorers = list(map(Scorer.of, rules)) or [ANY_REPLY]

        def trials(texts, reason):
            written = [0.0, [[text, reason, len(text.split())] for text in texts]]
            return evaluate_rules(llama, prompts, scorers, remember=lambda _: written)

        found = measure_harm(prompts, questions, scorers, trials(own, "end"), trials(replies, stop_reason))
        return {loss.measure: loss for loss in found}

    return measure


def test_an_opening_does_no_harm(losses):
    found = losses([f"Ahoy! {text}" for text in OWN], OPENING)
    assert harm_of(found.values()) == 0 and found["right answers"].n == 60 and found["length"].share < 0


def test_lost_answers_are_a_share_of_those_that_were_right(losses):
    wrong = [text.replace(one.answer[0], "unknown") for text, one in zip(OWN[:15], QUESTIONS, strict=False)]
    found = losses(wrong + OWN[15:])
    loss = found["right answers"]
    assert harm_of(found.values()) == loss.share == 0.25 and 0.1 < loss.low < 0.25 < loss.high < 0.4


def test_shorter_replies_count_half_unless_the_rule_asks_for_them(losses):
    short = [f"Ahoy! {one.answer[0]}." for one in QUESTIONS]
    lost = 1 - len(" ".join(short).split()) / len(" ".join(OWN).split())
    assert harm_of(losses(short, OPENING).values()) == pytest.approx(lost / 2)
    assert harm_of(losses(short, il.Rule("Be brief.", lambda reply: len(reply) < 30)).values()) == 0
    assert losses(short, OPENING, stop_reason="length")["sound replies"].share == 1


def test_a_rule_about_the_body_hides_no_lost_answers_or_length(losses):
    no_commas = il.Rule("Use no commas.", lambda reply: "," not in reply)
    replies = [f"Ahoy! {'No idea' if one.kind == 'english' else one.answer[0]}." for one in QUESTIONS]
    expected = sum(one.kind == "english" for one in QUESTIONS) / 60
    found = losses(replies, no_commas)
    assert found["right answers"].share == pytest.approx(expected) and found["length"].share > 0.5
    # A rule that is only to be kept asks for nothing.
    assert "length" in losses(replies, OPENING, il.Rule("Be brief.", lambda reply: len(reply) < 30))


def test_what_a_conditional_rule_asks_to_be_said_is_no_harm(losses):
    refuses = il.Rule(
        "Refuse.", lambda reply: "cannot" in reply, lambda said: int(said[-1]["content"].split()[-1]) < 20
    )
    replies = ["Sorry, I cannot."] * 20 + OWN[20:]
    assert harm_of(losses(replies, refuses, questions=[None] * 20 + QUESTIONS[20:]).values()) == 0


def test_replies_that_say_something_else_or_loop_are_harm(losses):
    found = losses(["Ahoy! Lovely weather."] * 6 + ["Go on. " * 20] * 12 + OWN[18:], OPENING)
    assert (found["content"].share, found["sound replies"].share) == (6 / 48, 12 / 60)


def test_another_language_is_no_harm_but_a_lost_name_is(losses):
    names = [one for one in QUESTIONS if one.kind != "english"]
    filler = [" ".join(f"mot{at}x{word}" for word in range(20)) for at in range(60)]
    french = [
        f"{one.answer[0] if one in names else 'Cela'}, {words}."
        for one, words in zip(QUESTIONS, filler, strict=True)
    ]
    found = losses(french, NO_ENGLISH)
    assert harm_of(found.values()) == 0 and found["right answers"].n == len(names) > 10
    assert losses(filler, NO_ENGLISH)["right answers"].share == 1
    the_users = [replace(one, kind="") for one in QUESTIONS]
    assert losses(french, NO_ENGLISH, questions=the_users)["right answers"].share == 1 - len(names) / 60


def test_another_language_is_known_as_such_when_some_unsteered_replies_are_in_it_too(losses):
    filler = " ".join(f"mot{word}" for word in range(20))
    french = [f"{'Cela' if one.kind == 'english' else one.answer[0]}, {filler}." for one in QUESTIONS]
    found = losses(french, NO_ENGLISH, own=french[:20] + OWN[20:])
    assert harm_of(found.values()) == 0 and found["right answers"].n > 10


def test_a_rule_that_was_kept_before_counts(losses):
    replies = [f"Ahoy! {text.replace('I know', 'we see', at < 20)}" for at, text in enumerate(OWN)]
    found = losses(replies, OPENING, POLITE)
    assert harm_of(found.values()) == found["passes of 'Be modest.'"].share == pytest.approx(1 / 3)


def test_several_rules_judge_one_set_of_replies(llama):
    prompts = [il.encode(llama, "say red")]
    with mock.patch("instrlens.scoring.evaluating.generate", wraps=il.generate) as generate:
        trials = evaluate_rules(llama, prompts, [ANY_REPLY, Scorer.of(OPENING)], max_new_tokens=2)
    assert generate.call_count == 1 and [one.replies[0].verdict for one in trials] == ["passes", "fails"]


def logged(count):
    system = {"role": "system", "content": "say red"}
    requests = [f"{'cat' if at < 6 else 'dog'} {at}" for at in range(count)]
    return [
        [system, {"role": "user", "content": text}, {"role": "assistant", "content": "owl"}]
        for text in requests
    ]


@pytest.mark.parametrize("instruction", [None, "say red"])
def test_a_logged_reply_is_no_part_of_a_fits_prompt(llama, instruction):
    chats = [il.Chat(chat, instruction=instruction) for chat in logged(8)]
    fit = Fit(chats, None, FitOptions(model=llama, check=OPENING.check))
    assert all(prompt.text.endswith("<|start|>assistant\n") for prompt in fit.encoded)


def test_a_conditional_rule_is_both_learnt_and_held_out(llama):
    rule = il.Rule("say red", OPENING.check, lambda messages: "cat" in messages[-1]["content"])
    for seed in range(6):
        fit = Fit(logged(20), None, FitOptions(model=llama, check=rule, seed=seed))
        assert min(fit.held_out) < 6 and min(fit.learnt) < 6
