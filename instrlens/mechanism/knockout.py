"""The knockout onset of prompts that have no counterfactual."""

from dataclasses import asdict, dataclass
from typing import ClassVar

import numpy as np
import pandas as pd
from jaxtyping import Float
from plotly.graph_objects import Figure

from instrlens.engine import Edits, Model
from instrlens.engine.running import running
from instrlens.errors import check_count
from instrlens.mechanism.targets import Answers, Examples, check_hideable, read_targets, score_variants
from instrlens.onset import knockout
from instrlens.onset.figures import Line, Panel, curve_figure
from instrlens.onset.step import MIN_PAIRS, describe_shape, locate_onset
from instrlens.prompts import INSTRUCTION
from instrlens.results import Provenance, Result
from instrlens.results.intervals import mean_interval


@dataclass(frozen=True, eq=False, repr=False)
class KnockoutResult(Result):
    """How the answer's score changes when attention to the span is blocked from each layer upward.

    Attributes:
        layer: The last layer before the loss falls, or None with a `reason`.
        interval: Its bootstrap interval. None with fewer than five examples, when the step is not tested either.
        before: The mean loss up to and at the best step.
        after: The mean loss after it.
        reason: Why there is no onset. None if there is one.
        change: Each example's score with the span blocked from a layer upward, minus `clean`. A loss is negative.
        clean: Each example's score with nothing blocked.
        measure: What the score is: "log-probability" for prompts, or "logit difference" for contrast pairs.
        span: The name of the span that was blocked.
        seed: The seed of the bootstrap and of the test of the step.
        path: "fast", or "plain" if the plain hook loop computed it.
        provenance: The model and the library versions behind it.
        gradual: The first and last layers of a fall that is too slow to have an onset.

    Examples:
        >>> knockout = il.knockout_sweep(model, dataset)
        >>> knockout.layer, knockout.change.mean(axis=0)
    """

    format: ClassVar[str] = "instrlens.knockout"
    format_version: ClassVar[int] = 2

    layer: int | None
    interval: tuple[int, int] | None
    before: float | None
    after: float | None
    reason: str | None
    change: Float[np.ndarray, "example layer"]
    clean: Float[np.ndarray, " example"]
    measure: str
    span: str
    seed: int
    path: str
    provenance: Provenance
    gradual: tuple[int, int] | None = None

    @property
    def n_layers(self) -> int:
        """The model's depth."""
        return self.change.shape[1]

    def _finding(self) -> str:
        head = (
            f"Knockout of {self.span} on {self.provenance.model}, {len(self.clean)} examples\n"
            f"With nothing blocked, the answer's mean {self.measure} is {self.clean.mean():.2f}"
        )
        if self.clean.mean() < (np.log(0.1) if self.measure == "log-probability" else 0):
            head += ". The model seldom gives these answers, so a step may not show where it reads the span"
        if self.layer is None:
            return f"{head}\nNo onset: {self.reason}."
        sure = f"no interval from fewer than {MIN_PAIRS} examples"
        sure = sure if self.interval is None else "95% interval {} to {}".format(*self.interval)
        lines = [
            head,
            f"Onset: layer {self.layer} of {self.n_layers} ({sure})",
            f"The answer's {self.measure} loses {self.before:.2f} up to the onset, {self.after:.2f} after it",
        ]
        return "\n".join(lines + describe_shape(-self.change.mean(axis=0)))

    def to_frame(self) -> pd.DataFrame:
        """A row for each layer: the mean change and its interval over examples."""
        low, high = mean_interval(self.change, seed=self.seed)
        return pd.DataFrame(
            {"layer": range(self.n_layers), "change": self.change.mean(axis=0), "low": low, "high": high}
        )

    def plot(self) -> Figure:
        """The change by layer, with its band and the onset."""
        line = Line(self.change.mean(axis=0), mean_interval(self.change, seed=self.seed))
        panel = Panel({self.span: line}, self.layer, self.interval, len(self.clean), self.gradual)
        figure = curve_figure(
            panel, f"Knockout from each layer upward, {panel.n} examples", f"change in {self.measure}"
        )
        return figure.update_yaxes(range=None)


def knockout_sweep(
    model: Model,
    examples: Examples,
    answers: Answers = None,
    *,
    span: str = INSTRUCTION,
    chat: bool | None = None,
    seed: int = 0,
    fast: bool = True,
    memory_mb: float | None = None,
    progress: bool = True,
) -> KnockoutResult:
    """Block attention to `span` from each layer upward, and measure the change in the answer's score.

    Args:
        model: The model to read.
        examples: One prompt or many, which are scored by their answers' log-probability; or contrast pairs, which
            are scored by the right answer's logit minus the other's, as the mean of both prompts.
        answers: The prompts' answers, as `log_prob` takes continuations. Leave it out for contrast pairs.
        span: The name of the span to block.
        chat: Whether to use the chat template. None uses it if there is one.
        seed: For the bootstrap and the test of the step.
        fast: False runs the plain hook loop. So does a model on which the fast path can't be exact, with a warning.
        memory_mb: Working MiB to aim for, above the weights. None is 512, or a third of what a GPU has free.
        progress: Whether to show a progress bar once the run has taken two seconds.

    Returns:
        Each example's change by layer, and the onset, after which blocking the span costs less.

    Raises:
        InputError: An argument is malformed, or the span is missing from a prompt or holds its last token.
        ModelError: The model's attention can't be edited, memory runs out, or its logits are not finite.

    Examples:
        >>> il.knockout_sweep(model, "[INSTR]Answer in French.[/INSTR] Say hello.", "Bonjour").plot()
    """
    check_count("seed", seed, minimum=0)
    with running(model, fast=fast, memory_mb=memory_mb) as engine:
        targets = read_targets(engine, examples, answers, span, chat)
        check_hideable(targets)
        clean, blocked = score_variants(
            engine,
            targets,
            lambda spans: knockout.from_each_layer(engine.model, spans, Edits()),
            knockout.first_reader,
            progress,
        )
    change = blocked - clean[:, None]
    return KnockoutResult(
        **asdict(locate_onset(-change, seed=seed, allow_few=True)),
        change=change,
        clean=clean,
        measure=targets.measure,
        span=span,
        seed=int(seed),
        path=engine.path,
        provenance=engine.model.provenance(),
    )
