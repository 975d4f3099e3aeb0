"""Check what `explore` is given. The widget's libraries are an extra, so they are imported last."""

from __future__ import annotations

import copy
import os
from importlib.util import find_spec
from typing import TYPE_CHECKING

from instrlens.analyses import aligned
from instrlens.datasets import ContrastPair
from instrlens.engine import Model, adapter_of, as_lens
from instrlens.errors import InputError, check_count
from instrlens.experiment import Align
from instrlens.explorer.code import source_of
from instrlens.explorer.scene import SHOWN_TOKENS, Scene
from instrlens.prompts import (
    INSTRUCTION,
    SYSTEM_ROLES,
    Chat,
    Encoded,
    PromptLike,
    check_fits,
    to_turns,
    without_rule,
)
from instrlens.scoring import Check, Rule, Scorer
from instrlens.steering import Method

if TYPE_CHECKING:
    from instrlens.explorer.widget import Explorer


def explore(
    model: Model,
    prompt: PromptLike | ContrastPair,
    *,
    steer: Method | str | os.PathLike[str] | None = None,
    check: Rule | Check | None = None,
    max_new_tokens: int | None = None,
    align: Align | None = None,
    chat: bool | None = None,
) -> Explorer:
    """A widget in which you mark a span, boost it, and watch the greedy reply change.

    Args:
        model: The model that answers.
        prompt: One prompt in any form, whose instruction need not be marked. For a contrast pair, the base
            is answered, and the pair's patch map is shown too.
        steer: The method to begin with, or the file that holds it. None is a boost of 2 on every head.
        check: An `il.Rule`, or its check alone. The widget then also shows the reply with
            the rule patched out at each layer. The prompt's rule must be in its system turn, or else give a pair.
        max_new_tokens: The longest reply. None shows 48 tokens, and reads the replies that a check judges to their end.
        align: "pad" maps a pair whose instructions differ in length, as in `find_onset`.
        chat: Whether to use the chat template. None uses it if there is one.

    Returns:
        The widget, which is already at work. It shows as the last line of a cell.

    Raises:
        InputError: The prompt or the check is malformed, the prompt is too long, the pair can't be patched, or
            the extra `widget` is not installed.

    Examples:
        >>> view = il.explore(model, "[INSTR]Answer in French.[/INSTR] What is a cat?")
    """
    if find_spec("anywidget") is None:
        raise InputError("il.explore needs anywidget. Run: pip install 'anywidget>=0.9.18'")
    shown = SHOWN_TOKENS if max_new_tokens is None else max_new_tokens
    check_count("max_new_tokens", shown)
    if not isinstance(steer, Method | str | os.PathLike | None):
        raise InputError(f"steer must be a method, such as il.InstABoost(2.0), or its file, not {steer!r}.")
    lens = as_lens(model)
    encoder = adapter_of(lens).encoder(chat)
    if check is not None:
        Scorer.of(check)
        prompt = prompt if isinstance(prompt, ContrastPair) else _against_no_rule(prompt)
    if isinstance(prompt, ContrastPair):
        encoded = encoder(prompt.base)
        ready = aligned(encoder, prompt, align, judged=check is not None)
    elif align is None:
        encoded = encoder(prompt)
        ready = None
    else:
        raise InputError("align applies to a contrast pair. Leave it out for one prompt.")
    pair, rule = (ready, None) if check is None else (None, ready)
    check_fits(len(encoded.tokens), lens.n_ctx, new=shown)

    from instrlens.explorer.widget import Explorer

    # The user may go on with their messages.
    given = copy.deepcopy(prompt) if source_of(prompt) else prompt
    method = steer if isinstance(steer, Method) else None
    scene = Scene(model, given, method, check, max_new_tokens, align, chat, lens, encoded, pair, rule)
    return Explorer(scene, steer)


def _against_no_rule(prompt: PromptLike) -> ContrastPair:
    """A prompt, and the same with its instruction taken out."""
    turns = [] if isinstance(prompt, Encoded) else to_turns(prompt)
    rules = [(turn, mark) for turn in turns for mark in turn.marks if mark.name == INSTRUCTION]
    if len(rules) != 1 or rules[0][0].role not in SYSTEM_ROLES:
        raise InputError(
            "With check=, the prompt must have one instruction, in its system turn. Or give a pair, such as "
            "il.datasets.from_rule(rule, [request])[0]."
        )
    [(system, mark)] = rules
    messages = [{"role": turn.role, "content": turn.text, **turn.extra} for turn in turns]
    chat = Chat(messages, instruction=system.text[mark.start : mark.end])
    return ContrastPair(chat, Chat(without_rule(chat), instruction=""))
