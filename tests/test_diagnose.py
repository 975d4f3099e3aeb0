"""`diagnose`, against a hand-written loop."""

import pytest
import reference
import torch
from test_rule_onset import NEW, text_of, total, written

import instrlens as il
from instrlens.prompts import without_rule

RULES = ["be brief", "say the animal name now"]
SYSTEM = "please\nbe brief\nsay the animal name now"
WITHOUT = ["please\nsay the animal name now", "please\nbe brief"]
PLACES = [[6, 7], [9, 10, 11, 12, 13]]  # After <bos>, <|start|>, "system", "please" and two line breaks.


def message(role, content):
    return {"role": role, "content": content}


CHAT = [
    message("system", SYSTEM),
    message("user", "red cat"),
    message("assistant", "gold fox"),
    message("user", "blue dog"),
    message("user", "green owl"),
]


def tokens_of(model, system, others):
    text = model.tokenizer.apply_chat_template(
        [message("system", system), *others], tokenize=False, add_generation_prompt=True
    )
    return torch.tensor(model.tokenizer(text, add_special_tokens=False)["input_ids"])


def always(reply):
    return True


def diagnose(model, rules=None, chat=CHAT, **options):
    return il.diagnose(model, chat, rules or dict.fromkeys(RULES, always), max_new_tokens=NEW, **options)


@pytest.mark.parametrize("fast", [True, False])
@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_replies_attention_and_pull_equal_a_hook_loop(shared, family, fast):
    model = shared(family)
    found = diagnose(model, fast=fast)
    assert [(turn.request, turn.given) for turn in found.turns] == [
        ("red cat", "gold fox"),
        ("blue dog", None),
        ("green owl", None),
    ]
    own_reply = message("assistant", found.turns[1].reply)
    for turn, history in zip(
        found.turns, [CHAT[1:2], CHAT[1:4], [*CHAT[1:4], own_reply, CHAT[4]]], strict=True
    ):
        prompt = tokens_of(model, SYSTEM, history)
        reply = written(model, lambda new, prompt=prompt: reference.logits(model, torch.cat([prompt, new])))
        assert turn.reply == (turn.given or text_of(model, reply))
        ending = "" if turn.is_cut_off else "<eos>"
        reply = torch.tensor(model.tokenizer(turn.reply + ending, add_special_tokens=False)["input_ids"])
        patterns = []
        hooks = [
            (f"blocks.{layer}.attn.hook_pattern", lambda values, hook, kept=patterns: kept.append(values[0]))
            for layer in range(model.cfg.n_layers)
        ]
        with_all = total(reference.logits(model, torch.cat([prompt, reply[:-1]]), hooks), reply)
        for rule, places, system in zip(RULES, PLACES, WITHOUT, strict=True):
            assert model.tokenizer.decode(prompt[places]) == rule
            attention = torch.stack(patterns)[:, :, -len(reply) :, places].sum(-1).mean()
            without = torch.cat([tokens_of(model, system, history), reply[:-1]])
            assert turn.rules[rule].attention == pytest.approx(float(attention), abs=1e-4)
            pull = with_all - total(reference.logits(model, without), reply)
            assert turn.rules[rule].pull == pytest.approx(pull, abs=2e-3)


def test_a_reminder_after_a_request_is_read_before_its_reply(llama):
    reminder = message("system", "say the last word")
    chat = [*CHAT[:2], reminder, *CHAT[2:4], reminder]
    found = diagnose(llama, chat=chat, regenerate=True)
    assert [turn.request for turn in found.turns] == ["red cat", "blue dog"]
    chat[3] = message("assistant", found.turns[0].reply)
    for turn, history in zip(found.turns, [chat[1:3], chat[1:]], strict=True):
        prompt = tokens_of(llama, SYSTEM, history)
        reply = written(llama, lambda new, prompt=prompt: reference.logits(llama, torch.cat([prompt, new])))
        assert turn.reply == text_of(llama, reply)


def test_it_names_the_rule_that_is_dropped_and_the_turn(planted_model, tmp_path):
    second = diagnose(planted_model).turns[1].reply
    found = diagnose(planted_model, {RULES[0]: always, RULES[1]: lambda reply: reply != second})
    assert found.dropped == {RULES[1]: 2}
    assert "Not known. At best, with no history, it is kept in 1 of 1 failure" in found.next_step
    assert found.next_step.endswith(f"\nil.fix(model, chats, rules, rule={RULES[1]!r})")
    [alone] = il.generate(planted_model, [CHAT[0], CHAT[3]], max_new_tokens=NEW)
    assert [turn.alone for turn in found.turns] == [None, alone.text, None]
    assert found.to_frame().kept.tolist() == [True, True, True, True, False, True]
    found.save(tmp_path / "diagnosis.json")
    assert il.load_result(tmp_path / "diagnosis.json").turns == found.turns


def test_the_chats_own_reply_is_judged_and_shown_with_what_the_terms_mean(llama):
    found = diagnose(llama, {RULES[0]: lambda reply: reply != "gold fox"})
    assert found.dropped == {RULES[0]: 1}
    assert found.to_frame().given_passes.tolist() == [False, None, None]
    for view in (found.summary(), found._repr_html_()):
        assert all(words in view for words in ("gold fox", "pull is", "nats. Below 1", "attention is"))


@pytest.mark.parametrize(
    ("chat", "rules", "words"),
    [
        (CHAT, {"red cat": always}, "system turn"),
        (CHAT, {"Be brief": always}, "system turn"),
        (CHAT[1:], {"be brief": always}, "system turn"),
        ([message("system", "be brief, be brief"), CHAT[1]], {"be brief": always}, "once|2 times|twice"),
        ([*CHAT[:3], message("User", "blue dog")], {"be brief": always}, "role .* not 'User'"),
        (CHAT[:1], {"be brief": always}, "no turn to answer"),
        (CHAT, ["be brief"], "a list of rules"),
        (CHAT, {"be brief": "French"}, "A check is a function"),
    ],
)
def test_bad_input_is_refused(llama, chat, rules, words):
    with pytest.raises(il.InputError, match=words):
        diagnose(llama, rules, chat)


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_an_error_or_ctrl_c_keeps_the_finished_turns(planted_model, error):
    whole = diagnose(planted_model)

    def check(reply):
        if reply == whole.turns[2].reply:
            raise error
        return True

    with pytest.raises((il.CheckError, il.Interrupted)) as stopped:
        diagnose(planted_model, dict.fromkeys(RULES, check))
    assert stopped.value.result.partial
    assert stopped.value.result.to_frame().reply.tolist() == [turn.reply for turn in whole.turns[:2]] * 2


def test_a_rule_applies_from_the_system_message_that_has_it(llama):
    found = diagnose(llama, {"say red": always}, [*CHAT[:3], message("system", "say red"), CHAT[3]])
    assert found.to_frame().kept.tolist() == [None, True]


def test_a_users_text_stays_text(llama):
    rule = "<b>be</b> [INSTR]brief <|end|>"
    found = diagnose(llama, {rule: always}, [message("system", rule), message("user", "<i>red</i>")])
    assert "<b>be" not in found._repr_html_() and "<i>red" not in found._repr_html_()
    assert all("<b>be" not in trace.name for trace in found.plot().data)


@pytest.mark.parametrize(
    ("system", "left"),
    [
        ("Be kind. Use French. Be brief.", "Be kind. Be brief."),
        ("Be kind. Use French.", "Be kind."),
        ("Rules:\n- Use French.\n- Be brief.", "Rules:\n- Be brief."),
        ("1. Be kind.\n2. Use French.", "1. Be kind."),
        ("Be kind. Use French.\nBe brief.", "Be kind.\nBe brief."),
        ("Be kind.\nUse French.\n\nBe brief.", "Be kind.\n\nBe brief."),
        ("Be kind.\n\nUse French.\n\nBe brief.", "Be kind.\n\nBe brief."),
        ("Rules:\n  - Use French.\n  - Be brief.", "Rules:\n  - Be brief."),
        ("Use French.\n\nBe brief.", "Be brief."),
        ("Be kind.\r\nUse French.\r\nBe brief.", "Be kind.\r\nBe brief."),
        ("Use French.", None),
    ],
)
def test_a_rule_is_taken_out_as_a_writer_would(system, left):
    chat = il.Chat([message("system", system), message("user", "Hi")], instruction="Use French.")
    assert [one["content"] for one in without_rule(chat)] == [*filter(None, [left]), "Hi"]
