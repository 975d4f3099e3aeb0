"""Patch only the paths from a sender that reach one receiver through no other head.

As in "Interpretability in the Wild" (arXiv 2211.00593), the heads between are held at the base's values, and the
MLPs are computed again. So are a hybrid's recurrences and convolutions.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from instrlens.engine import Activations, Edits
from instrlens.experiment import BASE, CleanBatch, Transplant
from instrlens.models import ATTENTION_INPUTS, Site


class Receiver(NamedTuple):
    """A head, and its query, key or value."""

    layer: int
    head: int
    input: Site


def first_reader(sender: Transplant) -> int:
    """The first layer whose attention can read what is patched."""
    return sender.first_layer if sender.site == "resid_pre" else sender.first_layer + 1


@dataclass(frozen=True)
class Path(Transplant):
    """A sender, with every head after it held at the base's values: in all layers, or in those before `until`."""

    until: int | None = None

    def edits(self, batch: CleanBatch) -> Edits:
        depth = batch.engine.model.n_layers
        base = batch.activations(self.span, BASE, "head")
        held = batch.shared(
            (Path, self.span),
            lambda: sum((base.transplant("head", at) for at in batch.engine.model.attention_layers), Edits()),
        )
        return super().edits(batch) + held.within(
            first_reader(self), depth if self.until is None else self.until
        )


@dataclass(frozen=True)
class _Edited(Transplant):
    """Edits that are made already, on the tokens that a transplant would change."""

    made: Edits

    def edits(self, batch: CleanBatch) -> Edits:
        return self.made


def measure_received(
    senders: Sequence[Transplant], receiver: Receiver, batch: CleanBatch
) -> Float[Tensor, "pair sender"]:
    """One run finds what the receiver writes when only one of its inputs is changed. A second has it write that."""
    span = senders[0].span
    layer = receiver.layer
    starts = batch.starts(span)
    others = [(site, layer) for site in ATTENTION_INPUTS if site != receiver.input]
    inputs = Activations.of(batch.runs, starts, BASE, others)
    fixed = sum((inputs.transplant(*other) for other in others), Edits())
    found = []
    for _, alike in groupby(senders, key=lambda sender: sender.first_layer):
        paths = [Path(span, sender.site, sender.cells, until=layer) for sender in alike]
        outputs = [Activations(batch.runs, starts) for _ in paths]
        sent = []
        for path, output in zip(paths, outputs, strict=True):
            edits = path.edits(batch) + fixed + output.recorder([("head", layer)])
            sent.append(_Edited(span, path.site, path.cells, edits))
        batch.measure(sent)
        written = [output.transplant("head", layer, heads=[receiver.head]) for output in outputs]
        received = [_Edited(span, "head", [(layer,)], edits) for edits in written]
        found.append(torch.stack(batch.measure(received)))
    return torch.cat(found, dim=1)
