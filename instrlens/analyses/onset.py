"""`find_onset`: the layer after which the instruction's tokens no longer decide the answer.

1. Keep the pairs whose prompts align, and which the model answers. Under a check, keep those whose base's greedy
   reply passes, and whose source's fails.
2. At each layer, run the base with the source's residual on the span. A knockout hides the span from there upward.
3. A pair flips if that run gives the source's answer. Under a check, it flips if the reply that is then written
   fails, and the change in the log-probability of the base's own reply is measured too.
4. Fit one step to the flip rate, and test that it is real. Under a check, find every step of both curves.

A search measures a few layers, and chooses each next one from the mean curve so far.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

import numpy as np
import torch
from jaxtyping import Float
from typing_extensions import Unpack

from instrlens.analyses.onset_plan import SEARCH, OnsetMethod, Plan, check_rule_plan
from instrlens.analyses.onset_result import Curve, OnsetResult
from instrlens.analyses.onset_rows import MEASURES, OnsetRow, OnsetRows, searched_layers
from instrlens.analyses.rule_result import PairReplies, RuleOnset
from instrlens.engine import Model, adapter_of, first_true
from instrlens.errors import ModelError
from instrlens.experiment import (
    BASE,
    LAST,
    Align,
    CleanBatch,
    Direction,
    Flips,
    Measurements,
    Options,
    OwnAnswer,
    Pairs,
    Prepared,
    RuleScreen,
    Scoring,
    Span,
    run,
    with_check_of,
)
from instrlens.keywords import takes_keywords_of
from instrlens.results import stateful
from instrlens.scoring import FAILS, PASSES


@takes_keywords_of(Options)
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

    With `check=`, or on pairs from an `il.Rule`, the pairs need no answers and their instructions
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
        **options: The keywords that all analyses share, such as `max_pairs`, `steer` and `check`.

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
    options = with_check_of(dataset, options)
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

    def read(measured: OnsetRows, found: Measurements) -> OnsetResult:
        # Early batches followed a curve of few pairs, so a search may have left them with gaps.
        while plan.layers == SEARCH and not found.partial and (gaps := measured.gaps()):
            lacking = replace(plan, layers=sorted(set().union(*gaps.values())))
            again = [example for example in found.examples if example.index in gaps]
            measured.fill(measure_pairs(model, again, lacking, screened=True, **options))
        return conclude(measured, plan, dataset, found.size, options)

    return measure_pairs(model, dataset, plan, read=read, **options)


def measure_pairs(
    model: Model,
    dataset: Any,
    plan: Plan,
    *,
    screened: bool = False,
    also: Callable[[CleanBatch], object] = lambda _: None,
    read: Callable[[OnsetRows, Measurements], Any] = lambda measured, _: measured,
    **options: Unpack[Options],
) -> Any:
    """Measure the pairs that pass screening, or all if they are `screened` already. By default it gives `OnsetRows`.

    `also` gets each batch, to measure more on the same clean runs.
    """
    adapter = adapter_of(model)
    depth = adapter.n_layers
    rule = None if options.get("check") is None else RuleScreen.of(options)
    if rule:
        check_rule_plan(plan)
    if plan.method == "knockout" and stateful(adapter.kinds):
        raise ModelError(
            f"A knockout blocks attention alone, and {adapter.name} is a hybrid, in which that need not cut the span "
            'off. Use method="patching". knockout_sweep shows what attention carries.'
        )
    fixed = [] if isinstance(plan.layers, str) else adapter.checked_layers(plan.layers)
    so_far: dict[int, OnsetRow] = {}

    def measure(batch: CleanBatch) -> Iterable[OnsetRow]:
        also(batch)
        rows = [_unmeasured(batch.examples[at], plan, depth) for at in batch.usable]
        if rule:
            return _with_replies(rows, batch, plan, fixed, rule)
        so_far.update({row.index: row for row in rows})
        while layers := rows[0].lacking(fixed or searched_layers(so_far.values(), depth)):
            for row, values in zip(rows, batch.measure(plan.interventions(layers, depth)), strict=True):
                row.put(layers, dict(zip(Flips.names, values.T, strict=True)))
        return rows

    def read_rows(found: Measurements) -> Any:
        told = ["chat", "steer", "scoring", "check", "max_new_tokens"] if rule else ["chat", "steer"]
        told += ["thinking"] if found.encoder.thinking else []
        settings = {name: found.settings[name] for name in told} | found.encoding()
        rows = found.rows[: len(found.examples)]
        how = found.path, found.fallback, found.provenance, found.partial
        return read(OnsetRows(rows, found.drops, depth, settings, *how), found)

    return run(
        model,
        dataset,
        plan.interventions(range(depth), depth),
        OwnAnswer() if rule else Flips(plan.scoring),
        scoring=rule or (None if screened else plan.scoring),
        spans={LAST: LAST} | plan.spans,
        aligned=True,
        align=plan.align,
        direction=plan.direction,
        measure=measure,
        read=read_rows,
        **options,
    )


def _unmeasured(pair: Prepared, plan: Plan, n_layers: int) -> OnsetRow:
    first_difference = first_true(pair.groups[0].differs)
    ends = [pair.spans[0][span].indices[-1] for span in plan.spans]
    can_tell = plan.method == "patching" and not pair.is_judged
    measures = {name: np.full((len(plan.spans), n_layers), np.nan) for name in MEASURES}
    return OnsetRow(pair.index, pair.key, [can_tell and end < first_difference for end in ends], measures)


def _with_replies(
    rows: Sequence[OnsetRow], batch: CleanBatch, plan: Plan, layers: Sequence[int], rule: RuleScreen
) -> Iterator[OnsetRow]:
    """Write and judge each pair's reply under the patch at each layer."""
    depth = batch.engine.model.n_layers
    flipped = FAILS if plan.direction == "source_to_base" else PASSES
    log_probs = batch.measure(plan.interventions(layers, depth))
    engine = replace(batch.engine, budget=batch.engine.budget / 2)  # The clean runs have the rest.
    written = rule.patched_replies(engine, [batch.examples[at] for at in batch.usable], layers)
    for row, at, log_prob, replies in zip(rows, batch.usable, log_probs, written, strict=True):
        pair = batch.examples[at]
        verdicts = [rule.verdict(reply, pair.prompts[pair.names.index("base")]) for reply in replies]
        own = dict(zip(pair.names, pair.replies, strict=True))
        row.replies = PairReplies(own["base"], own["source"], [None] * depth, [None] * depth)
        for layer, reply, verdict in zip(layers, replies, verdicts, strict=True):
            row.replies.patched[layer] = reply.text
            row.replies.verdicts[layer] = verdict
        found = {
            "flips": torch.tensor([verdict == flipped for verdict in verdicts]),
            "neither": torch.tensor([verdict not in (PASSES, FAILS) for verdict in verdicts]),
            "log_prob_change": log_prob - batch.clean(at)[BASE],
        }
        row.put(layers, found)
        yield row


def conclude(measured: OnsetRows, plan: Plan, dataset: Any, size: int, options: Options) -> OnsetResult:
    """The curves and the onset of some measured pairs."""
    rows = measured.rows
    depth = measured.n_layers
    kept = np.isin(range(depth), searched_layers(rows, depth)) if plan.layers == SEARCH else True

    def by_pair(name: str, span: int) -> Float[np.ndarray, "pair layer"]:
        return np.where(kept, np.reshape([row.measures[name][span] for row in rows], (-1, depth)), np.nan)

    curves = {}
    for at, span in enumerate(plan.spans):
        flips = by_pair("flips", at)
        kind = float if np.isnan(flips).any() else bool
        is_zero = bool(rows) and all(row.unreachable[at] for row in rows)
        neither = by_pair("neither", at).astype(kind)
        curves[span] = Curve(flips.astype(kind), by_pair("logit_diff", at), is_zero, neither)
    settings = {name: getattr(plan, name) for name in ("method", "scoring", "direction", "align", "layers")}
    settings |= {"max_pairs": options.get("max_pairs"), **measured.settings}
    settings |= {"dataset_size": size, "dataset_seed": getattr(dataset, "seed", None)}
    fields = {
        "curves": curves,
        "pair_indices": np.array([row.index for row in rows], dtype=np.int64),
        "pair_keys": [row.key for row in rows],
        "dataset": str(getattr(dataset, "name", None) or "custom"),
        "seed": int(options.get("seed", 0)),
        "settings": settings,
        **{name: getattr(measured, name) for name in ("drops", "path", "fallback", "provenance", "partial")},
    }
    if "check" not in settings:
        return OnsetResult._of(**fields)
    replies = [row.replies for row in rows]
    graded = by_pair("log_prob_change", 0)
    return RuleOnset._of(**fields, log_prob_change=graded, pair_replies=replies, steps=[], graded_steps=[])
