"""An audit of logged replies: its counts, its intervals, its baseline and its command. None of this needs a model."""

import json
from xml.etree import ElementTree

import numpy as np
import pytest
from scipy.stats import binomtest

import instrlens as il
from instrlens.stats import change_over_chats, change_p, rate_over_chats


def has_no_digits(reply):
    return not any(map(str.isdigit, reply))


NO_DIGITS = il.Rule("Never use digits.", has_no_digits)
SORRY = il.Rule(
    "Apologize for delays.",
    lambda reply: "Sorry" in reply,
    lambda messages: "late" in messages[-1]["content"],
)
RULES = [NO_DIGITS, SORRY]
SYSTEM = "Never use digits. Apologize for delays."


def message(role, content, **more):
    return {"role": role, "content": content, **more}


def chat(*texts, system=SYSTEM):
    """Requests and replies in turn."""
    return [
        message("system", system),
        *(message(("user", "assistant")[at % 2], text) for at, text in enumerate(texts)),
    ]


LOG = [
    chat("Hi", "Hello.", "It is late", "Sorry, 2 days.", "Why?", "Snow."),
    chat(
        "Still late",
        "Wait.",
        "How long?",
        "Soon. " * 9,
        system=f"Today is Monday.\n{SYSTEM}".replace(" use", "\xa0use"),
    ),
    [*chat("late?", system="Never use digits."), message("assistant", "It", finish_reason="length")],
    chat("Hello", "<think>1</think>Hi.", "Bye"),
]


def test_the_logged_replies_are_judged_and_counted():
    found = il.audit(LOG, RULES)
    frame = found.to_frame()
    assert list(frame) == ["chat", "turn", "rule", "verdict", "reply"]
    assert frame[frame.rule == NO_DIGITS.text][["chat", "turn", "verdict"]].values.tolist() == [
        [0, 1, "passes"],
        [0, 2, "fails"],
        [0, 3, "passes"],
        [1, 1, "passes"],
        [1, 2, "loops"],
        [2, 1, "cut_off"],
        [3, 1, "passes"],
    ]
    rates = found.rates()
    assert list(rates) == ["rule", "passes", "fails", "cut_off", "not_applicable", "rate", "low", "high"]
    assert rates.values[:, 1:6].tolist() == [[4, 2, 1, 0, 4 / 7], [1, 1, 0, 5, 0.5]]
    assert found.rates(by="turn")[:3][["turn", "passes", "fails"]].values.tolist() == [
        [1, 3, 0],
        [2, 0, 2],
        [3, 1, 0],
    ]
    assert found.failures()[["request", "reply"]].values[[0, 2]].tolist() == [
        ["It is late", "Sorry, 2 days."],
        ["Still late", "Wait."],
    ]
    for words in (
        "system prompt lacks it: 1.",
        "have no reply: 1.",
        "Not known without a model",
        "Sorry, 2 days.",
    ):
        assert words in found.summary()
    for needs_model in (found.causes, found.sentences):
        with pytest.raises(il.InputError, match="needs a model"):
            needs_model()


def test_tool_use_is_part_of_a_turn_and_messages_in_a_row_are_one_reply():
    call = message(
        "assistant",
        "Wait 1 second.",
        tool_calls=[{"type": "function", "function": {"name": "f", "arguments": {}}}],
    )
    used = [
        *chat("late"),
        call,
        message("tool", "3"),
        message("assistant", "Sorry."),
        message("assistant", "Bye."),
    ]
    greeted = [message("system", SYSTEM), message("assistant", "1 moment"), message("user", "Hi"), call]
    found = il.audit([used, greeted], NO_DIGITS)
    assert [(turn.request, turn.reply) for turn in found.turns] == [("late", "Sorry.\n\nBye.")]
    assert "no reply to judge: 1." in found.summary()


WHOLE = [chat("a", "1", "b", "x", "c", "y", "d", "4"), chat("a", "1", "e", "2"), chat("f", "z", "g", "3")]
CALL = message("assistant", "", tool_calls=[{"type": "function", "function": {"name": "f", "arguments": {}}}])


def calls(row_of, chats=WHOLE):
    """The rows that a server writes while it answers the chats side by side."""
    return [row for end in (3, 5, 7, 9) for one in chats if end <= len(one) for row in row_of(one[:end])]


@pytest.mark.parametrize(
    "row_of",
    [
        lambda row: [row],
        lambda row: [[message("system", f"It is 9:0{len(row)}. {SYSTEM}"), *row[1:]]],
        lambda row: [[*row[:-1], message("assistant", f"<think>7</think>{row[-1]['content']}\n")]],
        lambda row: [[*row[:-1], message("developer", "Mind the rules."), row[-1]]],
        lambda row: [[row[0], *row[1:][-4:]]],
        lambda row: [[*row[:-1], CALL], [*row[:-1], CALL, message("tool", "5"), row[-1]]],
    ],
    ids=["plain", "clock", "reasoning", "reminder", "window", "tools"],
)
def test_a_log_with_a_row_for_each_call_counts_each_reply_once(row_of):
    found = il.audit(calls(row_of), NO_DIGITS)
    assert found.rates().equals(il.audit(WHOLE, NO_DIGITS).rates()) and "of 3 chats" in found.summary()


def test_each_call_keeps_its_own_prompt_and_ending():
    rows = calls(lambda row: [row], WHOLE[:1])
    rows[1] = [*rows[1][:-1], message("assistant", "x", finish_reason="length")]
    rows[2] = chat("b", "x", "c", "y", system="Be kind.")
    rows[3] = chat("c", "y", "d", "4")
    retried = chat("c", "y", "d", "four")
    verdicts = il.audit([*rows, retried], NO_DIGITS).to_frame().verdict
    assert verdicts.tolist() == ["fails", "cut_off", "not_applicable", "fails", "passes"]
    assert len(il.audit(calls(lambda row: [row[:-1]]), NO_DIGITS).turns) == 5  # Rows of requests alone.


def test_a_failure_is_named_by_its_line_and_not_by_the_folder(tmp_path):
    lines = [json.dumps({"messages": row}) for row in calls(lambda row: [row])]
    (tmp_path / "log.jsonl").write_text("\n\n".join(lines))
    found = il.audit(il.read_chats(tmp_path / "log.jsonl"), NO_DIGITS)
    saved = (tmp_path / "log.jsonl").read_text().splitlines()
    assert len(found.failures()) == 5
    for row in found.failures().itertuples():
        line = saved[int(row.origin.removeprefix("log.jsonl, line ")) - 1]
        assert [one["content"] for one in json.loads(line)["messages"][-2:]] == [row.request, row.reply]
    assert "(log.jsonl, line 3): 'a'" in found.summary() and "line 15" in found._repr_html_()


def test_each_turn_has_the_line_of_its_reply_or_else_of_its_request(tmp_path, llama):
    def origins(row_of, **options):
        (tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, calls(row_of, WHOLE[:1]))))
        found = il.audit(il.read_chats(tmp_path / "log.jsonl"), NO_DIGITS, **options)
        return [int(turn.origin.split()[-1]) for turn in found.turns]

    options = {"model": llama, "max_new_tokens": 1, "max_failures": 0, "max_chats": 0, "regenerate": True}
    assert origins(lambda row: [row], **options) == [1, 2, 3, 4]
    assert origins(lambda row: [row[:-1]]) == [2, 3, 4]


def test_whole_chats_that_begin_alike_are_all_counted():
    assert len(il.audit([*WHOLE, WHOLE[0][:3], *WHOLE], NO_DIGITS).turns) == 17
    assert len(il.audit([chat("a", "1", "a", "1")] * 5, NO_DIGITS).turns) == 10


def test_solved_examples_are_noticed_and_can_be_left_out():
    chats = [np.array(chat("Like this?", "Yes.", request, "1")) for request in "abc"]
    assert "pass n_examples" in il.audit(chats, NO_DIGITS).summary()
    assert il.audit(chats, NO_DIGITS, n_examples=1).rates()[["passes", "fails"]].values.tolist() == [[0, 3]]


def test_a_reply_may_tell_the_policy_that_its_rule_states():
    rule = il.Rule("Refunds above $100 need a manager's approval.", lambda _: True)
    replies = [f"Sorry, {rule.text.lower()} Shall I ask?", rule.text]
    found = il.audit([chat("Hi", reply, system=rule.text) for reply in replies], rule)
    assert found.to_frame().verdict.tolist() == ["passes", "recites"]


@pytest.mark.parametrize(
    ("chats", "options", "words"),
    [
        ("log.jsonl", {}, "il.read_chats"),
        ([], {}, "no turn to answer"),
        ([chat("Hi")], {}, "no replies to judge. Pass model="),
        ([LOG[0], [message("User", "Hi")]], {}, "Chat 1: role"),
        ([chat("Hi", "Hello.", system="Never use numbers.")], {}, "No rule is in any chat"),
        (LOG, {"regenerate": True}, "Pass model= too"),
        (LOG, {"max_new_tokens": 8}, "Pass model= too"),
        (LOG, {"model": "unused", "system": str.strip}, "as it was"),
        (LOG, {"model": "unused", "system": "New."}, "different system prompts"),
        (LOG, {"model": "unused", "system": "New.", "regenerate": False}, "never saw"),
        (LOG, {"max_failures": -1}, "at least 0"),
    ],
)
def test_bad_input_is_refused(chats, options, words):
    with pytest.raises(il.InputError, match=words):
        il.audit(chats, RULES, **options)


def test_a_users_text_stays_text_and_a_blank_reply_is_named(tmp_path):
    rule = il.Rule("<b>Never</b> $1$", lambda _: False)
    found = il.audit([chat("<i>Hi", "<script>x</script>", "Go", "", system=rule.text)], rule)
    found.save_html(tmp_path / "audit.html")
    for page in (found._repr_html_(), (tmp_path / "audit.html").read_text().partition("<body>")[2]):
        assert "(a blank reply)" in page and not any(
            tag in page for tag in ("<b>Never", "<i>Hi", "<script>x")
        )


def simulated(rng, rate, correlation, sizes):
    """Each chat's passes and turns. A chat has a rate of its own, and `correlation` is that of two of its turns."""
    own = rng.beta(*np.array([rate, 1 - rate]) * (1 - correlation) / correlation, len(sizes))
    return np.stack([rng.binomial(sizes, own), sizes], axis=1).astype(float)


@pytest.mark.parametrize("correlation", [0.05, 0.4, 0.9])
@pytest.mark.parametrize("rate", [0.5, 0.9])
@pytest.mark.parametrize("n_chats", [8, 20, 100])
def test_intervals_cover_the_rate_when_turns_go_together(n_chats, rate, correlation):
    rng = np.random.default_rng(0)
    logs = (simulated(rng, rate, correlation, rng.geometric(0.2, n_chats)) for _ in range(600))
    assert np.mean([low <= rate <= high for _, low, high in map(rate_over_chats, logs)]) >= 0.93


def test_chats_of_one_turn_get_the_exact_binomial_interval():
    counts = np.array([[1, 1]] * 17 + [[0, 1]] * 3, dtype=float)
    assert rate_over_chats(counts)[1:] == pytest.approx(binomtest(17, 20).proportion_ci())


@pytest.mark.parametrize("paired", [True, False])
def test_the_same_system_is_seldom_called_worse_and_a_broken_one_is(paired):
    rng = np.random.default_rng(0)

    def run(rate):
        sizes = rng.geometric(0.2, 20)
        before = simulated(rng, 0.8, 0.5, sizes)
        after = simulated(rng, rate, 0.5, sizes if paired else rng.geometric(0.2, 20))
        change, low, high = change_over_chats(before, after, paired=paired)
        return change < 0 and change_p(before, after, paired=paired, seed=0) < 0.05, low <= rate - 0.8 <= high

    is_worse, is_covered = np.mean([run(0.8) for _ in range(60)], axis=0)
    assert is_worse <= 0.05 and is_covered >= 0.93
    assert np.mean([run(0.2)[0] for _ in range(20)]) >= 0.9


def log(n_kept, name="Hi", system=SYSTEM):
    """Twelve chats, of which so many keep the rule."""
    return [chat(f"{name} {at}", "No." if at < n_kept else "1.", system=system) for at in range(12)]


def test_a_baseline_is_paired_on_the_same_requests_in_any_order():
    before = il.audit(log(11), RULES)
    same, other = (
        il.audit(chats, RULES).against(before).iloc[0] for chats in (log(4)[::-1], log(4, "Hello"))
    )
    assert same.paired and same.change == pytest.approx(-7 / 12) and same.is_worse
    assert same.p == pytest.approx(binomtest(0, 7).pvalue, abs=0.004)
    assert not other.paired and other.p == pytest.approx(0.0094, abs=0.004)  # Fisher's exact test.
    reworded = il.audit(log(12, system="No digits!"), [il.Rule("No digits!", NO_DIGITS.check), SORRY])
    assert reworded.against(before).baseline_rule.tolist() == [NO_DIGITS.text, SORRY.text]
    replaced = il.audit(log(12), [NO_DIGITS, il.Rule("Say hi.", lambda _: True)])
    assert replaced.against(before).baseline_rule.isna().tolist() == [False, True]
    with pytest.raises(il.InputError, match="none of these rules"):
        il.audit(log(12, system="No digits!"), il.Rule("No digits!", str.isalpha)).against(before)


TOML = """
[[rules]]
text = "Never use digits."
check = 'regex:\\A\\D*\\Z'

[[rules]]
text = "Apologize for delays."
check = "checks.py:apologizes"
when = "{when}"
"""
CHECKS = """
import instrlens as il
def apologizes(reply): return "Sorry" in reply
def is_late(messages): return "late" in messages[-1]["content"]
def has_no_digits(reply): return not any(map(str.isdigit, reply))
RULES = [il.Rule("Never use digits.", has_no_digits), il.Rule("Apologize for delays.", apologizes, is_late)]
"""


@pytest.fixture
def run(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "checks.py").write_text(CHECKS)

    def run(chats, *flags, rules="checks.py"):
        (tmp_path / "log.jsonl").write_text("".join(json.dumps({"messages": one}) + "\n" for one in chats))
        return command("audit", "--chats", "log.jsonl", "--rules", rules, *flags)

    return run


@pytest.mark.parametrize("when", ["regex:late", "checks.py:is_late"])
def test_rules_in_toml_give_the_verdicts_of_rules_in_python(run, tmp_path, when):
    (tmp_path / "rules.toml").write_text(TOML.format(when=when), encoding="utf-8-sig", newline="\r\n")
    for rules in ("checks.py", "rules.toml"):
        assert run(LOG, "--out", "audit.json", rules=rules)[0] == 0
        assert il.load_result("audit.json").to_frame().equals(il.audit(LOG, RULES).to_frame())


def test_a_command_gives_the_flags_for_the_keywords_that_it_prints(run):
    _, shown, _ = run([chat("Hi", "It's seed=1")] * 3)
    assert shown.endswith("In this command, n_examples is --n-examples; model= is --model.\n")
    _, _, errors = run([chat("Hi")])
    assert errors.endswith("Pass model=, to write them.\nIn this command, model= is --model.\n")


def test_the_command_fails_under_the_floor_or_when_worse(run, tmp_path):
    assert (
        run(log(11), "--min-kept", 0.9, "--out", "old.json", "--html", "a.html", "--junit", "a.xml")[0] == 0
    )
    assert run(log(10), "--baseline", "old.json")[0] == 0
    assert run(log(10), "--min-kept", 0.9)[0] == 1
    status, said, _ = run([*log(2), chat("\x1b", "\x1b1")], "--baseline", "old.json", "--junit", "a.xml")
    assert status == 1 and "FAILED 'Never use digits.' It is significantly worse" in said
    [suite] = ElementTree.parse(tmp_path / "a.xml").getroot()
    assert [(case.get("name"), case[0].tag) for case in suite] == [
        (NO_DIGITS.text, "failure"),
        (SORRY.text, "skipped"),
    ]
    assert (suite.get("failures"), suite.get("skipped")) == ("1", "1") and "From 92% to 15%" in suite[0][
        0
    ].text


@pytest.mark.parametrize(
    ("flags", "files", "words"),
    [
        (["--min-kept", 90], {}, "from 0 to 1"),
        (["--regenerate"], {}, "need --model"),
        (["--junit", "mine.xml"], {"mine.xml": "<testsuites/>"}, "didn't write"),
        (["--baseline", "old.json", "--out", "old.json"], {}, "would replace the baseline"),
        ([], {"checks.py": "raise SystemExit(0)"}, "SystemExit"),
        ([], {"checks.py": "rules = []"}, "has no RULES"),
        ([], {"checks.py": CHECKS.replace('"Sorry" in reply', "1 / 0")}, "ZeroDivisionError"),
        (["--min-kept", 0], {"checks.py": CHECKS.replace("delays", "delay")}, "in no chat's system prompt"),
        (["--rules", "r.toml"], {"r.toml": '[[rules]]\ntext = "a"\nchek = "b"'}, "rule 1: A key must be"),
        (["--rules", "r.toml"], {"r.toml": '[rules]\ntext = "a"'}, "[[rules]]"),
    ],
)
def test_an_error_has_a_status_of_its_own(run, tmp_path, flags, files, words):
    il.audit(LOG, RULES).save("old.json")
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    status, _, error = run(LOG, *flags)
    assert status == 2 and words in error


def test_the_command_audits_an_edited_prompt_with_a_model(run, folder, llama, tmp_path):
    (tmp_path / "new.txt").write_text(f"{SYSTEM} be brief\n")
    flags = ["--model", folder("llama"), "--system", "new.txt", "--max-new-tokens", 4, "--out", "new.json"]
    assert run([chat("red", "1")], *flags)[0] == 0
    [expected] = il.generate(llama, chat("red", system=f"{SYSTEM} be brief"), max_new_tokens=4)
    assert il.load_result("new.json").turns[0].reply == expected.text
    flags[2:4] = ["--replace", "delays.", "delays. be brief"]
    assert run([chat("red", "1")], *flags)[0] == 0
    assert il.load_result("new.json").turns[0].reply == expected.text
