"""Rows that are patched at different layers share their lower ones, for as long as they write the same tokens."""

import plain_reference
import pytest
import torch
from four_families import both

from instrlens.engine import Edits, Splice, running
from instrlens.engine.walk import Walker

BASE, SOURCE, ENDING = [1, 50, 51], [1, 60, 61, 62], [70, 71]
# The rows that are kept before each step, and their tokens. The first leader ends, and later the others part.
STEPS = [([0, 1, 2, 3], [80] * 4), ([2, 1, 0], [81] * 3), ([0, 1, 2], [82, 83, 83]), ([2], [84])]


@pytest.mark.parametrize("family", ["gpt2", "qwen3_5"])
def test_rows_that_share_and_part_equal_whole_passes(family, monkeypatch):
    model, plain = both(family)
    rows = [(layer, []) for layer in range(4)]
    with running(model) as engine:
        splices = [Splice(layer, len(BASE), torch.tensor(SOURCE)) for layer, _ in rows]
        session = engine.session(Edits(), 4, 16, splices)
        session.start([torch.tensor(BASE + ENDING)] * 4, [1] * 4)
        sizes, run_block = [], Walker.run_block
        monkeypatch.setattr(
            Walker, "run_block", lambda *given: sizes.append(len(given[-1])) or run_block(*given)
        )
        for kept, tokens in STEPS:
            rows = [(rows[row][0], [*rows[row][1], token]) for row, token in zip(kept, tokens, strict=True)]
            session.select(kept)
            found = session.feed([torch.tensor([token]) for token in tokens], [1] * len(rows))
            for logits, (layer, reply) in zip(found, rows, strict=True):
                prompts = (torch.tensor(opening + ENDING + reply) for opening in (BASE, SOURCE))
                expected = plain_reference.spliced(plain, *prompts, len(ENDING + reply), layer)
                torch.testing.assert_close(logits, expected, atol=1e-3, rtol=0)
    assert sizes[:4] == [2, 3, 4, 4]
