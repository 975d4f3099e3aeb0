"""Find replies that pass a check, for a fit that is given none.

Each source is tried on the prompts that still lack a reply, from the one that is likeliest to be right. A reply must
pass, and answer its own request. A prompt that the rule doesn't apply to gets none.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from instrlens.engine import adapter_of
from instrlens.errors import InputError
from instrlens.fitting.options import FitOptions
from instrlens.fitting.rows import TrainingRow
from instrlens.prompts import Encoded, PromptLike, as_reply, without_history
from instrlens.scoring import CUT_OFF, PASSES, Reply, Scorer, describe_limit
from instrlens.steering import Generation, Guidance, generate, log_prob

FEWEST_REPLIES = 4
SAMPLES = 2
TEMPERATURE = 0.8
GUIDANCE = 2.0
# In nats. A reply answers its request if it is this much likelier there than after another. A bare word is not.
LEAST_RELEVANCE = 4.0

Writer = Callable[[Sequence[PromptLike]], list[Generation]]


class Gathered(NamedTuple):
    """The rows by their prompts' places, how many came from each source, and how many were turned down for what."""

    rows: dict[int, TrainingRow]
    sources: Counter[str]
    refused: Counter[str]


def gather_replies(options: FitOptions, scorer: Scorer, prompts: Sequence[PromptLike]) -> Gathered:
    """Passing replies to the user's prompts. Too few are an error."""
    if options.teacher is not None and any(isinstance(prompt, Encoded) for prompt in prompts):
        raise InputError("A teacher encodes prompts for itself. Give their text, not il.encode's tokens.")
    short = list(map(without_history, prompts))
    if len(set(map(repr, short))) < 2:
        raise InputError(
            "The prompts have one request. To fit from a check, give a few dozen different ones."
        )

    def answers(at: int, reply: Generation) -> bool:
        other = next(one for one in [*short[at:], *short] if repr(one) != repr(short[at]))
        text = as_reply(reply.prompt, reply.text)
        here, there = log_prob(options.model, [short[at], other], text, **options.running)
        return here.total - there.total >= LEAST_RELEVANCE

    found = gather(options, scorer, prompts, answers, SAMPLES)
    if len(found.rows) < FEWEST_REPLIES:
        refused = "".join(f" Another {count} {reason}." for reason, count in found.refused.items())
        raise InputError(
            f"Only {len(found.rows)} of the {len(prompts)} prompts got a reply that passes the check, and a fit needs "
            f"{FEWEST_REPLIES}.{refused} Give replies of your own, name a larger model as teacher=, or give more "
            f"prompts. The check read {describe_limit(options.max_new_tokens)}; to change that, set max_new_tokens."
        )
    return found


def gather(
    options: FitOptions,
    scorer: Scorer,
    prompts: Sequence[PromptLike],
    answers: Callable[[int, Generation], bool],
    samples: int,
) -> Gathered:
    """For each prompt, the first reply that passes and `answers` it. The last sources are so many samples."""
    model = adapter_of(options.model)
    encoded = list(map(options.encoder, prompts))
    covered = [at for at, prompt in enumerate(encoded) if scorer.applies(prompt.messages)]
    rows: dict[int, TrainingRow] = {}
    sources = Counter[str]()
    refused = Counter({"prompts are ones that the rule doesn't apply to": len(prompts) - len(covered)})
    for source, write, asked in _sources(options, prompts, samples):
        lacking = [at for at in covered if at not in rows]
        if not lacking:
            break
        for at, reply in zip(lacking, write([asked[at] for at in lacking]), strict=True):
            verdict = scorer.verdict(
                Reply.to(encoded[at], reply.text, reply.stop_reason, options.max_new_tokens)
            )
            refused["replies were cut off"] += verdict == CUT_OFF
            if verdict != PASSES:
                continue
            row = TrainingRow.of(
                model, encoded[at], reply.text, ends=options.end_turn and reply.stop_reason == "end"
            )
            if row.n_tokens > model.n_ctx:
                refused["passed, but don't fit the context"] += 1
            elif not answers(at, reply):
                refused["passed, but didn't answer their requests"] += 1
            else:
                rows[at] = row
                sources[source] += 1
    return Gathered(dict(sorted(rows.items())), sources, +refused)


def _sources(
    options: FitOptions, prompts: Sequence[PromptLike], samples: int
) -> Iterator[tuple[str, Writer, Sequence[PromptLike]]]:
    """Each source's name, its writer, and the prompts as that is to read them."""
    short = list(map(without_history, prompts))
    write = partial(
        generate, max_new_tokens=options.max_new_tokens, progress=options.progress, **options.running
    )
    own = partial(write, options.model)
    yield "the model's own", own, prompts
    if any(brief is not whole for brief, whole in zip(short, prompts, strict=True)):
        yield "from a short chat", own, short
    if options.teacher is not None and not any(isinstance(prompt, Encoded) for prompt in prompts):
        yield "the teacher's", partial(write, options.teacher), short
    yield "guided", partial(own, steer=Guidance(GUIDANCE, span=options.span)), short
    for draw in range(samples):
        yield "sampled", partial(own, temperature=TEMPERATURE, seed=samples * options.seed + draw), short
