"""How far a method moves the model's next-token distribution."""

from collections.abc import Sequence
from contextlib import nullcontext

import torch

from instrlens.engine import Model, Prefix, running
from instrlens.steering.decoding import Decoder, Decoding
from instrlens.steering.generated import Generation
from instrlens.steering.method import Method
from instrlens.steering.reading import divergence, in_batches


def drift(
    model: Model, answers: Sequence[Generation], steer: Method | None, adapted: Model | None = None
) -> list[float]:
    """For each unsteered answer, the mean of KL(unsteered ‖ steered) along it, in nats a token.

    It is 0 wherever a gate refuses the steered model's top token. The steered side runs on `adapted`, if given.
    """
    decoding = Decoding.of(steer)
    with running(model) as engine, nullcontext(engine) if adapted is None else running(adapted) as other:
        sides = [(engine, Decoding()), (other, Decoding(decoding.steer, decoding.guidance))]

        def run(some: Sequence[int], _prefix: Prefix | None) -> list[float]:
            prompts = [answers[at].prompt for at in some]
            replies = [answers[at].tokens for at in some]
            before, after = (
                Decoder(*side, prompts, max(map(len, replies))).start(replies, None).steered for side in sides
            )
            if decoding.gate is not None:
                stands = decoding.gate._accepts(after.argmax(dim=-1).tolist(), before)
                after = torch.where(torch.tensor(stands, device=after.device)[:, None], after, before)
            parts = divergence(before, after).cpu().split([len(reply) + 1 for reply in replies])
            return [float(torch.clamp(part.mean(), min=0)) for part in parts]

        sizes = [(len(answer.prompt.tokens), len(answer.tokens) + 1) for answer in answers]
        costs = [engine.cost(cached=2 * (old + new), logits=8 * new) for old, new in sizes]
        return in_batches(engine, [answer.prompt.tokens for answer in answers], costs, run)
