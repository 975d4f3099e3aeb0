"""`thinking=True`: a reply has a trace, and checks and scores are of the answer after it."""

import pytest
import scripted
import tiny
import torch

import instrlens as il
from instrlens.prompts import answer_in
from instrlens.scoring import Reply, Scorer

TAGS = ["<think>", "</think>"]
# With thinking the prompt ends in a mark from which a trace follows. Without it, the answer follows at once.
ASKS = tiny.CHAT + "{{ '?' if enable_thinking else '!' }}"
OPENS = tiny.CHAT + "{{ '<think>' if enable_thinking else '!' }}"
CHAINS = ["?", "<think>", "sun", " moon", "</think>", "red", " blue"], ["!", "cat"]


@pytest.fixture(scope="module", params=[ASKS, OPENS], ids=["the model opens", "the template opens"])
def thinker(request):
    return scripted.model(*CHAINS, template=request.param, added=TAGS)


def test_a_reply_thinks_only_when_it_is_asked_to(thinker):
    assert il.generate(thinker, "say")[0].answer == "cat"
    [reply] = il.generate(thinker, "say", thinking=True)
    assert reply.text.endswith("sun moon</think>red blue") and reply.answer == "red blue"
    table = il.side_by_side(thinker, "[INSTR]say[/INSTR]", il.InstABoost(0.0), thinking=True)
    assert [column[0].answer for column in table.answers.values()] == ["red blue"] * 2
    with pytest.raises(il.InputError, match="encoded without thinking"):
        il.generate(thinker, il.encode(thinker, "say"), thinking=True)
    with pytest.raises(il.InputError, match="thinking"):
        il.generate(thinker, "say", thinking="no")


@pytest.mark.parametrize(("limit", "verdict"), [(None, "fails"), (2, "cut_off")])
def test_a_check_never_reads_the_trace(thinker, limit, verdict):
    [reply] = il.generate(thinker, "say", thinking=True, max_new_tokens=limit)
    assert "sun" in reply.text
    assert Scorer.of(lambda text: "sun" in text).verdict(Reply.of(reply, limit)) == verdict


def test_a_trace_has_more_room_than_a_plain_reply(thinker, monkeypatch):
    monkeypatch.setattr("instrlens.steering.generation.STAGES", (1,))
    prompts = [il.encode(thinker, "say", thinking=is_on) for is_on in (False, True)]
    assert [one.stop_reason for one in il.generate(thinker, prompts, max_new_tokens=None)] == [
        "length",
        "end",
    ]


@pytest.mark.parametrize(
    ("ending", "reply", "answer"),
    [
        ("Use <think> tags.", "Hello.", "Hello."),
        ("<think>\n\n</think>\n\n", "Hello.", "Hello."),
        ("<think>\n", "I see <think> here.</think>Hello.", "Hello."),
        ("", "<|channel|>analysis<|message|>Hm", ""),
        ("", "<|channel|>analysis<|message|>Hm<|end|><|channel|>final<|message|>Hello.", "Hello."),
        ("<|START_THINKING|>", "Hm<|END_THINKING|>Hello.", "Hello."),
    ],
)
def test_where_the_answer_begins(llama, ending, reply, answer):
    assert answer_in(il.encode(llama, "say " + ending, chat=False, thinking=True), reply) == answer


@pytest.mark.parametrize("fast", [True, False])
def test_an_onset_scores_the_answer_after_the_trace(fast):
    model = scripted.model(*CHAINS, template=ASKS, added=TAGS)
    for block in model.model.model.layers:  # The instruction now moves the logits, though not the top token.
        block.self_attn.v_proj.weight.data *= 5
        block.self_attn.o_proj.weight.data *= 5
    model.model.lm_head.weight.data *= 0.2
    pair = il.datasets.from_rule("be brief", ["say"], "be gold")[0]
    # No check tells two equal replies apart, so this one passes the first reply of the two that it is given.
    seen = []
    scorer = Scorer(
        "first", lambda replies: [not seen.append(one.text) and len(seen) == 1 for one in replies]
    )
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Scorer, "of", lambda _: scorer)
        result = il.find_onset(model, pair, check=bool, thinking=True, fast=fast)
    assert set(seen) == {"red blue"} and "after thinking" in result.summary()

    reply = torch.tensor(model.tokenizer.encode("<think>sun moon</think>red blue<eos>"))
    totals = []
    for prompt in (pair.base, pair.source):
        tokens = torch.cat([il.encode(model, prompt, thinking=True).tokens, reply[:-1]])
        log_probs = model.model(tokens[None]).logits[0, -3:].log_softmax(dim=-1)
        totals.append(log_probs[range(3), reply[-3:]].sum().item())
    assert abs(totals[1] - totals[0]) > 1e-3
    assert result.log_prob_change[0, 0] == pytest.approx(totals[1] - totals[0], abs=1e-5)


def test_pairs_with_answers_need_a_check(thinker):
    pair = il.ContrastPair("say [INSTR]red[/INSTR]", "say [INSTR]cat[/INSTR]", "red", "cat")
    with pytest.raises(il.InputError, match="Give a check="):
        il.find_onset(thinker, pair, thinking=True)


@pytest.mark.parametrize("analysis", [il.patch_sites, il.knockout_sweep])
def test_so_do_pairs_from_a_rule(thinker, analysis):
    pairs = il.datasets.from_rule("be brief", ["say"], "be gold")
    with pytest.raises(il.InputError, match="Give a check="):
        analysis(thinker, pairs, thinking=True)


def test_a_reply_ends_with_the_turn_of_another_models_template():
    template = (
        "{% for m in messages %}<|s|>{{ m.role }}\n{{ m.content }}<|e|>{% endfor %}"
        "{% if add_generation_prompt %}<|s|>assistant\n{{ '?' if enable_thinking else '!' }}{% endif %}"
    )
    chain = ["?", "<think>", "sun", "</think>", "red", "<|e|>", " blue"]
    tuned, base = (
        scripted.model(chain, template=one, special=["<|s|>", "<|e|>"], added=TAGS)
        for one in (template, None)
    )
    found = il.knockout_over_reply(base, "[INSTR]be brief[/INSTR] say", thinking=True, tokens_of=tuned)
    assert found.replies[0].sentences == ["<think>sun</think>", "red"]


def test_the_commands_pass_it_on(command, thinker, monkeypatch, tmp_path):
    monkeypatch.setattr("instrlens.cli.common.ModelOptions.load", lambda _: thinker)
    status, out, _ = command("generate", "--model", "m", "--prompt", "say", "--thinking")
    assert status == 0 and out.endswith("</think>red blue\n")
    (tmp_path / "requests.txt").write_text("say")
    rule = ["--rule", "be brief", "--requests", tmp_path / "requests.txt", "--check", "regex:red"]
    assert "both_pass" in command("onset", "--model", "m", *rule, "--thinking")[1]
    status, _, errors = command("onset", "--model", "m", "--dataset", "key_value", "--thinking")
    assert status and "--thinking doesn't go with --dataset" in errors
