"""Runs an attention block on the fused ops."""

from typing import cast

from torch import Tensor, nn

from ...generation.cache import KeyValueLayer, StepCache
from ...generation.request import CACHE_NAMES
from ...ops.attention import attention, auto_takes_kernel
from ...ops.decode import WIDEST_HEAD, decode_attention, rope_into_cache
from ...ops.gate import sigmoid_mul
from ...ops.rope import qk_norm_rope, rope
from ..admit import specimens
from ..admit.specimens import Arguments
from ..read import attention as read
from ..read.blocks import Heads
from ..read.code import Code
from .adapters import project
from .route import Route, part

# Keywords with which an attention function computes something else than plain attention.
_EXTRAS = ("softcap", "position_bias", "s_aux")


def is_usual_call(cache_name: str, x: Tensor, given: Arguments) -> bool:
    """Whether the call has 3-D input and position embeddings, and names its cache as expected."""
    rotation = given.get("position_embeddings")
    return (
        x.dim() == 3
        and CACHE_NAMES[1 if cache_name == CACHE_NAMES[0] else 0] not in given
        and rotation is not None
        and rotation[0].dim() == 3
    )


def between_projections(
    module: nn.Module, block: Heads, q: Tensor, k: Tensor, v: Tensor, given: Arguments
) -> tuple[Tensor, Tensor | None]:
    """From the results of q_proj, k_proj and v_proj to the input of o_proj. Uses up `given`."""
    B, T, _ = q.shape
    D = block.head_dim
    gate = None
    if block.architecture.output_gate:
        q, gate = q.view(B, T, -1, 2 * D).chunk(2, -1)
        q = q.transpose(1, 2)
    else:
        q = _heads(q, B, T, D)
    cos, sin = given.pop("position_embeddings")
    k, v = _heads(k, B, T, D), _heads(v, B, T, D)
    mask, cache = given.pop("attention_mask", None), given.pop(block.cache_name, None)
    attending = cast(read.AttentionModule, module)
    if type(cache) is StepCache and _suits_step(attending, block, cache, q, cos, given):
        y, weights = _attend_in_step(block, cache.layers[block.layer_idx], q, k, v, cos, sin), None
    else:
        q, k = _rotate(module, block, q, k, cos, sin)
        if cache is not None and block.cache_takes_kwargs:
            k, v = cache.update(k, v, block.layer_idx, kwargs=given)
        elif cache is not None:
            k, v = cache.update(k, v, block.layer_idx)
        y, weights = _attend(attending, block, q, k, v, mask, given)
    if gate is not None:
        y = sigmoid_mul(y.reshape(gate.shape), gate)
    return y.reshape(B, T, -1), weights


def _heads(x: Tensor, B: int, T: int, D: int) -> Tensor:
    return x.view(B, -1, 1, D) if T == 1 else x.view(B, T, -1, D).transpose(1, 2)


def _suits_step(
    module: read.AttentionModule,
    block: Heads,
    cache: StepCache,
    q: Tensor,
    cos: Tensor,
    kwargs: Arguments,
) -> bool:
    """Whether the cache's own length, padding and window can stand in for the model's mask."""
    layer = cache.layers[block.layer_idx]
    return (
        type(layer) is KeyValueLayer
        and layer.as_configured
        and q.dtype == cos.dtype == layer.keys.dtype == layer.values.dtype
        and block.head_dim <= WIDEST_HEAD
        and (block.norms is not None or not block.normed)
        and not (module.training and module.attention_dropout)
        and all(kwargs.get(name) is None for name in _EXTRAS)
        and read.is_own(block, "sdpa", "eager")
    )


def _attend_in_step(
    block: Heads, layer: KeyValueLayer, q: Tensor, k: Tensor, v: Tensor, cos: Tensor, sin: Tensor
) -> Tensor:
    stored = layer.keys, layer.values, layer.position.lengths
    if block.norms is None:
        q = rope_into_cache(q, k, v, cos, sin, *stored)
    else:
        (q_weight, eps, offset, rounding), k_norm = block.norms
        weights = q_weight, k_norm.weight
        q = rope_into_cache(
            q, k, v, cos, sin, *stored, *weights, eps, weight_offset=offset, rounding=rounding
        )
    y = decode_attention(
        q, *stored, layer.position.starts, scale=block.scaling, window=layer.window
    )
    return y.transpose(1, 2)


def _rotate(
    module: nn.Module, block: Heads, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor
) -> tuple[Tensor, Tensor]:
    if not block.normed:
        return rope(q, k, cos, sin)
    if block.norms is not None:
        (q_weight, eps, offset, rounding), k_norm = block.norms
        return qk_norm_rope(
            q, k, q_weight, k_norm.weight, cos, sin, eps, weight_offset=offset, rounding=rounding
        )
    # A hook sees the layout that the original gives its norms.
    for_q, for_k = part(module, "q_norm"), part(module, "k_norm")
    if block.architecture.norms_heads_first:
        return rope(for_q(q), for_k(k), cos, sin)
    q, k = for_q(q.transpose(1, 2)), for_k(k.transpose(1, 2))
    return rope(q.transpose(1, 2), k.transpose(1, 2), cos, sin)


def _attend(
    module: read.AttentionModule,
    block: Heads,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    kwargs: Arguments,
) -> tuple[Tensor, Tensor | None]:
    """From `[B, heads, T, D]` to `[B, T, heads, D]`, and the weights if there are any."""
    dropout = module.attention_dropout if module.training else 0.0
    if q.shape[2] > 1 and block.implementation == "sdpa" and not dropout:
        # As in transformers' SDPA, a mask already holds causality, padding and any window.
        asked = kwargs.get("is_causal")
        causal = mask is None and bool(module.is_causal if asked is None else asked)
        if (
            auto_takes_kernel(q, k, v, mask, causal)
            and all(kwargs.get(name) is None for name in _EXTRAS)
            and read.is_own(block, "sdpa")
        ):
            y = attention(q, k, v, mask, is_causal=causal, scale=block.scaling)
            return y.transpose(1, 2), None
    window = block.architecture.window
    if window is not None:
        owner = module if window == "module" else module.config
        kwargs = {"sliding_window": getattr(owner, "sliding_window", None), **kwargs}
    return block.function(module, q, k, v, mask, dropout=dropout, scaling=block.scaling, **kwargs)


class AttentionRoute(Route[Heads]):
    fuses = "RoPE, with any QK-norm and output gate"
    specimen = specimens.Attention()

    def read(self, module: nn.Module, code: Code) -> Heads:
        return read.heads(module, code, "it")

    def suits(self, module: nn.Module, block: Heads, x: Tensor, given: Arguments) -> bool:
        return is_usual_call(block.cache_name, x, given)

    def run(
        self, module: nn.Module, block: Heads, x: Tensor, given: Arguments
    ) -> tuple[Tensor, Tensor | None]:
        # The projections are passed directly, so that q and k are freed once rotated.
        y, weights = between_projections(
            module,
            block,
            project(module, "q_proj", x),
            project(module, "k_proj", x),
            project(module, "v_proj", x),
            given,
        )
        return project(module, "o_proj", y.contiguous()), weights
