"""More rows that keep a model answering: its own right answers to everyday questions, under the user's rule.

A table that learns from a few replies alone keeps the rule and forgets how to answer. Where the user's replies share
an opening or a closing, the model's unsteered answers are put into that form.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import regex
import torch

from instrlens.datasets import shared_start
from instrlens.engine import Engine, Steering
from instrlens.errors import InputError
from instrlens.fitting.gathering import gather
from instrlens.fitting.options import FitOptions
from instrlens.fitting.rows import TrainingRow
from instrlens.prompts import PromptLike, decode_after, without_history
from instrlens.scoring import PASSES, Example, Reply, Scorer, find_answer, in_prompts
from instrlens.steering import Generation, continue_prompts, encode_all

PRESERVED_TOKENS = 24
FEWEST_ALIKE = 4  # Fewer replies may begin alike by chance.
ANSWER_TOKENS = 20
ANSWER_WEIGHT = 2.0
_STOPS = ".!?。！？ "
_FIRST_SENTENCE = regex.compile(r"[^\n]*?(?<!\b\p{Lu})[.!?](?=\s|$)")
# An apostrophe or a hyphen within a word, as in "It's", neither ends an opening nor begins a closing.
_OPENING = regex.compile(r"(?s).*(?!(?<=\w)['’-](?!\s))[\p{P}\p{S}]\s*")
_PIECE = regex.compile(r"\w{3,}|[\[\]{}<>*]")
_CLOSING = regex.compile(r"(?s)(?!['’-]\w)(\s*[\p{P}\p{S}]|\s+\p{Lu}).*")


@dataclass(frozen=True)
class Form:
    """What all of a user's replies begin and end with. It is also a check, of whether another reply does."""

    opening: str
    closing: str

    def __call__(self, reply: str) -> bool:
        has_closing = reply.rstrip(_STOPS + "\n").endswith(self.closing.strip(_STOPS))
        return reply.lstrip().startswith(self.opening.rstrip()) and has_closing

    @property
    def __name__(self) -> str:
        return f"the form {self.opening + '…' + self.closing!r}"

    def is_begun_in(self, text: str) -> bool:
        """Whether a text has some word or mark of the form already."""
        return any(piece in text for piece in _PIECE.findall(self.opening + " " + self.closing))

    def around(self, sentence: str) -> str:
        """A sentence in this form."""
        has_own_stop = self.closing.startswith((*_STOPS.strip(), *",;:"))
        return self.opening + (sentence.rstrip(_STOPS) if has_own_stop else sentence) + self.closing


def shared_form(replies: Sequence[str], *, are_whole: bool) -> Form | None:
    """The form of some replies, if they have one. An opening ends in a mark, since many replies begin with "The"."""
    if len(set(replies) if are_whole else replies) < FEWEST_ALIKE:
        return None
    start = _common_start([f"{reply} " for reply in replies])
    end = _common_start([reply[::-1] for reply in replies])[::-1] if are_whole else ""
    opening = found[0] if (found := _OPENING.match(start)) else ""
    closing = found[0] if (found := _CLOSING.search(end)) and found[0].strip(_STOPS) else ""
    return Form(opening, closing) if opening or closing else None


def form_of(engine: Engine, rows: Sequence[TrainingRow], options: FitOptions) -> Form | None:
    """The form of the replies that the rule applies to."""
    covered = [row for row in rows if not options.scorer or options.scorer.applies(row.prompt.messages)]
    return shared_form([row.text(engine.model) for row in covered], are_whole=options.end_turn)


def _common_start(texts: Sequence[str]) -> str:
    return texts[0][: min(shared_start(texts[0], text) for text in texts)]


def practice_rows(
    engine: Engine,
    prompt: PromptLike,
    questions: Sequence[Example],
    form: Form | None,
    scorer: Scorer,
    options: FitOptions,
) -> list[TrainingRow]:
    """Right answers that keep the rule. The questions stand in `prompt` with no history, which costs far less."""
    asked = in_prompts(options.encoder, [without_history(prompt)], questions, options.span)
    rows: dict[int, TrainingRow] = {}
    if form is not None:
        encoded = {
            at: one for at, one in enumerate(map(options.encoder, asked)) if scorer.applies(one.messages)
        }
        answers = continue_prompts(
            engine, list(encoded.values()), None, ANSWER_TOKENS, progress=options.progress
        )
        for at, answer in zip(encoded, answers, strict=True):
            if row := _in_form(engine, answer, questions[at], form, scorer):
                rows[at] = row
    if not rows and options.scorer:
        rows = gather(
            options, scorer, asked, lambda at, reply: bool(find_answer(questions[at], reply.text)), 0
        ).rows
    return [with_answer_weight(row, questions[at]) for at, row in rows.items()]


def _in_form(
    engine: Engine, answer: Generation, question: Example, form: Form, scorer: Scorer
) -> TrainingRow | None:
    """The first sentence of an unsteered answer in the form, if that is right and passes."""
    said = answer.text.strip()
    sentence = found[0] if (found := _FIRST_SENTENCE.match(said)) else ""
    reply = said if form(said) else form.around(sentence)
    is_doubled = not form(said) and form.is_begun_in(sentence)
    if is_doubled or answer.flags or not find_answer(question, reply):
        return None
    if scorer.verdict(Reply.to(answer.prompt, reply, "end", None)) != PASSES:
        return None
    # Unless the form closes it, a reply that went on must not teach the model to stop.
    ends = bool(form.closing) or (said in reply and answer.stop_reason == "end")
    return TrainingRow.of(engine.model, answer.prompt, reply, ends=ends)


def with_answer_weight(row: TrainingRow, question: Example) -> TrainingRow:
    """The row with more weight on the tokens of its answer, which are few among those that restate the question."""
    tokens = row.reply.tolist()
    answer = find_answer(question, decode_after(row.prompt, tokens))
    start, end = answer.span() if answer else (0, 0)
    ends = [len(decode_after(row.prompt, tokens[:count])) for count in range(len(tokens) + 1)]
    weights = [ANSWER_WEIGHT if low < end and high > start else 1.0 for low, high in pairwise(ends)]
    return row._replace(weights=torch.tensor(weights))


def preserved_rows(
    engine: Engine, prompts: Sequence[PromptLike], steer: Steering, options: FitOptions
) -> list[TrainingRow]:
    """Prompts with the start of their unsteered answers, which are to stay as they are."""
    try:
        encoded = encode_all(engine.model, prompts, steer, options.running["chat"])
    except InputError as error:
        raise InputError(f"In preserve: {error}") from error
    # A row's last token is never read. The 0 gives it a position for what follows the answer.
    return [
        TrainingRow.of(engine.model, one.prompt, [*one.tokens.tolist(), 0], ends=False)._replace(
            preserved=True
        )
        for one in continue_prompts(engine, encoded, None, PRESERVED_TOKENS)
    ]
