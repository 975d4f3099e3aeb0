"""Draw many pairs of a built-in dataset, each perhaps after some solved examples."""

from collections.abc import Callable, Sequence
from random import Random
from typing import Annotated, Literal, NamedTuple

from typing_extensions import TypedDict

from instrlens.datasets.pairs import ContrastPair, Dataset
from instrlens.errors import InputError, check_choice, check_count
from instrlens.prompts import PromptLike

ANSWER = "Answer:"
PATIENCE = 20_000  # Draws in a row that may give nothing new.
AnswerTurn = Literal["user", "assistant"]
Wording = Literal["default", "plain"]


class DrawOptions(TypedDict, total=False):
    """The keywords that every built-in dataset takes.

    Attributes:
        seed: Decides which pairs are drawn. The default is 0.
        answer_turn: Where `Answer:` goes: at the end of the "user" turn, which is the default, or at the start of
            the "assistant" one.
        shots: The number of solved examples before each question. The default is none.
        wording: "default" is the paper's format, which ends by demanding one word. "plain" asks a short question.

    Examples:
        >>> il.datasets.key_value(32, seed=1, shots=6, wording="plain")
    """

    seed: Annotated[int, 0]
    answer_turn: Annotated[AnswerTurn, "user"]
    shots: Annotated[int, 0]
    wording: Annotated[Wording, "default"]


class Item(NamedTuple):
    """A prompt with `{}` in place of its keyword, and its two keywords and answers in order of mention.

    Attributes:
        plain: The same prompt in the plain wording.
        things: The names and words that it is about.
    """

    template: str
    plain: str
    keywords: Sequence[str]
    answers: Sequence[str]
    things: Sequence[str]
    match_case: bool = False

    def worded(self, wording: Wording) -> str:
        """The template in one wording."""
        return self.plain if wording == "plain" else self.template


Maker = Callable[[Random], Item]


def draw(
    name: str,
    make: Maker,
    n: int,
    make_shot: Maker | None = None,
    /,
    seed: int = 0,
    answer_turn: AnswerTurn = "user",
    shots: int = 0,
    wording: Wording = "default",
) -> Dataset:
    """`n` distinct pairs, none the mirror of another. The base asks for the first and second item in turn.

    A smaller `n` gives the first pairs of a larger one, and `shots` changes no question. Answers that share a
    first letter are passed over, since they often share a first token.
    """
    check_count("n", n)
    check_count("seed", seed, minimum=0)
    check_count("shots", shots, minimum=0)
    check_choice("answer_turn", answer_turn, ("user", "assistant"))
    check_choice("wording", wording, ("default", "plain"))
    rng = Random(int(seed))
    misses = 0
    pairs: dict[tuple[str, frozenset[str]], ContrastPair] = {}
    while len(pairs) < n:
        item = make(rng)
        key = (item.worded(wording), frozenset(item.keywords))
        initials = {answer[0] if item.match_case else answer[0].lower() for answer in item.answers}
        if key in pairs or len(initials) == 1:
            misses += 1
            if misses > PATIENCE:
                raise InputError(
                    f"{name} ran out of distinct pairs after {len(pairs)}. Ask for at most that many."
                )
            continue
        solved = _solved(make_shot or make, item, shots, wording, Random(f"{int(seed)} {len(pairs)}"))
        asked = (item.worded(wording).format(f"[INSTR]{word}[/INSTR]") for word in item.keywords)
        first, second = (_ask("\n\n".join([*solved, text]), answer_turn) for text in asked)
        pair = ContrastPair(first, second, item.answers[0], item.answers[1], match_case=item.match_case)
        pairs[key] = pair.swapped() if len(pairs) % 2 else pair
        misses = 0
    notes = ["plain"] if wording == "plain" else []
    notes += ["1 shot" if shots == 1 else f"{shots} shots"] if shots else []
    notes += ["assistant cue"] if answer_turn == "assistant" else []
    name += f" ({', '.join(notes)})" if notes else ""
    return Dataset(tuple(pairs.values()), name=name, seed=int(seed))


def _solved(make: Maker, question: Item, shots: int, wording: Wording, rng: Random) -> list[str]:
    """Examples that share no thing and no answer with the question. Half ask for their first item."""
    barred = {text.lower() for text in (*question.things, *question.answers)}
    found = dict[str, str]()
    sides = rng.sample([0, 1] * -(-shots // 2), shots)
    for _ in range(PATIENCE):
        if len(found) == shots:
            return list(found.values())
        item = make(rng)
        side = sides[len(found)]
        template = item.worded(wording)
        answer = item.answers[side]
        if barred.isdisjoint(text.lower() for text in (*item.things, answer)):
            found.setdefault(template, f"{template.format(item.keywords[side])}\n{ANSWER} {answer}")
    raise InputError(f"This dataset has too few items for {shots} shots. Ask for at most {len(found)}.")


def _ask(text: str, answer_turn: AnswerTurn) -> PromptLike:
    if answer_turn == "user":
        return f"{text}\n{ANSWER}"
    return [{"role": "user", "content": text}, {"role": "assistant", "content": ANSWER}]
