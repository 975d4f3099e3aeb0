import json
from dataclasses import dataclass
from pathlib import Path

import pytest
import safetensors.torch
import torch

import instrlens as il

TABLE = torch.linspace(-2, 3, 16).reshape(4, 4)
VECTOR = torch.linspace(-1, 1, 32)
METHODS = [
    il.InstABoost(1 / 3, layers=[1, 2], heads={1: [0], 2: [1, 3]}),
    il.SpotLight(0.4, span="context"),
    il.PASTA([(0, 1), (2, 3)], alpha=0.05),
    il.HeadBoost(TABLE, heads=[0, 3], model="toy", losses=[2.0, 1.0]),
    il.Projection(VECTOR, 0.5, layer=2),
    il.LatentMethod(VECTOR),
    il.HeadBoost(TABLE) + il.DiffMean(VECTOR, 0.3) + il.HeadBoost(-TABLE / 2, span="context"),
    il.Gated(il.InstABoost(5.0) + il.Random(VECTOR), beta=0.25),
]


@pytest.mark.parametrize("method", METHODS, ids=repr)
def test_a_saved_method_opens_as_it_was(method, llama, tmp_path):
    method.save(tmp_path / "method.safetensors")
    again = il.load_method(tmp_path / "method.safetensors")
    assert type(again) is type(method) and repr(again) == repr(method)
    prompt = il.Prompt(instruction="be brief", context="say the color")
    first, second = (il.generate(llama, prompt, steer=one, max_new_tokens=6)[0] for one in (method, again))
    assert first.text == second.text


def test_the_released_file_opens():
    gated = il.load_method(Path(__file__).parent / "saved" / "method-1.safetensors")
    table, constant = gated.method.parts
    assert gated.beta == 0.25 and constant == il.InstABoost(1.5, layers=[1], span="context")
    assert table.bias.tolist() == [[0.5, -1.0], [0.0, 2.0]]
    assert (table.model, table.fingerprint, table.losses) == ("toy", (0.001, 1.0, -1.0), (2.0, 0.5))
    assert table.instruction is None


def test_a_users_class_is_not_saved_as_its_parent(tmp_path):
    @dataclass(frozen=True)
    class Mine(il.InstABoost):
        def edit(self, scores, site):
            return scores

    with pytest.raises(il.InputError, match="holds no code"):
        (il.InstABoost(1.0) + Mine(1.0)).save(tmp_path / "mine.safetensors")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("header", "message"),
    [
        (None, "lacks 'format'"),
        ({"format_version": "99"}, "Upgrade"),
        ({"parts": '[{"class": "Unknown"}]'}, "Upgrade"),
        ({"parts": "[]"}, "Can't open"),
        ({"parts": "{"}, "Can't open"),
        ({"parts": '[{"class": "HeadBoost"}]'}, "0.bias"),
        ({"parts": '[{"class": "InstABoost", "bias": "high"}]'}, "bias"),
    ],
)
def test_another_file_is_refused_with_its_cause(tmp_path, header, message):
    metadata = header and {"format": "instrlens.method", "format_version": "1"} | header
    safetensors.torch.save_file({"weight": VECTOR}, tmp_path / "file", metadata)
    with pytest.raises(il.InputError, match=message):
        il.load_method(tmp_path / "file")


def test_a_cut_or_missing_file_is_refused(tmp_path):
    METHODS[3].save(tmp_path / "whole")
    (tmp_path / "cut").write_bytes((tmp_path / "whole").read_bytes()[:-8])
    for name in ("cut", "missing"):
        with pytest.raises(il.InputError, match=f"Can't open .*{name}"):
            il.load_method(tmp_path / name)


@pytest.mark.parametrize("method", [METHODS[3], METHODS[4]], ids=repr)
def test_one_flipped_bit_anywhere_is_refused(method, tmp_path):
    path = tmp_path / "method.safetensors"
    method.save(path)
    whole = path.read_bytes()
    for at, byte in enumerate(whole):
        for flip in (1, 3, 128):  # The first two turn a version into an older one.
            path.write_bytes(whole[:at] + bytes([byte ^ flip]) + whole[at + 1 :])
            with pytest.raises(il.InputError):
                il.load_method(path)


def test_a_read_beside_a_save_gives_one_whole_table(tmp_path, monkeypatch):
    def parse_during_a_save(text, real=json.loads):
        il.HeadBoost(-TABLE).save(tmp_path / "table")
        return real(text)

    il.HeadBoost(TABLE).save(tmp_path / "table")
    monkeypatch.setattr(json, "loads", parse_during_a_save)
    assert torch.equal(il.load_method(tmp_path / "table").bias, TABLE)
    assert torch.equal(il.load_method(tmp_path / "table").bias, -TABLE)


def test_the_files_of_version_2_open():
    table = il.load_method(Path(__file__).parent / "saved" / "method-2.safetensors")
    assert (table.bias.tolist(), table.instruction) == ([[0.5, -1.0], [0.0, 2.0]], "Réponds « oui ».")
    latent = il.load_method(Path(__file__).parent / "saved" / "latent-2.safetensors")
    assert (type(latent), latent.vector.tolist(), latent.layer) == (il.DiffMean, [0.5, 0.0, -2.0], 2)


def test_a_list_of_heads_from_json_has_text_keys():
    heads = json.loads('{"3": [1, 2], "10": [0]}')
    assert il.PASTA(heads) == il.PASTA([(3, 1), (3, 2), (10, 0)])
    with pytest.raises(il.InputError, match=r"a layer's number.*not 'layer 3'"):
        il.PASTA({"layer 3": [1]})
