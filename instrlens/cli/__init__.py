"""The `instrlens` command. Commands import the library only when they run, so `--help` is instant."""

import io
import sys

import typer

from instrlens.cli.check import check
from instrlens.cli.compare import compare
from instrlens.cli.fit import fit
from instrlens.cli.generate import generate
from instrlens.cli.onset import onset
from instrlens.cli.sites import sites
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
app.command()(onset)
app.command()(check)
app.command()(sites)
app.command()(study)
app.command()(fit)
app.command()(generate)
app.command()(compare)
app.command()(theory)


def main() -> None:
    """Run a command. A mistake that the user can mend gets one short message and exit status 1."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A token that the terminal can't show must not end a run before its result is saved.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app()
    except InstrlensError as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(1)
