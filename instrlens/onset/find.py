"""`find_onset`: the layer after which the instruction's tokens no longer decide the answer."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import Any, Literal

import numpy as np

from instrlens.datasets import ContrastPair
from instrlens.engine import Model
from instrlens.engine.edits import Steering
from instrlens.engine.running import running
from instrlens.errors import check_count
from instrlens.onset.measuring import CutShort, Measured, measure_pairs
from instrlens.onset.pairs import SpanRule
from instrlens.onset.plan import SEARCH, Align, Direction, OnsetMethod, Plan, Scoring
from instrlens.onset.result import Curve, OnsetResult
from instrlens.onset.search import coarse_layers
from instrlens.onset.step import locate_onset, unless_into_neither


class Interrupted(KeyboardInterrupt):
    """Ctrl-C during `find_onset`. It is a `KeyboardInterrupt` that holds the result so far.

    Attributes:
        result: The onset of the pairs that were done by then, marked as `partial`.

    Examples:
        >>> try:
        ...     result = il.find_onset(model, dataset)
        ... except il.Interrupted as stopped:
        ...     result = stopped.result
    """

    def __init__(self, result: OnsetResult) -> None:
        super().__init__(result)
        self.result = result

    def __str__(self) -> str:
        return (
            f"{self.result.n_pairs} usable pairs were measured. Their result is this error's .result; "
            "in a notebook, sys.last_value.result."
        )


def find_onset(
    model: Model,
    dataset: Iterable[ContrastPair],
    *,
    spans: Sequence[str] | Mapping[str, SpanRule] | None = None,
    layers: Iterable[int] | Literal["search"] | None = None,
    scoring: Scoring = "argmax",
    direction: Direction = "source_to_base",
    max_pairs: int | None = None,
    method: OnsetMethod = "patching",
    steer: Steering | None = None,
    align: Align | None = None,
    chat: bool | None = None,
    seed: int = 0,
    fast: bool = True,
    memory_mb: float | None = None,
    progress: bool = True,
) -> OnsetResult:
    """Screen the pairs, patch `resid_pre` at every layer, and find where the flip rate falls.

    A pair is usable if its prompts align and the model answers both correctly. It flips at a layer if the
    patched run gives the answer of the prompt that the patch came from. A fall of the flip rate is an onset only
    if the runs then give their own prompt's answer.

    Args:
        model: The model to patch.
        dataset: The contrast pairs.
        spans: What to patch; the first gives the onset. Each is "keyword" (the marked instruction),
            "content_control" (as many tokens of the content), "after_control" (as many right after the instruction),
            "answer_bottleneck" (the last token) or a span marked in the prompts. A mapping may also give functions
            from the encoded base prompt to a `SpanMask`. The default is "keyword", "content_control" and
            "answer_bottleneck", or for a knockout "keyword" alone.
        layers: Measure only these layers. "search" chooses about log2(depth) + 3 of them, from coarse to fine.
            None is all.
        scoring: "argmax" takes the top token as the answer; "choice" the likelier of the pair's two answers.
        direction: "source_to_base" puts the source's residual in the base's run; "base_to_source" the reverse.
        max_pairs: Stop once this many pairs are usable. None screens them all.
        method: "knockout" blocks attention to the span from each layer upward, in place of patching, and
            counts the pairs whose prompts are no longer both answered correctly.
        steer: A steering method to apply in every run, screening included.
        align: "pad" keeps pairs whose instructions differ in length, by putting space tokens before the shorter.
            None drops them.
        chat: Whether to use the chat template. None uses it if there is one.
        seed: For the bootstrap and the test of the step.
        fast: False runs the plain hook loop. So does a model on which the fast path can't be exact, with a warning.
        memory_mb: Working MiB to aim for, above the weights. None is 512, or a third of what a GPU has free.
        progress: Whether to show a progress bar once the run has taken two seconds.

    Returns:
        The onset and its interval, each span's curve, and the dropped pairs. With no onset, `reason` says why.

    Raises:
        InputError: An option or a pair is malformed, or the dataset is empty.
        ModelError: The model is unsupported, memory runs out, or its logits are not finite.
        Interrupted: On Ctrl-C. It is a `KeyboardInterrupt` that holds the result so far.

    Examples:
        >>> result = il.find_onset(model, il.datasets.key_value(), max_pairs=32)
        >>> result.layer, result.interval
    """
    plan = Plan.checked(
        spans=spans,
        layers=layers,
        scoring=scoring,
        direction=direction,
        method=method,
        align=align,
        chat=chat,
    )
    check_count("seed", seed, minimum=0)
    with running(model, fast=fast, memory_mb=memory_mb) as engine:
        prepared = plan.prepare(engine.model.encoder(chat), dataset)
        measure = partial(measure_pairs, engine, steer=steer, progress=progress)
        finish = partial(
            conclude,
            plan=plan,
            dataset=dataset,
            size=len(prepared),
            max_pairs=max_pairs,
            seed=seed,
            steer=steer,
        )
        measured = None
        try:
            measured = measure(prepared, plan, max_pairs=max_pairs)
            while plan.layers == SEARCH and (gaps := measured.gaps()):
                lacking = replace(plan, layers=sorted(set().union(*gaps.values())))
                measured.fill(measure([prepared[index] for index in gaps], lacking, screened=True))
            return finish(measured)
        except KeyboardInterrupt as interrupt:
            if measured is None and isinstance(interrupt, CutShort):
                measured = interrupt.measured
            if measured is None:
                raise
            raise Interrupted(replace(finish(measured), partial=True)) from None


def conclude(
    measured: Measured,
    plan: Plan,
    dataset: Any,
    size: int,
    *,
    max_pairs: int | None,
    seed: int,
    steer: Steering | None = None,
) -> OnsetResult:
    """The curves and the onset of some measured pairs."""
    rows, depth = measured.rows, measured.n_layers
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
    onset = locate_onset(flips[0], seed=seed, tested=coarse_layers(depth) if plan.layers == SEARCH else None)
    if plan.method == "patching":
        onset = unless_into_neither(onset, flips[0], neither[0])
    return OnsetResult(
        **asdict(onset),
        curves=curves,
        pair_indices=np.array([row.index for row in rows], dtype=np.int64),
        pair_keys=[row.key for row in rows],
        drops=measured.drops,
        dataset=str(getattr(dataset, "name", None) or "custom"),
        seed=int(seed),
        settings=settings
        | {"max_pairs": max_pairs, "chat": measured.chat, "steer": None if steer is None else repr(steer)}
        | {"dataset_size": size, "dataset_seed": getattr(dataset, "seed", None)},
        path=measured.path,
        fallback=measured.fallback,
        provenance=measured.provenance,
    )
