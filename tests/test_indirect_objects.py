"""GPT-2 on the task of "Interpretability in the Wild" (arXiv 2211.00593), with prompts of our own."""

import numpy as np
import pandas as pd
import pytest
import torch

import instrlens as il

pytestmark = pytest.mark.real

NAMES = [
    ("Anna", "Paul"),
    ("Tom", "Kate"),
    ("Laura", "Mark"),
    ("James", "Sarah"),
    ("Alice", "Peter"),
    ("Ben", "Emma"),
]
TEXTS = [
    "When {} and {} left the park, [INSTR]{}[/INSTR] gave a ball to",
    "After {} and {} had some tea, [INSTR]{}[/INSTR] sent a note to",
]
PAIRS = [
    il.ContrastPair(text.format(a, b, a), text.format(a, b, b), b, a) for a, b in NAMES for text in TEXTS
]


def test_two_layers_of_the_head_map_equal_transformer_lenses(gpt2):
    from transformer_lens import patching

    base, source = (il.encode(gpt2, text).tokens[None] for text in (PAIRS[0].base, PAIRS[0].source))
    anna, paul = (gpt2.to_single_token(f" {name}") for name in NAMES[0])

    def margin(logits):
        return logits[0, -1, anna] - logits[0, -1, paul]

    heads = pd.DataFrame([(layer, head) for layer in (3, 8) for head in range(12)], columns=["layer", "head"])
    with torch.no_grad():
        logits, cache = gpt2.run_with_cache(source)
        low, high = margin(gpt2(base)), margin(logits)
        setter = patching.layer_head_vector_patch_setter
        margins = patching.generic_activation_patch(gpt2, base, cache, margin, setter, "z", index_df=heads)
    expected = (margins - low) / (high - low)
    assert expected.abs().max() > 0.1
    found = il.patch_sites(gpt2, PAIRS[0], span="all", scoring="choice").effect
    np.testing.assert_allclose(found[heads["layer"], heads["head"]], expected, atol=1e-3)


def test_paths_to_the_logits_find_the_name_movers(gpt2):
    result = il.patch_sites(gpt2, PAIRS, receiver="logits", scoring="choice")
    assert set(result.top(3)) == {(9, 9), (9, 6), (10, 0)}
