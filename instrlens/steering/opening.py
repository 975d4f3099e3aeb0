"""Make a built-in method again, from its recipe or its file."""

import json
import os
from dataclasses import replace
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor

from instrlens.errors import InputError
from instrlens.results import from_saved
from instrlens.steering.attention import PASTA, InstABoost, SpotLight
from instrlens.steering.fit_report import FitReport
from instrlens.steering.fitted import FittedMethod
from instrlens.steering.gate import Gated
from instrlens.steering.guidance import Guidance
from instrlens.steering.head_boost import HeadBoost
from instrlens.steering.kv_boost import KVBoost
from instrlens.steering.latent import LATENT_METHODS, LatentMethod
from instrlens.steering.method import Method, parts_of
from instrlens.steering.saving import LATENT, Recipe, read_file
from instrlens.steering.task_vector import TaskVector
from instrlens.steering.vsteer import VSteer

_ON_ATTENTION = (InstABoost, SpotLight, PASTA, VSteer, HeadBoost, KVBoost)
_ON_RESIDUALS = (LatentMethod, TaskVector, *LATENT_METHODS)
# A recipe names a key of this table, so following one can't run other code.
BUILT_IN: dict[str, Any] = {kind.__name__: kind for kind in (*_ON_ATTENTION, *_ON_RESIDUALS, Guidance, Gated)}


def tensor_field(name: str) -> str | None:
    """The field of a built-in class that holds its tensor, if it has one."""
    return BUILT_IN[name]._tensor_field if name in BUILT_IN else None


def from_recipe(recipe: Recipe) -> Method:
    """The method that `to_recipe` described."""
    values = dict(recipe[-1])
    name = values.pop("class")
    if name == "Gated":
        return Gated(from_recipe(recipe[:-1]), **values)
    if field := tensor_field(name):
        values[field] = torch.as_tensor(values[field])
    if "report" in values:
        values["report"] = from_saved(FitReport, values["report"], "The table's report")
    last = BUILT_IN[name](**values)
    return from_recipe(recipe[:-1]) + last if len(recipe) > 1 else last


def transferable(method: Method) -> Method:
    """The same method, with each of its tables free to steer any instruction."""
    if isinstance(method, Gated):
        return replace(method, method=transferable(method.method))
    parts = [part.transferable() if isinstance(part, FittedMethod) else part for part in parts_of(method)]
    return sum(parts[1:], parts[0])


def load_method(path: str | os.PathLike[str]) -> Method:
    """Open a saved method.

    Args:
        path: A file written by a method's `save`.

    Returns:
        The method or sum of methods that was saved, with its class and settings.

    Raises:
        InputError: The file is missing, damaged, of another kind, or from a later version.

    Examples:
        >>> boost = il.load_method("rule.safetensors")
    """
    try:
        header, tensors = read_file(path)
        if tensors is not None:
            recipe = _read_recipe(header, tensors)
            if all(part["class"] in BUILT_IN for part in recipe):
                return from_recipe(recipe)
    except (OSError, LookupError, TypeError, ValueError, RecursionError, SafetensorError) as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise InputError(f"Can't open {path} ({reason}). Give a file from a method's save().") from error
    kind = f"{header['format']} version {header['format_version']}"
    raise InputError(f"{path} is {kind}, which this version can't read. Upgrade instrlens.")


def _read_recipe(header: dict[str, str], tensors: dict[str, Tensor]) -> Recipe:
    if header["format"] == LATENT:
        settings = json.loads(header["settings"])
        values = {key: settings[key] for key in ("strength", "layer", "model")}
        return [{"class": header["method"], "vector": tensors["vector"], **values}]
    recipe = json.loads(header["parts"])
    for at, part in enumerate(recipe):
        if field := tensor_field(part["class"]):
            part[field] = tensors[f"{at}.{field}"]
    return recipe
