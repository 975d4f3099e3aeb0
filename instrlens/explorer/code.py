"""The Python that gives what a widget shows."""

import ast
from collections.abc import Sequence
from dataclasses import fields
from itertools import groupby
from typing import Any

from instrlens.datasets import ContrastPair
from instrlens.explorer.scene import Choices, Scene
from instrlens.prompts import INSTRUCTION, Chat, Prompt


def code_for(scene: Scene, choices: Choices, *, is_steered: bool) -> str:
    """Lines that need only `model`, and any other argument of `explore` that can't be written out."""
    lines = list[str]()
    borrowed = ["model"]
    chat = "" if scene.chat is None else f", chat={scene.chat}"
    name = "prompt" if scene.pair is None else "pair"
    given = scene.source
    if given is None:
        borrowed.append(name)
    if scene.pair is None:
        lines.append(f"prompt = il.encode(model, {given or name}{chat})")
    else:
        lines += [f"pair = {given}"] if given else []
        lines.append(f"prompt = il.encode(model, pair.base{chat})")
    if choices.marked and choices.prompt(scene).spans[INSTRUCTION] != scene.prompt.spans.get(INSTRUCTION):
        span = f"il.SpanMask.from_indices({_positions(choices.marked)}, length={len(scene.prompt.tokens)})"
        lines.append(f"prompt = prompt.with_spans(instruction={span})")
    if not is_steered:
        lines.append("steer = None")
    elif choices.uses_given:
        borrowed.append("steer")
    elif choices.file:
        lines.append(f"steer = il.load_method({choices.file!r})")
    else:
        lines.append(f"steer = il.{choices.boost(scene.lens)!r}")
    limit = f"max_new_tokens={scene.max_new_tokens}"
    lines += [
        f"[unsteered] = il.generate(model, prompt, {limit})",
        f"[steered] = il.generate(model, prompt, steer=steer, {limit})",
    ]
    if choices.marked:
        lines.append(f"attention = il.attention_mass(model, prompt, {limit})  # Unsteered, or pass steer=.")
    if scene.pair is not None:
        align = "" if scene.align is None else f", align={scene.align!r}"
        lines.append(f"patches = il.patch_map(model, pair{align}{chat})")
    return "\n".join(
        ["import instrlens as il", "", f"# As passed to il.explore: {', '.join(borrowed)}", *lines]
    )


def source_of(value: Any) -> str | None:
    """An expression for a prompt or a pair. None if it holds something that has none, such as tokens."""
    if type(value) in (Prompt, Chat, ContrastPair):
        parts = {
            item.name: source_of(getattr(value, item.name))
            for item in fields(value)
            if item.compare and getattr(value, item.name) != item.default
        }
        listed = ", ".join(f"{name}={part}" for name, part in parts.items())
        return None if None in parts.values() else f"il.{type(value).__name__}({listed})"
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
