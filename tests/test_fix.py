"""`il.fix` and `instrlens fix`: on a tiny trained model, and on replies that are scripted by their prompts."""

import dataclasses
import json
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pupil
import pytest
import torch
from test_compare import quality

import instrlens as il
from instrlens.evaluation import fixing
from instrlens.scoring import evaluating

RED = il.Rule("say red", lambda reply: reply.startswith("red"))
BRIEF = il.Rule("be brief", lambda reply: len(reply.split()) < 9)
OWL = il.Rule(
    "name the owl", lambda reply: "owl" in reply, when=lambda messages: "cat" in messages[-1]["content"]
)
SYSTEM = {"role": "system", "content": "be brief. say red. name the owl."}
PROMPTS_ONLY = {"candidates": ["repeated", "examples"], "n_questions": 0, "progress": False}


def message(role, content):
    return {"role": role, "content": content}


def log(count=16):
    """Chats of two turns. Only the first reply of each keeps the rule of red."""
    return [
        [
            SYSTEM,
            message("user", f"first {at}"),
            message("assistant", f"red is the word {at}"),
            message("user", f"{'cat' if at < 4 else 'dog'} {at}"),
            message("assistant", "the owl is the answer"),
        ]
        for at in range(count)
    ]


@pytest.fixture
def script(monkeypatch):
    """`script(reply_to)` has the model say what that function makes of a prompt's messages. It lists those."""

    def put(reply_to):
        seen = []

        def generate(_model, prompts, **_):
            seen.extend(prompt.messages for prompt in prompts)
            texts = [reply_to(prompt.messages) for prompt in prompts]
            return [SimpleNamespace(text=text, stop_reason="end", tokens=text.split()) for text in texts]

        monkeypatch.setattr(evaluating, "generate", generate)
        return seen

    return put


def when_reminded(reply):
    """It keeps the rule of red, with this reply, only if the request ends with that rule."""
    return lambda messages: reply if messages[-1]["content"].endswith("say red") else "the owl is the answer"


def test_it_repairs_the_worst_rule_and_stops_at_the_first_that_is_good_enough(llama, script):
    script(when_reminded("red the owl is the answer"))
    found = il.fix(llama, log(), [BRIEF, OWL, RED], n_questions=0, progress=False)
    assert (found.rule, found.best.name, found.best.method) == ("say red", "repeated", None)
    assert found.skipped == dict.fromkeys(
        ["examples", "instaboost", "headboost", "kvboost"], "repeated is good enough."
    )
    rates = found.rates().set_index(["candidate", "rule"])
    assert rates.loc["repeated"][["n", "rate", "gain"]].T.to_dict("list") == {
        "say red": [16, 1, 1],
        "be brief": [16, 1, 0],
        "name the owl": [2, 1, 0],
    }
    [_, row] = found.to_frame().to_dict("records")
    assert row["added_tokens"] == len(llama.tokenizer.encode("\n\nsay red", add_special_tokens=False))
    asked = [SYSTEM, message("user", "<b>cat</b>")]
    assert found.best.messages(asked) == [SYSTEM, message("user", "<b>cat</b>\n\nsay red")]
    with pytest.raises(il.InputError, match="doesn't hold the rule"):
        found.best.messages(asked[1:])
    with pytest.raises(il.InputError, match="changes only the prompt"):
        found.best.save("fix.safetensors")


def test_examples_and_rewordings_come_from_other_chats_than_they_are_measured_on(llama, script):
    def reply_to(messages):
        is_helped = len(messages) > 4 or "<b>red</b>" in messages[0]["content"]
        return f"{'red ' * is_helped}the owl is the answer"

    seen = script(reply_to)
    options = PROMPTS_ONLY | {"candidates": ["examples", "reworded"], "good_enough": None}
    found = il.fix(
        llama, log(), [RED, BRIEF], rule=RED, rewordings=["red please", "<b>red</b> first"], **options
    )
    assert found.to_frame().set_index("candidate")["rate"].to_dict() == {
        "unchanged": 0,
        "reworded 1": 0,
        "reworded 2": 1,
        "examples": 1,
    }
    assert found.best.messages(log()[0][:2])[0]["content"] == "be brief. <b>red</b> first. name the owl."
    shown = found["examples"].messages([SYSTEM, message("user", "now")])[1:-1]
    taken = [int(one["content"].split()[-1]) for one in shown[::2]]
    assert len(taken) == 6 and shown[1::2] == [log()[at][2] for at in taken]
    assert not set(taken) & {chat for chat, _ in found.places}
    assert [dict(one) for one in seen[-1][1:13]] == shown
    assert "<b>red</b>" not in found._repr_html_() and "&lt;b&gt;red" in found._repr_html_()


@pytest.mark.parametrize(
    ("reply", "reason"),
    [
        ("the owl is the answer", "repeated is not shown to help"),
        ("red the owl is the answer and then a fox or a dog", "repeated lowers the rate of 'be brief'"),
        ("red gold", "repeated does too much harm, to content"),
    ],
)
def test_there_is_no_best_if_none_works(llama, script, reply, reason):
    script(when_reminded(reply))
    found = il.fix(llama, log(), [RED, BRIEF], **PROMPTS_ONLY)
    assert found.best is None and reason in found.reason and found.reason in found.summary()


def test_too_short_a_log_is_named_as_the_cause(llama, script):
    script(when_reminded("red the owl is the answer"))
    found = il.fix(llama, log(), replace(RED, when=OWL.when), **PROMPTS_ONLY)
    assert found.to_frame()["rate"].tolist()[:2] == [0, 1] and "Give more chats" in found.reason


def test_the_command_fails_if_no_repair_works_and_names_the_nearest(folder, script, command, tmp_path):
    script(when_reminded("red gold"))
    (tmp_path / "log.jsonl").write_text("\n".join(json.dumps({"messages": chat}) for chat in log()))
    (tmp_path / "rules.toml").write_text('[[rules]]\ntext = "say red"\ncheck = "regex:^red"')
    files = "--chats", tmp_path / "log.jsonl", "--rules", tmp_path / "rules.toml"
    arguments = "fix", "--model", folder("llama"), *files, "--candidate", "repeated", "--n-questions", 0
    status, shown, _ = command(*arguments)
    assert status == 1 and "nearest miss is repairs['repeated']" in shown
    assert command(*arguments, "--max-harm", 1)[0] == 0


def test_chats_and_turns_are_numbered_as_in_an_audit(llama, script):
    script(when_reminded("red"))
    repaired = il.fix(llama, log(), RED, **PROMPTS_ONLY).generations()
    both = repaired.merge(il.audit(log(), RED).failures(), on=["chat", "turn"])
    assert len(both) == len(repaired) / 2 and both["request_x"].equals(both["request_y"])


def test_lost_answers_are_harm(llama, script):
    script(when_reminded("red the owl is the one"))
    questions = {f"name {at}": "answer" for at in range(12)}
    found = il.fix(llama, log(), RED, candidates="repeated", questions=questions, progress=False)
    assert (
        found.to_frame().iloc[1][["harm", "harm_to"]].tolist() == [1, "right answers"] and found.best is None
    )


def test_the_harmed_replies_are_those_that_changed(llama, script):
    def reply_to(messages):
        request = messages[-1]["content"]
        if not request.endswith("say red"):
            return "the owl is the answer"
        changed = {"name 3": "red the owl is the <b>one", "cat": "red gold"}
        return next(
            (changed[start] for start in changed if request.startswith(start)), "red the owl is the answer"
        )

    script(reply_to)
    questions = {f"name {at}": "answer" for at in range(4)}
    found = il.fix(
        llama, log(), RED, candidates="repeated", questions=questions, max_harm=0.05, progress=False
    )
    cats = [request for request in found.requests if request.startswith("cat")]
    harms = found.harms()
    assert cats and harms.groupby("measure")["request"].agg(list).to_dict() == {
        "right answers": ["name 3"],
        "content": cats,
        "length": cats,
    }
    assert set(harms["before"]) == {"the owl is the answer"} and harms["after"].iloc[-1] == "red gold"
    assert "to 'name 3' was 'the owl is the answer', and is 'red the owl is the <b>one'" in found.summary()
    assert (
        "repeated harms right answers in 1 reply" in found._repr_html_()
        and "<b>one" not in found._repr_html_()
    )


def test_a_file_without_harmed_replies_does_not_pass_for_one_without_harm():
    with pytest.raises(il.InputError, match="saved without its harmed replies"):
        il.load_result(Path(__file__).parent / "saved" / "repairs-1.json").harms()


def test_half_of_the_questions_are_asked_with_no_history(llama, script):
    seen = script(lambda _: "no")
    questions = {f"name {at}": "answer" for at in range(6)}
    il.fix(llama, log(), RED, candidates="repeated", questions=questions, progress=False)
    lengths = {messages[-1]["content"]: len(messages) for messages in seen}
    assert [lengths[question] for question in questions] == [4, 4, 4, 2, 2, 2]


def test_a_cheaper_repair_is_best_until_it_is_shown_to_be_worse(llama, script):
    script(when_reminded("red the owl is the answer"))
    found = il.fix(llama, log(40), RED, **PROMPTS_ONLY)
    unchanged, perfect = found.repairs

    def best_if_it_fails(count):
        verdicts = ["fails"] * count + ["passes"] * (40 - count)
        cheap = dataclasses.replace(perfect, name="cheap", verdicts={"say red": verdicts})
        return dataclasses.replace(found, repairs=[unchanged, cheap, perfect]).best.name

    assert [best_if_it_fails(count) for count in (2, 20)] == ["cheap", "repeated"]


def test_the_chat_is_the_unit_of_an_interval(llama, script):
    """Half of the chats are mended, at all of their turns. More turns of the same chats then tell little more."""
    script(
        lambda messages: (
            "red" if "say red" in messages[-1]["content"] and "cat" in messages[1]["content"] else "no"
        )
    )
    widths = []
    for turns in (1, 5):
        chats = [
            [
                SYSTEM,
                *[message("user", f"{'cat' if at % 2 else 'dog'} {at}"), message("assistant", "no")] * turns,
            ]
            for at in range(24)
        ]
        row = il.fix(llama, chats, RED, **PROMPTS_ONLY).to_frame().iloc[1]
        widths.append(row["gain_high"] - row["gain_low"])
    assert widths[1] == pytest.approx(widths[0])


def test_the_summary_says_how_many_turns_a_conditional_rule_covers(llama, script):
    seen = script(lambda _: "red")
    found = il.fix(llama, log(), OWL, **PROMPTS_ONLY)
    covered = {
        messages[-1]["content"] for messages in seen if messages[-1]["content"].endswith("name the owl")
    }
    count = sum(request.startswith("cat") for request in covered)
    assert count and f"The rule applies to {count} of those turns." in found.summary()


def test_a_kept_rule_the_clock_and_ctrl_c_each_end_the_search(llama, script, monkeypatch):
    script(lambda _: "red the owl")
    found = il.fix(llama, log(), RED, **PROMPTS_ONLY)
    assert found.best is None and "needs no repair" in found.reason and len(found.repairs) == 1

    def interrupt(messages):
        if len(messages) > 4:
            raise KeyboardInterrupt
        return "no"

    script(interrupt)
    with pytest.raises(il.Interrupted) as stopped:
        il.fix(llama, log(), RED, **PROMPTS_ONLY)
    assert stopped.value.result.partial and len(stopped.value.result.repairs) == 2

    minutes = iter(range(100))
    monkeypatch.setattr(fixing, "time", SimpleNamespace(perf_counter=lambda: 60 * next(minutes)))
    found = il.fix(llama, log(), RED, max_minutes=2, **PROMPTS_ONLY)
    assert len(found.repairs) == 2 and found.skipped == {"examples": "The 2 minutes were up."}


@pytest.mark.filterwarnings("ignore:This chat template leaves out tool calls")
def test_what_is_not_used_is_counted_and_a_turn_may_end_in_a_tools_result(llama, script):
    seen = script(lambda _: "no")
    call = {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"function": {"name": "pick", "arguments": {}}}],
    }
    with_tools = [[SYSTEM, message("user", f"now {at}"), call, message("tool", "gold")] for at in range(8)]
    unruled = [message("system", "be brief"), message("user", "sun")]
    found = il.fix(llama, [*with_tools, with_tools[0], unruled], RED, max_turns=3, **PROMPTS_ONLY)
    assert found.left_out == {
        "that repeat another": 1,
        "whose system turn lacks a rule": 1,
        "beyond max_turns": 2,
    }
    assert [one["content"] for one in seen[-1][-2:]] == ["gold", "say red"]
    assert "No logged reply" in found.skipped["examples"] and "1 that repeat another" in found.summary()


def test_chats_of_requests_alone_get_the_models_own_history(llama, script):
    seen = script(lambda _: "no")
    chats = [[SYSTEM, message("user", f"sun {at}"), message("user", "moon")] for at in range(8)]
    found = il.fix(llama, chats, RED, max_turns=4, max_new_tokens=2, **PROMPTS_ONLY)
    assert found.left_out == {"beyond max_turns": 8}
    longest = max(seen, key=len)
    [own] = il.generate(llama, il.Chat(longest[:2]), max_new_tokens=2)
    assert [one["role"] for one in longest] == ["system", "user", "assistant", "user"]
    assert longest[2]["content"] == own.text
    with pytest.raises(il.InputError, match=r"Chat \d: the context has no room"):
        il.fix(llama, chats, RED, max_new_tokens=10**6, **PROMPTS_ONLY)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"chats": log(3)}, "at least 6 different chats"),
        ({"rules": [il.Rule("say blue", str.isupper)]}, "Of your 16, 0 are such"),
        ({"chats": log()[3:], "rule": OWL}, "must apply in both halves"),
        ({"rule": "say blue"}, "rule must be"),
        ({"rewordings": ["red"]}, "Say which rule"),
        ({"candidates": ["reworded"]}, "go together"),
        ({"candidates": ["lora"]}, "Each of candidates"),
        ({"candidates": []}, "Each of candidates"),
        ({"good_enough": 90}, "good_enough is a rate"),
        ({"max_harm": None}, "max_harm"),
        ({"max_minutes": 0}, "max_minutes must be above 0"),
    ],
)
def test_bad_input_is_refused_before_any_reply(llama, script, options, words):
    seen = script(lambda _: "no")
    with pytest.raises(il.InputError, match=words):
        il.fix(llama, **{"chats": log(), "rules": [RED, OWL]} | options)
    assert not seen


@pytest.mark.xdist_group("pupil")
def test_the_command_tunes_and_fits_methods_whose_rates_are_those_of_their_files(
    pupil_folder, command, tmp_path, monkeypatch
):
    monkeypatch.setattr(
        "instrlens.fitting.fit.filling", lambda *_: []
    )  # The pupil knows none of our requests.
    chats = [pupil.chat("red", word, history) for word in pupil.WORDS for history in pupil.WORDS[:3]]
    for chat in chats[::2]:
        chat.append(message("assistant", f"red: {pupil.answer(chat[-1]['content'])}"))
    (tmp_path / "log.jsonl").write_text("\n".join(json.dumps({"messages": chat}) for chat in chats))
    (tmp_path / "rules.py").write_text(
        "import instrlens as il\nRULES = [il.Rule('say red', lambda r: r[:3] == 'red')]"
    )
    (tmp_path / "questions.json").write_text(json.dumps(pupil.PARTNERS))
    files = {"chats": "log.jsonl", "rules": "rules.py", "questions": "questions.json", "out": "fix.json"}
    files |= {"html": "fix.html", "save-method": "fix.safetensors"}
    flags = [word for flag, name in files.items() for word in (f"--{flag}", tmp_path / name)]
    flags += ["--all", "--max-new-tokens", 8, "--teacher", pupil_folder]
    flags += [word for name in ("instaboost", "headboost", "kvboost") for word in ("--candidate", name)]
    status, shown, errors = command("fix", "--model", pupil_folder, *flags)
    assert status == 0, errors
    found = il.load_result(tmp_path / "fix.json")
    assert found.summary() in shown and [one.name for one in found.repairs] == [
        "unchanged",
        "instaboost",
        "headboost",
        "kvboost",
    ]
    assert repr(il.load_method(tmp_path / "fix.safetensors")) == repr(found.best.method)
    model = il.load(pupil_folder)
    asked = [chats[chat][: 2 + 2 * turn] for chat, turn in found.places]
    rates = []
    for repair in found.repairs:
        replies = il.generate(model, asked, steer=repair.method, max_new_tokens=8)
        rates.append(sum(reply.text.startswith("red") for reply in replies) / len(asked))
    assert found.to_frame()["rate"].tolist() == rates and rates[0] < 0.3 and min(rates[1:]) > 0.7


def test_compare_fits_and_scales_a_kv_boost(llama):
    solved = [il.tasks.Example(word, reply="red") for word in ("cat", "dog", "fox", "owl")]
    task = il.Task("toy", "say red", RED, train=solved, validation=["sun"], test=["moon"], max_new_tokens=1)
    options = {"strengths": {"kvboost": [0.5]}, "quick": True, "judge": quality(), "n_questions": 0}
    best = il.compare(llama, task, methods=["kvboost"], **options).best("kvboost")
    prompts = [il.Prompt(instruction="say red", context=one.request) for one in solved]
    whole = il.KVBoost.fit(llama, prompts, "red", max_harm=None, steps=16)
    assert best.change.any() and torch.equal(best.change, 0.5 * whole.change)
