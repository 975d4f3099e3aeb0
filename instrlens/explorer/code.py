"""The Python that gives what a widget shows."""

import ast
from collections.abc import Sequence
from dataclasses import fields
from itertools import count, groupby
from typing import Any

from instrlens.datasets import ContrastPair
from instrlens.explorer.scene import Choices, Scene
from instrlens.prompts import INSTRUCTION, Chat, Prompt


def code_for(scene: Scene, choices: Choices, namespace: dict[str, Any] | None, *, is_steered: bool) -> str:
    """Lines that give the replies and print them. They run in the notebook whose variables are `namespace`."""
    borrowed = []

    def refer(value: Any, role: str) -> str:
        """An expression for an argument, or else a name for it."""
        if source := source_of(value):
            return source
        borrowed.append(role if namespace is None else _name_in(namespace, value, role))
        return borrowed[-1]

    model = refer(scene.model, "model")
    chat = "" if scene.chat is None else f", chat={scene.chat}"
    if isinstance(scene.given, ContrastPair):
        lines = [f"pair = {refer(scene.given, 'pair')}", f"prompt = il.encode({model}, pair.base{chat})"]
    else:
        lines = [f"prompt = il.encode({model}, {refer(scene.given, 'prompt')}{chat})"]
    if choices.marked and choices.prompt(scene).spans[INSTRUCTION] != scene.prompt.spans.get(INSTRUCTION):
        span = f"il.SpanMask.from_indices({_positions(choices.marked)}, length={len(scene.prompt.tokens)})"
        lines.append(f"prompt = prompt.with_spans(instruction={span})")
    if not is_steered:
        lines.append("steer = None")
    elif choices.uses_given:
        lines.append(f"steer = {refer(scene.steer, 'steer')}")
    elif choices.file:
        lines.append(f"steer = il.load_method({choices.file!r})")
    else:
        lines.append(f"steer = il.{choices.boost(scene.lens)!r}")
    limit = f"max_new_tokens={scene.shown_tokens}"
    lines += [
        f"[unsteered] = il.generate({model}, prompt, {limit})",
        f"[steered] = il.generate({model}, prompt, steer=steer, {limit})",
    ]
    if choices.marked:
        lines.append(f"attention = il.attention_mass({model}, prompt, {limit})  # Unsteered, or pass steer=.")
    align = "" if scene.align is None else f", align={scene.align!r}"
    if scene.pair is not None:
        lines.append(f"patches = il.patch_map({model}, pair{align}{chat})")
    if scene.rule is not None:
        check = refer(scene.check, "check")
        judged = "" if scene.max_new_tokens is None else f", {limit}"
        lines.append(f"by_layer = il.find_onset({model}, pair, check={check}{judged}{align}{chat}).replies()")
    lines += ['print("Unsteered:", unsteered.text)', 'print("Steered:", steered.text)']
    lines = [line for line in lines if line not in ("pair = pair", "steer = steer")]
    return "\n".join(
        ["import instrlens as il", "", f"# As passed to il.explore: {', '.join(borrowed)}", *lines]
    )


def _name_in(namespace: dict[str, Any], value: Any, role: str) -> str:
    """The notebook's name for a value. One that has none is given one."""
    # The code itself assigns these, so on a second run they would hold something else.
    assigned = ("prompt", "steer")
    for name, found in list(namespace.items()):
        if found is value and name not in assigned and not name.startswith("_"):
            return name
    numbered = (f"explored_{role}_{number}" for number in count(1))
    name = next(name for name in numbered if name not in namespace)
    namespace[name] = value
    return name


def source_of(value: Any) -> str | None:
    """An expression for a prompt or a pair. None for all else, or if it holds something such as tokens."""
    if type(value) in (Prompt, Chat, ContrastPair):
        parts = {
            item.name: source_of(getattr(value, item.name))
            for item in fields(value)
            if item.compare and getattr(value, item.name) != item.default
        }
        listed = ", ".join(f"{name}={part}" for name, part in parts.items())
        return None if None in parts.values() else f"il.{type(value).__name__}({listed})"
    if not isinstance(value, str | list | tuple | dict | int | float | None):
        return None
    try:
        ast.literal_eval(repr(value))
    except (ValueError, SyntaxError):
        return None
    return repr(value)


def _positions(positions: Sequence[int]) -> str:
    """Runs of positions, as ranges."""
    ranges = []
    for _, run in groupby(enumerate(sorted(positions)), key=lambda item: item[1] - item[0]):
        found = [position for _, position in run]
        ranges.append(f"range({found[0]}, {found[-1] + 1})")
    return ranges[0] if len(ranges) == 1 else f"[{', '.join(f'*{one}' for one in ranges)}]"
