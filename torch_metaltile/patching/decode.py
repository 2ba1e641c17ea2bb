"""The two halves of a layer on the linear ops, for calls that need no gradients.

A half is gathered anew at every call, so that it notices a hook or an adapter that came after
`patch`. Gathering gives None if a module that the half would bypass has to be called.
"""

from typing import Any

import torch
from torch import Tensor

from ..ops.linear import gated_linear, linear, multi_linear
from ..ops.moe import moe_down, moe_gate_up, moe_route
from .attention import Attention
from .families import Family
from .feed_forward import MLP, Experts, MoE, activation_of, expert_weights
from .fusion import Arguments, bare, is_prompt, matrix, plain, untouched
from .norms import norm_weight

# A norm's weight, epsilon and weight offset.
Scale = tuple[Tensor | None, float, float]


def gather_norm(module: Any, family: Family, dtype: torch.dtype) -> Scale | None:
    weight = norm_weight(module, family)
    if weight is None or weight.dtype != dtype:
        return None
    return weight, getattr(module, family.eps_name), family.weight_offset


def with_norm(module: Any, scale: Scale, x: Tensor) -> tuple[Scale, Tensor]:
    """A half's scale and input. Of a prompt the norm is taken first, with its own rounding."""
    return ((None, 0.0, 0.0), module(x)) if is_prompt(x) else (scale, x)


def gather_attention(module: Any, dtype: torch.dtype) -> Any:
    if not bare(module, Attention) or (module.training and module.attention_dropout):
        return None
    parts = module._modules
    q, k, v, o = parts["q_proj"], parts["k_proj"], parts["v_proj"], parts["o_proj"]
    wq, wk, wv, wo = matrix(q, dtype), matrix(k, dtype), matrix(v, dtype), matrix(o, dtype)
    if wq is None or wk is None or wv is None or wo is None:
        return None
    bq, bk, bv = q._parameters["bias"], k._parameters["bias"], v._parameters["bias"]
    if not (bq is None) == (bk is None) == (bv is None):
        return None
    return module, [wq, wk, wv], None if bq is None else [bq, bk, bv], wo, o._parameters["bias"]


def attention(
    gathered: Any, scale: Scale, x: Tensor, residual: Tensor | None, given: Arguments
) -> Tensor:
    module, weights, biases, out_weight, out_bias = gathered
    weight, eps, offset = scale
    q, k, v = multi_linear(x, weights, biases, weight, eps, weight_offset=offset)
    y, _ = module.forward.between_projections(module, q, k, v, given)
    return linear(y, out_weight, out_bias, residual)


def _gather_mlp(module: Any, dtype: torch.dtype) -> Any:
    if not bare(module, MLP):
        return None
    parts = module._modules
    gate, up, down = parts["gate_proj"], parts["up_proj"], parts["down_proj"]
    wg, wu, wd = matrix(gate, dtype), matrix(up, dtype), matrix(down, dtype)
    activation = activation_of(module)
    if wg is None or wu is None or wd is None or activation is None:
        return None
    if gate._parameters["bias"] is not None or up._parameters["bias"] is not None:
        return None
    return wg, wu, wd, down._parameters["bias"], activation


def _mlp(gathered: Any, scale: Scale, x: Tensor, residual: Tensor | None) -> Tensor:
    gate, up, down, bias, activation = gathered
    weight, eps, offset = scale
    y = gated_linear(x, gate, up, weight, eps, weight_offset=offset, activation=activation)
    return linear(y, down, bias, residual)


def _gather_moe(module: Any, dtype: torch.dtype) -> Any:
    parts = module._modules
    router, experts = parts["gate"], parts["experts"]
    if not (type(router) is module.forward.router and untouched(router) and bare(experts, Experts)):
        return None
    scorer, stacked = plain(router), expert_weights(experts)
    if scorer is None or stacked is None or not scorer.dtype == stacked[0].dtype == dtype:
        return None
    if "shared_expert" not in parts:
        return router, [scorer], stacked, None
    shared, gate = _gather_mlp(parts["shared_expert"], dtype), parts["shared_expert_gate"]
    gate_weight = matrix(gate, dtype)
    if shared is None or gate_weight is None:
        return None
    if shared[3] is not None or gate._parameters["bias"] is not None:
        return None
    return router, [scorer, gate_weight], stacked, shared


def _moe(gathered: Any, scale: Scale, x: Tensor, residual: Tensor | None) -> Tensor:
    router, scorers, (gate_up, down, activation), shared = gathered
    weight, eps, offset = scale
    rows = x.reshape(-1, x.shape[-1])
    scores = multi_linear(rows, scorers, None, weight, eps, weight_offset=offset)
    renormalize = bool(router.__dict__.get("norm_topk_prob", True))
    weights, ids = moe_route(scores[0], router.top_k, renormalize=renormalize)
    y = moe_gate_up(rows, gate_up, ids, weight, eps, weight_offset=offset, activation=activation)
    base = None if residual is None else rows
    if shared is None:
        return moe_down(y, down, ids, weights, base).view_as(x)
    gate, up, shared_down, _, activation = shared
    extra = gated_linear(rows, gate, up, weight, eps, weight_offset=offset, activation=activation)
    return moe_down(y, down, ids, weights, base, extra, shared_down, scores[1]).view_as(x)


def gather_feed_forward(module: Any, dtype: torch.dtype) -> Any:
    sparse = bare(module, MoE)
    gathered = _gather_moe(module, dtype) if sparse else _gather_mlp(module, dtype)
    return None if gathered is None else (sparse, gathered)


def feed_forward(gathered: Any, scale: Scale, x: Tensor, residual: Tensor | None) -> Tensor:
    """With experts, `residual` is `x` or None."""
    sparse, weights = gathered
    return _moe(weights, scale, x, residual) if sparse else _mlp(weights, scale, x, residual)
