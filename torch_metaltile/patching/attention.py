"""The attention block."""

import inspect
import sys
from typing import Any, ClassVar

from torch import Tensor, nn
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from ..ops.attention import attention
from ..ops.gate import sigmoid_mul
from ..ops.rope import qk_norm_rope, rope
from ..tuning.choices import fits_kernel, tuned_route
from . import specimens
from .families import Family
from .fusion import Arguments, Fusion
from .norms import norm_weight
from .trial import Disagreement

CACHE_NAMES = ("cache", "past_key_values")
_KNOWN = {"hidden_states", "position_embeddings", "attention_mask", "position_ids", "use_cache"}


class Cached(Fusion):
    """For a block that is given the key-value cache, under either of its names."""

    def __init__(self, module: nn.Module, cls: Any, family: Family) -> None:
        super().__init__(module, cls, family)
        names = CACHE_NAMES if CACHE_NAMES[0] in self.names else CACHE_NAMES[::-1]
        self.cache_name, self.other_cache_name = names

    def applies(self, module: Any, x: Tensor, given: Arguments) -> bool:
        return (
            x.dim() == 3
            and self.other_cache_name not in given
            and given.get("position_embeddings") is not None
        )

    def arguments(self, draw: specimens.Draw, head_dim: int) -> Arguments:
        if set(self.names) - _KNOWN != {self.cache_name}:
            raise Disagreement(f"its forward takes other arguments than expected: {self.names}")
        # The families with an output gate rotate only a part of each head.
        rotated = head_dim // 4 * 2 if self.family.output_gate else head_dim
        return {
            "position_embeddings": draw.rotation(rotated),
            "attention_mask": None,
            self.cache_name: specimens.Cache(draw),
        }


class Attention(Cached):
    routes: ClassVar = {"general": "RoPE, with any QK-norm and output gate"}

    def __init__(self, module: nn.Module, cls: Any, family: Family) -> None:
        super().__init__(module, cls, family)
        self.eager = sys.modules[cls.__module__].eager_attention_forward
        # Newer releases call `cache.update(..., kwargs=kwargs)`. The trial checks this guess.
        self.cache_takes_kwargs = ("kwargs",) in inspect.unwrap(cls.forward).__code__.co_consts

    def attend(
        self, module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, kwargs: Arguments
    ) -> tuple[Tensor, Tensor | None]:
        """From `[B, heads, T, D]` to `[B, T, heads, D]`, and the weights if there are any."""
        config, window = module.config, self.family.window
        if window is not None:
            owner = module if window == "module" else config
            kwargs = {"sliding_window": getattr(owner, "sliding_window", None), **kwargs}
        function = ALL_ATTENTION_FUNCTIONS.get_interface(config._attn_implementation, self.eager)
        dropout = module.attention_dropout if module.training else 0.0
        if function is sdpa_attention_forward and not dropout and _ours_wins(q, k, v, mask, kwargs):
            # As in transformers' SDPA, a mask already holds causality, padding and any window.
            causal = (
                mask is None
                and q.shape[2] > 1
                and kwargs.get("is_causal", module.is_causal) is not False
            )
            y = attention(q, k, v, mask, is_causal=causal, scale=module.scaling)
            return y.transpose(1, 2), None
        return function(module, q, k, v, mask, dropout=dropout, scaling=module.scaling, **kwargs)

    def between_projections(
        self, module: Any, q: Tensor, k: Tensor, v: Tensor, given: Arguments
    ) -> tuple[Tensor, Tensor | None]:
        """From the results of q_proj, k_proj and v_proj to the input of o_proj. Uses up `given`."""
        B, T, _ = q.shape
        D = module.head_dim
        gate = None
        if self.family.output_gate:
            q, gate = q.view(B, T, -1, 2 * D).chunk(2, -1)
            q = q.transpose(1, 2)
        else:
            q = _heads(q, B, T, D)
        cos, sin = given.pop("position_embeddings")
        q, k = self._rotate(module, q, _heads(k, B, T, D), cos, sin)
        v = _heads(v, B, T, D)
        mask, cache = given.pop("attention_mask", None), given.pop(self.cache_name, None)
        if cache is not None and self.cache_takes_kwargs:
            k, v = cache.update(k, v, module.layer_idx, kwargs=given)
        elif cache is not None:
            k, v = cache.update(k, v, module.layer_idx)
        y, weights = self.attend(module, q, k, v, mask, given)
        if gate is not None:
            y = sigmoid_mul(y.reshape(gate.shape), gate)
        return y.reshape(B, T, -1), weights

    def _rotate(
        self, module: Any, q: Tensor, k: Tensor, cos: Tensor, sin: Tensor
    ) -> tuple[Tensor, Tensor]:
        family = self.family
        if not family.qk_norm:
            return rope(q, k, cos, sin)
        q_norm, k_norm = module._modules["q_norm"], module._modules["k_norm"]
        q_weight, k_weight = norm_weight(q_norm, family), norm_weight(k_norm, family)
        if q_weight is not None and k_weight is not None:
            eps = getattr(q_norm, family.eps_name)
            if eps == getattr(k_norm, family.eps_name):
                offset, rounding = family.weight_offset, family.rounding
                return qk_norm_rope(
                    q, k, q_weight, k_weight, cos, sin, eps, weight_offset=offset, rounding=rounding
                )
        # A hook sees the layout that the original gives its norms: heads first only in Gemma.
        if family.sandwich:
            return rope(q_norm(q), k_norm(k), cos, sin)
        q, k = q_norm(q.transpose(1, 2)), k_norm(k.transpose(1, 2))
        return rope(q.transpose(1, 2), k.transpose(1, 2), cos, sin)

    def fused(self, module: Any, x: Tensor, given: Arguments) -> tuple[Tensor, Tensor | None]:
        parts = module._modules
        y, weights = self.between_projections(
            module, parts["q_proj"](x), parts["k_proj"](x), parts["v_proj"](x), given
        )
        return parts["o_proj"](y.contiguous()), weights

    def blueprint(self, module: Any) -> tuple[Any, ...]:
        return specimens.small_config(module), module.layer_idx

    def example(self, module: Any, draw: specimens.Draw) -> tuple[Tensor, Arguments]:
        return draw.hidden(module.config.hidden_size), self.arguments(draw, module.head_dim)


def _ours_wins(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, kwargs: Arguments) -> bool:
    """Whether `attention` would take its own kernel, and nothing else is asked of it."""
    if q.shape[2] == 1 or not fits_kernel(q.shape[3]):
        return False
    if any(kwargs.get(name) is not None for name in ("softcap", "position_bias", "s_aux")):
        return False
    route = tuned_route("auto", q, k, v, mask, mask is None)
    if route != "auto":
        return route != "torch"
    return q.is_mps and (q.requires_grad or k.requires_grad or v.requires_grad)


def _heads(x: Tensor, B: int, T: int, D: int) -> Tensor:
    return x.view(B, -1, 1, D) if T == 1 else x.view(B, T, -1, D).transpose(1, 2)
