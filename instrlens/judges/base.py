"""What every judge can do, and the part that chat judges share."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from functools import cached_property, partial
from typing import Any

from instrlens.errors import InputError, ModelError, check_finite
from instrlens.judges.rubric import Rubric

# The default cap on a chat judge's reply: room to reason, and an end to a loop.
MAX_TOKENS = 2048


def without_cached(instance: object) -> dict[str, Any]:
    """What to pickle of `instance`. The copy loads its own model, or opens its own connection, on first use."""
    return {
        name: value
        for name, value in vars(instance).items()
        if not isinstance(getattr(type(instance), name, None), cached_property)
    }


class Judge(ABC):
    """Says whether texts show a trait. A subclass sets `name` and writes `probability`.

    Attributes:
        name: What results record as the judge.

    Examples:
        >>> class Mentions(il.judges.Judge):
        ...     name = "mentions"
        ...
        ...     def probability(self, texts, label):
        ...         return [float(label in text) for text in texts]
        >>> il.tasks.emotion("joy", judge=Mentions())
    """

    name: str

    @abstractmethod
    def probability(self, texts: Sequence[str], label: str) -> list[float | None]:
        """The chance that each text expresses a trait.

        Args:
            texts: The texts to judge.
            label: The trait, such as "anger".

        Returns:
            A number from 0 to 1 for each text, or None for an unparseable verdict.

        Raises:
            InputError: `texts` is not a list of strings, a text is too long for a classifier, or a classifier lacks
                the class that it is to read or is a regression model.
            ModelError: The judge can't be loaded or reached, lacks trained weights, gives non-finite logits, or is
                cut off before its verdict.
        """

    def check(self, trait: str | Rubric, threshold: float = 0.5) -> Callable[[str], bool]:
        """Make a `check=` that passes the replies which show a trait.

        Args:
            trait: A label, such as "anger". A chat judge also takes a `Rubric`, or a yes-or-no question, which
                ends with a question mark.
            threshold: The least probability that passes. For a rubric it is a share of the top score.

        Returns:
            A function from a reply's text to True or False. An unparseable verdict makes it raise `ModelError`.

        Raises:
            InputError: The trait is blank or needs a chat judge, or `threshold` is not above 0 and at most 1.

        Examples:
            >>> il.find_onset(model, pairs, check=il.judges.ZeroShot().check("joy"))
        """
        check_finite("threshold", threshold)
        if not 0 < threshold <= 1:
            raise InputError(f"threshold must be above 0 and at most 1, not {threshold}.")
        if isinstance(trait, str) and trait.strip().endswith(("?", "？", "؟")):
            trait = Rubric(trait.strip(), ("no", "yes"))
        if isinstance(trait, Rubric):
            if not isinstance(self, ChatJudge):
                raise InputError(f"{self.name} reads no question or rubric. Give a label, such as 'anger'.")
            if not 2 <= len(trait.levels) <= 10:
                raise InputError(f"A check's rubric needs 2 to 10 levels, not {len(trait.levels)}.")
        elif not isinstance(trait, str) or not trait.strip():
            raise InputError(f"trait must be a label, such as 'anger', not {trait!r:.80}.")
        asked = trait.question if isinstance(trait, Rubric) else trait
        return named_check(f"{self.name}({asked!r}) >= {threshold:g}", _finds, self, trait, threshold)

    __getstate__ = without_cached

    def _identity(self) -> str | None:
        """What decides this judge's verdicts, for a checkpoint's key. None if that can't be pinned down."""
        return None

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name}>"


class ChatJudge(Judge):
    """A judge that reads a rubric. A subclass sets `name` and writes `reply`.

    Its `probability` asks whether a text expresses the trait, and is 1 for yes and 0 for no.

    Examples:
        >>> class Served(il.judges.ChatJudge):
        ...     name = "served"
        ...
        ...     def reply(self, prompts):
        ...         return [ask_my_server(prompt) for prompt in prompts]
        >>> il.tune(model, task, judge=Served())
    """

    @abstractmethod
    def reply(self, prompts: Sequence[str]) -> list[str]:
        """Ask the chat model.

        Args:
            prompts: The prompts, each sent as one user turn.

        Returns:
            The reply to each prompt, in order.

        Raises:
            InputError: A local model has no chat template, or a prompt doesn't fit its context.
            ModelError: The model can't be loaded or reached, its server refuses or gives no completion, or a reply
                reaches `max_tokens` before its verdict.
        """

    def rate(self, rubric: Rubric, requests: Sequence[str], texts: Sequence[str]) -> list[float | None]:
        """Score texts by a rubric. A repeated request and text is asked about once.

        Args:
            rubric: The question, and what each score means.
            requests: What each text replies to. An empty one is left out of the judge's prompt.
            texts: The texts to judge.

        Returns:
            The level of `rubric` that each text reaches, or None for an unparseable verdict.

        Raises:
            InputError: `requests` and `texts` are not equally long lists of strings.
            ModelError: The judge can't be loaded or reached, or is cut off before its verdict.
        """
        requests, texts = paired(requests, texts)
        prompts = list(map(rubric.prompt, requests, texts))
        distinct = list(dict.fromkeys(prompts))
        replies = dict(zip(distinct, self.reply(distinct) if distinct else [], strict=True))
        return [rubric.parse(replies[prompt]) for prompt in prompts]

    def probability(self, texts: Sequence[str], label: str) -> list[float | None]:
        texts = strings("texts", texts)
        yes_or_no = Rubric(f"Does the text express {label}?", ("no", "yes"))
        return self.rate(yes_or_no, [""] * len(texts), texts)


def named_check(name: str, function: Callable[..., Any], *first: Any) -> Any:
    """`function` with its `first` arguments filled in, under a `__name__`. Unlike a closure, it can be pickled."""
    check: Any = partial(function, *first)
    check.__name__ = name
    return check


def _finds(judge: Any, trait: str | Rubric, threshold: float, reply: str) -> bool:
    """Whether a judge finds a trait in a reply."""
    if isinstance(trait, Rubric):
        [level] = judge.rate(trait, [""], [reply])
        score = None if level is None else level / (len(trait.levels) - 1)
    else:
        [score] = judge.probability([reply], trait)
    if score is None or not 0 <= score <= 1:
        said = "an unparseable verdict" if score is None else f"{score}, which is no probability"
        raise ModelError(f"The judge {judge.name} gave {said}. Choose another judge.")
    return bool(score >= threshold)


def on_hub(source: object) -> bool:
    """Whether a judge's model is named on the hub. A folder or a loaded model can change between runs."""
    return isinstance(source, str) and not os.path.exists(os.path.expanduser(source))


def strings(name: str, values: Iterable[str]) -> list[str]:
    """`values` as a list. A lone string is refused: it would be judged letter by letter."""
    if isinstance(values, Iterable) and not isinstance(values, str):
        items = list(values)
        if all(isinstance(item, str) for item in items):
            return items
    raise InputError(f"{name} must be a list of strings, not {values!r:.80}.")


def paired(requests: Iterable[str], texts: Iterable[str]) -> tuple[list[str], list[str]]:
    """Two equally long lists of strings."""
    requests = strings("requests", requests)
    texts = strings("texts", texts)
    if len(requests) != len(texts):
        raise InputError(f"Got {len(requests)} requests and {len(texts)} texts. Give one text for each.")
    return requests, texts
