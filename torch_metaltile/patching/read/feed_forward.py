"""Reads gated MLPs and mixtures of experts into blocks, or raises `Refusal`."""

import functools
from typing import cast

import torch
import torch.nn.functional as F
from torch import nn
from transformers import PreTrainedConfig, activations
from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

from ...ops.linear import Activation
from .architectures import Architecture
from .blocks import MLP, Experts, Mixture, Refusal, SharedExpert
from .code import code_of
from .leaves import matrix, projections, require_one_dtype
from .modules import bypass, parameter, unexpected

_ACTIVATIONS: tuple[tuple[type, Activation], ...] = (
    (activations.SiLUActivation, "silu"),
    (activations.GELUTanh, "gelu_tanh"),
    (activations.GELUActivation, "gelu"),
    (activations.NewGELUActivation, "gelu_tanh"),
    (nn.SiLU, "silu"),
)
# The attributes that transformers' experts functions read, each with the one value that we fuse.
_PLAIN_EXPERTS = (
    ("has_gate", True),
    ("has_bias", False),
    ("is_transposed", False),
    ("has_post_expert_norm", False),
    ("_is_expert_parallel", False),
)


class ExpertsModule(nn.Module):
    """For the type checker: the attributes of transformers' experts."""

    config: PreTrainedConfig


class RouterModule(nn.Module):
    """For the type checker: the attributes of transformers' routers."""

    top_k: int
    norm_topk_prob: bool


def activation(parent: nn.Module) -> Activation:
    module, code = bypass(parent, "act_fn", None)
    for cls, name in _ACTIVATIONS:
        if type(module) is cls:
            if "act" in code.names and not _is_gelu(module.act, name):
                raise Refusal("act_fn calls another function than torch's GELU")
            return name
    raise unexpected(module, "act_fn")


def _is_gelu(function: object, name: Activation) -> bool:
    """Whether `function`, the `act` of one of transformers' GELU modules, is torch's own GELU."""
    if name == "gelu":
        return function is F.gelu
    return (
        isinstance(function, functools.partial)
        and function.func is torch._C._nn.gelu
        and function.keywords == {"approximate": "tanh"}
    )


def mlp(parent: nn.Module, name: str, architecture: Architecture) -> MLP:
    module, code = bypass(parent, name, architecture.module)
    if "gate_proj" not in code.names:
        raise unexpected(module, name)
    gate, up, down = projections(module, "gate_proj", "up_proj", "down_proj")
    if gate.bias is not None or up.bias is not None:
        raise Refusal("gate_proj or up_proj has a bias")
    return MLP(gate.weight, up.weight, activation(module), down)


def experts(module: nn.Module, name: str) -> Experts:
    implementation = cast(ExpertsModule, module).config._experts_implementation
    if implementation in ALL_EXPERTS_FUNCTIONS:
        refusal = code_of(ALL_EXPERTS_FUNCTIONS[implementation]).refusal
        if refusal is not None:
            raise Refusal(refusal)
    for attribute, plain in _PLAIN_EXPERTS:
        if getattr(module, attribute, plain) != plain:
            raise Refusal(f"{name} has {attribute}={not plain}")
    gate_up, down = parameter(module, name, "gate_up_proj"), parameter(module, name, "down_proj")
    require_one_dtype(gate_up, down)
    return Experts(gate_up, activation(module), down)


def mixture(layer: nn.Module, architecture: Architecture) -> Mixture:
    module, code = bypass(layer, "mlp", architecture.module)
    gate, router_code = bypass(module, "gate", architecture.module)
    stacked, _ = bypass(module, "experts", architecture.module)
    router = cast(RouterModule, gate)
    weight, block = parameter(router, "gate"), experts(stacked, "experts")
    require_one_dtype(weight, block.gate_up)
    renormalize = "norm_topk_prob" not in router_code.names or bool(router.norm_topk_prob)
    shared = None
    if "shared_expert" in code.names:
        shared = SharedExpert(
            mlp(module, "shared_expert", architecture), matrix(module, "shared_expert_gate")
        )
        if shared.mlp.down.bias is not None:
            raise Refusal("the down_proj of shared_expert has a bias")
        require_one_dtype(weight, shared.mlp.gate)
        require_one_dtype(weight, shared.gate)
    return Mixture(weight, router.top_k, renormalize, block, shared)
