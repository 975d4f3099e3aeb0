"""`instrlens onset`."""

from typing import Annotated

import typer

from instrlens.cli import common
from instrlens.errors import check_choice


def onset(
    model: common.ModelName,
    dataset: Annotated[str, typer.Option(help="A built-in dataset, such as key_value or quote_attribution.")],
    out: common.Out = None,
    html: common.Html = None,
    n: Annotated[int, typer.Option("--n", min=1, help="Pairs to generate.")] = 64,
    max_pairs: Annotated[
        int | None, typer.Option(min=1, help="Stop once this many pairs are usable.")
    ] = None,
    scoring: Annotated[
        str, typer.Option(help="argmax (the top token) or choice (between the answers).")
    ] = "argmax",
    span: Annotated[
        list[str] | None,
        typer.Option(
            help="keyword, content_control, after_control or answer_bottleneck. "
            "Repeat it for several; the first gives the onset."
        ),
    ] = None,
    direction: Annotated[str, typer.Option(help="source_to_base or base_to_source.")] = "source_to_base",
    method: Annotated[str, typer.Option(help="patching or knockout.")] = "patching",
    align: Annotated[str | None, typer.Option(help="pad, to keep instructions of unequal length.")] = None,
    chat: common.Chat = None,
    seed: common.Seed = 0,
    device: common.Device = None,
    dtype: common.Dtype = None,
    revision: common.Revision = None,
) -> None:
    """Find the layer at which a model starts to carry out an instruction."""
    from instrlens.datasets.catalog import BUILT_IN
    from instrlens.patching import onset as analysis

    check_choice("--dataset", dataset, BUILT_IN)
    check_choice("--scoring", scoring, analysis.SCORINGS)
    check_choice("--direction", direction, analysis.DIRECTIONS)
    check_choice("--method", method, analysis.DEFAULT_SPANS)
    common.check_outputs(out, html)
    pairs = BUILT_IN[dataset](n, seed=seed)
    result = analysis.find_onset(
        common.load_model(model, device, dtype, revision),
        pairs,
        spans=span or None,
        scoring=scoring,
        direction=direction,
        max_pairs=max_pairs,
        method=method,
        align=align,
        chat=chat,
        seed=seed,
    )
    common.report(result, out, html)
