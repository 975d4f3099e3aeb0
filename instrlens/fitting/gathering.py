"""Whole replies that pass a check, from one source after another.

Each source is tried on the prompts that still lack a reply. A reply must pass, and answer its own request.
"""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

from instrlens.engine import adapter_of
from instrlens.errors import InputError
from instrlens.fitting.options import FitOptions
from instrlens.fitting.rows import TrainingRow
from instrlens.prompts import Encoded, PromptLike, as_reply, without_history
from instrlens.scoring import CUT_OFF, PASSES, describe_limit
from instrlens.steering import Generation, Guidance, generate, log_prob

FEWEST_REPLIES = 4
SAMPLES = 2
TEMPERATURE = 0.8
GUIDANCE = 2.0
# In nats. A reply answers its request if it is this much likelier there than after another. A bare word is not.
LEAST_RELEVANCE = 4.0

Prompts = Mapping[int, PromptLike]


class Source(NamedTuple):
    """What a report calls a source, how it writes, and what it reads for each prompt that it can answer."""

    name: str
    write: Callable[[Sequence[PromptLike]], list[Generation]]
    prompts: Prompts


class Gathered(NamedTuple):
    """The rows by their prompts' places, how many came from each source, and how many were turned down for what."""

    rows: dict[int, TrainingRow]
    sources: Counter[str]
    refused: Counter[str]

    @classmethod
    def of(cls, rows: Mapping[int, TrainingRow], source: str) -> "Gathered":
        """Rows that are all from one source."""
        return cls(dict(rows), Counter({source: len(rows)}), Counter())


def writer(options: FitOptions) -> Callable[..., list[Generation]]:
    """`generate`, with a fit's options."""
    return partial(
        generate, max_new_tokens=options.max_new_tokens, progress=options.progress, **options.running
    )


def other_sources(options: FitOptions, prompts: Prompts) -> list[Source]:
    """The same request with no history, and then any teacher."""
    short = {at: without_history(prompt) for at, prompt in prompts.items()}
    shortened = {at: prompt for at, prompt in short.items() if prompt is not prompts[at]}
    sources = [Source("from a short chat", partial(writer(options), options.model), shortened)]
    if options.teacher is not None:
        if any(isinstance(prompt, Encoded) for prompt in prompts.values()):
            raise InputError("A teacher encodes prompts for itself. Give their text, not il.encode's tokens.")
        sources.append(Source("the teacher's", partial(writer(options), options.teacher), short))
    return sources


def first_replies(options: FitOptions, prompts: Prompts, enough: int) -> Gathered:
    """Passing replies for a fit that is given none. No source is begun once there are `enough`."""
    short = {at: without_history(prompt) for at, prompt in prompts.items()}
    if len(set(map(repr, short.values()))) < 2:
        raise InputError(
            "The prompts have one request. To fit from a check, give a few dozen different ones."
        )
    own = partial(writer(options), options.model)
    seeds = range(SAMPLES * options.seed, SAMPLES * (options.seed + 1))
    sources = [
        Source("the model's own", own, prompts),
        *other_sources(options, prompts),
        Source("guided", partial(own, steer=Guidance(GUIDANCE, span=options.span)), short),
        *(Source("sampled", partial(own, temperature=TEMPERATURE, seed=seed), short) for seed in seeds),
    ]
    covered = [at for at, prompt in prompts.items() if options.applies(options.encoder(prompt))]
    found = gather(options, prompts, covered, sources, enough)
    if len(found.rows) < FEWEST_REPLIES:
        found.refused["prompts are ones that the rule doesn't apply to"] = len(prompts) - len(covered)
        refused = "".join(f" Another {count} {reason}." for reason, count in (+found.refused).items())
        raise InputError(
            f"Only {len(found.rows)} of the {len(prompts)} prompts to learn from got a reply that passes the check, "
            f"and a fit needs {FEWEST_REPLIES}.{refused} Give replies of your own, name a larger model as teacher=, or "
            f"give more prompts. The check read {describe_limit(options.max_new_tokens)}; to change that, set "
            "max_new_tokens."
        )
    return found


def gather(
    options: FitOptions, prompts: Prompts, wanted: Sequence[int], sources: Iterable[Source], enough: int
) -> Gathered:
    """For the prompts at the `wanted` places, the first reply that passes and answers its request."""
    model = adapter_of(options.model)
    found = Gathered({}, Counter(), Counter())
    for source in sources:
        lacking = [at for at in wanted if at not in found.rows and at in source.prompts]
        if not lacking or len(found.rows) >= enough:
            continue
        for at, reply in zip(lacking, source.write([source.prompts[at] for at in lacking]), strict=True):
            prompt = options.encoder(prompts[at])
            verdict = options.verdict(prompt, reply.text, reply.stop_reason)
            found.refused["replies were cut off"] += verdict == CUT_OFF
            if verdict != PASSES:
                continue
            ends = options.end_turn and reply.stop_reason != "length"
            row = TrainingRow.of(model, prompt, reply.text, ends=ends)
            if row.n_tokens > model.n_ctx:
                found.refused["passed, but don't fit the context"] += 1
            elif not _answers(options, prompts, at, reply):
                found.refused["passed, but didn't answer their requests"] += 1
            else:
                found.rows[at] = row
                found.sources[source.name] += 1
    return found._replace(rows=dict(sorted(found.rows.items())))


def _answers(options: FitOptions, prompts: Prompts, at: int, reply: Generation) -> bool:
    """Whether a reply is far likelier after its own request than after the next one that differs."""
    own = without_history(prompts[at])
    others = (without_history(prompts[place]) for place in sorted(prompts, key=lambda place: place <= at))
    other = next((one for one in others if repr(one) != repr(own)), own)
    here, there = log_prob(options.model, [own, other], as_reply(reply.prompt, reply.text), **options.running)
    return here.total - there.total >= LEAST_RELEVANCE
