"""`find_token_onsets`: an onset for each token of a longer answer.

1. Keep the pairs for which greedy decoding gives both whole answers.
2. Force the source's answer after both prompts, and patch the keyword at each layer.
3. A token flips if the patched base gives it and the unpatched base doesn't. Fit a step to each token's flips.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import torch
from jaxtyping import Bool
from plotly.graph_objects import Figure
from typing_extensions import Unpack

from instrlens.analyses.base import ExperimentResult, tidy_table
from instrlens.analyses.figures import Panel, heatmap_figure
from instrlens.engine import Model, adapter_of
from instrlens.experiment import (
    BASE,
    SOURCE,
    Align,
    Drop,
    Measurements,
    Options,
    Pairs,
    Patch,
    Prepared,
    ReplyScreen,
    TopTokens,
    describe_wrong,
    run,
)
from instrlens.keywords import takes_keywords_of
from instrlens.prompts import Spelling, accepted, decode_after, ends_before, is_spelt
from instrlens.stats import MIN_PAIRS, Onset, estimate_rate, locate_onset, unless_into_neither
from instrlens.steering import Generation


@dataclass(frozen=True, eq=False, repr=False)
class TokenOnsets(ExperimentResult):
    """Flips for each token of the source's answer, with its earlier tokens given.

    Attributes:
        onsets: For each token: its `layer`, `interval`, `before`, `after`, `reason` and `gradual`.
        flips: Whether the patched base gave that token.
        counted: Whether the pair has that token and the unpatched base doesn't give it anyway. Only these count.
        answers: Each usable pair's source answer, in the tokens that the model gave.
        dataset: The dataset's name, or "custom" if it has none.

    Examples:
        >>> [onset.layer for onset in il.find_token_onsets(model, dataset).onsets]
    """

    format = "instrlens.token_onsets"
    format_version = 3

    onsets: list[Onset]
    flips: Bool[np.ndarray, "pair token layer"]
    counted: Bool[np.ndarray, "pair token"]
    answers: list[list[str]]
    dataset: str

    def _panels(self) -> list[Panel]:
        panels = []
        for token, onset in enumerate(self.onsets):
            flips = self.flips[self.counted[:, token], token]
            curves = {"keyword": estimate_rate(flips)}
            panels.append(Panel(curves, len(flips), [onset], self.provenance.layer_kinds))
        return panels

    def _finding(self) -> str:
        lines = [f"{self.provenance.model} on {self.dataset}, by answer token"]
        for token, (panel, onset) in enumerate(zip(self._panels(), self.onsets, strict=True)):
            line = f"Token {token}: {panel.caption}, {panel.n} pairs counted"
            lines.append(f"{line}: {onset.reason}" if onset.reason and not onset.gradual else line)
        return "\n".join(lines + self._describe_pairs(MIN_PAIRS))

    def to_frame(self) -> pd.DataFrame:
        """A row for each answer token and layer: the flip rate, its Wilson band and the token's onset."""
        panels = self._panels()
        rate, low, high = np.stack([panel.first for panel in panels], axis=1)
        axes = {"token": range(len(panels)), "layer": range(self.flips.shape[-1])}
        n_pairs = self.counted.sum(axis=0)[:, None]
        frame = tidy_table(axes, flip_rate=rate, low=low, high=high, n_pairs=n_pairs)
        return frame.assign(onset=np.repeat([onset.layer for onset in self.onsets], self.flips.shape[-1]))

    def plot(self) -> Figure:
        """The flip rate by layer and answer token."""
        panels = {(f"token {token}", self.dataset): panel for token, panel in enumerate(self._panels())}
        return heatmap_figure(panels, "Flip rate by answer token", "flip rate")


@dataclass(frozen=True)
class _WholeAnswers(ReplyScreen):
    """Keeps a pair if greedy decoding gives both answers, in any tokens. The source's is then its continuation."""

    tokenizer: Any

    def reply_length(self, pair: Prepared) -> int:
        # The model may split an answer into a few more tokens than the tokenizer does.
        return 4 + max(len(way) for label in pair.labels for way in label.spellings)

    def judge(self, pair: Prepared, replies: Sequence[Generation]) -> Prepared | Drop:
        ways = []
        wrong = []
        for side, reply in enumerate(replies):
            said = reply.tokens.tolist()
            ways.append(_spelling(self.tokenizer, pair.pair, side, said))
            if not ways[side]:
                text = decode_after(reply.prompt, said)
                wrong.append(f"the {pair.names[side]} prompt {describe_wrong(pair, side, text)}")
        if wrong:
            return Drop(pair.index, "wrong_answer", "; ".join(wrong))
        return replace(pair, continuation=torch.tensor(ways[SOURCE]))


def _spelling(tokenizer: Any, pair: Any, side: int, reply: list[int]) -> Spelling:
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


def _conclude(found: Measurements, n_layers: int, tokenizer: Any) -> TokenOnsets:
    answers = [pair.continuation.tolist() for pair in found.examples if pair.continuation is not None]
    width = max(map(len, answers), default=1)
    flips = np.zeros((len(answers), width, n_layers), bool)
    neither = np.zeros_like(flips)
    counted = np.zeros((len(answers), width), bool)
    for row, answer in enumerate(answers):
        unpatched = found.clean_rows[row][BASE]
        patched = found.rows[row]
        counted[row, : len(answer)] = unpatched != answer
        flips[row, : len(answer)] = (patched == answer).T
        neither[row, : len(answer)] = ((patched != answer) & (patched != unpatched)).T
    onsets = []
    for token in range(width):
        some_flips = flips[counted[:, token], token].astype(float)
        some_neither = neither[counted[:, token], token].astype(float)
        onset = locate_onset(some_flips, seed=found.settings["seed"])
        onsets.append(unless_into_neither(onset, some_flips, some_neither))
    texts = [[tokenizer.decode([token]) for token in answer] for answer in answers]
    return TokenOnsets(onsets, flips, counted, texts, found.settings["dataset"], **found.record())


@takes_keywords_of(Options, but=("check", "max_new_tokens", "thinking"))
def find_token_onsets(
    model: Model,
    dataset: Pairs,
    *,
    align: Align | None = None,
    **options: Unpack[Options],
) -> TokenOnsets:
    """Patch the keyword with the source's answer teacher-forced, and find an onset for each of its tokens.

    The keyword is the marked instruction. A pair is usable if greedy decoding gives both whole answers.

    Args:
        model: The model to patch.
        dataset: One contrast pair or many. A pair's two answers may begin with the same token.
        align: "end" or "pad" keeps pairs whose instructions differ in length, as in `find_onset`.
        **options: The keywords that all analyses share, such as `steer` and `chat`.

    Returns:
        The flips and the onset of each token of the answer, and the dropped pairs.

    Raises:
        InputError: An option or a pair is malformed, or the dataset is empty.
        ModelError: The model is unsupported, memory runs out, or its logits are not finite.
        Interrupted: On Ctrl-C. It is a `KeyboardInterrupt` that holds the result so far. So does any error.

    Examples:
        >>> il.find_token_onsets(model, dataset, max_pairs=16).plot()
    """
    adapter = adapter_of(model)
    patches = [Patch("keyword", layer) for layer in range(adapter.n_layers)]
    screen = _WholeAnswers(options.get("steer"), adapter.tokenizer)
    read = partial(_conclude, n_layers=adapter.n_layers, tokenizer=adapter.tokenizer)
    return run(model, dataset, patches, TopTokens(), scoring=screen, align=align, read=read, **options)
