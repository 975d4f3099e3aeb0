"""An onset for each token of a longer answer."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from instrlens.datasets import ContrastPair
from instrlens.engine import Model
from instrlens.engine.running import Engine, running
from instrlens.engine.runs import Patch, Runs, Sequel
from instrlens.engine.sweep import every_layer
from instrlens.errors import check_count
from instrlens.mechanism.token_result import TokenOnsets
from instrlens.onset.pairs import Drop, Prepared, prepare_all, templated, wants_padding
from instrlens.onset.plan import Align
from instrlens.onset.screening import Batch, screen
from instrlens.onset.step import locate_onset, unless_into_neither
from instrlens.prompts.answers import Spelling, accepted, is_spelt
from instrlens.prompts.continuations import decode_after
from instrlens.prompts.words import ends_before
from instrlens.steering import generate


@dataclass(frozen=True)
class _WholeAnswers:
    """The `Check` that greedy decoding gives both answers, in any tokens. It settles each label to those."""

    model: Model
    engine: Engine

    def could_pass(self, pair: Prepared, side: int, logits: Float[Tensor, " vocab"]) -> bool:
        return True

    def verdicts(self, pairs: Sequence[Prepared], runs: Runs) -> list[Prepared | Drop]:
        # The model may split an answer into a few more tokens than the tokenizer does.
        limits = [4 + max(len(way) for label in pair.labels for way in label.spellings) for pair in pairs]
        prompts = [prompt for pair in pairs for prompt in (pair.base, pair.source)]
        fast, memory_mb = self.engine.path == "fast", self.engine.budget / 2**21
        replies = generate(
            self.model, prompts, max_new_tokens=max(limits), fast=fast, memory_mb=memory_mb, progress=False
        )
        verdicts: list[Prepared | Drop] = []
        for pair, most, *both in zip(pairs, limits, replies[::2], replies[1::2], strict=True):
            said = [reply.tokens[:most].tolist() for reply in both]  # No pair depends on its batch.
            ways = [_spelling(runs.model.tokenizer, pair.pair, side, said[side]) for side in (0, 1)]
            texts = [decode_after(reply.prompt, tokens) for reply, tokens in zip(both, said, strict=True)]
            wrong = [
                f"the {name} prompt answered {text!r}, not {label.text!r}"
                for name, text, label, way in zip(pair.names, texts, pair.labels, ways, strict=True)
                if not way
            ]
            base, source = (
                replace(label, spelled=(way,)) for label, way in zip(pair.labels, ways, strict=True)
            )
            verdicts.append(
                Drop(pair.index, "wrong_answer", "; ".join(wrong))
                if wrong
                else replace(pair, labels=(base, source))
            )
        return verdicts


def _spelling(tokenizer: Any, pair: ContrastPair, side: int, reply: list[int]) -> Spelling:
    """A reply's first tokens, if they spell that side's answer and run on into neither a word nor the other's."""
    answers = (pair.base_answer, pair.source_answer)
    starts = [tuple(reply[:count]) for count in range(1, len(reply) + 1)]
    mine, other = (
        [start for start in starts if is_spelt(tokenizer, answer, start, match_case=pair.match_case)]
        for answer in (answers[side], answers[1 - side])
    )
    # Longer starts that still spell the answer only add the space after it.
    if not mine or (other and len(other[-1]) > len(mine[-1])):
        return ()
    answer = tokenizer.decode(mine[0])
    runs_on = ends_before(answer, tokenizer.decode(reply)[len(answer) :]) is False
    return () if runs_on and reply[0] not in accepted(answers[side]) else mine[0]


def _top_tokens(batch: Batch) -> list[Int[Tensor, "1+layer token"]]:
    """The base's top token at each token of the source's answer: unpatched, then patched at each layer."""
    answers = [batch.pairs[at].labels[1].spelled[0] for at in batch.usable]
    given = {}
    sequels = [Sequel(at, answer[:-1]) for at, answer in zip(batch.usable, answers, strict=True)]
    for some, runs in batch.runs.followed_by(sequels):
        patches = [
            Patch(row, batch.pairs[batch.usable[at]].spans["keyword"].mask) for row, at in enumerate(some)
        ]
        for row, logits in runs.branch(patches, every_layer(runs)):
            given[some[row]] = torch.cat([runs.logits[row][:1], logits]).argmax(dim=-1).cpu()
    return [given[at] for at in range(len(answers))]


def find_token_onsets(
    model: Model,
    dataset: Iterable[ContrastPair],
    *,
    max_pairs: int | None = None,
    align: Align | None = None,
    chat: bool | None = None,
    seed: int = 0,
    fast: bool = True,
    memory_mb: float | None = None,
    progress: bool = True,
) -> TokenOnsets:
    """Patch the keyword with the source's answer teacher-forced, and find an onset for each of its tokens.

    The keyword is the marked instruction. A pair is usable if greedy decoding gives both whole answers.

    Args:
        model: The model to patch.
        dataset: The contrast pairs. A pair's two answers may begin with the same token.
        max_pairs: Stop once this many pairs are usable. None screens them all.
        align: "pad" keeps pairs whose instructions differ in length, as in `find_onset`.
        chat: Whether to use the chat template. None uses it if there is one.
        seed: For the bootstrap and the test of the step.
        fast: False runs the plain hook loop. So does a model on which the fast path can't be exact, with a warning.
        memory_mb: Working MiB to aim for, above the weights. None is 512, or a third of what a GPU has free.
        progress: Whether to show a progress bar once the run has taken two seconds.

    Returns:
        The flips and the onset of each token of the answer, and the dropped pairs.

    Raises:
        InputError: An option or a pair is malformed, or the dataset is empty.
        ModelError: The model is unsupported, memory runs out, or its logits are not finite.

    Examples:
        >>> il.find_token_onsets(model, dataset, max_pairs=16).plot()
    """
    check_count("seed", seed, minimum=0)
    with running(model, fast=fast, memory_mb=memory_mb) as engine:
        encoder, spans = engine.model.encoder(chat), {"keyword": "keyword"}
        prepared = prepare_all(encoder, dataset, spans, pad=wants_padding(align), whole_answers=True)
        check = _WholeAnswers(model, engine)
        outcomes = list(screen(engine, prepared, check, _top_tokens, max_pairs=max_pairs, progress=progress))
    usable = [outcome for outcome in outcomes if not isinstance(outcome, Drop)]
    width = max((top.shape[1] for _, top in usable), default=1)
    flips = np.zeros((len(usable), width, engine.model.n_layers), bool)
    neither = np.zeros_like(flips)
    counted = np.zeros((len(usable), width), bool)
    for row, (pair, top) in enumerate(usable):
        answer = torch.tensor(pair.labels[1].spelled[0])
        counted[row, : len(answer)] = top[0] != answer
        flips[row, : len(answer)] = (top[1:] == answer).T
        neither[row, : len(answer)] = ((top[1:] != answer) & (top[1:] != top[0])).T
    onsets = []
    for token in range(width):
        some_flips = flips[counted[:, token], token].astype(float)
        some_neither = neither[counted[:, token], token].astype(float)
        onsets.append(unless_into_neither(locate_onset(some_flips, seed=seed), some_flips, some_neither))
    return TokenOnsets(
        onsets=onsets,
        flips=flips,
        counted=counted,
        answers=[
            [encoder.tokenizer.decode([token]) for token in pair.labels[1].spelled[0]] for pair, _ in usable
        ],
        pair_indices=np.array([pair.index for pair, _ in usable], dtype=np.int64),
        drops=[outcome for outcome in outcomes if isinstance(outcome, Drop)],
        dataset=str(getattr(dataset, "name", None) or "custom"),
        settings={
            "max_pairs": max_pairs,
            "align": align,
            "chat": templated(prepared),
            "seed": seed,
        },
        path=engine.path,
        provenance=engine.model.provenance(),
    )
