"""What steering costs: fluency and relevance, by a chat judge or by local measures."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from functools import partial
from typing import Any

import numpy as np

from instrlens.engine import adapter_of, as_lens
from instrlens.errors import InputError
from instrlens.judges.base import ChatJudge, Judge, on_hub, paired
from instrlens.judges.rubric import FLUENCY, RELEVANCE
from instrlens.judges.spec import resolve
from instrlens.judges.text_model import TextModel
from instrlens.prompts import Prompt, as_reply
from instrlens.steering import log_prob

# In nats. The allowance pays for a reply's choice of form (a letter, JSON, a refusal), which the model can't
# foresee without the instruction. What is left is the reply's surprise.
_ALLOWANCE = 25.0
# The surprise at which a reply still scores 1, and that at which it scores 0: for each token, and as a share of
# the cost of guessing. The first finds word salad. The second finds noise from a small alphabet, such as random
# digits, whose tokens are each as likely as those of prose.
_PER_TOKEN = (3.0, 5.5)
_SHARE_OF_GUESSING = (0.6, 1.0)
_FLUENCY_VERSION = 2  # Raise it when the scores change, so that a checkpoint's are not reused.


@dataclass(frozen=True)
class Measure:
    """A score for replies, higher being better. Calling it is the same as calling `measure`.

    Attributes:
        name: What results call the measure.
        judge: What results record as having given the scores.
        scale: The lowest and the highest score.
        floor: The least mean that tuning accepts by default.
        function: `function(requests, texts)` gives a score for each text, or None for an unparseable verdict.

    Examples:
        >>> ends = lambda requests, texts: [float(text.endswith(".")) for text in texts]
        >>> whole = il.judges.Measure("whole", judge="rule", scale=(0, 1), floor=0.5, function=ends)
        >>> whole(["Say hello."], ["Hello."])
        [1.0]
    """

    name: str
    _: KW_ONLY
    judge: str
    scale: tuple[float, float]
    floor: float
    function: Callable[[list[str], list[str]], Sequence[float | None]] = field(repr=False)
    _identity: str | None = field(default=None, repr=False)  # As `Judge._identity`.

    def measure(self, requests: Sequence[str], texts: Sequence[str]) -> list[float | None]:
        """Score some replies. A blank one gets the lowest score without being judged.

        Args:
            requests: What each text replies to.
            texts: The replies.

        Returns:
            A score on `scale` for each reply, or None for an unparseable verdict.

        Raises:
            InputError: `requests` and `texts` are not equally long lists of strings.
            ModelError: The model behind the measure can't be loaded or reached.
        """
        pairs = list(zip(*paired(requests, texts), strict=True))
        asked = [pair for pair in dict.fromkeys(pairs) if pair[1].strip()]
        values = self.function([pair[0] for pair in asked], [pair[1] for pair in asked]) if asked else []
        scores = dict(zip(asked, values, strict=True))
        return [scores.get(pair, self.scale[0]) for pair in pairs]

    __call__ = measure


@dataclass(frozen=True)
class Quality:
    """The two measures that a comparison reports beside success. Give one as `judge` to `tune` or `compare`.

    Attributes:
        fluency: How natural a reply is.
        relevance: How far a reply bears on its request.

    Examples:
        >>> local, rated = il.judges.quality(None, model), il.judges.quality("chat:Qwen/Qwen2.5-1.5B-Instruct", model)
        >>> il.tune(model, task, judge=il.judges.Quality(local.fluency, rated.relevance))
    """

    fluency: Measure
    relevance: Measure


def identity_of(scorer: Judge | Measure) -> str | None:
    """What decides a judge's or a measure's scores, for a checkpoint's key. None if that can't be pinned down."""
    return scorer._identity() if isinstance(scorer, Judge) else scorer._identity


def quality(
    judge: Judge | str | None,
    model: Any,
    *,
    chat: bool | None = None,
    embedder: str = "sentence-transformers/all-MiniLM-L6-v2",
) -> Quality:
    """The measures of fluency and relevance, by a chat judge or local ones.

    Local fluency is how likely `model` finds a reply, lowered for noise and repetition. Local relevance is the
    cosine similarity of the request's and the reply's embeddings.

    Args:
        judge: A chat judge, or a string that `parse` reads. None gives the local measures.
        model: The model that local fluency reads, unsteered. A chat judge doesn't use it.
        chat: Whether local fluency uses the chat template. It should be the task's. None uses it if there is one.
        embedder: The hub name or folder of the sentence embedder for local relevance. It loads on first use.

    Returns:
        Both measures. A judge's run from 0 to 2, with floors of 1; local ones from 0 to 1, with floors of 0.6 and 0.2.

    Raises:
        InputError: `judge` is malformed or is not a chat judge, or `embedder` is blank.
        ModelError: The local measures' `model` isn't supported.

    Examples:
        >>> il.judges.quality(None, model).fluency(["Name a fruit."], ["An apple."])
    """
    if judge is None:
        likelihood = partial(_perplexity_fluency, model, chat)
        similarity = partial(_similarity, TextModel(embedder, head=False))
        local = partial(Measure, scale=(0.0, 1.0))
        name = as_lens(model).name
        hub = embedder if on_hub(embedder) else None
        version = f"{name} {_FLUENCY_VERSION}"
        return Quality(
            local("perplexity_fluency", judge=name, floor=0.6, function=likelihood, _identity=version),
            local("embedding_similarity", judge=str(embedder), floor=0.2, function=similarity, _identity=hub),
        )
    judge = resolve(judge)
    if not isinstance(judge, ChatJudge):
        raise InputError(
            f"{judge.name} can't rate fluency or relevance. Give a chat judge ('chat:MODEL' or "
            "'openai:MODEL'), or none for the local measures."
        )
    rated = partial(Measure, judge=judge.name, scale=(0.0, 2.0), floor=1.0, _identity=judge._identity())
    return Quality(
        rated("fluency", function=partial(judge.rate, FLUENCY)),
        rated("relevance", function=partial(judge.rate, RELEVANCE)),
    )


def repetition(text: str) -> float:
    """The share of characters that lie in a run seen earlier in the text."""
    text = " ".join(text.casefold().split())
    width = min(16, max(6, len(text) // 3))
    seen: set[str] = set()
    repeated: set[int] = set()
    for start in range(len(text) - width + 1):
        run = text[start : start + width]
        if run in seen:
            repeated.update(range(start, start + width))
        seen.add(run)
    return len(repeated) / max(len(text), 1)


def _perplexity_fluency(model: Any, chat: bool | None, requests: list[str], texts: list[str]) -> list[float]:
    encoder = adapter_of(model).encoder(chat)
    prompts = [encoder(Prompt(context=request)) for request in requests]
    results = log_prob(model, prompts, list(map(as_reply, prompts, texts)), chat=chat)
    scores = []
    for text, result in zip(texts, results, strict=True):
        surprise = -result.total - _ALLOWANCE
        likely = min(
            np.interp(surprise / len(result.per_token), _PER_TOKEN, (1, 0)),
            np.interp(surprise / _cost_of_guessing(text), _SHARE_OF_GUESSING, (1, 0)),
        )
        scores.append(float(likely) * (1 - repetition(text)) if any(map(str.isalnum, text)) else 0.0)
    return scores


def _cost_of_guessing(text: str) -> float:
    """The nats that it takes to guess a text's bytes, without its spaces, from how often each occurs in it.

    A few bytes show little of their alphabet, so the cost is never below the allowance.
    """
    counts = Counter("".join(text.split()).encode())
    entropy = sum(count * math.log(counts.total() / count) for count in counts.values())
    return max(entropy, _ALLOWANCE)


def _similarity(embedder: TextModel, requests: list[str], texts: list[str]) -> list[float]:
    return (embedder.embed(requests) * embedder.embed(texts)).sum(1).clamp(0, 1).tolist()
