"""`instrlens check`."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer

from instrlens.cli import common, data
from instrlens.errors import InputError

if TYPE_CHECKING:
    from instrlens.datasets import Dataset
    from instrlens.experiment import Drop, Prepared
    from instrlens.prompts import Encoder

_ADVICE = {
    "unequal_length": "Choose instructions with equally many tokens, or pass --align end or --align pad.",
    "differ_outside_span": "Make the text outside the tags the same, or move the tags around all that differs.",
    "same_prompt": "Change the instruction in one prompt.",
    "duplicate": "Remove the repeat.",
    "same_answer_token": "Choose answers that begin differently. If they differ in case, pass --match-case.",
    "empty_span": "Add text outside the instruction, so that the control has as many tokens to patch.",
    "split_instruction": "Under --align end the instruction must be one run of tokens. Put one pair of tags around it.",
    "span_ends_prompt": "Under --align end some text must follow the instruction. Add it, such as Answer:.",
    "no_counterpart": "Under --align end the control must avoid the tokens that differ. Add text around them.",
    "refused": "Mend these first: one of them stops `instrlens onset`.",
}
_PADDED = "Padding evens out only the instruction. Make the text outside the tags the same."


@common.with_groups
def check(
    model: common.ModelName,
    dataset: Annotated[str, typer.Option(help=data.DATASET_HELP)],
    reading: data.DatasetOptions,
    align: data.Align = None,
    chat: common.Chat = None,
    revision: common.Revision = None,
) -> None:
    """Show which pairs don't align under a model's tokenizer. No weights are loaded."""
    pairs = reading.read(dataset)  # A bad file is refused before the slow imports.
    from instrlens.experiment import Drop, check_alignment
    from instrlens.models import load_encoder

    check_alignment(align)
    found = verdicts(load_encoder(model, chat=chat, revision=revision), pairs, align)
    drops = [verdict for verdict in found if isinstance(verdict, Drop)]
    if sample := next((verdict for verdict in found if not isinstance(verdict, Drop)), None):
        print(*_sample(pairs, sample), sep="\n", end="\n\n")
    for reason, count in Counter(drop.reason for drop in drops).most_common():
        print(f"{reason} ({count}). {_PADDED if align and reason == 'unequal_length' else _ADVICE[reason]}")
        for drop in drops:
            if drop.reason == reason:
                print(f"  {_place(pairs, drop.index)}: {_detail(pairs, drop)}")
        print()
    print(f"{len(pairs) - len(drops)} of {len(pairs)} pairs align under {model}.")
    if drops:
        raise typer.Exit(1)


def verdicts(encoder: Encoder, pairs: Dataset, align: str | None) -> list[Prepared | Drop]:
    """What `find_onset` makes of each pair before it runs the model. One that would stop it is "refused"."""
    from instrlens.analyses import DEFAULT_SPANS
    from instrlens.experiment import Drop, prepare, prepare_all

    spans = {name: name for name in DEFAULT_SPANS["patching"]}
    try:
        return prepare_all(encoder, pairs, spans, align=align)
    except InputError:
        found: list[Prepared | Drop] = []
    sound = []
    for index, pair in enumerate(pairs):
        try:
            prepare(encoder, pair, index, spans, align=align)
            sound.append(index)
        except InputError as error:
            found.append(Drop(index, "refused", str(error.__cause__ or error)))
    if sound:
        found += prepare_all(encoder, [pairs[index] for index in sound], spans, indices=sound, align=align)
    return sorted(found, key=lambda verdict: verdict.index)


def _detail(pairs: Dataset, drop: Drop) -> str:
    if drop.reason == "duplicate":
        return f"it repeats {_place(pairs, int(drop.detail.split()[-1]))}"
    return drop.detail


def _place(pairs: Dataset, index: int) -> str:
    return pairs[index].origin or f"pair {index}"


def _sample(pairs: Dataset, sample: Prepared) -> Iterator[str]:
    yield f"The span of {_place(pairs, sample.index)}:"
    for name, prompt in (("base", sample.base), ("source", sample.source)):
        tokens = prompt.pieces
        span = prompt.spans["instruction"].indices
        before = "".join(tokens[: span[0]])[-30:]
        after = "".join(tokens[span[-1] + 1 :])[:20]
        marked = [tokens[at] for at in span]
        yield f"  {name:<6}  {before!r} {marked} {after!r}  at {span} of {len(tokens)} tokens"
