"""Where tensors are, on simulated GPUs. Results must equal the CPU's."""

import copy

import accelerate
import families
import numpy as np
import planted
import pytest
import tiny
import torch
from simulated_device import SimulatedDevices

import instrlens as il

pytestmark = [pytest.mark.filterwarnings("error:Taking the slower"), pytest.mark.usefixtures("few_requests")]

PROMPTS = ["say the word [INSTR]red[/INSTR] now", "say the color of the sun and [INSTR]be brief[/INSTR] now"]
METHODS = [
    None,
    il.InstABoost(2.0),
    il.SpotLight(0.4, heads=[1]),
    il.PASTA([(0, 1), (2, 3)]) + il.DiffMean(torch.linspace(-1, 1, 32), 0.3),
]


@pytest.fixture(autouse=True)
def free_memory(monkeypatch):
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda device: (2**30, 2**30))


def placed(model, devices):
    """A copy with its blocks over so many GPUs. Call it in the simulation."""
    model, depth = copy.deepcopy(model), model.config.num_hidden_layers
    if devices == 1:
        return model.to("cuda:0")
    places = {f"model.layers.{layer}": 2 * layer // depth for layer in range(depth)}
    places |= {"model.embed_tokens": 0, "model.rotary_emb": 0, "model.norm": 1, "lm_head": 1}
    return accelerate.dispatch_model(model, places)


def wrapped(model, kind):
    if kind == "plain":
        return il.Lens(model, tokenizer=tiny.tokenizer())
    from transformer_lens.model_bridge import sources

    return sources.build_bridge_from_module(
        model, "LlamaForCausalLM", hf_config=model.config, tokenizer=tiny.tokenizer(), device=model.device
    )


def everything(model, pairs, fast):
    options = {"chat": False, "fast": fast}
    found = [
        il.find_onset(model, pairs, **options).curves["keyword"].logit_diff,
        il.find_onset(model, pairs, method="knockout", steer=METHODS[1], **options)
        .curves["keyword"]
        .logit_diff,
        il.patch_map(model, pairs[0], **options).logit_diff,
        il.find_token_onsets(model, pairs, **options).flips,
        il.reader_heads(model, pairs[0], confirm=1, **options).estimate,
        il.boost_by_depth(model, PROMPTS, "red sun", **options).gains["window"],
        il.patch_sites(model, pairs, method="attribution", steps=2, confirm=1, **options).effect,
        il.patch_sites(model, pairs, site="mlp_out", receiver=(2, 1, "key"), span="all", chat=False).effect,
        il.logit_lens(model, pairs, **options).logits,
        il.attention_mass(model, PROMPTS[0], max_new_tokens=2).mass,
        il.DiffMean.fit(model, PROMPTS, ["cat", "dog and owl"]).vector,
    ]
    measuring = {"questions": {"say red": "red"}, "max_new_tokens": 2, "max_harm": 1.0}
    fitted = il.HeadBoost.fit(
        model, PROMPTS, "red", steps=2, held_out=0, preserve=PROMPTS[:1], fast=fast, **measuring
    )
    found.append(fitted.bias)
    for steer in [*METHODS, il.Gated(fitted)]:
        answers = il.generate(model, PROMPTS, steer=steer, max_new_tokens=3, fast=fast)
        found += [answer.tokens for answer in answers]
    return [*found, il.generate(model, PROMPTS, temperature=1.0, max_new_tokens=3, fast=fast)[1].tokens]


@pytest.fixture(scope="module")
def on_cpu(shared):
    pairs = planted.pairs(shared("llama"), 2)
    return pairs, everything(shared("llama"), pairs, True)


@pytest.mark.parametrize(
    ("kind", "devices", "fast"),
    [("plain", 1, True), ("plain", 2, True), ("plain", 2, False), ("bridge", 1, True), ("bridge", 2, True)],
)
def test_every_analysis_gives_the_cpus_result(on_cpu, folder, kind, devices, fast):
    (pairs, expected), plain = on_cpu, families.plain(folder("llama"))
    with SimulatedDevices():
        model = wrapped(placed(plain, devices), kind)
        assert {weight.device.index for weight in il.Lens(model).model.parameters()} == set(range(devices))
        found = everything(model, pairs, fast)
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_allclose(np.asarray(ours, float), np.asarray(theirs, float), atol=1e-3)


@pytest.mark.parametrize(("depth", "rows", "devices"), [(3, 1, 1), (8, 16, 1), (4, 2, 2)])
def test_a_decoding_step_reads_once_and_copies_little(tmp_path, depth, rows, devices):
    plain = families.plain(tiny.save("llama", tmp_path, num_hidden_layers=depth))
    with SimulatedDevices() as simulation:
        model = wrapped(placed(plain, devices), "plain")
        for steer, temperature in [*((method, 0.0) for method in METHODS), (METHODS[1], 0.01)]:
            counts = []
            for steps in (2, 2, 3):
                simulation.transfers.clear()
                options = {"steer": steer, "max_new_tokens": steps, "temperature": temperature}
                answers = il.generate(model, (PROMPTS * rows)[:rows], **options)
                counts.append(simulation.transfers.copy())
            step = counts[2] - counts[1]
            assert all(len(answer.tokens) == 3 for answer in answers)
            assert step.total() <= 4 and step.total() - step["to"] == 1, (steer, step)


@pytest.mark.parametrize("devices", [1, 2])
def test_attach_gives_the_cpus_logits(folder, devices):
    plain, tokenizer = families.plain(folder("llama")), tiny.tokenizer()
    method, tokens = il.HeadBoost(torch.linspace(-2, 3, 16).reshape(4, 4)), tokenizer.encode("now be brief")

    def logits(model):
        with il.attach(model, tokenizer, method, instruction="be brief"), torch.no_grad():
            ids = torch.tensor([tokens], device=model.device)
            return model(ids[:, :1], past_key_values=model(ids).past_key_values).logits.cpu()

    expected = logits(plain)
    with SimulatedDevices():
        found = logits(placed(plain, devices))
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)


def test_the_simulation_refuses_what_cuda_does():
    with SimulatedDevices() as simulation:
        first, second = torch.ones(2, device="cuda:0"), torch.ones(2).to("cuda:1")
        for wrong in (
            lambda: first + second,
            lambda: first * torch.ones(2),
            first.numpy,
            lambda: torch.ones(3)[first.long()],
        ):
            with pytest.raises((RuntimeError, TypeError), match="cuda:0"):
                wrong()
        assert (first + 1)[:1].device == torch.device("cuda:0") and first.sum().item() == 2
    assert +simulation.transfers == {"to": 1, "item": 1}
