"""The decoder layer."""

from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from . import decode, specimens
from .attention import Cached
from .families import Family
from .fusion import Arguments, Rivals, decode_setting
from .norms import add_and_norm
from .trial import Disagreement, setting_of

# A norm, and the weights of the block after it, as `decode` gathers them.
Half = tuple[decode.Scale, Any] | None


class Layer(Cached):
    routes: ClassVar = {
        "general": "residual add and norm",
        "attention": "decode: norm, projections and residual of attention",
        "feed_forward": "decode: norm, feed-forward block and residual",
    }

    def __init__(self, module: nn.Module, cls: Any, family: Family) -> None:
        super().__init__(module, cls, family)
        self.second_norm = f"{'pre_feedforward' if family.sandwich else 'post_attention'}_layernorm"

    def call(self, module: Any, given: Arguments) -> Tensor | None:
        x = given.pop("hidden_states", None)
        if type(x) is not Tensor or not self.applies(module, x, given):
            return None
        trials, setting = self.trials, setting_of(x, x.dtype)
        if not trials["general"].passed(setting):
            return None
        first = second = None
        few = decode_setting(module, x, setting)
        if few is not None:
            first = self._first_half(module, x.dtype)
            # The experts' kernels are for a few tokens only.
            if few[-1] or not hasattr(module.mlp, "experts"):
                second = self._second_half(module, x.dtype)
            if first is not None and not (
                module._modules["self_attn"].forward.trials["general"].passed(setting)
                and trials["attention"].passed(few, self)
            ):
                first = None
            if second is not None and not trials["feed_forward"].passed(few, self):
                second = None
        return self._run(module._modules, x, given, first, second)

    def _first_half(self, module: Any, dtype: torch.dtype) -> Half:
        parts = module._modules
        if "self_attn" not in parts:
            return None
        scale = decode.gather_norm(parts["input_layernorm"], self.family, dtype)
        weights = decode.gather_attention(parts["self_attn"], dtype)
        return None if scale is None or weights is None else (scale, weights)

    def _second_half(self, module: Any, dtype: torch.dtype) -> Half:
        parts = module._modules
        scale = decode.gather_norm(parts[self.second_norm], self.family, dtype)
        weights = decode.gather_feed_forward(parts["mlp"], dtype)
        return None if scale is None or weights is None else (scale, weights)

    def _run(self, parts: Any, x: Tensor, given: Arguments, first: Half, second: Half) -> Tensor:
        sandwich = self.family.sandwich
        # `branch` is what has yet to be added to `x`.
        branch: Any = None
        if first is None:
            branch = self._mix(parts, parts["input_layernorm"](x), given)
        else:
            scale, h = decode.with_norm(parts["input_layernorm"], first[0], x)
            if sandwich:
                branch = decode.attention(first[1], scale, h, None, given)
            else:
                x = decode.attention(first[1], scale, h, x, given)
        if sandwich:
            branch = parts["post_attention_layernorm"](branch)

        norm = parts[self.second_norm]
        if second is not None:
            x = x if branch is None else x + branch
            scale, h = decode.with_norm(norm, second[0], x)
            if not sandwich:
                return decode.feed_forward(second[1], scale, h, x)
            branch = decode.feed_forward(second[1], scale, h, None)
        else:
            if branch is None:
                branch = norm(x)
            else:
                x, branch = add_and_norm(norm, self.family, x, branch)
            branch = parts["mlp"](branch)
        return x + (parts["post_feedforward_layernorm"](branch) if sandwich else branch)

    def _mix(self, parts: Any, x: Tensor, given: Arguments) -> Tensor:
        if "self_attn" in parts:
            mask = given.pop("attention_mask", None)
            return parts["self_attn"](hidden_states=x, attention_mask=mask, **given)[0]
        given.pop("position_embeddings")
        given.pop("position_ids", None)
        cache = given.pop(self.cache_name, None)
        given["cache" if self.cache_name == "cache" else "cache_params"] = cache
        return parts["linear_attn"](hidden_states=x, **given)

    def variant(self, module: Any) -> str:
        linear, sparse = hasattr(module, "linear_attn"), hasattr(module.mlp, "experts")
        return ", ".join(["linear attention"] * linear + ["experts"] * sparse)

    def blueprint(self, module: Any) -> tuple[Any, ...]:
        mixer = module.linear_attn if hasattr(module, "linear_attn") else module.self_attn
        return specimens.small_config(module), mixer.layer_idx

    @classmethod
    def specimen(cls, original: Any, blueprint: tuple[Any, ...]) -> nn.Module:
        layer = original(*blueprint)
        if hasattr(layer, "linear_attn"):
            layer.linear_attn = specimens.LinearAttention()
        return layer

    def example(self, module: Any, draw: specimens.Draw) -> tuple[Tensor, Arguments]:
        head_dim = module.self_attn.head_dim if hasattr(module, "self_attn") else 8
        return draw.hidden(len(module.input_layernorm.weight)), self.arguments(draw, head_dim)

    def ours(self, module: Any, x: Tensor, given: Arguments, route: str) -> Tensor:
        first = self._first_half(module, x.dtype) if route == "attention" else None
        second = self._second_half(module, x.dtype) if route == "feed_forward" else None
        if route != "general" and first is None and second is None:
            raise Disagreement("a new layer of this class is built of other modules")
        return self._run(module._modules, x, given, first, second)

    def rivals(self, module: Any, draw: specimens.Draw, route: str) -> Rivals:
        parts = module._modules
        if route == "attention":
            x, given = self.example(module, draw)
            del given[self.cache_name]
            half: Any = self._first_half(module, x.dtype)
            return {
                "ours": lambda: decode.attention(half[1], half[0], x, x, dict(given)),
                "torch": lambda: x + self._mix(parts, parts["input_layernorm"](x), dict(given)),
            }
        x = draw.hidden(len(parts[self.second_norm].weight))
        half = self._second_half(module, x.dtype)
        return {
            "ours": lambda: decode.feed_forward(half[1], half[0], x, x),
            "torch": lambda: x + parts["mlp"](parts[self.second_norm](x)),
        }
