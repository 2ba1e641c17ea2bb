"""Reads `nn.Linear` projections into blocks, or raises `Refusal`."""

import torch
from torch import Tensor, nn

from .blocks import Projection, Refusal
from .code import code_of
from .modules import bypass, is_bare, parameter, unexpected


def projections(parent: nn.Module, *names: str) -> list[Projection]:
    """The named `nn.Linear` children, which must share a dtype.

    A decode step reads these more than anything else, so a plain one skips the slower `bypass`.
    """
    may_skip = code_of(nn.Linear).refusal is None and not torch.is_grad_enabled()
    children, attributes = parent._modules, parent.__dict__
    found: list[Projection] = []
    for name in names:
        module = children.get(name)
        if not (
            type(module) is nn.Linear
            and may_skip
            and is_bare(module.__dict__)
            and name not in attributes
        ):
            module, _ = bypass(parent, name, nn.Linear.__module__)
            if type(module) is not nn.Linear:
                raise unexpected(module, name)
        weight, bias = parameter(module, name), None
        if module._parameters.get("bias", "computed") is not None:
            bias = parameter(module, name, "bias")
            require_one_dtype(weight, bias)
        if found and weight.dtype is not found[0].weight.dtype:
            require_one_dtype(found[0].weight, weight)
        found.append(Projection(weight, bias))
    return found


def projection(parent: nn.Module, name: str) -> Projection:
    return projections(parent, name)[0]


def matrix(parent: nn.Module, name: str) -> Tensor:
    """The weight of a projection that has no bias."""
    weight, bias = projections(parent, name)[0]
    if bias is not None:
        raise Refusal(f"{name} has a bias")
    return weight


def require_one_dtype(first: Tensor, other: Tensor) -> None:
    if other.dtype != first.dtype:
        raise Refusal(f"it has weights in both {first.dtype} and {other.dtype}")
