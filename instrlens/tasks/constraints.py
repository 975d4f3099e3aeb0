"""IFEval's constraints, through lm-eval's checkers. Here they are deterministic and download nothing."""

import json
import os
import random
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any
from unittest import mock

from instrlens.errors import InputError
from instrlens.judges import named_check
from instrlens.scoring import Constraint, Example
from instrlens.tasks.scorers import by_rule

HEADING = "Your response should follow the instructions below:"
NEED_SENTENCES = {"length_constraints:number_sentences", "change_case:capital_word_frequency"}
GET_SENTENCES = "To get it, run: python -m nltk.downloader punkt_tab"
_LOCK = threading.Lock()


@cache
def lm_eval_utils() -> Any:
    """lm-eval's module for IFEval."""
    # Its import downloads NLTK's data on rank 0 alone, and sets variables of its own.
    try:
        with mock.patch.dict(os.environ, LOCAL_RANK="1"):
            from lm_eval.tasks.ifeval import utils
    except ImportError as error:
        raise InputError(
            f"IFEval needs lm-eval ({error}). Run: pip install 'lm-eval[ifeval]>=0.4.13,<0.5'"
        ) from error
    return utils


def has_sentence_data() -> bool:
    """Whether NLTK can split sentences, which the constraints of `NEED_SENTENCES` ask of it."""
    lm_eval_utils()
    import nltk

    try:
        return bool(nltk.data.find("tokenizers/punkt_tab/english/"))
    except LookupError:
        return False


@contextmanager
def _seeded(key: int) -> Iterator[None]:
    """A checker draws any argument that it can't use, such as the letter "#", and detects languages at random."""
    lm_eval_utils()  # If the extra is missing, this says how to get it.
    from langdetect import detector_factory

    with _LOCK:
        detector_factory.init_factory()
        detectors = detector_factory._factory
        seed = detectors.seed
        state = random.getstate()
        detectors.set_seed(0)
        random.seed(key)
        try:
            yield
        finally:
            detectors.set_seed(seed)
            random.setstate(state)


def _built(kind: str, arguments: Mapping[str, Any]) -> tuple[Any, str]:
    """A checker that has been given its arguments, and its description of the constraint."""
    checkers = lm_eval_utils().instructions_registry.INSTRUCTION_DICT
    if kind not in checkers:
        raise InputError(f"lm-eval has no checker for {kind!r}. It has {', '.join(sorted(checkers))}.")
    checker = checkers[kind](kind)
    if missing := set(checker.get_instruction_args_keys()) - arguments.keys():
        raise InputError(
            f"{kind} needs {sorted(missing)} in kwargs, or its checker would draw them at random."
        )
    try:
        return checker, checker.build_description(**arguments)
    except (TypeError, ValueError, KeyError, AttributeError) as error:
        raise InputError(f"The checker of {kind} refuses {arguments!r:.100}: {error}.") from error


def _draws_at_random(kind: str, arguments: Mapping[str, Any]) -> bool:
    """Whether a checker puts a random value in place of an argument, as it does for the letter "#"."""
    with _seeded(0):
        before = random.getstate()
        _built(kind, arguments)
        return random.getstate() != before


def _need_sentence_data(kind: str) -> None:
    if kind in NEED_SENTENCES and not has_sentence_data():
        raise InputError(f"{kind} needs NLTK's sentence data. {GET_SENTENCES}")


def _follows(kind: str, arguments: Mapping[str, Any], reply: str) -> bool:
    """IFEval's strict verdict. The checker is built anew, since unpickling one would download NLTK's data."""
    with _seeded(0):
        checker, _ = _built(kind, arguments)
        return bool(reply.strip() and checker.check_following(reply))


def ifeval_check(kind: str, **arguments: Any) -> Any:
    """Make a `check=` from one of IFEval's checkers. It is strict and deterministic, and a blank reply fails.

    Args:
        kind: The constraint's id in IFEval, such as "punctuation:no_comma".
        **arguments: All of its checker's arguments, as in IFEval's `kwargs`. One that is None is left out.

    Returns:
        A function from a reply's text to True or False. Its `rule` is the checker's own wording of the constraint.

    Raises:
        InputError: The kind is unknown, an argument is missing or is one that the checker can't use, or the extra
            `ifeval` or the sentence data that the kind needs is not installed.

    Examples:
        >>> check = il.tasks.ifeval_check("keywords:existence", keywords=["banana"])
        >>> il.find_onset(model, il.datasets.from_rule(check.rule, requests), check=check)
    """
    arguments = {name: value for name, value in arguments.items() if value is not None}
    for name in ("keywords", "forbidden_words"):
        if isinstance(arguments.get(name), str):  # The checker would take each letter for a word.
            raise InputError(f"{name} must be a list of words, such as {[arguments[name]]}.")
    if _draws_at_random(kind, arguments):
        raise InputError(
            f"The checker of {kind} can't use {arguments!r:.100}, and would draw a value at random. Give another."
        )
    _need_sentence_data(kind)
    shown = json.dumps(arguments, ensure_ascii=False, default=repr) if arguments else ""
    check = named_check(f"ifeval:{kind}{shown}", _follows, kind, arguments)
    _, check.rule = _built(kind, arguments)
    return check


def constrained(
    request: str, key: int, kinds: Sequence[str], arguments: Sequence[Mapping[str, Any]]
) -> Example:
    """An example whose instruction is a heading and each checker's own description of its constraint."""
    given = [{name: value for name, value in some.items() if value is not None} for some in arguments]
    lines = [HEADING]
    for kind, some in zip(kinds, given, strict=True):
        with _seeded(key):
            _, description = _built(kind, some)
        lines.append(f"- {description}")
    # Where a checker fixes the request that is to be repeated, a reworded one could never pass.
    request = next((some["prompt_to_repeat"] for some in given if "prompt_to_repeat" in some), request)
    answer = {"key": key, "instruction_id_list": list(kinds), "kwargs": given}
    return Example(request, instruction="\n".join(lines), answer=answer)


def is_fixed(example: Example) -> bool:
    """Whether its checkers use the arguments that it has."""
    return not any(map(_draws_at_random, example.answer["instruction_id_list"], example.answer["kwargs"]))


def _keeps(example: Example, reply: str, way: str) -> Iterator[bool]:
    """The verdict on each of an example's constraints, "strict" or "loose"."""
    utils = lm_eval_utils()
    key = example.answer["key"]
    test = getattr(utils, f"test_instruction_following_{way}")

    for kind, arguments in zip(example.answer["instruction_id_list"], example.answer["kwargs"], strict=True):
        _need_sentence_data(kind)
        with _seeded(key):
            verdict = test(utils.InputExample(key, [kind], example.text, [arguments]), reply)
        yield bool(verdict.follow_all_instructions)


def _checks(example: Example, reply: str) -> list[Constraint]:
    kinds = example.answer["instruction_id_list"]
    return list(map(Constraint, kinds, _keeps(example, reply, "strict"), _keeps(example, reply, "loose")))


SCORER = by_rule(lambda example, reply: all(_keeps(example, reply, "strict")), constraints=_checks)
