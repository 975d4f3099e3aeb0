"""One cell of a study, as a generator that asks for jobs and builds a result from their values."""

from collections.abc import Callable, Generator, Mapping
from copy import deepcopy
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any, TypeVar

import pydantic

from instrlens.analyses import SEARCH, OnsetResult, OnsetRow, OnsetRows, Plan, SiteEffects, conclude
from instrlens.datasets import Dataset
from instrlens.experiment import Drop, Options
from instrlens.results import digest
from instrlens.studies.inputs import TokenOptions
from instrlens.studies.jobs import TEMPLATE_DATE, Source, run_shard, run_sites
from instrlens.studies.judged import Judged, first_value
from instrlens.studies.schedule import Job

T = TypeVar("T")
SHARD_VERSION = 6  # Raise it when a shard's layout changes, or a correction changes its numbers.
# The reasons for which a pair is dropped although its prompts align.
_ALIGNED = ("wrong_answer", "span_ends_prompt", "duplicate", "both_pass", "both_fail", "only_source_passes")


@dataclass(frozen=True)
class Sharding:
    """The options that all onset cells of a study share."""

    plan: Plan
    max_pairs: int | None
    shard_size: int
    seed: int
    memory_mb: float | None
    tokens: TokenOptions


def onset_cell(
    source: Source, identity: Any, dataset: Dataset, options: Sharding, judged: Judged | None
) -> Generator[list[Job], Any, OnsetResult]:
    """Take shards in order until enough pairs are usable, so the result is that of `find_onset`."""

    def shard(indices: list[int], plan: Plan, screened: bool = False) -> Job:
        pairs = {index: dataset[index] for index in indices}
        inputs = [repr(pairs), repr(asdict(plan)), screened, TEMPLATE_DATE.isoformat()]
        call = partial(run_shard, source, identity, pairs, plan, screened, memory_mb=options.memory_mb)
        call = partial(call, **options.tokens.keywords)
        return _job(["shard", identity, inputs, *options.tokens.identity], call, judged)

    size = options.shard_size
    plan = options.plan
    parts = [list(range(len(dataset))[start : start + size]) for start in range(0, len(dataset), size)]
    jobs = [shard(part, plan) for part in parts]
    seen = dict[str, int]()
    whole: OnsetRows | None = None
    for at in range(len(jobs)):
        found = _read(OnsetRows, (yield from first_value(jobs[at:], judged)))
        whole = _joined(whole or replace(found, rows=[], drops=[]), found)
        outcomes: list[OnsetRow | Drop] = [*found.rows, *found.drops]
        for outcome in sorted(outcomes, key=lambda outcome: outcome.index):
            if len(whole.rows) != options.max_pairs:
                _add(whole, outcome, dataset, seen)
        if len(whole.rows) == options.max_pairs:
            break
    assert whole is not None
    while plan.layers == SEARCH and (gaps := whole.gaps()):
        jobs = [
            shard(indices, replace(plan, layers=layers), True) for indices, layers in _by_shard(gaps, size)
        ]
        for at in range(len(jobs)):
            more = _read(OnsetRows, (yield jobs[at:]))
            whole = _joined(whole, more)
            whole.fill(more)
    shared: Options = {"max_pairs": options.max_pairs, "seed": options.seed}
    return conclude(whole, plan, dataset, len(dataset), shared)


def _job(inputs: list[Any], call: Callable[..., Any], judged: Judged | None) -> Job:
    key = digest([SHARD_VERSION, *inputs])
    return Job(key, call, keep=True) if judged is None else judged.job(key, call)


def _read(kind: type[T], value: Any) -> T:
    """A job's plain value as a `kind`. It is copied, as two cells may share a job."""
    return pydantic.TypeAdapter(kind).validate_python(deepcopy(value))


def _joined(whole: OnsetRows, part: OnsetRows) -> OnsetRows:
    """`whole`, with a record of how `part` was computed too."""
    path = whole.path if whole.path == part.path else "plain"
    settings = whole.settings if whole.settings["chat"] else part.settings
    return replace(whole, settings=settings, path=path, fallback=whole.fallback or part.fallback)


def _add(whole: OnsetRows, outcome: OnsetRow | Drop, dataset: Dataset, seen: dict[str, int]) -> None:
    """Add one pair's outcome. A shard can't know that its pair repeats one of another shard."""
    if isinstance(outcome, OnsetRow) or outcome.reason in _ALIGNED:
        pair = dataset[outcome.index]
        if (first := seen.setdefault(repr((pair.base, pair.source)), outcome.index)) != outcome.index:
            outcome = Drop.repeat(outcome.index, first)
    if isinstance(outcome, OnsetRow):
        whole.rows.append(outcome)
    else:
        whole.drops.append(outcome)


def _by_shard(gaps: Mapping[int, list[int]], size: int) -> list[tuple[list[int], list[int]]]:
    """For each shard with gaps, its pairs that have some and the layers that they lack."""
    shards: dict[int, list[int]] = {}
    for index in gaps:
        shards.setdefault(index // size, []).append(index)
    return [(some, sorted({layer for index in some for layer in gaps[index]})) for some in shards.values()]


def sites_cell(
    source: Source,
    identity: Any,
    dataset: Dataset,
    given: Mapping[str, Any],
    shared: Sharding,
    judged: Judged | None,
) -> Generator[list[Job], Any, SiteEffects]:
    """One job, under the study's own options but for those `given`."""
    options = {name: getattr(shared.plan, name) for name in ("scoring", "direction", "align", "chat")}
    options |= {"max_pairs": shared.max_pairs, "seed": shared.seed, **shared.tokens.keywords, **given}
    inputs = [dataset.name, repr(list(dataset)), repr(sorted(options.items())), TEMPLATE_DATE.isoformat()]
    call = partial(run_sites, source, identity, dataset, memory_mb=shared.memory_mb, **options)
    job = _job(["sites", identity, inputs, *shared.tokens.identity], call, judged)
    return _read(SiteEffects, (yield from first_value([job], judged)))


def single(job: Job) -> Generator[list[Job], Any, Any]:
    """A cell of one job, whose value is the result."""
    return (yield [job])
