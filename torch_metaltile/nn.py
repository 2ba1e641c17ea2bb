"""Modules over the ops."""

import torch
from torch import Tensor

from .ops.norm import rms_norm

__all__ = ["RMSNorm"]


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
