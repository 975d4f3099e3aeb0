"""The `instrlens` command. Commands import the library only when they run, so `--help` is instant."""

import io
import signal
import sys
from contextlib import nullcontext
from typing import Annotated, Any

import typer

from instrlens.cli.analyses import onset, sites
from instrlens.cli.audit import audit, errors_apart
from instrlens.cli.check import check
from instrlens.cli.compare import compare
from instrlens.cli.fit import fit
from instrlens.cli.fix import fix
from instrlens.cli.flags import OFFERED, with_flags
from instrlens.cli.generate import generate
from instrlens.cli.study import study
from instrlens.cli.theory import theory
from instrlens.errors import InstrlensError

app = typer.Typer(
    help="Find where a model starts to carry out an instruction, and make it follow one.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (onset, check, sites, study, audit, fix, fit, generate, compare, theory):
    app.command()(command)


@app.callback()
def shared_options(
    context: typer.Context,
    template_date: Annotated[
        str | None, typer.Option(help="The date for a chat template that prints one, such as 2025-07-08.")
    ] = None,
) -> None:
    """Take the options that come before any command."""
    group: Any = context.command
    options = group.commands[context.invoked_subcommand].params
    OFFERED.set(frozenset(flag for option in options for flag in (*option.opts, *option.secondary_opts)))
    if template_date is not None:
        from instrlens.prompts import set_template_date

        with errors_apart() if context.invoked_subcommand == "audit" else nullcontext():
            set_template_date(template_date)


def main() -> None:
    """Run a command. A mistake that the user can mend gets one short message and exit status 1."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A token that the terminal can't show must not end a run before its result is saved.
        sys.stdout.reconfigure(errors="backslashreplace")
    before = signal.signal(signal.SIGTERM, _stop)
    try:
        app()
    except InstrlensError as error:
        print(with_flags(f"Error: {error}"), file=sys.stderr)
        sys.exit(1)
    finally:
        if signal.signal(signal.SIGTERM, before) is signal.SIG_IGN:
            sys.exit(128 + signal.SIGTERM)


def _stop(*_: object) -> None:
    """Have SIGTERM act as Ctrl-C does, so that work is kept. The exit status is then 143."""
    # Tools such as `timeout` send it twice, and the second must not stop the saving.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    raise KeyboardInterrupt
