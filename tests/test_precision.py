"""What a result records of the model that ran, and the self-check at each precision."""

import re
import shutil
from pathlib import Path

import families
import planted
import pytest
import tiny
import torch
import transformers as hf
from huggingface_hub import constants

import instrlens as il
from instrlens.engine import adapter_of
from instrlens.models import transformers_stack

ROOT = Path(__file__).parents[1]
PROMPT = "[INSTR]be brief[/INSTR] now"


def lens(network):
    return il.Lens(network, tokenizer=tiny.tokenizer())


def measured(model):
    return il.attention_mass(model, PROMPT, continuation="red")


def test_the_docs_load_plain_models_in_float32():
    pages = [ROOT / "README.md", *(ROOT / "docs").glob("*.md"), *(ROOT / "instrlens").rglob("*.py")]
    calls = [
        call
        for page in pages
        for call in re.findall(
            r"AutoModelForCausalLM\.from_pretrained\(.*?\)", page.read_text(encoding="utf-8")
        )
    ]
    assert calls and all('dtype="float32"' in call for call in calls)


def test_every_summary_names_a_precision_below_float32(
    planted_folder, planted_pairs, planted_result, tmp_path
):
    half = il.load(planted_folder, dtype="bfloat16")
    pairs = planted.pairs(half, 2, by_id=True)
    onset = il.find_onset(half, pairs, chat=False)
    results = [onset, il.compare_onsets(planted_result, onset), measured(half), il.patch_map(half, pairs[0])]
    results.append(il.run_study({"half": half}, {"pairs": pairs}, out=tmp_path, chat=False))
    assert all(result.summary().count("Precision: bfloat16") == 1 for result in results)
    assert "Precision" not in planted_result.summary()


@pytest.fixture
def matmul_precision():
    yield torch.set_float32_matmul_precision
    torch.set_float32_matmul_precision("highest")


def test_provenance_names_quantisation_and_coarse_arithmetic(folder, matmul_precision):
    network = families.plain(folder("llama"))
    with torch.autocast("cpu", dtype=torch.bfloat16):
        assert measured(lens(network)).provenance.dtype == "float32, autocast on cpu bfloat16"
    matmul_precision("high")
    assert "matmul precision high" in measured(lens(network)).summary()
    matmul_precision("highest")
    network.model.layers[0].mlp.packed = torch.nn.Parameter(
        torch.ones(4, dtype=torch.uint8), requires_grad=False
    )
    assert measured(lens(network)).provenance.dtype == "float32, quantised (uint8)"
    network.config.quantization_config = {"quant_method": "bitsandbytes", "load_in_4bit": True}
    assert "Precision: float32, quantised (bitsandbytes, 4-bit)" in measured(lens(network)).summary()


def test_a_plain_models_revision_is_the_commit_that_its_weights_came_from(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    snapshots = tmp_path / "models--someone--toy" / "snapshots"
    shutil.copytree(folder("llama"), snapshots / "early")
    tiny.save("llama", snapshots / "late", initializer_range=0.1)
    (snapshots.parent / "refs").mkdir()
    (snapshots.parent / "refs" / "main").write_text("late")
    for commit in ("early", "late"):
        network = families.plain(snapshots / commit, dtype=torch.bfloat16)
        network.name_or_path = "someone/toy"
        assert measured(lens(network)).provenance.revision == commit
    network.model.norm.weight.data.add_(1)
    assert measured(lens(network)).provenance.revision is None


@pytest.mark.real
def test_a_plain_model_from_the_hub_records_the_commit_that_load_does(smol):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    plain = il.Lens(
        hf.AutoModelForCausalLM.from_pretrained(name), tokenizer=hf.AutoTokenizer.from_pretrained(name)
    )
    found = measured(plain)
    assert re.fullmatch("[0-9a-f]{40}", found.provenance.revision) and "bfloat16" in found.summary()
    assert found.provenance.revision == measured(smol).provenance.revision
    assert il.generate(plain, PROMPT, max_new_tokens=1)[0].path == "fast"


@pytest.mark.filterwarnings("error:Taking the slower")
def test_tf32_keeps_the_fast_path(folder, matmul_precision, monkeypatch):
    def as_tf32(weight, bias, inputs):
        return torch.nn.functional.linear(
            inputs.half().float(), weight.half().float(), bias
        )  # Ten bits each.

    monkeypatch.setattr(transformers_stack, "cpu_linear", as_tf32)
    matmul_precision("high")
    assert il.generate(lens(families.plain(folder("llama"))), PROMPT, max_new_tokens=1)[0].path == "fast"


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("kind", ["bridge", "plain", "experts"])
def test_half_precision_hides_no_small_fault_of_the_fast_path(folder, dtype, kind, monkeypatch, tmp_path):
    saved = families.save("mixtral", tmp_path) if kind == "experts" else folder("llama")

    def path():
        model = il.load(saved, dtype=dtype) if kind == "bridge" else lens(families.plain(saved, dtype=dtype))
        return il.generate(model, PROMPT, max_new_tokens=1)[0].path

    assert path() == "fast"
    rule = transformers_stack.AttentionSpec
    monkeypatch.setattr(transformers_stack, "AttentionSpec", lambda scale, *rest: rule(1.005 * scale, *rest))
    with pytest.warns(UserWarning, match="don't reproduce its logits"):
        assert path() == "plain"


KERNELS = torch.library.Library("instrlens_tests", "DEF")
KERNELS.define("kernel(Tensor inputs) -> Tensor")


def rounded_as_tf32(inputs):
    return inputs.half().to(inputs.dtype)


KERNELS.impl("kernel", rounded_as_tf32, "CompositeExplicitAutograd")


@pytest.mark.filterwarnings("error:Taking the slower")
@pytest.mark.parametrize("kind", ["triton", "operator", "old fla"])
def test_no_kernel_of_another_library_runs_in_float32_on_a_model_in_half_precision(
    tmp_path, monkeypatch, kind
):
    network = families.plain(families.save("falcon_h1", tmp_path, initializer_range=0.02), dtype="bfloat16")
    norm = type(network.model.layers[0].input_layernorm)
    forward = norm.forward
    addresses = {weight.data_ptr() for weight in network.parameters()}
    started = []

    def with_kernel(module, inputs):
        assert kind != "old fla" or inputs.dtype != torch.float32
        if kind == "triton":
            address = module.weight.data_ptr()
            started.append((inputs.dtype, address in addresses))
            return forward(module, rounded_as_tf32(inputs))
        inputs = torch.ops.instrlens_tests.kernel(inputs)
        started.append((inputs.dtype, True))
        return forward(module, inputs)

    monkeypatch.setattr(norm, "forward", with_kernel)
    model = lens(network)
    assert il.generate(model, PROMPT, max_new_tokens=1)[0].path == "fast"
    assert adapter_of(model).point("mlp_out", 0).path == "feed_forward"  # A branch that rounding would hide.
    assert set(started) == {(torch.bfloat16, True)}


def test_xlnet_is_refused_for_its_real_cause():
    config = hf.XLNetConfig(d_model=32, n_layer=2, n_head=4, d_inner=32, vocab_size=400)
    with pytest.raises(il.ModelError, match="attend to later ones"):
        lens(hf.XLNetLMHeadModel(config))
