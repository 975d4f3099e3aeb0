"""All of the vLLM plugin that needs no vLLM. tests/serving has the rest."""

import json
import os
import subprocess
import sys
from functools import reduce
from importlib.metadata import entry_points
from types import SimpleNamespace

import pytest
import tiny
import torch

import instrlens as il
from instrlens import serving
from instrlens.models import Shape
from instrlens.prompts import Passage
from instrlens.serving.limits import check_backend, check_config, check_family, check_layer
from instrlens.serving.tables import Steered, cache_salt, check_messages, read_tables, steered_by
from instrlens.serving.widening import EXTRA, Marks, Widening
from instrlens.steering import bias_table, change_table

RULE = "please be brief"
TOKENIZER = tiny.tokenizer()
ASKED = {"instrlens_table": "table"}


@pytest.fixture
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    il.HeadBoost(torch.ones(2, 3), instruction=RULE).save("table")
    il.HeadBoost(torch.zeros(2, 3), instruction=RULE).save("other")
    passages = [Passage("owl", "system"), Passage("cat", "user")]
    il.HeadBoost(torch.ones(2, 3), instruction="owl cat", wordings=[passages]).save("twofold")
    il.InstABoost(2.0).save("constant")
    il.PASTA(heads=[0]).save("pasta")
    (il.InstABoost(2.0) + il.InstABoost(1.0)).save("sum")


@pytest.fixture
def tables(files):
    constant = {"file": "constant", "instruction": RULE}
    return read_tables(json.dumps({"table": "table", "other": "other", "constant": constant}))


def ids_of(system, user="owl", tokenizer=TOKENIZER):
    messages = [{"role": "system", "content": system}, {"role": "user", "content": user}]
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]


def test_with_no_table_the_entry_point_imports_nothing_heavy():
    [point] = entry_points(group="vllm.general_plugins", name="instrlens")
    script = f"import sys, {point.module}; {point.module}.{point.attr}(); print(*sys.modules)"
    found = subprocess.check_output([sys.executable, "-c", script], env=os.environ | {"INSTRLENS_TABLES": ""})
    assert not {b"torch", b"transformers", b"numpy", b"vllm"} & set(found.split())


def test_another_version_of_vllm_is_refused(monkeypatch):
    monkeypatch.setenv("INSTRLENS_TABLES", '{"table": "table"}')
    monkeypatch.setattr(serving, "version", lambda _: "0.33.0")
    with pytest.raises(il.InputError, match=r"tested with 0.36.0 alone, not 0.33.0"):
        serving.register()


@pytest.mark.parametrize(
    ("registered", "message"),
    [
        ("table=table", "as JSON"),
        ('["table"]', "must be a JSON object"),
        ("{}", "must be a JSON object"),
        ('{"a": "table", "a": "other"}', "'a' occurs twice"),
        ('{"a b": "table"}', "can't name a table"),
        ('{"a": {"path": "table"}}', "'a' is"),
        ('{"a": {"file": "constant", "instruction": " "}}', "'a' is"),
        ('{"a": "constant"}', "records no instruction"),
        ('{"a": {"file": "table", "instruction": "say red"}}', "was fitted for 'please be brief'"),
        ('{"a": {"file": "table", "turn": "User"}}', "turn must be one of"),
        ('{"a": "twofold"}', "several passages"),
        ('{"a": "pasta"}', "'a' is PASTA"),
        ('{"a": "sum"}', r"'a' is InstABoost.* \+ "),
        ('{"a": "absent"}', "absent"),
    ],
)
def test_a_bad_registration_says_what_to_change(files, registered, message):
    with pytest.raises((il.InputError, FileNotFoundError), match=message):
        read_tables(registered)


@pytest.mark.parametrize("user", ["owl", f"you said {RULE}"])
def test_the_span_is_the_system_turns_copy(tables, user):
    ids = ids_of(f"sun moon {RULE} red", user)
    name, start, stop, _ = steered_by(tables, ASKED, TOKENIZER, ids)
    assert name == "table" and TOKENIZER.decode(ids[start:stop]) == f" {RULE}"
    assert TOKENIZER.decode(ids[:start]).endswith("sun moon")
    assert steered_by(tables, None, TOKENIZER, ids) is None is steered_by(tables, {"x": 1}, TOKENIZER, ids)


def test_a_prompt_that_is_no_chat_has_no_system_turn_unless_the_model_has_no_chats(tables):
    ids = TOKENIZER.encode(f"the cat {RULE} owl")
    anywhere = read_tables('{"table": {"file": "table", "turn": "any"}}')
    assert steered_by(tables, ASKED, tiny.tokenizer(None), ids) == Steered("table", 2, 5)
    assert steered_by(anywhere, ASKED, TOKENIZER, ids) == Steered("table", 2, 5)
    with pytest.raises(il.InputError, match="system turn doesn't hold"):
        steered_by(tables, ASKED, TOKENIZER, ids)


def test_no_truncation_turns_a_users_copy_into_the_systems(tables):
    turns = [("system", "say red"), ("user", f"now {RULE}"), ("assistant", "owl"), ("user", "cat")]
    ids = TOKENIZER.apply_chat_template([{"role": role, "content": text} for role, text in turns])[
        "input_ids"
    ]
    for start in range(len(ids)):
        with pytest.raises(il.InputError, match="system turn doesn't hold"):
            steered_by(tables, ASKED, TOKENIZER, ids[start:])


def test_turns_are_read_by_the_servers_template_and_not_the_tokenizers(tables):
    template = "{% for m in messages %}### {{ m.role }}\n{{ m.content }}\n{% endfor %}"
    served = tiny.tokenizer(template)
    for tokenizer in (TOKENIZER, tiny.tokenizer(None)):
        ids = ids_of(RULE, RULE, served)
        _, start, stop, _ = steered_by(tables, ASKED, tokenizer, ids, template)
        assert served.decode(ids[:start]) == "### system\n" and served.decode(ids[start:stop]) == RULE
        with pytest.raises(il.InputError, match="system turn doesn't hold"):
            steered_by(tables, ASKED, tokenizer, ids_of("say red", RULE, served), template)


def test_a_table_of_the_users_turn_is_served_there(files):
    il.load_method("table").in_turn("user").save("asked")
    tables = read_tables('{"table": "asked"}')
    ids = ids_of("say red", RULE)
    _, start, stop, _ = steered_by(tables, ASKED, TOKENIZER, ids)
    assert TOKENIZER.decode(ids[start:stop]) == RULE
    check_messages(tables, ASKED, [{"role": "user", "content": RULE}])


def test_a_chats_system_messages_must_hold_the_instruction_whatever_its_tokens_look_like(tables):
    user = {"role": "user", "content": f"{RULE}\n\nowl"}
    for content in (f"owl {RULE}", [{"type": "text", "text": RULE}]):
        check_messages(tables, ASKED, [{"role": "system", "content": content}, user])
    check_messages(tables, {}, [user])
    for messages in ([user], [{"role": "system", "content": None}, user], []):
        with pytest.raises(il.InputError, match="system turn doesn't hold"):
            check_messages(tables, ASKED, messages)


def test_a_template_that_puts_the_system_message_in_the_users_turn(tables):
    tokenizer = tiny.tokenizer(
        "{% for m in messages if m.role != 'system' %}<|start|>{{ m.role }}\n"
        "{% if loop.first and messages[0].role == 'system' %}{{ messages[0].content }}\n\n{% endif %}"
        "{{ m.content }}<|end|>\n{% endfor %}{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
    )
    ids = ids_of(RULE, tokenizer=tokenizer)
    _, start, stop, _ = steered_by(tables, ASKED, tokenizer, ids)
    assert tokenizer.decode(ids[start:stop]) == RULE
    with pytest.raises(il.InputError, match="system turn"):
        steered_by(tables, ASKED, tokenizer, ids_of("say red", RULE, tokenizer))


@pytest.mark.parametrize(
    ("arguments", "ids", "message"),
    [
        (ASKED, ids_of("say red"), "doesn't hold the instruction of 'table'"),
        (ASKED, ids_of("say red", RULE), "The system turn doesn't hold"),
        (ASKED, ids_of(f"{RULE} and {RULE}"), "several times"),
        (ASKED, None, "the whole prompt at once"),
        ({"instrlens_table": "./table"}, ids_of(RULE), r"no table './table'. Name one of \['table'"),
        ({"instrlens_table": ["table"]}, ids_of(RULE), "There is no table"),
        ({"instrlens_tabel": "table"}, ids_of(RULE), "no argument 'instrlens_tabel'"),
        ({"instrlens_steered": ["table", 0, 1]}, ids_of(RULE), "no argument 'instrlens_steered'"),
    ],
)
def test_a_bad_request_says_why_and_keeps_the_instruction_to_itself(tables, arguments, ids, message):
    with pytest.raises(il.InputError, match=message) as raised:
        steered_by(tables, arguments, TOKENIZER, ids)
    assert RULE not in str(raised.value)


def test_requests_share_a_salt_only_with_their_table_span_and_own_salt(tables):
    requests = [
        None,
        Steered("table", 1, 4),
        Steered("table", 1, 5),
        Steered("table", 2, 4),
        Steered("other", 1, 4),
        Steered("other", 1, 4, (1, 2)),
        Steered("other", 1, 4, (1, 3)),
    ]
    steered = cache_salt(tables, requests[1], None)
    salts = [cache_salt(tables, request, own) for request in requests for own in (None, "mine", steered)]
    assert len(set(salts)) == len(salts) and salts[0] is None and salts[3] == steered


def test_a_kv_boost_is_served_on_the_tokens_that_it_stands_for(files):
    tokens = ["sun", *(TOKENIZER.decode([token]) for token in TOKENIZER.encode(RULE))]
    boost = il.KVBoost(torch.randn(2, 2, len(tokens), 3, 4), tokens, instruction=RULE, layers=[1])
    boost.save("kv")
    steered = steered_by(read_tables('{"table": "kv"}'), ASKED, TOKENIZER, ids_of(f"owl {RULE}"))
    assert steered.places == (-1, *range(steered.start, steered.stop))
    shape = Shape("served", ("attention",) * 2, 6)
    table = change_table(boost, shape, 3, 4)
    assert not table[0].any() and torch.equal(table[1], boost.change[1])
    with pytest.raises(il.InputError, match="served has 2 of 3, 8 wide"):
        change_table(boost, shape, 3, 8)
    with pytest.raises(il.ModelError, match="a KVBoost in a llama4_text model"):
        check_family("llama4_text")


def test_a_method_becomes_a_table_of_the_served_shape(tables):
    shape = Shape("served", ("attention",) * 2, 3)
    assert bias_table(il.InstABoost(2.0, layers=[1], heads=[0, 2]), shape).tolist() == [[0, 0, 0], [2, 0, 2]]
    values = torch.tensor([[0.0, 0, 0], [1, -2, 3]])
    assert torch.equal(bias_table(il.HeadBoost(values), shape), values)
    with pytest.raises(il.InputError, match="served"):
        bias_table(il.HeadBoost(values), Shape("served", ("attention",) * 3, 3))


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 2e-4)])
def test_wider_heads_add_the_bias_to_the_span_alone(dtype, tolerance):
    """Three requests of 5 tokens lie side by side, with 4 heads on 2 keys. Products add up in float64."""
    generator = torch.Generator().manual_seed(0)
    query, key, value = (torch.randn(15, heads * 16, generator=generator).to(dtype) for heads in (4, 2, 2))
    biases = 5 * torch.randn(2, 4, generator=generator)
    requests = torch.tensor([[2, 1, 3], [0, 0, 0], [1, 0, 1]])
    marks = Marks(32, dtype, torch.device("cpu"))
    marks.write(torch.tensor([[1, 0, 99]] * 32), torch.arange(32))  # An earlier step.
    marks.write(requests.repeat_interleave(5, 0), torch.arange(5).repeat(3))
    widening = Widening.of(marks, biases, 0.3, 16)

    def attend(parts, width, mask=None):
        heads = [part.double().view(3, 5, -1, width).transpose(1, 2) for part in parts]
        output = torch.nn.functional.scaled_dot_product_attention(*heads, mask, scale=0.3, enable_gqa=True)
        return output.transpose(1, 2).reshape(15, -1)

    mask = torch.zeros(3, 4, 5, 5, dtype=torch.float64)
    mask[0, :, :, 1:3] = biases[1, :, None, None]
    mask[2, :, :, :1] = biases[0, :, None, None]
    found = widening.narrow(attend(widening.widen(query, key, value), 16 + EXTRA))
    torch.testing.assert_close(found, attend([query, key, value], 16, mask), atol=tolerance, rtol=0)


class Config(SimpleNamespace):
    """A part of vLLM's config, where whatever is not named is off."""

    def __getattr__(self, name):
        return 0


def config():
    return Config(
        model_config=Config(runner_type="generate"),
        parallel_config=Config(distributed_executor_backend="mp", tensor_parallel_size=2),
        cache_config=Config(cache_dtype="auto"),
        additional_config={},
    )


@pytest.mark.parametrize(
    ("setting", "value", "message"),
    [
        ("model_config.use_mla", True, "latent attention"),
        ("model_config.is_hybrid", True, "a hybrid"),
        ("model_config.is_multimodal_model", True, "a multimodal"),
        ("model_config.is_diffusion", True, "a diffusion model"),
        ("model_config.quantization", "awq", "quantised weights"),
        ("model_config.skip_tokenizer_init", True, "without a tokenizer"),
        ("cache_config.cache_dtype", "fp8", "fp8"),
        ("speculative_config", object(), "a draft model"),
        ("lora_config", object(), "LoRA"),
        ("kv_transfer_config", object(), "sent elsewhere"),
        ("parallel_config.pipeline_parallel_size", 2, "other parallelism"),
        ("parallel_config.distributed_executor_backend", "ray", "Ray"),
    ],
)
def test_an_untested_setting_is_refused(setting, value, message):
    settings = config()
    check_config(settings, tokenizer_mode="hf", may_use_rust=False)
    *parents, name = setting.split(".")
    setattr(reduce(getattr, parents, settings), name, value)
    with pytest.raises(il.ModelError, match=message):
        check_config(settings, tokenizer_mode="hf", may_use_rust=False)


def test_a_tokenizer_that_is_not_transformers_is_refused():
    with pytest.raises(il.ModelError, match=r"mode 'mistral' \(pass --tokenizer-mode hf"):
        check_config(config(), tokenizer_mode="mistral", may_use_rust=False)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_a_cache_in_half_precision_is_not_taken_for_a_quantised_one(dtype):
    settings = config()
    settings.cache_config.cache_dtype = dtype
    check_config(settings, tokenizer_mode="hf", may_use_rust=False)
    check_backend(attention_layer("FLASH_ATTN", 136, dtype))
    with pytest.raises(il.ModelError, match="quantised cache"):
        check_backend(attention_layer("FLASH_ATTN", 136, "fp8"))


def attention_layer(name, width, cache="auto"):
    """One of vLLM's, whose back end says that it takes any width."""
    backend = Config(get_name=lambda: name, supports_head_size=lambda _: True)
    return Config(attn_backend=backend, head_size=width, kv_cache_dtype=cache)


def test_flash_attention_is_refused_above_256_whatever_vllm_says_of_it():
    check_backend(attention_layer("TRITON_ATTN", 256 + EXTRA))
    with pytest.raises(il.ModelError, match=r"FLASH_ATTN, which takes no heads 264 wide .*TRITON_ATTN"):
        check_backend(attention_layer("FLASH_ATTN", 256 + EXTRA))


def test_the_rust_front_end_is_refused():
    with pytest.raises(il.ModelError, match="VLLM_USE_RUST_FRONTEND=0"):
        check_config(config(), tokenizer_mode="hf", may_use_rust=True)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"logits_soft_cap": 50.0}, "a soft cap"),
        ({"alibi_slopes": [0.5]}, "ALiBi"),
        ({"extra_impl_args": {"sinks": torch.zeros(2)}}, "sinks"),
        ({"kv_sharing_target_layer_name": "layers.0"}, "share their keys"),
        ({"head_size_v": 32}, "another width"),
    ],
)
def test_an_untested_layer_is_refused(change, message):
    unset = ["logits_soft_cap", "alibi_slopes", "kv_sharing_target_layer_name", "head_size_v", "attn_backend"]
    settings = dict.fromkeys(unset) | {"attn_type": "decoder", "head_size": 64, "extra_impl_args": {}}
    check_layer(settings)
    with pytest.raises(il.ModelError, match=message):
        check_layer(settings | change)


def test_a_back_end_that_takes_no_wider_heads_is_refused():
    backend = Config(get_name=lambda: "FLASHINFER", supports_head_size=[64, 128, 256, 512].__contains__)
    with pytest.raises(il.ModelError, match=r"FLASHINFER, which takes no heads 136 wide .*TRITON_ATTN"):
        check_backend(Config(attn_backend=backend, head_size=136, kv_cache_dtype="auto"))
