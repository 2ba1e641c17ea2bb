"""Linear layers, fused with the norm before them and the activation or residual add after.

Up to 8 tokens take one launch, and on most devices our kernels take up to 32 in 16 bits. More
tokens, or a call that needs gradients, go through torch's matrix product and the separate ops.
"""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

from .._native import ops
from . import product
from .gate import gelu_mul_reference, silu_mul_reference
from .norm import rms_norm_reference
from .packed import dense
from .packed_format import Packed

__all__ = ["gated_linear", "linear", "multi_linear"]

# Up to this many tokens take one launch, with their norm.
MOST_TOKENS: int = torch.ops.metaltile_host.most_tokens()
# With more tokens than this, the ops go through torch's matrix product on every device.
MOST_ROWS: int = torch.ops.metaltile_host.most_rows()

Activation = Literal["silu", "gelu", "gelu_tanh"]


def linear(
    x: Tensor, weight: Tensor | Packed, bias: Tensor | None = None, residual: Tensor | None = None
) -> Tensor:
    """`x @ weight.T + bias + residual`, in one launch for up to 8 tokens.

    `residual` has the shape of the result, and may be float32 when the rest is not.

    In 16 bits, this op, `multi_linear` and `gated_linear` multiply up to 32 tokens on matrix tiles:
    from 3 tokens on NVIDIA GPUs of compute capability 8.0 or later, from 6 on Apple GPUs, and from
    7 on x86 processors with AVX2 for which torch has no 16-bit matrix kernels. Above 8 tokens, a
    norm is a launch of its own. Any other call of more than 8 tokens goes through torch's matrix
    product.
    """
    weight = dense(weight, x.dtype) if isinstance(weight, Packed) else weight
    return ops().linear(x, weight, bias, residual)


def multi_linear(
    x: Tensor,
    weights: Sequence[Tensor | Packed],
    biases: Sequence[Tensor | None] | None = None,
    norm_weight: Tensor | None = None,
    eps: float = 1e-6,
    *,
    weight_offset: float = 0.0,
) -> list[Tensor]:
    """`h @ weight.T + bias` for each of 1 to 3 matrices, in one launch for up to 8 tokens.

    `h` is `x`, or with a `norm_weight` its `rms_norm`. The matrices may have different numbers of
    rows, as those of q, k and v do, and are neither copied nor joined. All have a bias, or none.
    """
    if weights is None or isinstance(weights, Tensor | Packed):
        raise RuntimeError("multi_linear: weights must be a list of matrices, such as [weight]")
    listed = None if biases is None else list(biases)
    if listed and any(bias is None for bias in listed):
        if any(bias is not None for bias in listed):
            raise RuntimeError("multi_linear: biases must be all tensors or all None")
        listed = None
    weights = [dense(w, x.dtype) if isinstance(w, Packed) else w for w in weights]
    return ops().multi_linear(x, weights, listed, norm_weight, eps, weight_offset=weight_offset)


def gated_linear(
    x: Tensor,
    gate_weight: Tensor | Packed,
    up_weight: Tensor | Packed,
    norm_weight: Tensor | None = None,
    eps: float = 1e-6,
    *,
    weight_offset: float = 0.0,
    activation: Activation = "silu",
) -> Tensor:
    """`activation(h @ gate_weight.T) * (h @ up_weight.T)`, in one launch for up to 8 tokens.

    `h` is `x`, or with a `norm_weight` its `rms_norm`.
    """
    return ops().gated_linear(
        x,
        dense(gate_weight, x.dtype) if isinstance(gate_weight, Packed) else gate_weight,
        dense(up_weight, x.dtype) if isinstance(up_weight, Packed) else up_weight,
        norm_weight,
        eps,
        weight_offset=weight_offset,
        activation=activation,
    )


def normed_reference(x: Tensor, weight: Tensor | None, eps: float, offset: float) -> Tensor:
    return x if weight is None else rms_norm_reference(x, weight, eps, weight_offset=offset)


def gated_reference(gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
    if activation == "silu":
        return silu_mul_reference(gate, up)
    return gelu_mul_reference(gate, up, "none" if activation == "gelu" else "tanh")


def linear_reference(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, residual: Tensor | None = None
) -> Tensor:
    y = product(x, weight, bias)
    return y if residual is None else residual + y


def multi_linear_reference(
    x: Tensor,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor] | None = None,
    norm_weight: Tensor | None = None,
    eps: float = 1e-6,
    *,
    weight_offset: float = 0.0,
) -> list[Tensor]:
    h = normed_reference(x, norm_weight, eps, weight_offset)
    return [product(h, weight, biases[i] if biases else None) for i, weight in enumerate(weights)]


def gated_linear_reference(
    x: Tensor,
    gate_weight: Tensor,
    up_weight: Tensor,
    norm_weight: Tensor | None = None,
    eps: float = 1e-6,
    *,
    weight_offset: float = 0.0,
    activation: Activation = "silu",
) -> Tensor:
    h = normed_reference(x, norm_weight, eps, weight_offset)
    return gated_reference(product(h, gate_weight), product(h, up_weight), activation)
