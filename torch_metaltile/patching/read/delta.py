"""Reads a Gated DeltaNet into a `Recurrence`, or raises `Refusal`."""

from typing import Any

from torch import Tensor, nn

from ...ops.delta import WIDEST_KEY
from .blocks import Norm, Recurrence, Refusal
from .code import Code
from .modules import bypass, parameter, unexpected
from .norms import gated_norm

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
        conv_weight(module, "conv1d"),
        parameter(module, name, "A_log"),
        parameter(module, name, "dt_bias"),
        _norm(module, code),
    )


def conv_weight(parent: nn.Module, name: str) -> Tensor:
    """The parent reads the weight and never calls the module, but a hook may be what loads it."""
    conv, _ = bypass(parent, name, nn.Conv1d.__module__)
    if conv is not parent._modules[name] or conv.bias is not None:
        raise Refusal(f"{name} has an adapter or a bias")
    return parameter(conv, name)


def _norm(net: nn.Module, own: Code) -> Norm | None:
    try:
        module, code = bypass(net, "norm", own.stock.__module__)
        return gated_norm(module, "norm") if "gate" in code.parameters else None
    except Refusal:
        return None
