"""`fix`: the cheapest repair of a broken rule, chosen by measurement.

1. Deal the chats out to a practice half and a test half.
2. On the practice half, find the rule that the model keeps least.
3. Make one candidate after another from that half, as `compare` would, and measure each on the test half.
4. Stop when one is good enough, or when the time is up.
"""

import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from instrlens.engine import Model, adapter_of, memory_limit, running
from instrlens.errors import (
    CheckError,
    InputError,
    InstrlensError,
    check_choice,
    check_count,
    check_finite,
    keeping_work,
)
from instrlens.evaluation.candidates import CANDIDATES, CandidateName, Candidates
from instrlens.evaluation.evaluator import evaluators
from instrlens.evaluation.logs import Halves, applies_to_any, split_log
from instrlens.evaluation.repair import HeldOut
from instrlens.evaluation.repairs import UNCHANGED, Repairs
from instrlens.evaluation.settings import INSTRUCTED
from instrlens.fitting import FitOptions
from instrlens.prompts import Chat
from instrlens.scoring import (
    Check,
    Questions,
    Replier,
    Rule,
    Scorer,
    checked_rules,
    chosen_questions,
    evaluate_rules,
)
from instrlens.tasks import Task


def fix(
    model: Model,
    chats: Sequence[Chat | Sequence[Mapping[str, Any]]],
    rules: Rule | Sequence[Rule] | Mapping[str, Check],
    *,
    rule: Rule | str | None = None,
    rewordings: str | Sequence[str] = (),
    candidates: Iterable[CandidateName] | None = None,
    good_enough: float | None = 0.9,
    max_harm: float = 0.1,
    max_minutes: float | None = 30,
    max_turns: int = 64,
    max_new_tokens: int | None = None,
    questions: Questions | None = None,
    n_questions: int | None = None,
    teacher: Model | None = None,
    seed: int = 0,
    memory_mb: float | None = None,
    progress: bool = True,
) -> Repairs:
    """Try repairs of a rule that the model breaks, the cheapest first, and measure each on chats that it never saw.

    Args:
        model: The model that is to keep the rules.
        chats: At least six, as from `il.read_chats`. The model answers each turn after the logged history, in which
            its own replies stand for any that are missing.
        rules: The rules of their system turn. One is repaired, and the others must not suffer.
        rule: The one to repair, or its text. None takes the one that the model keeps least.
        rewordings: Your own other wordings of that rule. With several rules, give `rule` too.
        candidates: Which to try of "repeated", "reworded", "examples", "instaboost", "headboost" and "kvboost". They
            go in that order. None is all.
        good_enough: Stop once a repair within the budget of harm keeps the rule at this rate. None tries them all.
        max_harm: The budget of harm, as in a fit.
        max_minutes: No candidate is begun after so long. None sets no limit.
        max_turns: The most turns that are drawn from each half of the chats.
        max_new_tokens: Judge only the first so many tokens of each reply. None reads replies to their end.
        questions: Questions by which harm is measured, each with a word that a right reply holds, or a list of such
            words. By default they are ours, on everyday knowledge.
        n_questions: Ask at most this many, or none with 0. By default all of yours, or else 64 of ours.
        teacher: A larger model, which writes replies for a fit where this one finds none that pass.
        seed: Decides the halves, the turns that are drawn, and the fits. Replies are greedy.
        memory_mb: Working MiB to aim for, above the weights. None is 512, or a third of what a GPU has free.
        progress: False hides the progress bars.

    Returns:
        A row for each candidate. Its `.best` is the repair to use, or None, and its `.reason` says why.

    Raises:
        InputError: An argument is malformed, too few chats hold the rules, the rule applies in too few of them, or a
            turn doesn't fit the context.
        ModelError: The model isn't supported, or runs out of memory on the chats as they are.
        Interrupted: On Ctrl-C. It is a `KeyboardInterrupt` that holds the candidates so far. So does any error.

    Examples:
        >>> repairs = il.fix(model, il.read_chats("log.jsonl"), [il.Rule("Answer in under 60 words.", is_short)])
        >>> repairs.best.messages(messages), repairs.best.method
    """
    start = time.perf_counter()
    listed = checked_rules(rules)
    rewordings = [rewordings] if isinstance(rewordings, str) else rewordings
    names = _checked_names(candidates, rewordings)
    allowed = _allowed_rules(listed, rule, rewordings)
    _check_limits(good_enough, max_minutes, max_turns)
    asked = chosen_questions(questions, n_questions, quick=False)
    common: dict[str, Any] = {"seed": seed, "memory_mb": memory_mb, "progress": progress}
    check_finite("max_harm", max_harm)
    fit_options = FitOptions(
        model=model,
        check=listed,
        teacher=teacher,
        max_harm=max_harm,
        max_new_tokens=max_new_tokens,
        held_out=0,
        **common,
    )

    with memory_limit(memory_mb):
        with running(model) as engine:
            replier = Replier(model, engine, max_new_tokens=max_new_tokens, progress=progress)
            halves = split_log(chats, listed, max_turns, seed, replier)
        target = _worst_rule(model, allowed, halves, max_new_tokens, progress)
    others = [one for one in listed if one is not target]
    task = Task(
        "fix",
        target.text,
        target,
        validation=halves.practice,
        test=halves.test,
        max_new_tokens=max_new_tokens,
    )
    sizes: dict[str, Any] = {"n_validation": max_turns, "n_test": max_turns}
    with evaluators(model, [task], quick=True, **sizes, **common) as [evaluator]:
        test = HeldOut(evaluator, halves.test, [target, *others], asked)
        fit_options = replace(fit_options, check=target, keep=others)
        makers = Candidates(evaluator, halves.practice, target, others, rewordings, fit_options)
        repairs = [test.repair(UNCHANGED, INSTRUCTED, setup_seconds=0)]
        skipped = dict[str, str]()

        def result(*, partial: bool = False) -> Repairs:
            return Repairs(
                repairs=list(repairs),
                places=[turn.place for turn in halves.test],
                requests=[turn.request for turn in halves.test],
                skipped=dict(skipped),
                left_out=halves.left_out,
                good_enough=good_enough,
                max_harm=float(max_harm),
                max_new_tokens=max_new_tokens,
                seed=seed,
                partial=partial,
                provenance=adapter_of(model).provenance(),
            )

        with keeping_work(repairs, "prompts and methods", lambda: result(partial=True)):
            for name, make in makers.named(names):
                begun = time.perf_counter()
                if enough := result()._good_enough():
                    skipped[name] = f"{enough.name} is good enough."
                elif max_minutes is not None and begun - start > 60 * max_minutes:
                    skipped[name] = f"The {max_minutes:g} minutes were up."
                else:
                    try:
                        evaluator.bar.set_description_str(name)
                        setting = make()
                        repairs.append(test.repair(name, setting, time.perf_counter() - begun))
                    except CheckError:
                        raise
                    except InstrlensError as error:  # The next candidate may do without what this one lacks.
                        vars(error)["result"] = None
                        skipped[name] = str(error)
        return result()


def _checked_names(candidates: Iterable[str] | None, rewordings: Any) -> list[str]:
    if not isinstance(rewordings, list | tuple) or not all(
        isinstance(one, str) and one.strip() for one in rewordings
    ):
        raise InputError(f"rewordings is a list of other wordings of the rule, not {rewordings!r:.80}.")
    if candidates is None:
        return list(CANDIDATES)
    is_one = isinstance(candidates, str) or not isinstance(candidates, Iterable)
    names: list[Any] = [candidates] if is_one else list(candidates)
    for name in names or [""]:
        check_choice("Each of candidates", name, CANDIDATES)
    if ("reworded" in names) != bool(rewordings):
        raise InputError('The candidate "reworded" and rewordings= go together. Give both, or neither.')
    return names


def _allowed_rules(
    rules: Sequence[Rule], rule: Rule | str | None, rewordings: Sequence[str]
) -> Sequence[Rule]:
    """Those of which one is to be repaired."""
    if rule is None:
        if rewordings and len(rules) > 1:
            raise InputError("Say which rule your rewordings are of, with rule=.")
        return rules
    text = rule.text if isinstance(rule, Rule) else rule
    check_choice("rule", text, [one.text for one in rules])
    return [one for one in rules if one.text == text]


def _check_limits(good_enough: float | None, max_minutes: float | None, max_turns: int) -> None:
    check_count("max_turns", max_turns, minimum=2)
    if good_enough is not None:
        check_finite("good_enough", good_enough)
        if not 0 < good_enough <= 1:
            raise InputError(f"good_enough is a rate, above 0 and at most 1, not {good_enough}.")
    if max_minutes is not None:
        check_finite("max_minutes", max_minutes)
        if max_minutes <= 0:
            raise InputError(f"max_minutes must be above 0, or None for no limit; not {max_minutes}.")


def _worst_rule(
    model: Model, rules: Sequence[Rule], halves: Halves, max_new_tokens: int | None, progress: bool
) -> Rule:
    """Of the rules that apply in both halves, the one that the model keeps least in the practice half."""
    usable = [
        rule for rule in rules if applies_to_any(rule, halves.practice) and applies_to_any(rule, halves.test)
    ]
    if not usable:
        raise InputError(
            f"The rule {rules[0].text!r:.80} must apply in both halves of the chats. Give more chats in which it "
            "applies, or raise max_turns."
        )
    if len(usable) == 1:
        return usable[0]
    encoder = adapter_of(model).encoder(None)
    trials = evaluate_rules(
        model,
        [encoder(turn.chat) for turn in halves.practice],
        list(map(Scorer.of, usable)),
        max_new_tokens=max_new_tokens,
        progress=progress,
    )
    rates = [trial.mean("success") for trial in trials]
    return usable[rates.index(min(rates))]
