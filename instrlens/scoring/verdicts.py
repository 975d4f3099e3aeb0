"""What can be said of one reply under one rule."""

PASSES = "passes"
FAILS = "fails"
LOOPS = "loops"
RECITES = "recites"
BROKEN = "broken"
CUT_OFF = "cut_off"
NOT_APPLICABLE = "not_applicable"

UNSOUND = (LOOPS, RECITES, BROKEN)
"""No reader would accept such a reply, whatever a check says of it."""


def describe_limit(max_new_tokens: int | None) -> str:
    """How much of each reply was judged, for a result's summary."""
    return "whole replies" if max_new_tokens is None else f"the first {max_new_tokens} tokens of each reply"
