"""What an onset analysis measures, checked before any work is done."""

import numbers
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from instrlens.errors import InputError, check_choice
from instrlens.experiment import SCORINGS, Intervention, Knockout, Patch, Span, check_alignment, check_span

OnsetMethod = Literal["patching", "knockout"]

DEFAULT_SPANS = {"patching": ("keyword", "content_control", "answer_bottleneck"), "knockout": ("keyword",)}
SEARCH = "search"


@dataclass(frozen=True)
class Plan:
    """The options of `find_onset` that decide each pair's outcome."""

    spans: dict[str, Span]
    layers: list[int] | str | None
    scoring: str
    direction: str
    method: str
    align: str | None
    chat: bool | None

    @classmethod
    def checked(cls, check: object = None, **given: Any) -> "Plan":
        """A plan from its fields as a user gave them. Under a `check`, the default span is the instruction alone."""
        plan = cls(**given)
        check_choice("method", plan.method, DEFAULT_SPANS)
        check_choice("scoring", plan.scoring, SCORINGS)
        check_alignment(plan.align, plan.direction)
        if (plan.method, plan.align) == ("knockout", "end"):
            raise InputError(
                "A knockout needs no lining up. For prompts of unequal length, call knockout_sweep."
            )
        if plan.chat not in (None, True, False):
            raise InputError(f"chat must be True, False or None, not {plan.chat!r}.")
        spans = default_spans(plan.method, check) if plan.spans is None else plan.spans
        return replace(plan, spans=_span_rules(spans), layers=_layers(plan.layers))

    def interventions(self, layers: Sequence[int], n_layers: int) -> list[Intervention]:
        """What is done to each span, at each of some layers."""
        if self.method == "patching":
            return [Patch(span, layer) for span in self.spans for layer in layers]
        return [Knockout(span, range(layer, n_layers)) for span in self.spans for layer in layers]


def check_rule_plan(plan: Plan) -> None:
    """Refuse the options that have no meaning under a check."""
    if plan.method != "patching":
        raise InputError("For the knockout of a rule, call knockout_sweep(model, pairs, check=...).")
    if plan.spans != {"keyword": "keyword"}:
        raise InputError("Under a check the instruction is patched, and no other span. Leave out spans.")
    if plan.layers == SEARCH:
        raise InputError(
            "A search looks for one step, and a rule may have several. Give layers as a list, or none."
        )
    if plan.scoring != "argmax":
        raise InputError("The check decides what a right reply is. Leave out scoring.")


def default_spans(method: str, check: object) -> tuple[str, ...]:
    """What is measured if no span is named. Under a check, that is the instruction alone."""
    return DEFAULT_SPANS[method] if check is None else ("keyword",)


def _layers(layers: Any) -> list[int] | str | None:
    if layers is None or (isinstance(layers, str) and layers == SEARCH):
        return layers
    chosen = list(layers) if isinstance(layers, Iterable) else [layers]
    if not chosen or not all(
        isinstance(at, numbers.Integral) and not isinstance(at, bool) and int(at) >= 0 for at in chosen
    ):
        raise InputError(
            f'layers must be layer numbers from 0, such as range(0, 32, 4), or "search"; not {layers!r:.80}.'
        )
    return sorted(set(map(int, chosen)))


def _span_rules(spans: Sequence[str] | Mapping[str, Span]) -> dict[str, Span]:
    names = [spans] if isinstance(spans, str) else spans
    are_names = isinstance(names, Sequence | Mapping) and all(isinstance(name, str) for name in names)
    if not are_names or not names:
        raise InputError("spans must be a list of names, or a mapping from names to functions of the prompt.")
    rules: dict[str, Span] = {name: spans[name] if isinstance(spans, Mapping) else name for name in names}
    for rule in rules.values():
        check_span(rule)
    return rules
