"""`task_vectors`: whether the last token carries the instruction apart from the content.

1. Screen the pairs and patch their keywords, as `find_onset` does. Keep the residuals of each prompt's last token.
2. Give each pair a partner: a prompt of another pair, which has this pair's other instruction and other content.
3. At each layer, run the base with the partner's residual at the last token, and read which answer it gives.
4. The window is where most runs do the partner's task on the base's own content.
5. At one layer, test the mean vector and the leading directions on content that they were not fitted on.

The idea is from "In-Context Learning Creates Task Vectors" (arXiv 2310.15916).
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import combinations
from typing import Any, Literal

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor
from typing_extensions import Unpack

from instrlens.analyses.onset import conclude, measure_pairs
from instrlens.analyses.onset_plan import Plan
from instrlens.analyses.onset_rows import OnsetRows
from instrlens.analyses.task_probes import (
    Crossed,
    checked_directions,
    contents_of,
    instruction_of,
    mean_vectors,
    probe,
)
from instrlens.analyses.task_result import TaskVectors, find_window
from instrlens.engine import Model, adapter_of
from instrlens.errors import InputError
from instrlens.experiment import (
    BASE,
    LAST,
    SOURCE,
    Align,
    CleanBatch,
    Drop,
    Label,
    Measurements,
    Options,
    Pairs,
    Prepared,
    Scoring,
    SetResidual,
    WhichAnswer,
    run,
    with_check_of,
)
from instrlens.keywords import takes_keywords_of
from instrlens.prompts import as_prompt_list

NO_PARTNER = "no other usable pair has its source's instruction and an answer unlike both of its own"


@takes_keywords_of(Options, but=("check", "max_new_tokens", "thinking"))
def task_vectors(
    model: Model,
    pairs: Pairs,
    *,
    layer: int | Literal["window"] | None = "window",
    directions: Float[Tensor, "direction d_model"] | None = None,
    scoring: Scoring = "argmax",
    align: Align | None = None,
    **options: Unpack[Options],
) -> TaskVectors:
    """Patch each base's last token from another pair's prompt, and see whether the task moves without the answer.

    Args:
        model: The model to patch.
        pairs: Contrast pairs with answers. The same instructions must recur with different content.
        layer: Where to test the mean vector and the directions. "window" is the middle of the window, if there is
            one. None leaves those tests out, which halves the time or better.
        directions: Rows to patch along, in order, in place of the leading directions. They need a numbered `layer`.
        scoring: "argmax" reads the greedy reply. "choice" takes the likeliest of the answers.
        align: "end" or "pad" keeps pairs whose instructions differ in length, as in `find_onset`.
        **options: The keywords that all analyses share, such as `max_pairs` and `steer`.

    Returns:
        The four rates by layer, the `window` or the `reason` why there is none, the keyword's `onset`, the tests,
        and `method(layer)`.

    Raises:
        InputError: An option or a pair is malformed, or the pairs have no answers.
        ModelError: The model is unsupported, memory runs out, or its logits are not finite.
        Interrupted: On Ctrl-C. It is a `KeyboardInterrupt` that holds the result so far. So does any error.

    Examples:
        >>> result = il.task_vectors(model, il.datasets.world_knowledge(32, shots=2, wording="plain"), chat=False)
        >>> result.window, result.onset.layer
    """
    adapter = adapter_of(model)
    if with_check_of(pairs, options).get("check") is not None:
        raise InputError(
            "task_vectors tells replies apart by their answers. Give pairs with answers, and no check."
        )
    if layer is not None and layer != "window":
        [layer] = adapter.checked_layers([layer])
    rows = checked_directions(directions, layer, adapter.d_model)
    fixed: dict[str, Any] = {"layers": None, "direction": "source_to_base", "method": "patching"}
    plan = Plan.checked(spans=["keyword"], scoring=scoring, align=align, chat=options.get("chat"), **fixed)
    dataset: Any = pairs if isinstance(pairs, Sequence) else as_prompt_list(pairs)
    crossing = _Crossing(WhichAnswer(scoring))

    def read(measured: OnsetRows, found: Measurements) -> TaskVectors:
        # An early pair's only partner may have come in a later batch.
        late = [pair for pair in found.examples if pair.index not in crossing.done and crossing.partner(pair)]
        if late and not found.partial:
            run(model, late, [], crossing.metric, measure=crossing.measure, **options)
        indices = [pair.index for pair in found.examples]
        crossed = [crossing.done[index] for index in indices if index in crossing.done]
        alone = [Drop(index, "no_partner", NO_PARTNER) for index in indices if index not in crossing.done]
        outcomes = np.array([one.outcomes for one in crossed], dtype=np.int64).reshape(-1, adapter.n_layers)
        content_of = contents_of(list(crossing.pairs.values()))
        contents = [content_of[one.pair.index] for one in crossed]
        window = find_window(outcomes, contents, seed=found.settings["seed"])
        tested = layer
        if tested == "window":
            tested = sum(window["window"]) // 2 if window["window"] else None
        vectors = mean_vectors(crossed)
        result = TaskVectors(
            onset=conclude(measured, plan, pairs, found.size, options),
            outcomes=outcomes,
            partners=[one.partner for one in crossed],
            contents=contents,
            instructions=list(vectors),
            vectors=np.array(list(vectors.values()), np.float32).reshape(
                -1, adapter.n_layers, adapter.d_model
            ),
            **window,
            **replace(found, examples=[one.pair for one in crossed], drops=found.drops + alone).record(
                own_directions=rows is not None,
                instruction=instruction_of(found.encoder(dataset[0].prompts[SOURCE]), adapter.tokenizer),
            ),
        )
        if tested is None or found.partial or not crossed:
            return result
        tests = probe(model, crossed, content_of, tested, rows, crossing.metric, options)
        return replace(result, layer=tested, **tests)

    return measure_pairs(model, dataset, plan, also=crossing.measure, read=read, **options)


@dataclass
class _Crossing:
    """By index, the usable pairs so far with their last tokens' residuals, and those that have been crossed."""

    metric: WhichAnswer
    pairs: dict[int, Prepared] = field(default_factory=dict)
    instructions: dict[int, tuple[str, ...]] = field(default_factory=dict)
    residuals: dict[int, Float[Tensor, "side layer d_model"]] = field(default_factory=dict)
    done: dict[int, Crossed] = field(default_factory=dict)

    def partner(self, pair: Prepared) -> tuple[int, int] | None:
        """The index and side of the nearest prompt that suits a pair. Earlier ones come first, whatever the batches."""
        wanted = self.instructions[pair.index][SOURCE]
        for index in sorted(self.pairs, key=lambda index: (index > pair.index, abs(index - pair.index))):
            for side in (SOURCE, BASE):
                answers = [*pair.labels, self.pairs[index].labels[side]]
                if self.instructions[index][side] == wanted and _are_distinct(answers):
                    return index, side
        return None

    def measure(self, batch: CleanBatch) -> list[None]:
        """Take in a batch's usable pairs, and cross those that have a partner by now."""
        tokenizer = batch.engine.model.tokenizer
        sides = [batch.last_residuals(side) for side in (BASE, SOURCE)]
        for at, residuals in zip(batch.usable, torch.stack(sides, dim=1), strict=True):
            pair = batch.examples[at]
            self.instructions[pair.index] = tuple(instruction_of(one, tokenizer) for one in pair.prompts)
            self.residuals[pair.index] = residuals
            self.pairs[pair.index] = pair
        partners = {at: found for at in batch.usable if (found := self.partner(batch.examples[at]))}
        if partners:
            self._cross(batch, partners)
        return [None] * len(batch.usable)

    def _cross(self, batch: CleanBatch, partners: Mapping[int, tuple[int, int]]) -> None:
        examples = list(batch.examples)
        donors = {}
        for at, (index, side) in partners.items():
            pair = examples[at]
            examples[at] = replace(pair, labels=(*pair.labels, self.pairs[index].labels[side]))
            donors[pair.index] = self.residuals[index][side]
        patches = [
            SetResidual(LAST, layer, {index: donor[layer] for index, donor in donors.items()})
            for layer in range(batch.engine.model.n_layers)
        ]
        crossed = replace(batch, examples=examples, metric=self.metric, usable=list(partners))
        for (at, (index, side)), outcomes in zip(partners.items(), crossed.measure(patches), strict=True):
            own = examples[at].index
            self.done[own] = Crossed(
                pair=examples[at],
                instructions=self.instructions[own],
                residuals=self.residuals[own],
                partner=(index, self.pairs[index].names[side]),
                donor=donors[own],
                outcomes=outcomes.tolist(),
            )


def _are_distinct(answers: Sequence[Label]) -> bool:
    """Whether no reply could count as two of some answers."""
    return not any(
        set(one.tokens) & set(other.tokens) or set(one.spellings) & set(other.spellings)
        for one, other in combinations(answers, 2)
    )
