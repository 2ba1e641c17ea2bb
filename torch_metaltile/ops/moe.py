"""Mixtures of experts.

`moe_route`, `moe_gate_up` and `moe_down` are one decode step, with no synchronisation and no copy
of the experts' weights, which may be a `Packed`.
"""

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


def moe_route(logits: Tensor, k: int, *, renormalize: bool = True) -> tuple[Tensor, Tensor]:
    """`(weights, ids)`: the `k` largest of `softmax(logits)` in each row, largest first.

    Of equal logits the lower id comes first. With `renormalize`, a row's weights sum to 1.
    """
    return ops().moe_route(logits, k, renormalize=renormalize)


def moe_gate_up(
    x: Tensor,
    gate_up: Tensor | Packed,
    ids: Tensor,
    norm_weight: Tensor | None = None,
    eps: float = 1e-6,
    *,
    weight_offset: float = 0.0,
    activation: Activation = "silu",
) -> Tensor:
    """`gated_linear` of each token with each of its experts, as `[N, K, F]`.

    `gate_up` is `[E, 2 F, H]`, with each expert's gate above its up. An id outside the
    experts gives zeros. Each token reads its experts anew, so this is for a few tokens.
    """
    if isinstance(gate_up, Packed):
        return ops().packed_moe_gate_up(
            x, ids, *gate_up, norm_weight, eps, weight_offset=weight_offset, activation=activation
        )
    return ops().moe_gate_up(
        x, gate_up, ids, norm_weight, eps, weight_offset=weight_offset, activation=activation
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
) -> Tensor:
    """`residual`, plus the weighted sum of `hidden[t, k] @ down[ids[t, k]].T` over `k`.

    A shared expert adds `sigmoid(shared_gate) * (shared_hidden @ shared_down.T)`; without
    `shared_gate` it is added whole. An id outside the experts adds nothing.
    """
    if shared_down is not None and format_of(shared_down) != format_of(down):
        if shared_hidden is None:
            raise RuntimeError("moe_down: shared_hidden and shared_down must be given together")
        routed = moe_down(hidden, down, ids, weights, residual)
        if shared_gate is None:
            return linear(shared_hidden, shared_down, None, routed)
        shared = linear(shared_hidden, shared_down)
        return sigmoid_scalar_fma(shared_gate, shared, routed).to(routed.dtype)
    if isinstance(down, Packed):
        parts: tuple[Tensor | None, ...] = (None,) * 4
        if isinstance(shared_down, Packed):
            parts = shared_down.codes, shared_down.scales, shared_down.offsets, shared_down.factor
        return ops().packed_moe_down(
            hidden, ids, weights, *down, residual, shared_hidden, *parts, shared_gate
        )
    return ops().moe_down(
        hidden, down, ids, weights, residual, shared_hidden, shared_down, shared_gate
    )


def moe_combine_reference(values: Tensor, weights: Tensor) -> Tensor:
    return (values * weights[..., None]).sum(1)


def moe_route_reference(
    logits: Tensor, k: int, *, renormalize: bool = True
) -> tuple[Tensor, Tensor]:
    ids = logits.argsort(dim=-1, descending=True, stable=True)[:, :k]
    weights = as_dtype(logits, torch.float32).softmax(-1).gather(1, ids)
    if renormalize:
        weights = weights / weights.sum(-1, keepdim=True)
    return weights.to(logits.dtype), ids


def _chosen_products(x: Tensor, matrices: Tensor, ids: Tensor) -> Tensor:
    ids = ids.long()
    found = (ids >= 0) & (ids < len(matrices))
    return (matrices[ids * found] @ x[..., None])[..., 0].where(found[..., None], 0)


def moe_gate_up_reference(
    x: Tensor,
    gate_up: Tensor,
    ids: Tensor,
    norm_weight: Tensor | None = None,
    eps: float = 1e-6,
    *,
    weight_offset: float = 0.0,
    activation: Activation = "silu",
) -> Tensor:
    both = _chosen_products(
        normed_reference(x, norm_weight, eps, weight_offset)[:, None], gate_up, ids
    )
    half = gate_up.shape[1] // 2
    return gated_reference(both[..., :half], both[..., half:], activation)


def moe_down_reference(
    hidden: Tensor,
    down: Tensor,
    ids: Tensor,
    weights: Tensor,
    residual: Tensor | None = None,
    shared_hidden: Tensor | None = None,
    shared_down: Tensor | None = None,
    shared_gate: Tensor | None = None,
) -> Tensor:
    weights = weights.where((ids.long() >= 0) & (ids.long() < len(down)), 0)
    y = moe_combine_reference(_chosen_products(hidden, down, ids), weights).to(hidden.dtype)
    if shared_hidden is not None and shared_down is not None:
        shared = product(shared_hidden, shared_down)
        y = y + (shared if shared_gate is None else shared_gate.sigmoid() * shared).to(y.dtype)
    return y if residual is None else residual + y
