"""`find_onset` with a check: where a rule of any length starts to decide the reply.

1. Keep the pairs whose base's greedy reply passes the check, and whose source's fails.
2. At each layer, patch the instruction and write the reply again. It flips if it fails, and is still sound.
3. Under the same patches, measure the change in the log-probability of the base's own reply.
4. Find every step of both curves.
"""

from collections.abc import Callable, Iterator
from dataclasses import asdict, fields, replace
from typing import Any

import numpy as np
import torch
from scipy.stats import binomtest
from torch import Tensor
from typing_extensions import Unpack

from instrlens.analyses.curves import own_count
from instrlens.analyses.onset_plan import SEARCH, Plan
from instrlens.analyses.onset_result import OnsetResult
from instrlens.analyses.onset_rows import OnsetRow, OnsetRows, PairReplies
from instrlens.analyses.rule_result import RuleOnset
from instrlens.engine import Model, adapter_of
from instrlens.errors import InputError
from instrlens.experiment import BASE, Batch, Measurements, Options, OwnAnswer, Patch, RuleScreen, run
from instrlens.scoring import FAILS, PASSES
from instrlens.stats import MIN_PAIRS, Onset, find_steps, unless_into_neither


def check_rule_plan(plan: Plan) -> None:
    """Refuse the options that have no meaning under a check."""
    if plan.method != "patching":
        raise InputError("For the knockout of a rule, call knockout_sweep(model, pairs, check=...).")
    if plan.spans != {"keyword": "keyword"}:
        raise InputError("Under a check the instruction is patched, and no other span. Leave out spans.")
    if plan.layers == SEARCH:
        raise InputError(
            "A search looks for one step, and a rule may have several. Give layers as a list, or none."
        )
    if plan.scoring != "argmax":
        raise InputError("The check decides what a right reply is. Leave out scoring.")


def measure_replies(
    model: Model,
    dataset: Any,
    plan: Plan,
    read: Callable[[OnsetRows, Measurements], Any] = lambda rows, _: rows,
    **options: Unpack[Options],
) -> Any:
    """What `read` makes of the usable pairs' rows."""
    check_rule_plan(plan)
    adapter = adapter_of(model)
    depth = adapter.n_layers
    layers = adapter.checked_layers(None if isinstance(plan.layers, str) else plan.layers)
    patches = [Patch("keyword", layer) for layer in layers]
    screen = RuleScreen.of(options)
    flipped = FAILS if plan.direction == "source_to_base" else PASSES
    replies: dict[int, PairReplies] = {}

    def measure(batch: Batch) -> Iterator[Tensor]:
        engine = replace(batch.engine, budget=batch.engine.budget / 2)  # The clean runs have the rest.
        pairs = [batch.examples[at] for at in batch.usable]
        both = zip(
            batch.usable, batch.measure(patches), screen.patched_replies(engine, pairs, layers), strict=True
        )
        for at, log_probs, written in both:
            pair = batch.examples[at]
            base = pair.prompts[pair.names.index("base")]
            patched = {layer: reply.text for layer, reply in zip(layers, written, strict=True)}
            verdicts = {
                layer: screen.verdict(reply, base) for layer, reply in zip(layers, written, strict=True)
            }
            replies[pair.index] = PairReplies(
                **dict(zip(pair.names, pair.replies, strict=True)),
                patched=list(map(patched.get, range(depth))),
                verdicts=list(map(verdicts.get, range(depth))),
            )
            flips = torch.tensor([verdict == flipped for verdict in verdicts.values()])
            unsound = torch.tensor([verdict not in (PASSES, FAILS) for verdict in verdicts.values()])
            values = torch.full((3, 1, depth), torch.nan)
            values[:, 0, layers] = torch.stack([flips, log_probs - batch.clean(at)[BASE], unsound])
            yield values

    def read_rows(found: Measurements) -> Any:
        both = zip(found.examples, found.rows, strict=False)
        rows = [OnsetRow(pair.index, pair.key, values, [False], replies[pair.index]) for pair, values in both]
        return read(OnsetRows.of(rows, found, depth), found)

    return run(
        model,
        dataset,
        patches,
        OwnAnswer(),
        scoring=screen,
        align=plan.align,
        direction=plan.direction,
        measure=measure,
        read=read_rows,
        **options,
    )


def with_replies(result: OnsetResult, measured: OnsetRows) -> RuleOnset:
    """Flips under a check, with their replies and the graded curve."""
    curve = result.curves["keyword"]
    shared = {field.name: getattr(result, field.name) for field in fields(result)}
    shared["curves"] = {"keyword": replace(curve, logit_diff=np.full_like(curve.logit_diff, np.nan))}
    replies = [row.replies for row in measured.rows if row.replies is not None]
    return RuleOnset(
        **shared, steps=[], graded_steps=[], log_prob_change=curve.logit_diff, pair_replies=replies
    )


def with_steps(result: RuleOnset) -> RuleOnset:
    """A result with every step of both its curves."""
    curve = result.curves["keyword"]
    flips = curve.flips.astype(float)
    unsound = np.asarray(curve.neither, dtype=float)
    steps = []
    since = 0
    for step in find_steps(flips, seed=result.seed):
        steps.append(
            unless_into_neither(step, flips, unsound, "loop, recite, are broken or are cut off", since)
        )
        since = step.gradual[1] if step.gradual else (step.layer or 0) + 1
    graded_steps = find_steps(-result.log_prob_change, seed=result.seed)
    if doubt := _by_chance(result):
        steps = graded_steps = [Onset(reason=doubt)]
    onset = steps[0]
    if len(steps) > 1:
        reasons = [
            f"the flip rate falls in {len(steps)} steps",
            *(step.reason for step in steps if step.reason),
        ]
        onset = Onset(before=steps[0].before, after=steps[-1].after, reason="; ".join(reasons))
    return replace(
        result,
        **asdict(onset),
        steps=[step for step in steps if step.layer is not None or step.gradual],
        graded_steps=[step for step in graded_steps if step.layer is not None or step.gradual],
    )


def _by_chance(result: OnsetResult) -> str | None:
    """Why the usable pairs show nothing, if about as many go the other way.

    Between two prompts that the model follows equally well, some pairs still pass under one alone. Their flip rate
    must fall from 1 to 0, so screening alone would make an onset.
    """
    usable = own_count(result)
    against = result.dropped.get("only_source_passes", 0)
    if usable < MIN_PAIRS or binomtest(usable, usable + against, alternative="greater").pvalue <= 0.05:
        return None
    return (
        f"the rule makes no clear difference to the check ({usable} pairs pass under the base alone, and "
        f"{against} under the source alone)"
    )
