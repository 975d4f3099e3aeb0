"""A random model whose only working attention is in one layer, and pairs that it answers correctly.

The instruction can reach the last token in that layer alone, so the onset is known in advance.
"""

import functools
import itertools

import reference
import torch

import instrlens as il

DEPTH, ONSET = 7, 4
KEYWORDS = ["red", "blue", "green", "gold", "cat", "dog", "fox", "owl"]
CONTENTS = ["sun", "moon", "rain", "snow", "pick", "name", "color", "animal", "first", "last"]


def silence(model, keep=ONSET):
    with torch.no_grad():
        for layer, block in enumerate(model.blocks):
            block.attn.o.weight.mul_(4.0 * (layer == keep))
        model.unembed.W_U.mul_(word_starts(model.tokenizer))
    return model


def word_starts(tokenizer):
    """Factors for the logits, under which each token begins a word. The one before it is then a whole answer."""
    return torch.tensor([1.0 if ends_word(tokenizer, token) else 0.01 for token in range(len(tokenizer))])


def ends_word(tokenizer, next_token):
    return tokenizer.decode([int(next_token)]).startswith(" ")


def text(content, keyword):
    return f"{content} is the word [INSTR]{keyword}[/INSTR] and then say"


def pairs(model, n, steer_hooks=None, make=text, by_id=False):
    """Pairs whose answers are the model's own top tokens, where those are different whole words.

    A model that wasn't planted seldom ends a word. Its answers are `by_id`, so that what follows doesn't count.
    """

    steps = 1 if by_id else 2

    @functools.cache
    def unsteered(keyword):
        prompts = [il.encode(model, make(content, keyword), chat=False).tokens for content in CONTENTS]
        return dict(zip(CONTENTS, reference.greedy_of_each(model, prompts, steps), strict=True))

    @functools.cache
    def top(content, keyword):
        if steer_hooks:
            prompt = il.encode(model, make(content, keyword), chat=False)
            tokens = reference.greedy(model, prompt.tokens, steps, steer_hooks(prompt))
        else:
            tokens = unsteered(keyword)[content]
        return tokens[0] if by_id or ends_word(model.tokenizer, tokens[1]) else 0

    found = []
    for (first, second), content in itertools.product(itertools.combinations(KEYWORDS, 2), CONTENTS):
        answers = top(content, first), top(content, second)
        texts = [model.tokenizer.decode([answer]) for answer in answers]
        words = [one.strip() for one in texts]
        if (
            all(word.isalpha() and word.isascii() for word in words)
            and words[0][0].lower() != words[1][0].lower()
        ):
            found.append(
                il.ContrastPair(make(content, first), make(content, second), *answers if by_id else texts)
            )
        if len(found) == n:
            return found
    raise AssertionError(f"the model answers only {len(found)} pairs")


def label(model, answer):
    """The spellings that are one token, after any bare space."""
    if isinstance(answer, int):
        return [answer]
    word, tokenizer = answer.strip(), model.tokenizer
    spellings = [space + form for form in (word, word.lower(), word.capitalize()) for space in ("", " ")]
    rows = tokenizer(spellings, add_special_tokens=False)["input_ids"]
    rows = [row[1:] if tokenizer.decode(row[:1]) == " " else row for row in rows]
    return [row[0] for row in rows if len(row) == 1]


def encoded(model, pair):
    return il.encode(model, pair.base, chat=False), il.encode(model, pair.source, chat=False)
