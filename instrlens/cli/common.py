"""Options and steps that several commands share."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, fields, is_dataclass, replace
from pathlib import Path
from typing import Annotated, Any, cast

import typer

ModelName = Annotated[str, typer.Option("--model", help="A hub id or a folder.")]
Revision = Annotated[str | None, typer.Option(help="A branch, tag or commit on the hub.")]
Out = Annotated[Path | None, typer.Option(help="Save the result as JSON, for il.load_result.")]
Html = Annotated[Path | None, typer.Option(help="Save the figure and table as a page that opens offline.")]
Seed = Annotated[int, typer.Option(min=0, help="Seed of all that is random.")]
Chat = Annotated[bool | None, typer.Option(help="Use the chat template.  [default: if there is one]")]
Thinking = Annotated[bool, typer.Option("--thinking", help="Let a reasoning model think before it answers.")]
SystemTurn = Annotated[
    bool,
    typer.Option("--system-turn", help="Put --instruction in a system turn, not at the top of the user's."),
]


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Let commands share options. Typer sees each field of a parameter that is a dataclass as one option."""
    parameters = inspect.signature(command, eval_str=True).parameters
    groups: dict[str, Any] = {
        name: one.annotation for name, one in parameters.items() if is_dataclass(one.annotation)
    }

    def run(**given: Any) -> None:
        made = {
            name: group(**{one.name: given.pop(one.name) for one in fields(group)})
            for name, group in groups.items()
        }
        command(**made, **given)

    options: list[inspect.Parameter] = []
    for name, one in parameters.items():
        options += inspect.signature(groups[name]).parameters.values() if name in groups else [one]
    signature = inspect.Signature([one.replace(kind=one.KEYWORD_ONLY) for one in options])
    vars(run).update(__signature__=signature)
    run.__name__ = command.__name__
    run.__doc__ = command.__doc__
    return run


@dataclass(frozen=True)
class ModelOptions:
    """Which model a command loads, and how."""

    model: ModelName
    device: Annotated[
        str | None, typer.Option(help="cpu, cuda, cuda:1, ...  [default: cuda when present]")
    ] = None
    dtype: Annotated[
        str | None, typer.Option(help="float32, bfloat16 or float16.  [default: float32 on a CPU]")
    ] = None
    revision: Revision = None

    def load(self) -> Any:
        """Import the library and load the model."""
        from instrlens.models import load

        return load(self.model, device=self.device, dtype=cast(Any, self.dtype), revision=self.revision)

    def load_other(self, name: str | None) -> Any:
        """Load a second model, such as a teacher, onto the same device and in the same dtype."""
        return None if name is None else replace(self, model=name, revision=None).load()


def judge_models(spec: str | None) -> list[str]:
    """The hub id or folder that a judge such as classifier:MODEL#LABEL loads, if it names one."""
    kind, _, name = (spec or "").strip().partition(":")
    if kind == "classifier":
        name = name.partition("#")[0]
    return [name] if name and kind in ("classifier", "chat", "zero-shot") else []
