"""Reads norms and `nn.Linear` projections into blocks, or raises `Refusal`."""

from torch import Tensor, nn

from .architectures import Architecture
from .blocks import Norm, Projection, Refusal
from .code import Code, code_of
from .modules import bypass, is_bare, parameter, unexpected

EPSILON_NAMES = ("variance_epsilon", "eps")


def norm(module: nn.Module, code: Code, name: str) -> Norm:
    architecture = code.architecture
    eps_name = EPSILON_NAMES[0 if EPSILON_NAMES[0] in code.names else 1]
    if architecture is None or len(code.parameters) != 1 or "weight" not in code.names:
        raise unexpected(module, name)
    weight, eps = parameter(module, name), getattr(module, eps_name)
    return Norm(weight, eps, architecture.weight_offset, architecture.rounding)


def gated_norm(module: nn.Module, name: str) -> Norm:
    activation = getattr(module, "activation", "silu")
    if activation not in ("silu", "swish"):
        raise Refusal(f"the activation of {name} is {activation}")
    return Norm(parameter(module, name), getattr(module, EPSILON_NAMES[0]), 0.0, "llama")


def child_norm(parent: nn.Module, name: str, architecture: Architecture) -> Norm:
    module, code = bypass(parent, name, architecture.module)
    return norm(module, code, name)


def projections(parent: nn.Module, *names: str) -> list[Projection]:
    """The named `nn.Linear` children, which must share a dtype.

    A decode step reads these more than anything else, so a plain one skips the slower `bypass`.
    """
    linear_is_own = code_of(nn.Linear).refusal is None
    children, attributes = parent._modules, parent.__dict__
    found: list[Projection] = []
    for name in names:
        module = children.get(name)
        if not (
            type(module) is nn.Linear
            and linear_is_own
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
