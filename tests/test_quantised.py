"""Quantised checkpoints, against transformers and peft. `make test` runs these apart, with their own packages."""

import families
import plain_reference
import pytest
import tiny
import torch
import transformers as hf
from test_compare import quality

import instrlens as il
from instrlens.engine import adapter_of
from instrlens.models import of_loaded

pytest.importorskip("bitsandbytes")
ao = pytest.importorskip("torchao.quantization")

TEXTS = [
    f"please [INSTR]say red[/INSTR] {context} now" for context in ("cat", "the dog and the fox", "owl sun")
]
ONE_STEP = {"max_harm": None, "held_out": 0, "steps": 1, "progress": False}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return families.save(
        "llama", tmp_path_factory.mktemp("base"), hidden_size=64, intermediate_size=128, head_dim=16
    )


def assert_steers_as(model, expected):
    prompt = il.encode(model, TEXTS[1], chat=False)
    span = prompt.spans["instruction"].indices
    [reply] = il.generate(model, prompt, steer=il.InstABoost(3.0), max_new_tokens=4)
    assert reply.path == "fast"
    assert torch.equal(reply.with_end, plain_reference.greedy(expected, prompt.tokens, span, 3.0, 4))


def save_adapter(base, folder, **bits):
    """Save the base quantised, and a LoRA on that. Give what peft loads from the LoRA's folder."""
    import peft

    packed = families.plain(base, quantization_config=hf.BitsAndBytesConfig(**bits), device_map="cpu")
    packed.save_pretrained(folder / "packed")
    tiny.tokenizer().save_pretrained(folder / "packed")
    torch.manual_seed(0)
    lora = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", init_lora_weights=False, r=4)
    adapted = peft.get_peft_model(families.plain(folder / "packed", device_map="cpu"), lora)
    adapted.save_pretrained(folder / "qlora")
    return peft.AutoPeftModelForCausalLM.from_pretrained(
        folder / "qlora", device_map="cpu", attn_implementation="eager"
    )


@pytest.mark.filterwarnings("ignore:Taking the slower")
def test_an_adapter_on_an_8_bit_base_matches_peft(base, tmp_path):
    expected = save_adapter(base, tmp_path, load_in_8bit=True)
    model = il.load(tmp_path / "qlora")
    tokens = torch.arange(5, 25)
    torch.testing.assert_close(
        model(tokens[None])[0], plain_reference.logits(expected, tokens), atol=1e-3, rtol=0
    )
    prompt = il.encode(model, TEXTS[1], chat=False)
    span = prompt.spans["instruction"].indices
    [reply] = il.generate(model, prompt, steer=il.InstABoost(3.0), max_new_tokens=4)
    assert torch.equal(reply.with_end, plain_reference.greedy(expected, prompt.tokens, span, 3.0, 4))
    assert adapter_of(model).provenance().dtype == "float32, quantised (bitsandbytes, 8-bit)"


@pytest.mark.parametrize(
    ("unquantised", "message"),
    [([], "can't read its quantised weights"), (["query_key_value"], "leave out a part of its adapter")],
)
def test_a_bridge_never_loses_an_adapter_on_a_fused_matrix(tmp_path, unquantised, message):
    skipped = ["embed_out", "lm_head", *unquantised]
    save_adapter(
        families.save("gpt_neox", tmp_path), tmp_path, load_in_8bit=True, llm_int8_skip_modules=skipped
    )
    with pytest.raises(il.ModelError, match=rf"{message}.*il\.Lens"):
        il.load(tmp_path / "qlora")


def test_a_qlora_adapter_on_a_4_bit_base_matches_peft(base, tmp_path):
    expected = save_adapter(
        base, tmp_path, load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
    )
    model = il.load(tmp_path / "qlora")
    tokens = torch.arange(5, 20)
    torch.testing.assert_close(
        model(tokens[None])[0], plain_reference.logits(expected, tokens), atol=1e-3, rtol=0
    )
    assert_steers_as(model, expected)
    assert adapter_of(model).provenance().dtype == "float32, unpacked from bitsandbytes, 4-bit"


def quantised(base, config, **options):
    network = families.plain(base, attn_implementation="eager")
    ao.quantize_(network, config, **options)
    return il.Lens(network, tokenizer=tiny.tokenizer())


def test_torchao_weights_are_steered_fitted_and_told_apart(base, tmp_path):
    model = quantised(base, ao.Int8WeightOnlyConfig())
    assert_steers_as(model, model.model)
    unpacked = families.plain(base)
    unpacked.load_state_dict({name: weight.dequantize() for name, weight in model.model.state_dict().items()})
    fitted, expected = (
        il.HeadBoost.fit(one, TEXTS, ["red"] * 3, **ONE_STEP)
        for one in (model, il.Lens(unpacked, tokenizer=tiny.tokenizer()))
    )
    assert fitted.bias.all() and torch.allclose(fitted.bias, expected.bias, atol=1e-3)

    examples = [il.Example(word, answer="red") for word in tiny.WORDS[:4]]
    task = il.Task(
        "colours",
        "say red",
        lambda _, reply: "red" in reply,
        validation=examples[:2],
        test=examples[2:],
        max_new_tokens=2,
    )
    options = {"methods": ["instaboost"], "judge": quality(), "n_questions": 0, "checkpoint": tmp_path}
    assert il.compare(model, task, **options).to_frame().equals(il.compare(model, task, **options).to_frame())
    before = of_loaded(adapter_of(model))
    model.model.model.layers[1].mlp.up_proj.weight.qdata[0, 0] ^= 1
    assert of_loaded(adapter_of(model)) != before


@pytest.mark.filterwarnings("ignore:Taking the slower")
def test_what_needs_gradients_refuses_even_one_layer_that_drops_them(base):
    config = ao.Int8DynamicActivationInt8WeightConfig()
    model = quantised(base, config, filter_fn=lambda _, name: name.endswith("1.mlp.down_proj"))
    pair = il.ContrastPair(TEXTS[0], TEXTS[0].replace("red", "blue"), "red", "blue")
    for call in (
        lambda: il.HeadBoost.fit(model, TEXTS, ["red"] * 3, **ONE_STEP),
        lambda: il.train_lora(model, TEXTS, ["red"] * 3, steps=1),
        lambda: il.reader_heads(model, TEXTS[0], "red"),
        lambda: il.patch_sites(model, pair, method="attribution"),
    ):
        with pytest.raises(
            il.ModelError, match=r"layers\.1\.mlp\.down_proj passes none.*Int8WeightOnlyConfig"
        ):
            call()
