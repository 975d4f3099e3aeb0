"""The log that is audited: a user's chats with any edit of the system prompt, and the turns judged so far."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from instrlens.auditing.records import NO_TURN, REPEATED, AuditedTurn, RuleAtTurn
from instrlens.engine import Steering
from instrlens.errors import InputError
from instrlens.prompts import SYSTEM_ROLES, Chat, places_of, rule_as_held, with_systems, without_text
from instrlens.scoring import (
    NOT_APPLICABLE,
    Conversation,
    Reply,
    Rule,
    Scorer,
    checked_chats,
    conversations_in,
    naming_chat,
)
from instrlens.steering import Decoding, FittedMethod, Method, parts_of

System = str | Callable[[str], str]


class Log:
    """Each step of an audit adds to this, so that whatever is finished can be kept.

    Attributes:
        n_examples: So many turns open each chat as solved examples. They are a part of its prompt.
        left_out: How many turns, chats or changes were left out, by reason.
        wordings: Each sentence that was weighed, with how many wordings it has among the chats.
    """

    def __init__(self, conversations: Sequence[Conversation], rules: Sequence[Rule], n_examples: int) -> None:
        self.n_examples = n_examples
        self.conversations = {one.index: one for one in conversations}
        self.scorers = {rule.text: Scorer.of(rule) for rule in rules}
        self.turns: list[AuditedTurn] = []
        self.left_out = Counter[str]()
        self.wordings: dict[str, int] = {}

    @property
    def n_unanswered(self) -> int:
        """How many turns have no reply."""
        return sum(len(one.unanswered) for one in self.conversations.values())

    def judge(self, conversation: Conversation, turn: int, reply: Reply, *, is_logged: bool) -> None:
        """Record each rule's verdict on a reply."""
        systems = [message["content"] for message in reply.messages if message["role"] in SYSTEM_ROLES]
        requests = [message["content"] for message in reply.messages if message["role"] == "user"]
        rules = {}
        for rule, scorer in self.scorers.items():
            is_in_prompt = any(places_of(rule, text) for text in systems)
            verdict = scorer.verdict(reply) if is_in_prompt else NOT_APPLICABLE
            rules[rule] = RuleAtTurn(verdict=verdict, is_in_prompt=is_in_prompt)
        judged = AuditedTurn(
            chat=conversation.index,
            number=turn + 1,
            request=requests[-1] if requests else "",
            reply=reply.text,
            is_logged=is_logged,
            is_cut_off=reply.is_unfinished,
            rules=rules,
        )
        self.turns.append(judged)

    def in_order(self) -> list[AuditedTurn]:
        """The judged turns, chat by chat."""
        return sorted(self.turns, key=lambda turn: (turn.chat, turn.number))

    def prompt(self, turn: AuditedTurn, without: Sequence[int] = ()) -> Chat:
        """All that comes before a turn's reply, but for the earlier turns whose numbers are in `without`."""
        return self.conversations[turn.chat].prompt(turn.number - 1, [number - 1 for number in without])

    def verdict(self, rule: str, turn: AuditedTurn, reply: Reply) -> str:
        """The verdict on another reply to a turn. The rule's `when` and its check see the turn's own messages."""
        own = self.conversations[turn.chat].messages(turn.number - 1)
        return self.scorers[rule].verdict(replace(reply, messages=own))


def edit_of(system: System | None, without: str | None) -> System | None:
    """The one edit of the system prompt that the user asks for, if any."""
    if without is None:
        return system
    if system is not None:
        raise InputError("Give either system or without.")
    if not isinstance(without, str) or not without.strip():
        raise InputError(f"without is a text to take out of the system prompt, not {without!r:.60}.")
    return partial(without_text, without)


def log_of(
    chats: Any,
    rules: Sequence[Rule],
    system: System | None,
    steer: Steering | None,
    *,
    regenerate: bool,
    n_examples: int,
) -> Log:
    """The log, before any turn is judged."""
    given = checked_chats(chats)
    if isinstance(system, str) and len({repr(_system_of(chat)) for chat in given}) > 1:
        raise InputError(
            "The chats have different system prompts, and one text would replace them all. Edit each one's own, as "
            "in system=lambda text: text.replace(old, new), or with --replace OLD NEW."
        )
    marked = []
    for index, chat in enumerate(given):
        with naming_chat(index):
            marked.append(_marked(chat, system, steer))
    conversations = conversations_in(marked)
    if system is not None and [chat.messages for chat in given] == [chat.messages for chat in marked]:
        raise InputError("The edit leaves every system prompt as it was. Check the text that it replaces.")
    if not any(rule_as_held(chat, rule.text) for chat in marked for rule in rules):
        raise InputError(f"No rule is in any chat's system turn. Copy {rules[0].text!r} from there exactly.")
    for conversation in conversations if regenerate else ():
        for turn in range(n_examples, len(conversation.exchanges)):
            conversation.answer(turn, None)
    log = Log(conversations, rules, n_examples)
    log.left_out[REPEATED] = len(given) - len(conversations)
    log.left_out[NO_TURN] = sum(not one.exchanges or one.ends_in_call for one in conversations)
    return log


def _system_of(chat: Chat) -> Sequence[Mapping[str, Any]]:
    """The chat's first message, if that is its system prompt."""
    return [message for message in chat.messages[:1] if message["role"] in SYSTEM_ROLES]


def _marked(chat: Chat, system: System | None, steer: Steering | None) -> Chat:
    """A chat with its edited system prompt. It has an instruction only if something is steered."""
    messages = chat.messages
    if isinstance(system, str):
        messages = [{"role": "system", "content": system}, *messages[len(_system_of(chat)) :]]
    elif system is not None:
        messages = with_systems(chat, lambda text: _edited(system, text))
    unmarked = replace(chat, messages=messages, instruction="")
    if steer is None:
        return unmarked
    method = Decoding.of(steer).steer
    parts = parts_of(method) if isinstance(method, Method) else ()
    own = [part.instruction for part in parts if isinstance(part, FittedMethod) and part.instruction]
    fitted = rule_as_held(unmarked, own[0]) if own and not chat.markup else ""
    return replace(unmarked, instruction=chat.instruction or fitted or None)


def _edited(edit: Any, text: str) -> str:
    edited = edit(text) if callable(edit) else edit
    if not isinstance(edited, str):
        raise InputError(f"system is a text, or a function from one text to another. It gave {edited!r:.60}.")
    return edited
