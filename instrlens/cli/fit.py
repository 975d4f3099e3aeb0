"""`instrlens fit`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from instrlens.cli import common
from instrlens.cli.data import Encoding, printing_warnings, renamed_columns
from instrlens.errors import InputError, Interrupted


def fit(
    model: common.ModelName,
    data: Annotated[
        Path,
        typer.Option(help="A file with request and reply, and perhaps context, instruction and split."),
    ],
    out: Annotated[Path, typer.Option(help="Save the method here, for il.load_method or generate --method.")],
    instruction: Annotated[
        str | None,
        typer.Option(help="The instruction, as plain text, of the rows that have none of their own."),
    ] = None,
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
    if instruction is not None and not instruction.strip():
        raise InputError("--instruction is empty. Give the text that the replies follow.")
    common.check_outputs(common.with_partial_files({"--out": out}), inputs=[data], models=[model])

    from instrlens.prompts import Prompt
    from instrlens.steering import HELD_OUT, STEPS, HeadBoost
    from instrlens.tasks import read_replies

    with printing_warnings():
        splits = read_replies(data, instruction, renamed_columns(column), encoding)
    train = splits["train"]
    examples = [*train, *splits["validation"]]
    if not train:
        raise InputError(f"No row of {data} has the split 'train'. Add some, or remove that column.")
    if len({(example.instruction, example.text) for example in examples}) < 2:
        raise InputError(f"{data} has one request, and a fit holds some out. Give a few dozen.")
    if instruction is not None and all(
        example.instruction.strip() != instruction.strip() for example in examples
    ):
        raise InputError(f"Every row of {data} has an instruction of its own. Leave out --instruction.")
    if len(train) < sum(map(len, splits.values())):
        counts = [len(splits[split]) for split in ("train", "validation", "test")]
        print("Rows: {} of train to fit on, {} of validation to stop on, {} of test left out".format(*counts))
    loaded = common.load_model(model, device, dtype, revision)
    try:
        boost = HeadBoost.fit(
            loaded,
            [Prompt(instruction=one.instruction, context=one.text, system=system_turn) for one in examples],
            [example.reply for example in examples],
            held_out=range(len(train), len(examples)) or HELD_OUT,
            seed=seed,
            sparsity=sparsity,
            steps=steps or STEPS,
            chat=chat,
            memory_mb=memory_mb,
        )
    except Interrupted as interrupt:
        print("The fit was interrupted. This is its best table until then.")
        _report(interrupt.result, common.partial_file(out) or out)
        raise typer.Exit(130) from None
    _report(boost, out)


def _report(boost: Any, out: Path) -> None:
    boost.save(out)
    print(
        f"{boost}\nHeld-out loss: {boost.losses[0]:.3f} unsteered, {min(boost.losses):.3f} fitted\nWrote {out}"
    )
