"""Prompts that begin alike are read once, and give what plain transformers gives for each alone."""

import functools
import random

import families
import plain_reference
import pytest
import tiny
import torch

import instrlens as il
from instrlens.engine import Prefix, running
from instrlens.engine.walk import Walker
from instrlens.steering.generation import continue_prompts

pytestmark = pytest.mark.filterwarnings("error:Taking the slower")


def chat(seed, turns=3):
    """The prompt of each turn. Each goes on from the one before."""
    rng = random.Random(seed)
    messages = [{"role": "system", "content": "please be brief and say the animal name now"}]
    for _ in range(turns):
        messages.append({"role": "user", "content": " ".join(rng.choices(tiny.WORDS, k=rng.randint(18, 24)))})
        yield list(messages)
        messages.append({"role": "assistant", "content": "red fox"})


PROMPTS = [prompt for turn in zip(chat(0), chat(1), chat(2), strict=True) for prompt in turn]


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    @functools.cache
    def make(family):
        folder = families.save(family, tmp_path_factory.mktemp(family), max_position_embeddings=256)
        eager = families.plain(folder, attn_implementation="eager")
        return il.Lens(families.plain(folder), tokenizer=tiny.tokenizer()), eager

    return make


@pytest.mark.parametrize("memory_mb", [None, 0.25, 0.02])
@pytest.mark.parametrize("family", ["llama", "mistral", "lfm2", "falcon_h1"])
def test_turns_equal_plain_passes(both, family, memory_mb):
    model, eager = both(family)
    reply = torch.tensor([270, 271, 272])
    found = il.log_prob(model, PROMPTS, [reply], steer=il.InstABoost(1.5), memory_mb=memory_mb)
    for prompt, one in zip(PROMPTS, found, strict=True):
        encoded = il.encode(model, prompt)
        tokens = torch.cat([encoded.tokens, reply[:-1]])
        logits = plain_reference.boosted(eager, tokens, encoded.spans["instruction"].indices, 1.5)
        expected = logits[-3:].log_softmax(-1)[range(3), reply]
        torch.testing.assert_close(one.per_token, expected, atol=1e-3, rtol=0)


@pytest.fixture
def read(monkeypatch):
    """How many tokens each pass of the fast path has read."""
    counts, original = [], Walker.read

    def counted(self, cache, rows, tokens, *others, **options):
        counts.append(len(tokens))
        return original(self, cache, rows, tokens, *others, **options)

    monkeypatch.setattr(Walker, "read", counted)
    return counts


def distinct_tokens(model):
    """How many tokens the prompts have, if a start that several share counts once."""
    rows = [tuple(il.encode(model, prompt).tokens.tolist()) for prompt in PROMPTS]
    return len({row[:end] for row in rows for end in range(1, len(row) + 1)})


@pytest.mark.parametrize("memory_mb", [None, 0.25, 0.02])
def test_each_history_is_read_once(both, read, memory_mb):
    model, _ = both("llama")
    il.generate(model, "red", max_new_tokens=1)
    read.clear()
    il.generate(model, PROMPTS, max_new_tokens=1, memory_mb=memory_mb)
    assert sum(read) <= distinct_tokens(model) + 3


@pytest.mark.parametrize("family", ["llama", "lfm2"])
def test_a_later_call_goes_on_from_the_prompts_of_an_earlier_one(both, read, family):
    model, eager = both(family)
    prompts = [il.encode(model, prompt) for prompt in PROMPTS]
    with running(model) as engine:
        prefix = Prefix(engine.budget)
        read.clear()
        found = [
            answer
            for first in (0, 3, 6)
            for answer in continue_prompts(engine, prompts[first : first + 3], None, 1, prefix=prefix)
        ]
    assert sum(read) <= distinct_tokens(model) + 3
    expected = [int(plain_reference.logits(eager, prompt.tokens)[-1].argmax()) for prompt in prompts]
    assert [int(answer.with_end[0]) for answer in found] == expected
