"""Sums of tensors, scaled by one number or by one for each row."""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._native import elementwise

__all__ = ["scalar_fma", "scalar_fma_chain8", "sigmoid_scalar_fma"]


def scalar_fma(
    scalar: Tensor | float, value: Tensor, base: Tensor, *, out: Tensor | None = None
) -> Tensor:
    """`base + scalar * value`.

    `scalar` has one element, or one for each row (`[..., 1]`). It is read on the device, with no
    synchronisation; a 0-dim CPU tensor or a Python number is accepted too.
    """
    if isinstance(scalar, int | float | torch.SymInt | torch.SymFloat):
        scalar = torch.scalar_tensor(scalar, dtype=torch.float32, device="cpu")
        if getattr(value, "ndim", None) == 0 == getattr(base, "ndim", None):
            # Among 0-dim tensors alone, the number's float32 would decide the result's dtype.
            y = scalar_fma(scalar, value[None], base, out=None if out is None else out[None])
            return y[0] if out is None else out
    return elementwise("scalar_fma", out, scalar, value, base)


def sigmoid_scalar_fma(
    gate: Tensor, value: Tensor, base: Tensor, *, out: Tensor | None = None
) -> Tensor:
    """`base + sigmoid(gate) * value`, where `gate` is like the scalar of `scalar_fma`."""
    return elementwise("sigmoid_scalar_fma", out, gate, value, base)


def scalar_fma_chain8(
    scalars: Sequence[Tensor], values: Sequence[Tensor], *, out: Tensor | None = None
) -> Tensor:
    """The sum of `scalars[k] * values[k]` over two sequences of eight tensors."""
    return elementwise("scalar_fma_chain8", out, list(scalars), list(values))


def scalar_fma_reference(scalar: Tensor | float, value: Tensor, base: Tensor) -> Tensor:
    return base + scalar * value


def sigmoid_scalar_fma_reference(gate: Tensor, value: Tensor, base: Tensor) -> Tensor:
    return base + gate.sigmoid() * value


def scalar_fma_chain8_reference(scalars: Sequence[Tensor], values: Sequence[Tensor]) -> Tensor:
    total = scalars[0] * values[0]
    for scalar, value in zip(scalars[1:], values[1:], strict=True):
        total = total + scalar * value
    return total
