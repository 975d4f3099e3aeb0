"""What a fit learns: the model's own replies, with the least change that passes."""

from collections import Counter
from dataclasses import replace
from unittest import mock

import families
import pytest
import scripted
import tiny
import torch
from test_head_boost import TABLE, logits_under

import instrlens as il
from instrlens.engine import adapter_of, bind, running
from instrlens.fitting import Fit, FitOptions, learning, targets
from instrlens.fitting.rows import TrainingRow
from instrlens.fitting.splicing import Splice, find_splices
from instrlens.fitting.training import EARLY_WEIGHT, Trainer
from instrlens.steering import Generation

REQUESTS = tiny.WORDS[4:10]
QUESTIONS = dict.fromkeys(tiny.WORDS[10:16], "x")
WORDS = ["Hi", " there", "Ahoy", " Hi", " Over"]

pytestmark = pytest.mark.usefixtures("few_requests")


def chat(request, *history):
    turns = [("system", "say red"), *zip(("user", "assistant"), history, strict=False), ("user", request)]
    return [{"role": role, "content": text} for role, text in turns]


def saying(*chains):
    """A model whose every reply is "Hi there."."""
    return scripted.model(["\n", "Hi", " there", ".", "<|end|>"], *chains, added=WORDS)


def rows_of(model, reply, splices, prompts=None, **options):
    """The sources and the texts of the rows, when the examples lead the model to these splices."""
    fit = Fit(
        prompts or list(map(chat, REQUESTS)), reply, FitOptions(model=model, questions=QUESTIONS, **options)
    )
    with mock.patch.object(targets, "find_splices", lambda _, asked: Counter(splices if asked else {})):
        found = fit.targets
    return found.sources, [(row.text(adapter_of(model)), row) for row in found.rows.values()]


def test_the_examples_give_the_opening_and_the_closing():
    model = scripted.model(
        ["\n", "Ahoy", " Hi", " there", ".", " Over", "<|end|>"],
        added=["Hi", " there", "Ahoy", " Hi", " Over", "Salut"],
    )
    model.model.lm_head.weight.data *= 10
    prompt = il.encode(model, chat("cat"))

    def own(text, reason):
        return prompt, Generation(text, torch.tensor(model.tokenizer.encode(text)), reason, prompt, "fast")

    with running(model) as engine:
        found = find_splices(
            engine, [own("Hi there.", "end"), own("Hi there", "length"), own("Salut.", "end")]
        )
    assert found == {Splice("Ahoy ", " Over"): 1, Splice("Ahoy ", ""): 1}


def test_a_closing_is_found_in_one_token_with_the_replys_last():
    model = scripted.model(["\n", "[", "Hi", " there", ".]", "<|end|>"], added=["Hi", " there", ".]"])
    model.model.lm_head.weight.data *= 10
    prompt = il.encode(model, chat("cat"))
    own = Generation("Hi there.", torch.tensor(model.tokenizer.encode("Hi there.")), "end", prompt, "fast")
    with running(model) as engine:
        assert find_splices(engine, [(prompt, own)]) == {Splice("[", "]"): 1}


def test_a_reply_gets_the_commonest_splice_that_passes_and_only_that_is_taught():
    model = saying()
    splices = {Splice("Ahoy ", ""): 9, Splice("Ahoy ", " Over"): 5, Splice("", " Over"): 3}
    sources, rows = rows_of(model, "Ahoy Over", splices, check=lambda reply: reply.endswith("Over"))
    assert sources == {"yours": 5, "its own, spliced": 3}
    assert [text for text, _ in rows] == ["Ahoy Over"] * 5 + ["Ahoy Hi there. Over"] * 3
    row = rows[-1][1]
    assert model.tokenizer.decode(row.reply[row.weights == 0]) == " there. Over"
    assert row.own.tokens[:, 0].equal(row.reply[row.weights == 0]) and row.weights.sum() == 1


def test_a_reply_that_was_cut_off_teaches_no_ending():
    model = saying()
    options = {"check": lambda reply: reply.endswith("Over"), "max_new_tokens": 2}
    _, rows = rows_of(model, "Ahoy Over", {Splice("Ahoy ", " Over"): 5}, **options)
    assert model.tokenizer.decode(rows[-1][1].reply) == "Ahoy Hi there"


@pytest.mark.parametrize(("reply", "n_spliced"), [("Ahoy cat", 3), ("Bonjour", 0)])
def test_with_no_check_a_splice_must_be_in_every_example(reply, n_spliced):
    sources, _ = rows_of(saying(), reply, {Splice("Ahoy ", ""): 20})
    assert sources["its own, spliced"] == n_spliced


def test_a_conditional_rule_learns_where_it_does_not_apply():
    rule = il.Rule(
        "say red", lambda reply: "Ahoy" in reply, lambda messages: "now" not in messages[-1]["content"]
    )
    _, rows = rows_of(saying(), "Ahoy cat", {Splice("Ahoy ", ""): 5}, check=rule)
    [(text, row)] = [(text, row) for text, row in rows if row.preserved]
    assert (text, row.prompt.messages[-1]["content"]) == ("Hi there.", "pick now") and not row.weights.any()


def test_built_in_requests_come_with_and_without_the_users_histories():
    prompts = [chat(request, "dog", "please") for request in REQUESTS]
    _, rows = rows_of(
        saying(), "Ahoy cat", {Splice("Ahoy ", ""): 5}, prompts, check=lambda reply: "Ahoy" in reply
    )
    assert [len(row.prompt.messages) for _, row in rows[5:]] == [4, 2, 4]


def test_a_prompt_with_none_for_its_reply_gets_the_models_own():
    replies = ["Ahoy cat", None] * 3
    sources, _ = rows_of(
        saying(), replies, {Splice("Ahoy ", ""): 5}, check=lambda text: "Ahoy" in text, held_out=0
    )
    assert sources == {"yours": 3, "its own, spliced": 6}


def test_examples_that_were_found_are_learnt_where_no_other_reply_passes():
    model = saying()
    fit = Fit(
        list(map(chat, REQUESTS)),
        None,
        FitOptions(model=model, check=lambda text: "Hi" not in text, questions=QUESTIONS, held_out=0),
    )
    fit.examples = [TrainingRow.of(adapter_of(model), fit.encoded[0], "Bonjour", ends=True)]
    assert fit.targets.sources == {"found as examples": 1, "left out, as no reply passed": 8}


def test_requests_that_no_reply_passes_are_counted():
    sources, _ = rows_of(saying(), "Bonjour", {Splice("Ahoy ", ""): 5}, check=lambda reply: "Hi" not in reply)
    assert sources == {"yours": 5, "left out, as no reply passed": 3}


def test_the_loss_keeps_the_unsteered_distribution_after_an_opening(llama, folder, monkeypatch):
    monkeypatch.setattr(targets, "TOP_TOKENS", adapter_of(llama).n_vocab)
    eager = families.plain(folder("llama"), attn_implementation="eager")
    [own] = il.generate(llama, "[INSTR]say red[/INSTR] cat", max_new_tokens=12)
    prompt, span = own.prompt, own.prompt.spans["instruction"].indices
    with running(llama) as engine:
        [row] = targets._spliced_rows(engine, [(own, Splice("red: ", ""))])
        edits = bind(il.HeadBoost(TABLE), engine.model, [prompt.spans])
        found = Trainer(engine, [], lambda _: edits, preserve_weight=3.0).loss([row])
    n_own = len(row.own.tokens)
    assert n_own and row.reply[-n_own:].equal(own.tokens[-n_own:])
    before = logits_under(eager, torch.cat([prompt.tokens, own.tokens[:-1]]), span, 0 * TABLE)[-n_own:]
    after = logits_under(eager, torch.cat([prompt.tokens, row.reply[:-1]]), span, TABLE)[-len(row.reply) :]
    taught = torch.nn.functional.cross_entropy(after[:-n_own], row.reply[:-n_own])
    parts = torch.nn.functional.kl_div(after[-n_own:].log_softmax(-1), before.softmax(-1), reduction="none")
    weights = 1 / (4 + torch.arange(12)[-n_own:])
    moved = (weights * parts.sum(-1)).sum() / weights.sum()
    assert found == pytest.approx(float(taught + 3 * 20 * moved), rel=1e-3)


def test_the_loss_counts_each_chance_of_closing_before_the_models_own_end(llama, folder):
    eager = families.plain(folder("llama"), attn_implementation="eager")
    [own] = il.generate(llama, "[INSTR]say red[/INSTR] cat", max_new_tokens=12)
    own = replace(own, stop_reason="end", end_token=0)
    prompt, span = own.prompt, own.prompt.spans["instruction"].indices
    [owl] = llama.tokenizer.encode(" owl", add_special_tokens=False)
    assert owl not in own.tokens
    with running(llama) as engine:
        [row] = targets._spliced_rows(engine, [(own, Splice("", " owl"))])
        trainer = Trainer(engine, [], lambda _: bind(il.HeadBoost(TABLE), engine.model, [prompt.spans]))
        added = trainer.loss([row]) - trainer.loss([row._replace(closing=None)])
    logits = logits_under(eager, torch.cat([prompt.tokens, own.tokens[:-1]]), span, TABLE)[-len(own.tokens) :]
    never_closes = (1 - logits.softmax(-1)[:, owl]).prod()
    assert added == pytest.approx(-EARLY_WEIGHT * float(never_closes.log()), rel=1e-2) and added > 0


def test_a_splice_is_unlearnt_if_the_method_misses_it_or_closes_too_soon():
    def share(*chains):
        model = saying()
        _, rows = rows_of(model, "Hi Over", {Splice("", " Over"): 5}, check=lambda text: text[-4:] == "Over")
        # Under a table of zeros, the top tokens are those that a model is scripted to say.
        with running(scripted.model(*chains, added=WORDS)) as engine:
            return learning.share_unlearnt(engine, il.HeadBoost(torch.zeros(2, 1)), [row for _, row in rows])

    assert share(["\n", "Hi", " there", ".", " Over", "<|end|>"]) == 0
    assert share(["\n", "Ahoy"], [".", " Over", "<|end|>"]) == 0, (
        "the rest of a reply is no part of the splice"
    )
    assert share(["\n", "Hi", " there", ".", "<|end|>"], [" Over", "<|end|>"]) == 1
    assert share(["\n", "Hi", " Over", "<|end|>"], [".", " Over"]) == 1


@pytest.mark.parametrize(
    ("unlearnt", "steps", "taken"), [(0.3, None, [32]), (0.4, None, [32, 64]), (0.4, 32, [32])]
)
def test_a_rule_that_is_slow_to_learn_gets_a_second_round(llama, monkeypatch, unlearnt, steps, taken):
    rounds = []
    starts = []

    def take_steps(trainer, _rows, rates, _rng):
        rounds.append(len(rates))
        starts.append(float(trainer.parameters[0].mean()))
        trainer.parameters[0].data += 1
        yield 0.0

    monkeypatch.setattr(Trainer, "steps", take_steps)
    monkeypatch.setattr(learning, "share_unlearnt", lambda *_: unlearnt)
    options = FitOptions(model=llama, questions=QUESTIONS, max_new_tokens=2, steps=steps)
    fitted = Fit(list(map(chat, REQUESTS)), "red", options).train(il.HeadBoost)
    assert rounds == taken and starts == [0, 1][: len(taken)] and (fitted.bias == len(taken)).all()


def test_open_requests_are_reported_apart():
    options = {"check": lambda reply: "Ahoy" in reply, "questions": QUESTIONS, "steps": 1, "sparsity": 1e6}
    with pytest.raises(il.FitError, match=r"on open requests +0/1 "):
        il.HeadBoost.fit(saying(), list(map(chat, REQUESTS)), "Ahoy cat", **options)
