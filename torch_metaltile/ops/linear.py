"""Linear layers, fused with the norm before them and the activation or residual add after.

Up to 8 tokens take one launch, and on most devices our kernels take up to 32 in 16 bits. More
tokens, or a call that needs gradients, go through torch's matrix product and the separate ops. A
weight may be a `Packed`, and the matrices of one call may differ in format.
"""

from collections.abc import Sequence
from typing import Literal, cast

import torch
from torch import Tensor

from .._native import ops
from . import product
from .gate import (
    clamped_silu_mul,
    clamped_silu_mul_reference,
    gelu_mul,
    gelu_mul_reference,
    silu_mul,
    silu_mul_reference,
)
from .norm import rms_norm_reference
from .packed_format import Packed

__all__ = ["gated_linear", "linear", "multi_linear"]

# Up to this many tokens take one launch, with their norm.
MOST_TOKENS: int = torch.ops.metaltile_host.most_tokens()
# With more tokens than this, the ops go through torch's matrix product on every device.
MOST_ROWS: int = torch.ops.metaltile_host.most_rows()

Activation = Literal["silu", "gelu", "gelu_tanh", "clamped_silu"]


def format_of(weight: Tensor | Packed) -> tuple[object, ...] | None:
    """Equal for the weights that one launch can take together, and None for dense ones."""
    if not isinstance(weight, Packed):
        return None
    codes, scales, offsets, bits, kind, factor = weight
    # The op refuses what is malformed, by name.
    bits_each = (
        32 * codes.shape[-1] // max(scales.shape[-1], 1) if codes.dim() and scales.dim() else 0
    )
    return bits, kind, bits_each, scales.dtype, offsets is None, factor is None


def _fields(weights: Sequence[Packed]) -> tuple[object, ...]:
    """Those of matrices with one format, with a list for each that is a tensor."""
    first = weights[0]
    return (
        [weight.codes for weight in weights],
        [weight.scales for weight in weights],
        None if first.offsets is None else [weight.offsets for weight in weights],
        first.bits,
        first.kind,
        None if first.factor is None else [weight.factor for weight in weights],
    )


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
    if isinstance(weight, Packed):
        return ops().packed_linear(x, *weight, bias, residual)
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
    if weights is None or isinstance(weights, (Tensor, Packed)):
        raise RuntimeError("multi_linear: weights must be a list of matrices, such as [weight]")
    listed = None if biases is None else list(biases)
    if listed and any(bias is None for bias in listed):
        if any(bias is not None for bias in listed):
            raise RuntimeError("multi_linear: biases must be all tensors or all None")
        listed = None
    formats = [format_of(weight) for weight in weights]
    if not any(formats):
        return ops().multi_linear(
            x, list(weights), listed, norm_weight, eps, weight_offset=weight_offset
        )
    if all(other == formats[0] for other in formats):
        fields = _fields(cast(Sequence[Packed], weights))
        return ops().packed_multi_linear(
            x, *fields, listed, norm_weight, eps, weight_offset=weight_offset
        )
    if len(weights) > 3 or (listed is not None and len(listed) != len(weights)):
        raise RuntimeError("multi_linear: there must be 1 to 3 weights, and as many biases or none")
    results: dict[int, Tensor] = {}
    for i, own in enumerate(formats):
        if i not in results:
            alike = [j for j, other in enumerate(formats) if other == own]
            chosen = [weights[j] for j in alike], listed and [listed[j] for j in alike]
            outputs = multi_linear(x, *chosen, norm_weight, eps, weight_offset=weight_offset)
            results.update(zip(alike, outputs, strict=True))
    return [results[i] for i in range(len(weights))]


def gated_linear(
    x: Tensor,
    gate_weight: Tensor | Packed,
    up_weight: Tensor | Packed,
    norm_weight: Tensor | None = None,
    eps: float = 1e-6,
    *,
    weight_offset: float = 0.0,
    activation: Activation = "silu",
    alpha: float = 1.702,
    limit: float = 7.0,
) -> Tensor:
    """`activation(h @ gate_weight.T) * (h @ up_weight.T)`, in one launch for up to 8 tokens.

    `h` is `x`, or with a `norm_weight` its `rms_norm`. `"clamped_silu"` combines the two products
    as `clamped_silu_mul` does, with `alpha` and `limit`, which the other activations ignore.
    """
    if format_of(gate_weight) != format_of(up_weight):
        if activation not in ("silu", "gelu", "gelu_tanh", "clamped_silu"):
            raise RuntimeError(f"gated_linear: there is no activation called {activation!r}")
        gate, up = multi_linear(
            x, [gate_weight, up_weight], None, norm_weight, eps, weight_offset=weight_offset
        )
        if gate.shape != up.shape:
            raise RuntimeError("gated_linear: up_weight must have the shape of gate_weight")
        if activation == "silu":
            return silu_mul(gate, up)
        if activation == "clamped_silu":
            return clamped_silu_mul(gate, up, alpha, limit)
        return gelu_mul(gate, up, "none" if activation == "gelu" else "tanh")
    if isinstance(gate_weight, Packed) and isinstance(up_weight, Packed):
        fields = _fields([gate_weight, up_weight])
        return ops().packed_gated_linear(
            x,
            *fields,
            norm_weight,
            eps,
            weight_offset=weight_offset,
            activation=activation,
            alpha=alpha,
            limit=limit,
        )
    return ops().gated_linear(
        x,
        gate_weight,
        up_weight,
        norm_weight,
        eps,
        weight_offset=weight_offset,
        activation=activation,
        alpha=alpha,
        limit=limit,
    )


def normed_reference(x: Tensor, weight: Tensor | None, eps: float, offset: float) -> Tensor:
    return x if weight is None else rms_norm_reference(x, weight, eps, weight_offset=offset)


def gated_reference(
    gate: Tensor, up: Tensor, activation: Activation, alpha: float = 1.702, limit: float = 7.0
) -> Tensor:
    if activation == "clamped_silu":
        return clamped_silu_mul_reference(gate, up, alpha, limit)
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
    alpha: float = 1.702,
    limit: float = 7.0,
) -> Tensor:
    h = normed_reference(x, norm_weight, eps, weight_offset)
    return gated_reference(product(h, gate_weight), product(h, up_weight), activation, alpha, limit)
