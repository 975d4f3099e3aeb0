"""`find_onset`: the layer after which the instruction's tokens no longer decide the answer.

1. Keep the pairs whose prompts align, and which the model answers.
2. At each layer, run the base with the source's residual on the span. A knockout hides the span from there upward.
3. A pair flips if that run gives the source's answer.
4. Fit one step to the flip rate, and test that it is real.

A search measures a few layers, and chooses each next one from the mean curve so far. With a check in place of
answers, the steps are those of `rule_onset.py`.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from typing_extensions import Unpack

from instrlens.analyses.onset_plan import SEARCH, OnsetMethod, Plan
from instrlens.analyses.onset_result import Curve, OnsetResult
from instrlens.analyses.onset_rows import OnsetRow, OnsetRows, PairValues, lacking_layers, searched_layers
from instrlens.analyses.rule_onset import measure_replies, with_replies, with_steps
from instrlens.engine import Model, adapter_of, first_true
from instrlens.errors import ModelError
from instrlens.experiment import (
    Align,
    Batch,
    Direction,
    Flips,
    Intervention,
    Measurements,
    Options,
    Pairs,
    Scoring,
    Span,
    run,
)
from instrlens.results import stateful
from instrlens.stats import Onset, coarse_layers, locate_onset, unless_into_neither


def find_onset(
    model: Model,
    dataset: Pairs,
    *,
    spans: Sequence[str] | Mapping[str, Span] | None = None,
    layers: Iterable[int] | Literal["search"] | None = None,
    scoring: Scoring = "argmax",
    direction: Direction = "source_to_base",
    method: OnsetMethod = "patching",
    align: Align | None = None,
    **options: Unpack[Options],
) -> OnsetResult:
    """Screen the pairs, patch `resid_pre` at every layer, and find where the flip rate falls.

    A pair is usable if its prompts align and the model answers both correctly. It flips at a layer if the
    patched run gives the answer of the prompt that the patch came from. A fall of the flip rate is an onset only
    if the runs then give their own prompt's answer.

    With `check=`, a function from a reply's text to True or False, the pairs need no answers and their instructions
    may differ in length. A pair is then usable if the base's reply passes and the source's fails. It flips if the
    patched reply fails, and is neither unsound nor cut off.

    Args:
        model: The model to patch.
        dataset: One contrast pair or many.
        spans: What to patch; the first gives the onset. Each is "keyword" (the marked instruction),
            "content_control" (as many tokens of the content), "after_control" (as many right after the instruction),
            "answer_bottleneck" (the last token) or a span marked in the prompts. A mapping may also give functions
            from the encoded base prompt to a `SpanMask`. The default is "keyword", "content_control" and
            "answer_bottleneck", or for a knockout or a check "keyword" alone.
        layers: Measure only these layers. "search" chooses about log2(depth) + 3 of them, from coarse to fine.
            None is all.
        scoring: "argmax" takes the top token as the answer; "choice" the likelier of the pair's two answers.
        direction: "source_to_base" puts the source's residual in the base's run; "base_to_source" the reverse.
        method: "knockout" blocks attention to the span from each layer upward, in place of patching, and
            counts the pairs whose prompts are no longer both answered correctly.
        align: For pairs with answers whose instructions differ in length. "end" patches them as they are, "pad"
            puts space tokens before the shorter, and None drops them.
        **options: The keywords that all analyses share, such as `max_pairs`, `steer` and `check`. See `Options`.

    Returns:
        The onset and its interval, each span's curve, and the dropped pairs. With no onset, `reason` says why.
        Under a check it is a `RuleOnset`, which also has `steps`, the graded curve and `replies()`.

    Raises:
        InputError: An option or a pair is malformed, or the dataset is empty.
        ModelError: The model is unsupported, memory runs out, or its logits are not finite.
        Interrupted: On Ctrl-C. It is a `KeyboardInterrupt` that holds the result so far. So does any error.
        CheckError: The check raised an error or gave no verdict. It names the reply.

    Examples:
        >>> result = il.find_onset(model, il.datasets.key_value(), max_pairs=32)
        >>> result.layer, result.interval
        >>> pairs = il.datasets.from_rule("Always answer in French.", requests)
        >>> il.find_onset(model, pairs, check=is_french, max_new_tokens=24).replies()
    """
    plan = Plan.checked(
        spans=spans,
        layers=layers,
        scoring=scoring,
        direction=direction,
        method=method,
        align=align,
        chat=options.get("chat"),
        check=options.get("check"),
    )
    measured: OnsetRows | None = None

    def read_replies(rows: OnsetRows, found: Measurements) -> OnsetResult:
        return conclude(rows, plan, dataset, found.size, options)

    def read(found: Measurements) -> OnsetResult:
        nonlocal measured
        measured = measured or onset_rows(found, plan, adapter_of(model).n_layers)
        # Early batches followed a curve of few pairs, so a search may have left them with gaps.
        while plan.layers == SEARCH and not found.partial and (gaps := measured.gaps()):
            lacking = replace(plan, layers=sorted(set().union(*gaps.values())))
            again = [example for example in found.examples if example.index in gaps]
            measured.fill(measure_pairs(model, again, lacking, screened=True, **options))
        return conclude(replace(measured, partial=found.partial), plan, dataset, found.size, options)

    if options.get("check") is not None:
        return measure_replies(model, dataset, plan, read_replies, **options)
    return measure_pairs(model, dataset, plan, read=read, **options)


def measure_pairs(
    model: Model,
    dataset: Any,
    plan: Plan,
    *,
    screened: bool = False,
    read: Callable[[Measurements], Any] | None = None,
    **options: Unpack[Options],
) -> Any:
    """Measure the pairs that pass screening, or all if they are `screened` already. By default it gives `OnsetRows`."""
    adapter = adapter_of(model)
    depth = adapter.n_layers
    if plan.method == "knockout" and stateful(adapter.kinds):
        raise ModelError(
            f"A knockout blocks attention alone, and {adapter.name} is a hybrid, in which that need not cut the span "
            'off. Use method="patching". knockout_sweep shows what attention carries.'
        )
    fixed = None if isinstance(plan.layers, str) else adapter.checked_layers(plan.layers)
    so_far: dict[int, PairValues] = {}

    def at_layers(layers: Iterable[int]) -> list[Intervention]:
        return [plan.intervention(span, layer, depth) for span in plan.spans for layer in layers]

    def measure(batch: Batch) -> Tensor:
        values = np.full((len(batch.usable), 3, len(plan.spans), depth), np.nan)
        so_far.update(zip((batch.examples[at].index for at in batch.usable), values, strict=True))
        while layers := lacking_layers(values[0], fixed or searched_layers(so_far.values(), depth)):
            found = torch.stack(batch.measure(at_layers(layers))).unflatten(1, (len(plan.spans), -1))
            values[..., layers] = found.permute(0, 3, 1, 2).numpy()
        return torch.from_numpy(values)

    return run(
        model,
        dataset,
        at_layers(range(depth)),
        Flips(scoring=plan.scoring),
        scoring=None if screened else plan.scoring,
        spans=plan.spans,
        aligned=True,
        align=plan.align,
        direction=plan.direction,
        measure=measure,
        read=read or partial(onset_rows, plan=plan, n_layers=depth),
        **options,
    )


def onset_rows(found: Measurements, plan: Plan, n_layers: int) -> OnsetRows:
    """The measurements as plain values."""
    rows = []
    for pair, values in zip(found.examples, found.rows, strict=False):
        first_difference = first_true(pair.groups[0].differs)
        ends = [pair.spans[0][span].indices[-1] for span in plan.spans]
        unreachable = [plan.method == "patching" and end < first_difference for end in ends]
        rows.append(OnsetRow(pair.index, pair.key, values, unreachable))
    return OnsetRows.of(rows, found, n_layers)


def conclude(measured: OnsetRows, plan: Plan, dataset: Any, size: int, options: Options) -> OnsetResult:
    """The curves and the onset of some measured pairs."""
    rows = measured.rows
    depth = measured.n_layers
    values = np.array([row.values for row in rows]).reshape(len(rows), 3, len(plan.spans), depth)
    if plan.layers == SEARCH:
        values[..., ~np.isin(np.arange(depth), measured.searched())] = np.nan
    flips, margins, neither = values.transpose(1, 2, 0, 3)
    has_gaps = np.isnan(flips).any()
    curves = {
        name: Curve(
            flips[at] if has_gaps else flips[at] > 0,
            margins[at],
            bool(rows) and all(row.unreachable[at] for row in rows),
            neither[at] if has_gaps else neither[at] > 0,
        )
        for at, name in enumerate(plan.spans)
    }
    settings = {name: getattr(plan, name) for name in ("method", "scoring", "direction", "align", "layers")}
    settings |= {"max_pairs": options.get("max_pairs"), **measured.settings}
    settings |= {"dataset_size": size, "dataset_seed": getattr(dataset, "seed", None)}
    result = OnsetResult(
        **asdict(Onset()),
        curves=curves,
        pair_indices=np.array([row.index for row in rows], dtype=np.int64),
        pair_keys=[row.key for row in rows],
        drops=measured.drops,
        dataset=str(getattr(dataset, "name", None) or "custom"),
        seed=int(options.get("seed", 0)),
        settings=settings,
        path=measured.path,
        fallback=measured.fallback,
        provenance=measured.provenance,
        partial=measured.partial,
    )
    return with_steps(with_replies(result, measured)) if "check" in settings else with_onset(result)


def with_onset(result: OnsetResult) -> OnsetResult:
    """A result with the onset that its first curve gives."""
    flips = result.by_pair.astype(float)
    neither = next(iter(result.curves.values())).neither
    tested = coarse_layers(result.n_layers) if result.settings.get("layers") == SEARCH else None
    onset = locate_onset(flips, seed=result.seed, tested=tested)
    if result.settings["method"] == "patching" and neither is not None:
        onset = unless_into_neither(onset, flips, neither.astype(float))
    return replace(result, **asdict(onset))
