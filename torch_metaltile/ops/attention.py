"""Attention, and exclusive self-attention."""

import math
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor

from .._native import ops
from ..tuning.choices import is_causal_bias, preferred_route, tuned_route
from .xsa import repeated, xsa_project_reference

if TYPE_CHECKING:
    from torch.nn.attention.bias import CausalBias

__all__ = ["attention", "xsa"]


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    *,
    is_causal: bool = False,
    scale: float | None = None,
    route: str = "auto",
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Torch's `scaled_dot_product_attention` on `[B, heads, T, D]`, in memory linear in `T`.

    It is grouped-query when `k` and `v` have fewer heads. The mask is boolean or additive, and
    broadcasts; it may be given along with `is_causal`. It may also be torch's `causal_upper_left`
    or `causal_lower_right`. A fully masked row is zero.

    With `window`, query `i` sees key `j` only if `abs(i - j) < window`; under `causal_lower_right`,
    `i` is counted so that the last query is at the last key. With `softcap`, a score becomes
    `softcap * tanh(score / softcap)` before the mask is added. Each of `sinks` is one more logit in
    its head's softmax, with no value.

    `route` is `"fused"` (our kernel, for head sizes up to 256), `"torch"`, or
    `"auto"`: once tuned, the faster on this device among those whose memory stays linear.
    """
    if is_causal_bias(attn_mask):
        mask = _mask_for_reversed_queries(attn_mask, q, k, is_causal, window)
        rest: dict[str, Any] = {"scale": scale, "route": route, "softcap": softcap, "sinks": sinks}
        if mask is None:
            return attention(q, k, v, is_causal=True, window=window, **rest)
        return attention(q.flip(2), k, v, mask, **rest).flip(2)
    reweighted = softcap is not None or sinks is not None
    route = tuned_route(route, q, k, v, attn_mask, is_causal, window, reweighted)
    return ops().attention(
        q,
        k,
        v,
        attn_mask,
        is_causal=is_causal,
        scale=scale,
        route=route,
        window=window,
        softcap=softcap,
        sinks=sinks,
    )


def auto_takes_kernel(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    is_causal: bool,
    *,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> bool:
    """Whether `"auto"` prefers our kernel to torch's attention, for its speed or its memory."""
    if is_causal_bias(mask):
        mask = _mask_for_reversed_queries(mask, q, k, is_causal, window)
        is_causal = mask is None
    reweighted = softcap is not None or sinks is not None
    return preferred_route(q, k, v, mask, is_causal, window, reweighted) != "torch"


def _mask_for_reversed_queries(
    bias: "CausalBias", q: Tensor, k: Tensor, is_causal: bool, window: int | None = None
) -> Tensor | None:
    """A causal bias as a mask for the queries in reverse order; None if `is_causal` says the same.

    Counted from the last, query i sees key j if i + j < keys. So each row of the mask is the one
    before it, shifted by one, and all are views of one vector.
    """
    if is_causal:
        raise RuntimeError("attention: is_causal must be False if attn_mask is a causal bias")
    queries, keys = bias.seq_len_q, bias.seq_len_kv
    if queries == keys or bias.variant.name == "UPPER_LEFT":
        return None
    if (q.shape[2:3], k.shape[2:3]) != ((queries,), (keys,)):
        raise RuntimeError(
            f"attention: attn_mask is for {queries} queries and {keys} keys, "
            f"but q has shape {tuple(q.shape)} and k {tuple(k.shape)}"
        )
    if window is not None and window < 1:
        raise RuntimeError(f"attention: window must be 1 or more, but is {window}")
    sums = torch.arange(queries + keys, device=q.device)
    seen = sums < keys if window is None else (sums < keys) & (sums >= max(keys - window, 0))
    return seen.as_strided((queries, keys), (1, 1))


def xsa(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    eps: float = 1e-6,
    *,
    is_causal: bool = False,
    scale: float | None = None,
    route: str = "auto",
) -> Tensor:
    """Exclusive self-attention: `xsa_project(attention(q, k, v), v, eps)`.

    On the fused route it is one launch when no gradient is needed.
    """
    route = tuned_route(route, q, k, v, None, is_causal)
    return ops().xsa(q, k, v, eps, is_causal=is_causal, scale=scale, route=route)


def _with_band(
    mask: Tensor | None, q: Tensor, k: Tensor, is_causal: bool, window: int | None
) -> Tensor | None:
    """The mask, with what `is_causal` and the window hide."""
    if not is_causal and window is None:
        return mask
    seen = torch.ones(q.shape[2], k.shape[2], dtype=torch.bool, device=q.device)
    if window is not None:
        seen = seen.tril(window - 1).triu(1 - window)
    if is_causal:
        seen = seen.tril()
    if mask is None:
        return seen
    return mask.where(seen, -math.inf) if mask.is_floating_point() else mask & seen


def attention_reference(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    *,
    is_causal: bool = False,
    scale: float | None = None,
    route: str = "auto",
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    if is_causal_bias(attn_mask):
        mask = _mask_for_reversed_queries(attn_mask, q, k, is_causal, window)
        attn_mask, is_causal, window = (
            (None, True, window) if mask is None else (mask.flip(0), False, None)
        )
    scores = q @ repeated(k, q).mT * (1 / math.sqrt(q.shape[-1]) if scale is None else scale)
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    mask = _with_band(attn_mask, q, k, is_causal, window)
    if mask is not None:
        scores = scores + mask if mask.is_floating_point() else scores.where(mask, -math.inf)
    if sinks is not None:
        column = sinks[:, None, None].to(scores.dtype).expand(*q.shape[:3], 1)
        scores = torch.cat((scores, column), -1)
    if attn_mask is None and window is None:
        weights = scores.softmax(-1)
    else:
        unattended = scores.isneginf().all(-1, keepdim=True)
        weights = scores.masked_fill(unattended, 0).softmax(-1).masked_fill(unattended, 0)
    return (weights if sinks is None else weights[..., :-1]).to(v.dtype) @ repeated(v, q)


def attention_eager(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    *,
    is_causal: bool = False,
    scale: float | None = None,
    route: str = "auto",
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    if window is not None:
        attn_mask, is_causal = _with_band(attn_mask, q, k, is_causal, window), False
    if softcap is not None or sinks is not None:
        return attention_reference(
            q, k, v, attn_mask, is_causal=is_causal, scale=scale, softcap=softcap, sinks=sinks
        )
    # On MPS, torch's attention has reused the `scale` of an earlier call.
    if scale is not None and q.is_mps:
        q, scale = q * (scale * math.sqrt(q.shape[-1])), None
    grouped = q.shape[1] != k.shape[1]
    return F.scaled_dot_product_attention(
        q, k, v, attn_mask, is_causal=is_causal, scale=scale, enable_gqa=grouped
    )


def xsa_reference(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    eps: float = 1e-6,
    *,
    is_causal: bool = False,
    scale: float | None = None,
    route: str = "auto",
) -> Tensor:
    y = attention_reference(q, k, v, is_causal=is_causal, scale=scale)
    return xsa_project_reference(y, v, eps)


def xsa_eager(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    eps: float = 1e-6,
    *,
    is_causal: bool = False,
    scale: float | None = None,
    route: str = "auto",
) -> Tensor:
    return xsa_project_reference(attention_eager(q, k, v, is_causal=is_causal, scale=scale), v, eps)
