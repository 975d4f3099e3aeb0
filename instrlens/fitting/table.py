"""Train a bias for each head, and stop early by the validation loss."""

import math
import random
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from instrlens.engine import Constant, Edits, Engine, KeyBias, SpanRows
from instrlens.errors import InputError, Interrupted
from instrlens.fitting.options import FitOptions
from instrlens.fitting.rows import TrainingRow
from instrlens.fitting.training import Trainer
from instrlens.models import fingerprint
from instrlens.prompts import Encoded, marks_other_text, text_of, wordings_of
from instrlens.results import progress_bar
from instrlens.steering import HeadBoost

MOST_HELD_OUT = 32
CHECK_EVERY = 8  # Steps between checks of the validation loss.
PATIENCE = 2  # Checks without a gain that end a round of training.


class TableTraining:
    """The rows that a table learns from, and the best table so far.

    Attributes:
        held_out: The prompts that are kept out of `train`, each with its row if it has one.
        is_one_rule: Whether all of the prompts have one instruction.
        best: The table of the lowest validation loss, with that loss at each check.
    """

    def __init__(
        self,
        engine: Engine,
        options: FitOptions,
        blank: HeadBoost,
        prompts: Sequence[Encoded],
        rows: Mapping[int, TrainingRow],
    ) -> None:
        self.engine = engine
        self.options = options
        self.rng = random.Random(int(options.seed))
        out = self._held_out_places(prompts, options.held_out)
        if options.held_out and not out:
            raise InputError("With one prompt, none can be held out. Give more, or pass held_out=0.")
        self.share = len(out) / len(prompts) if isinstance(options.held_out, Sequence) else options.held_out
        self.held_out = [(prompts[at], rows.get(at)) for at in sorted(out)]
        self.train = [row for at, row in rows.items() if at not in out]
        self.validation = [row for _, row in self.held_out if row]
        if not self.train:
            raise InputError("Only held-out prompts got a reply. Hold out fewer, or give more prompts.")
        model = engine.model
        wordings = wordings_of(prompts, options.span)
        spans = [prompt.spans[options.span] for prompt in prompts]
        self.is_one_rule = not any(marks_other_text(span, model.tokenizer, wordings[:1]) for span in spans)
        known = replace(blank, model=model.name_with_adapters, fingerprint=fingerprint(model))
        self.best = replace(known, instruction=text_of(wordings[0]), wordings=wordings)

    def add(self, rows: Sequence[TrainingRow], least_share: float = 0) -> None:
        """Learn more rows, of which some are held out. They are repeated up to `least_share` of the replies so far."""
        out = self._held_out_places([row.prompt for row in rows], self.share)
        self.validation += [rows[at] for at in sorted(out)]
        if new := [row for at, row in enumerate(rows) if at not in out]:
            n_replies = sum(not row.preserved for row in self.train)
            self.train += max(math.ceil(least_share * n_replies / len(new)), 1) * new

    def _held_out_places(self, prompts: Sequence[Encoded], held_out: float | Sequence[int]) -> set[int]:
        """The places that are named, or else those of a share of the prompts, with all their copies."""
        if isinstance(held_out, Sequence):
            out = set(held_out)
            if max(out, default=0) >= len(prompts) or len(out) == len(prompts):
                raise InputError(
                    f"held_out must name some of the places 0 to {len(prompts) - 1}, and not all."
                )
            return out
        if not held_out or not prompts:
            return set()
        texts = list(dict.fromkeys(prompt.text for prompt in prompts))
        count = min(max(round(held_out * len(texts)), 1), MOST_HELD_OUT, len(texts) - 1)
        drawn = set(self.rng.sample(texts, count))
        return {at for at, prompt in enumerate(prompts) if prompt.text in drawn}

    def run(self, default_steps: int) -> None:
        """Improve `best`. From a table that is not all 0, the steps are of half the size."""
        options = self.options
        steps = options.steps or default_steps
        bias = self.best.bias.clone().requires_grad_()

        def edits(rows: Sequence[TrainingRow]) -> Edits:
            spans = SpanRows([row.prompt.spans[options.span] for row in rows])
            layers = zip(self.best.attention_layers, bias, strict=True)
            biases: Any = {("scores", layer): (KeyBias(spans, Constant(heads)),) for layer, heads in layers}
            return Edits(biases, (spans,))

        trainer = Trainer(self.engine, [bias], edits, options.preserve_weight, options.sparsity)
        rate = options.learning_rate / 2 if bias.any() else options.learning_rate
        rates = [rate * min(2 * (1 - step / steps), 1) for step in range(steps)]
        earlier = list(self.best.losses)
        losses = list[float]()

        def check() -> bool:
            """Measure the validation loss, keep the table if it is the best so far, and say whether to stop."""
            losses.append(trainer.loss(self.validation) + options.sparsity * float(bias.abs().sum()))
            best = bias if losses[-1] == min(losses) else self.best.bias
            self.best = replace(self.best, bias=best, losses=earlier + losses[1:] if earlier else losses)
            return len(losses) - 1 - losses.index(min(losses)) >= PATIENCE

        validates = not all(row.preserved for row in self.validation)
        if validates:
            check()
        is_checked = True
        try:
            with progress_bar(
                trainer.steps(self.train, rates, self.rng), steps, "step", options.progress
            ) as bar:
                for step, loss in enumerate(bar, start=1):
                    bar.set_postfix(loss=f"{loss:.3f}", refresh=False)
                    is_checked = not validates
                    if not validates:
                        self.best = replace(self.best, bias=bias)
                    elif step % CHECK_EVERY == 0 or step == steps:
                        if check():
                            break
                        is_checked = True
        except KeyboardInterrupt:
            if not is_checked:
                check()
            raise

    @contextmanager
    def keeping_best(self) -> Iterator[None]:
        """Give whatever stops a fit the best table so far, as its `result`. A table of zeros is not kept."""
        try:
            yield
        except KeyboardInterrupt:
            if not self.best.bias.any():
                raise
            raise Interrupted(
                self.best, "The fit was cut short, so the harm of its table is not measured"
            ) from None
        except Exception as error:
            vars(error)["result"] = self.best if self.best.bias.any() else None
            raise
