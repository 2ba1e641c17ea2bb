"""Shortcuts for the cache's update and for the function of transformers' attention interface."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ...generation.cache import KeyValueLayer, StepCache
from ...ops.attention import attention, auto_takes_kernel
from ...ops.decode import WIDEST_HEAD, decode_attention, rope_into_cache
from ..admit.specimens import Arguments
from ..read.code import author_of, code_of
from ..read.copies import eager_obeys
from ..tracing import run_while_tracing
from .program import Context
from .rotation import Rotate, prepared

_SDPA = "transformers.integrations.sdpa_attention"
# Keywords with which an attention function may compute something else than plain attention.
_EXTRAS = ("softcap", "position_bias", "s_aux")


def into_cache(
    module: nn.Module,
    context: Context,
    how: Rotate | None,
    cache: object,
    index: int,
    v: Tensor,
    tables: tuple[Tensor, ...],
    *heads: Tensor,
) -> tuple[Tensor, ...] | None:
    """Any rotation of q and k, and the update of a replayed step's cache. Any q comes first."""
    layer = cache.layers[index] if type(cache) is StepCache else None
    if type(layer) is not KeyValueLayer or v.dim() != 4 or v.shape[2] != 1:
        return None
    ready = None if how is None else prepared(module, how, *tables, heads)  # type: ignore[call-arg,arg-type]
    if how is not None and (ready is None or ready.dtype != v.dtype):
        return None
    k = heads[-1] if ready is None else ready.k
    if k.shape != v.shape or not k.dtype == v.dtype == layer.keys.dtype == layer.values.dtype:
        return None
    stored = layer.keys, layer.values, layer.position.lengths
    if ready is None:
        none = v.new_empty(1, 1, 0)
        rope_into_cache(k[:, :0], k, v, none, none, *stored)
        return (stored[:2],)  # type: ignore[return-value]
    options: dict[str, Any] = {"interleaved": ready.interleaved, "half_tables": ready.half_tables}
    if ready.norms is not None:
        (q_weight, eps, offset, rounding), k_norm = ready.norms
        if q_weight is None:
            return None
        options |= {"q_weight": q_weight, "k_weight": k_norm.weight, "eps": eps}
        options |= {"weight_offset": offset, "rounding": rounding}
    q = rope_into_cache(ready.q, k, v, ready.cos, ready.sin, *stored, **options)
    return q, stored[:2]  # type: ignore[return-value]


@run_while_tracing
def _is_sdpa(function: Callable[..., object]) -> bool:
    return author_of(function) == _SDPA


def _obeyed(function: Callable[..., object], kwargs: Arguments) -> Arguments | None:
    """The options of our ops that give what the function does. None if none do."""
    is_plain = _is_sdpa(function) and code_of(function).refusal is None
    obeys = () if is_plain else eager_obeys(function)
    if obeys is None or kwargs.get("dropout"):
        return None
    if any(kwargs.get(name) is not None for name in _EXTRAS if name not in obeys):
        return None
    return {
        "scale": kwargs.get("scaling"),
        "softcap": kwargs.get("softcap"),
        "sinks": kwargs.get("s_aux"),
    }


def attend(
    module: nn.Module,
    context: Context,
    function: Callable[..., object],
    cache: object,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    kwargs: Arguments,
) -> tuple[tuple[Tensor, None]] | None:
    """From `[B, heads, T, D]` to `[B, T, heads, D]`, without the weights.

    `cache` is None unless the mask is the one that the module was given.
    """
    if type(cache) is StepCache:
        layers = [layer for layer in cache.key_layers if layer.keys is k and layer.values is v]
        y = _in_step(cache, layers[0], function, q, kwargs) if layers else None
        return None if y is None else ((y.transpose(1, 2), None),)
    is_sdpa = _is_sdpa(function)
    if q.dim() != 4 or (q.shape[2] == 1 if is_sdpa else context.wants_weights):
        return None
    options = _obeyed(function, kwargs)
    # Under autocast the op converts them, as torch's does.
    is_autocast = torch.is_autocast_enabled(q.device.type)
    if options is None or k.shape != v.shape or not (q.dtype == k.dtype == v.dtype or is_autocast):
        return None
    softcap, sinks = options["softcap"], options["sinks"]
    if not is_sdpa and softcap is None and sinks is None:
        return None  # the user has asked for eager attention, and could have had SDPA
    # A mask already holds causality, padding and any window.
    asked = kwargs.get("is_causal")
    causal = (
        is_sdpa
        and mask is None
        and bool(getattr(module, "is_causal", True) if asked is None else asked)
    )
    window = None
    may_gain = not is_sdpa or (kwargs.get("sliding_window") or q.shape[2]) < q.shape[2]
    if mask is not None and may_gain and q.shape[2] == k.shape[2] > 1 and _may_read(mask):
        causal, window, mask = _simplified(mask, kwargs.get("sliding_window"))
    if is_sdpa and not auto_takes_kernel(q, k, v, mask, causal, window=window):
        return None
    if not is_sdpa and is_autocast:
        # Autocast would round the mask's least number to -inf, which eager attention does not.
        q, k, v = (x.to(torch.get_autocast_dtype(q.device.type)) for x in (q, k, v))
        with torch.autocast(q.device.type, enabled=False):
            y = attention(q, k, v, mask, is_causal=causal, window=window, **options)
    else:
        y = attention(q, k, v, mask, is_causal=causal, window=window, **options)
    return ((y.transpose(1, 2), None),)


def _may_read(mask: Tensor) -> bool:
    """Not while the call is compiled, recorded or captured."""
    if torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack():
        return False
    return not (mask.is_cuda and torch.cuda.is_current_stream_capturing())


def _simplified(mask: Tensor, window: int | None) -> tuple[bool, int | None, Tensor | None]:
    """`is_causal`, `window` and a mask that mean the same, so that the kernel can skip tiles.

    Finding them waits for the device, so the layers that share a mask share them too.
    """
    if mask.is_inference():  # nothing would show a change to it
        found, key = {}, (window, 0)
    else:
        found, key = mask.__dict__.setdefault("_metaltile_reach", {}), (window, mask._version)
    if key not in found and not mask.requires_grad and mask.shape[-2] == mask.shape[-1]:
        is_bool = mask.dtype == torch.bool
        seen = mask if is_bool else mask > torch.finfo(mask.dtype).min
        band = torch.ones(mask.shape[-2:], dtype=torch.bool, device=mask.device).tril_()
        band = band.triu_(1 - window) if window else band
        # A query that sees nothing, as padding does, attends evenly to all under eager attention.
        is_within = (seen <= band).all() & seen.any(-1).all()
        is_whole = ((mask if is_bool else mask == 0) == band).all()
        found[key] = torch.stack((is_within, is_whole)).tolist()
    is_within, is_whole = found.get(key, (False, False))
    return (True, window, None if is_whole else mask) if is_within else (False, None, mask)


def _in_step(
    cache: StepCache,
    layer: KeyValueLayer,
    function: Callable[..., object],
    q: Tensor,
    kwargs: Arguments,
) -> Tensor | None:
    """The cache's own length, padding and window stand in for the model's mask."""
    options = _obeyed(function, kwargs)
    keys, values, position = layer.keys, layer.values, layer.position
    if (
        options is None
        or not (cache.knows_masks and layer.as_configured)
        or kwargs.get("sliding_window", layer.window) != layer.window
        or not q.dtype == keys.dtype == values.dtype
        or (keys.shape, q.shape[2]) != (values.shape, 1)
        or q.shape[3] > WIDEST_HEAD
    ):
        layer.used_by_torch = True
        return None
    return decode_attention(
        q, keys, values, position.lengths, position.starts, window=layer.window, **options
    )
