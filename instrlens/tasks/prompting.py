"""The prompt that an example gives."""

from instrlens.errors import InputError
from instrlens.prompts import Chat, Prompt, with_rule, without_rule
from instrlens.scoring import Example, system_text


def prompt_of(
    example: Example,
    instruction: str,
    system: bool = False,
    *,
    instruction_last: bool = False,
    instructed: bool = True,
) -> Prompt | Chat:
    """Make an example's prompt, in which the instruction is the span and all text stays text.

    Args:
        example: The request, and any history. Its own `instruction` is not looked at.
        instruction: What the model is told to do. If the history's system turn holds it, it stays there.
        system: Put the instruction in the system turn. With a history it goes there in any case, after whatever
            else that turn says.
        instruction_last: Put the instruction at the end of the user's turn, not at its top.
        instructed: False leaves the instruction out, and takes it out of the history's system turn.

    Returns:
        A `Chat` if the example has a history, and otherwise a `Prompt`.

    Raises:
        InputError: `instruction_last` goes with a system turn or a history, or the history's system turn holds the
            instruction several times.
    """
    if not example.history:
        said = instruction if instructed else ""
        return Prompt(
            instruction=said, context=example.text, system=system, instruction_last=instruction_last
        )
    if instruction_last:
        raise InputError("With a history, the instruction is in the system turn. Leave out instruction_last.")
    rule = instruction.strip()
    if rule and rule in system_text(example.history):
        chat = Chat(example.messages, instruction=rule)
        return chat if instructed else Chat(without_rule(chat), instruction="")
    chat = Chat(example.messages, instruction="")
    return with_rule(chat, rule) if rule and instructed else chat
