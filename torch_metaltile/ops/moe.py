"""Mixtures of experts.

`moe_route`, `moe_gate_up` and `moe_down` are one decode step, with no synchronisation and no copy
of the experts' weights, which may be a `Packed`.
"""

from typing import Literal

import torch
from torch import Tensor

from .._native import ops
from . import as_dtype, product
from .fma import sigmoid_scalar_fma
from .linear import Activation, format_of, gated_reference, linear, normed_reference
from .packed_format import Packed

__all__ = ["moe_combine", "moe_down", "moe_gate_up", "moe_route"]


def moe_combine(values: Tensor, weights: Tensor) -> Tensor:
    """`[N, K, H]` values summed over `K` with `[N, K]` weights."""
    return ops().moe_combine(values, weights)


def moe_route(
    logits: Tensor,
    k: int,
    *,
    renormalize: bool = True,
    scoring: Literal["softmax", "sigmoid"] = "softmax",
    choice_bias: Tensor | None = None,
    groups: int = 1,
    top_groups: int = 1,
    scale: float = 1.0,
    expert_scales: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`(weights, ids)`: the `k` experts with the largest scores in each row, largest first.

    The scores are the softmax or the sigmoid of the logits. `choice_bias` is added to them for the
    choice only, and has no gradient. With `groups` equal groups of adjacent experts, only the
    `top_groups` whose two best have the largest sum are open. Of equals the lower id comes first.

    The weights are the chosen scores: with `renormalize`, divided by their sum; and then times
    `scale` and `expert_scales[ids]`.

    | Router | Arguments |
    |---|---|
    | Mixtral, gpt-oss | The defaults: a softmax of the `k` largest logits is the same |
    | Qwen | `renormalize` |
    | Gemma 4 | `expert_scales` |
    | GLM-4-MoE | `scoring="sigmoid"`, and all the others but `expert_scales` |
    """
    return ops().moe_route(
        logits,
        k,
        renormalize=renormalize,
        scoring=scoring,
        choice_bias=choice_bias,
        groups=groups,
        top_groups=top_groups,
        scale=scale,
        expert_scales=expert_scales,
    )


def moe_gate_up(
    x: Tensor,
    gate_up: Tensor | Packed,
    ids: Tensor,
    norm_weight: Tensor | None = None,
    eps: float = 1e-6,
    *,
    weight_offset: float = 0.0,
    activation: Activation = "silu",
    alpha: float = 1.702,
    limit: float = 7.0,
    bias: Tensor | None = None,
    interleaved: bool = False,
) -> Tensor:
    """`gated_linear` of each token with each of its experts, as `[N, K, F]`.

    `gate_up` is `[E, 2 F, H]`, with each expert's gate above its up or, if `interleaved`, in its
    even rows. `bias` is `[E, 2 F]`, in the same order. An id outside the experts gives zeros. Each
    token reads its experts anew, so this is for a few tokens.

    Dense weights, here and in `moe_down`, may be the transposed view of `[E, inputs, outputs]`, as
    gpt-oss stores them. They are then read in place, unless a gradient is wanted.
    """
    if isinstance(gate_up, Packed):
        return ops().packed_moe_gate_up(
            x,
            ids,
            *gate_up,
            norm_weight,
            eps,
            weight_offset=weight_offset,
            activation=activation,
            alpha=alpha,
            limit=limit,
            bias=bias,
            interleaved=interleaved,
        )
    return ops().moe_gate_up(
        x,
        gate_up,
        ids,
        norm_weight,
        eps,
        weight_offset=weight_offset,
        activation=activation,
        alpha=alpha,
        limit=limit,
        bias=bias,
        interleaved=interleaved,
    )


def moe_down(
    hidden: Tensor,
    down: Tensor | Packed,
    ids: Tensor,
    weights: Tensor,
    residual: Tensor | None = None,
    shared_hidden: Tensor | None = None,
    shared_down: Tensor | Packed | None = None,
    shared_gate: Tensor | None = None,
    *,
    bias: Tensor | None = None,
) -> Tensor:
    """`residual`, plus the weighted sum of `hidden[t, k] @ down[e].T + bias[e]` over `k`.

    `e` is `ids[t, k]`, and an id outside the experts adds nothing. A shared expert adds
    `sigmoid(shared_gate) * (shared_hidden @ shared_down.T)`; without `shared_gate` it is added
    whole.
    """
    if shared_down is not None and format_of(shared_down) != format_of(down):
        if shared_hidden is None:
            raise RuntimeError("moe_down: shared_hidden and shared_down must be given together")
        routed = moe_down(hidden, down, ids, weights, residual, bias=bias)
        if shared_gate is None:
            return linear(shared_hidden, shared_down, None, routed)
        shared = linear(shared_hidden, shared_down)
        return sigmoid_scalar_fma(shared_gate, shared, routed).to(routed.dtype)
    if isinstance(down, Packed):
        parts: tuple[Tensor | None, ...] = (None,) * 4
        if isinstance(shared_down, Packed):
            parts = shared_down.codes, shared_down.scales, shared_down.offsets, shared_down.factor
        return ops().packed_moe_down(
            hidden, ids, weights, *down, residual, shared_hidden, *parts, shared_gate, bias=bias
        )
    return ops().moe_down(
        hidden, down, ids, weights, residual, shared_hidden, shared_down, shared_gate, bias=bias
    )


def moe_combine_reference(values: Tensor, weights: Tensor) -> Tensor:
    return (values * weights[..., None]).sum(1)


def _best(keys: Tensor, count: int) -> Tensor:
    return keys.argsort(dim=-1, descending=True, stable=True)[..., :count]


def moe_route_reference(
    logits: Tensor,
    k: int,
    *,
    renormalize: bool = True,
    scoring: Literal["softmax", "sigmoid"] = "softmax",
    choice_bias: Tensor | None = None,
    groups: int = 1,
    top_groups: int = 1,
    scale: float = 1.0,
    expert_scales: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    wide = as_dtype(logits, torch.float32)
    scores = wide.sigmoid() if scoring == "sigmoid" else wide.softmax(-1)
    by_logit = scoring == "softmax" and choice_bias is None and top_groups == groups
    keys = logits if by_logit else scores if choice_bias is None else scores + choice_bias
    if top_groups < groups:
        grouped = keys.unflatten(1, (groups, keys.shape[1] // groups))
        merits = grouped.topk(2).values.sum(-1)
        closed = torch.ones_like(merits, dtype=torch.bool).scatter(
            1, _best(merits, top_groups), False
        )
        keys = grouped.masked_fill(closed[..., None], -torch.inf).flatten(1)
    ids = _best(keys, k)
    weights = scores.gather(1, ids)
    if renormalize:
        weights = weights / (weights.sum(-1, keepdim=True) + (0 if by_logit else 1e-20))
    if expert_scales is not None:
        weights = weights * expert_scales.to(weights.dtype)[ids]
    return (weights if scale == 1 else weights * scale).to(logits.dtype), ids


def _chosen_products(x: Tensor, matrices: Tensor, ids: Tensor, bias: Tensor | None) -> Tensor:
    ids = ids.long()
    found = (ids >= 0) & (ids < len(matrices))
    y = (matrices[ids * found] @ x[..., None])[..., 0]
    return (y if bias is None else y + bias[ids * found]).where(found[..., None], 0)


def moe_gate_up_reference(
    x: Tensor,
    gate_up: Tensor,
    ids: Tensor,
    norm_weight: Tensor | None = None,
    eps: float = 1e-6,
    *,
    weight_offset: float = 0.0,
    activation: Activation = "silu",
    alpha: float = 1.702,
    limit: float = 7.0,
    bias: Tensor | None = None,
    interleaved: bool = False,
) -> Tensor:
    both = _chosen_products(
        normed_reference(x, norm_weight, eps, weight_offset)[:, None], gate_up, ids, bias
    )
    half = gate_up.shape[1] // 2
    gate, up = (
        (both[..., ::2], both[..., 1::2]) if interleaved else (both[..., :half], both[..., half:])
    )
    return gated_reference(gate, up, activation, alpha, limit)


def moe_down_reference(
    hidden: Tensor,
    down: Tensor,
    ids: Tensor,
    weights: Tensor,
    residual: Tensor | None = None,
    shared_hidden: Tensor | None = None,
    shared_down: Tensor | None = None,
    shared_gate: Tensor | None = None,
    *,
    bias: Tensor | None = None,
) -> Tensor:
    weights = weights.where((ids.long() >= 0) & (ids.long() < len(down)), 0)
    y = moe_combine_reference(_chosen_products(hidden, down, ids, bias), weights).to(hidden.dtype)
    if shared_hidden is not None and shared_down is not None:
        shared = product(shared_hidden, shared_down)
        y = y + (shared if shared_gate is None else shared_gate.sigmoid() * shared).to(y.dtype)
    return y if residual is None else residual + y
