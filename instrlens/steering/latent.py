"""Methods that move the residual stream along a direction fitted from examples."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import ClassVar

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor
from typing_extensions import Self

from instrlens.engine import Constant, Edits, Model, Place, adapter_of
from instrlens.errors import InputError, check_count, check_finite
from instrlens.models import Adapter
from instrlens.prompts import PromptLike
from instrlens.steering.method import Method, SpansByRow
from instrlens.steering.reading import Resid, last_residuals

Points = Float[np.ndarray, "example d_model"]
Direction = Float[np.ndarray, " d_model"]


@dataclass(frozen=True, eq=False, repr=False)
class LatentMethod(Method):
    """Add `strength * vector` to every layer's output at every position.

    Use this class for a vector that you already have. A subclass's `fit` finds a unit vector from examples.

    Attributes:
        vector: The direction in the residual stream, [d_model].
        strength: The multiple of `vector` to add. 0 changes nothing, and a negative one steers away.
        layer: The layer whose incoming residual the vector was fitted on.
        model: The name of the model that it was fitted on.

    Raises:
        InputError: `vector` is not a finite one-dimensional tensor, or `strength` is not a finite number.

    Examples:
        >>> il.generate(model, prompt, steer=il.LatentMethod(vector, strength=0.5))
    """

    vector: Float[Tensor, " d_model"]
    strength: float = 1.0
    _: KW_ONLY
    layer: int | None = None
    model: str | None = None

    _tensor_field = "vector"
    _sign: ClassVar[int] = 1  # Toward the positive examples (1), away from them (-1), or left as drawn (0).

    def __post_init__(self) -> None:
        check_finite("strength", self.strength)
        if not isinstance(self.vector, Tensor) or self.vector.ndim != 1 or not self.vector.isfinite().all():
            raise InputError(
                f"vector must be a finite tensor [d_model]. To fit one, call {type(self).__name__}.fit."
            )
        object.__setattr__(self, "vector", self.vector.detach().to("cpu", torch.float32, copy=True))

    @classmethod
    def fit(
        cls,
        model: Model,
        positive: Sequence[PromptLike],
        negative: Sequence[PromptLike],
        *,
        layer: int | None = None,
        strength: float = 1.0,
        chat: bool | None = None,
        seed: int = 0,
    ) -> Self:
        """Fit a direction on the residual that enters `layer`, at each example's last token.

        Args:
            model: The model to steer.
            positive: Prompts, in any form, that show the behaviour to steer toward.
            negative: Prompts that don't show it. `PCDiff` pairs them with `positive` in order.
            layer: Where to read the residual. None is the middle layer. The method acts on every layer all the same.
            strength: The multiple of the unit vector to add. For `Projection`, the share of the component to remove.
            chat: Whether to use the chat template. None uses it if there is one.
            seed: Draws the direction of `Random`. The other directions don't depend on it.

        Returns:
            A method of this class, with a unit vector.

        Raises:
            InputError: An option or a prompt is malformed, the examples give no direction, or the class is
                `LatentMethod` itself.
            ModelError: The model is unsupported, memory runs out, or its logits are not finite.

        Examples:
            >>> method = il.DiffMean.fit(model, ["I love it.", "What a joy."], ["I hate it.", "What a pain."], layer=6)
        """
        adapter = adapter_of(model)
        [layer] = adapter.checked_layers([adapter.n_layers // 2 if layer is None else layer])
        found = [last_residuals(model, examples, [layer], chat=chat)[0] for examples in (positive, negative)]
        fitted = cls.from_activations(found[0], found[1], seed=seed)
        return cls(fitted.vector, strength, layer=layer, model=adapter.name)

    @classmethod
    def from_activations(
        cls,
        positive: Float[Tensor, "positive d_model"],
        negative: Float[Tensor, "negative d_model"],
        *,
        strength: float = 1.0,
        seed: int = 0,
    ) -> Self:
        """Fit a direction on residuals that you already have.

        Args:
            positive: A residual for each example that shows the behaviour to steer toward, [example, d_model].
            negative: The same for examples that don't show it. `PCDiff` pairs them with `positive` in order.
            strength: The multiple of the unit vector to add. For `Projection`, the share of the component to remove.
            seed: Draws the direction of `Random`. The other directions don't depend on it.

        Returns:
            A method of this class, with a unit vector. Its `layer` and `model` are None.

        Raises:
            InputError: An option is malformed, the tensors are empty, mismatched or not finite, they give no
                direction, or the class is `LatentMethod` itself.

        Examples:
            >>> il.DiffMean.from_activations(torch.randn(16, 768) + 1, torch.randn(16, 768), strength=0.5)
        """
        check_count("seed", seed, minimum=0)
        pos, neg = (
            torch.as_tensor(points).detach().cpu().double().numpy() for points in (positive, negative)
        )
        if pos.ndim != 2 or pos.shape[1:] != neg.shape[1:] or not (pos.size and neg.size):
            raise InputError(
                f"Give two non-empty [example, d_model] tensors, not {pos.shape} and {neg.shape}."
            )
        if not (np.isfinite(pos).all() and np.isfinite(neg).all()):
            raise InputError("The activations hold NaN or infinity. Compute them in float32.")
        gap = pos.mean(axis=0) - neg.mean(axis=0)
        if cls._sign and np.linalg.norm(gap) <= 1e-6 * np.linalg.norm(pos.mean(axis=0)):
            raise InputError(
                "The positive and negative examples have one mean. Use a later layer or other examples."
            )
        vector = cls._direction(pos, neg, seed)
        turn = -1 if cls._sign * (vector @ gap) < 0 else 1
        return cls(torch.from_numpy(turn * vector / np.linalg.norm(vector)), strength)

    @staticmethod
    def _direction(positive: Points, negative: Points, seed: int) -> Direction:
        """The direction, of any length and sign."""
        raise InputError(
            "LatentMethod takes a vector that you already have. To fit one, use il.DiffMean or its like."
        )

    def _move(self, resid: Resid, vector: Float[Tensor, " d_model"]) -> Resid:
        return resid + (self.strength * vector).to(resid)

    def _vector_for(self, model: Adapter) -> Constant:
        if len(self.vector) != model.d_model:
            raise InputError(
                f"This vector has {len(self.vector)} dimensions and {model.name} has {model.d_model}. "
                "Fit it on this model."
            )
        return Constant(self.vector)

    def _edits(self, model: Adapter, rows: SpansByRow) -> Edits:
        vector = self._vector_for(model)

        def edit(resid: Resid, _place: Place) -> Resid:
            return self._move(resid, vector.on(resid.device))

        return Edits.at("resid_post", range(model.n_layers), edit)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(strength={self.strength}, layer={self.layer})"


def _first_component(points: Points, rounding: float = 0.0) -> Direction:
    """The first principal axis of the points at unit length. Centring would remove the shift that they share.

    A point no longer than `rounding` has no direction, and scaling it would only magnify noise.
    """
    lengths = np.linalg.norm(points, axis=1)
    kept = lengths > rounding
    if not kept.any():
        raise InputError("Every example is zero, so there is no principal component. Use other examples.")
    if not kept.all():
        warnings.warn(
            f"The principal component leaves out {(~kept).sum()} of {len(points)} examples that have no "
            f"direction, such as a pair whose sides are the same. The first is at index {kept.argmin()}.",
            stacklevel=4,
        )
    return np.linalg.svd(points[kept] / lengths[kept, None], full_matrices=False)[2][0]


class Random(LatentMethod):
    """A Gaussian direction from `seed`: the control for the other latent methods.

    Examples:
        >>> il.generate(model, prompt, steer=il.Random.fit(model, positive, negative, strength=0.5, seed=1))
    """

    _sign = 0

    @staticmethod
    def _direction(positive: Points, negative: Points, seed: int) -> Direction:
        return np.random.default_rng(seed).standard_normal((positive.shape[1],))


class DiffMean(LatentMethod):
    """The positive examples' mean minus the negative examples'.

    Examples:
        >>> il.generate(model, prompt, steer=il.DiffMean.fit(model, positive, negative, strength=0.5))
    """

    @staticmethod
    def _direction(positive: Points, negative: Points, seed: int) -> Direction:
        return np.asarray(positive.mean(axis=0) - negative.mean(axis=0))


class Linear(LatentMethod):
    """The weights of a logistic regression that tells the two sets apart.

    Examples:
        >>> il.generate(model, prompt, steer=il.Linear.fit(model, positive, negative, strength=0.5))
    """

    @staticmethod
    def _direction(positive: Points, negative: Points, seed: int) -> Direction:
        from sklearn.linear_model import LogisticRegression

        points = np.concatenate([positive, negative])
        labels = [1] * len(positive) + [0] * len(negative)
        regression = LogisticRegression(max_iter=5000, random_state=seed)
        return regression.fit(points - points.mean(axis=0), labels).coef_[0]


class PCAct(LatentMethod):
    """The first principal component of the positive examples, each at unit length and not centred.

    The negative examples only choose its sign.

    Examples:
        >>> il.generate(model, prompt, steer=il.PCAct.fit(model, positive, negative, strength=0.5))
    """

    @staticmethod
    def _direction(positive: Points, negative: Points, seed: int) -> Direction:
        return _first_component(positive)


class PCDiff(LatentMethod):
    """The first principal component of the differences between paired examples, each at unit length and not centred.

    It needs equally many positive and negative examples.

    Examples:
        >>> il.generate(model, prompt, steer=il.PCDiff.fit(model, positive, negative, strength=0.5))
    """

    @staticmethod
    def _direction(positive: Points, negative: Points, seed: int) -> Direction:
        if len(positive) != len(negative):
            raise InputError(
                f"PCDiff pairs its examples: give equally many, not {len(positive)} and {len(negative)}."
            )
        return _first_component(positive - negative, rounding=1e-6 * np.linalg.norm(positive, axis=1).mean())


class Projection(LatentMethod):
    """Remove the residual's component along the negative mean minus the positive. `strength` 1 removes it all.

    Examples:
        >>> il.generate(model, prompt, steer=il.Projection.fit(model, positive, negative))
    """

    _sign = -1
    _direction = staticmethod(DiffMean._direction)

    def _move(self, resid: Resid, vector: Float[Tensor, " d_model"]) -> Resid:
        vector = torch.nn.functional.normalize(vector, dim=0).to(resid)
        return resid - self.strength * (resid @ vector)[..., None] * vector


LATENT_METHODS = (Random, DiffMean, Linear, PCAct, PCDiff, Projection)
