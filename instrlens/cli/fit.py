"""`instrlens fit`."""

from pathlib import Path
from typing import Annotated

import typer

from instrlens.cli import common
from instrlens.cli.data import Encoding, printing_warnings, renamed_columns
from instrlens.errors import InputError


def fit(
    model: common.ModelName,
    data: Annotated[
        Path, typer.Option(help="A file with the columns request and reply, and perhaps context.")
    ],
    out: Annotated[Path, typer.Option(help="Save the method here, for il.load_method or generate --method.")],
    instruction: Annotated[str, typer.Option(help="The instruction that the replies follow, as plain text.")],
    system_turn: common.SystemTurn = False,
    column: Annotated[
        list[str] | None,
        typer.Option(help="The file's name for a column, as in request=question. Repeat it for several."),
    ] = None,
    encoding: Encoding = None,
    sparsity: Annotated[float, typer.Option(min=0, help="A penalty that keeps few heads. Try 0.001.")] = 0.0,
    steps: Annotated[int | None, typer.Option(min=1, help="The most steps of the fit.")] = None,
    memory_mb: Annotated[float | None, typer.Option(help="The working memory to aim for.")] = None,
    chat: common.Chat = None,
    seed: common.Seed = 0,
    device: common.Device = None,
    dtype: common.Dtype = None,
    revision: common.Revision = None,
) -> None:
    """Fit a HeadBoost to replies that follow an instruction."""
    if not instruction.strip():
        raise InputError("--instruction is empty. Give the text that the replies follow.")
    common.check_outputs({"--out": out}, inputs=[data], models=[model])

    from instrlens.prompts import Prompt
    from instrlens.steering import HeadBoost, fitting
    from instrlens.tasks.files import read_replies

    with printing_warnings():
        examples = read_replies(data, renamed_columns(column), encoding)
    if len({example.text for example in examples}) < 2:
        raise InputError(f"{data} has one request, and a fit holds some out. Give a few dozen.")
    boost = HeadBoost.fit(
        common.load_model(model, device, dtype, revision),
        [Prompt(instruction=instruction, context=example.text, system=system_turn) for example in examples],
        [example.reply for example in examples],
        seed=seed,
        sparsity=sparsity,
        steps=steps or fitting.STEPS,
        chat=chat,
        memory_mb=memory_mb,
    )
    boost.save(out)
    print(
        f"{boost}\nHeld-out loss: {boost.losses[0]:.3f} unsteered, {min(boost.losses):.3f} fitted\nWrote {out}"
    )
