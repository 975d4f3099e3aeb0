"""Test a task's mean vector, and its leading directions, on content that they were not fitted on.

The pairs are dealt into four folds by their content. Each fold is scored with what the other three give. A pair's
directions also leave out the content of the partner that it is patched from.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from scipy.cluster.hierarchy import DisjointSet
from scipy.linalg import orth
from torch import Tensor

from instrlens.engine import Model
from instrlens.errors import InputError
from instrlens.experiment import (
    BASE,
    LAST,
    SOURCE,
    OnBothPrompts,
    Options,
    Prepared,
    SetResidual,
    WhichAnswer,
    find_span,
    run,
)
from instrlens.prompts import INSTRUCTION, Encoded, marked_text, without_span

FOLDS = 4
Rows = Float[np.ndarray, "direction d_model"]
Vector = Float[np.ndarray, " d_model"]


class Crossed(NamedTuple):
    """A pair that was patched from a partner.

    Attributes:
        pair: Its labels end with the partner's answer.
        instructions: The text of its base's instruction, and of its source's.
        residuals: Those of its two prompts' last tokens. `donor` has the partner's.
        partner: That prompt's pair, and its side there.
        outcomes: At each layer, the place among the labels of the answer that was given.
    """

    pair: Prepared
    instructions: tuple[str, ...]
    residuals: Float[Tensor, "side layer d_model"]
    partner: tuple[int, str]
    donor: Float[Tensor, "layer d_model"]
    outcomes: list[int]

    @property
    def difference(self) -> Float[np.ndarray, "layer d_model"]:
        """What the source's instruction changes."""
        return (self.residuals[SOURCE] - self.residuals[BASE]).numpy()


def instruction_of(prompt: Encoded, tokenizer: Any) -> str:
    """The text of a prompt's instruction, or "" if it has none."""
    return marked_text(prompt.spans[INSTRUCTION], tokenizer) or "" if INSTRUCTION in prompt.spans else ""


def contents_of(pairs: Sequence[Prepared]) -> dict[int, int]:
    """Number each pair's content, by the pair's index.

    Pairs share a content if they have the same tokens outside the instruction. So do those with the same two answers,
    such as one country in two wordings.
    """
    alike = DisjointSet(pair.index for pair in pairs)
    firsts: dict[object, int] = {}
    for pair in pairs:
        answers = frozenset(min(label.spellings) for label in pair.labels[:2])
        bare = [without_span(one, INSTRUCTION) if INSTRUCTION in one.spans else one for one in pair.prompts]
        for sign in (answers, *(tuple(one.tokens.tolist()) for one in bare)):
            alike.merge(pair.index, firsts.setdefault(sign, pair.index))
    numbers: dict[int, int] = {}
    return {pair.index: numbers.setdefault(alike[pair.index], len(numbers)) for pair in pairs}


def mean_vectors(crossed: Sequence[Crossed]) -> dict[str, Float[np.ndarray, "layer d_model"]]:
    """For each instruction, the mean residual under it less that under its pairs' other instructions."""
    differences = defaultdict(list)
    for one in crossed:
        differences[one.instructions[SOURCE]].append(one.difference)
        differences[one.instructions[BASE]].append(-one.difference)
    return {instruction: np.mean(found, axis=0) for instruction, found in differences.items()}


def checked_directions(directions: Any, layer: object, d_model: int) -> Rows | None:
    """A user's directions as an array."""
    if directions is None:
        return None
    if not isinstance(layer, int):
        raise InputError("Directions belong to one layer's residual. Give its number as layer=.")
    rows = torch.empty(0)
    if isinstance(directions, Tensor | np.ndarray):
        rows = torch.atleast_2d(torch.as_tensor(directions)).detach().cpu().double()
    has_shape = rows.shape[1:] == (d_model,) and len(rows) > 0
    if not has_shape or not rows.isfinite().all() or not rows.any(dim=1).all():
        raise InputError(f"directions must be a finite tensor [direction, {d_model}], with no row of zeros.")
    return rows.numpy()


def probe(
    model: Model,
    crossed: Sequence[Crossed],
    contents: Mapping[int, int],
    layer: int,
    own: Rows | None,
    metric: WhichAnswer,
    options: Options,
) -> dict[str, Any]:
    """The fields of `TaskVectors` that hold the two tests at a layer."""
    rng = np.random.default_rng(options.get("seed", 0))
    dealt = list(dict.fromkeys(contents[one.pair.index] for one in crossed))
    folds = [dealt.index(contents[one.pair.index]) % FOLDS for one in crossed]
    others = {
        fold: [one for one, at in zip(crossed, folds, strict=True) if at != fold] for fold in set(folds)
    }

    def does_task(
        examples: Sequence[Prepared], changes: Sequence[Sequence[Vector]], steer: Any
    ) -> np.ndarray:
        """Whether each example gives its source's answer, with each of its changes added at the last token."""
        additions = []
        for column in zip(*changes, strict=True):
            vectors = {one.index: torch.tensor(row) for one, row in zip(examples, column, strict=True)}
            additions.append(SetResidual(LAST, layer, vectors, adds=True))
        outcomes = run(model, examples, additions, metric, **options | {"steer": steer}).values()
        return outcomes == SOURCE

    fields: dict[str, Any] = {}
    steer = options.get("steer")
    vectors = {fold: mean_vectors(some) for fold, some in others.items()}
    known = [
        (one, vectors[fold].get(one.instructions[SOURCE])) for one, fold in zip(crossed, folds, strict=True)
    ]
    if tested := [(one.pair, vector[layer]) for one, vector in known if vector is not None]:
        bare = [_alone(pair, without_span(pair.base, INSTRUCTION)) for pair, _ in tested]
        changes = [[0 * vector, vector, _random_like(vector, rng)] for _, vector in tested]
        fields["steered"] = does_task(bare, changes, steer and OnBothPrompts(steer))
        fields["steered_contents"] = [contents[pair.index] for pair, _ in tested]

    # What each pair's directions are not fitted on: its fold, and its partner's content. A user's are not fitted.
    left_out = [
        (fold, contents[one.partner[0]] if own is None else None)
        for one, fold in zip(crossed, folds, strict=True)
    ]
    rows = {}
    for fold, content in dict.fromkeys(left_out):
        fitted = [one for one in others[fold] if contents[one.pair.index] != content]
        rows[fold, content] = _leading(fitted, layer) if own is None else own
    if most := min(map(len, rows.values())):
        ranks = sorted({min(2**power, most) for power in range(most.bit_length() + 1)})
        bases = {key: _bases(found, ranks, rng) for key, found in rows.items()}
        moves = [(one.donor[layer] - one.residuals[BASE, layer]).numpy() for one in crossed]
        changes = [
            [basis @ (basis.T @ move) for basis in bases[key]]
            for move, key in zip(moves, left_out, strict=True)
        ]
        found = does_task([_alone(one.pair, one.pair.base) for one in crossed], changes, steer)
        fields |= {"ranks": ranks, "projected": found.reshape(len(crossed), len(ranks), 2)}
    return fields


def _alone(pair: Prepared, prompt: Encoded) -> Prepared:
    """One prompt, to be read for a pair's answers."""
    return replace(pair, prompts=(prompt,), spans=({LAST: find_span(LAST, LAST, prompt)},), opening=None)


def _random_like(vector: Vector, rng: np.random.Generator) -> Vector:
    """A random vector of the same length."""
    drawn = rng.standard_normal(len(vector))
    return drawn * np.linalg.norm(vector) / np.linalg.norm(drawn)


def _leading(crossed: Sequence[Crossed], layer: int) -> Rows:
    """The directions in which the pairs' instructions move the residual, the largest first. Nothing is centred."""
    if not crossed:
        return np.empty((0, 0))
    differences = np.array([one.difference[layer] for one in crossed])
    return np.linalg.svd(differences, full_matrices=False)[2][: np.linalg.matrix_rank(differences)]


def _bases(
    rows: Rows, ranks: Sequence[int], rng: np.random.Generator
) -> list[Float[np.ndarray, "d_model rank"]]:
    """For each rank, an orthonormal basis of so many first rows, and then a random one of as many dimensions."""
    units = rows / np.linalg.norm(rows, axis=1, keepdims=True)
    spanned = [orth(units[:rank].T, rcond=1e-6) for rank in ranks]
    drawn = np.linalg.qr(rng.standard_normal(spanned[-1].shape))[0]
    return [basis for one in spanned for basis in (one, drawn[:, : one.shape[1]])]
