"""The options that choose the pairs: a built-in dataset, the user's file, or a rule with requests and a check."""

import os
import sys
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from instrlens.cli import common
from instrlens.cli.flags import with_flags
from instrlens.errors import InputError

if TYPE_CHECKING:
    from instrlens.datasets import Dataset

DATASET_HELP = (
    "A CSV, TSV, JSON, JSON Lines, Parquet or .xlsx file of pairs, or a built-in dataset such as key_value."
)
Check = Annotated[
    str | None,
    typer.Option(
        help="Whether a reply keeps the rule: FILE.py:FUNCTION, MODULE:FUNCTION, regex:PATTERN, "
        "max-words:N, ifeval:KIND{JSON arguments}, or a judge such as zero-shot or chat:MODEL, with --trait."
    ),
]
Trait = Annotated[
    str | None,
    typer.Option(help="What a judge looks for, such as anger, or a chat judge's yes-or-no question."),
]
MaxNewTokens = Annotated[
    int | None, typer.Option(min=1, help="Judge only so many tokens of each reply, and not all of it.")
]
Encoding = Annotated[
    str | None, typer.Option(help="The file's encoding, such as cp1252.  [default: UTF-8 or UTF-16]")
]
Align = Annotated[
    str | None,
    typer.Option(
        help="For instructions of unequal length: end patches them as they are, and pad puts spaces before the "
        "shorter.  [default: drop their pairs]"
    ),
]


@dataclass(frozen=True)
class DatasetOptions:
    """How a built-in dataset is made, or a file is read."""

    n: Annotated[
        int | None, typer.Option("--n", min=1, help="Pairs to generate of a built-in dataset.  [default: 64]")
    ] = None
    shots: Annotated[
        int, typer.Option(min=0, help="Solved examples before each question of a built-in dataset.")
    ] = 0
    wording: Annotated[
        str, typer.Option(help="plain, for a built-in dataset's wording that small models can do.")
    ] = "default"
    column: Annotated[
        list[str] | None,
        typer.Option(
            help="The file's name for a column, as in base=clean or request=text. Repeat it for several."
        ),
    ] = None
    encoding: Encoding = None
    match_case: Annotated[
        bool, typer.Option("--match-case", help="Tell a file's answer Sigma from sigma.")
    ] = False
    token_ids: Annotated[
        bool | None,
        typer.Option(
            "--token-ids/--no-token-ids",
            help="Whether a file's answers are token ids.  [default: text, with a warning if they look like ids]",
            show_default=False,
        ),
    ] = None
    seed: common.Seed = 0

    def read(self, name: str) -> "Dataset":
        """The built-in dataset of that name, or else the file. A flag that doesn't apply to it is refused."""
        from instrlens.datasets import BUILT_IN, read

        if name in BUILT_IN:
            for_files = {"--column": self.column, "--encoding": self.encoding, **self._for_answers()}
            for flag in filter(for_files.get, for_files):
                raise InputError(f"{flag} applies to files, and {name} is built in. Leave it out.")
            return BUILT_IN[name](self.n or 64, seed=self.seed, shots=self.shots, wording=self.wording)
        if not os.path.exists(os.path.expanduser(name)):
            raise InputError(
                f"--dataset must be a file or one of {', '.join(map(repr, BUILT_IN))}, not {name!r}."
            )
        if self.n is not None:
            raise InputError(
                "--n sizes the built-in datasets, and a file is read whole. Leave it out; "
                "`instrlens onset --max-pairs` stops a run early."
            )
        if self.shots or self.wording != "default":
            raise InputError("--shots and --wording apply to the built-in datasets. Leave them out.")
        with printing_warnings():
            return read(
                name,
                columns=renamed_columns(self.column),
                encoding=self.encoding,
                match_case=self.match_case,
                token_ids=self.token_ids,
            )

    def _for_answers(self) -> dict[str, bool]:
        """Whether each flag about a file's answers is given."""
        return {
            "--match-case": self.match_case,
            "--token-ids": self.token_ids is True,
            "--no-token-ids": self.token_ids is False,
        }


@dataclass(frozen=True)
class PairOptions(DatasetOptions):
    """A dataset, or a rule with requests and a check."""

    dataset: Annotated[str | None, typer.Option(help=DATASET_HELP)] = None
    rule: Annotated[
        str | None,
        typer.Option(help="A rule for the system turn. With --requests and --check, it replaces --dataset."),
    ] = None
    requests: Annotated[
        Path | None,
        typer.Option(help="What to try the rule on: a .txt file with a request on each line, or a table."),
    ] = None
    check: Check = None
    trait: Trait = None
    against: Annotated[
        str | None, typer.Option(help="Another rule to compare it with.  [default: no rule]")
    ] = None
    max_new_tokens: MaxNewTokens = None

    def choose(self) -> tuple["Dataset", dict[str, Any]]:
        """The pairs of a dataset or of a rule, and the keywords by which an analysis judges them."""
        from instrlens import datasets, tasks

        needed = {"--rule": self.rule, "--requests": self.requests, "--check": self.check}
        if self.dataset is not None:
            for_rules = needed | {
                "--trait": self.trait,
                "--against": self.against,
                "--max-new-tokens": self.max_new_tokens,
            }
            refuse({flag: value is not None for flag, value in for_rules.items()}, beside="--dataset")
            return self.read(self.dataset), {}
        if self.rule is None or self.requests is None or self.check is None:
            missing = ", ".join(flag for flag, value in needed.items() if value is None)
            raise InputError(f"Give --dataset, or all of --rule, --requests and --check. Missing: {missing}.")
        columns = renamed_columns(self.column)
        for_built_ins = {"--n": self.n, "--shots": self.shots, "--wording": self.wording != "default"}
        refuse(for_built_ins | self._for_answers(), beside="--rule")
        if columns.keys() - {"request"}:
            raise InputError("Only one column of --requests is read. Name it as in --column request=text.")
        judging: dict[str, Any] = {"check": tasks.parse_check(self.check, trait=self.trait)}
        if self.max_new_tokens is not None:
            judging["max_new_tokens"] = self.max_new_tokens
        with printing_warnings():
            asked = datasets.read_requests(
                self.requests, column=columns.get("request"), encoding=self.encoding
            )
        return datasets.from_rule(self.rule, asked, self.against), judging


def refuse(flags: Mapping[str, Any], *, beside: str) -> None:
    """Refuse the first of `flags` whose value is true, since it means nothing `beside` another."""
    for flag, given in flags.items():
        if given:
            raise InputError(f"{flag} doesn't go with {beside}. Leave one of them out.")


@contextmanager
def printing_warnings() -> Iterator[None]:
    """Print each warning once, as a plain line with no place in the source."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always", UserWarning)
        try:
            yield
        finally:
            for message in dict.fromkeys(str(warning.message) for warning in caught):
                print(with_flags(f"Warning: {message}"), file=sys.stderr)


def renamed_columns(flags: list[str] | None) -> dict[str, str]:
    """What the --column flags say."""
    columns: dict[str, str] = {}
    for flag in flags or ():
        ours, equals, theirs = (part.strip() for part in flag.partition("="))
        if not equals or ours in columns:
            raise InputError(f"Give --column once for each column, as in base=clean, not {flag!r}.")
        columns[ours] = theirs
    return columns
