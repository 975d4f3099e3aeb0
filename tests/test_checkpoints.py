"""Checkpoints as people save them, against plain transformers and peft."""

import json
import shutil
import subprocess
import sys
from itertools import permutations
from pathlib import Path

import huggingface_hub
import peft
import plain_reference
import pytest
import tiny
import torch
import transformers as hf
from huggingface_hub.errors import LocalEntryNotFoundError
from safetensors.torch import load_file, save_file

import instrlens as il
from instrlens.models import load_encoder
from instrlens.models.identity import of_source

pytestmark = pytest.mark.model

BASE, SOURCE = (
    "please say [INSTR]red cat[/INSTR] now and then",
    "please say [INSTR]blue dog[/INSTR] now and then",
)
PAIRS = [il.ContrastPair(BASE, SOURCE, "red", "blue")]
BIAS = 2.0


@pytest.fixture(autouse=True)
def nothing_is_installed(monkeypatch):
    """TransformerLens runs pip through `check_call`, and swallows any `Exception` from it."""
    monkeypatch.setattr(subprocess, "check_call", lambda command, **_: pytest.fail(f"Ran {command}"))


def plain(path):
    return hf.AutoModelForCausalLM.from_pretrained(path, attn_implementation="eager")


@torch.no_grad()
def assert_same(model, expected):
    """`model` gives the logits of the transformers model `expected`: as it is, patched and steered."""
    base, source = (il.encode(model, text, chat=False) for text in (BASE, SOURCE))
    span = base.spans["instruction"]
    positions, length = span.indices, len(base.tokens)
    tokens = base.tokens[None]
    torch.testing.assert_close(model(tokens), expected(input_ids=tokens).logits, atol=2e-4, rtol=0)

    donors = expected(input_ids=source.tokens[None], output_hidden_states=True).hidden_states
    stacks = [m for name, m in expected.named_modules() if name.endswith((".h", ".layers"))]
    patched = []
    for block, donor in zip(next(s for s in stacks if len(s) == tiny.LAYERS), donors, strict=False):

        def patch(_block, args, donor=donor):
            args[0][:, positions] = donor[:, positions]

        with block.register_forward_pre_hook(patch):
            patched.append(expected(input_ids=tokens).logits[0, -1])
    for fast in (True, False):
        found = il.patch_sweep(model, base.tokens, source.tokens, span, fast=fast)
        torch.testing.assert_close(found, torch.stack(patched), atol=2e-4, rtol=0)

    mask = torch.full((1, 1, length, length), -torch.inf).triu(1)
    mask[..., positions] += BIAS
    with il.InstABoost(bias=BIAS).apply(model, span):
        steered = model(tokens)
    torch.testing.assert_close(
        steered, expected(input_ids=tokens, attention_mask=mask).logits, atol=2e-4, rtol=0
    )


def adapt(base, path, config, *, added=0, **saving):
    """Save an adapter with random weights at `path`, and give the unmerged peft model."""
    torch.manual_seed(1)
    model = plain(base) if isinstance(base, str | Path) else base
    if added:
        model.resize_token_embeddings(model.config.vocab_size + added, mean_resizing=False)
    model = peft.get_peft_model(model, config).eval()
    for weight in model.parameters():
        if weight.requires_grad:
            weight.data += 0.1 * torch.randn_like(weight)
    model.save_pretrained(path, **saving)
    return model


def lora(*targets, **settings):
    return peft.LoraConfig(r=2, target_modules=list(targets), task_type="CAUSAL_LM", **settings)


def rewrite_weights(file, change):
    save_file(change({key: w.clone() for key, w in load_file(file).items()}), file, metadata={"format": "pt"})


def rewrite_json(file, **changes):
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.fixture
def saved(folder, tmp_path):
    """A llama folder that the test may change."""
    return Path(shutil.copytree(folder("llama"), tmp_path / "llama"))


@pytest.fixture
def adapter(saved, tmp_path):
    """A folder with only a LoRA, whose base is `saved`."""
    adapt(saved, tmp_path / "adapter", lora("q_proj"))
    return tmp_path / "adapter"


@pytest.fixture
def pairs_file(tmp_path):
    path = tmp_path / "pairs.csv"
    path.write_text(f"base,source,base_answer,source_answer\n{BASE},{SOURCE},red,blue\n")
    return path


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """`publish(folder, name, commit)` puts a model in the hub's cache which, offline, stands in for the hub."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)

    def put(source, name, commit):
        root = tmp_path / "hub" / f"models--{name.replace('/', '--')}"
        shutil.copytree(source, root / "snapshots" / commit)
        (root / "refs").mkdir(exist_ok=True)
        (root / "refs" / "main").write_text(commit)

    return put


# Adapters


@pytest.mark.parametrize(
    ("family", "config", "beside"),
    [
        ("gpt2", lora("c_attn", fan_in_fan_out=True), True),
        ("gpt2", lora("c_attn", "c_fc", fan_in_fan_out=True), False),
        ("neox", lora("query_key_value"), False),
        ("llama", lora("q_proj", "v_proj", "down_proj"), True),
        ("llama", lora("q_proj", use_dora=True, modules_to_save=["lm_head", "input_layernorm"]), False),
        ("llama", peft.IA3Config(target_modules=["k_proj"], feedforward_modules=[]), False),
    ],
)
def test_an_adapter_is_merged(family, config, beside, folder, tmp_path):
    expected = adapt(folder(family), tmp_path, config)
    if beside:
        shutil.copytree(folder(family), tmp_path, dirs_exist_ok=True)
        rewrite_json(tmp_path / "adapter_config.json", base_model_name_or_path="/moved/away")
    model = il.load(tmp_path, device="cpu")
    assert_same(model, expected)
    assert all(weight.requires_grad for weight in model.original_model.parameters())


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize(
    ("tied", "config", "added"),
    [
        (False, lora("q_proj", modules_to_save=["embed_tokens", "lm_head"]), 3),
        (False, lora("embed_tokens", "lm_head"), 3),
        (True, lora("q_proj"), 3),
        (True, lora("q_proj", modules_to_save=["lm_head"]), 0),
        (True, lora("embed_tokens"), 0),
        (True, lora("lm_head"), 0),
        (True, lora("q_proj", trainable_token_indices=[3, 5]), 0),
    ],
)
def test_an_adapter_may_change_the_embeddings(tied, config, added, tmp_path):
    base = tiny.save("llama", tmp_path / "base", tie_word_embeddings=tied)
    expected = adapt(base, tmp_path / "adapter", config, added=added)
    tokenizer = tiny.tokenizer()
    tokenizer.add_tokens([" now", "<a>", "<b>"][:added])
    tokenizer.save_pretrained(tmp_path / "adapter")
    model = il.load(tmp_path / "adapter", device="cpu")
    assert model.cfg.d_vocab == len(model.tokenizer) == len(tiny.tokenizer()) + added
    assert len(load_encoder(str(tmp_path / "adapter")).tokenizer) == len(tokenizer)
    assert_same(model, expected)


def test_an_adapter_loads_in_half_precision_and_leaves_the_generator_alone(adapter):
    state = torch.get_rng_state()
    model = il.load(adapter, device="cpu", dtype="bfloat16")
    assert {weight.dtype for weight in model.parameters()} == {torch.bfloat16}
    assert torch.equal(state, torch.get_rng_state())


def test_an_adapter_goes_by_its_own_name(adapter, saved, pairs_file, command):
    shutil.copy(saved / "config.json", adapter)  # Some trainers leave one beside the adapter.
    about = il.find_onset(il.load(adapter, device="cpu"), PAIRS, chat=False).provenance
    assert (about.model, about.revision) == (str(adapter), None)
    assert command("check", "--model", adapter, "--dataset", pairs_file)[0] == 0


def test_an_adapter_on_the_hub(saved, tmp_path, publish):
    expected = adapt(saved, tmp_path / "adapter", lora("q_proj"))
    rewrite_json(tmp_path / "adapter" / "adapter_config.json", base_model_name_or_path="lab/base")
    publish(saved, "lab/base", "b" * 40)
    publish(tmp_path / "adapter", "lab/tuned", "a" * 40)

    model = il.load("lab/tuned", device="cpu", revision="a" * 40)
    assert_same(model, expected)
    about = il.find_onset(model, PAIRS, chat=False).provenance
    assert (about.model, about.revision) == ("lab/tuned", "a" * 40)
    assert load_encoder("lab/tuned")(BASE).tokens.tolist() == il.encode(model, BASE).tokens.tolist()
    before = of_source("lab/tuned")
    publish(saved, "lab/base", "c" * 40)
    assert before["commit"] == "a" * 40 and of_source("lab/tuned") != before
    with pytest.raises(il.ModelError, match="hub id"):
        il.load("lab/absent")


def test_an_adapters_identity_follows_it_and_its_base(adapter, saved):
    seen = [of_source(str(adapter))]
    assert of_source(str(adapter)) == seen[0]
    for file in (adapter / "adapter_model.safetensors", saved / "model.safetensors"):
        rewrite_weights(file, lambda weights: {key: 2 * weight for key, weight in weights.items()})
        assert of_source(str(adapter)) not in seen
        seen.append(of_source(str(adapter)))


def test_a_study_measures_the_adapted_model(saved, tmp_path):
    expected = adapt(saved, tmp_path / "adapter", lora("q_proj", "v_proj"))
    tokenizer = tiny.tokenizer()
    pairs, differences = [], []
    for words in permutations(tiny.WORDS[:4], 2):
        base, source = (torch.tensor(tokenizer.encode(f"<bos>say the {word} cat")) for word in words)
        # The weights are random, so a prompt's answer is whichever token peft's model gives.
        answers = [plain_reference.logits(expected, tokens)[-1].argmax().item() for tokens in (base, source)]
        if answers[0] != answers[1]:
            pairs.append(il.ContrastPair(*(f"say the [INSTR]{word}[/INSTR] cat" for word in words), *answers))
            patched = plain_reference.patched(expected, base, source, base != source)
            differences.append(patched[:, answers[1]] - patched[:, answers[0]])
    assert pairs

    study = il.run_study({"tuned": tmp_path / "adapter"}, {"pairs": pairs}, out=tmp_path / "out", chat=False)
    assert not study.failures
    result = study.onset("tuned", "pairs")
    assert result.pair_indices.tolist() == list(range(len(pairs)))
    found = torch.tensor(result.curves["keyword"].logit_diff, dtype=torch.float32)
    torch.testing.assert_close(found, torch.stack(differences), atol=2e-4, rtol=0)


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda weights: {f"module.{key}": w for key, w in weights.items()}, "didn't load, such as module"),
        (lambda weights: dict(list(weights.items())[1:]), "1 of its adapter's weights didn't load"),
        (lambda weights: {key: w[:1].clone() for key, w in weights.items()}, "doesn't fit its base"),
    ],
)
def test_an_adapter_whose_weights_do_not_load_is_refused(change, message, adapter):
    rewrite_weights(adapter / "adapter_model.safetensors", change)
    with pytest.raises(il.ModelError, match=message):
        il.load(adapter)


@pytest.mark.filterwarnings("ignore::UserWarning:peft")
@pytest.mark.parametrize(
    ("config", "added", "message"),
    [
        (peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2), 0, "can't be merged"),
        (lora("q_proj", alora_invocation_tokens=[3]), 0, "can't be merged"),
        (lora("q_proj", modules_to_save=["lm_head"]), 2, "adds tokens, but lacks"),
    ],
)
def test_an_adapter_that_can_not_be_merged_is_refused(config, added, message, saved, tmp_path):
    adapt(saved, tmp_path / "adapter", config, added=added, save_embedding_layers=False)
    with pytest.raises(il.ModelError, match=message):
        il.load(tmp_path / "adapter")


def test_an_adapter_needs_peft_its_weights_and_its_base(adapter, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "peft", None)
        with pytest.raises(il.ModelError, match=r"Run: pip install 'peft"):
            il.load(adapter)
    (adapter / "adapter_model.safetensors").unlink()
    with pytest.raises(il.ModelError, match="no adapter_model"):
        il.load(adapter)
    for base, message in [(None, "names no base"), ("/moved", "not a folder"), (str(adapter), "adapter too")]:
        rewrite_json(adapter / "adapter_config.json", base_model_name_or_path=base)
        with pytest.raises(il.ModelError, match=f"{message}.*base_model_name_or_path"):
            il.load(adapter)


# Weights and tokenizers


@pytest.mark.parametrize(
    ("family", "old", "new"),
    [
        ("gpt2", "", "_orig_mod."),
        ("llama", "", "module."),
        ("neox", "", "module._orig_mod."),
        ("llama", ".mlp.", ".mlp._orig_mod."),
    ],
)
def test_a_wrappers_prefix_is_dropped(family, old, new, tmp_path):
    expected = plain(tiny.save(family, tmp_path / "clean", tie_word_embeddings=family == "gpt2"))
    path = shutil.copytree(tmp_path / "clean", tmp_path / "wrapped")
    rewrite_weights(
        path / "model.safetensors",
        lambda weights: {key.replace(old, new, 1): w for key, w in weights.items()},
    )
    assert_same(il.load(path, device="cpu"), expected)


@pytest.mark.parametrize("with_adapter", [False, True])
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda weights: {f"policy.{key}": w for key, w in weights.items()}, "random. They hold policy"),
        (lambda weights: {key: w for key, w in weights.items() if "lm_head" not in key}, "lack 1 .* lm_head"),
        (lambda weights: weights | {"model.norm.weight": torch.ones(3)}, r"norm.weight has the shape \[3\]"),
    ],
)
def test_weights_that_did_not_load_are_refused(change, message, with_adapter, saved):
    if with_adapter:
        adapt(saved, saved, lora("q_proj"))
    rewrite_weights(saved / "model.safetensors", change)
    with pytest.raises(il.ModelError, match=message) as refused:
        il.load(saved)
    assert "hub id" not in str(refused.value)


def test_unused_weights_are_reported(saved):
    rewrite_json(saved / "config.json", num_hidden_layers=2)
    with pytest.warns(UserWarning, match=r"doesn't use, such as model\.layers\.2"):
        il.load(saved, device="cpu")


def test_a_folder_without_a_tokenizer_is_refused(saved, adapter, pairs_file, command):
    (saved / "tokenizer.json").unlink()
    for path in (saved, adapter):
        with pytest.raises(il.ModelError, match="no tokenizer files"):
            il.load(path)
        status, _, errors = command("check", "--model", path, "--dataset", pairs_file)
        assert status != 0 and "no tokenizer files" in " ".join(errors.split())


def test_only_the_hubs_errors_get_advice_about_the_hub(saved, monkeypatch):
    (saved / "model.safetensors").write_bytes(b"cut short")
    with pytest.raises(il.ModelError, match="Can't load") as refused:
        il.load(saved)
    assert "hub id" not in str(refused.value)

    def unreachable(*_, **__):
        raise OSError("No connection") from LocalEntryNotFoundError("Not cached")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", unreachable)
    with pytest.raises(il.ModelError, match="hub id"):
        il.load("lab/model")


# Multimodal checkpoints


def multimodal(kind):
    text = tiny.FAMILIES["gemma3" if kind == "gemma3" else "llama"][1] | {"initializer_range": 0.2}
    text |= {"vocab_size": len(tiny.tokenizer()) + 1, "bos_token_id": 1, "eos_token_id": 0, "pad_token_id": 0}
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
    vision |= {"image_size": 8, "patch_size": 4}
    image = {"image_token_index": len(tiny.tokenizer())}
    if kind == "gemma3":
        text |= {"sliding_window": 64}
        config = hf.Gemma3Config(text_config=text, vision_config=vision, mm_tokens_per_image=4, **image)
    else:
        config = hf.LlavaConfig(text_config=text, vision_config=vision, **image)
    torch.manual_seed(0)
    return hf.AutoModelForImageTextToText.from_config(config, attn_implementation="eager").eval()


@pytest.mark.parametrize("kind", ["gemma3", "llava"])
def test_a_multimodal_checkpoint_runs_on_text(kind, tmp_path):
    expected = multimodal(kind)
    expected.save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    model = il.load(tmp_path, device="cpu")
    assert_same(model, expected)

    tokens = il.encode(model, BASE, chat=False).tokens[None]
    assert load_encoder(str(tmp_path), chat=False)(BASE).tokens.tolist() == tokens[0].tolist()
    reply = expected.generate(tokens, max_new_tokens=5, do_sample=False)[0, tokens.shape[1] :]
    assert il.generate(model, BASE, chat=False, max_new_tokens=5)[0].text == model.tokenizer.decode(reply)

    # The weights are random, so of many different answers only some pass the screen.
    say = "say the [INSTR]{}[/INSTR] now".format
    ids = {word: model.tokenizer(f" {word}")["input_ids"][-1] for word in tiny.WORDS[:12]}
    pairs = [il.ContrastPair(say(a), say(b), ids[a], ids[b]) for a, b in permutations(ids, 2)]
    assert il.find_onset(model, pairs, chat=False, scoring="choice").n_pairs > 0


def test_an_adapter_on_a_multimodal_checkpoint(tmp_path):
    multimodal("gemma3").save_pretrained(tmp_path / "base")
    tiny.tokenizer().save_pretrained(tmp_path / "base")
    base = hf.AutoModelForImageTextToText.from_pretrained(tmp_path / "base", attn_implementation="eager")
    expected = adapt(base, tmp_path / "adapter", lora("q_proj"))
    assert_same(il.load(tmp_path / "adapter", device="cpu"), expected)


# Devices


@pytest.mark.parametrize("spill", ["cpu", "disk"])
def test_a_device_map_that_spills_from_a_gpu_is_refused(spill, saved, monkeypatch):
    placed = {"model": 0, "lm_head": spill}
    model = plain(saved)
    model.hf_device_map = placed
    report = {"missing_keys": set(), "unexpected_keys": set(), "mismatched_keys": set()}
    monkeypatch.setattr(hf.AutoModelForCausalLM, "from_pretrained", lambda *_, **__: (model, report))
    for device_map in ("auto", placed):
        with pytest.raises(il.ModelError, match=r"spills from the GPU.*device='cpu'") as refused:
            il.load(saved, device_map=device_map)
        assert "hub id" not in str(refused.value)


@pytest.mark.filterwarnings("ignore:Taking the slower")
def test_layers_on_disk(saved, adapter):
    device_map = {f"model.layers.{layer}": "disk" if layer > 1 else "cpu" for layer in range(tiny.LAYERS)}
    device_map |= dict.fromkeys(["model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"], "cpu")
    with pytest.raises(il.ModelError, match="adapter can't be merged"):
        il.load(adapter, device_map=device_map)
    with pytest.raises(il.ModelError, match="no weights"):
        il.load(saved, device_map={"": "meta"})
    if tiny.LEGACY:
        with pytest.raises(il.ModelError, match="TransformerLens 4"):
            il.load(saved, device_map=device_map)
    else:
        assert_same(il.load(saved, device_map=device_map), plain(saved))


def test_a_short_name_of_transformer_lens_still_loads(folder, publish):
    publish(folder("gpt2"), "gpt2", "a" * 40)
    assert il.Lens(il.load("gpt2-small", device="cpu")).name == "gpt2"
