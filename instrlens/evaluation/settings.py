"""A method at one setting, and the prompt that it gives an example."""

from dataclasses import dataclass, replace

from instrlens.evaluation.logs import LoggedTurn, PromptChange
from instrlens.fitting import Lora
from instrlens.prompts import JOIN, SYSTEM_ROLES, Chat, Encoded, Encoder, Prompt, Turn, to_turns
from instrlens.steering import Guidance, HeadMethod, Method, Recipe, parts_of, to_recipe, ungated
from instrlens.tasks import Example, Task, instruction_of, prompt_of


@dataclass(frozen=True)
class Setting:
    """What to try. `steer` is None where only the prompt changes, or the weights.

    Attributes:
        instructed: The prompt holds the instruction.
        shots: Solved examples that come first.
        repeated: The instruction comes both before the request and after it.
        lora: Its model answers, in place of the user's.
        change: What is done to the prompt of a logged turn.
    """

    label: str
    steer: Method | None
    instructed: bool
    strength: float | None = None
    layer: int | None = None
    shots: tuple[Example, ...] = ()
    repeated: bool = False
    lora: Lora | None = None
    change: PromptChange | None = None

    @classmethod
    def of(cls, method: Method, label: str | None = None, strength: float | None = None) -> "Setting":
        """The prompt holds the instruction exactly when the method acts on a span."""
        instructed = any(isinstance(part, HeadMethod | Guidance) for part in parts_of(ungated(method)))
        return cls(label or repr(method), method, instructed, strength, getattr(method, "layer", None))

    @property
    def key(self) -> Recipe | None:
        """What it does to the model, as an input of a step. None for a user's own class, which may have changed."""
        if self.lora is None:
            return to_recipe(self.steer)
        return [{"class": "Lora", "weights": self.lora.checksum, "scale": self.lora.scale}]

    def prompt(self, encoder: Encoder, task: Task, example: Example) -> Encoded:
        """What the model reads."""
        if isinstance(example, LoggedTurn):
            return encoder((self.change or PromptChange(task.instruction))(example.chat))
        if self.shots:
            return encoder(_with_shots(task, example, self.shots, encoder.templated))
        instruction = instruction_of(task, example)
        if self.repeated:
            example = replace(example, request=JOIN.join([example.request, instruction]))
        last = task.instruction_last and not self.repeated
        return encoder(
            prompt_of(example, instruction, task.system, instruction_last=last, instructed=self.instructed)
        )

    def stops(self, encoder: Encoder) -> list[str]:
        """What ends a reply among solved examples that no template parts, before the model invents another."""
        if not self.shots or encoder.templated:
            return []
        return [] if any(JOIN in shot.reply.strip() for shot in self.shots) else [JOIN]


INSTRUCTED = Setting("", None, True)
UNINSTRUCTED = Setting("", None, False)


def _with_shots(task: Task, example: Example, shots: tuple[Example, ...], templated: bool) -> Chat | Prompt:
    """Earlier turns with their right replies. An instruction that all share is said once, if in a system turn."""
    chats = [
        to_turns(
            prompt_of(one, instruction_of(task, one), task.system, instruction_last=task.instruction_last)
        )
        for one in (*shots, example)
    ]
    once = task.system and len({chat[0].text for chat in chats}) == 1
    turns = chats[0][:1] if once else []
    for one, chat in zip((*shots, example), chats, strict=True):
        turns += chat[1:] if once else _without_system_role(chat)
        turns.append(Turn("assistant", one.reply))
    if not templated:
        return Prompt(context=JOIN.join(turn.text for turn in turns[:-1]) + JOIN)
    return Chat([turn.message for turn in turns[:-1]])


def _without_system_role(chat: list[Turn]) -> list[Turn]:
    """A chat that can follow another: the user says what its system turn did."""
    first, *others = chat
    if first.role not in SYSTEM_ROLES:
        return chat
    if others[0].role != "user":
        return [Turn("user", first.text), *others]
    return [Turn("user", JOIN.join([first.text, others[0].text])), *others[1:]]
