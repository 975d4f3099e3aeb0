"""The options that choose a dataset: a built-in one or the user's file."""

import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated

import typer

from instrlens.errors import InputError

if TYPE_CHECKING:
    from instrlens.datasets import Dataset

Name = Annotated[
    str,
    typer.Option(
        "--dataset",
        help="A CSV, TSV, JSON, JSON Lines, Parquet or .xlsx file of pairs, or a built-in dataset such as key_value.",
    ),
]
Size = Annotated[
    int | None, typer.Option("--n", min=1, help="Pairs to generate of a built-in dataset.  [default: 64]")
]
Column = Annotated[
    list[str] | None,
    typer.Option(help="The file's name for a column, as in base=clean. Repeat it for several."),
]
Encoding = Annotated[
    str | None, typer.Option(help="The file's encoding, such as cp1252.  [default: UTF-8 or UTF-16]")
]
MatchCase = Annotated[bool, typer.Option("--match-case", help="Tell a file's answer Sigma from sigma.")]
TokenIds = Annotated[
    bool | None,
    typer.Option(
        "--token-ids/--no-token-ids",
        help="Whether a file's answers are token ids.  [default: text, with a warning if they look like ids]",
        show_default=False,
    ),
]
Shots = Annotated[
    int, typer.Option(min=0, help="Solved examples before each question of a built-in dataset.")
]
Wording = Annotated[
    str, typer.Option(help="plain, for a built-in dataset's wording that small models can do.")
]
MaxPairs = Annotated[int | None, typer.Option(min=1, help="Stop once this many pairs are usable.")]
Scoring = Annotated[str, typer.Option(help="argmax (the top token) or choice (between the answers).")]
Direction = Annotated[str, typer.Option(help="source_to_base or base_to_source.")]
Align = Annotated[str | None, typer.Option(help="pad, to keep instructions of unequal length.")]


def files(name: str) -> list[str]:
    """The file that `--dataset name` reads, unless that is a built-in dataset."""
    from instrlens.datasets import BUILT_IN

    return [] if name in BUILT_IN else [name]


def load_dataset(
    name: str,
    *,
    n: int | None,
    seed: int,
    column: list[str] | None,
    encoding: str | None,
    match_case: bool,
    token_ids: bool | None = None,
    shots: int = 0,
    wording: str = "default",
) -> "Dataset":
    """The built-in dataset of that name, or else the file. A flag that doesn't apply to it is refused."""
    from instrlens import datasets
    from instrlens.datasets import BUILT_IN

    if name in BUILT_IN:
        flags = {
            "--column": column,
            "--encoding": encoding,
            "--match-case": match_case,
            "--token-ids": token_ids is True,
            "--no-token-ids": token_ids is False,
        }
        for flag, given in flags.items():
            if given:
                raise InputError(f"{flag} applies to files, and {name} is built in. Leave it out.")
        return BUILT_IN[name](n or 64, seed=seed, shots=shots, wording=wording)
    if not os.path.exists(os.path.expanduser(name)):
        raise InputError(
            f"--dataset must be a file or one of {', '.join(map(repr, BUILT_IN))}, not {name!r}."
        )
    if n is not None:
        raise InputError(
            "--n sizes the built-in datasets, and a file is read whole. Leave it out; "
            "`instrlens onset --max-pairs` stops a run early."
        )
    if shots or wording != "default":
        raise InputError("--shots and --wording apply to the built-in datasets. Leave them out.")
    with printing_warnings():
        return datasets.read(
            name,
            columns=renamed_columns(column),
            encoding=encoding,
            match_case=match_case,
            token_ids=token_ids,
        )


@contextmanager
def printing_warnings() -> Iterator[None]:
    """Print a reader's warnings as plain lines, with no place in the source."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        try:
            yield
        finally:
            for warning in caught:
                print(f"Warning: {warning.message}", file=sys.stderr)


def renamed_columns(flags: list[str] | None) -> dict[str, str]:
    """What the --column flags say."""
    columns: dict[str, str] = {}
    for flag in flags or ():
        ours, equals, theirs = (part.strip() for part in flag.partition("="))
        if not equals or ours in columns:
            raise InputError(f"Give --column once for each column, as in base=clean, not {flag!r}.")
        columns[ours] = theirs
    return columns
