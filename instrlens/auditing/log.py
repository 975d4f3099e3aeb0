"""The log that is being audited: its conversations, and the turns that have been judged so far."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from instrlens.auditing.records import AuditedTurn, RuleAtTurn
from instrlens.prompts import SYSTEM_ROLES, Chat, places_of
from instrlens.scoring import NOT_APPLICABLE, Conversation, Reply, Rule, Scorer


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
            origin=conversation.origins.get(turn, conversation.chat.origin),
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
