"""Decide which examples are usable: here from a pair's clean runs, by whether the model answers it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal, get_args

from jaxtyping import Float
from torch import Tensor

from instrlens.engine import Engine
from instrlens.errors import InputError
from instrlens.experiment.batch import CleanBatch
from instrlens.experiment.examples import Drop, Prepared
from instrlens.experiment.labels import Label, best_logit
from instrlens.experiment.replies import most_tokens
from instrlens.experiment.scoring import Asked, chosen_token, find_answer_tokens
from instrlens.prompts import accepted, check_fits

Logits = Float[Tensor, " vocab"]
Scoring = Literal["argmax", "choice"]
SCORINGS = get_args(Scoring)


class Screen:
    """What decides whether an example is usable: before its clean runs, or from them. This one keeps all."""

    reads_whole_answers: ClassVar[bool] = False  # It can tell apart two answers that begin alike.
    answers_prompts: ClassVar[bool] = False  # It writes the continuations of bare prompts.
    together: ClassVar[int] = 8  # Examples to measure at once on a CPU. Ctrl-C or an error loses no more.

    @property
    def settings(self) -> dict[str, Any]:
        """What a result records of it."""
        return {}

    def reply_length(self, pair: Prepared) -> int:
        """The most tokens that may have to be read after one of its prompts."""
        return most_tokens(pair.labels) if pair.continuation is None else len(pair.continuation)

    def unless_too_long(self, example: Prepared | Drop, n_ctx: int) -> Prepared | Drop:
        """The example, or its drop if the context has no room for a reply after one of its prompts."""
        if isinstance(example, Prepared):
            longest = max(len(prompt.tokens) for prompt in example.prompts)
            try:
                check_fits(longest, n_ctx, new=self.reply_length(example))
            except InputError as error:
                return Drop(example.index, "too_long", str(error))
        return example

    def parts(
        self, engine: Engine, examples: Sequence[Prepared | Drop], size: Callable[[], int]
    ) -> Iterator[Sequence[Prepared | Drop]]:
        """The examples as they go into their clean runs. If that takes work, they come in parts of `size()`."""
        yield examples

    def could_pass(self, pair: Prepared, side: int, logits: Logits) -> bool:
        """Whether one prompt's first token leaves its answer possible. If the base's doesn't, nothing more is run."""
        return True

    def verdicts(self, batch: CleanBatch) -> list[Prepared | Drop]:
        """Each example with the tokens of its answers found, or why it is dropped."""
        return list(batch.examples)


@dataclass(frozen=True)
class AnswerScreen(Screen):
    """Keeps the pairs whose prompts are both answered rightly. With no `scoring` it drops none."""

    scoring: str | None

    def could_pass(self, pair: Prepared, side: int, logits: Logits) -> bool:
        if self.scoring is None or not pair.labels:
            return True
        mine = pair.labels[side]
        if self.scoring == "argmax":
            return int(logits.argmax()) in mine.starts
        return bool(best_logit(logits, mine.starts) > best_logit(logits, pair.labels[1 - side].whole))

    def verdicts(self, batch: CleanBatch) -> list[Prepared | Drop]:
        logits = [[one[-1] for one in batch.clean_logits(at)] for at in range(len(batch.examples))]
        failed = [
            [side for side, row in enumerate(found) if not self.could_pass(pair, side, row)]
            for pair, found in zip(batch.examples, logits, strict=True)
        ]
        asked = [
            Asked(label, pair.labels[1 - side], *batch.run_of(at, side))
            for at, pair in enumerate(batch.examples)
            if not failed[at] and not pair.has_answer_tokens
            for side, label in enumerate(pair.labels)
        ]
        labels = iter(find_answer_tokens(batch.runs, asked))
        verdicts: list[Prepared | Drop] = []
        for pair, found, wrong in zip(batch.examples, logits, failed, strict=True):
            if not wrong and not pair.has_answer_tokens:
                pair = replace(pair, labels=tuple(next(labels) for _ in pair.labels), has_answer_tokens=True)
                wrong = [
                    side for side in range(len(pair.labels)) if not self._is_right(pair, side, found[side])
                ]
            verdicts.append(self._drop(pair, wrong, found, batch.engine.model.tokenizer) if wrong else pair)
        return verdicts

    def _is_right(self, pair: Prepared, side: int, logits: Logits) -> bool:
        if self.scoring is None:
            return True
        mine = pair.labels[side]
        first = int(chosen_token(logits, (mine, pair.labels[1 - side]), self.scoring))
        return not mine.unspelled and first in mine.tokens

    def _drop(self, pair: Prepared, wrong: Sequence[int], logits: Sequence[Logits], tokenizer: Any) -> Drop:
        faults = []
        for side in wrong:
            mine = pair.labels[side]
            other = pair.labels[1 - side]
            top = int(logits[side].argmax())
            said = tokenizer.decode([top])
            if top in mine.shared and top not in mine.whole + other.whole:
                return Drop.same_start(pair.index, pair.labels, said)
            fault = f"{self._fault(mine, other, top, said)} {mine.text!r}{_case_note(pair, side, said)}"
            faults.append(f"the {pair.names[side]} prompt {fault}")
        return Drop(pair.index, "wrong_answer", "; ".join(faults))

    def _fault(self, mine: Label, other: Label, top: int, said: str) -> str:
        if mine.unspelled and (top in mine.whole or (mine.whole and self.scoring == "choice")):
            return "runs on into a longer word or number after"
        if top in mine.starts or (mine.unspelled and self.scoring == "choice"):
            return f"answered {said!r} and doesn't go on to spell"
        if self.scoring == "argmax":
            return f"answered {said!r}, not"
        return f"preferred {other.text!r} (top token {said!r}), not"


def check_some_fit(examples: Sequence[Prepared | Drop]) -> None:
    """Refuse a dataset that has no example left once those that are too long are dropped."""
    drops = [example for example in examples if isinstance(example, Drop)]
    too_long = [drop for drop in drops if drop.reason == "too_long"]
    if too_long and len(drops) == len(examples):
        raise InputError(f"No example has room for its reply. Pair {too_long[0].index}: {too_long[0].detail}")


def describe_wrong(pair: Prepared, side: int, said: str) -> str:
    """What a prompt's reply was, in place of its answer."""
    return f"answered {said!r}, not {pair.labels[side].text!r}{_case_note(pair, side, said)}"


def _case_note(pair: Prepared, side: int, said: str) -> str:
    """What to change, if the start of a reply differs from the answer by case alone."""
    assert pair.pair is not None
    said = said.strip()
    for answer in accepted((pair.pair.base_answer, pair.pair.source_answer)[side]):
        text = answer.strip() if isinstance(answer, str) else ""
        size = min(len(text), len(said))
        if text[:size] != said[:size] and text[:size].casefold() == said[:size].casefold():
            if pair.pair.match_case:
                return ", which differs by case alone: turn match_case off, or write the answer as the model does"
            return (
                ", which differs by case alone: with match_case off, only lower case and capitalised forms count, "
                "so write the answer as the model does"
            )
    return ""
