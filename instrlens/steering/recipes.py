"""A built-in method as plain values, which name it in files, results and checkpoints."""

from dataclasses import fields, replace
from typing import Any

import torch

from instrlens.steering.attention import PASTA, InstABoost, SpotLight
from instrlens.steering.gate import Gated, ungated
from instrlens.steering.guidance import Guidance
from instrlens.steering.head_boost import HeadBoost
from instrlens.steering.latent import LATENT_METHODS, LatentMethod
from instrlens.steering.method import Method, parts_of

Recipe = list[dict[str, Any]]
"""Each part of a sum, with its "class" and its fields. A gate comes last, and is around all the others."""

# A recipe names a key of this table, so following one can't run other code.
BUILT_IN: dict[str, Any] = {
    kind.__name__: kind
    for kind in (InstABoost, SpotLight, PASTA, HeadBoost, Guidance, Gated, LatentMethod, *LATENT_METHODS)
}
TENSOR_FIELDS = {"HeadBoost": "bias"} | {kind.__name__: "vector" for kind in (LatentMethod, *LATENT_METHODS)}


def to_recipe(method: Method | None) -> Recipe | None:
    """Plain values that rebuild a method. None if it includes a user's own class, whose code we can't record."""
    parts: list[Any] = [] if method is None else list(parts_of(ungated(method)))
    parts += [method] if isinstance(method, Gated) else []
    if not all(type(part) in BUILT_IN.values() for part in parts):
        return None
    return [
        {"class": type(part).__name__}
        | {item.name: _plain(getattr(part, item.name)) for item in fields(part) if item.name != "method"}
        for part in parts
    ]


def _plain(value: Any) -> Any:
    if isinstance(value, tuple):
        return [_plain(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value


def from_recipe(recipe: Recipe) -> Method:
    """The method that `to_recipe` described."""
    values = dict(recipe[-1])
    name = values.pop("class")
    if name == "Gated":
        return Gated(from_recipe(recipe[:-1]), **values)
    if name in TENSOR_FIELDS:
        values[TENSOR_FIELDS[name]] = torch.as_tensor(values[TENSOR_FIELDS[name]])
    last = BUILT_IN[name](**values)
    return from_recipe(recipe[:-1]) + last if len(recipe) > 1 else last


def transferable(method: Method) -> Method:
    """The same method, with each of its tables free to steer any instruction."""
    if isinstance(method, Gated):
        return replace(method, method=transferable(method.method))
    parts = [part.transferable() if isinstance(part, HeadBoost) else part for part in parts_of(method)]
    return sum(parts[1:], parts[0])
