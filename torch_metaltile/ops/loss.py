"""Cross entropy, and log-probabilities."""

from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .._native import ops
from . import as_dtype, product
from .packed_format import Packed

__all__ = ["cross_entropy", "linear_cross_entropy", "linear_log_probs"]

Reduction = Literal["mean", "sum", "none"]


def cross_entropy(
    logits: Tensor,
    target: Tensor,
    *,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
    label_smoothing: float = 0.0,
    class_weight: Tensor | None = None,
    softcap: float | None = None,
    z_loss: float = 0.0,
) -> Tensor:
    """Torch's loss, in float32, with no float32 copy of the logits.

    The classes are the last dimension: `logits` is `[..., vocab]` and `target` is `[...]`.
    `label_smoothing` is torch's, and `class_weight` is torch's `weight`. With `softcap`, a logit
    first becomes `softcap * tanh(logit / softcap)`. `z_loss` adds `z_loss * logsumexp(logits)^2`
    for each row that is not ignored; class weights affect neither that term nor its mean.

    A target outside `[0, vocab)` that is not `ignore_index` raises `RuntimeError`, on the CPU at
    once. A GPU is not waited for: the error comes, once, from our first launch after the GPU has
    met the target. Until then that row counts as ignored, and its gradient is zero.
    """
    return ops().cross_entropy(
        logits,
        target,
        ignore_index=ignore_index,
        reduction=reduction,
        label_smoothing=label_smoothing,
        class_weight=class_weight,
        softcap=softcap,
        z_loss=z_loss,
    )


def linear_cross_entropy(
    hidden: Tensor,
    weight: Tensor | Packed,
    target: Tensor,
    *,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
    label_smoothing: float = 0.0,
    class_weight: Tensor | None = None,
    softcap: float | None = None,
    z_loss: float = 0.0,
    bias: Tensor | None = None,
) -> Tensor:
    """`cross_entropy(hidden @ weight.T + bias, target)`, never holding all the logits.

    It takes an eighth of the logits' memory, but holds no more than 2^26 logits and no fewer than
    2^16. The backward pass computes them again, up to 2^24 at a time. `weight` may be a `Packed`.
    """
    packed = isinstance(weight, Packed)
    op = ops().packed_linear_cross_entropy if packed else ops().linear_cross_entropy
    return op(
        *_operands(hidden, weight, target),
        ignore_index=ignore_index,
        reduction=reduction,
        label_smoothing=label_smoothing,
        class_weight=class_weight,
        softcap=softcap,
        z_loss=z_loss,
        bias=bias,
    )


def linear_log_probs(
    hidden: Tensor,
    weight: Tensor | Packed,
    target: Tensor,
    *,
    bias: Tensor | None = None,
    temperature: float = 1.0,
    softcap: float | None = None,
    ignore_index: int = -100,
) -> tuple[Tensor, Tensor]:
    """`(log_probs, entropy)`: each target's log-probability, and the entropy of its row.

    The distribution is the softmax of `hidden @ weight.T + bias`, capped as in `cross_entropy` and
    then divided by `temperature`. Both results are float32 and have gradients, and both are zero
    where the target is `ignore_index`. Memory, packed weights and bad targets are as in
    `linear_cross_entropy`.
    """
    op = ops().packed_linear_log_probs if isinstance(weight, Packed) else ops().linear_log_probs
    return op(
        *_operands(hidden, weight, target),
        bias=bias,
        temperature=temperature,
        softcap=softcap,
        ignore_index=ignore_index,
    )


class TokenMetrics(NamedTuple):
    log_probs: Tensor
    entropy: Tensor
    mean_logits: Tensor  # after the cap and the temperature
    is_top1: Tensor  # whether no logit is larger than the target's


def log_probs_and_metrics(
    hidden: Tensor,
    weight: Tensor | Packed,
    target: Tensor,
    bias: Tensor | None,
    temperature: float,
    softcap: float | None,
) -> TokenMetrics:
    """`linear_log_probs` of a list of tokens, with what else its one pass over the logits finds."""
    device = hidden.device.type
    if torch.is_autocast_enabled(device):
        dtype = torch.get_autocast_dtype(device)
        hidden, bias = hidden.to(dtype), None if bias is None else bias.to(dtype)
        weight = weight if isinstance(weight, Packed) else weight.to(dtype)
    name = "packed_" * isinstance(weight, Packed) + "linear_cross_entropy_forward"
    log_probs, statistics, _, entropy = getattr(ops(), name)(
        *_operands(hidden, weight, target),
        reduction="none",
        softcap=softcap,
        bias=bias,
        temperature=temperature,
    )
    top, _, chosen, _, total = statistics.detach().unbind(1)  # as in metal/lib/params/loss.h
    classes = len(weight.codes if isinstance(weight, Packed) else weight)
    return TokenMetrics(log_probs, entropy, total / classes, chosen >= top)


def _operands(hidden: Tensor, weight: Tensor | Packed, target: Tensor) -> tuple[object, ...]:
    return (hidden, target, *weight) if isinstance(weight, Packed) else (hidden, weight, target)


def _capped(logits: Tensor, softcap: float | None) -> Tensor:
    logits = as_dtype(logits, torch.float32)
    return logits if softcap is None else softcap * torch.tanh(logits / softcap)


def cross_entropy_reference(
    logits: Tensor,
    target: Tensor,
    *,
    ignore_index: int = -100,
    reduction: Reduction = "mean",
    label_smoothing: float = 0.0,
    class_weight: Tensor | None = None,
    softcap: float | None = None,
    z_loss: float = 0.0,
) -> Tensor:
    rows, flat = _capped(logits, softcap).reshape(-1, logits.shape[-1]), target.flatten().long()
    loss = F.cross_entropy(
        rows,
        flat,
        None if class_weight is None else class_weight.to(rows.dtype),
        ignore_index=ignore_index,
        reduction=reduction,
        label_smoothing=label_smoothing,
    )
    if z_loss:
        counted = flat != ignore_index
        terms = z_loss * rows.logsumexp(-1).square()
        if reduction == "mean":
            terms = terms / counted.sum().clamp(min=1)
        terms = terms.where(counted, 0)
        loss = loss + (terms if reduction == "none" else terms.sum())
    return loss.view(target.shape) if reduction == "none" else loss


def linear_cross_entropy_reference(
    hidden: Tensor, weight: Tensor, target: Tensor, *, bias: Tensor | None = None, **options: Any
) -> Tensor:
    return cross_entropy_reference(product(hidden, weight, bias), target, **options)


def linear_log_probs_reference(
    hidden: Tensor,
    weight: Tensor,
    target: Tensor,
    *,
    bias: Tensor | None = None,
    temperature: float = 1.0,
    softcap: float | None = None,
    ignore_index: int = -100,
) -> tuple[Tensor, Tensor]:
    logits = _capped(product(hidden, weight, bias), softcap)
    every = (logits if temperature == 1 else logits / temperature).log_softmax(-1)
    counted = target != ignore_index
    chosen = every.gather(-1, target.long().where(counted, 0)[..., None])[..., 0]
    entropy = -(every.exp() * every).sum(-1)
    return chosen.where(counted, 0), entropy.where(counted, 0)
