"""Check what `explore` is given. The widget's libraries are an extra, so they are imported last."""

from __future__ import annotations

import os
from importlib.util import find_spec
from typing import TYPE_CHECKING

from instrlens.analyses import aligned
from instrlens.datasets import ContrastPair
from instrlens.engine import Model, adapter_of, as_lens
from instrlens.errors import InputError, check_count
from instrlens.experiment import Align
from instrlens.explorer.code import source_of
from instrlens.explorer.scene import Scene
from instrlens.prompts import PromptLike, check_fits
from instrlens.steering import Method

if TYPE_CHECKING:
    from instrlens.explorer.widget import Explorer


def explore(
    model: Model,
    prompt: PromptLike | ContrastPair,
    *,
    steer: Method | str | os.PathLike[str] | None = None,
    max_new_tokens: int = 48,
    align: Align | None = None,
    chat: bool | None = None,
) -> Explorer:
    """A widget in which you mark a span, boost it, and watch the greedy reply change.

    Args:
        model: The model that answers.
        prompt: One prompt in any form, whose instruction need not be marked. For a contrast pair, the base
            is answered, and the pair's patch map is shown too.
        steer: The method to begin with, or the file that holds it. None is a boost of 2 on every head.
        max_new_tokens: The longest reply.
        align: "pad" maps a pair whose instructions differ in length, as in `find_onset`.
        chat: Whether to use the chat template. None uses it if there is one.

    Returns:
        The widget, which is already at work. It shows as the last line of a cell.

    Raises:
        InputError: The prompt is malformed or too long, the pair can't be patched, or the extra `widget` is
            not installed.

    Examples:
        >>> view = il.explore(model, "[INSTR]Answer in French.[/INSTR] What is a cat?")
    """
    if find_spec("anywidget") is None:
        raise InputError(
            "il.explore needs anywidget. In your clone of instrlens, run: pip install '.[widget]'"
        )
    check_count("max_new_tokens", max_new_tokens)
    if not isinstance(steer, Method | str | os.PathLike | None):
        raise InputError(f"steer must be a method, such as il.InstABoost(2.0), or its file, not {steer!r}.")
    lens = as_lens(model)
    encoder = adapter_of(lens).encoder(chat)
    ready = None
    if isinstance(prompt, ContrastPair):
        ready = aligned(encoder, prompt, align)
        encoded = encoder(prompt.base)
    elif align is not None:
        raise InputError("align applies to a contrast pair. Leave it out for one prompt.")
    else:
        encoded = encoder(prompt)
    check_fits(len(encoded.tokens), lens.n_ctx, new=max_new_tokens)

    from instrlens.explorer.widget import Explorer

    return Explorer(Scene(lens, source_of(prompt), encoded, ready, max_new_tokens, align, chat), steer)
