"""Every family in the docs' table, as a plain transformers model and as a bridge, against transformers."""

import re
from pathlib import Path

import families
import plain_reference
import pytest
import tiny
import torch

import instrlens as il
from instrlens.engine import adapter_of

TABLE = (Path(__file__).parents[1] / "docs" / "families.md").read_text(encoding="utf-8")
ROWS = {
    name: cells for name, *cells in re.findall(r"^\| `(\w+)` \| (\w[\w ]*) \| (\w[\w ]*) \|", TABLE, re.M)
}
REFUSED = {"mamba": "none of its layers has attention", "gemma3n_text": "several residual streams"}
BASE = torch.randint(10, 250, [14], generator=torch.Generator().manual_seed(3))
SOURCE = torch.where(torch.isin(torch.arange(14), torch.tensor([4, 5])), BASE + 7, BASE)
POSITIONS = [4, 9]
SPAN = il.SpanMask.from_indices(POSITIONS, 14)


def close(found, expected):
    torch.testing.assert_close(found, expected, atol=1e-3, rtol=0)


def test_the_table_has_every_family():
    assert list(ROWS) == families.FAMILIES and sum(bridge == "fast" for bridge, _ in ROWS.values()) >= 50


@pytest.mark.filterwarnings("ignore:Taking the slower")
@pytest.mark.parametrize("family", families.FAMILIES)
def test_patching_and_steering_equal_transformers(family, tmp_path):
    folder = families.save(family, tmp_path)
    makers = [lambda: il.load(folder), lambda: il.Lens(families.plain(folder), tokenizer=tiny.tokenizer())]
    if family in REFUSED:
        assert ROWS[family][1] == "refused"
        for make, path in zip(makers, ROWS[family], strict=True):
            with pytest.raises(il.ModelError, match=REFUSED[family] if path == "refused" else path):
                il.Lens(make())
        return
    eager = families.plain(folder, attn_implementation="eager")
    sweep = plain_reference.patched(eager, BASE, SOURCE, POSITIONS)
    boosted = plain_reference.boosted(eager, BASE, POSITIONS, 3.0).log_softmax(-1)[range(9, 13), BASE[10:]]
    clean = plain_reference.logits(eager, BASE).log_softmax(-1)[range(9, 13), BASE[10:]]
    assert (boosted - clean).abs().max() > 0.01 and (sweep[0] - sweep[-1]).abs().max() > 0.01
    encoders = set()
    for make, path in zip(makers, ROWS[family], strict=True):
        if path == "no bridge":
            with pytest.raises(il.ModelError, match=r"il\.Lens\(model, tokenizer"):
                make()
            continue
        model = make()
        close(il.patch_sweep(model, BASE, SOURCE, SPAN), sweep)
        encoder = adapter_of(model).encoder(False)
        encoders.add((encoder.prepend_bos, encoder.n_ctx))
        spans = {"instruction": il.SpanMask.from_indices(POSITIONS, 10)}
        prompt = il.Encoded("", BASE[:10], spans, (), encoder.tokenizer)
        for fast in (True, False):
            close(
                il.log_prob(model, prompt, BASE[10:], steer=il.InstABoost(3.0), fast=fast)[0].per_token,
                boosted,
            )
            close(
                il.log_prob(model, prompt, BASE[10:], steer=il.InstABoost(0.0), fast=fast)[0].per_token, clean
            )
        cached, whole = (
            il.generate(model, prompt, steer=il.InstABoost(3.0), max_new_tokens=3, fast=fast)[0]
            for fast in (True, False)
        )
        assert cached.path == path and torch.equal(cached.tokens, whole.tokens)
    assert len(encoders) == 1, "a plain model's prompts must be the bridge's"
