"""Modules over the ops."""

import torch
from torch import Tensor

from .ops.gate import gelu_mul, silu_mul
from .ops.loss import Reduction, cross_entropy, linear_cross_entropy
from .ops.norm import rms_norm
from .ops.unary import Approximate

__all__ = ["CrossEntropyLoss", "GeGLU", "LinearCrossEntropyLoss", "RMSNorm", "SwiGLU"]


def torch_rms_norm(module: torch.nn.RMSNorm, x: Tensor) -> Tensor:
    """What `torch.nn.RMSNorm` computes, in one launch."""
    shape = tuple(module.normalized_shape)
    if x.shape[x.dim() - len(shape) :] != shape:
        raise RuntimeError(
            f"RMSNorm: x must end in dimensions {shape}, but has shape {tuple(x.shape)}"
        )
    # Torch takes the epsilon of the type that it computes in, for 16-bit inputs too.
    eps = torch.finfo(torch.float32).eps if module.eps is None else module.eps
    if len(shape) == 1:
        return rms_norm(x, module.weight, eps)
    weight = None if module.weight is None else module.weight.flatten()
    return rms_norm(x.flatten(-len(shape)), weight, eps).view(x.shape)


class RMSNorm(torch.nn.RMSNorm):
    """A drop-in for `torch.nn.RMSNorm`, with the same arguments and state."""

    def forward(self, x: Tensor) -> Tensor:
        return torch_rms_norm(self, x)


class SwiGLU(torch.nn.Module):
    """`silu_mul(gate, up)`. Given one tensor, its halves are the gate and the up."""

    def forward(self, gate: Tensor, up: Tensor | None = None) -> Tensor:
        return silu_mul(*_gate_and_up(gate, up))


class GeGLU(torch.nn.Module):
    """`gelu_mul(gate, up, approximate)`. Given one tensor, its halves are the gate and the up."""

    def __init__(self, approximate: Approximate = "none") -> None:
        super().__init__()
        self.approximate = approximate

    def forward(self, gate: Tensor, up: Tensor | None = None) -> Tensor:
        return gelu_mul(*_gate_and_up(gate, up), self.approximate)


def _gate_and_up(gate: Tensor, up: Tensor | None) -> tuple[Tensor, Tensor]:
    if up is not None:
        return gate, up
    if gate.dim() == 0 or gate.shape[-1] % 2:
        raise RuntimeError(
            f"a gate and an up in one tensor need an even width, not {tuple(gate.shape)}"
        )
    gate, up = gate.chunk(2, -1)
    return gate, up


class _Loss(torch.nn.Module):
    def __init__(self, *, ignore_index: int = -100, reduction: Reduction = "mean") -> None:
        super().__init__()
        self.ignore_index = ignore_index
        self.reduction = reduction


class CrossEntropyLoss(_Loss):
    """`cross_entropy` as a module. The classes are the last dimension of the logits."""

    def forward(self, logits: Tensor, target: Tensor) -> Tensor:
        return cross_entropy(
            logits, target, ignore_index=self.ignore_index, reduction=self.reduction
        )


class LinearCrossEntropyLoss(_Loss):
    """`linear_cross_entropy` as a module."""

    def forward(self, hidden: Tensor, weight: Tensor, target: Tensor) -> Tensor:
        return linear_cross_entropy(
            hidden, weight, target, ignore_index=self.ignore_index, reduction=self.reduction
        )
