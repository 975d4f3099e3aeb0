"""`instrlens theory`."""

from typing import Annotated

import typer

from instrlens.cli import common, outputs


def theory(
    out: common.Out = None,
    html: common.Html = None,
    quick: Annotated[
        bool, typer.Option("--quick", help="Use a small reasoner (16 propositions, not the paper's 64).")
    ] = False,
    seed: common.Seed = 0,
) -> None:
    """Train a rule reasoner, and measure how boosting its rules resists three attacks.

    The weights are cached, so only the first run with a seed trains. INSTRLENS_CACHE sets the folder.
    """
    from instrlens.theory import TheoryResult, Training, run_theory

    outputs.check_outputs(out, html, formats=[TheoryResult.format], labels=[])
    training = Training(n=16, width=32, batch_size=128, learning_rate=1e-3) if quick else Training()
    outputs.report(run_theory(training, seed=seed), out, html)
