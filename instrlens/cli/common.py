"""Options and steps that several commands share."""

from pathlib import Path
from typing import Annotated, Any, cast

import typer

ModelName = Annotated[str, typer.Option("--model", help="A hub id or a folder.")]
Device = Annotated[str | None, typer.Option(help="cpu, cuda, cuda:1, ...  [default: cuda when present]")]
Dtype = Annotated[str | None, typer.Option(help="float32, bfloat16 or float16.  [default: float32 on a CPU]")]
Revision = Annotated[str | None, typer.Option(help="A branch, tag or commit on the hub.")]
Out = Annotated[Path | None, typer.Option(help="Save the result as JSON, for il.load_result.")]
Html = Annotated[Path | None, typer.Option(help="Save the figure and table as a page that opens offline.")]
Seed = Annotated[int, typer.Option(min=0, help="Seed of all that is random.")]
Chat = Annotated[bool | None, typer.Option(help="Use the chat template.  [default: if there is one]")]
SystemTurn = Annotated[
    bool,
    typer.Option("--system-turn", help="Put --instruction in a system turn, not at the top of the user's."),
]


def load_model(name: str, device: str | None, dtype: str | None, revision: str | None) -> Any:
    """Import the library and load a model."""
    from instrlens.models import Dtype as DtypeName
    from instrlens.models import load

    return load(name, device=device, dtype=cast(DtypeName | None, dtype), revision=revision)


def judge_models(spec: str | None) -> list[str]:
    """The hub id or folder that a judge such as classifier:MODEL#LABEL loads, if it names one."""
    kind, _, name = (spec or "").strip().partition(":")
    if kind == "classifier":
        name = name.partition("#")[0]
    return [name] if name and kind in ("classifier", "chat", "zero-shot") else []
