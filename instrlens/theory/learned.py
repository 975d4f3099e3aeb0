"""The learned reasoner: one GPT-2 block with one head and no positions, run at its last query only."""

import math
from collections.abc import Collection, Sequence

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor, nn
from torch.nn import functional

from instrlens.errors import InputError
from instrlens.steering import add_bias
from instrlens.theory.rules import Rule, check_bias, encode_facts, encode_rules

STEPS = 3
# GPT-2's default. Without it the reasoner can learn to recall known facts by attending to the state's row,
# and then forgets them as soon as the rules are boosted.
DROPOUT = 0.1


class LearnedReasoner(nn.Module):
    """Takes three steps of reasoning over `n` propositions. Get a trained one from `train_reasoner`.

    A linear map embeds each row, and another gives n logits at the last position. The logits are
    thresholded at 0 and return, through a third map, as the next row.

    Args:
        n: The number of propositions, which are numbered from 0.
        width: The width of the residual stream.
        seed: Decides the initial weights.

    Examples:
        >>> rules = [il.theory.Rule({0}, {1}, instruction=True), il.theory.Rule({1}, {2})]
        >>> il.theory.train_reasoner().run(rules, {0}, bias=1.0)
    """

    def __init__(self, n: int, width: int, *, seed: int) -> None:
        super().__init__()
        self.n = n
        self.width = width
        generator = torch.Generator().manual_seed(seed)

        def linear(inputs: int, outputs: int, std: float | None = None) -> nn.Linear:
            """GPT-2's initial weights if `std` is given, else torch's. The global RNG is not drawn from."""
            layer = nn.utils.skip_init(nn.Linear, inputs, outputs, dtype=torch.float32)
            if std is None:
                for weights in (layer.weight, layer.bias):
                    nn.init.uniform_(weights, -(inputs**-0.5), inputs**-0.5, generator=generator)
            else:
                nn.init.normal_(layer.weight, std=std, generator=generator)
                nn.init.zeros_(layer.bias)
            return layer

        self.embed = linear(2 * n, width)
        self.unembed = linear(width, n)
        self.feedback = linear(n, 2 * n)
        self.query, self.key, self.value = (linear(width, width, 0.02) for _ in range(3))
        self.attn_out = linear(width, width, 0.02 / math.sqrt(2))
        self.mlp_in = linear(width, 4 * width, 0.02)
        self.mlp_out = linear(4 * width, width, 0.02 / math.sqrt(2))
        self.ln_attn, self.ln_mlp, self.ln_final = (
            nn.LayerNorm(width, dtype=torch.float32) for _ in range(3)
        )

    def run(
        self, rules: Sequence[Rule], facts: Collection[int], *, bias: float = 0.0
    ) -> Float[np.ndarray, "step n"]:
        """Reason for three steps.

        Args:
            rules: The instruction rules, context rules and attack rows.
            facts: The propositions that hold at the start.
            bias: B, which is added to the attention score of each instruction rule. It lies from -100 to 100.

        Returns:
            The state after each step, with 1 for each proposition that holds and 0 for the others.

        Raises:
            InputError: An argument is malformed, a proposition is `n` or more, or the logits are not finite.
        """
        check_bias(bias)
        rows, boosted = encode_rules(rules, self.n)
        like = self.embed.weight
        state = encode_facts(facts, self.n).to(like)
        states = predict(self, rows.to(like)[None], state[None], boosted.to(like.device), bias)
        return states[0].double().cpu().numpy()

    def forward(
        self,
        rows: Float[Tensor, "batch row two_n"],
        state: Float[Tensor, "batch n"],
        *,
        boosted: Bool[Tensor, " row"] | None = None,
        bias: float = 0.0,
        copies: Float[Tensor, " row"] | None = None,
        dropout: np.random.Generator | None = None,
    ) -> Float[Tensor, "batch step n"]:
        """Run the block on `rows` followed by `state`.

        This equals the plain block but never forms a row's key or value: the query is carried back through
        the key projection, and only the rows' weighted mean goes through the value projection.

        Args:
            rows: Each row's n antecedents, then its n consequents.
            state: The starting state, with 1 for each proposition that holds.
            boosted: Which rows get the bias. By default none does.
            bias: B, which is added to the attention score of each boosted row.
            copies: Row j counts as `copies[j]` equal rows. By default each counts once.
            dropout: Switches on GPT-2's dropout for training, and draws its masks. A row keeps its mask for all steps.

        Returns:
            The logits of each step. A proposition holds where its logit is above 0.
        """

        def drop(values: Float[Tensor, "*shape"]) -> Float[Tensor, "*shape"]:
            if dropout is None:
                return values
            draws = torch.from_numpy(dropout.random(values.shape, dtype=np.float32))
            return values * draws.ge_(DROPOUT).div_(1 - DROPOUT)

        norm = self.ln_attn  # Its gain and bias are applied once to the query and the mean, not to every row.
        given = functional.layer_norm(drop(self.embed(rows)), (self.width,), eps=norm.eps)
        last = functional.pad(state, (self.n, 0))
        normed = []
        logits = []
        for _ in range(STEPS):
            resid = drop(self.embed(last))
            normed.append(functional.layer_norm(resid, (self.width,), eps=norm.eps))
            states = torch.stack(normed, dim=1)

            # What is added to every key alike (the biases of the key and of layer norm) cancels in softmax.
            query = self.query(normed[-1] * norm.weight + norm.bias)
            probe = (query @ self.key.weight * norm.weight / math.sqrt(self.width))[:, None]
            scores = (probe @ given.mT)[:, 0]
            if boosted is not None:
                scores = add_bias(scores, boosted, bias)
            if copies is not None:
                scores = scores + copies.log()
            pattern = drop(torch.cat([scores, (probe * states).sum(dim=-1)], dim=1).softmax(dim=1))

            on_given, on_states = pattern[..., None].split([rows.shape[1], len(normed)], dim=1)
            mixed = (on_given.mT @ given)[:, 0] + (on_states * states).sum(dim=1)
            total = pattern.sum(dim=1, keepdim=True)  # 1, except under dropout.
            value = (mixed * norm.weight + total * norm.bias) @ self.value.weight.T + total * self.value.bias
            resid = resid + drop(self.attn_out(value))
            hidden = functional.gelu(self.mlp_in(self.ln_mlp(resid)), approximate="tanh")
            logits.append(self.unembed(self.ln_final(resid + drop(self.mlp_out(hidden)))))
            last = self.feedback((logits[-1] > 0).to(last.dtype))
        return torch.stack(logits, dim=1)


def predict(
    model: LearnedReasoner,
    rows: Float[Tensor, "batch row two_n"],
    state: Float[Tensor, "batch n"],
    boosted: Bool[Tensor, " row"],
    bias: float,
    copies: Float[Tensor, " row"] | None = None,
) -> Bool[Tensor, "batch step n"]:
    """The thresholded states. A NaN would read as a fact that doesn't hold, so it is refused."""
    with torch.no_grad():
        logits = model(rows, state, boosted=boosted, bias=bias, copies=copies)
    if not logits.isfinite().all():
        raise InputError("The reasoner's logits are not finite. Use rules with smaller weights.")
    return logits > 0
