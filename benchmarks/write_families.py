"""Write docs/families.md: what each architecture can do, built tiny from its transformers config."""

import tempfile
import warnings

import common
import families
import tiny

import instrlens as il
from instrlens.engine.running import running

INTRO = """# Model families

Each family below is built as a tiny random model from its transformers config, with the features that its published
models have. **Hybrids and the small Gemma 4 models were tested on random weights only.** Each sweep, and the boosted
log-probabilities on both paths, are tested to 1e-3 against hand-written hooks on the transformers model.
`python benchmarks/write_families.py` writes this page.

{fast} of these {total} families take [the fast path](performance.md) through `il.load`, and {fast_plain} as a plain
transformers model in `il.Lens(model, tokenizer=tokenizer)`. Every family that isn't refused can be both patched and
steered. The rules are general, so a family that isn't listed may well work: the first use of a model checks it.
[Hybrid models](hybrids.md) explains the kinds of layer. `gemma4` is built as E2B and E4B are,
and `gemma4_text` as the larger models.

| `model_type` | `il.load` | `il.Lens` | Why not fast | Other layers than attention |
|---|---|---|---|---|
"""


def outcome(make):
    """The path that a model takes, why it isn't the fast one, and its other kinds of layer."""
    try:
        with running(make()) as engine:
            assert engine.model.scores_problem is None, engine.model.scores_problem
            return engine.path, engine.fallback, ", ".join(sorted(set(engine.model.kinds) - {"attention"}))
    except il.ModelError as error:
        if "no bridge" in str(error):
            return "no bridge", None, ""
        return "refused", str(error).partition("not supported: ")[2].partition(". ")[0], ""


def row(family):
    with tempfile.TemporaryDirectory() as folder:
        families.save(family, folder)
        bridge, bridge_reason, _ = outcome(lambda: il.load(folder))
        plain, reason, kinds = outcome(lambda: il.Lens(families.plain(folder), tokenizer=tiny.tokenizer()))
    if bridge_reason and not reason:
        reason = f"as a bridge, which TransformerLens changes: {bridge_reason}"
    return f"`{family}`", bridge, plain, reason[0].upper() + reason[1:] if reason else "", kinds


warnings.simplefilter("ignore")
rows = [row(family) for family in families.FAMILIES]
fast, fast_plain = (sum(cells[column] == "fast" for cells in rows) for column in (1, 2))
table = "".join(f"| {' | '.join(cells)} |\n" for cells in rows)
page = INTRO.format(fast=fast, fast_plain=fast_plain, total=len(rows)) + table
(common.ROOT / "docs" / "families.md").write_text(page, encoding="utf-8")
