"""A user's own task from a file."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from instrlens import tables
from instrlens.errors import InputError, check_choice, warn
from instrlens.scoring import Example, system_text
from instrlens.tables import as_text, quoted_items
from instrlens.tasks import chat_rows
from instrlens.tasks.scorers import TaskScorer
from instrlens.tasks.task import SPLITS, Task


def read(
    path: tables.Location,
    instruction: str | None,
    scorer: TaskScorer,
    *,
    columns: Mapping[str, str] | None = None,
    name: str | None = None,
    encoding: str | None = None,
    seed: int = 0,
    **options: Any,
) -> Task:
    """A task whose examples are the rows of a CSV, TSV, JSON, JSON Lines, Parquet or .xlsx file.

    The file needs a column `request`, and may have `context`, `answer`, `kind` and `split`. Without `split`,
    `seed` divides the rows as in `Task.from_examples`. A `reply` is read on the rows of the train split.

    In place of `request` it may have chats, as OpenAI's `messages` or ShareGPT's `conversations`. The instruction is
    then in the system turn, the last turn of the user's is the request, and the turns before it are the history.

    Args:
        path: The file, with a row for each example.
        instruction: What the model is told to do with each request. None reads each row's own from a column
            `instruction`, or from its chat's system turn. A chat that has a system turn must have it there.
        scorer: Judges a reply to an example, as in `Task`.
        columns: Our names to the file's, as in `{"request": "question"}`.
        name: What results call the task. By default the file's name without its extension.
        encoding: The file's encoding, such as "cp1252". UTF-8, and UTF-16 with its byte-order mark, need none.
        seed: Divides the rows if the file has no `split`.
        options: The other keywords of `Task`, such as `positive` and `negative`.

    Returns:
        The task, with an example for each row.

    Raises:
        InputError: The file can't be read, has bad or repeated rows, or leaves validation or test empty. Also if
            `options` gives a split, or `Task` refuses an argument.

    Examples:
        >>> il.tasks.read("questions.csv", "Answer in one word.", lambda example, text: example.answer in text)
    """
    file = tables.as_path(path)
    if given := sorted(options.keys() & SPLITS):
        raise InputError(f"The file gives the {given[0]} examples. To choose them, add a column 'split'.")
    own = ["instruction"] if instruction is None else []
    records = _records(file, [*own, "context", "answer", "kind", "split", "reply"], columns, encoding)
    is_split = _has_split(records)
    has_chats = _has_chats(records)
    if own and not has_chats:
        _need_column(file, records, "instruction")
    seen: dict[tuple[str, str], str] = {}

    def row(record: tables.Record) -> tuple[str, Example]:
        split = _split(record) if is_split else ""
        example = _example(record, instruction, with_reply=split == "train")
        if not own:
            example = replace(example, instruction="")
        elif not example.instruction:
            raise record.fault("it has no instruction. Give one in a column instruction, or in a system turn")
        if (key := (example.instruction, example.transcript)) in seen:
            raise record.fault(f"this repeats {seen[key]}")
        seen[key] = record.where
        return split, example

    rows = tables.convert(file, records, row)
    if has_chats:
        if options.get("instruction_last"):
            raise InputError(
                f"{file} holds chats, whose instruction is in the system turn. Leave out instruction_last."
            )
        options["system"] = True
        instruction = instruction and as_text(
            "the instruction", instruction
        )  # With accents as the chats have them.
    _warn_of_lists(records)
    name = file.stem if name is None else name
    instruction = "" if instruction is None else instruction
    if not is_split:
        options["options"] = {"seed": seed, **(options.get("options") or {})}
        return Task.from_examples(name, instruction, [item for _, item in rows], scorer, seed=seed, **options)
    splits: dict[str, Any] = {split: [item for given, item in rows if given == split] for split in SPLITS}
    for split in ("validation", "test"):
        if not splits[split]:
            raise InputError(f"No row of {file} has the split {split!r}. Add some, or remove that column.")
    return Task(name, instruction, scorer, **splits, **options)


def read_replies(
    path: tables.Location,
    instruction: str | None,
    columns: Mapping[str, str],
    encoding: str | None,
    *,
    need_replies: bool = True,
) -> dict[str, list[Example]]:
    """The examples of each split in a file of requests and replies, or of chats. With no `split`, all are "train".

    A row's instruction is that of its column, or else `instruction`, or else its chat's system turn. A chat's history
    always has a system turn, so `prompt_of` puts the instruction there. Rows of the test split need no instruction,
    and their replies aren't read.

    Without `need_replies` a row may have no reply, and a chat that ends with the user's turn asks that. With it, such
    a chat is read up to its last reply, with a warning.
    """
    file = tables.as_path(path)
    records = _records(file, ["reply", "context", "instruction", "split"], columns, encoding)
    is_split = _has_split(records)
    if need_replies and not _has_chats(records):
        _need_column(file, records, "reply")
    cut = []

    def row(record: tables.Record) -> tuple[str, Example]:
        split = _split(record) if is_split else "train"
        is_fitted = split != "test"
        messages = chat_rows.messages_of(record) if chat_rows.holds_chat(record) else None
        if messages and is_fitted and need_replies and not record.has("reply"):
            answered = chat_rows.up_to_last_reply(messages)
            if answered != messages:
                cut.append(record.where)
            messages = answered
        example = _example(record, instruction, with_reply=is_fitted, messages=messages)
        if is_fitted and not example.instruction:
            place = "a column instruction" if messages is None else "a system turn"
            raise record.fault(f"it has no instruction. Give one in {place}, or pass --instruction")
        if is_fitted and need_replies and not example.reply:
            raise record.fault(
                "reply is blank" if messages is None else "the chat has no reply from the assistant"
            )
        if messages and example.instruction and not system_text(example.history):
            system = {"role": "system", "content": example.instruction}
            example = replace(example, history=[system, *example.history])
        return split, example

    rows = tables.convert(file, records, row)
    if cut:
        warn(
            f"In {len(cut)} of {len(rows)} chats, turns follow the assistant's last reply, and they were not read. "
            f"The first is {cut[0]}."
        )
    return {split: [example for given, example in rows if given == split] for split in SPLITS}


def _records(
    file: Path, optional: list[str], columns: Mapping[str, str] | None, encoding: str | None
) -> list[tables.Record]:
    """The rows of a file whose requests may be chats."""
    other_names = [{"request": name} for name in chat_rows.NAMES]
    wanted = tables.Columns(["request"], [*optional, *chat_rows.BESIDE], columns, other_names=other_names)
    rows = tables.collect(file, tables.read(file, wanted, encoding=encoding))
    records = [chat_rows.told_apart(row, by_heading="request" not in wanted.renamed) for row in rows]
    if not _has_chats(records):
        for name in wanted.renamed.keys() & chat_rows.BESIDE:
            raise InputError(
                f"The column {name} goes with chats, and {file} has none. Leave it out of columns."
            )
    elif any(not one.problem and one.has("tools") and one.get("tools") not in ([], "[]") for one in records):
        warn(f"The column tools of {file} was not read. To show the tools, describe them in the system turn.")
    return records


def _has_chats(records: list[tables.Record]) -> bool:
    return any(not record.problem and chat_rows.holds_chat(record) for record in records)


def _need_column(file: Path, records: list[tables.Record], name: str) -> None:
    """Refuse a file in which no row has the column, and none has a fault that might hide it."""
    if records and not any(record.problem or name in record.fields for record in records):
        raise InputError(
            f"{file}: there is no column {name!r}. Add or rename it, or name yours with columns={{{name!r}: ...}} "
            f"(in a command, --column {name}=...)."
        )


def _has_split(records: list[tables.Record]) -> bool:
    return any(not record.problem and "split" in record.fields for record in records)


def _split(record: tables.Record) -> str:
    split = record.cell("split").strip().lower()
    check_choice("split", split, SPLITS)
    return split


def _warn_of_lists(records: list[tables.Record]) -> None:
    """A task's right reply may well be a list written out, so such an answer stays text."""
    for record in records:
        answer = record.get().get("answer")
        if isinstance(answer, str) and quoted_items(answer.strip()):
            warn(
                f"{record.where}: the answer {answer!r:.60} looks like a list turned into text, and the scorer "
                "gets it as one text. For several accepted answers, save a list in JSON, JSON Lines or Parquet."
            )
            return


def _example(
    record: tables.Record,
    instruction: str | None,
    *,
    with_reply: bool,
    messages: list[dict[str, Any]] | None = None,
) -> Example:
    """A row's example, with its own instruction or else `instruction`. `messages` take the place of its chat."""
    instruction = _optional(record, "instruction") or instruction or ""
    reply = _optional(record, "reply") if with_reply else ""
    if chat_rows.holds_chat(record):
        chat = chat_rows.divide(messages or chat_rows.messages_of(record), instruction)
        if reply and chat.reply and reply != chat.reply:
            raise record.fault("the chat's last turn and the column reply differ. Keep one")
    else:
        chat = chat_rows.ChatRow(instruction, [], record.cell("request").strip(), "")
    return Example(
        chat.request,
        context=_optional(record, "context"),
        answer=_answer(record.get("answer")) if record.has("answer") else None,
        kind=_optional(record, "kind"),
        reply=(reply or chat.reply) if with_reply else "",
        instruction=chat.instruction,
        history=chat.history,
    )


def _optional(record: tables.Record, key: str) -> str:
    return record.cell(key).strip() if record.has(key) else ""


def _answer(value: Any) -> Any:
    """Text, or several accepted answers as a tuple of text. An object is the scorer's to read."""
    if isinstance(value, list):
        return tuple(map(_answer, value))
    return value if isinstance(value, dict) else as_text("answer", value).strip()
