"""Gated activations."""

import torch.nn.functional as F
from torch import Tensor

from .._native import elementwise
from .unary import Approximate, gelu_reference

__all__ = ["clamped_silu_mul", "gelu_mul", "sigmoid_mul", "silu_mul"]


def sigmoid_mul(a: Tensor, b: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`a * sigmoid(b)`."""
    return elementwise("sigmoid_mul", out, a, b)


def silu_mul(gate: Tensor, up: Tensor, *, out: Tensor | None = None) -> Tensor:
    """`silu(gate) * up`, the activation of a SwiGLU block."""
    return elementwise("silu_mul", out, gate, up)


def gelu_mul(
    gate: Tensor, up: Tensor, approximate: Approximate = "none", *, out: Tensor | None = None
) -> Tensor:
    """`gelu(gate, approximate) * up`, the activation of a GeGLU block."""
    return elementwise("gelu_mul", out, gate, up, approximate)


def clamped_silu_mul(
    gate: Tensor, up: Tensor, alpha: float = 1.702, limit: float = 7.0, *, out: Tensor | None = None
) -> Tensor:
    """`(clamp(up, -limit, limit) + 1) * g * sigmoid(alpha * g)`, with `g = min(gate, limit)`.

    It is the activation of gpt-oss's experts.
    """
    return elementwise("clamped_silu_mul", out, gate, up, alpha, limit)


def clamped_silu_mul_reference(
    gate: Tensor, up: Tensor, alpha: float = 1.702, limit: float = 7.0
) -> Tensor:
    gate = gate.clamp(max=limit)
    return (up.clamp(-limit, limit) + 1) * (gate * (gate * alpha).sigmoid())


def clamped_silu_mul_terms(
    gate: Tensor, up: Tensor, alpha: float = 1.702, limit: float = 7.0
) -> Tensor:
    """The scale of the tolerance. The sigmoid's tail magnifies the rounding of its argument."""
    return clamped_silu_mul_reference(gate, up, alpha, limit) * (gate * -alpha).clamp(min=1)


def sigmoid_mul_reference(a: Tensor, b: Tensor) -> Tensor:
    return a * b.sigmoid()


def silu_mul_reference(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate) * up


def gelu_mul_reference(gate: Tensor, up: Tensor, approximate: Approximate = "none") -> Tensor:
    return gelu_reference(gate, approximate) * up


def gelu_mul_terms(gate: Tensor, up: Tensor, approximate: Approximate = "none") -> Tensor:
    """The scale of `gelu_mul`'s tolerance. In its negative tail, GELU's bound is absolute."""
    return gelu_reference(gate, approximate).abs().clamp(min=0.1) * up.abs()
