"""`diagnose`: which rule of a system prompt is lost, at which turn, and why.

1. At each turn of the chat, write the model's greedy reply, and give it to each rule's check.
2. Measure that reply's attention on each rule, and each rule's pull: the log-probability that it loses without it.
3. Where a rule is first dropped, ask the same request with no history. That tells a chat's fault from a request's.
"""

import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

from typing_extensions import Unpack

from instrlens.analyses.diagnosis import NO_DROP, DiagnosedTurn, Diagnosis, RuleAtTurn
from instrlens.engine import EngineOptions, Model, adapter_of, memory_limit
from instrlens.errors import InputError, check_count, check_options, keeping_work
from instrlens.keywords import takes_keywords_of
from instrlens.prompts import INSTRUCTION, SYSTEM_ROLES, Chat, check_fits, check_roles, to_turns, without_rule
from instrlens.results import progress_bar
from instrlens.scoring import CUT_OFF, NOT_APPLICABLE, PASSES, Check, Reply, Rule, Scorer
from instrlens.steering import Generation, generate, log_prob, read_attention


@takes_keywords_of(EngineOptions)
def diagnose(
    model: Model,
    messages: Sequence[Mapping[str, Any]] | Chat,
    rules: Rule | Sequence[Rule] | Mapping[str, Check],
    *,
    max_new_tokens: int | None = None,
    chat: bool | None = None,
    **options: Unpack[EngineOptions],
) -> Diagnosis:
    """Find, for each rule of a system prompt and each turn of a chat, whether the model keeps it and how it acts.

    The model writes its own greedy reply at every turn. The chat's own replies are the history of later turns, and
    are checked too. Where a user's message has none, the model's goes into the history. From the first turn whose
    reply has no room in the context, turns are left out, and counted in `n_too_long`.

    Args:
        model: The model that answers.
        messages: The chat, from its system message on, as a list or an `il.Chat`. All of it is plain text.
        rules: Each `il.Rule`, whose text stands in the system turn. A mapping from texts to checks will also do.
        max_new_tokens: Judge only so many tokens of each reply. None reads replies to their end.
        chat: Whether to use the chat template. None uses it if there is one.
        **options: `fast`, `memory_mb` and `progress`, as in every analysis.

    Returns:
        A table and a figure of the verdict, the attention and the pull by rule and turn, and the next step to take.

    Raises:
        InputError: A rule is not in the system turn exactly once, the chat is malformed, or it is too long.
        ModelError: The model is unsupported, its attention can't be read, or memory runs out.
        Interrupted: On Ctrl-C. It is a `KeyboardInterrupt` that holds the turns so far. So does any error.
        CheckError: A check raised an error or gave no verdict. It names the reply.

    Examples:
        >>> il.diagnose(model, messages, [il.Rule("Always answer in French.", is_french)]).plot()
    """
    check_options(options, EngineOptions)
    room = 1 if max_new_tokens is None else max_new_tokens
    check_count("max_new_tokens", room)
    scorers = _scorers(rules)
    whole = messages if isinstance(messages, Chat) else Chat(messages)
    adapter = adapter_of(model)
    encoder = adapter.encoder(chat)
    check_roles(whole)
    places = _places_to_reply(whole)
    for rule in scorers:
        _check_rule(whole, rule, places[0])

    def length_of(history: Sequence[Mapping[str, Any]]) -> int:
        return len(replace(encoder, n_ctx=sys.maxsize)(replace(whole, messages=history)).tokens)

    check_fits(length_of(whole.messages[: places[-1]]), adapter.n_ctx)
    check_fits(length_of(whole.messages[: places[0]]), adapter.n_ctx, new=room)
    how: dict[str, Any] = {"fast": options.get("fast", True)}

    def reply_to(history: Sequence[Mapping[str, Any]]) -> Generation:
        prompt = encoder(replace(whole, messages=history))
        return generate(model, prompt, max_new_tokens=max_new_tokens, progress=False, **how)[0]

    def measure(
        history: Sequence[Mapping[str, Any]], given: Reply | None, earlier: Sequence[DiagnosedTurn]
    ) -> DiagnosedTurn:
        reply = reply_to(history)
        marked = [replace(whole, messages=history, instruction=rule) for rule in scorers]
        spans = [encoder(one).spans[INSTRUCTION] for one in marked]
        attention = read_attention(model, reply.prompt, reply.with_end[:-1], None, spans).nanmean(
            dim=(0, 1, 2)
        )
        without = [encoder(replace(one, messages=without_rule(one), instruction="")) for one in marked]
        [with_all, *others] = log_prob(
            model, [reply.prompt, *without], [reply.with_end] * (1 + len(without)), **how
        )
        said = reply.prompt.messages
        verdicts = {rule: scorer.verdict(Reply.of(reply, max_new_tokens)) for rule, scorer in scorers.items()}
        newly_dropped = [
            rule
            for rule in scorers
            if verdicts[rule] not in NO_DROP and all(turn.rules[rule].verdict in NO_DROP for turn in earlier)
        ]
        alone = reply_to(_without_history(history)) if earlier and newly_dropped else None
        found = {
            rule: RuleAtTurn(
                verdict=verdicts[rule],
                attention=float(share),
                pull=with_all.total - other.total,
                given_passes=None if given is None else _keeps(scorer, replace(given, messages=said)),
                passes_alone=_keeps(scorer, Reply.of(alone, max_new_tokens))
                if alone is not None and rule in newly_dropped
                else None,
            )
            for (rule, scorer), share, other in zip(scorers.items(), attention, others, strict=True)
        }
        request = next(
            message["content"] for message in reversed(said) if message["role"] not in SYSTEM_ROLES
        )
        is_cut_off = reply.stop_reason == "length"
        return DiagnosedTurn(
            request,
            reply.text,
            len(reply.with_end),
            is_cut_off,
            given.text if given else None,
            alone.text if alone else None,
            found,
        )

    turns: list[DiagnosedTurn] = []

    def result(**ending: Any) -> Diagnosis:
        return Diagnosis(list(scorers), turns, max_new_tokens, adapter.provenance(), **ending)

    with memory_limit(options.get("memory_mb")), keeping_work(turns, "turns", lambda: result(partial=True)):
        histories = _histories(whole, places, turns)
        for history, given in progress_bar(histories, len(places), "turn", options.get("progress", True)):
            if length_of(history) + room > adapter.n_ctx:
                break
            turns.append(measure(history, given, turns))
    return result(n_too_long=len(places) - len(turns))


def _scorers(rules: Any) -> dict[str, Scorer]:
    """Each rule's scorer, by its text."""
    if isinstance(rules, Mapping):
        rules = [Rule(text, check) for text, check in rules.items()]
    listed = rules if isinstance(rules, list | tuple) else [rules]
    if not listed or not all(isinstance(rule, Rule) for rule in listed):
        raise InputError("rules is a list of rules, as in [il.Rule('Answer in French.', is_french)].")
    if len({rule.text for rule in listed}) < len(listed):
        raise InputError("Two of the rules have the same text. Give it once, with one check.")
    return {rule.text: Scorer.of(rule) for rule in listed}


def _keeps(scorer: Scorer, reply: Reply) -> bool | None:
    """Whether a reply passes. None if the rule doesn't apply to it, or it was cut off."""
    verdict = scorer.verdict(reply)
    return None if verdict in (NOT_APPLICABLE, CUT_OFF) else verdict == PASSES


def _check_rule(chat: Chat, rule: str, first_reply: int) -> None:
    """Refuse a rule unless one system message has it, ahead of the first reply."""
    turns = to_turns(replace(chat, instruction=rule))
    if not any(turn.marks for turn in turns[:first_reply]):
        raise InputError(
            f"{rule!r} is in a system message that comes after the first reply, so the earlier turns can't keep it. "
            "Move it to the first system message, or leave out those turns."
        )


def _places_to_reply(chat: Chat) -> list[int]:
    """How many messages come before each reply: one follows each user's message, or the last of some tool results.

    A system message that stands between a request and its reply, as a reminder does, comes before that reply too.
    """
    roles = [message["role"] for message in chat.messages] + ["assistant"]
    calls = [bool(message.get("tool_calls")) for message in chat.messages] + [False]
    speakers = [at for at, role in enumerate(roles) if role not in SYSTEM_ROLES]
    places = [
        following if roles[following] == "assistant" else at + 1
        for at, following in pairwise(speakers)
        if roles[at] in ("user", "tool") and roles[following] != "tool" and not calls[following]
    ]
    if not places:
        raise InputError("The chat has no turn to answer. Add a user's message.")
    return places


def _histories(
    chat: Chat, places: Sequence[int], done: Sequence[DiagnosedTurn]
) -> Iterator[tuple[list[Mapping[str, Any]], Reply | None]]:
    """Each turn's history and the chat's own reply to it. Where it has none, that of the last of `done` is put in."""
    texts = [turn.text for turn in to_turns(chat)]
    history: list[Mapping[str, Any]] = []
    for start, end in zip([0, *places], places, strict=False):
        history += chat.messages[start:end]
        has_reply = end < len(texts) and chat.messages[end]["role"] == "assistant"
        is_cut_off = has_reply and chat.messages[end].get("finish_reason") == "length"
        yield (
            list(history),
            Reply(texts[end], is_unfinished=is_cut_off, is_cut_off=is_cut_off) if has_reply else None,
        )
        history += [] if has_reply else [{"role": "assistant", "content": done[-1].reply}]


def _without_history(history: Sequence[Mapping[str, Any]]) -> list[Mapping[str, Any]]:
    """The system turn, and the last request with any tool use that followed it."""
    last = max((at for at, message in enumerate(history) if message["role"] == "user"), default=0)
    return [message for at, message in enumerate(history) if at >= last or message["role"] in SYSTEM_ROLES]
