"""A linear map on a CPU, in the form that BLAS runs fastest for the number of tokens.

With few tokens, as in decoding, the time goes into reading the weights, and the usual form copies them first.
"""

import torch
from jaxtyping import Float
from torch import Tensor, nn

STRIP = 32  # Rows of weights that stay in a core's cache while every token meets them.
TALL = 2048  # An unembedding is taken so many rows at a time, so that their outputs stay in the cache.
# With AVX-512, oneDNN is faster than the BLAS that torch uses by default. It has no backward pass.
HAS_ONEDNN = torch.backends.mkldnn.is_available() and torch.backends.cpu.get_cpu_capability() == "AVX512"


def cpu_linear(
    weight: Float[Tensor, "out in"], bias: Float[Tensor, " out"] | None, inputs: Float[Tensor, "*token in"]
) -> Float[Tensor, "*token out"]:
    """What `torch.nn.functional.linear` gives."""
    rows, width = weight.shape
    tokens = inputs.numel() // width
    if tokens < 4 or torch.is_autocast_enabled("cpu"):
        return nn.functional.linear(inputs, weight, bias)
    flat = inputs.reshape(tokens, width)
    if HAS_ONEDNN and tokens >= 8 and weight.is_contiguous() and not torch.is_grad_enabled():
        # It compiles and keeps a kernel for each number of tokens, so that is rounded up to one of few.
        spare = -tokens % max(8, 2 ** (tokens.bit_length() - 4))
        padded = nn.functional.pad(flat, (0, 0, 0, spare)) if spare else flat.contiguous()
        outputs = torch.ops.mkldnn._linear_pointwise(padded, weight, bias, "none", [], "")
        return outputs[:tokens].view(*inputs.shape[:-1], rows)
    if tokens > 48 and rows > 15 * TALL:
        outputs = inputs.new_empty(*inputs.shape[:-1], rows)
        for first in range(0, rows, TALL):
            some = slice(first, first + TALL)
            outputs[..., some] = nn.functional.linear(
                inputs, weight[some], None if bias is None else bias[some]
            )
        return outputs
    if tokens > 48:
        return nn.functional.linear(inputs, weight, bias)
    if tokens <= 12 and rows % STRIP == 0 and weight.is_contiguous():
        strips = weight.view(-1, STRIP, width)
        outputs = torch.bmm(flat.expand(len(strips), -1, -1), strips.mT).transpose(0, 1)
    else:
        outputs = (weight @ flat.T).T
    outputs = outputs.contiguous().view(*inputs.shape[:-1], rows)
    return outputs if bias is None else outputs + bias
