"""Reads a Gated DeltaNet into a `Recurrence` or a `DeltaNet`, or raises `Refusal`."""

from typing import Any

from torch import Tensor, nn

from ...ops.delta import WIDEST_KEY
from .architectures import Architecture
from .blocks import DeltaNet, Norm, Recurrence, Refusal
from .code import Code
from .leaves import gated_norm, matrix, projection, require_one_dtype
from .modules import bypass, parameter, unexpected

_INPUTS = (("in_proj_qkvz", "in_proj_ba"), ("in_proj_qkv", "in_proj_z", "in_proj_b", "in_proj_a"))


def recurrence(given: nn.Module, code: Code, name: str) -> Recurrence:
    module: Any = given
    inputs = _INPUTS[0 if _INPUTS[0][0] in code.names else 1]
    if code.architecture is None or inputs[0] not in code.names:
        raise unexpected(module, name)
    if module.activation not in ("silu", "swish"):
        raise Refusal(f"the activation of {name} is {module.activation}")
    if module.head_k_dim > WIDEST_KEY:
        raise Refusal(f"its keys are wider than {WIDEST_KEY}")
    return Recurrence(
        module.layer_idx,
        code.parameters[1],
        inputs,
        module.num_k_heads,
        module.head_k_dim,
        module.num_v_heads,
        module.head_v_dim,
        _conv_weight(module),
        parameter(module, name, "A_log"),
        parameter(module, name, "dt_bias"),
        _norm(module, code.architecture),
    )


def _conv_weight(net: nn.Module) -> Tensor:
    """The net reads the weight and never calls the module, but a hook may be what loads it."""
    conv, _ = bypass(net, "conv1d", nn.Conv1d.__module__)
    if conv is not net._modules["conv1d"] or conv.bias is not None:
        raise Refusal("conv1d has an adapter or a bias")
    return parameter(conv, "conv1d")


def _norm(net: nn.Module, architecture: Architecture) -> Norm | None:
    try:
        module, code = bypass(net, "norm", architecture.module)
        return gated_norm(module, "norm") if "gate" in code.parameters else None
    except Refusal:
        return None


def delta_net(layer: nn.Module, name: str, architecture: Architecture) -> DeltaNet:
    module, code = bypass(layer, name, architecture.module)
    block = recurrence(module, code, name)
    inputs, out = [matrix(module, each) for each in block.inputs], projection(module, "out_proj")
    for weight in inputs:
        require_one_dtype(out.weight, weight)
    return DeltaNet(tuple(inputs), block, out)
