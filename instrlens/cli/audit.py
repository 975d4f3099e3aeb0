"""`instrlens audit`. Its exit status is 1 if a rule fails, so its errors have the status 2."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

from instrlens.cli import common, outputs
from instrlens.cli.flags import with_flags
from instrlens.errors import InputError, InstrlensError

RULE_FAILS = 1
ERROR = 2


@dataclass(frozen=True)
class OptionalModel(common.ModelOptions):
    """A log can be audited with no model."""

    model: Annotated[
        str, typer.Option("--model", help="A hub id or a folder, to write missing replies and find causes.")
    ] = ""


@contextmanager
def errors_apart() -> Iterator[None]:
    """Within a `with` block, no error can be taken for a rule that fails."""
    try:
        yield
    except InstrlensError as error:
        typer.echo(with_flags(f"Error: {error}"), err=True)
        raise typer.Exit(ERROR) from error
    except (Exception, SystemExit) as error:  # A file of rules may call sys.exit.
        traceback.print_exc()
        raise typer.Exit(ERROR) from error


@common.with_groups
def audit(
    chats: Annotated[Path, typer.Option(help="A log of chats, in any shape that il.read_chats takes.")],
    rules: Annotated[
        Path, typer.Option(help="A Python file with a list RULES, or a TOML file of [[rules]].")
    ],
    loading: OptionalModel,
    min_kept: Annotated[
        float | None, typer.Option(help="Exit with 1 if a rule's rate is below this, such as 0.9.")
    ] = None,
    baseline: Annotated[
        Path | None, typer.Option(help="An earlier --out. Exit with 1 if a rule is significantly worse.")
    ] = None,
    out: common.Out = None,
    html: common.Html = None,
    junit: Annotated[Path | None, typer.Option(help="Save a test for each rule as JUnit XML.")] = None,
    regenerate: Annotated[
        bool, typer.Option("--regenerate", help="Let the model write every reply.")
    ] = False,
    system: Annotated[
        Path | None,
        typer.Option(help="A text file with an edited system prompt, for the model to answer under."),
    ] = None,
    replace: Annotated[
        tuple[str, str] | None, typer.Option(metavar="OLD NEW", help="Edit each chat's own system prompt.")
    ] = None,
    method: Annotated[
        Path | None, typer.Option(help="A saved method, for the model to answer under.")
    ] = None,
    max_new_tokens: Annotated[
        int | None, typer.Option(min=1, help="Judge only so many tokens of the model's replies.")
    ] = None,
    n_examples: Annotated[int, typer.Option(min=0, help="Turns that open each chat as solved examples.")] = 0,
    max_failures: Annotated[int, typer.Option(min=0, help="The most failures of a rule to try again.")] = 16,
    max_chats: Annotated[
        int, typer.Option(min=0, help="The most chats on which to weigh each sentence.")
    ] = 8,
    encoding: Annotated[str | None, typer.Option(help="That of --chats, such as cp1252.")] = None,
    chat: common.Chat = None,
    thinking: common.Thinking = False,
    seed: common.Seed = 0,
) -> None:
    """Find how often a log of chats keeps each rule of its system prompt, and why not."""
    with errors_apart():
        from instrlens import auditing, tables
        from instrlens.cli.inputs import read_rules
        from instrlens.results import write_atomic
        from instrlens.steering import load_method

        if min_kept is not None and not 0 <= min_kept <= 1:
            raise InputError(f"--min-kept is a share from 0 to 1, such as 0.9, not {min_kept:g}.")
        if not loading.model and (regenerate or system or replace or method or max_new_tokens):
            raise InputError(
                "--regenerate, --system, --replace, --method and --max-new-tokens need --model too."
            )
        models = [loading.model] if loading.model else []
        outputs.check_outputs(out, html, formats=[auditing.Audit.format], models=models, junit=junit)
        before = None if baseline is None else _read_baseline(baseline, out, max_new_tokens)
        log = tables.read_chats(chats, encoding=encoding)
        listed = read_rules(rules)
        settings: dict[str, Any] = {
            "system": _edit(system, replace),
            "n_examples": n_examples,
            "steer": None if method is None else load_method(method),
            "regenerate": regenerate or None,
            "max_new_tokens": max_new_tokens,
            "max_failures": max_failures,
            "max_chats": max_chats,
        }
        with outputs.saving_partial(out, html):
            model = loading.load() if loading.model else None
            result = auditing.audit(
                log, listed, model=model, chat=chat, thinking=thinking, seed=seed, **settings
            )
        outputs.report(result, out, html)
        cases = auditing.cases_of(result, min_kept, before)
        if junit is not None:
            write_atomic(junit, auditing.junit_xml(cases))
            print(f"Wrote {junit}")
        for finding, change, problems in cases if before or min_kept is not None else ():
            outcome = "FAILED" if problems else "passed" if finding.n_applicable else "skipped"
            print(" ".join([outcome, repr(finding.rule), *problems, finding.how_often, change]).strip())
    if any(case.problems for case in cases):
        raise typer.Exit(RULE_FAILS)


def _edit(system: Path | None, replace: tuple[str, str] | None) -> Any:
    """What `audit` takes as `system`."""
    from instrlens.tables import as_path, read_text

    if system and replace:
        raise InputError("Give either --system or --replace.")
    if replace:
        return lambda text: text.replace(*replace)
    return system and read_text(as_path(system)).strip()


def _read_baseline(path: Path, out: Path | None, max_new_tokens: int | None) -> Any:
    from instrlens.auditing import Audit
    from instrlens.loading import load_result

    baseline = load_result(path)
    if not isinstance(baseline, Audit):
        raise InputError(f"--baseline is {path}, which is no audit. Give the --out of an earlier one.")
    if out is not None and out.expanduser().exists() and out.expanduser().samefile(path.expanduser()):
        raise InputError(
            "--out would replace the baseline, so a rule that fails now would pass next time. Change one."
        )
    if baseline.max_new_tokens != max_new_tokens:
        raise InputError(
            f"The baseline's --max-new-tokens is {baseline.max_new_tokens or 'not set'}. Use the same, or make "
            "a new baseline with this one."
        )
    return baseline
