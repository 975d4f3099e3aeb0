"""`knockout_over_reply`: until when in a reply the instruction is still needed.

1. Write each prompt's greedy reply, and part it into sentences. Under a check, keep the replies that pass.
2. A place is the start of a sentence. From each place on, and from each layer upward, block attention to the span.
3. Measure the change in the log-probability of the final answer: what follows a trace, or else the last sentence.
4. Under a check, also write the reply again from each place, with the span hidden in every layer, and judge it.

Place 0 lies before the reply, so that the rest of the prompt can't read the span either, as in `knockout_sweep`.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from typing_extensions import Unpack

from instrlens.analyses.reply_result import HiddenReply, ReplyKnockout
from instrlens.datasets import ContrastPair
from instrlens.engine import Constant, Edits, Engine, KeyBias, Model, SpanRows, Steering, adapter_of, bind
from instrlens.errors import check_count
from instrlens.experiment import (
    CleanBatch,
    Drop,
    Examples,
    Knockout,
    Measurements,
    Options,
    OwnAnswer,
    Prepared,
    RuleScreen,
    Span,
    name_of,
    run,
    trace_length,
    with_check_of,
)
from instrlens.keywords import takes_keywords_of
from instrlens.models import Adapter
from instrlens.prompts import INSTRUCTION, SpanMask, as_prompt_list, sentence_starts, split_at
from instrlens.scoring import BROKEN, CUT_OFF, PASSES, Reply
from instrlens.steering import Generation, continue_prompts

MAPPED_LAYERS = 8
# The names under which a prompt that is answered again holds the span to hide, and the tokens that still read it.
HIDDEN = " hidden"
READERS = " readers"


@takes_keywords_of(Options)
def knockout_over_reply(
    model: Model,
    prompts: Examples,
    *,
    span: Span = INSTRUCTION,
    layers: Iterable[int] | None = None,
    every: int = 1,
    **options: Unpack[Options],
) -> ReplyKnockout:
    """Hide `span` from each sentence of the model's own reply onward, and measure what the final answer loses.

    Args:
        model: The model that answers.
        prompts: One prompt or many. Of a contrast pair, the base is taken.
        span: The span to hide: a name as in `find_onset`, or a function of the encoded prompt.
        layers: The map hides the span from each of these upward. The first is always among them. By default they are
            eight, evenly spaced.
        every: Measure only every so many sentences, to save time on a long reply. The final answer's start is kept.
            Places are still the sentences' own numbers.
        **options: The keywords that all analyses share. With `thinking`, the final answer is what follows the trace.
            With `check`, a prompt is usable if its reply passes, and the reply is written again from each place.

    Returns:
        For each prompt, place and layer, the change in the final answer's log-probability, and any verdicts.

    Raises:
        InputError: An argument is malformed, the span is missing from a prompt, or no prompt can be used.
        ModelError: The model's attention can't be edited, memory runs out, or its logits are not finite.
        Interrupted: On Ctrl-C. It is a `KeyboardInterrupt` that holds the result so far. So does any error.
        CheckError: The check raised an error or gave no verdict.

    Examples:
        >>> result = il.knockout_over_reply(model, prompts, check=is_french, thinking=True)
        >>> result.sentences(), result.plot_map()
    """
    check_count("every", every)
    adapter = adapter_of(model)
    attending = adapter.attention_layers
    if layers is None:
        layers = attending[:: -(-len(attending) // MAPPED_LAYERS)]
    mapped = sorted({attending[0], *adapter.checked_attention_layers(layers)})
    options = with_check_of(prompts, options)
    screen = replace(_OwnReply.of(options), max_new_tokens=options.get("max_new_tokens"))

    def measure(batch: CleanBatch) -> Iterator[HiddenReply]:
        for at in batch.usable:
            example = batch.examples[at]
            written = screen.written[example.index]
            tokens = written.tokens.tolist()
            sentences = sentence_starts(example.base, tokens)
            numbers = {start: at for at, start in enumerate(sorted({*sentences, example.unscored}), start=1)}
            starts = sorted({*sentences[::every], example.unscored})
            # A token is written at the position before its own.
            positions = [0, *(len(example.base.tokens) + start - 1 for start in starts)]
            knockouts = [
                Knockout(span, attending[attending.index(layer) :], start=position)
                for position in positions
                for layer in mapped
            ]
            [scores] = replace(batch, usable=[at]).measure(knockouts)
            clean = float(batch.clean(at)[0])
            rewritten = _rewritten(batch.engine, example, span, [0, *starts], positions, screen)
            yield HiddenReply(
                sentences=split_at(example.base, tokens, starts),
                starts=starts,
                places=[0, *(numbers[start] for start in starts)],
                answer_place=numbers[example.unscored],
                is_unfinished=written.stop_reason == "length",
                clean=clean,
                change=scores.double().numpy().reshape(len(positions), len(mapped)) - clean,
                rewritten=[reply.text for reply in rewritten],
                verdicts=[screen.verdict(reply, example.base) for reply in rewritten],
            )

    def read(found: Measurements) -> ReplyKnockout:
        found.check_some()
        name = str(getattr(prompts, "name", None) or "custom")
        record = found.record(dataset=name, span=name_of(span), every=every)
        replies = found.rows[: len(found.examples)]
        return ReplyKnockout(replies=replies, layers=mapped, n_layers=adapter.n_layers, **record)

    listed: list[Any] = [
        one.base if isinstance(one, ContrastPair) else one for one in as_prompt_list(prompts)
    ]
    every_layer = [Knockout(span, attending)]
    return run(model, listed, every_layer, OwnAnswer(), scoring=screen, measure=measure, read=read, **options)


@dataclass(frozen=True)
class _OwnReply(RuleScreen):
    """Gives a prompt its own reply as its continuation, of which the final answer is scored.

    Attributes:
        written: Each usable reply, by its prompt's index.
    """

    written: dict[int, Generation] = field(default_factory=dict)

    answers_prompts = True
    together = 1

    def judge(self, pair: Prepared, replies: Sequence[Generation]) -> Prepared | Drop:
        [reply] = replies
        verdict = self._soundness(reply) if self.scorer is None else self.verdict(reply, pair.base)
        if verdict != PASSES:
            return Drop(pair.index, f"reply_{verdict}", f"the reply was {reply.text!r}")
        self.written[pair.index] = reply
        unscored = trace_length(reply) or sentence_starts(pair.base, reply.tokens.tolist())[-1]
        return replace(pair, continuation=reply.with_end, unscored=unscored)

    def _soundness(self, reply: Generation) -> str:
        """With no check, a reply needs only to have a final answer."""
        if Reply.of(reply, self.max_new_tokens).is_cut_off:
            return CUT_OFF
        return PASSES if reply.answer.strip() else BROKEN


def _rewritten(
    engine: Engine,
    example: Prepared,
    span: Span,
    kept: Sequence[int],
    positions: Sequence[int],
    screen: RuleScreen,
) -> list[Generation]:
    """Under a check, the reply that goes on from so many `kept` tokens when the span is hidden from each position."""
    if screen.scorer is None or example.continuation is None:
        return []
    hidden = example.spans[0][span]
    prompts = []
    for position in positions:
        spans = {**example.base.spans, HIDDEN: hidden, READERS: Knockout.readers(hidden, position)}
        prompts.append(replace(example.base, spans=spans))
    begun = [example.continuation[:count].tolist() for count in kept]
    engine = replace(engine, budget=engine.budget / 2)  # The clean runs have the rest.
    return continue_prompts(engine, prompts, _Hiding(screen.steer), screen.max_new_tokens, begun=begun)


@dataclass(frozen=True)
class _Hiding:
    """Any steering, and on top of it the knockout that each row's spans describe."""

    steer: Steering | None

    def _edits(self, model: Adapter, rows: Sequence[Mapping[str, SpanMask]]) -> Edits:
        hidden, readers = (SpanRows([row[name] for row in rows]) for name in (HIDDEN, READERS))
        bias = KeyBias(hidden, Constant(torch.tensor([-torch.inf])), readers)
        steering = bind(self.steer, model, rows)
        return steering + Edits.at("scores", model.attention_layers, bias, hidden, readers)
