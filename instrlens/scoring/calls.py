"""A server logs a row for each call, with its history. Join such rows, so that each reply counts once.

A row goes on from another if its history is that row's requests and answers, or the last of them. System turns, tool
use and reasoning are not compared, since servers rewrite those. Whole chats may begin alike by chance, so a log is
taken for one of calls only if most of its rows that have a history go on from a row of their own.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from instrlens.errors import InputError
from instrlens.prompts import after_reasoning
from instrlens.scoring.turns import Conversation, Exchange, checked_chats

Said = tuple[str, str | None]  # A request and its answer.


@dataclass
class _Call:
    """A row, with the requests and answers of its conversation up to there."""

    row: Conversation
    said: list[Said]
    before: "_Call | None" = None
    is_continued: bool = False


def conversations_in(chats: Any) -> list[Conversation]:
    """The conversations of one chat, or of a log."""
    rows = [Conversation.of(*both) for both in enumerate(checked_chats(chats))]
    if not any(row.exchanges for row in rows):
        raise InputError("There is no turn to answer. Give a chat with a user's message.")
    calls = _linked([row for row in rows if row.exchanges and not row.ends_in_call])
    if 2 * sum(call.is_continued for call in calls) <= sum(len(call.row.exchanges) > 1 for call in calls):
        return rows
    chains = defaultdict(list)
    for call in calls:
        first = call
        while first.before is not None:
            first = first.before
        chains[first.row.index].append(call)
    return sorted(map(_joined, chains.values()), key=lambda one: one.index)


def _linked(rows: Sequence[Conversation]) -> list[_Call]:
    """Each row with the one that it goes on from, shortest first. Two go on from one only if a call was repeated."""
    calls = []
    ending_in = defaultdict[Said, list[_Call]](list)
    for row in sorted(rows, key=lambda row: len(row.exchanges)):
        *history, last = map(_said, row.exchanges)
        # A row may hold only its request. The next one then has its reply.
        ends = [*ending_in[history[-1]], *ending_in[history[-1][0], None]] if history else []
        earlier = [call for call in ends if _leads_to(call, history)]
        before = min(earlier, key=lambda call: call.is_continued, default=None)
        if before is not None:
            before.is_continued = True
            history = [*before.said[:-1], history[-1]]
        calls.append(_Call(row, [*history, last], before))
        ending_in[last].append(calls[-1])
    return calls


def _leads_to(call: _Call, history: Sequence[Said]) -> bool:
    """Only a history that has been seen to grow can have lost its start."""
    said = call.said if call.before is None else call.said[-len(history) :]
    return said[:-1] == history[:-1]


def _said(exchange: Exchange) -> Said:
    requests = [str(message["content"]).strip() for message in exchange.asked if message["role"] == "user"]
    answer = after_reasoning(exchange.reply["content"]).strip() if exchange.reply else None
    return "".join(requests[-1:]), answer


def _joined(calls: Sequence[_Call]) -> Conversation:
    """The first row's turns, and then the last turn of each other row."""
    first, *later = calls
    exchanges = list(first.row.exchanges)
    turns = {first.row.index: len(exchanges) - 1}
    origins = dict.fromkeys(range(len(exchanges)), first.row.chat.origin)
    for call in later:
        assert call.before is not None
        earlier = turns[call.before.row.index]
        if exchanges[earlier].reply is None:
            exchanges[earlier] = exchanges[earlier]._replace(reply=call.row.exchanges[-2].reply)
            origins[earlier] = call.row.chat.origin
        turns[call.row.index] = len(exchanges)
        origins[len(exchanges)] = call.row.chat.origin
        exchanges.append(call.row.exchanges[-1])
    rows = {turns[call.row.index]: call.row for call in later}
    return replace(calls[-1].row, exchanges=exchanges, calls=rows, origins=origins)
