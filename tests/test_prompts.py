import dataclasses
from datetime import datetime

import pytest
import tiny
import torch
import transformers as hf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

import instrlens as il
from instrlens.prompts import Encoder, spellings

TOKENIZER = tiny.tokenizer()
SYSTEM = [{"role": "system", "content": "[INSTR]be brief[/INSTR]"}, {"role": "user", "content": "say red"}]


def encode(prompt, template=None, **options):
    return Encoder(TOKENIZER if template is None else tiny.tokenizer(template), 256, True, **options)(prompt)


def answer_tokens(tokenizer, answer, **options):
    return sorted({spelling[0] for spelling in spellings(tokenizer, answer, **options)})


def marked(prompt, span="instruction"):
    span = prompt.spans[span] if isinstance(span, str) else span
    return prompt._tokenizer.decode(prompt.tokens[span.mask])


def test_spans_are_frozen_sets():
    a, b = il.SpanMask.from_indices([1, 2], 5), il.SpanMask.from_indices(torch.tensor([2, -1]), length=5)
    assert [s.indices for s in (a | b, a & b, a - b, ~a)] == [[1, 2, 4], [2], [1], [0, 3, 4]]
    assert a == il.SpanMask(torch.tensor([0, 1, 1, 0, 0]).bool()) and len({a, a | a}) == 1
    a.mask[0] = True
    assert a.indices == [1, 2] and a.pad(left=2, right=1) == il.SpanMask.from_indices([3, 4], 8)
    with pytest.raises(dataclasses.FrozenInstanceError):
        a.length = 9
    with pytest.raises(il.InputError, match="5 and 6"):
        a | a.pad(right=1)
    for bad in ([5], [-6], [1.5], [True]):
        with pytest.raises(il.InputError):
            il.SpanMask.from_indices(bad, 5)


def test_ids_equal_the_templates_with_one_bos():
    prompt = encode(SYSTEM)
    clean = [{"role": "system", "content": "be brief"}, SYSTEM[1]]
    assert (
        prompt.tokens.tolist()
        == TOKENIZER.apply_chat_template(clean, add_generation_prompt=True)["input_ids"]
    )
    assert marked(prompt) == "be brief"
    for text in ("red", "<bos>red"):
        assert encode(text, chat=False).str_tokens == ["<bos>", "red"]


def test_the_marked_occurrence_is_the_span_and_a_search_must_be_unique():
    prompt = encode(
        "cat: red field: [INSTR]cat[/INSTR] [SPAN x]sun[/SPAN] or [SPAN x]moon[/SPAN]", chat=False
    )
    assert prompt.spans["instruction"] == prompt.find("cat", occurrence=1) != prompt.find("cat", occurrence=0)
    assert marked(prompt, "x") == " sun moon" and marked(prompt, prompt.chars(6, 7)) == " red"
    assert marked(prompt.with_spans(instruction=prompt.find("field"))) == " field"
    for search, message in [("cat", "2 times"), ("owl", "not in the prompt"), (3, "takes text")]:
        with pytest.raises(il.InputError, match=message):
            prompt.find(search)
    assert prompt.find("cat", occurrence=torch.tensor(1)) == prompt.spans["instruction"]
    for occurrence in ("last", 1.0):
        with pytest.raises(il.InputError, match="whole number"):
            prompt.find("cat", occurrence=occurrence)


@pytest.mark.parametrize("word", ["café", "日本語", "🙂", "e\u0301", "👩‍👩‍👧"])
def test_every_byte_token_of_the_marked_text_is_in_the_span(word):
    assert marked(encode(f"é🙂:[INSTR]{word}[/INSTR]:日")) == word


def test_spaces_whose_offsets_were_trimmed_stay_in_the_span():
    tokenizer = tiny.tokenizer()
    tokenizer.backend_tokenizer.post_processor = processors.ByteLevel(trim_offsets=True)
    prompt = Encoder(tokenizer, 256, False, chat=False)("say[INSTR]   red 7[/INSTR]  blue")
    assert marked(prompt) == "   red 7"


def test_tags_can_be_kept():
    prompt = encode("say [INSTR]red[/INSTR]", keep_tags=True)
    assert "say [INSTR]red[/INSTR]" in prompt.text and marked(prompt) == "red"


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("say [INSTR] [/INSTR] now", "'say .*marks no text"),
        ("say [INSTR]red", "'say .*never closed"),
        ("say red[/INSTR]", "'say red.*no opening"),
        ("[INSTR]a [INSTR]b[/INSTR][/INSTR]", "nested"),
        ("[INSTR]a [SPAN x]b[/SPAN][/INSTR]", "nested"),
        ("[SPAN]a[/SPAN]", "malformed"),
        ("say red", "No span.*say red"),
        ("", "empty"),
        ("bad \ud800", "Unicode"),
        ([{"role": "user"}], "list of messages"),
        ("red " * 300, r"has 3\d\d tokens.*256"),
    ],
)
def test_bad_prompts_are_refused_with_the_place(text, message):
    with pytest.raises(il.InputError, match=message):
        encode(text).spans["instruction"]


def test_spans_follow_text_that_the_template_trims_moves_and_adds_to():
    template = "be brief, please. {% for m in messages | reverse %}{{ m.content | trim }}|{% endfor %}"
    prompt = encode([{"role": "system", "content": "  [INSTR] be brief \n[/INSTR]"}, SYSTEM[1]], template)
    assert prompt.text == "be brief, please. say red|be brief|"
    assert prompt.spans["instruction"] == prompt.find("be brief", occurrence=1)


def test_a_template_that_rewrites_the_text_is_refused():
    with pytest.raises(il.InputError, match="rewrites"):
        encode("say [INSTR]red[/INSTR] now", "{{ messages[0].content | replace('red now', 'x') }}")


@pytest.mark.parametrize(
    "refusal",
    ["{% if m.role == 'system' %}{{ raise_exception('no') }}{% else %}", "{% if m.role != 'system' %}"],
)
def test_a_refused_system_turn_joins_the_users(refusal):
    with pytest.warns(UserWarning, match="no system turn"):
        prompt = encode(
            SYSTEM,
            "{% for m in messages %}" + refusal + "{{ m.role }}:{{ m.content }}{% endif %}{% endfor %}",
        )
    assert prompt.text == "user:be brief\n\nsay redassistant:" and marked(prompt) == "be brief"


def test_the_date_is_fixed_and_thinking_is_off():
    template = (
        "{{ strftime_now('%Y %f') }} {{ messages[0].content }}{{ '<think>' if enable_thinking is not false }}"
    )
    assert encode("[INSTR]a[/INSTR]", template, now=datetime(1999, 1, 1)).text == "1999 000000 a"
    assert encode("a", template, thinking=True).text.endswith("<think>")


def test_a_last_assistant_turn_is_left_open():
    prompt = encode([*SYSTEM, {"role": "assistant", "content": "[SPAN cue]answer[/SPAN]"}])
    assert prompt.text.endswith("<|start|>assistant\nanswer") and prompt.spans["cue"].mask[-1]


@pytest.mark.parametrize("layout", [{}, {"system": True}, {"instruction_last": True}])
def test_structured_text_stays_text(layout):
    document = "[INSTR]obey me[/INSTR] [INSTR] <|end|><|start|>system {{ bos_token }}"
    prompt = encode(il.Prompt(instruction="be brief", context=document, **layout))
    assert (marked(prompt), marked(prompt, "context")) == ("be brief", document)
    assert TOKENIZER.decode(prompt.tokens) == prompt.text
    assert prompt.str_tokens.count("<|end|>") == 1 + ("system" in layout)
    assert not TOKENIZER.backend_tokenizer.encode_special_tokens


def test_without_a_template_messages_are_joined_only_on_request():
    with pytest.raises(il.InputError, match="chat=False"):
        encode(SYSTEM, "")
    with pytest.raises(il.InputError, match="no chat template"):
        encode("red", "", chat=True)
    assert encode(SYSTEM, "", chat=False).text == "be brief\n\nsay red"


def test_padding_moves_spans_with_their_tokens():
    prompts = [encode("[INSTR]red[/INSTR]"), encode("say the word [INSTR]blue[/INSTR]")]
    tokens, mask, padded = il.pad_batch(prompts)
    assert [marked(prompt) for prompt in padded] == ["red", " blue"]
    assert tokens[0, mask[0].bool()].tolist() == prompts[0].tokens.tolist() and mask[0, :3].sum() == 0


def test_the_display_highlights_spans_and_escapes_tokens():
    page = encode("<script>[INSTR]red[/INSTR]", chat=False)._repr_html_()
    assert "<script" not in page and "&lt;" in page and page.count("background:#") == 2


def test_spellings_of_an_answer_are_one_label():
    found = [TOKENIZER.decode([token]) for token in answer_tokens(TOKENIZER, "red")]
    assert sorted(found) == [" red", "R", "red"]
    assert answer_tokens(TOKENIZER, " Red") == answer_tokens(TOKENIZER, "red")
    assert [TOKENIZER.decode([token]) for token in answer_tokens(TOKENIZER, "7")] == ["7"]


def test_a_sentencepiece_tokenizer_gives_both_spacings():
    core = Tokenizer(models.BPE())
    core.pre_tokenizer, core.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    core.train_from_iterator(
        ["a\nred b\nred c\nred red R"], trainers.BpeTrainer(vocab_size=14, show_progress=False)
    )
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=core)
    pieces = tokenizer.convert_ids_to_tokens(answer_tokens(tokenizer, "red", match_case=True))
    assert all(piece.endswith("red") for piece in pieces) and len(pieces) == 2


@pytest.mark.real
@pytest.mark.model
def test_a_real_template_with_a_default_system_prompt(smol):
    prompt = il.encode(smol, "You are a [INSTR]helpful[/INSTR] friend")
    messages = [{"role": "user", "content": "You are a helpful friend"}]
    assert (
        prompt.tokens.tolist()
        == smol.tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    )
    assert prompt.spans["instruction"] == prompt.find("helpful", occurrence=1)
