"""Watch one pass of a few tokens, to see which blocks run on text and which of those attend."""

from contextlib import ExitStack
from functools import partial

from torch import Tensor, nn

from instrlens.models.adapter import NO_ATTENTION, NO_BLOCKS, Adapter, unsupported
from instrlens.models.interception import intercept
from instrlens.models.interface import attention_module
from instrlens.models.points import Point, attach
from instrlens.models.sharing import ScopedHook


def survey(model: Adapter) -> tuple[dict[int, bool], int | None]:
    """For the place of each block that runs, whether it attends; and the adapter's `n_block_outputs`.

    Blocks that read images don't run. A model with no attention, or no single residual stream, is refused.
    """
    attends = {}
    n_outputs = []

    def note_input(at: int, resid: Tensor) -> Tensor:
        if resid.ndim > 3:
            raise unsupported(
                model.name, "its blocks hand on several residual streams, and a patch needs one"
            )
        # A fused kernel shows no scores, but its module is known by its code.
        attends[at] = attention_module(model.blocks[at]) is not None
        return resid

    def note_scores(at: int, scores: Tensor) -> Tensor:
        attends[at] = True
        return scores

    def note_output(_block: nn.Module, _args: object, output: object) -> None:
        n_outputs.append(len(output) if isinstance(output, tuple) else None)

    with ExitStack() as hooks:
        for at, block in enumerate(model.blocks):
            hooks.enter_context(attach(block, Point("", before=True), partial(note_input, at), ScopedHook))
            hooks.enter_context(block.register_forward_hook(ScopedHook(note_output)))
            watch = partial(note_scores, at)
            hooks.enter_context(intercept(block, "scores", model.n_heads, watch, ScopedHook, required=False))
        model.forward(model.probe_tokens(1, 4))
    if not attends:
        raise unsupported(model.name, NO_BLOCKS)
    if any(attends.values()):
        return attends, n_outputs[0]
    if getattr(model.config, "_attn_implementation", None) in (None, "eager", "sdpa"):
        raise unsupported(model.name, NO_ATTENTION)
    return dict.fromkeys(attends, True), n_outputs[0]
