"""The options that choose the pairs: a built-in dataset, the user's file, or a rule with requests and a check."""

import os
import sys
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from instrlens.errors import InputError

if TYPE_CHECKING:
    from instrlens.datasets import Dataset

_DATASET = (
    "A CSV, TSV, JSON, JSON Lines, Parquet or .xlsx file of pairs, or a built-in dataset such as key_value."
)
Name = Annotated[str, typer.Option("--dataset", help=_DATASET)]
OptionalName = Annotated[str | None, typer.Option("--dataset", help=_DATASET)]
Rule = Annotated[
    str | None,
    typer.Option(help="A rule for the system turn. With --requests and --check, it replaces --dataset."),
]
Requests = Annotated[
    Path | None,
    typer.Option(help="What to try the rule on: a .txt file with a request on each line, or a table."),
]
Check = Annotated[
    str | None,
    typer.Option(
        help="Whether a reply keeps the rule: FILE.py:FUNCTION, MODULE:FUNCTION, regex:PATTERN, "
        "ifeval:KIND{JSON arguments}, or a judge such as zero-shot or chat:MODEL, with --trait."
    ),
]
Trait = Annotated[
    str | None,
    typer.Option(help="What a judge looks for, such as anger, or a chat judge's yes-or-no question."),
]
Against = Annotated[str | None, typer.Option(help="Another rule to compare it with.  [default: no rule]")]
MaxNewTokens = Annotated[
    int | None, typer.Option(min=1, help="The most tokens in a reply that is checked.  [default: 32]")
]
Size = Annotated[
    int | None, typer.Option("--n", min=1, help="Pairs to generate of a built-in dataset.  [default: 64]")
]
Column = Annotated[
    list[str] | None,
    typer.Option(
        help="The file's name for a column, as in base=clean or request=text. Repeat it for several."
    ),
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
Align = Annotated[
    str | None,
    typer.Option(
        help="For instructions of unequal length: end patches them as they are, and pad puts spaces before the "
        "shorter.  [default: drop their pairs]"
    ),
]


def choose(
    dataset: str | None,
    *,
    rule: str | None,
    requests: Path | None,
    check: str | None,
    trait: str | None,
    against: str | None,
    max_new_tokens: int | None,
    **flags: Any,
) -> tuple["Dataset", dict[str, Any]]:
    """The pairs of a dataset or of a rule, and the keywords by which an analysis judges them.

    `flags` are the keywords of `load_dataset`.
    """
    from instrlens import datasets, tasks

    needed = {"--rule": rule, "--requests": requests, "--check": check}
    if dataset is not None:
        for_rules = needed | {"--trait": trait, "--against": against, "--max-new-tokens": max_new_tokens}
        refuse({flag: value is not None for flag, value in for_rules.items()}, beside="--dataset")
        return load_dataset(dataset, **flags), {}
    if rule is None or requests is None or check is None:
        missing = ", ".join(flag for flag, value in needed.items() if value is None)
        raise InputError(f"Give --dataset, or all of --rule, --requests and --check. Missing: {missing}.")
    columns = renamed_columns(flags["column"])
    for_datasets = {
        "--n": flags["n"],
        "--shots": flags["shots"],
        "--wording": flags["wording"] != "default",
        "--match-case": flags["match_case"],
        "--token-ids": flags["token_ids"] is True,
        "--no-token-ids": flags["token_ids"] is False,
    }
    refuse(for_datasets, beside="--rule")
    if columns.keys() - {"request"}:
        raise InputError("Only one column of --requests is read. Name it as in --column request=text.")
    parsed = tasks.parse_check(check, trait=trait)
    with printing_warnings():
        asked = datasets.read_requests(requests, column=columns.get("request"), encoding=flags["encoding"])
    options = {"check": parsed} | ({} if max_new_tokens is None else {"max_new_tokens": max_new_tokens})
    return datasets.from_rule(rule, asked, against), options


def refuse(flags: Mapping[str, Any], *, beside: str) -> None:
    """Refuse the first of `flags` whose value is true, since it means nothing `beside` another."""
    for flag, given in flags.items():
        if given:
            raise InputError(f"{flag} doesn't go with {beside}. Leave one of them out.")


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
