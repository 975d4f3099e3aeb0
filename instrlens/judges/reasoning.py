"""The reasoning that some chat models write before they answer."""

OPEN = "<think>"
CLOSE = "</think>"
# The default cap on a chat judge's reply: room to reason, and an end to a loop.
MAX_TOKENS = 2048


def final_answer(reply: str) -> str:
    """What follows the reasoning; nothing if that never ends. Its opening tag may have been in the prompt."""
    answer = reply.rpartition(CLOSE)[2]
    return "" if answer.lstrip().startswith(OPEN) else answer


def ends_in_reasoning(prompt: str) -> bool:
    """Whether a chat template has opened the reasoning, so that the reply starts inside it."""
    return prompt.rstrip().endswith(OPEN)
