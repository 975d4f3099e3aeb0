"""`diagnose`: the audit of one chat, and then the attention that each of its replies gives each rule."""

from collections.abc import Mapping, Sequence
from dataclasses import fields, replace
from typing import Any

from typing_extensions import Unpack

from instrlens.auditing.audit import MAX_FAILURES, Rules, audit
from instrlens.auditing.diagnosis import DiagnosedRule, DiagnosedTurn, Diagnosis
from instrlens.auditing.records import NO_HISTORY, TOO_LONG, AuditedTurn
from instrlens.auditing.result import Audit
from instrlens.auditing.sentences import tokens_of
from instrlens.engine import EngineOptions, Model, Prefix, running
from instrlens.errors import Interrupted, keeping_work
from instrlens.keywords import takes_keywords_of
from instrlens.prompts import INSTRUCTION, Chat, answer_in, rule_as_held
from instrlens.results import progress_bar
from instrlens.scoring import CUT_OFF, NOT_APPLICABLE, PASSES, Conversation, Replier, checked_rules
from instrlens.steering import read_attention


@takes_keywords_of(EngineOptions)
def diagnose(
    model: Model,
    messages: Sequence[Mapping[str, Any]] | Chat,
    rules: Rules,
    *,
    regenerate: bool = False,
    max_new_tokens: int | None = None,
    max_failures: int = MAX_FAILURES,
    chat: bool | None = None,
    thinking: bool = False,
    **options: Unpack[EngineOptions],
) -> Diagnosis:
    """Audit one chat, and measure at every turn how each rule acts on the reply.

    Args:
        model: It answers the turns that have no reply, and is asked why rules fail.
        messages: The chat, from its system message on, as a list or an `il.Chat`. All of it is plain text.
        rules: Each `il.Rule`, whose text stands in the system turn. A mapping from texts to checks will also do.
        regenerate: Let the model write every reply. Otherwise the chat's own replies are judged.
        max_new_tokens: Judge only so many tokens of each reply that the model writes. None reads them to their end.
        max_failures: The most failures of each rule that are tried again.
        chat: Whether to use the chat template. None uses it if there is one.
        thinking: Let a reasoning model think before it answers. Checks read the answer.
        **options: `fast`, `memory_mb` and `progress`, as in every analysis.

    Returns:
        An audit, with each rule's attention and pull by turn.

    Raises:
        InputError: A rule is not in the system turn exactly once, the chat is malformed, or it is too long.
        ModelError: The model is unsupported, its attention can't be read, or memory runs out.
        Interrupted: On Ctrl-C. It is a `KeyboardInterrupt` that holds the work so far. So does any error.
        CheckError: A check raised an error or gave no verdict. It names the reply.

    Examples:
        >>> il.diagnose(model, messages, [il.Rule("Always answer in French.", is_french)]).plot()
    """
    whole = messages if isinstance(messages, Chat) else Chat(messages)
    for rule in checked_rules(rules):
        _marking(whole, rule.text)
    settings: dict[str, Any] = {"max_new_tokens": max_new_tokens, "chat": chat, "thinking": thinking}
    try:
        audited = audit(
            [whole],
            rules,
            model=model,
            regenerate=regenerate,
            max_failures=max_failures,
            **settings,
            **options,
        )
    except (Exception, Interrupted) as error:
        if isinstance(work := vars(error).get("result"), Audit):
            vars(error)["result"] = _as_diagnosis(work)
        raise
    found = _as_diagnosis(audited)
    with (
        keeping_work(found.turns, "turns", lambda: replace(found, partial=True)),
        running(model, fast=options.get("fast", True), memory_mb=options.get("memory_mb")) as engine,
    ):
        replier = Replier(model, engine, progress=options.get("progress", True), **settings)
        _add_attention(found.turns, Conversation.of(0, replace(whole, instruction="")), replier)
    return found


def _marking(chat: Chat, rule: str) -> Chat:
    """The chat with a rule as its span. It is refused unless the system turn has that once."""
    return replace(chat, instruction=rule_as_held(chat, rule) or rule)


def _add_attention(turns: Sequence[DiagnosedTurn], conversation: Conversation, replier: Replier) -> None:
    prefix = Prefix()
    for turn in progress_bar(turns, len(turns), "turn", replier.progress):
        chat = conversation.prompt(turn.number - 1)
        reader = replier.reading(is_logged=turn.is_logged)
        prompt = reader.encode(chat, turn.n_tokens)
        if prompt is None:
            return
        rules = [rule for rule, found in turn.rules.items() if found.is_in_prompt]
        spans = [reader.encoder(_marking(chat, rule)).spans[INSTRUCTION] for rule in rules]
        reply = tokens_of(turn, prompt, replier)[:-1]
        shares = read_attention(replier.model, prompt, reply, None, spans, prefix).nanmean(dim=(0, 1, 2))
        for rule, share in zip(rules, shares.tolist(), strict=False):
            turn.rules[rule].attention = share
        if not turn.is_logged:
            conversation.answer(turn.number - 1, answer_in(prompt, turn.reply))


def _as_diagnosis(found: Audit) -> Diagnosis:
    own = {field.name: getattr(found, field.name) for field in fields(found)}
    own["turns"] = list(map(_as_diagnosed, found.turns))
    return Diagnosis(**own, n_too_long=found.left_out.get(TOO_LONG, 0))


def _as_diagnosed(turn: AuditedTurn) -> DiagnosedTurn:
    rules = {}
    alone = None
    for rule, found in turn.rules.items():
        retry = found.retries.get(NO_HISTORY)
        alone = retry.reply if retry else alone
        given_passes = _passes(found.verdict) if turn.is_logged else None
        passes_alone = _passes(retry.verdict) if retry else None
        rules[rule] = DiagnosedRule(**vars(found), given_passes=given_passes, passes_alone=passes_alone)
    own: dict[str, Any] = vars(turn) | {"rules": rules}
    return DiagnosedTurn(**own, given=turn.reply if turn.is_logged else None, alone=alone)


def _passes(verdict: str) -> bool | None:
    return None if verdict in (NOT_APPLICABLE, CUT_OFF) else verdict == PASSES
