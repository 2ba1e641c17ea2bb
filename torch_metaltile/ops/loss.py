"""Cross entropy."""

from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from .._native import ops
from . import as_dtype, product
from .packed_format import Packed

__all__ = ["cross_entropy", "linear_cross_entropy"]

Reduction = Literal["mean", "sum", "none"]


def cross_entropy(
    logits: Tensor, target: Tensor, *, ignore_index: int = -100, reduction: Reduction = "mean"
) -> Tensor:
    """Torch's loss, in float32, with no float32 copy of the logits.

    The classes are the last dimension: `logits` is `[..., vocab]` and `target` is `[...]`.

    A target outside `[0, vocab)` that is not `ignore_index` raises `RuntimeError`, on the CPU at
    once. A GPU is not waited for: the error comes, once, from our first launch after the GPU has
    met the target. Until then that row counts as ignored, and its gradient is zero.
    """
    return ops().cross_entropy(logits, target, ignore_index=ignore_index, reduction=reduction)


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor | Packed,
    target: Tensor,
    *,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
) -> Tensor:
    """`cross_entropy(hidden @ weight.T, target)`, never holding all the logits.

    It takes an eighth of the logits' memory, but holds no more than 2^26 logits and no fewer than
    2^16. The backward pass computes them again, up to 2^24 at a time. `weight` may be a `Packed`.
    """
    if isinstance(weight, Packed):
        return ops().packed_linear_cross_entropy(
            hidden, target, *weight, ignore_index=ignore_index, reduction=reduction
        )
    return ops().linear_cross_entropy(
        hidden, weight, target, ignore_index=ignore_index, reduction=reduction
    )


def cross_entropy_reference(
    logits: Tensor, target: Tensor, *, ignore_index: int = -100, reduction: Reduction = "mean"
) -> Tensor:
    rows = as_dtype(logits, torch.float32).reshape(-1, logits.shape[-1])
    loss = F.cross_entropy(
        rows, target.flatten().long(), ignore_index=ignore_index, reduction=reduction
    )
    return loss.view(target.shape) if reduction == "none" else loss


def linear_cross_entropy_reference(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    *,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
) -> Tensor:
    logits = product(hidden, weight)
    return cross_entropy_reference(logits, target, ignore_index=ignore_index, reduction=reduction)
