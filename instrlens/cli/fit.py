"""`instrlens fit`."""

import os
import re
import shlex
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from instrlens.cli import common, outputs
from instrlens.cli.data import Check, Encoding, Trait, printing_warnings, renamed_columns
from instrlens.errors import FitError, InputError, check_choice

if TYPE_CHECKING:
    from instrlens.steering import FittedMethod
    from instrlens.tasks import Example

UNFINISHED = "unfinished"
REFUSED = "refused"


@common.with_groups
def fit(
    loading: common.ModelOptions,
    data: Annotated[
        Path,
        typer.Option(
            help="A file of chats, or one with request, reply, and perhaps context, instruction and split."
        ),
    ],
    out: Annotated[Path, typer.Option(help="Save the method here, for il.load_method or generate --method.")],
    instruction: Annotated[
        str | None,
        typer.Option(help="The instruction, as plain text, of the rows that have none of their own."),
    ] = None,
    system_turn: common.SystemTurn = False,
    method: Annotated[
        str,
        typer.Option(help="headboost learns a bias for each head, and kvboost a change to keys and values."),
    ] = "headboost",
    check: Check = None,
    trait: Trait = None,
    gather: Annotated[
        bool,
        typer.Option("--gather", help="Leave the file's replies aside, and find some that pass --check."),
    ] = False,
    teacher: Annotated[
        str | None, typer.Option(help="A larger model, which writes replies that pass --check.")
    ] = None,
    keep: Annotated[
        Path | None,
        typer.Option(help="A file of the prompt's other rules, as for audit. Breaking them is harm."),
    ] = None,
    max_harm: Annotated[
        str | None,
        typer.Option(help="The budget of harm, as a share, or none to measure nothing.  [default: 0.1]"),
    ] = None,
    questions: Annotated[
        Path | None,
        typer.Option(
            help='Your own questions to measure harm by, as a JSON file: {"Who wrote Emma?": "Austen"}.'
        ),
    ] = None,
    max_new_tokens: Annotated[
        int | None,
        typer.Option(min=1, help="Judge only so many tokens of each reply.  [default: whole replies]"),
    ] = None,
    preserve: Annotated[
        Path | None,
        typer.Option(help="A file like --data, of requests whose answers should stay as they are."),
    ] = None,
    preserve_questions: Annotated[
        bool, typer.Option("--preserve-questions", help="Keep the answers to everyday questions as they are.")
    ] = False,
    preserve_weight: Annotated[
        float | None, typer.Option(min=0, help="What a change to the model's own replies costs.")
    ] = None,
    column: Annotated[
        list[str] | None,
        typer.Option(help="The file's name for a column, as in request=question. Repeat it for several."),
    ] = None,
    encoding: Encoding = None,
    sparsity: Annotated[float, typer.Option(min=0, help="A penalty that keeps few heads. Try 0.001.")] = 0.0,
    steps: Annotated[int | None, typer.Option(min=1, help="The most steps of the fit.")] = None,
    learning_rate: Annotated[float | None, typer.Option(help="Adam's first step size.")] = None,
    held_out: Annotated[
        float | None, typer.Option(help="The share of rows to keep out.  [default: 0.125]")
    ] = None,
    end_turn: Annotated[bool, typer.Option(help="Whether the turn ends after each reply.")] = True,
    span: Annotated[
        str, typer.Option(help="The span to steer toward: instruction or context.")
    ] = "instruction",
    fast: Annotated[bool, typer.Option(help="--no-fast runs the plain hook loop.")] = True,
    memory_mb: Annotated[float | None, typer.Option(help="The working memory to aim for.")] = None,
    chat: common.Chat = None,
    seed: common.Seed = 0,
) -> None:
    """Fit a HeadBoost or a KVBoost that keeps an instruction, from replies that follow it or from a check."""
    from instrlens.cli.inputs import read_questions, read_rules
    from instrlens.steering import METHOD, HeadBoost, KVBoost
    from instrlens.tasks import parse_check, prompt_of, read_replies

    kinds: dict[str, type[FittedMethod]] = {"headboost": HeadBoost, "kvboost": KVBoost}
    check_choice("--method", method, kinds)
    if instruction is not None and not instruction.strip():
        raise InputError("--instruction is empty. Give the text that the replies follow.")
    for flag, value in {"--trait": trait, "--gather": gather, "--teacher": teacher}.items():
        if value and check is None:
            raise InputError(f"{flag} goes with --check. Give both, or neither.")
    if preserve is not None and preserve_questions:
        raise InputError("--preserve doesn't go with --preserve-questions. Leave one of them out.")
    models = [loading.model, *([teacher] if teacher else []), *common.judge_models(check)]
    outputs.check_outputs(out, None, formats=[METHOD], models=models, labels=[UNFINISHED, REFUSED])
    parsed = None if check is None else parse_check(check, trait=trait)

    def read(path: Path, need_replies: bool) -> dict[str, list["Example"]]:
        with printing_warnings():
            return read_replies(
                path, instruction, renamed_columns(column), encoding, need_replies=need_replies
            )

    splits = read(data, need_replies=check is None)
    examples = _rows_to_fit(data, splits, instruction)
    validation = range(len(splits["train"]), len(examples))
    if validation and held_out is not None:
        raise InputError(f"The validation rows of {data} are the ones held out. Leave out --held-out.")
    preserved = [] if preserve is None else list(chain(*read(preserve, need_replies=False).values()))
    given = {
        "held_out": validation or held_out,
        "questions": None if questions is None else read_questions(questions),
        "keep": None if keep is None else read_rules(keep),
        "max_new_tokens": max_new_tokens,
        "steps": steps,
        "preserve_weight": preserve_weight,
        "learning_rate": learning_rate,
    }
    options: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
    options |= {} if max_harm is None else {"max_harm": _budget(max_harm)}
    replies = None if gather else _replies(data, examples)
    loaded = loading.load()
    with _saving_tables(out):
        boost = kinds[method].fit(
            loaded,
            [prompt_of(one, one.instruction, system_turn) for one in examples],
            replies,
            check=parsed,
            teacher=loading.load_other(teacher),
            preserve=preserve_questions
            or [prompt_of(one, one.instruction, system_turn) for one in preserved],
            seed=seed,
            sparsity=sparsity,
            end_turn=end_turn,
            span=span,
            chat=chat,
            fast=fast,
            memory_mb=memory_mb,
            **options,
        )
    _save(boost, out)


@contextmanager
def _saving_tables(out: Path) -> Iterator[None]:
    """If a fit ends with a table that is refused or not measured, keep that beside `out`, under a name that says so."""

    def save_unfinished(table: "FittedMethod") -> None:
        _save(table, outputs.labelled(out, UNFINISHED))
        print("The fit stopped early. That is its best method until then, and its harm is not measured.")

    with outputs.saving_work(save_unfinished):
        try:
            yield
        except FitError as error:
            raise InputError(_refusal(error, out)) from error


def _refusal(error: FitError, out: Path) -> str:
    """Save a refused fit's table, if it has one. Then say why it is refused, and how to accept it."""
    if error.result is None:
        return str(error)
    refused = outputs.labelled(out, REFUSED)
    _save(error.result, refused)
    return (
        f"{error.report.summary()}\nThe method is kept with its report. "
        f"To accept it without fitting again, run: {shlex.join(['mv', *map(os.path.expanduser, (refused, out))])}"
    )


def _rows_to_fit(data: Path, splits: dict[str, list["Example"]], instruction: str | None) -> list["Example"]:
    """The rows of train, and then those of validation."""
    train = splits["train"]
    examples = [*train, *splits["validation"]]
    if not train:
        raise InputError(f"No row of {data} has the split 'train'. Add some, or remove that column.")
    if len({(example.instruction, example.transcript) for example in examples}) < 2:
        raise InputError(f"{data} has one request, and a fit holds some out. Give a few dozen.")
    if instruction is not None and all(
        example.instruction.strip() != instruction.strip() for example in examples
    ):
        raise InputError(f"Every row of {data} has an instruction of its own. Leave out --instruction.")
    if len(train) < sum(map(len, splits.values())):
        counts = [len(splits[split]) for split in ("train", "validation", "test")]
        print("Rows: {} of train to fit on, {} of validation held out, {} of test left out".format(*counts))
    return examples


def _replies(data: Path, examples: list["Example"]) -> list[str] | None:
    """Every row's reply, or None if no row has one."""
    replies = [example.reply for example in examples if example.reply]
    if 0 < len(replies) < len(examples):
        raise InputError(
            f"Only {len(replies)} of the {len(examples)} rows of {data} have a reply. Give each one, or pass --gather."
        )
    return replies or None


def _budget(text: str) -> float | None:
    if text.lower() == "none":
        return None
    if not re.fullmatch(r"0?\.\d+|[01](\.0*)?", text):
        raise InputError(f"--max-harm is a share from 0 to 1, such as 0.2, or none; not {text!r}.")
    return float(text)


def _save(boost: "FittedMethod", out: Path) -> None:
    boost.save(out)
    print(boost)
    if boost.losses:
        print(f"Held-out loss: {boost.losses[0]:.3f} unsteered, {min(boost.losses):.3f} fitted")
    print(f"Wrote {out}")
