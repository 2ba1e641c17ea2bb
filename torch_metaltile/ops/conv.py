"""The short convolution of linear-attention and convolutional layers."""

import itertools
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from .._native import ops
from . import as_dtype

__all__ = ["causal_conv1d"]


def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    state: Tensor | None = None,
    activation: Literal["silu", "swish"] | None = None,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`(y, state)`: `y[c, t] = activation(bias[c] + sum(weight[c, j] * x[c, t - W + 1 + j]))`.

    `state` holds the `W - 1` inputs before the first, or else they are zeros. The one that is
    returned holds the last `W - 1`. With `cu_seqlens`, the rows of the batch lie end to end and are
    cut into sequences there, each with a state of its own, as in `gated_delta_rule`.

    `y` is stored as `[B, T, C]`. So is `x` in a model, and any other `x` is copied.
    """
    return ops().causal_conv1d(
        x, weight, bias, state=state, activation=activation, cu_seqlens=cu_seqlens
    )


def causal_conv1d_reference(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    state: Tensor | None = None,
    activation: str | None = None,
    cu_seqlens: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    (B, C, T), past = x.shape, weight.shape[1] - 1
    if cu_seqlens is not None:
        row = x.transpose(0, 1).reshape(1, C, B * T)
        apart = [
            causal_conv1d_reference(
                row[..., begin:end],
                weight,
                bias,
                state=None if state is None else state[i : i + 1],
                activation=activation,
            )
            for i, (begin, end) in enumerate(itertools.pairwise(cu_seqlens.tolist()))
        ]
        y = torch.cat([y for y, _ in apart], 2).view(C, B, T).transpose(0, 1)
        return y, torch.cat([last for _, last in apart])
    joined = torch.cat((x.new_zeros(B, C, past) if state is None else state, x), 2)
    wide = as_dtype(joined, torch.float32)
    y = torch.stack([wide[..., j : j + T] * weight[:, j, None] for j in range(past + 1)]).sum(0)
    y = y if bias is None else y + bias[:, None]
    return (F.silu(y) if activation else y).to(x.dtype), joined[..., T:]


def causal_conv1d_eager(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, activation: str | None = None
) -> tuple[Tensor, Tensor]:
    past = weight.shape[1] - 1
    y = F.conv1d(x, weight[:, None], bias, padding=past, groups=len(weight))[..., : x.shape[2]]
    return F.silu(y) if activation else y, x[..., x.shape[2] - past :].clone()
