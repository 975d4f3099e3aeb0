"""A GGUF file as llama.cpp's converter writes one, against the weights that went into it."""

import json
import shutil

import gguf
import huggingface_hub
import peft
import plain_reference
import pytest
import tiny
import torch
import transformers as hf

import instrlens as il
from instrlens.engine import adapter_of
from instrlens.models import load_encoder, of_source

TEXT = "please [INSTR]say red[/INSTR] now"
Q8 = gguf.GGMLQuantizationType.Q8_0


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """The file, and a transformers model whose matrices are rounded as the file's are."""
    folder = tmp_path_factory.mktemp("gguf")
    network = hf.AutoModelForCausalLM.from_pretrained(
        tiny.save("llama", folder / "plain", intermediate_size=64), attn_implementation="eager"
    )
    config = network.config
    writer = gguf.GGUFWriter(folder / "tiny.Q8_0.gguf", "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_rope_dimension_count(config.head_dim)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_vocab_size(config.vocab_size)

    rules = json.loads(tiny.tokenizer().backend_tokenizer.to_str())["model"]
    writer.add_tokenizer_model("gpt2")
    writer.add_token_list(sorted(rules["vocab"], key=rules["vocab"].get))
    writer.add_token_types([3] * 4 + [1] * (config.vocab_size - 4))
    writer.add_token_merges([" ".join(merge) for merge in rules["merges"]])
    writer.add_bos_token_id(1)
    writer.add_eos_token_id(0)
    writer.add_add_bos_token(False)
    writer.add_chat_template(tiny.CHAT)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in network.state_dict().items():
        stored = weight
        if "q_proj" in name or "k_proj" in name:  # llama.cpp interleaves each head's two rotary halves.
            stored = weight.unflatten(0, (-1, 2, config.head_dim // 2)).transpose(1, 2).flatten(0, 2)
        if weight.ndim == 2:
            writer.add_tensor(
                names.get_name(name, [".weight"]), gguf.quantize(stored.numpy(), Q8), raw_dtype=Q8
            )
            weight.copy_(torch.from_numpy(gguf.dequantize(gguf.quantize(weight.numpy(), Q8), Q8)))
        else:
            writer.add_tensor(names.get_name(name, [".weight"]), stored.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return folder / "tiny.Q8_0.gguf", network


def test_a_gguf_file_loads_and_is_steered(saved):
    path, network = saved
    model = il.load(path)
    prompt = il.encode(model, TEXT)
    expected = il.encode(il.Lens(network, tokenizer=tiny.tokenizer()), TEXT).tokens
    assert torch.equal(prompt.tokens, expected) and torch.equal(
        load_encoder(str(path))(TEXT).tokens, expected
    )
    torch.testing.assert_close(
        model(expected[None])[0], plain_reference.logits(network, expected), atol=1e-3, rtol=0
    )
    [reply] = il.generate(model, prompt, steer=il.InstABoost(3.0), max_new_tokens=4)
    span = prompt.spans["instruction"].indices
    assert reply.path == "fast" and torch.equal(
        reply.with_end, plain_reference.greedy(network, expected, span, 3.0, 4)
    )
    about = adapter_of(model).provenance()
    assert (about.model, about.dtype) == (str(path), "float32, unpacked from a GGUF file")
    assert list(of_source(str(path))["files"]) == [path.name]


def test_nothing_beside_a_gguf_file_or_in_the_working_directory_changes_what_is_loaded(
    saved, tmp_path, monkeypatch
):
    path, network = saved
    crowded = tmp_path / "crowded"
    other = hf.AutoModelForCausalLM.from_pretrained(tiny.save("qwen3", crowded, eos_token_id=7))
    peft.get_peft_model(other, peft.LoraConfig(target_modules=["q_proj"])).save_pretrained(crowded)
    tiny.tokenizer("{{ messages[0].content }}").save_pretrained(crowded)
    (crowded / "tokenizer.model").write_text("another vocabulary")
    shutil.copy(path, crowded)
    (tmp_path / path.name).write_text("another file of this name")
    monkeypatch.chdir(tmp_path)

    name = f"crowded/{path.name}"
    model = il.load(name)
    prompt = il.Prompt(instruction="say red", context="now")
    expected = il.encode(il.Lens(network, tokenizer=tiny.tokenizer()), prompt).tokens
    assert model.tokenizer.chat_template == tiny.CHAT
    assert il.encode(model, prompt).tokens.tolist() == expected.tolist()
    assert load_encoder(name)(prompt).tokens.tolist() == expected.tolist()
    assert adapter_of(model).stop_ids() == adapter_of(il.load(path)).stop_ids()
    assert model.original_model.name_or_path == name
    torch.testing.assert_close(
        model(expected[None])[0], plain_reference.logits(network, expected), atol=1e-3, rtol=0
    )


def test_a_file_on_the_hub_is_named_after_its_repository(saved, tmp_path, monkeypatch):
    (tmp_path / "c0ffee" / "small").mkdir(parents=True)
    (tmp_path / "c0ffee" / "small" / "tiny.gguf").symlink_to(saved[0])

    def download(repository, filename, revision):
        assert (repository, revision) == ("owner/tiny-GGUF", "v2")
        return tmp_path / "c0ffee" / filename

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    about = adapter_of(il.load("owner/tiny-GGUF/small/tiny.gguf", revision="v2")).provenance()
    assert (about.model, about.revision) == ("owner/tiny-GGUF/small/tiny.gguf", "c0ffee")


def test_a_missing_or_damaged_file_and_a_folder_of_them_are_refused(saved, tmp_path):
    with pytest.raises(il.InputError, match=r"no file nowhere\.gguf"):
        il.load("nowhere.gguf")
    (tmp_path / "cut.gguf").write_bytes(saved[0].read_bytes()[:-5000])
    with pytest.raises(il.ModelError, match=r"cut\.gguf"):
        il.load(tmp_path / "cut.gguf")
    with pytest.raises(il.InputError, match="or a GGUF file"):
        il.load(tmp_path)
