"""What a worker does. It keeps one model loaded, and runs one job at a time on it."""

import gc
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from datetime import date
from typing import Any

import torch

from instrlens.analyses import Plan, measure_pairs, patch_sites
from instrlens.datasets import ContrastPair, Dataset
from instrlens.engine import Lens, adapter_of
from instrlens.errors import ModelError
from instrlens.evaluation import Comparison, compare
from instrlens.experiment import encoder_for, prepare_all
from instrlens.models import coarse_arithmetic, load, of_buffers, of_loaded, of_source, of_tokenizer
from instrlens.prompts import template_date, using_date
from instrlens.tasks import Task

# Some chat templates print the date. Shards that run on different days must still see the same prompts.
TEMPLATE_DATE = date(2024, 7, 26)

_LOCK = threading.Lock()
_RESIDENT: list[tuple[Any, Lens]] = []


@dataclass(frozen=True)
class Source:
    """A model that is loaded already, or else the arguments of `load`, and the date in its prompts."""

    name: str
    options: dict[str, Any] = field(default_factory=dict)
    lens: Lens | None = None
    day: date = field(default_factory=lambda: template_date(TEMPLATE_DATE))


def identify(source: Source) -> Any:
    """All about the model and this machine that can change a number."""
    if source.lens is None:
        return of_source(source.name, **source.options) | {"date": source.day.isoformat()}
    model = adapter_of(source.lens)
    return [
        of_loaded(model),
        of_buffers(model),
        of_tokenizer(model),
        coarse_arithmetic(),
        source.day.isoformat(),
    ]


def release() -> None:
    """Free the model that this process holds."""
    _RESIDENT.clear()
    gc.collect()
    torch.cuda.empty_cache()


@contextmanager
def _model(source: Source, identity: Any) -> Iterator[Lens]:
    with _LOCK, using_date(source.day):
        if source.lens is None and [held for held, _ in _RESIDENT] != [(source, identity)]:
            release()
            pinned = source.options | {"revision": identity.get("commit")}
            here = of_source(source.name, **pinned) | {"date": source.day.isoformat()}
            if apart := [key for key in identity | here if identity.get(key) != here.get(key)]:
                raise ModelError(
                    f"{source.name} is not the same throughout the study: the {' and '.join(apart)} changed. "
                    "Give every worker the same files, libraries and kind of device, and run it again."
                )
            _RESIDENT.append(((source, identity), Lens(load(source.name, **pinned))))
        yield source.lens or _RESIDENT[0][1]


def run_shard(
    source: Source,
    identity: Any,
    pairs: Mapping[int, ContrastPair],
    plan: Plan,
    screened: bool,
    **options: Any,
) -> dict[str, Any]:
    """Measure some of a dataset's pairs, given by index."""
    is_judged = "check" in options
    with _model(source, identity) as lens:
        encoder = encoder_for(adapter_of(lens), {"chat": plan.chat, "tokens_of": options.get("tokens_of")})
        pairing: dict[str, Any] = {"align": plan.align, "direction": plan.direction, "judged": is_judged}
        prepared = prepare_all(encoder, pairs.values(), plan.spans, indices=pairs, **pairing)
        return asdict(measure_pairs(lens, prepared, plan, screened=screened, progress=False, **options))


def run_sites(source: Source, identity: Any, dataset: Dataset, **options: Any) -> dict[str, Any]:
    """Patch the sites of one dataset."""
    with _model(source, identity) as lens:
        return asdict(patch_sites(lens, dataset, progress=False, **options))


def run_comparison(source: Source, identity: Any, task: Task, options: Mapping[str, Any]) -> Comparison:
    """Compare steering methods on one task."""
    with _model(source, identity) as lens:
        return compare(lens, task, **options)
