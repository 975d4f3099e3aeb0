"""Compute what the widget shows, as plain values. Nothing here knows of the page."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from itertools import zip_longest
from typing import Any

import numpy as np
from jaxtyping import Float

from instrlens.analyses import PatchMap, cell_logits, map_of
from instrlens.engine import running
from instrlens.explorer.layer_panel import replies_by_layer
from instrlens.explorer.scene import Scene
from instrlens.models import hooks_state, weights_state
from instrlens.prompts import INSTRUCTION, Encoded, reply_pieces
from instrlens.steering import Decoding, Draft, Generation, Method, attention_mass, write

UNSTEERED = "unsteered"
STEERED = "steered"
TOP = 5
TOP_TITLES = {
    "base": "Next token: base",
    "patched": "Next token: patched here",
    "source": "Next token: source",
    "lens": "Logit lens: the source's residual here",
}

Show = Callable[[str, Any], None]
"""Takes the name of a part of the widget, and its new contents."""


@dataclass
class Work:
    """Brings one widget up to date. Whatever a change doesn't touch is kept, and is not computed again."""

    scene: Scene
    show: Show
    prompt: Encoded
    method: Method | None = None
    answers: dict[str, Generation] = field(default_factory=dict)
    masses: dict[str, Float[np.ndarray, "layer head token"]] = field(default_factory=dict)
    patches: PatchMap | None = None
    has_layers: bool = False
    cell: Sequence[int] | None = None
    model_state: object = None
    warnings: list[str] = field(default_factory=list)

    def update(self, prompt: Encoded, method: Method | None, cell: Sequence[int] | None) -> None:
        """Compute what is missing for these choices. It may be cancelled at any point."""
        self._check_model()
        self._forget(prompt, method)
        self._show_cell(cell)
        self._answer()
        self._attend()
        if self.scene.pair is not None and self.patches is None:
            self.patches = map_of(self.scene.lens, self.scene.pair, self._warn, progress=False)
            self.show("patches", _patch_view(self.patches))
        if self.scene.rule is not None and not self.has_layers:
            self.show("layers", replies_by_layer(self.scene, self.scene.rule))
            self.has_layers = True

    def _warn(self, message: str) -> None:
        if message not in self.warnings:
            self.warnings.append(message)

    def _check_model(self) -> None:
        """Begin again if the model's weights or hooks have changed."""
        with running(self.scene.lens) as engine:
            state = weights_state(engine.model), hooks_state(engine.model)
        if state == self.model_state:
            return
        self.model_state = state
        self.patches = None
        self.has_layers = False
        self.cell = None
        self.answers = {}
        self.masses = {}
        self.warnings = []
        if engine.fallback:
            self._warn(f"Taking the slower, plain path: {engine.fallback}.")
        if self.scene.pair is not None and len(self.scene.pair.base.tokens) != len(self.prompt.tokens):
            self._warn(
                "The patch map and its positions are the padded base's. The replies are the unpadded one's."
            )

    def _forget(self, prompt: Encoded, method: Method | None) -> None:
        has_moved = dict(prompt.spans) != dict(self.prompt.spans)
        if has_moved:
            self.masses.clear()
            self.show("heads", None)
        if has_moved or method is not self.method:
            self.answers.pop(STEERED, None)
            self.masses.pop(STEERED, None)
        self.prompt = prompt
        self.method = method
        self._show_replies({})

    @property
    def _columns(self) -> dict[str, Method | None]:
        return {UNSTEERED: None} if self.method is None else {UNSTEERED: None, STEERED: self.method}

    def _answer(self) -> None:
        """Write the missing replies, a token of each in turn."""
        missing = {name: method for name, method in self._columns.items() if name not in self.answers}
        drafts = {name: Draft(self.prompt, self.scene.shown_tokens) for name in missing}
        with running(self.scene.lens) as engine:
            writers = [write(engine, [drafts[name]], Decoding.of(method)) for name, method in missing.items()]
            for _ in zip_longest(*writers):
                self.answers |= {name: draft.answer for name, draft in drafts.items() if draft.answer}
                self._show_replies(drafts)

    def _attend(self) -> None:
        for name, method in self._columns.items():
            tokens = self.answers[name].tokens
            if name not in self.masses and INSTRUCTION in self.prompt.spans and len(tokens):
                steer = Decoding.of(method).steer  # A gate or guidance chooses tokens, and changes no score.
                found = attention_mass(self.scene.lens, self.prompt, steer=steer, continuation=tokens)
                self.masses[name] = found.mass
                self._show_replies({})
                if name == UNSTEERED:
                    self.show("heads", np.nan_to_num(found.mass.mean(axis=2)).T.tolist())

    def _show_replies(self, drafts: dict[str, Draft]) -> None:
        replies = {}
        for name in self._columns:
            answer = self.answers.get(name)
            mass = self.masses.get(name)
            tokens = answer.tokens.tolist() if answer else drafts[name].new if name in drafts else []
            replies[name] = {
                "pieces": reply_pieces(self.prompt, tokens, is_whole=answer is not None),
                "mass": None if mass is None else np.nanmean(mass, axis=(0, 1)).tolist(),
                "notes": _notes(replace(answer, prompt=self.prompt)) if answer else [],
            }
        self.show("replies", replies)

    def _show_cell(self, cell: Sequence[int] | None) -> None:
        if cell is None or cell == self.cell or self.scene.pair is None:
            return
        self.show("top", None)
        self.cell = None
        (layer, position) = cell
        readings = cell_logits(self.scene.lens, self.scene.pair, layer, position)
        tokenizer = self.scene.lens.tokenizer
        columns = {}
        for name, logits in readings.items():
            shares, ids = logits.float().softmax(dim=-1).topk(TOP)
            columns[name] = list(zip(tokenizer.batch_decode(ids[:, None]), shares.tolist(), strict=True))
        self.show("top", {"cell": cell, "columns": columns, "titles": TOP_TITLES})
        self.cell = cell


def _notes(answer: Generation) -> list[str]:
    notes = [f"⚠ {flag}" for flag in answer.flags]
    if answer.stop_reason == "length":
        notes.append(f"cut off at {len(answer.tokens)} tokens")
    if not answer.text.strip():
        notes.append("the reply is blank" if len(answer.tokens) else "the model ends its turn at once")
    return notes + ([f"the gate refused {answer.refused} tokens"] if answer.refused else [])


def _patch_view(patches: PatchMap) -> dict[str, Any]:
    """Rows are tokens from the first difference on. JSON has no NaN, so an undefined effect is None."""
    effect = patches.effect[:, patches.first :].T
    return {
        "effect": np.where(np.isfinite(effect), effect.round(4), None).tolist(),  # type: ignore[call-overload]
        "first": patches.first,
        "labels": patches.row_labels,
        "prompts": {"Base": patches.tokens, "Source": patches.source_tokens},
        "summary": patches.summary(),
    }
