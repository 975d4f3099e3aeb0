"""`instrlens generate`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from instrlens.cli import common, data
from instrlens.errors import InputError


@common.with_groups
def generate(
    loading: common.ModelOptions,
    prompt: Annotated[
        str, typer.Option(help="The user's turn. Mark the instruction with [INSTR]...[/INSTR].")
    ],
    system: Annotated[
        str | None, typer.Option(help="A system turn. If no text is marked, it is the instruction.")
    ] = None,
    instruction: Annotated[
        str | None, typer.Option(help="An instruction as plain text. --prompt is then plain text too.")
    ] = None,
    system_turn: common.SystemTurn = False,
    bias: Annotated[float | None, typer.Option(help="InstABoost with this bias.")] = None,
    multiplier: Annotated[float | None, typer.Option(help="InstABoost with the bias ln(multiplier).")] = None,
    spotlight: Annotated[float | None, typer.Option(help="SpotLight with this target.")] = None,
    pasta: Annotated[str | None, typer.Option(help="PASTA on these layer.head pairs, as in 3.1,7.0.")] = None,
    latent: Annotated[Path | None, typer.Option(help="A saved latent method.")] = None,
    method: Annotated[Path | None, typer.Option(help="Any saved method, such as one from `fit`.")] = None,
    transfer: Annotated[
        bool, typer.Option("--transfer", help="Let a table steer another instruction than it was fitted for.")
    ] = False,
    gate: Annotated[float | None, typer.Option(help="Gate the methods at this beta, such as 0.5.")] = None,
    compare: Annotated[bool, typer.Option("--compare", help="Print the unsteered answer too.")] = False,
    max_new_tokens: Annotated[
        int | None, typer.Option(min=1, help="[default: 64, or with --thinking the whole reply]")
    ] = None,
    stop: Annotated[list[str] | None, typer.Option(help="End at this string. Repeat it for several.")] = None,
    temperature: Annotated[float, typer.Option(min=0, help="0 is greedy.")] = 0.0,
    chat: common.Chat = None,
    thinking: common.Thinking = False,
    seed: common.Seed = 0,
) -> None:
    """Answer a prompt, steered by each method that is given."""
    if bias is not None and multiplier is not None:
        raise InputError("--bias and --multiplier set the same thing. Give one.")
    if system is not None and instruction is not None:
        raise InputError("Give --instruction as plain text or a marked --system turn, not both.")
    if transfer and method is None:
        raise InputError("--transfer applies to a saved table. Give --method too.")
    if system_turn and instruction is None:
        raise InputError("--system-turn says where --instruction goes. Give that too.")

    from instrlens import steering
    from instrlens.prompts import Prompt, as_tagged, to_turns

    makers: list[tuple[Any, Any]] = [
        (bias, steering.InstABoost),
        (multiplier, steering.InstABoost.from_multiplier),
        (spotlight, steering.SpotLight),
        (pasta, lambda text: steering.PASTA(_heads(text))),
        (latent, steering.load_method),
        (method, steering.load_method),
    ]
    methods = [make(value) for value, make in makers if value is not None]
    methods = list(map(steering.transferable, methods)) if transfer else methods
    steer = sum(methods[1:], methods[0]) if methods else None
    if gate is not None:
        if steer is None:
            raise InputError("--gate needs a method to gate, such as --bias 2.")
        steer = steering.Gated(steer, beta=gate)
    turns = [("system", system), ("user", prompt)]
    given: Any = [{"role": role, "content": text} for role, text in turns if text is not None]
    if instruction is not None:
        given = Prompt(instruction=instruction, context=prompt, system=system_turn)
    written = to_turns(as_tagged(given) if instruction is None else given)
    marked = any(mark.name == "instruction" for turn in written for mark in turn.marks)
    if steer is None and compare:
        raise InputError("--compare needs a method to compare with, such as --bias 2.")
    if steer is None and marked:
        typer.echo("No method is given, so this answer is unsteered. Add one, such as --bias 2.", err=True)
    loaded = loading.load()
    options: dict[str, Any] = {
        "max_new_tokens": max_new_tokens or (None if thinking else 64),
        "thinking": thinking,
        "stop": stop or (),
        "temperature": temperature,
    }
    with data.printing_warnings():
        if compare and steer is not None:
            print(steering.side_by_side(loaded, given, steer, chat=chat, seed=seed, **options))
            return
        [answer] = steering.generate(loaded, given, steer=steer, chat=chat, seed=seed, **options)
    print(answer.text)
    if answer.flags and steer is not None:
        typer.echo(f"This answer {' and '.join(answer.flags)}. Steer less, or add --gate 0.5.", err=True)


def _heads(text: str) -> list[tuple[int, int]]:
    try:
        return [(int(layer), int(head)) for layer, head in (pair.split(".") for pair in text.split(","))]
    except ValueError as error:
        raise InputError(f"--pasta takes layer.head pairs, as in 3.1,7.0, not {text!r}.") from error
