"""Attention over a cache whose length is on the device, for a decode step that is replayed.

The cache is `keys` and `values`, each `[B, KH, C, D]`. It is a ring: token `t` of a row lies in
slot `t % C`. `lengths` counts each row's tokens, including the new ones.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .._native import ops
from .attention import attention_eager
from .norm import Rounding, rms_norm_reference
from .rope import qk_norm_rope_reference, qk_norm_rope_terms, rope_reference, rope_terms

__all__ = ["decode_attention", "rope_into_cache"]

# The largest head size that `decode_attention` takes.
WIDEST_HEAD: int = torch.ops.metaltile_host.widest_decode_head()


def rope_into_cache(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cos: Tensor,
    sin: Tensor,
    keys: Tensor,
    values: Tensor,
    lengths: Tensor,
    q_weight: Tensor | None = None,
    k_weight: Tensor | None = None,
    eps: float = 1e-6,
    *,
    weight_offset: float = 0.0,
    rounding: Rounding = "once",
    interleaved: bool = False,
    half_tables: bool = False,
    norm_values: bool = False,
) -> Tensor:
    """`rope`, or with weights `qk_norm_rope`, that returns `q` and writes `k` and `v` to a cache.

    The cache is a ring of `C` slots. `lengths` counts each row's tokens, including the `S` new
    ones, so new token `i` of row `b` goes to slot `(lengths[b] - S + i) % C`. `cos` and `sin` may
    have a batch size of 1. The cache must share no memory with another argument.

    The results have the dtype of `q`, also with float32 tables. With `norm_values`, `v` goes
    through an `rms_norm` that has `eps` and no weight.
    """
    return ops().rope_into_cache(
        q,
        k,
        v,
        cos,
        sin,
        keys,
        values,
        lengths,
        q_weight,
        k_weight,
        eps,
        weight_offset=weight_offset,
        rounding=rounding,
        interleaved=interleaved,
        half_tables=half_tables,
        norm_values=norm_values,
    )


def decode_attention(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    lengths: Tensor,
    starts: Tensor | None = None,
    *,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    """Causal attention of each row's last `S` tokens over a cache, in one or two launches.

    The cache is a ring: token `t` lies in slot `t % C`. Query `i` of row `b` is at position
    `p = lengths[b] - S + i`, and sees the tokens from
    `max(starts[b], lengths[b] - C, p - window + 1, 0)` to `p`. Other slots may hold anything, and
    a query that sees nothing gives zeros. `starts` is the left padding.

    `scale` is `1 / sqrt(D)` by default. With `softcap`, a score becomes
    `softcap * tanh(score / softcap)`. Each of `sinks` is one more logit in its head's softmax, with
    no value. The result is stored as `[B, S, QH, D]`. Each query reads the cache for itself, so a
    prompt is quicker with `attention`.
    """
    return ops().decode_attention(
        q, keys, values, lengths, starts, scale=scale, window=window, softcap=softcap, sinks=sinks
    )


def _positions(lengths: Tensor, tokens: int) -> Tensor:
    """Of each row's last tokens, `[B, tokens]`."""
    return lengths[:, None] + torch.arange(-tokens, 0, device=lengths.device)


def _write(cache: Tensor, new: Tensor, lengths: Tensor) -> None:
    slots = _positions(lengths, new.shape[2]) % cache.shape[2]
    cache.scatter_(2, slots[:, None, :, None].expand_as(new), new)


def _into_cache(
    plain: Callable[..., Sequence[Tensor]], normed: Callable[..., Sequence[Tensor]]
) -> Callable[..., Tensor]:
    def both(
        q: Tensor,
        k: Tensor,
        v: Tensor,
        cos: Tensor,
        sin: Tensor,
        keys: Tensor,
        values: Tensor,
        lengths: Tensor,
        q_weight: Tensor | None = None,
        k_weight: Tensor | None = None,
        eps: float = 1e-6,
        *,
        weight_offset: float = 0.0,
        rounding: Rounding = "once",
        norm_values: bool = False,
        **forms: Any,
    ) -> Tensor:
        if q_weight is None:
            q, k = plain(q, k, cos, sin, out_dtype=q.dtype, **forms)
        else:
            q, k = normed(
                q,
                k,
                q_weight,
                k_weight,
                cos,
                sin,
                eps,
                weight_offset=weight_offset,
                rounding=rounding,
                out_dtype=q.dtype,
                **forms,
            )
        _write(keys, k, lengths)
        _write(values, rms_norm_reference(v, None, eps) if norm_values else v, lengths)
        return q

    return both


rope_into_cache_reference = _into_cache(rope_reference, qk_norm_rope_reference)
rope_into_cache_terms = _into_cache(rope_terms, qk_norm_rope_terms)


def _seen(
    queries: int, capacity: int, lengths: Tensor, starts: Tensor | None, window: int | None
) -> Tensor:
    """Whether each query sees each slot, `[B, 1, queries, capacity]`."""
    last = lengths[:, None] - 1
    tokens = (last - (last - torch.arange(capacity, device=last.device)) % capacity)[:, None]
    behind = _positions(lengths, queries)[..., None] - tokens
    seen = (behind >= 0) & (tokens >= (0 if starts is None else starts.clamp(min=0)[:, None, None]))
    return (seen if window is None else seen & (behind < window))[:, None]


def decode_attention_reference(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    lengths: Tensor,
    starts: Tensor | None = None,
    *,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    seen = _seen(q.shape[2], keys.shape[2], lengths, starts, window)
    sharing = (keys.shape[1], q.shape[1] // keys.shape[1])

    def grouped_product(a: Tensor, b: Tensor) -> Tensor:
        product = a.unflatten(1, sharing).flatten(2, 3) @ b
        return product.reshape(*q.shape[:3], b.shape[3])

    scores = grouped_product(q, keys.mT) * (1 / math.sqrt(q.shape[3]) if scale is None else scale)
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    scores = scores.where(seen, -math.inf)
    if sinks is not None:
        scores = torch.cat((scores, sinks[:, None, None].to(q.dtype).expand(*q.shape[:3], 1)), 3)
    weights = scores.softmax(3)[..., : keys.shape[2]].where(seen, 0)
    return grouped_product(weights, values.where(seen.any(2)[..., None], 0))


def decode_attention_eager(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    lengths: Tensor,
    starts: Tensor | None = None,
    *,
    scale: float | None = None,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    if softcap is not None or sinks is not None:
        return decode_attention_reference(
            q,
            keys,
            values,
            lengths,
            starts,
            scale=scale,
            window=window,
            softcap=softcap,
            sinks=sinks,
        )
    seen = _seen(q.shape[2], keys.shape[2], lengths, starts, window)
    return attention_eager(q, keys, values, seen, scale=scale)
