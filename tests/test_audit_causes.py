"""Why rules fail: on a model with planted causes, and against plain transformers."""

import copy
import itertools
import json
import re

import numpy as np
import planted_bot as bot
import pytest
import torch
import transformers as hf

import instrlens as il
from instrlens.auditing.causes import mendings
from instrlens.auditing.records import AuditedTurn, Retry, RuleAtTurn
from instrlens.prompts import sentences_in
from instrlens.scoring import Replier, Reply

LATER = list(itertools.product(bot.REQUESTS[1:], repeat=2))
CHATS = [bot.chat([first, *later]) for first in ("fox", "owl") for later in LATER]


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    folder = bot.train(tmp_path_factory.mktemp("bot"))
    return hf.AutoModelForCausalLM.from_pretrained(folder).eval(), hf.AutoTokenizer.from_pretrained(folder)


@pytest.fixture(scope="module")
def model(plain):
    return il.Lens(plain[0], tokenizer=plain[1])


@pytest.fixture(scope="module")
def found(model):
    return il.audit(CHATS, bot.RULES, model=model, max_failures=36, max_chats=3, progress=False)


def requests_of(chat):
    return [one for one in chat if one["role"] != "assistant"]


def test_it_names_each_planted_cause_and_none_in_the_control(found):
    named = {one.rule: one.best.change for one in found._findings if one.best and one.best.is_cause}
    assert named == {
        bot.COPIED: "no broken replies",
        bot.OUTWEIGHED: "no history",
        bot.CONFLICTING: f"without: {bot.RIVAL}",
    }
    causes = found.causes().set_index(["rule", "change"])
    assert not causes.loc[bot.CONTROL].mended.any() and not causes.not_reproduced.any()
    # A third of these failures are at the first turn, where no earlier reply is to blame.
    assert causes.loc[bot.COPIED, "no broken replies"][["sampled", "tried", "mended"]].tolist() == [
        27,
        18,
        18,
    ]
    assert causes.loc[bot.COPIED, "no broken replies"].share == pytest.approx(2 / 3)
    assert causes.loc[bot.CONFLICTING].is_cause.sum() == 1
    assert "Why: Not known, as no change mends any of 33 failures." in found.summary()


def test_the_summary_shows_the_reply_that_it_blames(found):
    [part] = [part for part in found.summary().split("\n\n") if part.startswith(repr(bot.COPIED))]
    assert "The model copies its earlier replies" in part
    assert re.search(r"Turn \d of chat \d+ broke it: 'blue", part) and "(passes): 'red" in part


def test_the_next_step_for_a_conflict_runs_and_mends_it(found, model):
    [code] = [line.strip() for line in found.summary().splitlines() if "without=" in line]
    edited = eval(
        code[:-1] + ", max_failures=0, max_chats=0)",
        {"il": il, "chats": CHATS, "rules": bot.RULES, "model": model},
    )
    with pytest.warns(UserWarning, match="baseline judges logged replies"):
        change = edited.against(found).set_index("rule").loc[bot.CONFLICTING]
    assert (change.before, change.after, change.paired) == (0, 1, True) and change.low > 0.5


def test_a_rule_is_taken_out_with_its_bullet_whatever_its_spacing(model):
    seen = []
    rule = il.Rule("red", lambda reply, messages: seen.append(messages[0]["content"]))
    systems = ["- red\n- blue sun\n- fox", "1. red\n2. blue\n   sun"]
    chats = [[{"role": "system", "content": text}, {"role": "user", "content": "fox"}] for text in systems]
    limits = {"max_new_tokens": 1, "max_failures": 0, "max_chats": 0}
    assert il.audit(chats, rule, model=model, without="blue sun", **limits).is_edited
    assert seen == ["- red\n- fox", "1. red"]
    refused = {
        "either system or without": {"without": "fox", "system": "red"},
        "a text to take out": {"without": " "},
        "leaves every system prompt as it was": {"without": "owl"},
    }
    for words, edit in refused.items():
        with pytest.raises(il.InputError, match=words):
            il.audit(chats, rule, model=model, **edit)


def test_sentence_effects_equal_a_plain_loop_and_find_the_dead_one(found, plain):
    network, tokenizer = plain

    def log_prob(lines, messages):
        chat = [{"role": "system", "content": "\n".join(lines)}, *messages[1:-1]]
        prompt = tokenizer.encode(
            tokenizer.apply_chat_template(chat, tokenize=False, add_generation_prompt=True)
        )
        reply = tokenizer.encode(messages[-1]["content"] + "<|end|>")
        with torch.no_grad():
            logits = network(torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 : -1]
        return float(logits.log_softmax(-1)[range(len(reply)), reply].sum())

    weighed = [CHATS[turn.chat][: 2 * turn.number + 1] for turn in found.turns if turn.effects]
    table = found.sentences().set_index("sentence")
    assert len(weighed) == 9 and table.index.tolist() == bot.LINES
    for line in bot.LINES:
        rest = [other for other in bot.LINES if other != line]
        effects = np.array([log_prob(bot.LINES, chat) - log_prob(rest, chat) for chat in weighed])
        expected = [effects.mean(), abs(effects).mean(), abs(effects).max()]
        assert table.loc[line, ["effect", "size", "largest"]].tolist() == pytest.approx(expected, abs=1e-3)
    assert table.largest[bot.DEAD] < 0.1 and table.low[bot.RIVAL] > 3
    idle = found.summary().partition("about as likely without")[2]
    assert f"{bot.DEAD!r}, in 9 replies" in idle and bot.RIVAL not in idle


@pytest.mark.parametrize("memory_mb", [None, 0.1])
def test_the_model_answers_turns_with_no_reply_and_reads_its_own(model, memory_mb):
    asked = [requests_of(chat) for chat in CHATS[::5]]
    written = il.audit(asked, bot.RULES, model=model, max_failures=0, max_chats=0, memory_mb=memory_mb)
    assert [turn.reply for turn in written.turns] == [
        one["content"] for chat in CHATS[::5] for one in chat[2::2]
    ]


def test_a_failure_of_another_model_is_counted_apart(model):
    chats = [[*chat[:2], {"role": "assistant", "content": "blue sun"}] for chat in CHATS[9:12]]
    logged = il.audit(chats, bot.RULES[0], model=model, max_chats=0)
    assert logged.causes()[["sampled", "not_reproduced", "tried"]].values.tolist() == [[3, 3, 0]]
    assert (
        "reproduces no logged failure, of 3 tried" in logged.summary()
        and "regenerate=True" in logged.summary()
    )
    assert il.audit(chats, bot.RULES[0], model=model, regenerate=True, max_chats=0).rates().passes[0] == 3


def test_what_is_kept_anyway_is_the_models_rate_and_not_the_logs(model):
    """In a corrected log, the rule is kept in three of four later turns. The model keeps it in none."""
    corrected = copy.deepcopy(CHATS)
    for at, chat in enumerate(corrected):
        for reply in chat[4 : 6 if at % 2 else None : 2]:
            reply["content"] = reply["content"].replace("sun", "moon")
    found = il.audit(corrected, bot.RULES[1], model=model, max_chats=0)
    row = found.causes().set_index("change").loc["no history"]
    assert found.rates().fails[0] == 9
    assert row[["mended", "anyway", "is_cause"]].tolist() == [9, 0, True]


def test_an_older_audit_keeps_the_logs_rate(found, tmp_path):
    found.save(tmp_path / "audit.json")
    saved = json.loads((tmp_path / "audit.json").read_text()) | {"format_version": 1}
    for turn in saved["turns"]:
        for record in turn["rules"].values():
            del record["anyway"]
    (tmp_path / "audit.json").write_text(json.dumps(saved))
    old = il.load_result(tmp_path / "audit.json").causes()
    assert old.is_cause.equals(found.causes().is_cause)
    assert old.set_index(["rule", "change"]).anyway[bot.COPIED, "reminder"] == found.rates().rate[0]
    for damage in ({"turns": None}, {"turns": [1]}):
        (tmp_path / "audit.json").write_text(json.dumps(saved | damage))
        with pytest.raises(il.InputError, match="is damaged"):
            il.load_result(tmp_path / "audit.json")


def test_logged_and_written_turns_have_their_true_shares_in_the_rate(llama, monkeypatch):
    """The model keeps the rule at four of five turns. It writes the fifth, where it fails unless it is reminded."""

    def write(_, prompts, *__):
        texts = ["blue" if prompt.messages[-1]["content"] == "cat" else "red" for prompt in prompts]
        return [Reply(text, prompt.messages) for text, prompt in zip(texts, prompts, strict=True)]

    monkeypatch.setattr(Replier, "write", write)
    logged = [{"role": "assistant", "content": "red"}]
    chats = [
        [
            *CHATS[0][:1],
            *[{"role": "user", "content": f"owl {at}"}, *logged] * 4,
            {"role": "user", "content": "cat"},
        ]
        for at in range(40)
    ]
    causes = il.audit(chats, bot.RULES[0], model=llama, max_chats=0, progress=False).causes()
    assert causes.set_index("change").anyway["reminder"] == pytest.approx(0.8, abs=0.15)


def test_it_says_its_work_beforehand_and_keeps_to_the_budget(model, capsys, monkeypatch):
    written, write = [], Replier.write
    monkeypatch.setattr(
        Replier, "write", lambda self, prompts: written.extend(prompts) or write(self, prompts)
    )
    few = il.audit(CHATS, bot.RULES, model=model, max_failures=3, max_chats=1)
    said = capsys.readouterr().out
    assert "at most 162 replies" in said and "3 replies of 1 chat without each of 6 sentences" in said
    assert len(written) <= 162 and set(few.causes().sampled) == {3}
    sampled = [turn.chat for turn in few.turns if turn.rules[bot.CONFLICTING].retries]
    assert len(set(sampled)) == 3


def test_ctrl_c_keeps_the_verdicts_and_the_changes_that_were_tried(found, model, monkeypatch, tmp_path):
    calls, write = itertools.count(), Replier.write

    def interrupted(self, prompts):
        if next(calls) == 3:
            raise KeyboardInterrupt
        return write(self, prompts)

    monkeypatch.setattr(Replier, "write", interrupted)
    with pytest.raises(il.Interrupted) as stopped:
        il.audit(CHATS, bot.RULES[0], model=model, max_failures=36, progress=False)
    stopped.value.result.save(tmp_path / "partial.json")
    kept = il.load_result(tmp_path / "partial.json")
    assert kept.partial and "Partial result" in kept._repr_html_() and kept.rates().equals(found.rates()[:1])
    assert kept.causes()[["change", "mended"]].values.tolist() == [["control", 0], ["no broken replies", 18]]
    assert kept.causes().p.isna().all() and "ended before that was tested against chance" in kept.summary()


def test_a_steered_audit_gives_the_replies_of_generate(llama):
    chat = requests_of(CHATS[0])[:2]
    table = il.HeadBoost(torch.full((4, 4), 5.0), instruction=bot.RIVAL)
    rules = [il.Rule(rule.text, lambda _: False) for rule in bot.RULES[2:4]]
    for method, instruction in ((il.InstABoost(5.0), None), (table, bot.RIVAL)):
        steered = il.audit([chat], rules, model=llama, steer=method, max_new_tokens=5)
        [expected] = il.generate(
            llama, il.Chat(chat, instruction=instruction), steer=method, max_new_tokens=5
        )
        assert steered.turns[0].reply == expected.text != il.generate(llama, chat, max_new_tokens=5)[0].text
    # Without its rule the table can't act, so that change would measure the loss of the table.
    assert (
        f"without: {bot.RIVAL}" not in set(steered.causes().change) and "is steered: 3" in steered.summary()
    )


def test_a_sentence_with_a_name_filled_in_is_one_row(llama):
    systems = [f"The customer is {name}. Be brief." for name in ("Ann", "Bo Li", "Ann")] + [
        "Be brief. Say red."
    ]
    chats = [bot.chat(["cat"], system) for system in systems]
    table = il.audit(chats, il.Rule("Be brief.", lambda _: True), model=llama, max_failures=0).sentences()
    assert table[["sentence", "n_replies", "wordings"]].values.tolist() == [
        ["The customer is Ann.", 3, 2],
        ["Be brief.", 4, 1],
        ["Say red.", 1, 1],
    ]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Be kind. Use French!  Why?", ["Be kind.", "Use French!", "Why?"]),
        (
            "Rules:\r\n- Be kind\r\n  * no lists\n\n1. One. Two.\n2) Three",
            ["Rules:", "Be kind", "no lists", "One.", "Two.", "Three"],
        ),
        (
            'Say "Hi. Bye." at the end. Pay $1.50, e.g. by card. Ask Dr. Lee.',
            ['Say "Hi. Bye." at the end.', "Pay $1.50, e.g. by card.", "Ask Dr. Lee."],
        ),
        (
            "**Never lie.** We are Acme Inc. in the U.S. and Peru.",
            ["**Never lie.**", "We are Acme Inc. in the U.S. and Peru."],
        ),
        ('हाँ। लो। Sell 26" wheels. Not 29" ones.', ["हाँ।", "लो।", 'Sell 26" wheels.', 'Not 29" ones.']),
        ('End with "Over." Be kind.', ['End with "Over."', "Be kind."]),
        ("请用中文。不要提问！\n---\n# Tone", ["请用中文。", "不要提问！", "# Tone"]),
        ("Use this:\n```\n{a. b}\nc\n```\nDone.", ["Use this:", "```\n{a. b}\nc\n```", "Done."]),
        ("word " * 14 + "ends\nhere. Next", ["word " * 14 + "ends\nhere.", "Next"]),
    ],
)
def test_a_prompt_is_cut_into_sentences_and_items(text, expected):
    assert list(sentences_in(text)) == expected


@pytest.mark.parametrize("control_moves", [0.1, 1])
@pytest.mark.parametrize(("rate", "is_logs_own"), [(0.5, True), (0.7, True), (0.5, False)])
def test_changes_that_only_throw_the_dice_again_are_seldom_named(rate, is_logs_own, control_moves):
    """A log that is not the model's own breaks the rule at every turn."""
    rng = np.random.default_rng(0)
    chances = {"control": rate * control_moves, "without: a": rate, "no history": rate, "reminder": rate}

    def turn(at):
        verdict, *others = (
            "passes" if rng.random() < chance else "fails" for chance in [rate, *chances.values()]
        )
        retries = {change: Retry("", other) for change, other in zip(chances, others, strict=True)}
        retries = {"unchanged": Retry("", "fails"), **retries} if verdict == "fails" else {}
        anyway = dict.fromkeys(chances, verdict)
        record = RuleAtTurn(verdict=verdict if is_logs_own else "fails", retries=retries, anyway=anyway)
        rules = {"rule": record, "a": RuleAtTurn(verdict="passes")}
        place = {"chat": at // 2, "number": 1 + at % 2}
        return AuditedTurn(**place, request="", reply="", is_logged=True, is_cut_off=False, rules=rules)

    named = [
        any(one.is_cause for one in mendings(list(map(turn, range(40))), "rule", ["a"])) for _ in range(80)
    ]
    assert np.mean(named) <= 0.05


def test_a_logged_reply_is_weighed_without_its_reasoning(llama):
    def effects(reply):
        chat = [*CHATS[0][:2], {"role": "assistant", "content": reply}]
        return il.audit([chat], bot.RULES[0], model=llama, max_failures=0).sentences()

    assert effects("<think>cat dog</think>red").equals(effects("red"))
