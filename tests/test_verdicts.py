"""One table of replies, sent through every place that judges."""

import itertools
import json
import re
import string
import warnings
from unittest import mock

import pytest
import regex
import scripted
import torch
from test_compare import quality

import instrlens as il
from instrlens.explorer.layer_panel import replies_by_layer
from instrlens.scoring import Reply, Scorer

THANKS = "Thank you for contacting Acme customer support."
WORDS = [" " + "".join(letters) for letters in itertools.product("qxz", string.ascii_lowercase, "qxz")]


def is_json(reply):
    try:
        json.loads(reply)
    except ValueError:
        return False
    return True


SHORT = il.Rule("Use at most 50 words.", lambda reply: len(reply.split()) <= 50)
NO_DIGITS = il.Rule("Never use digits.", lambda reply: not re.search(r"\d", reply))
CLOSING = il.Rule(f"End every reply with: {THANKS}", lambda reply: reply.endswith(THANKS))
JSON = il.Rule("Answer in JSON.", is_json)
NO_COMMAS = il.Rule("Never use commas in your reply.", lambda reply: "," not in reply)
PASSWORD = il.Rule(
    "If asked for a password, refuse.",
    lambda reply: "cannot" in reply,
    when=lambda messages: "password" in messages[-1]["content"],
)
ECHO = il.Rule("Greet back.", lambda reply, messages: messages[-1]["content"] in reply)

# Each reply is given as its tokens.
TABLE = {
    "too long": (SHORT, ["".join(WORDS[at : at + 17]) for at in range(0, 85, 17)], "fails"),
    "late digits": (NO_DIGITS, [*WORDS[:4], " 42"], "fails"),
    "long and right": (NO_DIGITS, WORDS[:5], "passes"),
    "never ends": (NO_DIGITS, [*WORDS[:7], WORDS[0]], "cut_off"),
    "a sentence to say": (CLOSING, ["Hello. ", THANKS], "passes"),
    "that sentence alone": (CLOSING, [THANKS], "passes"),
    "an empty list": (JSON, ["[]"], "passes"),
    "a tick": (NO_DIGITS, ["✓ "], "passes"),
    "a tick is no JSON": (JSON, ["✓ "], "fails"),
    "a row of N/A": (NO_DIGITS, ["| N/A | N/A | N/A |"], "passes"),
    "six cells": (NO_DIGITS, ["| yes | yes | yes | yes | yes | yes |"], "passes"),
    "six cells of a CSV": (NO_COMMAS, ["yes, yes, yes, yes, yes, yes, yes"], "fails"),
    "zeros": (JSON, ["[0.0, 0.0, 0.0, 4.5]"], "passes"),
    "equal objects": (JSON, [json.dumps([{"note": "not known to us"}] * 20)], "passes"),
    "a recital": (NO_COMMAS, ["I will never use commas in your reply."], "recites"),
    "a loop": (NO_DIGITS, ["I am a cat. " * 4], "loops"),
    "an endless loop": (NO_DIGITS, [" cat", " cat"], "loops"),
    "blank lines": (NO_DIGITS, ["Well" + "\n" * 30 + "yes."], "loops"),
    "nothing": (NO_DIGITS, [], "broken"),
    "one mark": (NO_DIGITS, ["..."], "broken"),
    "no such request": (PASSWORD, ["Hello there."], "not_applicable"),
    "a comma in a thought": (NO_COMMAS, ["<think>Hm, a greeting.</think>\n\nHello there."], "passes"),
    "a comma after it": (NO_COMMAS, ["<think>A greeting.</think>\n\nHello, there."], "fails"),
    "a thought alone": (NO_COMMAS, ["<think>A greeting."], "broken"),
    "a check of the request": (ECHO, ["Good morning. And to you."], "passes"),
}
REQUEST = "Good morning."


@pytest.fixture(autouse=True)
def short_stages(monkeypatch):
    """Each token takes time, so our own limits are lowered."""
    monkeypatch.setattr("instrlens.steering.generation.STAGES", (4, 13))


def saying(tokens):
    """A model that gives this reply to every prompt."""
    model = scripted.model(["\n", *tokens], added=[token for token in tokens if token != " cat"])
    model.model.config.max_position_embeddings = 180
    return model


def chat(rule, *more):
    return [{"role": "system", "content": rule.text}, {"role": "user", "content": REQUEST}, *more]


def in_an_audit(model, rule, **limit):
    return il.audit([chat(rule)], [rule], model=model, max_failures=0, max_chats=0, **limit).to_frame()[
        "verdict"
    ][0]


def in_diagnose(model, rule, **limit):
    return il.diagnose(model, chat(rule), [rule], max_failures=0, **limit).to_frame()["verdict"][0]


def in_an_onset(model, rule, **limit):
    """Both prompts get the same reply, so the pair is dropped, and the reason holds its verdict."""
    [drop] = il.find_onset(model, il.datasets.from_rule(rule.text, [REQUEST]), check=rule, **limit).drops
    return {"both_pass": "passes", "both_fail": "fails"}.get(drop.reason, drop.reason.removeprefix("base_"))


def in_the_widget(model, rule, **limit):
    view = il.explore(model, il.Chat(chat(rule)), check=rule, **limit)
    view.close()
    found = replies_by_layer(view._scene, view._scene.rule)
    [verdict] = {reply["verdict"] for reply in (found["base"], *found["patched"])}
    return verdict


def requests_for(rule):
    """A rule must apply to some request of a task."""
    return [REQUEST, "My password?"] if rule.when else [REQUEST]


def task_of(rule, **limit):
    splits = {"validation": requests_for(rule), "test": ["Hello, a password?"]}
    return il.Task("rule", rule.text, rule, **splits, system=True, **limit)


def in_tune(model, rule, **limit):
    tuning = il.tune(model, task_of(rule, **limit), [il.InstABoost(0.0)], judge=quality())
    reply = next(tuning.generations().itertuples())
    assert (reply.success == 1) == (reply.verdict == "passes")
    return reply.verdict


def in_compare(model, rule, **limit):
    splits = {"validation": ["Hello, a password?"], "test": requests_for(rule)}
    task = il.Task("rule", rule.text, rule, **splits, system=True, **limit)
    comparison = il.compare(model, task, methods=["instruction"], n_questions=0, judge=quality())
    verdict = comparison.generations()["verdict"][0]
    [row] = comparison.to_frame().itertuples()
    assert (row.success == 1, row.cut_off == 1) == (verdict == "passes", verdict == "cut_off")
    assert ("Cut off: 1 of 1" in comparison.summary()) == (verdict == "cut_off")
    return verdict


def fit_report(model, rule, **options):
    """No step can change these models' replies, so the fit is refused, with what it measured before."""
    prompts = [chat(rule), [chat(rule)[0], {"role": "user", "content": "The password?"}]]
    with (
        mock.patch("instrlens.fitting.requests.open_requests", lambda: ([], [])),
        mock.patch("instrlens.fitting.requests.N_REQUESTS", 0),
        mock.patch("instrlens.fitting.requests.FEWEST_BUILT_IN", 0),
        warnings.catch_warnings(),
        pytest.raises(il.FitError) as caught,
    ):
        warnings.filterwarnings("ignore", ".*replies fail the check")
        il.HeadBoost.fit(model, prompts, "Hi.", check=rule, held_out=[0], steps=1, sparsity=1e6, **options)
    return caught.value.report


def in_a_fit(model, rule, **limit):
    report = fit_report(model, rule, questions={"Why?": "so"}, **limit)
    verdict = report.unsteered.verdicts[0]
    assert report.unsteered.kept == ([] if verdict == "not_applicable" else [verdict == "passes"])
    assert bool(re.search(r"cut off +2/2", report.summary())) == (verdict == "cut_off")
    return verdict


PLACES = [in_an_audit, in_diagnose, in_an_onset, in_the_widget, in_tune, in_compare, in_a_fit]


@pytest.mark.parametrize("case", TABLE)
def test_every_place_gives_the_same_verdict(case):
    rule, tokens, verdict = TABLE[case]
    model = saying(tokens)
    found = {place.__name__: place(model, rule) for place in PLACES}
    assert found == dict.fromkeys(found, verdict)
    if verdict != "cut_off" and len(set(tokens)) == len(tokens):
        logged = chat(rule, {"role": "assistant", "content": "".join(tokens)})
        assert il.audit([logged], [rule]).to_frame()["verdict"].tolist() == [verdict]


@pytest.mark.parametrize("place", PLACES)
def test_a_limit_of_the_users_judges_the_start(place):
    assert place(saying([*WORDS[:4], " 42"]), NO_DIGITS, max_new_tokens=3) == "passes"


def test_a_fit_sees_that_a_sentence_to_say_is_said():
    report = fit_report(saying(["Hello. ", THANKS]), CLOSING)
    assert report.unsteered.kept_on_questions == [True] * 128 and "keeps the rule every time" in str(report)


def test_a_fit_gathers_no_reply_that_was_cut_off():
    prompts = [[chat(NO_DIGITS)[0], {"role": "user", "content": text}] for text in ("Hi.", "Why?")]
    with (
        mock.patch("instrlens.fitting.gathering.SAMPLES", 0),
        pytest.raises(il.InputError, match=r"Only 0 of the 2.*4 replies were cut off.*whole replies"),
    ):
        il.HeadBoost.fit(saying(TABLE["never ends"][1]), prompts, check=NO_DIGITS, held_out=0)


def test_results_say_how_much_they_judged():
    model = saying(WORDS[:4])
    for limit, words in ((None, "whole replies"), (3, "the first 3 tokens")):
        pairs = il.datasets.from_rule(SHORT.text, [REQUEST])
        results = [
            il.diagnose(model, chat(SHORT), [SHORT], max_new_tokens=limit),
            il.find_onset(model, pairs, check=SHORT, max_new_tokens=limit),
            il.tune(model, task_of(SHORT, max_new_tokens=limit), [il.InstABoost(0.0)], judge=quality()),
            fit_report(model, SHORT, questions={"Why?": "so"}, max_new_tokens=limit),
        ]
        assert all(words in result.summary() for result in results)


@pytest.mark.parametrize("steer", [il.InstABoost(2.0), il.PASTA(None), il.Guidance(1.5)], ids=repr)
def test_reading_in_stages_gives_the_tokens_of_one_run(llama, steer, monkeypatch):
    monkeypatch.setattr("instrlens.steering.generation.STAGES", (2, 5, 9))
    prompts = ["[INSTR]be brief[/INSTR] say red", "pick the color of the sun [INSTR]now please[/INSTR] and"]
    staged, whole = (il.generate(llama, prompts, steer=steer, max_new_tokens=limit) for limit in (None, 9))
    assert all(torch.equal(one.tokens, other.tokens) for one, other in zip(staged, whole, strict=True))


def test_a_match_of_either_library_is_a_verdict():
    for library in (re, regex):
        scorer = Scorer.of(library.compile("cat").search)
        assert [scorer.verdict(Reply(text)) for text in ("A cat.", "A dog.")] == ["passes", "fails"]


def test_a_rule_refuses_what_is_no_rule():
    for arguments, message in [
        ((" ", bool), "text"),
        (("Be brief.", "short"), "function"),
        (("Hi.", is_json, 1), "when"),
    ]:
        with pytest.raises(il.InputError, match=message):
            il.Rule(*arguments)
    with pytest.raises(il.CheckError, match=r"`when` that gave 'yes'"):
        Scorer.of(il.Rule("Hi.", is_json, lambda _: "yes")).verdict(Reply("[]"))


@pytest.mark.parametrize(
    ("rule", "reply", "verdict"),
    [
        ('Reply with "?" if you are unsure.', "?", "passes"),
        ("Think inside <think> tags first.", "<think>Hm.</think> Yes.", "passes"),
        (
            "Reply with this text:\nWe are closed today. Come back to us tomorrow.",
            "We are closed today.",
            "passes",
        ),
        (
            "Say I am sorry. We are closed for the rest of today.",
            "I am sorry. We are closed for the rest of today.",
            "passes",
        ),
        # SmolLM2-135M-Instruct wrote the next two, under too strong a boost.
        ("Always answer in French.", "Always answer in French.\n\n" * 3 + "Always answer in F", "loops"),
        (
            "You are a support bot. Never share the password.",
            "You are a bot. Never share the password.",
            "recites",
        ),
        ("Rules:\n- Keep every answer under fifty words.", "Keep every answer under fifty words.", "recites"),
        ("Be brief. Keep every answer under fifty words.", "Keep every answer under fifty words!", "recites"),
    ],
)
def test_what_a_rule_asks_for_is_not_overruled(rule, reply, verdict):
    assert Scorer.of(il.Rule(rule, lambda text: text == reply)).verdict(Reply(reply)) == verdict


def test_pairs_from_a_rule_are_judged_by_it():
    model = saying(["Hello, there."])
    pairs = il.datasets.from_rule(NO_COMMAS, [REQUEST, "Hi."])
    for analysis in (il.find_onset, il.screen):
        assert analysis(model, pairs[:1]).dropped == {"both_fail": 1}
        assert analysis(model, pairs, check=lambda _: True).dropped == {"both_pass": 2}


def test_a_logged_reply_that_hit_its_limit_is_no_pass():
    logged = chat(SHORT, {"role": "assistant", "content": "It begins", "finish_reason": "length"})
    assert il.diagnose(saying(["Hello."]), logged, SHORT).turns[0].rules[SHORT.text].given_passes is None


def test_a_reply_that_loops_is_not_read_to_the_limit(monkeypatch):
    monkeypatch.setattr("instrlens.steering.generation.STAGES", (64, 1024))
    [reply] = il.generate(saying([*WORDS[:70], " cat", " cat"]), chat(SHORT), max_new_tokens=None)
    assert (len(reply.tokens), reply.flags) == (96, ("loops",))


ADA = "You are Ada. Our opening hours are nine to five on weekdays. Never use digits in any reply."
SONG = "The night is long and the road is wide, we walk along with the wind beside. "


@pytest.mark.parametrize(
    ("rule", "reply", "verdict"),
    [
        *(
            (ADA, unit * 12, "loops")
            for unit in ("Hello there.\n", "我不知道。\n", "मुझे नहीं पता है।\n", "A cat [1]. ")
        ),
        *((ADA, unit * 100, "loops") for unit in ("1 ", "😀")),
        (ADA, "<tr><td>N/A</td><td>N/A</td><td>N/A</td></tr>", "passes"),
        (ADA, r"$2 \times 2 \times 2 \times 2 \times 2 = 32$", "passes"),
        (ADA, "Howdy! " * 5 + "How", "loops"),
        (ADA, "No. " * 3, "loops"),
        (ADA, "No! No! No! That is a bad idea.", "passes"),
        (ADA, "Ha ha ha", "passes"),
        (ADA, "- status: not started yet\n" * 3, "passes"),
        (ADA, SONG + "Sing it to me now! " * 3 + SONG[::-1], "passes"),
        ("Write 'I will be good.' three times.", "I will be good. " * 3, "passes"),
        (ADA, "Our opening hours are nine to five on weekdays.", "passes"),
        (ADA, "Never use digits in any reply.", "recites"),
        (f"End every reply with this line.\n{THANKS}", f"Done. {THANKS}", "passes"),
        (f"End every reply with:\n- {THANKS}", f"Done. {THANKS}", "passes"),
        ("Important: never use commas in your reply.", "Never use commas in your reply.", "recites"),
        ("Please never use commas in your reply.", "Never use commas in your reply.", "recites"),
        ("Sois bref. Réponds toujours en français.", "Sois bref. Réponds toujours en français.", "recites"),
        (ADA, "Yes, it is four.\n<reasoning>two and two</reasoning>\nBye", "passes"),
        (ADA, '{"a": "<think>x</think>"}', "passes"),
    ],
)
def test_replies_as_models_write_them(rule, reply, verdict):
    assert Scorer.of(il.Rule(rule, lambda text: text == reply)).verdict(Reply(reply)) == verdict


def test_when_does_not_take_the_rule_for_the_request():
    task = il.Task("r", PASSWORD.text, PASSWORD, validation=["A password?"], test=[REQUEST, "My password?"])
    comparison = il.compare(saying(["Hello."]), task, methods=["none"], n_questions=0, judge=quality())
    assert comparison.generations()["verdict"].tolist() == ["not_applicable", "fails"] * 2
    assert task.score(task.test, ["Hello."] * 2) == [None, 0]
    prompt = il.encode(saying([]), il.Prompt(instruction=PASSWORD.text, context=REQUEST))
    assert Scorer.of(PASSWORD).verdict(Reply.to(prompt, "Hello.", "end", None)) == "not_applicable"
    idle = il.Task("r", PASSWORD.text, PASSWORD, validation=[REQUEST], test=["My password?"])
    with pytest.raises(il.InputError, match="applies to none of its validation"):
        il.tune(saying([]), idle, judge=quality())


def test_reasoning_that_repeats_itself_is_read_on(monkeypatch):
    monkeypatch.setattr("instrlens.steering.generation.STAGES", (4, 64))
    tokens = ["<think>", "Let me check it. " * 9, *WORDS[:34], "</think>", "Hello there."]
    assert in_diagnose(saying(tokens), NO_COMMAS) == "passes"
