"""Where a prompt ends: reasoning blocks, the join with a continuation, padding, and another prompt in its place."""

import pytest
import reference
import tiny
import torch
import transformers as hf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

import instrlens as il
from instrlens.prompts import Encoder
from instrlens.prompts.continuations import decode_after, encode_after

TURNS = "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>{% endfor %}"
CHANNELS = (
    "{% for m in messages %}<|start|>{{ m.role }}{% if m.role == 'assistant' %}<|channel|>final{% endif %}"
    "<|message|>{{ m.content }}<|end|>{% endfor %}"
)
EMPTY_BLOCK = TURNS.replace(
    "{{ m.content }}", "{{ '<think></think>' if m.role == 'assistant' }}{{ m.content }}"
)


def ending(turns, opening, prompt="say [INSTR]red[/INSTR]", **options):
    template = turns + "{% if add_generation_prompt %}<|start|>assistant" + opening + "{% endif %}"
    encoded = Encoder(tiny.tokenizer(template), 256, True, **options)(prompt)
    assert [encoded.str_tokens[at] for at in encoded.spans["instruction"].indices] == [" red"]
    return encoded.text.rpartition("<|start|>assistant")[2]


@pytest.mark.parametrize(
    ("turns", "opening", "expected"),
    [
        (TURNS, "\n<think>\n", "\n<think>\n\n</think>\n\n"),
        (TURNS, "\n[THINK]", "\n[THINK]\n[/THINK]\n\n"),
        (TURNS, "\n<think>\n\n</think>\n\n", "\n<think>\n\n</think>\n\n"),
        (EMPTY_BLOCK, "\n", "\n"),
        (CHANNELS, "", "<|channel|>final<|message|>"),
    ],
)
def test_the_token_after_a_prompt_is_the_answers_first(turns, opening, expected):
    assert ending(turns, opening) == expected
    assert ending(turns, opening, thinking=True) == opening


def test_a_template_that_switches_on_the_users_words_is_read_as_rendered():
    opening = "{{ '<think></think>' if '/no_think' in messages[0].content else '<think>' }}"
    assert ending(TURNS, opening, "say [INSTR]red[/INSTR] /no_think") == "<think></think>"
    assert ending(TURNS, opening) == "<think>\n</think>\n\n"


def test_text_after_a_character_of_several_byte_tokens_is_whole():
    core = Tokenizer(models.BPE({f"<0x{byte:02X}>": byte for byte in range(256)}, [], byte_fallback=True))
    core.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=core)
    assert decode_after(Encoder(tokenizer, 256, False)("a 猫"), list("\n犬".encode())) == "\n犬"


@pytest.mark.model
def test_as_many_ids_as_prompts_come_with_a_warning(llama):
    with pytest.warns(UserWarning, match="read as one continuation"):
        assert [len(found.tokens) for found in il.log_prob(llama, ["say", "pick"], [50, 60])] == [2, 2]


@pytest.mark.model
@pytest.mark.parametrize(
    ("text", "other"),
    [("[INSTR]red[/INSTR] is", "the sun is gold"), ("[INSTR]say red[/INSTR] now", "the sun now is gold")],
)
def test_a_span_at_the_start_of_a_prompt_without_bos_is_checked_too(llama, text, other):
    encode = Encoder(llama.tokenizer, 256, False, chat=False)
    for span in (encode(text).spans["instruction"], encode(text).spans["instruction"].pad(right=3)):
        with pytest.raises(il.InputError, match="not the prompt that"), il.InstABoost(2.0).apply(llama, span):
            llama(encode(other + " and blue").tokens[None])


def test_a_users_own_think_tag_is_left_alone():
    assert ending(TURNS, "\n", "say [INSTR]red[/INSTR] <think>") == "\n"


@pytest.mark.parametrize("opening", ["<|channel|>analysis<|message|>", "<|START_THINKING|>"])
def test_a_block_that_cannot_be_closed_is_refused(opening):
    with pytest.raises(il.InputError, match="would reason before it answers"):
        ending(CHANNELS, opening)


@pytest.mark.parametrize("continuation", ["d", "d blue", " blue"])
def test_a_sentencepiece_continuation_gains_no_space(continuation):
    core = Tokenizer(models.BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    core.train_from_iterator(["say red blue d 0 \n"], trainers.BpeTrainer(vocab_size=60, show_progress=False))
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=core)
    prompt = Encoder(tokenizer, 256, False)("say re")
    new = encode_after(prompt, continuation)
    assert tokenizer.decode(prompt.tokens.tolist() + new) == "say re" + continuation


@pytest.mark.model
def test_a_token_beyond_the_embedding_pads_with_another_and_is_refused_in_text(build):
    model = build("llama")
    model.tokenizer.add_special_tokens({"pad_token": "<pad>"})
    short, long = (il.encode(model, text) for text in ("red", "say red and blue"))
    batch = il.pad_batch([short, long])
    logits = model(batch.tokens, attention_mask=batch.attention_mask)[0, -1]
    torch.testing.assert_close(logits, reference.logits(model, short.tokens)[-1], atol=1e-3, rtol=0)
    with pytest.raises(il.InputError, match=r"'<pad>' has the id .* beyond the model's embedding"):
        il.generate(model, "say <pad>")


@pytest.mark.model
@pytest.mark.parametrize(
    ("method", "other", "refused"),
    [
        (il.InstABoost(2.0), "the sun is gold and the moon is blue", True),
        (il.InstABoost(2.0), "the sun is gold now", True),
        (il.InstABoost(2.0), "please be brief and then name a color", False),
        (il.InstABoost(2.0), "please pick red and say", False),
        (il.InstABoost(2.0), "please pick red and name", False),
        (il.PASTA([0]), "please be brief and then name a color", True),
        (il.PASTA([0]), "please be brief and say red", False),
    ],
)
def test_a_span_is_refused_on_another_prompt_unless_it_marks_the_same_place(fresh, method, other, refused):
    prompt = il.encode(fresh, "please [INSTR]be brief[/INSTR] and say", chat=False)
    tokens = il.encode(fresh, other, chat=False).tokens
    if refused:
        with pytest.raises(il.InputError, match="not the prompt that"), method.apply(fresh, prompt):
            fresh(tokens[None])
    else:
        with method.apply(fresh, prompt.spans["instruction"]._of(None)):
            expected = fresh(tokens[None])
        with method.apply(fresh, prompt):
            assert torch.equal(fresh(tokens[None]), expected)
