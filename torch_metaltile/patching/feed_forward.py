"""The gated MLP, and the mixture of experts."""

import sys
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers import activations
from transformers.integrations import moe

from ..ops.fma import sigmoid_scalar_fma
from ..ops.gate import gelu_mul, silu_mul
from ..ops.linear import Activation
from ..ops.moe import moe_combine
from . import specimens
from .families import Family
from .fusion import Arguments, Fusion, hooked, matrix, plain, untouched

_NAMES: dict[str, Activation] = {
    "SiLUActivation": "silu",
    "GELUActivation": "gelu",
    "GELUTanh": "gelu_tanh",
    "NewGELUActivation": "gelu_tanh",
}
_ACTIVATIONS: dict[type, Activation] = {
    getattr(activations, name): ours for name, ours in _NAMES.items() if hasattr(activations, name)
}
_ACTIVATIONS[nn.SiLU] = "silu"


def activation_of(module: Any) -> Any:
    """Our name for the module's activation if that may be bypassed, or None."""
    function = module._modules.get("act_fn")
    name = _ACTIVATIONS.get(type(function))
    return name if name is not None and untouched(function) else None


def _gated(gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
    if activation == "silu":
        return silu_mul(gate, up)
    return gelu_mul(gate, up, "none" if activation == "gelu" else "tanh")


def _down(gate: Tensor, up: Tensor, weight: Tensor, activation: Activation) -> Tensor:
    return nn.functional.linear(_gated(gate, up, activation), weight)


class MLP(Fusion):
    routes: ClassVar = {"general": "gated activation"}

    def applies(self, module: Any, x: Tensor, given: Arguments) -> bool:
        return activation_of(module) is not None

    def fused(self, module: Any, x: Tensor, given: Arguments) -> Tensor:
        parts = module._modules
        gate, up, activation = parts["gate_proj"](x), parts["up_proj"](x), activation_of(module)
        # A compiler decides for itself what to keep.
        training = torch.is_grad_enabled() and not torch.compiler.is_compiling()
        weight = matrix(parts["down_proj"], x.dtype) if training else None
        if weight is None or not weight.requires_grad or parts["down_proj"].bias is not None:
            hidden = _gated(gate, up, activation)
            del gate, up  # before the next product allocates
            return parts["down_proj"](hidden)
        # The weight's gradient needs the activation, which is quick to compute again.
        return checkpoint(
            _down, gate, up, weight, activation, use_reentrant=False, preserve_rng_state=False
        )

    def blueprint(self, module: Any) -> tuple[Any, ...]:
        config = specimens.small_config(module)
        takes_width = self.cls.__init__.__code__.co_argcount > 2
        return (config, specimens.WIDTH) if takes_width else (config,)

    def example(self, module: Any, draw: specimens.Draw) -> tuple[Tensor, Arguments]:
        return draw.hidden(module.gate_proj.in_features), {}


def expert_weights(module: Any) -> Any:
    """`(gate_up, down, activation)`, or None unless every expert is here as a plain tensor."""
    gate_up, down = plain(module, "gate_up_proj"), plain(module, "down_proj")
    activation = activation_of(module)
    if gate_up is None or down is None or activation is None:
        return None
    # Expert parallelism shows as this flag, or else as hooks.
    if module.__dict__.get("_is_expert_parallel") or hooked(module):
        return None
    return gate_up, down, activation


class Experts(Fusion):
    routes: ClassVar = {"general": "gated activation and expert combine"}

    def applies(self, module: Any, x: Tensor, given: Arguments) -> bool:
        if expert_weights(module) is None:
            return False
        chosen = module.config._experts_implementation
        if chosen == "auto" and hasattr(moe, "get_best_experts_implementation"):
            chosen = moe.get_best_experts_implementation(module, x, given["top_k_index"])
        return chosen == "grouped_mm"

    def fused(self, module: Any, x: Tensor, given: Arguments) -> Tensor:
        gate_up, down, activation = expert_weights(module)
        chosen, weights = given["top_k_index"], given["top_k_weights"]
        ids, order = chosen.flatten().sort()
        experts = torch.arange(gate_up.shape[0], device=x.device)
        ends = torch.searchsorted(ids, experts, right=True, out_int32=True)
        y = moe._grouped_linear(x[order // chosen.shape[1]], gate_up, ends)
        gate, up = y.chunk(2, -1)
        y = _gated(gate, up, activation)
        del gate, up  # or the peak would be above the original's
        y = moe._grouped_linear(y, down, ends)
        y = torch.empty_like(y).index_copy_(0, order, y)
        return moe_combine(y.view(*chosen.shape, x.shape[1]), weights).to(x.dtype)

    def blueprint(self, module: Any) -> tuple[Any, ...]:
        return (specimens.small_config(module, experts="grouped_mm"),)

    def example(self, module: Any, draw: specimens.Draw) -> tuple[Tensor, Arguments]:
        experts, _, width = module.gate_up_proj.shape
        return draw.input(draw.normal(10, width)), {
            "top_k_index": draw.ids(experts, 10, 2),
            "top_k_weights": draw.input(draw.normal(10, 2)),
        }


class MoE(Fusion):
    routes: ClassVar = {"general": "shared expert's gate"}

    def __init__(self, module: nn.Module, cls: Any, family: Family) -> None:
        super().__init__(module, cls, family)
        self.router = getattr(sys.modules[cls.__module__], f"{family.prefix}TopKRouter")

    def applies(self, module: Any, x: Tensor, given: Arguments) -> bool:
        return "shared_expert" in module._modules

    def fused(self, module: Any, x: Tensor, given: Arguments) -> Tensor:
        parts = module._modules
        rows = x.view(-1, x.shape[-1])
        shared = parts["shared_expert"](rows)
        _, weights, ids = parts["gate"](rows)
        routed = parts["experts"](rows, ids, weights)
        return sigmoid_scalar_fma(parts["shared_expert_gate"](rows), shared, routed).view(x.shape)

    def blueprint(self, module: Any) -> tuple[Any, ...]:
        return (specimens.small_config(module),)

    def example(self, module: Any, draw: specimens.Draw) -> tuple[Tensor, Arguments]:
        return draw.hidden(module.gate.weight.shape[1]), {}
