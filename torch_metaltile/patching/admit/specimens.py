"""Specimens: small modules like the model's own, on which a fusion is compared with the original.

For each kind of module, a class says how to build its specimen and how to call it.
"""

import copy
import inspect
from collections import OrderedDict
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from ..read.code import Code
from ..read.modules import has_experts
from .draw import ROUTER_SCORES, Draw

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

# The arguments of a forward, by name.
Arguments = dict[str, Any]

VOCAB = 256
WIDTH = 64
_SMALL = {
    "vocab_size": VOCAB,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "intermediate_size": WIDTH,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 96,
    "num_experts": len(ROUTER_SCORES),
    "num_experts_per_tok": 2,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}


class Specimen:
    def variant(self, module: nn.Module) -> str:
        """What sets this module apart within its class. Equal variants share one comparison."""
        return ""

    def build(self, real: nn.Module, code: Code) -> nn.Module:
        """A small module of the unpatched class, with the real one's hidden size and head size."""
        return with_scalars_of(real, code.stock(small_config(real)))

    def example(self, module: nn.Module, code: Code, draw: Draw) -> tuple[Tensor, Arguments]:
        """The first argument of a call, and the others."""
        return draw.hidden(config_of(module).hidden_size), {}


class Norm(Specimen):
    def variant(self, module: nn.Module) -> str:
        return f"{_width(module)} wide"

    def build(self, real: nn.Module, code: Code) -> nn.Module:
        # An epsilon that is large enough to show in the result.
        return code.stock(_width(real), 0.25)

    def example(self, module: nn.Module, code: Code, draw: Draw) -> tuple[Tensor, Arguments]:
        x = draw.hidden(_width(module))
        return x, {name: draw.hidden(_width(module)) for name in code.parameters[1:]}


class TorchNorm(Specimen):
    def variant(self, module: nn.Module) -> str:
        assert isinstance(module, nn.RMSNorm)
        shape = " x ".join([str(size) for size in module.normalized_shape]) or "1"
        return f"{shape} wide" + ("" if module.elementwise_affine else ", no weight")

    def build(self, real: nn.Module, code: Code) -> nn.Module:
        return code.stock(real.normalized_shape, real.eps, real.elementwise_affine)

    def example(self, module: nn.Module, code: Code, draw: Draw) -> tuple[Tensor, Arguments]:
        assert isinstance(module, nn.RMSNorm)
        return draw.hidden(*module.normalized_shape), {}


class MLP(Specimen):
    def build(self, real: nn.Module, code: Code) -> nn.Module:
        takes_width = len(inspect.signature(code.stock).parameters) > 1
        return code.stock(small_config(real), *[WIDTH] * takes_width)


class Experts(Specimen):
    def build(self, real: nn.Module, code: Code) -> nn.Module:
        return code.stock(small_config(real, experts="grouped_mm"))

    def example(self, module: nn.Module, code: Code, draw: Draw) -> tuple[Tensor, Arguments]:
        return draw.input(draw.normal(10, config_of(module).hidden_size)), {
            "top_k_index": draw.ids(len(ROUTER_SCORES), 10, 2),
            "top_k_weights": draw.input(draw.normal(10, 2)),
        }


class Adapter(Specimen):
    def build(self, real: nn.Module, code: Code) -> nn.Module:
        import peft  # the real module's adapters are from there

        # The width has room for a group of any size.
        module = nn.Sequential(OrderedDict(projection=nn.Linear(2 * WIDTH, 48, bias=False)))
        config = peft.LoraConfig(r=8, lora_alpha=12, target_modules=["projection"])
        return peft.inject_adapter_in_model(config, module)

    def example(self, module: nn.Module, code: Code, draw: Draw) -> tuple[Tensor, Arguments]:
        return draw.hidden(2 * WIDTH), {}


class Rotary(Specimen):
    def build(self, real: nn.Module, code: Code) -> nn.Module:
        with torch.device("cpu"):  # its frequencies are not drawn
            return code.stock(real.config)

    def example(self, module: nn.Module, code: Code, draw: Draw) -> tuple[Tensor, Arguments]:
        ids = draw.ids(4096, 10, 1)
        given: Arguments = {
            "position_ids": ids.expand(3, -1, -1) if hasattr(module, "mrope_section") else ids
        }
        if isinstance(module.rope_type, dict):
            given["layer_type"] = next(iter(module.rope_type))
        return draw.normal(1), given


class Attention(Specimen):
    def build(self, real: nn.Module, code: Code) -> nn.Module:
        layer_idx = next(m.layer_idx for m in real.modules() if hasattr(m, "layer_idx"))
        return with_scalars_of(real, code.stock(small_config(real), layer_idx))

    def example(self, module: nn.Module, code: Code, draw: Draw) -> tuple[Tensor, Arguments]:
        assert code.architecture is not None
        config = config_of(module)
        head_dim = _head_dim(config)
        rotated = head_dim // 4 * 2 if code.architecture.partial_rotary else head_dim
        cache = "cache" if "cache" in code.parameters else "past_key_values"
        return draw.hidden(config.hidden_size), {
            "position_embeddings": draw.rotation(rotated),
            "attention_mask": None,
            cache: Cache(draw),
        }


class Layer(Attention):
    def variant(self, module: nn.Module) -> str:
        sparse = has_experts(module)
        if "linear_attn" in module._modules:
            return "linear attention, experts" if sparse else "linear attention"
        return "experts" if sparse else ""

    def example(self, module: nn.Module, code: Code, draw: Draw) -> tuple[Tensor, Arguments]:
        x, given = super().example(module, code, draw)
        if (net := module._modules.get("linear_attn")) is not None:
            given["cache" if "cache" in given else "past_key_values"] = _recurrent_cache(net, draw)
        return x, given


class DeltaNet(Specimen):
    def build(self, real: nn.Module, code: Code) -> nn.Module:
        net: Any = real
        config = SimpleNamespace(
            hidden_size=net.hidden_size,
            linear_num_key_heads=2,
            linear_num_value_heads=4,
            linear_key_head_dim=net.head_k_dim,
            linear_value_head_dim=net.head_v_dim,
            linear_conv_kernel_dim=net.conv_kernel_size,
            hidden_act=net.activation,
            rms_norm_eps=0.25,
            layer_types=["linear_attention"],
        )
        return code.stock(config, 0)

    def example(self, module: nn.Module, code: Code, draw: Draw) -> tuple[Tensor, Arguments]:
        x = draw.hidden(module.hidden_size)  # type: ignore[arg-type]
        mask = (
            torch.arange(x.shape[1], device=x.device)
            >= torch.arange(len(x), device=x.device)[:, None]
        )
        given = {code.parameters[1]: _recurrent_cache(module, draw)}
        return x, given | {"attention_mask": mask if x.shape[1] > 1 else None}


def _recurrent_cache(net: Any, draw: Draw) -> object:
    """Without gradients, a cache with earlier tokens. The trial compares its states afterwards."""
    from transformers.cache_utils import Cache, LinearAttentionLayer

    if torch.is_grad_enabled():
        return None
    layer, batch = LinearAttentionLayer(), draw.shape[0]
    window = draw.normal(batch, net.conv_dim, net.conv_kernel_size)
    layer.update_conv_state(window.to(draw.setting.autocast or window.dtype))
    state = draw.normal(batch, net.num_v_heads, net.head_k_dim, net.head_v_dim).float()
    draw.calls += [layer.conv_states[0], layer.update_recurrent_state(state)]
    return Cache(layers=[layer] * (net.layer_idx + 1))


class Cache:
    """Stands in for a key-value cache, and notes how it is called."""

    def __init__(self, draw: Draw) -> None:
        self.calls = draw.calls

    def update(
        self, key: Tensor, value: Tensor, *args: object, **kwargs: object
    ) -> tuple[Tensor, ...]:
        self.calls.append([key, value, *args, *sorted(kwargs)])
        return tuple(torch.cat((x, x.flip(-1)), -2) for x in (key, value))


def _width(norm: nn.Module) -> int:
    return norm.weight.size(0)  # type: ignore[operator]


def _head_dim(config: "PreTrainedConfig") -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def config_of(module: nn.Module) -> "PreTrainedConfig":
    return next(m.config for m in module.modules() if hasattr(m, "config"))


def small_config(module: nn.Module, experts: str = "eager") -> "PreTrainedConfig":
    """The module's config, with its hidden size and head size but little of everything else."""
    config = copy.deepcopy(config_of(module))
    config.head_dim = _head_dim(config)
    for name, value in _SMALL.items():
        if getattr(config, name, None):
            setattr(config, name, value)
    config._attn_implementation = "sdpa"
    config._experts_implementation = experts
    return config


def with_scalars_of(real: nn.Module, specimen: nn.Module) -> nn.Module:
    """Gives the specimen the real module's float and bool attributes.

    The user may have changed them since the config set them. Integers are sizes, which stay small.
    """
    originals = dict(real.named_modules())
    for path, module in specimen.named_modules():
        for name, value in vars(originals.get(path, module)).items():
            if type(value) in (float, bool) and name in vars(module):
                setattr(module, name, value)
    return specimen
