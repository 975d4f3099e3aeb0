"""What one widget is about, and what its user has chosen."""

from dataclasses import dataclass, replace

from instrlens.datasets import ContrastPair
from instrlens.engine import Lens, Model
from instrlens.experiment import Align, Prepared
from instrlens.prompts import INSTRUCTION, Encoded, PromptLike, SpanMask
from instrlens.scoring import Check, Rule
from instrlens.steering import InstABoost, Method

SHOWN_TOKENS = 48


@dataclass(frozen=True)
class Scene:
    """The checked arguments of `explore`, and what it made of them.

    Attributes:
        given: The prompt as it came. One with a check is made a pair.
        prompt: The prompt that is answered.
        pair: The aligned pair, if one with answers was given.
        rule: The pair of a rule, if a check was given.
    """

    model: Model
    given: PromptLike | ContrastPair
    steer: Method | None
    check: Rule | Check | None
    max_new_tokens: int | None
    align: Align | None
    chat: bool | None
    lens: Lens
    prompt: Encoded
    pair: Prepared | None
    rule: Prepared | None

    @property
    def shown_tokens(self) -> int:
        """The most tokens of the unsteered and the steered reply."""
        return self.max_new_tokens or SHOWN_TOKENS


@dataclass(frozen=True)
class Choices:
    """The state of the controls, as the page sends it.

    Attributes:
        marked: The positions of the span.
        heads: The `[layer, head]` pairs that are picked. With none, every head is boosted.
        file: The saved method that stands in for the boost, if any.
        uses_given: The method that was passed to `explore` stands in for it.
        cell: The `[layer, position]` of the patch map that was clicked.
        layer: The layer at which the rule is patched, in the reply that is shown.
        revision: How many changes there have been.
        loads: How many times a file was asked for. The same file may have been saved again.
    """

    marked: list[int]
    bias: float
    heads: list[list[int]]
    file: str = ""
    uses_given: bool = False
    cell: list[int] | None = None
    layer: int = 0
    revision: int = 0
    loads: int = 0

    def prompt(self, scene: Scene) -> Encoded:
        """The prompt, with the marked tokens as its instruction."""
        spans = {name: span for name, span in scene.prompt.spans.items() if name != INSTRUCTION}
        if self.marked:
            spans[INSTRUCTION] = SpanMask.from_indices(self.marked, len(scene.prompt.tokens))
        return replace(scene.prompt, spans=spans)

    def boost(self, lens: Lens) -> InstABoost:
        """The method that the slider and the picked heads stand for."""
        heads = sorted({(layer, head) for layer, head in self.heads})
        layers = sorted({layer for layer, _ in heads})
        if len(heads) in (0, len(lens.attention_layers) * lens.n_heads):
            return InstABoost(float(self.bias))
        if len(heads) == len(layers) * lens.n_heads:
            return InstABoost(float(self.bias), layers=layers)
        return InstABoost(float(self.bias), heads=heads)
