"""A user's own task from a file."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from instrlens import tables
from instrlens.errors import InputError, check_choice, warn
from instrlens.keywords import takes_keywords_of
from instrlens.scoring import Example, system_text
from instrlens.tables import as_text, quoted_items
from instrlens.tasks.chat_rows import chat_example, trimmed_messages, up_to_last_reply
from instrlens.tasks.scorers import TaskScorer
from instrlens.tasks.task import SPLITS, Task


@takes_keywords_of(Task, but=("train", "validation", "test"))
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

    In place of `request` it may have chats, in any shape that `il.read_chats` takes. The instruction is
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
    optional = [*own, "context", "answer", "kind", "split", "reply"]
    wanted = tables.ChatColumns(optional, columns, text_names=["request"])
    records = _records(file, wanted, encoding, needed=own)
    is_split = _has_splits(records)
    seen: dict[tuple[str, str], str] = {}

    def read_row(record: tables.Record) -> _Row:
        split = _split(record) if is_split else ""
        row = _row(wanted, record, instruction, split, with_reply=split == "train")
        example = row.example if own else replace(row.example, instruction="")
        if own and not example.instruction:
            raise record.fault("it has no instruction. Give one in a column instruction, or in a system turn")
        if (key := (example.instruction, example.transcript)) in seen:
            raise record.fault(f"this repeats {seen[key]}")
        seen[key] = record.where
        return row._replace(example=example)

    rows = tables.convert(file, records, read_row)
    instruction = "" if instruction is None else instruction
    if any(row.is_chat for row in rows):
        if options.get("instruction_last"):
            raise InputError(
                f"{file} holds chats, whose instruction is in the system turn. Leave out instruction_last."
            )
        options["system"] = True
        instruction = as_text("the instruction", instruction)  # With accents as the chats have them.
    _warn_of_tools(file, rows)
    _warn_of_lists(records)
    name = file.stem if name is None else name
    if not is_split:
        options["options"] = {"seed": seed, **(options.get("options") or {})}
        return Task.from_examples(
            name, instruction, [row.example for row in rows], scorer, seed=seed, **options
        )
    splits: dict[str, Any] = _by_split(rows)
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
    wanted = tables.ChatColumns(["reply", "context", "instruction", "split"], columns, text_names=["request"])
    records = _records(file, wanted, encoding, needed=["reply"] if need_replies else [])
    is_split = _has_splits(records)

    def read_row(record: tables.Record) -> _Row:
        split = _split(record) if is_split else "train"
        is_fitted = split != "test"
        row = _row(wanted, record, instruction, split, with_reply=is_fitted, cut=is_fitted and need_replies)
        example = row.example
        if is_fitted and not example.instruction:
            place = "a system turn" if row.is_chat else "a column instruction"
            raise record.fault(f"it has no instruction. Give one in {place}, or pass --instruction")
        if is_fitted and need_replies and not example.reply:
            raise record.fault(
                "the chat has no reply from the assistant" if row.is_chat else "reply is blank"
            )
        if row.is_chat and example.instruction and not system_text(example.history):
            system = {"role": "system", "content": example.instruction}
            example = replace(example, history=[system, *example.history])
        return row._replace(example=example)

    rows = tables.convert(file, records, read_row)
    _warn_of_tools(file, rows)
    if cut := [record.where for record, row in zip(records, rows, strict=True) if row.is_cut]:
        warn(
            f"In {len(cut)} of {len(rows)} chats, turns follow the assistant's last reply, and they were not read. "
            f"The first is {cut[0]}."
        )
    return _by_split(rows)


class _Row(NamedTuple):
    """A row's example, and what else there is to know of the row."""

    split: str
    example: Example
    is_chat: bool = False
    has_tools: bool = False
    is_cut: bool = False  # Turns after its last reply were left out.


def _records(
    file: Path, wanted: tables.ChatColumns, encoding: str | None, *, needed: list[str]
) -> list[tables.Record]:
    """The file's rows. It must have the `needed` columns, unless a chat may hold them or a fault may hide them."""
    records = tables.collect(file, tables.read(file, wanted, encoding=encoding))
    for name in needed:
        if records and all(
            not one.problem and wanted.is_bare(one) and name not in one.fields for one in records
        ):
            raise InputError(
                f"{file}: there is no column {name!r}. Add or rename it, or name yours with "
                f"{wanted.how_to_name.format(name=name)}."
            )
    return records


def _has_splits(records: list[tables.Record]) -> bool:
    return any(not record.problem and "split" in record.fields for record in records)


def _by_split(rows: list[_Row]) -> dict[str, list[Example]]:
    return {split: [row.example for row in rows if row.split == split] for split in SPLITS}


def _split(record: tables.Record) -> str:
    split = record.cell("split").strip().lower()
    check_choice("split", split, SPLITS)
    return split


def _warn_of_tools(file: Path, rows: list[_Row]) -> None:
    if any(row.has_tools for row in rows):
        warn(f"The column tools of {file} was not read. To show the tools, describe them in the system turn.")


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


def _row(
    wanted: tables.ChatColumns,
    record: tables.Record,
    instruction: str | None,
    split: str,
    *,
    with_reply: bool,
    cut: bool = False,
) -> _Row:
    """A row with its own instruction, or else `instruction`. `cut` reads a chat only up to its last reply."""
    instruction = _optional(record, "instruction") or instruction or ""
    reply = _optional(record, "reply") if with_reply else ""
    if wanted.is_bare(record):
        row = _Row(split, Example(record.cell("request").strip(), instruction=instruction))
    else:
        chat = wanted.chat(record)
        messages = trimmed_messages(chat)
        kept = up_to_last_reply(messages) if cut and not reply else messages
        example = chat_example(kept, as_text("the instruction", instruction).strip())
        if reply and example.reply and reply != example.reply:
            raise record.fault("the chat's last turn and the column reply differ. Keep one")
        row = _Row(split, example, is_chat=True, has_tools=bool(chat.tools), is_cut=kept != messages)
    example = replace(
        row.example,
        context=_optional(record, "context"),
        answer=_answer(record.get("answer")) if record.has("answer") else None,
        kind=_optional(record, "kind"),
        reply=(reply or row.example.reply) if with_reply else "",
    )
    return row._replace(example=example)


def _optional(record: tables.Record, key: str) -> str:
    return record.cell(key).strip() if record.has(key) else ""


def _answer(value: Any) -> Any:
    """Text, or several accepted answers as a tuple of text. An object is the scorer's to read."""
    if isinstance(value, list):
        return tuple(map(_answer, value))
    return value if isinstance(value, dict) else as_text("answer", value).strip()
