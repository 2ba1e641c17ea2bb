"""Torch's attention, under its own name and signature."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..tuning.choices import is_causal_bias
from . import FLOATS, suits_our_ops
from .attention import attention, auto_takes_kernel

__all__ = ["scaled_dot_product_attention"]


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """A drop-in for torch's function of this name, for every call that it takes.

    It runs our kernel where `attention`'s `"auto"` would. Torch gets the rest: dropout, float64,
    nested tensors, values of another width than the keys, `torch.func`, and any call while
    `sdpa_kernel` has turned flash attention off.
    """
    heads = as_heads(query, key, value, attn_mask, dropout_p, is_causal, enable_gqa)
    # On MPS our torch route is the better too: it avoids the faults of torch's own.
    if heads and (query.is_mps or auto_takes_kernel(*heads, is_causal)):
        y = attention(*heads, is_causal=is_causal, scale=scale)
        dims = max(query.dim(), key.dim())
        return y.unflatten(0, query.shape[:-3]) if dims > 4 else y.flatten(0, 4 - dims)
    return F.scaled_dot_product_attention(
        query, key, value, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
    )


def as_heads(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    dropout_p: float,
    is_causal: bool,
    enable_gqa: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor | None] | None:
    """The tensors as `attention` takes them, or None if it would not do just what torch does."""
    if dropout_p != 0 or (is_causal and mask is not None):
        return None
    if not all(isinstance(t, Tensor) and suits_our_ops(t) and t.dim() >= 2 for t in (q, k, v)):
        return None
    if not (torch.compiler.is_compiling() or torch.backends.cuda.flash_sdp_enabled()):
        return None
    one_dtype = q.dtype == k.dtype == v.dtype or torch.is_autocast_enabled(q.device.type)
    if not (one_dtype and q.device == k.device == v.device and q.numel() and k.numel()):
        return None
    if k.shape != v.shape or q.shape[-1] != k.shape[-1]:
        return None
    dims = max(q.dim(), k.dim())
    if enable_gqa and min(q.dim(), k.dim()) < 3:
        return None
    if dims > 4:
        if q.shape[:-3] != k.shape[:-3] or (mask is not None and mask.dim() > 3):
            return None
        q, k, v = q.flatten(0, -4), k.flatten(0, -4), v.flatten(0, -4)
    elif min(q.dim(), k.dim()) < 4:
        q, k, v = _with_four_dims(q), _with_four_dims(k), _with_four_dims(v)
    if q.shape[1] % k.shape[1] if enable_gqa else k.shape[1] not in (1, q.shape[1]):
        return None
    if q.shape[0] != k.shape[0]:
        if 1 not in (q.shape[0], k.shape[0]):
            return None
        batch = (max(q.shape[0], k.shape[0]), -1, -1, -1)
        q, k, v = q.expand(batch), k.expand(batch), v.expand(batch)
    return (q, k, v, mask) if mask is None or _fits(mask, q, k, dims) else None


def _with_four_dims(x: Tensor) -> Tensor:
    return x[(None,) * (4 - x.dim())]


def _fits(mask: Tensor, q: Tensor, k: Tensor, dims: int) -> bool:
    if is_causal_bias(mask):
        return (mask.seq_len_q, mask.seq_len_kv) == (q.shape[2], k.shape[2])
    any_float = torch.is_autocast_enabled(q.device.type)
    dtypes = (torch.bool, *FLOATS) if any_float else (torch.bool, torch.float32, q.dtype)
    if not (isinstance(mask, Tensor) and suits_our_ops(mask, dtypes) and mask.device == q.device):
        return False
    scores = (*q.shape[:3], k.shape[2])[-mask.dim() :]
    return 2 <= mask.dim() <= dims and all(
        size == 1 or size == full for size, full in zip(mask.shape, scores, strict=True)
    )
