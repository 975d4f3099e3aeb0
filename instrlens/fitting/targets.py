"""The replies that a fit learns: the model's own, changed as little as the check allows.

1. The model answers each request unsteered. A reply that keeps the rule, or that the rule leaves alone, stays as it is.
2. Any other gets the opening and the closing that make it pass. Only those tokens are to be made likely. On the rest,
   the target is the unsteered model's own distribution.
3. A reply that no splice can mend is replaced by a whole one from another source.

The user's replies are learnt as they are, since they may mend more than a check can see.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor

from instrlens.engine import Engine
from instrlens.fitting.gathering import Gathered, Source, gather, other_sources, writer
from instrlens.fitting.options import FitOptions
from instrlens.fitting.rows import OwnTokens, TrainingRow
from instrlens.fitting.splicing import (
    MOST_EXAMPLES,
    N_ASKED,
    Splice,
    find_splices,
    stops_after,
    with_examples,
)
from instrlens.prompts import Encoded, PromptLike, decode_after, encode_after
from instrlens.scoring import LOOPS, NOT_APPLICABLE, PASSES
from instrlens.steering import Generation, continue_prompts, instruction_in, read_replies

LONGEST_OWN = 320  # Tokens of a reply that is to show where the model ends.
START_TOKENS = 64  # Of a reply that gets no closing, only so many are learnt.
PRESERVED_TOKENS = 24
TOP_TOKENS = 20
EARLY_TOKENS = 4  # After so many tokens, a divergence weighs half as much as at the start.
UNCHANGED = Splice("", "")


def own_rows(
    engine: Engine,
    options: FitOptions,
    requests: Sequence[PromptLike],
    given: Mapping[int, TrainingRow],
    examples: Sequence[TrainingRow],
) -> Gathered:
    """A row for each request that can have one. `given` has the user's, by their places."""
    prompts = {at: options.encoder(request) for at, request in enumerate(requests) if at not in given}
    left_alone = {at: prompt for at, prompt in prompts.items() if not options.applies(prompt)}
    own = _answers(engine, options, left_alone, START_TOKENS)
    own |= _answers(engine, options, {at: prompts[at] for at in prompts if at not in left_alone}, LONGEST_OWN)
    found = Gathered.of(given, "yours")
    chosen = dict.fromkeys(left_alone, UNCHANGED)
    shown: dict[int, Encoded] = {}
    for places, some in _by_instruction(engine, prompts, examples):
        covered = [at for at in places if at not in left_alone]
        shown |= {
            at: with_examples(engine.model, options.encoder, prompts[at], some) for at in covered if some
        }
        chosen |= _choose_splices(engine, options, {at: own[at] for at in covered}, shown, some)
    rows = _spliced_rows(engine, [(own[at], splice) for at, splice in chosen.items()])
    for at, row in zip(chosen, rows, strict=True):
        found.rows[at] = row._replace(preserved=at in left_alone)
        found.sources["the model's own" if chosen[at] == UNCHANGED else "its own, spliced"] += 1

    # Where the model loops, another source's reply would only teach it to be brief.
    lacking = [at for at in prompts if at not in chosen and LOOPS not in own[at].flags]
    whole = _whole_replies(options, dict(enumerate(requests)), lacking, shown)
    found.rows.update(whole.rows)
    found.sources.update(whole.sources)
    solved = {row.prompt.text: row for row in examples}
    for at, prompt in prompts.items():
        if at not in found.rows and prompt.text in solved:
            found.rows[at] = solved[prompt.text]
            found.sources["found as examples"] += 1
    found.sources["left out, as no reply passed"] = len(requests) - len(found.rows)
    # A long reply that is learnt whole must not outweigh the few tokens of many splices.
    rows = [row._replace(weights=row.weights / row.weights.sum().clamp(min=1)) for row in found.rows.values()]
    return found._replace(rows=dict(zip(found.rows, rows, strict=True)))


def preserved_rows(engine: Engine, prompts: Sequence[Encoded]) -> list[TrainingRow]:
    """Prompts with the start of their unsteered answers, which are to stay as they are."""
    own = continue_prompts(engine, prompts, None, PRESERVED_TOKENS)
    return [row._replace(preserved=True) for row in _spliced_rows(engine, [(one, UNCHANGED) for one in own])]


def _answers(
    engine: Engine, options: FitOptions, prompts: Mapping[int, Encoded], longest: int
) -> dict[int, Generation]:
    """The unsteered replies, of at most `longest` tokens. They leave room in the context for a splice."""
    asked = list(prompts.values())
    room = (engine.model.n_ctx - max((len(prompt.tokens) for prompt in asked), default=0)) // 2
    limit = max(min(options.max_new_tokens or longest, longest, room), 1)
    replies = continue_prompts(engine, asked, None, None, progress=options.progress, longest_reply=limit)
    return dict(zip(prompts, replies, strict=True))


def _whole_replies(
    options: FitOptions,
    requests: Mapping[int, PromptLike],
    lacking: Sequence[int],
    shown: Mapping[int, Encoded],
) -> Gathered:
    """Replies from other sources. With no check, only the examples say what the rule is."""
    stops = stops_after(next(iter(shown.values()))) if shown else []
    write = partial(writer(options), options.model, stop=stops)
    sources = other_sources(options, requests) if options.scorers else []
    sources.append(Source("written after the examples", write, shown))
    return gather(options, requests, lacking, sources, len(lacking))


def _by_instruction(
    engine: Engine, prompts: Mapping[int, Encoded], examples: Sequence[TrainingRow]
) -> list[tuple[list[int], list[TrainingRow]]]:
    """The places of each instruction's prompts, with its shortest examples. These take half of the room at most."""
    places = defaultdict(list)
    for at, prompt in prompts.items():
        places[instruction_in(prompt)].append(at)
    groups = []
    for instruction, some in places.items():
        room = (engine.model.n_ctx - max(len(prompts[at].tokens) for at in some)) // 2
        alike = [row for row in examples if instruction_in(row.prompt) == instruction]
        shortest = sorted(alike, key=lambda row: row.n_tokens)[:MOST_EXAMPLES]
        while sum(row.n_tokens for row in shortest) > room:
            shortest.pop()
        groups.append((some, shortest))
    return groups


def _choose_splices(
    engine: Engine,
    options: FitOptions,
    own: Mapping[int, Generation],
    shown: Mapping[int, Encoded],
    examples: Sequence[TrainingRow],
) -> dict[int, Splice]:
    """For each reply, the commonest splice by which it passes. One that was cut off is judged as if it had ended."""

    def passes(at: int, splice: Splice) -> bool:
        text = splice.opening + own[at].text + splice.closing
        return options.verdict(own[at].prompt, text) in (PASSES, NOT_APPLICABLE)

    chosen = {at: UNCHANGED for at in own if options.scorers and passes(at, UNCHANGED)}
    failing = [at for at in own if at not in chosen and own[at].text.strip()]
    asked = sorted(failing, key=lambda at: len(own[at].tokens))[:N_ASKED] if examples else []
    counts = find_splices(engine, [(shown[at], own[at]) for at in asked])
    splices = _trusted(counts, options, [row.text(engine.model) for row in examples])
    for at in failing:
        if splice := next((one for one in splices if passes(at, one)), None):
            chosen[at] = splice
    return chosen


def _trusted(counts: Counter[Splice], options: FitOptions, examples: Sequence[str]) -> list[Splice]:
    """The splices that came up more than once. With no check, only one that most did, and that every example has."""
    if options.scorers:
        return [splice for splice, count in counts.most_common() if count > 1]
    return [
        splice
        for splice, count in counts.items()
        if 2 * count > counts.total() > N_ASKED / 2
        and all(
            text.startswith(splice.opening.strip()) and text.endswith(splice.closing) for text in examples
        )
    ]


def _spliced_rows(engine: Engine, spliced: Sequence[tuple[Generation, Splice]]) -> list[TrainingRow]:
    """The row of each reply in its splice, with the unsteered model's distribution along the reply."""
    bodies = [
        own.with_end if _closes(own, splice) else own.with_end[:START_TOKENS] for own, splice in spliced
    ]

    def row(at: int, logits: Float[Tensor, "new vocab"]) -> TrainingRow:
        return _row(*spliced[at], bodies[at].tolist(), logits)

    pairs = [(own.prompt, body) for (own, _), body in zip(spliced, bodies, strict=True)]
    return read_replies(engine, pairs, None, row, copies=2)


def _closes(own: Generation, splice: Splice) -> bool:
    """A reply that was cut off teaches no ending, and so gets no closing."""
    return bool(splice.closing) and own.end_token is not None


def _row(own: Generation, splice: Splice, body: list[int], logits: Float[Tensor, "new vocab"]) -> TrainingRow:
    """`body` is the start of the reply's tokens, or all of them with its end, and `logits` are what predicted them."""
    prompt = own.prompt
    log_probs, top = (part.cpu() for part in logits.float().log_softmax(dim=-1).topk(TOP_TOKENS))
    tokens = body
    first = 0  # Of the body's tokens, the first that keeps its own distribution.
    if splice.opening:
        # An opening may change how the first word is split, and that word is to follow it for certain.
        first = min(len(encode_after(prompt, own.text.split()[0])), len(own.tokens), len(body))
        tokens = encode_after(prompt, splice.opening + decode_after(prompt, body[:first])) + body[first:]
    kept = slice(len(tokens) - len(body) + first, len(tokens))
    # A reply's first tokens decide the most.
    own_weights = 1 / (EARLY_TOKENS + torch.arange(len(body)))
    closing = encode_after(prompt, splice.closing) if splice.closing else []
    if _closes(own, splice):
        # The model is to close just where it would have ended, and no more readily.
        tokens = [*tokens[:-1], *closing, tokens[-1]]
        is_end = top == body[-1]
        top = top.masked_fill(is_end, closing[0])
        own_weights += (log_probs.exp() * is_end).sum(dim=-1)
    weights = torch.ones(len(tokens))
    weights[kept] = 0
    own_tokens = OwnTokens(top[first:], log_probs[first:], own_weights[first:])
    return TrainingRow(
        prompt, torch.tensor(tokens), weights, own_tokens, closing=closing[0] if closing else None
    )
