"""The errors that a user can mend. Each message says what to change."""

import contextlib
import logging
import math
import numbers
import os
import sys
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sized
from typing import Any

_KEPT = "The finished work is this error's .result."

_WARNED: dict[str, dict[Any, Any]] = {}  # By file, the warnings that have been shown.


class InstrlensError(Exception):
    """Base of every error that instrlens raises on purpose.

    Attributes:
        result: The work that was finished before the error, marked as `partial`. None if there is none.

    Examples:
        >>> try:
        ...     result = il.find_onset(model, dataset)
        ... except il.InstrlensError as error:
        ...     result = error.result
    """

    result: Any = None

    def __str__(self) -> str:
        return self._message() if self.result is None else f"{self._message()} {_KEPT}"

    def _message(self) -> str:
        return super().__str__()


class InputError(InstrlensError, ValueError):
    """An argument, prompt, span or file can't be used as given. It is a `ValueError` too.

    Examples:
        >>> try:
        ...     il.encode(model, "[INSTR]This tag is never closed.")
        ... except il.InputError as error:
        ...     print(error)
    """


class CheckError(InputError):
    """A `check=` raised an error on a reply, or gave no verdict. It holds the work so far.

    Args:
        problem: What the check did.
        reply: The text that it was given.

    Attributes:
        reply: That text.
        result: The result for the pairs or turns that were done, marked as `partial`. None if there is none yet.

    Examples:
        >>> try:
        ...     result = il.find_onset(model, pairs, check=lambda reply: reply[0] == "A")
        ... except il.CheckError as error:
        ...     result = error.result
    """

    def __init__(self, problem: str, reply: str) -> None:
        super().__init__(problem, reply)
        self.reply = reply

    def _message(self) -> str:
        return (
            f"On the reply {self.reply!r}, the check {self.args[0]}. Make it give True or False for any text."
        )


class ModelError(InstrlensError, RuntimeError):
    """The model can't be loaded, isn't supported, or can't finish the run. It is a `RuntimeError` too.

    Examples:
        >>> try:
        ...     model = il.load("google-t5/t5-small")  # It is not a decoder-only model.
        ... except il.ModelError as error:
        ...     print(error)
    """


class FitError(InstrlensError):
    """The fit learnt nothing, or its method doesn't help or is over the budget of harm.

    Args:
        report: What the fit measured. It is None with `max_harm=None`.
        result: The method that it learnt, which has its own report.

    Attributes:
        report: That `FitReport`, or None. Its `plot()` draws the rates.
        result: That method, or None. To accept it without fitting again, use it as any other.

    Examples:
        >>> try:
        ...     boost = il.HeadBoost.fit(model, prompts, check=is_french)
        ... except il.FitError as error:
        ...     error.report.plot()
    """

    NOTHING_LEARNT = "No step lowered the loss. Give more replies, or lower sparsity or learning_rate."

    def __init__(self, report: Any, result: Any) -> None:
        super().__init__(report, result)
        self.report = report
        self.result = result

    def __str__(self) -> str:
        if self.report is None:
            return self.NOTHING_LEARNT
        accept = "\nTo accept the method without fitting again, take this error's .result."
        return self.report.summary() + ("" if self.result is None else accept)


class Interrupted(KeyboardInterrupt):
    """Ctrl-C during an analysis or a fit. It is a `KeyboardInterrupt` that holds the work so far.

    Args:
        result: That work.
        done: How much it is, in words.

    Attributes:
        result: An analysis's result for the pairs that were done, marked as `partial`; or a fit's best table.

    Examples:
        >>> try:
        ...     result = il.find_onset(model, dataset)
        ... except il.Interrupted as stopped:
        ...     result = stopped.result
    """

    def __init__(self, result: Any, done: str) -> None:
        super().__init__(result, done)
        self.result = result

    def __str__(self) -> str:
        return f"{self.args[1]}. The result is this error's .result; in a notebook, sys.last_value.result."


@contextlib.contextmanager
def keeping_work(finished: Sized, units: str, partial_result: Callable[[], Any]) -> Iterator[None]:
    """Give the finished work to whatever ends a `with` block early, as its `.result`.

    Ctrl-C becomes `Interrupted`. An error keeps its own type, and its `.result` is None if nothing was finished.

    Args:
        finished: The pieces of work that are done. The block adds to it.
        units: What those pieces are, such as "turns".
        partial_result: Makes a result of them. If it gives None, Ctrl-C stays a plain `KeyboardInterrupt`.
    """
    try:
        yield
    except KeyboardInterrupt:
        if (result := partial_result()) is None:
            raise KeyboardInterrupt from None
        raise Interrupted(result, f"{len(finished)} {units} were measured") from None
    except Exception as error:
        attributes = vars(error)
        attributes["result"] = partial_result() if len(finished) else None
        if not isinstance(error, InstrlensError):  # Python prints an error's notes below its message.
            notes = [note for note in attributes.get("__notes__", []) if note != _KEPT]
            attributes["__notes__"] = notes if attributes["result"] is None else [*notes, _KEPT]
        raise


@contextlib.contextmanager
def faults_in(place: object) -> Iterator[None]:
    """Put `place`, such as a file or a row, before the message of an `InputError` from a `with` block."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {error}") from error


def warn(message: str) -> None:
    """Give a warning that points at the user's own call."""
    ours = os.path.dirname(__file__), contextlib.__file__
    if sys.version_info >= (3, 12):
        warnings.warn(message, stacklevel=2, skip_file_prefixes=ours)
        return
    # Before that, `warnings` can't skip our files, but `logging` can name each caller.
    callers = (logging.root.findCaller(stacklevel=level)[:2] for level in range(1, 100))
    file, line = next((caller for caller in callers if not caller[0].startswith(ours)), (__file__, 0))
    warnings.warn_explicit(message, UserWarning, file, line, registry=_WARNED.setdefault(file, {}))


def check_options(options: Mapping[str, Any], kind: type) -> None:
    """Refuse a keyword that the `TypedDict` `kind` doesn't declare, as Python does for a function's own."""
    for name in options.keys() - kind.__annotations__.keys():
        raise TypeError(
            f"Got an unexpected keyword argument {name!r}. The shared ones are {[*kind.__annotations__]}."
        )


def check_count(name: str, value: Any, *, minimum: int = 1) -> None:
    """Refuse anything but a whole number of at least `minimum`."""
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise InputError(f"{name} must be a whole number of at least {minimum}, not {value!r}.")


def check_finite(name: str, value: Any) -> None:
    """Refuse anything but a finite real number."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not math.isfinite(value):
        raise InputError(f"{name} must be a finite number, not {value!r}.")


def check_positive(name: str, value: Any) -> None:
    """Refuse anything but a finite number above 0."""
    check_finite(name, value)
    if value <= 0:
        raise InputError(f"{name} must be above 0, not {value!r}.")


def check_flag(name: str, value: Any) -> None:
    """Refuse anything but True or False. The text "false" would count as true."""
    if value not in (True, False):
        raise InputError(f"{name} must be True or False, not {value!r:.60}.")


def check_choice(name: str, value: Any, choices: Collection[str]) -> None:
    """Refuse anything but one of `choices`."""
    if not isinstance(value, str) or value not in choices:
        raise InputError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}.")


def check_not_table(name: str, values: Any) -> None:
    """Refuse a table, or a mapping, in place of a list. A loop over it would give its column names or keys."""
    if hasattr(values, "columns"):
        raise InputError(f"{name} must be a list, not a table. Give one of its columns.")
    if isinstance(values, Mapping):
        raise InputError(f"{name} must be a list, not a {type(values).__name__}. Give its values, as a list.")
