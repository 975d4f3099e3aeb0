"""Train a method's one tensor, and keep the best so far for whatever stops that."""

import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Generic, TypeVar

from instrlens.engine import Edits, Engine
from instrlens.errors import Interrupted
from instrlens.fitting.options import FitOptions
from instrlens.fitting.rows import TrainingRow
from instrlens.fitting.training import Trainer
from instrlens.results import progress_bar, stage
from instrlens.steering import FittedMethod, Trainable, read_replies

M = TypeVar("M", bound=FittedMethod)
STEPS = 32
MORE_STEPS = 64  # For a rule that those leave unlearnt in too many of the spliced replies.
MOST_UNLEARNT = 1 / 3
MOST_STEPS_ALONE = 40  # On the user's replies alone, where training may stop early.
CHECK_EVERY = 8  # Steps between checks of the validation loss.
PATIENCE = 2  # Checks without a gain that end the training.


class Learning(Generic[M]):
    """A method in training. `best` is that of the lowest validation loss, or the latest if there is no such loss."""

    def __init__(self, engine: Engine, options: FitOptions, blank: M) -> None:
        self.engine = engine
        self.options = options
        self.best = blank

    @property
    def has_learnt(self) -> bool:
        """Whether `best` changes anything."""
        return bool(Trainable(self.best).values.any())

    def run(self, rows: Sequence[TrainingRow], validation: Sequence[TrainingRow], rng: random.Random) -> None:
        """Train on `rows`. Unless the user has set the steps, a rule that is slow to learn gets a second round."""
        options = self.options
        steps = options.steps or (MOST_STEPS_ALONE if options.max_harm is None else STEPS)
        self._take_steps(steps, rows, validation, rng)
        if options.steps is None and share_unlearnt(self.engine, self.best, rows) > MOST_UNLEARNT:
            with stage("second round"):
                self._take_steps(MORE_STEPS, rows, validation, rng)

    def _take_steps(
        self, steps: int, rows: Sequence[TrainingRow], validation: Sequence[TrainingRow], rng: random.Random
    ) -> None:
        """Take Adam steps from `best` on, at a learning rate that falls toward zero in the second half."""
        options = self.options
        method = Trainable(self.best)
        values = method.values.clone().requires_grad_()

        def edits(some: Sequence[TrainingRow]) -> Edits:
            return method.edits(values, self.engine.model, [row.prompt.spans for row in some])

        trainer = Trainer(self.engine, [values], edits, options.preserve_weight, options.sparsity)
        rate = options.learning_rate or method.learning_rate
        rates = [rate * min(2 * (1 - step / steps), 1) for step in range(steps)]
        losses = list[float]()

        def check() -> bool:
            """Measure the validation loss, keep the values if they are the best so far, and say whether to stop."""
            losses.append(trainer.loss(validation) + options.sparsity * float(values.abs().sum()))
            best = method.with_values(values) if losses[-1] == min(losses) else self.best
            self.best = replace(best, losses=losses)
            return len(losses) - 1 - losses.index(min(losses)) >= PATIENCE

        if validation:
            check()
        is_checked = True
        try:
            with progress_bar(trainer.steps(rows, rates, rng), steps, "step", options.progress) as bar:
                for step, loss in enumerate(bar, start=1):
                    bar.set_postfix(loss=f"{loss:.3f}", refresh=False)
                    is_checked = not validation
                    if not validation:
                        self.best = method.with_values(values)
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
        """Give whatever stops a fit the best method so far, as its `result`. One that changes nothing is not kept."""
        try:
            yield
        except KeyboardInterrupt:
            if not self.has_learnt:
                raise
            raise Interrupted(self.best, "The fit was cut short, so its harm is not measured") from None
        except Exception as error:
            vars(error)["result"] = self.best if self.has_learnt else None
            raise


def share_unlearnt(engine: Engine, method: FittedMethod, rows: Sequence[TrainingRow]) -> float:
    """The share of the spliced replies in which the method's top token strays from the splice. 0 if there are none."""
    spliced = [row for row in rows if row.is_spliced]
    pairs = [(row.prompt, row.reply) for row in spliced]
    strays = read_replies(
        engine, pairs, method, lambda at, logits: spliced[at].strays(logits.argmax(-1).cpu())
    )
    return sum(strays) / max(len(strays), 1)
