"""`audit`: how often does a log of chats keep each rule of its system prompt, and why not?

1. Judge each logged reply. With a model, write the missing replies and judge those too.
2. Try a sample of each rule's failures again, with one thing changed (`retrying`), and name the cause (`causes`).
3. Take each sentence out of the system prompt, and see how far the replies' log-probability moves (`sentences`).
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from typing_extensions import Unpack

from instrlens.auditing.log import Log
from instrlens.auditing.preparing import System, edit_of, log_of
from instrlens.auditing.records import NO_REPLY, TOO_LONG, failures_of
from instrlens.auditing.result import Audit
from instrlens.auditing.retrying import DRAWN_PER_FAILURE, retry
from instrlens.auditing.sentences import weigh, wordings_in
from instrlens.engine import EngineOptions, Model, Steering, memory_limit, running
from instrlens.errors import InputError, check_count, check_flag, check_options, faults_in, keeping_work
from instrlens.keywords import takes_keywords_of
from instrlens.prompts import Chat
from instrlens.results import counted, progress_bar, stage
from instrlens.scoring import Check, Replier, Rule, checked_rules, write_missing

Chats = Chat | Sequence[Mapping[str, Any]] | Sequence[Chat | Sequence[Mapping[str, Any]]]
Rules = Rule | Sequence[Rule] | Mapping[str, Check]
MAX_FAILURES = 16


@takes_keywords_of(EngineOptions)
def audit(
    chats: Chats,
    rules: Rules,
    *,
    model: Model | None = None,
    n_examples: int = 0,
    regenerate: bool | None = None,
    system: System | None = None,
    without: str | None = None,
    steer: Steering | None = None,
    max_new_tokens: int | None = None,
    max_failures: int = MAX_FAILURES,
    max_chats: int = 8,
    seed: int = 0,
    chat: bool | None = None,
    thinking: bool = False,
    **options: Unpack[EngineOptions],
) -> Audit:
    """Find how often a log of chats keeps each rule of its system prompt and, with a model, why it doesn't.

    Args:
        chats: A list of chats, as from `read_chats`, or one chat. All their text is plain text.
        rules: Each `il.Rule`. It applies in the chats whose system turn has its text.
        model: It answers the turns that have no reply, and is asked why rules fail. Without one, the logged
            replies are judged, and the other turns are counted.
        n_examples: If every chat opens with solved examples, how many turns those are. They are not judged.
        regenerate: Let the model write every reply. Its replies are then the history of the later turns too. None
            does so if `system`, `without` or `steer` is given.
        system: An edited system prompt, or a function from each chat's own to the edited one.
        without: In place of `system`, a text to take out of every system prompt, with its bullet and whatever its
            spacing. That is the change by which `causes()` finds a conflict.
        steer: A method to apply. It acts on each chat's `instruction`, or on the one that it was fitted for, or
            else on the whole system turn.
        max_new_tokens: Judge only so many tokens of each reply that the model writes. None reads them to their end.
        max_failures: The most failures of each rule that are tried again, for `causes()`. 0 tries none.
        max_chats: The most chats on which each sentence is weighed, for `sentences()`. 0 weighs none.
        seed: It draws both samples.
        chat: Whether to use the chat template. None uses it if there is one.
        thinking: Let a reasoning model think before it answers. Checks read the answer.
        **options: `fast`, `memory_mb` and `progress`, as in every analysis.

    Returns:
        The verdict on every turn, with each rule's rate and cause, and each sentence's effect.

    Raises:
        InputError: A chat, a rule or an option is malformed, no chat has any of the rules, or no turn can be judged.
        ModelError: The model is unsupported, or memory runs out.
        Interrupted: On Ctrl-C. It is a `KeyboardInterrupt` that holds the work so far. So does any error.
        CheckError: A check raised an error or gave no verdict. It names the reply.

    Examples:
        >>> audit = il.audit(il.read_chats("log.jsonl"), [il.Rule("Never use digits.", has_no_digits)], model=model)
        >>> audit.rates(), audit.causes(), audit.sentences()
    """
    check_options(options, EngineOptions)
    system = edit_of(system, without)
    regenerate = (system is not None or steer is not None) if regenerate is None else regenerate
    check_flag("regenerate", regenerate)
    if model is None and (regenerate or any(one is not None for one in (system, steer, max_new_tokens))):
        raise InputError(
            "regenerate, system, without, steer and max_new_tokens are for a model's replies. Pass model= too."
        )
    if system is not None and not regenerate:
        raise InputError("The logged replies never saw the edited system prompt. Leave out regenerate=False.")
    counts = {"n_examples": n_examples, "max_failures": max_failures, "max_chats": max_chats, "seed": seed}
    for name, count in counts.items():
        check_count(name, count, minimum=0)
    if max_new_tokens is not None:
        check_count("max_new_tokens", max_new_tokens)
    progress = options.get("progress", True)
    log = log_of(chats, checked_rules(rules), system, steer, regenerate=regenerate, n_examples=n_examples)
    provenance = None

    def result(*, partial: bool) -> Audit:
        return Audit(
            rules=list(log.scorers),
            checks=[scorer.name for scorer in log.scorers.values()],
            turns=log.in_order(),
            wordings=log.wordings,
            left_out=dict(+log.left_out),
            max_new_tokens=max_new_tokens,
            max_failures=max_failures,
            steer=None if steer is None else repr(steer),
            is_edited=system is not None,
            thinking=thinking,
            provenance=provenance,
            partial=partial,
        )

    with (
        memory_limit(options.get("memory_mb")),
        keeping_work(log.turns, "turns", lambda: result(partial=True)),
    ):
        _judge_logged(log, progress)
        if model is None:
            log.left_out[NO_REPLY] = log.n_unanswered
        else:
            with running(model, fast=options.get("fast", True)) as engine:
                provenance = engine.model.provenance()
                replier = Replier(model, engine, steer, max_new_tokens, chat, thinking, progress)
                _ask_model(log, replier, max_failures, max_chats, seed)
    if not log.turns:
        raise InputError(
            "The chats have no replies to judge. Pass model=, to write them."
            if model is None
            else "The model's context has no room for any reply. Shorten the chats, or lower max_new_tokens."
        )
    return result(partial=False)


def _judge_logged(log: Log, progress: bool) -> None:
    for conversation in progress_bar(log.conversations.values(), len(log.conversations), "chat", progress):
        for turn in range(log.n_examples, len(conversation.exchanges)):
            if reply := conversation.reply(turn):
                log.judge(conversation, turn, reply, is_logged=True)


def _ask_model(log: Log, replier: Replier, max_failures: int, max_chats: int, seed: int) -> None:
    """Do all that needs the model, after saying how much that is."""
    chats = [index for index, one in log.conversations.items() if one.exchanges]
    for index in chats:  # A chat that the template or the method refuses is named before any work.
        first = log.conversations[index].prompt(0)
        with faults_in(first.origin or f"Chat {index}"):
            replier.encode(first)
    weighed = sorted(np.random.default_rng(seed).permutation(chats)[:max_chats].tolist())
    wordings = wordings_in(log.conversations[index].chat for index in weighed)
    if replier.progress:
        print(_plan(log, max_failures, weighed, len(wordings)), flush=True)
    with stage("Answering"):
        for conversation, turn, reply in write_missing(list(log.conversations.values()), replier):
            if reply is None:
                log.left_out[TOO_LONG] += 1
            else:
                log.judge(conversation, turn, reply, is_logged=False)
    with stage("Looking for causes"):
        retry(log, replier, max_failures, seed)
    with stage("Weighing sentences"):
        weigh(log, replier, [turn for turn in log.in_order() if turn.chat in weighed], wordings)


def _plan(log: Log, max_failures: int, weighed: Sequence[int], n_sentences: int) -> str:
    """The most work that is ahead. A reply that isn't written yet may fail any rule."""
    failures = [len(failures_of(log.turns, rule)) + log.n_unanswered for rule in log.scorers]
    # Each is tried unchanged, under the control, under three more changes, and without each other rule.
    n_retries = sum(min(count, max_failures) for count in failures) * (len(log.scorers) + 4)
    # For each of those changes but the control, some logged turns may be drawn. None is answered twice.
    n_changes = sum(count > 0 for count in failures) * (len(log.scorers) + 2)
    n_retries += min(len(log.turns), n_changes * DRAWN_PER_FAILURE * max_failures)
    n_replies = sum(len(log.conversations[index].exchanges[log.n_examples :]) for index in weighed)
    tasks = {
        f"write {counted(log.n_unanswered, 'reply', 'replies')} to judge": log.n_unanswered,
        f"write at most {n_retries:,} replies to explain up to {max_failures} failures of each rule": n_retries,
        f"read {counted(n_replies, 'reply', 'replies')} of {counted(len(weighed), 'chat')} without each of "
        f"{counted(n_sentences, 'sentence')}": n_replies,
    }
    return f"The model will {'; '.join(task for task, size in tasks.items() if size) or 'not be needed'}."
