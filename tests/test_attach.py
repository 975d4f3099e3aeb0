"""`attach`, against uncached loops on eager attention with a bias in every softmax."""

import copy
from concurrent.futures import ThreadPoolExecutor

import families
import plain_reference
import pytest
import tiny
import torch
import transformers as hf
from test_families import ROWS

import instrlens as il
from instrlens.prompts import Passage, locate

RULE, STEPS = "be brief", 5
TEXTS = ["say red and be brief now", "pick the color of the sun and the moon then be brief and say a word"]
BOOST = il.InstABoost(3.0)
GREEDY = {"max_new_tokens": STEPS, "do_sample": False, "eos_token_id": None, "pad_token_id": 0}


@pytest.fixture
def tokenizer():
    made = tiny.tokenizer()
    made.padding_side = "left"
    return made


@pytest.fixture
def plain(folder):
    return families.plain(folder("llama"))


@pytest.fixture
def eager(folder):
    return families.plain(folder("llama"), attn_implementation="eager")


def batch_of(tokenizer, texts=TEXTS):
    return tokenizer(texts, padding=True, return_tensors="pt", return_token_type_ids=False)


def last_logits(eager, text, new=(), bias=3.0):
    """Each word is one token."""
    at = text.split().index("be") if bias else 0
    tokens = torch.tensor([*tiny.tokenizer().encode(text), *new])
    return plain_reference.boosted(eager, tokens, [at, at + 1], bias)[-1]


def greedy(eager, text, bias=3.0):
    new = []
    for _ in range(STEPS):
        new.append(int(last_logits(eager, text, new, bias).argmax()))
    return new


def generated(model, tokenizer, texts=TEXTS, **options):
    return model.generate(**batch_of(tokenizer, texts), **GREEDY | options)[:, -STEPS:].tolist()


def close(found, expected):
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("family", [name for name, row in ROWS.items() if row[1] != "refused"])
def test_greedy_tokens_equal_an_uncached_loops(family, tokenizer, tmp_path):
    folder = families.save(family, tmp_path)
    model, eager = families.plain(folder), families.plain(folder, attn_implementation="eager")
    served = il.steered(model, tokenizer, BOOST, instruction=RULE)
    output = served.generate(
        **batch_of(tokenizer), **GREEDY, return_dict_in_generate=True, output_logits=True
    )
    assert output.sequences[:, -STEPS:].tolist() == [greedy(eager, text) for text in TEXTS]
    with torch.no_grad():
        unbiased = model(**batch_of(tokenizer, TEXTS[1:])).logits
        for nothing in (il.InstABoost(0.0), il.PASTA(None, alpha=1.0), il.SpotLight(1e-30)):
            with il.attach(model, tokenizer, nothing, instruction=RULE):
                close(model(**batch_of(tokenizer, TEXTS[1:])).logits, unbiased)
    steered, unsteered = (last_logits(eager, TEXTS[0], greedy(eager, TEXTS[0])[:-1], b) for b in (3.0, 0))
    close(output.logits[-1][0], steered)
    assert (steered - unsteered).abs().max() > 0.005 or "sliding_window" in model.config.to_dict()


@pytest.mark.parametrize("family", ["llama", "mistral", "gemma3"])
@pytest.mark.parametrize(
    "options", [{"use_cache": False}, {"cache_implementation": "static"}, {"prefill_chunk_size": 16}], ids=str
)
def test_any_cache_gives_the_same_tokens(folder, tokenizer, family, options):
    model, eager = (families.plain(folder(family), attn_implementation=name) for name in ("sdpa", "eager"))
    with il.attach(model, tokenizer, BOOST, instruction=RULE):
        assert generated(model, tokenizer, **options) == [greedy(eager, text) for text in TEXTS]


@pytest.mark.parametrize("kernel", ["sdpa", "eager"])
def test_a_forward_pass_padded_on_the_right(folder, eager, tokenizer, kernel):
    model, tokenizer.padding_side = families.plain(folder("llama"), attn_implementation=kernel), "right"
    with il.attach(model, tokenizer, BOOST, instruction=RULE):
        logits = model(**batch_of(tokenizer)).logits
    for row, text in enumerate(TEXTS):
        close(logits[row, len(text.split()) - 1], last_logits(eager, text))


@pytest.mark.parametrize(
    "options", [{"num_beams": 3}, {"num_beams": 3, "use_cache": False}, {"do_sample": True}], ids=str
)
def test_beams_and_samples_are_scored_by_the_steered_model(plain, eager, tokenizer, options):
    options = (
        GREEDY | options | {"num_return_sequences": 3, "return_dict_in_generate": True, "output_logits": True}
    )
    with il.attach(plain, tokenizer, BOOST, instruction=RULE):
        output = plain.generate(**batch_of(tokenizer), **options)
    for row, new in enumerate(output.sequences[:, -STEPS:].tolist()):
        source = output.beam_indices[row, STEPS - 1] if "num_beams" in options else row
        close(output.logits[-1][source], last_logits(eager, TEXTS[row // 3], new[:-1]))


@pytest.mark.parametrize(
    "method",
    [
        il.HeadBoost(torch.linspace(-4, 6, 16).reshape(4, 4)) + il.InstABoost(1.0, heads=[1]),
        il.SpotLight(0.6),
        il.PASTA([(0, 1), (2, 3)]) + il.DiffMean(torch.linspace(-1, 1, 32), 0.3),
    ],
    ids=repr,
)
def test_a_pipeline_of_chats_answers_as_il_generate_does(plain, llama, tokenizer, method):
    chats = [
        [{"role": "system", "content": RULE}, {"role": "user", "content": t}] for t in ("red", "say a word")
    ]
    pipeline = hf.pipeline("text-generation", plain, tokenizer=tokenizer, device="cpu")
    with il.attach(plain, tokenizer, method, instruction=RULE):
        found = pipeline(chats, batch_size=2, max_new_tokens=STEPS, do_sample=False)
    steered, unsteered = (
        [
            answer.text
            for answer in il.generate(llama, list(map(il.Chat, chats)), steer=steer, max_new_tokens=STEPS)
        ]
        for steer in (method, None)
    )
    assert [one[0]["generated_text"][-1]["content"] for one in found] == steered != unsteered


@pytest.mark.parametrize(
    "method", [BOOST, il.SpotLight(0.6) + il.DiffMean(torch.linspace(-1, 1, 32))], ids=repr
)
def test_a_row_without_the_instruction_is_an_error_unless_allowed(plain, eager, tokenizer, method):
    texts = [TEXTS[0], "say the word"]
    with il.attach(plain, tokenizer, method, instruction=RULE):
        with pytest.raises(il.InputError, match=r"Row 1 .*allow_missing"):
            generated(plain, tokenizer, texts)
        [alone] = generated(plain, tokenizer, texts[:1])
    with il.attach(plain, tokenizer, method, instruction=RULE, allow_missing=True):
        assert generated(plain, tokenizer, texts) == [alone, greedy(eager, texts[1], 0)]


@pytest.mark.parametrize("kind", [il.DiffMean, il.Projection])
def test_a_latent_method_needs_no_instruction(plain, llama, tokenizer, kind):
    method, batch = kind(torch.linspace(-1, 1, 32)), batch_of(tokenizer, TEXTS[:1])
    unsteered = plain(**batch)
    with method.apply(llama):
        expected = llama(batch["input_ids"])
    with il.attach(plain, tokenizer, method):
        close(plain(**batch).logits, expected)
        assert generated(plain, tokenizer) == generated(plain, tokenizer, use_cache=False)
        with pytest.raises(il.InputError, match="empty cache"):
            plain(batch["input_ids"], past_key_values=unsteered.past_key_values)
    assert (expected - unsteered.logits).abs().max() > 0.1


def test_a_prompt_one_token_longer_is_not_taken_for_a_loop(plain, eager, tokenizer):
    short, long = (batch_of(tokenizer, [text]) for text in ("say red and be", "say red and be brief"))
    with il.attach(plain, tokenizer, BOOST, instruction=RULE, allow_missing=True):
        plain(**short)
        close(plain(**long).logits[0, -1], last_logits(eager, "say red and be brief"))
    with il.attach(plain, tokenizer, il.PASTA([0]), instruction="red"):
        plain(**short)
        with pytest.raises(il.InputError, match="use_cache=False"):
            plain(**long)


@pytest.mark.filterwarnings("error:This table")
def test_the_check_of_weights_is_not_steered(plain, llama, tokenizer):
    fitted = il.HeadBoost.fit(
        llama, ["[INSTR]be brief[/INSTR] now"], "red", max_harm=None, steps=1, held_out=0
    )
    with (
        il.attach(plain, tokenizer, BOOST, instruction=RULE),
        il.attach(plain, tokenizer, fitted, instruction=RULE),
    ):
        before = generated(plain, tokenizer)
        assert generated(plain.double(), tokenizer) == before


def test_blocks_never_stack_up_by_accident(plain, eager, tokenizer):
    steered, expected = (
        il.attach(plain, tokenizer, BOOST, instruction=RULE),
        [greedy(eager, t) for t in TEXTS],
    )
    with steered, steered, ThreadPoolExecutor(1) as other, ThreadPoolExecutor(1) as worker:
        other.submit(steered.__enter__).result()
        assert generated(plain, tokenizer) == other.submit(generated, plain, tokenizer).result() == expected
        assert worker.submit(generated, plain, tokenizer).result() == expected
        other.submit(steered.__exit__, None, None, None).result()


def test_several_matches_need_a_choice(plain, eager, tokenizer):
    batch = batch_of(tokenizer, ["be brief and then be brief now"])
    with (
        il.attach(plain, tokenizer, BOOST, instruction=RULE),
        pytest.raises(il.InputError, match="occurrence=0"),
    ):
        plain(**batch)
    for occurrence, positions in ((0, [0, 1]), (-1, [4, 5])):
        with il.attach(plain, tokenizer, BOOST, instruction=RULE, occurrence=occurrence):
            close(
                plain(**batch).logits[0],
                plain_reference.boosted(eager, batch["input_ids"][0], positions, 3.0),
            )


@pytest.mark.parametrize("text", ["be brief", "e brie", "réponds 🙂", "猫", "a\n\nb", "🙂 é"])
@pytest.mark.parametrize("around", ["{}", "say {} now", "犬{}犬", "🙂\n{}\n🙂"])
def test_the_span_found_in_ids_is_the_one_that_markup_gives(llama, text, around):
    prompt = il.encode(llama, around.format(f"[INSTR]{text}[/INSTR]"))
    found = locate(llama.tokenizer, prompt.tokens.tolist(), [(Passage(text, "any", whole_words=False),)])
    assert found.indices == prompt.spans["instruction"].indices


def test_the_model_is_as_it_was_even_after_an_error(plain, tokenizer):
    def state():
        return [
            (id(vars(m).get("config")), sorted(vars(m)), len(m._forward_hooks), len(m._forward_pre_hooks))
            for m in plain.modules()
        ]

    before, steered = (
        generated(plain, tokenizer),
        il.attach(plain, tokenizer, BOOST + il.SpotLight(0.5, layers=0), instruction=RULE),
    )
    modules = state()
    with pytest.raises(KeyboardInterrupt), steered:
        assert generated(plain, tokenizer) != before
        raise KeyboardInterrupt
    assert state() == modules and generated(plain, tokenizer) == before


def test_nested_blocks_add_up_and_threads_get_their_own_rows(plain, eager, tokenizer):
    first, second = (il.attach(plain, tokenizer, il.InstABoost(b), instruction=RULE) for b in (1.0, 2.0))
    with first, second, ThreadPoolExecutor(2) as pool:
        found = list(pool.map(lambda text: generated(plain, tiny.tokenizer(), [text])[0], TEXTS * 3))
    assert found == [greedy(eager, text) for text in TEXTS] * 3


def test_a_cache_is_continued_only_if_it_was_filled_steered(plain, eager, tokenizer):
    steered, start = (
        il.attach(plain, tokenizer, BOOST, instruction=RULE),
        batch_of(tokenizer, ["say red and be brief"]),
    )
    unsteered = plain(**start).past_key_values
    with steered, torch.no_grad():
        cache = plain(**start).past_key_values
    with steered:
        assert generated(plain, tokenizer, TEXTS[:1], past_key_values=copy.deepcopy(cache)) == [
            greedy(eager, TEXTS[0])
        ]
        with pytest.raises(il.InputError, match="empty cache"):
            generated(plain, tokenizer, TEXTS[:1], past_key_values=unsteered)


def test_what_cannot_be_steered_exactly_is_refused(plain, llama, tokenizer):
    for model, method, instruction, message in [
        (llama, BOOST, RULE, "plain transformers"),
        (plain, il.Gated(BOOST), RULE, "gate"),
        (plain, BOOST, None, "instruction="),
        (plain, "rule.safetensors", RULE, "load_method"),
        (plain, il.HeadBoost(torch.ones(2, 2)), RULE, "2 layers"),
    ]:
        with pytest.raises(il.InputError, match=message):
            il.attach(model, tokenizer, method, instruction=instruction)
    with (
        il.attach(plain, tokenizer, BOOST, instruction=RULE),
        pytest.raises(il.InputError, match="inputs_embeds"),
    ):
        plain(inputs_embeds=torch.ones(1, 3, 32))
    with pytest.warns(UserWarning, match="didn't run"), il.attach(plain, tokenizer, BOOST, instruction=RULE):
        pass
    plain.config._attn_implementation = "flex_attention"
    with pytest.raises(il.ModelError, match="sdpa"), il.attach(plain, tokenizer, BOOST, instruction=RULE):
        plain(torch.tensor([tokenizer.encode(RULE)]), attention_mask=torch.zeros(1, 1, 2, 2))
