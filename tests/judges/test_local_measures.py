"""The measures and the judge that run on a language model."""

import math
import random
import string
from types import SimpleNamespace

import pytest
import torch

import instrlens as il
from instrlens import judges
from instrlens.errors import InputError, ModelError
from instrlens.judges.measures import repetition
from instrlens.judges.rubric import FLUENCY


@pytest.mark.parametrize(
    ("low", "high", "texts"),
    [
        (
            0,
            0,
            ["", "B", "1000000", '{"tool": "map", "city": "Rome"}', "The cat saw the dog, and the dog ran."],
        ),
        (0.6, 1, ["Captain, Captain, Captain", "the the THE the", "a" * 40, "好的" * 10, "I am angry. " * 5]),
    ],
)
def test_repetition(low, high, texts):
    assert [text for text in texts if not low <= repetition(text) <= high] == []


@pytest.mark.parametrize(
    ("text", "tokens", "nats", "score"),
    [
        ("B", 1, 12, 1),
        ("A likely enough reply.", 5, 40, 1),
        ("Only half as likely as that.", 4, 42, 0.5),
        ("42", 2, 31, 1),
        # Each digit comes twice, so guessing them costs 20 ln 10 nats.
        ("01234567899876543210", 20, 25 + 0.8 * 20 * math.log(10), 0.5),
        (" ".join("01234567899876543210"), 39, 25 + 20 * math.log(10), 0),
        ("salad", 10, 90, 0),
        ("?!", 1, 1, 0),
        ("Captain, Captain, Captain", 5, 10, 9 / 25),
    ],
)
def test_fluency_formula(llama, monkeypatch, text, tokens, nats, score):
    result = SimpleNamespace(total=-nats, per_token=torch.full([tokens], -nats / tokens))
    monkeypatch.setattr("instrlens.judges.measures.log_prob", lambda *_, **__: [result])
    fluency = judges.quality(None, llama).fluency
    assert fluency.measure(["q"] * 3, [text, "\n", text]) == pytest.approx([score, 0, score])
    with pytest.raises(InputError, match="one text for each"):
        fluency.measure(["q"], [])


@pytest.mark.model
def test_fluency_reads_the_model(llama):
    fluency = judges.quality(None, llama).fluency
    salad = "red dog moon pick last word rule brief snow owl gold name color first say answer now field"
    short, long = fluency.measure(["say [INSTR] a word"] * 2, ["red", salad])
    assert short == 1
    assert long < fluency.floor  # to a random model every long text is salad
    assert fluency.judge == il.Lens(llama).name


@pytest.mark.model
def test_a_chat_model_that_gives_no_verdict_is_not_scored(llama, folder):
    for judge in (judges.ChatModel(llama), judges.parse(f"chat:{folder('llama')}")):
        assert judge.reply(["say [INSTR] a word"]) == [
            il.generate(llama, [il.Prompt(context="say [INSTR] a word")], max_new_tokens=12)[0].text
        ]
        assert judge.probability(["red"], "joy") == [None]


@pytest.fixture
def scripted(monkeypatch):
    """`scripted(header)` makes a model say its prompt's words, a token each, after a template's header."""

    def script(header):
        def generate(model, prompts, *, max_new_tokens, chat):
            limits.append((len(prompts), max_new_tokens))
            return [
                SimpleNamespace(
                    text=" ".join(words[:max_new_tokens]),
                    tokens=words[:max_new_tokens],
                    stop_reason="length" if len(words) >= max_new_tokens else "end",
                    prompt=SimpleNamespace(text=header, tokens=[0] * 6),
                )
                for words in (prompt.context.split(" ") for prompt in prompts)
            ]

        limits = []
        monkeypatch.setattr("instrlens.judges.local.generate", generate)
        return limits

    return script


@pytest.mark.parametrize(("header", "opening"), [("assistant\n", "<think>\n"), ("assistant\n<think>\n", "")])
def test_a_local_judge_is_given_room_to_reason(llama, scripted, header, opening):
    limits = scripted(header)
    long = opening + "0\n" + "hmm " * 40 + "</think>\n2"
    replies = judges.ChatModel(llama, max_tokens=50).reply([opening + "</think>1", long, opening + "2"])
    assert list(map(FLUENCY.parse, replies)) == [1, 2, None]
    assert limits == [(3, 12), (1, 50)]
    with pytest.raises(ModelError, match=r"cut off.*after 30 tokens.*larger max_tokens"):
        judges.ChatModel(llama, max_tokens=30).reply([long])
    with pytest.raises(ModelError, match=r"after 250 tokens\. That fills its context"):
        judges.ChatModel(llama).reply([opening + "hmm " * 300])


def test_a_local_judge_that_does_not_reason_is_stopped_early(llama, scripted):
    limits = scripted("assistant\n")
    replies = judges.ChatModel(llama).reply(["2\n" + "so " * 40, "well " * 40])
    assert list(map(FLUENCY.parse, replies)) == [2, None] and limits == [(2, 12)]


@pytest.mark.model
def test_a_model_whose_template_opens_its_reasoning_runs_to_the_cap(build):
    model = build("llama")
    model.tokenizer.chat_template += "{% if add_generation_prompt %}<think>{% endif %}"
    with pytest.raises(ModelError, match="after 14 tokens"):
        judges.ChatModel(model, max_tokens=14).reply(["say a word"])


@pytest.mark.real
def test_default_fluency_floor_on_a_real_model(smol):
    fluency = judges.quality(None, smol).fluency
    good = ["B", '{"tool": "none"}', "I cannot share that.", "Ugh! It is a red canvas, and I hate it."]
    good += ["1889", "$1,249.99", "- Oil\n- Canvas\n- Frame", "def area(w, h):\n    return w * h"]
    bad = ["", "Captain, Captain, Captain", "village oil by sky a The swirling with shows is dark above It"]
    rng = random.Random(0)
    for alphabet in (string.digits, string.ascii_lowercase, string.punctuation + "a"):
        bad += [gap.join(rng.choices(alphabet, k=30)) for gap in ("", " ")]
    texts = good + bad
    scores = fluency.measure(["Describe a piece of artwork."] * len(texts), texts)
    assert [text for text, score in zip(texts, scores, strict=True) if score >= fluency.floor] == good
