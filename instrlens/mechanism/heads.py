"""Reader heads: whose attention to the instruction matters to the answer."""

from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import torch
from jaxtyping import Float
from plotly.graph_objects import Figure
from torch import Tensor

from instrlens.engine import Edits, Model, Place, SpanRows
from instrlens.engine.edits import Scores, attention_pattern
from instrlens.engine.running import Engine, progress_bar, running
from instrlens.engine.walk import Variant
from instrlens.errors import InputError, check_count
from instrlens.mechanism.targets import (
    Answers,
    Examples,
    Target,
    check_hideable,
    read_targets,
    score_variants,
)
from instrlens.onset import knockout
from instrlens.prompts import INSTRUCTION, SpanMask
from instrlens.results import Provenance, Result
from instrlens.results.intervals import mean_interval
from instrlens.results.maps import add_rings, map_figure
from instrlens.steering.profiling import rank_heads


@dataclass(frozen=True, eq=False, repr=False)
class ReaderHeads(Result):
    """How much of the answer's score is lost when one head can't attend to the span.

    Attributes:
        estimate: From gradients, for every head.
        confirmed: From real knockouts, for the heads with the highest mean estimate. NaN elsewhere.
        measure: What the score is: "log-probability" for prompts, or "logit difference" for contrast pairs.
        span: The name of the span that was blocked.
        seed: The seed of the bootstrap.
        path: "fast", or "plain" if the plain hook loop computed it.
        provenance: The model and the library versions behind it.

    Examples:
        >>> readers = il.reader_heads(model, dataset)
        >>> readers.to_frame().head()
    """

    format: ClassVar[str] = "instrlens.reader_heads"

    estimate: Float[np.ndarray, "example layer head"]
    confirmed: Float[np.ndarray, "example layer head"]
    measure: str
    span: str
    seed: int
    path: str
    provenance: Provenance

    def top(self, k: int) -> list[tuple[int, int]]:
        """Choose the heads that matter most.

        The ranking is by real knockout if at least `k` heads were confirmed. Otherwise the estimate stands in for
        the heads that weren't.

        Args:
            k: How many heads to give.

        Returns:
            `(layer, head)` pairs, the largest mean loss first, as `heads=` takes them.

        Raises:
            InputError: `k` is not a whole number from 1 to the number of heads.

        Examples:
            >>> il.InstABoost(2.0, heads=il.reader_heads(model, dataset).top(5))
        """
        real = self.confirmed.mean(axis=0)
        check_count("k", k)
        enough = k <= np.isfinite(real).sum()
        return rank_heads(real if enough else np.where(np.isnan(real), self.estimate.mean(axis=0), real), k)

    def _finding(self) -> str:
        frame = self.to_frame()
        shown = (
            frame.head(5) if frame["confirmed"].isna().all() else frame.dropna(subset="confirmed").head(10)
        )
        return (
            f"Heads that read {self.span} on {self.provenance.model}, {len(self.estimate)} examples\n"
            f"Loss of {self.measure} when each is blocked, with 95% intervals:\n"
            + shown.to_string(index=False, float_format="{:.3f}".format, na_rep="-")
        )

    def to_frame(self) -> pd.DataFrame:
        """A row for each head, the most important first, with intervals over examples."""
        columns: dict[str, Any] = dict(
            zip(("layer", "head"), np.indices(self.estimate.shape[1:]), strict=True)
        )
        for name, values in (("estimate", self.estimate), ("confirmed", self.confirmed)):
            low, high = mean_interval(values, seed=self.seed)
            columns |= {name: values.mean(axis=0), f"{name}_low": low, f"{name}_high": high}
        frame = pd.DataFrame({name: values.ravel() for name, values in columns.items()})
        return frame.sort_values(["confirmed", "estimate"], ascending=False, ignore_index=True)

    def plot(self) -> Figure:
        """The estimate for every head. Rings mark the confirmed ones."""
        title = f"Estimated loss of {self.measure} when a head can't read {self.span}"
        figure = map_figure(self.estimate.mean(axis=0), title, rows="head", measure="loss", signed=True)
        real = self.confirmed.mean(axis=0)
        layers, heads = np.isfinite(real).nonzero()
        notes = [f"real knockout: {loss:.3g}" for loss in real[layers, heads]]
        return add_rings(figure, layers, heads, notes, len(real))


def _estimate(engine: Engine, target: Target) -> Float[Tensor, "layer head"]:
    """Every head's loss from one backward pass.

    With mass p on the span, blocking it moves a head's output by exactly -1 / (1 - p) times the output's
    derivative in a bias on the span. Only the layers above are taken as linear.
    """
    model, length = engine.model, len(target.tokens)
    biases = torch.zeros(model.n_layers, model.n_heads, length, device=model.device, requires_grad=True)
    elsewhere, span = torch.ones_like(biases), SpanRows([target.span])

    def edit(scores: Scores, place: Place) -> Scores:
        read = ~span.at(place.rows, place.queries)[0, :, None] & span.at(place.rows, place.keys)
        queries = place.queries[0].to(biases.device)
        with torch.no_grad():
            pattern = attention_pattern(scores, place.sinks)[0]
            on_sinks = 0 if place.sinks is None else (1 - pattern.sum(dim=-1)).clamp(min=0)
            mass = (pattern * ~read).sum(dim=-1) + on_sinks
        elsewhere[place.layer][:, queries] = mass.to(elsewhere)
        return scores + biases[place.layer][:, queries, None].to(scores.device) * read

    with torch.enable_grad():
        session = engine.session(Edits.at("scores", range(model.n_layers), edit), 1, length)
        [gradient] = torch.autograd.grad(target.score(session.start([target.tokens], [target.keep])), biases)
    return (gradient / elsewhere.clamp(min=1e-4)).sum(dim=-1).cpu()


def reader_heads(
    model: Model,
    examples: Examples,
    answers: Answers = None,
    *,
    confirm: int = 8,
    span: str = INSTRUCTION,
    chat: bool | None = None,
    seed: int = 0,
    fast: bool = True,
    memory_mb: float | None = None,
    progress: bool = True,
) -> ReaderHeads:
    """Rank all heads from one backward pass for each prompt, then knock out the best `confirm` one at a time.

    Args:
        model: The model to read.
        examples: One prompt or many, which are scored by their answers' log-probability; or contrast pairs, which
            are scored by the right answer's logit minus the other's, as the mean of both prompts.
        answers: The prompts' answers, as `log_prob` takes continuations. Leave it out for contrast pairs.
        confirm: How many heads to check by really blocking their attention to the span. With 0, none is.
        span: The name of the span to block.
        chat: Whether to use the chat template. None uses it if there is one.
        seed: For the bootstrap.
        fast: False runs the plain hook loop. So does a model on which the fast path can't be exact, with a warning.
        memory_mb: Working MiB to aim for, above the weights. None is 512, or a third of what a GPU has free.
        progress: Whether to show a progress bar once the run has taken two seconds.

    Returns:
        Each head's estimated loss of score, and the real loss of those that were confirmed.

    Raises:
        InputError: An argument is malformed, or the span is missing from a prompt or holds its last token.
            The call is refused within `torch.inference_mode()` too.
        ModelError: The model's attention can't be edited, memory runs out, or its logits are not finite.

    Examples:
        >>> il.reader_heads(model, "[INSTR]Answer in French.[/INSTR] Say hello.", "Bonjour", confirm=4).plot()
    """
    check_count("confirm", confirm, minimum=0)
    check_count("seed", seed, minimum=0)
    if torch.is_inference_mode_enabled():
        raise InputError("reader_heads needs gradients. Call it outside torch.inference_mode().")
    with running(model, fast=fast, memory_mb=memory_mb) as engine:
        targets = read_targets(engine, examples, answers, span, chat)
        check_hideable(targets)
        items = targets.items
        each = engine.batches([0] * len(items), lambda one, _: [_estimate(engine, items[one[0]])], lambda: 1)
        estimate = targets.by_example(list(progress_bar(each, len(items), "prompt", progress)))
        confirmed = np.full_like(estimate, np.nan)
        if confirm:
            best = sorted(rank_heads(estimate.mean(axis=0), min(confirm, estimate[0].size)))

            def variants(spans: list[SpanMask]) -> list[Variant]:
                return [
                    Variant(layer, knockout.block(engine.model, spans, [layer], head)) for layer, head in best
                ]

            clean, blocked = score_variants(engine, targets, variants, knockout.first_reader, progress)
            layers, heads = zip(*best, strict=True)
            confirmed[:, layers, heads] = clean[:, None] - blocked
    return ReaderHeads(
        estimate, confirmed, targets.measure, span, int(seed), engine.path, engine.model.provenance()
    )
