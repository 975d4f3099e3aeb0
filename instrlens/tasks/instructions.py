"""IFEval's two tasks: with the constraints after the request, and with them in the system turn.

They are from "Instruction-Following Evaluation for Large Language Models" (arXiv 2311.07911), and from "A Closer Look
at System Prompt Robustness" (arXiv 2502.12197).
"""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from instrlens import tables
from instrlens.errors import InputError, check_choice, check_count, check_flag, warn
from instrlens.scoring import Example, is_list_of
from instrlens.tasks import constraints, sources
from instrlens.tasks.splits import shuffled
from instrlens.tasks.task import Task

T = TypeVar("T")
VALIDATION = 100  # The test prompts start here, however many validate.
TEST = 400


def ifeval(
    *,
    path: sources.Location = None,
    seed: int = 0,
    n_validation: int = 100,
    n_test: int = 400,
    without_nltk: bool = False,
) -> Task:
    """Requests with checkable constraints. A reply succeeds if it keeps them all, strictly.

    Each example's instruction lists its constraints after the request. It needs the extra `ifeval`.

    Args:
        path: A folder with input_data.jsonl and ifeval_wo_instructions.jsonl. By default they are downloaded.
        seed: Decides the splits. 0 gives those of the InstABoost authors.
        n_validation: The number of prompts to tune on, at most 100.
        n_test: The number of prompts to report on.
        without_nltk: Leave out the prompts whose checkers need NLTK's sentence data. The task is then "ifeval_part".

    Returns:
        The task. Its `options` have the number of prompts that are left out of each split.

    Raises:
        InputError: An option is malformed, the data can't be downloaded or read, or there is too little for the splits.
            Also if the extra isn't installed, or NLTK's sentence data is needed and missing.

    Examples:
        >>> task = il.tasks.ifeval()
        >>> task.accuracy(task.test, replies)
    """
    check_count("seed", seed, minimum=0)
    check_count("n_validation", n_validation)
    check_count("n_test", n_test)
    if path is not None and os.path.isfile(os.path.expanduser(path)):
        raise InputError(f"IFEval has two files, so path must be their folder, not the file {path}.")
    constraints.lm_eval_utils()  # A missing extra is refused before any download.
    requests = sources.load("llm-steer-instruct/ifeval_wo_instructions.jsonl", path, _requests)
    pool = shuffled(sources.load("ifeval/input_data.jsonl", path, partial(_examples, requests)), 42 + seed)
    if n_validation > VALIDATION or VALIDATION + n_test > len(pool):
        raise InputError(
            f"Of these {len(pool)} prompts, at most {VALIDATION} validate and {max(len(pool) - VALIDATION, 0)} "
            "test. Lower n_validation or n_test, or give the whole files."
        )
    drawn = {"validation": pool[:n_validation], "test": pool[VALIDATION : VALIDATION + n_test]}
    return _task("ifeval", drawn, drawn, without_nltk, {"seed": int(seed)}, instruction_last=True)


def system_ifeval(
    *,
    path: sources.Location = None,
    seed: int = 0,
    test_kinds: str | Sequence[str] | None = None,
    n_validation: int = 100,
    n_test: int | None = None,
    without_nltk: bool = False,
) -> Task:
    """IFEval's requests with their constraints in the system turn, which is the span. All must be kept, strictly.

    It needs the extra `ifeval`. Prompts that are in neither validation nor test make the train split, with no replies.

    Args:
        path: The file sys_ifeval.jsonl, or a folder that holds it. By default it is downloaded.
        seed: Decides the splits.
        test_kinds: Kinds of constraint, such as "startend:quotation", or their families, such as "startend". Test
            prompts then have only these, and train and validation prompts none. By default kinds are not kept apart.
        n_validation: The number of prompts to tune on.
        n_test: The number of prompts to report on. By default it is 400, or with `test_kinds` all that there are.
        without_nltk: As in `ifeval`. The task is then "system_ifeval_part".

    Returns:
        The task. It warns of prompts that can't be scored, and leaves them out. `options` has their number in each
            split, and that of the prompts which mix `test_kinds` with others and so are in no split.

    Raises:
        InputError: An option is malformed, the data can't be downloaded or read, or there is too little for the splits.
            Also if the extra isn't installed, or NLTK's sentence data is needed and missing.

    Examples:
        >>> task = il.tasks.system_ifeval(test_kinds=["change_case", "punctuation", "startend:quotation"])
    """
    check_count("seed", seed, minimum=0)
    check_count("n_validation", n_validation)
    if n_test is not None:
        check_count("n_test", n_test)
    constraints.lm_eval_utils()  # A missing extra is refused before any download.
    pool = shuffled(sources.load("realguardrails/sys_ifeval.jsonl", path, _system_examples), 42 + seed)
    options: dict[str, str | int | float | None] = {"seed": int(seed)}
    if test_kinds is None:
        n_test = n_test or TEST
        test = pool[VALIDATION : VALIDATION + n_test]  # The same prompts as in `ifeval`.
        others = pool[:VALIDATION] + pool[VALIDATION + n_test :]
    else:
        unseen = _named_kinds(test_kinds, pool)
        test = [one for one in pool if _kinds(one) <= unseen]
        others = [one for one in pool if _kinds(one).isdisjoint(unseen)]
        options |= {"test_kinds": ", ".join(sorted(unseen)), "mixed": len(pool) - len(test) - len(others)}
    if len(test) < (n_test or 1) or len(others) < n_validation:
        raise InputError(
            f"Of these {len(pool)} prompts, {len(test)} can test and {len(others)} can validate. Lower n_test or "
            "n_validation, name other test_kinds, or give the whole file."
        )
    drawn = {"train": others[n_validation:], "validation": others[:n_validation], "test": test[:n_test]}
    usable = {split: list(filter(constraints.is_fixed, examples)) for split, examples in drawn.items()}
    task = _task("system_ifeval", drawn, usable, without_nltk, options, system=True)
    if lost := sum(len(drawn[split]) - len(usable[split]) for split in drawn):
        warn(f"{lost} prompts are left out, since their checkers can't count a character that is no letter.")
    return task


def _task(
    name: str,
    drawn: Mapping[str, list[Example]],
    usable: Mapping[str, list[Example]],
    without_nltk: bool,
    options: Mapping[str, Any],
    **layout: Any,
) -> Task:
    """A task of the `usable` prompts among those `drawn` for each split. It is refused unless all can be scored."""
    check_flag("without_nltk", without_nltk)
    part = {
        split: [one for one in examples if constraints.NEED_SENTENCES.isdisjoint(_kinds(one))]
        for split, examples in usable.items()
    }
    needy = sum(len(usable[split]) - len(part[split]) for split in usable)
    if needy and not without_nltk and not constraints.has_sentence_data():
        raise InputError(
            f"{needy} prompts of {name} need NLTK's sentence data. {constraints.GET_SENTENCES}\n"
            "To score only the others, pass without_nltk=True."
        )
    splits: Mapping[str, Any] = part if without_nltk else usable
    left_out = {f"{split}_left_out": len(drawn[split]) - len(splits[split]) for split in drawn}
    return Task(
        f"{name}_part" if without_nltk else name,
        "",
        constraints.SCORER,
        max_new_tokens=1280,
        options={**options, **left_out},
        **splits,
        **layout,
    )


def _kinds(example: Example) -> set[str]:
    return set(example.answer["instruction_id_list"])


def _named_kinds(names: str | Sequence[str], pool: Sequence[Example]) -> set[str]:
    """The kinds in `pool` that are named, or whose family is."""
    names = [names] if isinstance(names, str) else names
    if not isinstance(names, list | tuple | set | frozenset) or not names:
        raise InputError(f"test_kinds must be a list of kinds, such as ['punctuation'], not {names!r:.60}.")
    family = {kind: kind.partition(":")[0] for one in pool for kind in _kinds(one)}
    for name in names:
        check_choice("Each of test_kinds", name, sorted({*family, *family.values()}))
    return {kind for kind in family if kind in names or family[kind] in names}


def _by_key(file: Path, columns: list[str], make: Callable[[int, tables.Record], T]) -> dict[int, T]:
    """`make` of each row of a file, by the row's key."""
    found: dict[int, T] = {}

    def add(row: tables.Record) -> None:
        text = row.cell("key").strip()
        if not text.isdecimal() or int(text) in found:
            raise row.fault(f"the key must be a whole number that no other row has, not {text!r:.40}")
        found[int(text)] = make(int(text), row)

    tables.convert(file, tables.read(file, tables.Columns(["key", *columns])), add)
    return found


def _constraints_of(row: tables.Record) -> tuple[list[str], list[dict[str, Any]]]:
    """The kind of each of a row's constraints, and the arguments of each."""
    kinds = row.get("instruction_id_list")
    arguments = row.get("kwargs")
    if not (is_list_of(str, kinds) and is_list_of(dict, arguments) and len(kinds) == len(arguments)):
        raise row.fault("instruction_id_list must be a list of names, and kwargs one of as many objects")
    return kinds, arguments


def _requests(file: Path) -> dict[int, str]:
    """Each prompt without its constraints. That file's `prompt` is what a model was asked, to remove them."""
    return _by_key(file, ["model_output"], lambda _, row: row.text("model_output"))


def _examples(requests: dict[int, str], file: Path) -> list[Example]:
    def example(key: int, row: tables.Record) -> Example:
        kinds, arguments = _constraints_of(row)
        if key not in requests:
            raise row.fault(f"the key {key} is not in ifeval_wo_instructions.jsonl")
        return constraints.constrained(requests[key], key, kinds, arguments)

    return list(_by_key(file, ["instruction_id_list", "kwargs"], example).values())


def _system_examples(file: Path) -> list[Example]:
    def example(key: int, row: tables.Record) -> Example:
        kinds, arguments = _constraints_of(row)
        messages = tables.as_messages("messages", row.get("messages"))
        if [one["role"] for one in messages] != ["system", "user"] or not messages[0]["content"].strip():
            raise row.fault("messages must be a system turn and then a user's turn")
        instruction, request = (one["content"].strip() for one in messages)
        # The file often has the request of plain IFEval here, which the model never sees and so can't repeat.
        arguments = [
            {**some, "prompt_to_repeat": request} if some.get("prompt_to_repeat") else some
            for some in arguments
        ]
        listed = constraints.constrained(request, key, kinds, arguments)
        return replace(listed, request=request, instruction=instruction)

    return list(_by_key(file, ["instruction_id_list", "kwargs", "messages"], example).values())
