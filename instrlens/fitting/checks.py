"""A user's check of a reply's text, and the verdicts that it leads to."""

import inspect
import re
from collections.abc import Callable
from typing import Any

from instrlens.errors import CheckError, InputError

Check = Callable[[str], Any]
"""From a reply's text to whether it keeps the rule."""


class Checker:
    """Asks a check about each distinct reply once, and accepts nothing but a yes or a no."""

    def __init__(self, check: Check) -> None:
        if not callable(check) or inspect.isclass(check):
            advice = " For a judge, write judge.check('the trait')." if hasattr(check, "probability") else ""
            raise InputError(
                f"A check is a function from a reply's text to True or False, not {check!r:.80}.{advice}"
            )
        self.check = check
        self.name = getattr(check, "__name__", type(check).__name__)
        self.answers: dict[str, bool] = {}

    def passes(self, reply: str) -> bool:
        """The check's own answer. A regular expression's match is a yes, and None a no."""
        if reply not in self.answers:
            try:
                said = self.check(reply)
            except CheckError:
                raise
            except Exception as error:
                raise CheckError(f"raised {type(error).__name__} ({error})", reply) from error
            said = said.tolist() if hasattr(said, "tolist") else said
            # A score of 0.1 or the text "no" would count as a yes.
            if not (
                said is None
                or isinstance(said, re.Match)
                or (isinstance(said, int | float) and said in (0, 1))
            ):
                raise CheckError(f"gave {said!r:.80}", reply)
            self.answers[reply] = bool(said)
        return self.answers[reply]
