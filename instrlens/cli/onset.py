"""`instrlens onset`."""

import os
import re
from pathlib import Path
from typing import Annotated, Literal, cast

import typer

from instrlens.cli import common, data
from instrlens.errors import InputError, check_choice


def onset(
    model: common.ModelName,
    dataset: data.Name,
    out: common.Out = None,
    html: common.Html = None,
    n: data.Size = None,
    shots: data.Shots = 0,
    wording: data.Wording = "default",
    column: data.Column = None,
    encoding: data.Encoding = None,
    match_case: data.MatchCase = False,
    token_ids: data.TokenIds = None,
    max_pairs: data.MaxPairs = None,
    scoring: data.Scoring = "argmax",
    span: Annotated[
        list[str] | None,
        typer.Option(
            help="keyword, content_control, after_control or answer_bottleneck. "
            "Repeat it for several; the first gives the onset."
        ),
    ] = None,
    layers: Annotated[
        str | None,
        typer.Option(
            help="Only these layers, as in 0,8,16-23; or search, to choose a few from coarse to fine."
        ),
    ] = None,
    direction: data.Direction = "source_to_base",
    method: Annotated[str, typer.Option(help="patching or knockout.")] = "patching",
    align: data.Align = None,
    chat: common.Chat = None,
    seed: common.Seed = 0,
    device: common.Device = None,
    dtype: common.Dtype = None,
    revision: common.Revision = None,
) -> None:
    """Find the layer at which a model starts to carry out an instruction."""
    from instrlens.onset import Interrupted, find_onset, plan

    check_choice("--scoring", scoring, plan.SCORINGS)
    check_choice("--direction", direction, plan.DIRECTIONS)
    check_choice("--method", method, plan.DEFAULT_SPANS)
    chosen = _layers(layers)
    common.check_outputs(_outputs(out, html), inputs=data.files(dataset), models=[model])
    pairs = data.load_dataset(
        dataset,
        n=n,
        seed=seed,
        column=column,
        encoding=encoding,
        match_case=match_case,
        token_ids=token_ids,
        shots=shots,
        wording=wording,
    )
    loaded = common.load_model(model, device, dtype, revision)
    try:
        result = find_onset(
            loaded,
            pairs,
            spans=span or None,
            layers=chosen,
            scoring=cast(plan.Scoring, scoring),
            direction=cast(plan.Direction, direction),
            max_pairs=max_pairs,
            method=cast(plan.OnsetMethod, method),
            align=cast(plan.Align | None, align),
            chat=chat,
            seed=seed,
        )
    except Interrupted as interrupt:
        common.report(interrupt.result, _beside(out), _beside(html))
        raise typer.Exit(130) from None
    common.report(result, out, html)
    unaligned = [drop for drop in result.drops if drop.reason != "wrong_answer" and pairs[drop.index].origin]
    if unaligned:
        print(f"Left out before the model ran ({len(unaligned)}); `instrlens check` explains each:")
        for drop in unaligned[:10]:
            print(f"  {pairs[drop.index].origin}: {drop.reason}")


def _outputs(out: Path | None, html: Path | None) -> dict[str, Path | None]:
    """Every file that the run may write, whether it finishes or is interrupted."""
    outputs = {"--out": out, "--html": html}
    for flag, path in list(outputs.items()):
        if _beside(path) != path:
            outputs[f"The file that Ctrl-C writes beside {flag}"] = _beside(path)
    return outputs


def _beside(path: Path | None) -> Path | None:
    """Where a partial result goes, so that it never replaces a finished one."""
    if path is not None and os.path.isfile(os.path.expanduser(path)):
        return path.with_suffix(f".partial{path.suffix}")
    return path


def _layers(text: str | None) -> list[int] | Literal["search"] | None:
    if text is None:
        return None
    if text == "search":
        return "search"
    layers: list[int] = []
    for part in text.split(","):
        match = re.fullmatch(r"(\d{1,4})(?:-(\d{1,4}))?", part.strip())
        if not match or not (some := range(int(match[1]), int(match[2] or match[1]) + 1)):
            raise InputError(
                f"--layers must be search, or layers and rising ranges such as 0,8,16-23; not {text!r}."
            )
        layers += some
    return layers
