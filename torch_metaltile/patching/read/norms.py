"""Reads a norm into a `Norm`, or raises `Refusal`."""

from typing import NamedTuple

import torch
from torch import nn

from ...ops.norm import Rounding
from .blocks import Norm, Refusal
from .code import Code
from .graph import Graph, Node, arguments, either_way
from .modules import bypass, parameter
from .readings import one_input, read_graph


class _Form(NamedTuple):
    weight: str | None
    eps: float
    weight_offset: float
    rounding: Rounding


def converted(node: object) -> tuple[object, object]:
    """What a node converts, and to which dtype: a constant, or a node that has it. Else, None."""
    if given := arguments(node, "float", "input"):
        return given[0], torch.float32
    if given := arguments(node, "type_as", "input other"):
        return given[0], given[1]
    if given := arguments(node, "to type", "input dtype"):
        value, dtype = given
        if isinstance(dtype, Node) and (dtype.op, dtype.name) == ("member", "dtype"):
            return value, dtype.args[0]
        if isinstance(dtype, torch.dtype):
            return value, dtype
    return node, None


def unwidened(node: object) -> object:
    value, dtype = converted(node)
    return value if dtype is torch.float32 else node


def _squared(node: object) -> object:
    match arguments(node, "pow", "input exponent") or arguments(node, "mul", "input other"):
        case (x, 2) if isinstance(node, Node) and node.op == "pow":
            return x
        case (x, y) if x is y and isinstance(node, Node) and node.op == "mul":
            return x
    return (arguments(node, "square", "input") or [None])[0]


def _epsilon(total: object, x: Node) -> float | None:
    """Given `mean(x^2) + eps`."""
    for mean, eps in either_way(total, "add"):
        match arguments(mean, "mean", "input dim", keepdim=False):
            case (squares, -1, True) if unwidened(_squared(squares)) is x:
                return float(eps) if type(eps) in (int, float) and eps >= 0 else None
    return None


def _normalised(node: object, x: Node) -> float | None:
    """The epsilon, given `x * rsqrt(mean(x^2) + eps)` in any of its spellings."""
    for value, scale in either_way(node, "mul"):
        match arguments(scale, "rsqrt", "input") or arguments(scale, "pow", "input exponent"):
            case (total,) | (total, -0.5) if unwidened(value) is x:
                return _epsilon(total, x)
    match arguments(node, "truediv div", "input other"):
        case (value, root) if unwidened(value) is x and (total := arguments(root, "sqrt", "input")):
            return _epsilon(total[0], x)
    return None


def _weight(node: object) -> tuple[str, float] | None:
    """Its name and offset. A sum that was not taken in float32 would have been rounded."""
    for wide, offset in either_way(node, "add"):
        if type(offset) in (int, float) and unwidened(wide) is not wide and (own := _weight(wide)):
            return own[0], float(offset)
    held = unwidened(node)
    is_own = isinstance(held, Node) and held.op == "attribute" and held.name.isidentifier()
    return (held.name, 0.0) if isinstance(held, Node) and is_own else None


def _form(graph: Graph) -> _Form:
    x, (inner, dtype) = graph.x, converted(graph.result)
    is_wide = any(converted(node)[1] is torch.float32 for node in graph.nodes)
    if graph.is_all_for(graph.result) and dtype in (x, None):
        if (eps := _normalised(inner, x)) is not None and (dtype is x or not is_wide):
            return _Form(None, eps, 0.0, "gemma")
        for scaled, factor in either_way(inner, "mul"):
            if (weight := _weight(factor)) is None:
                continue
            unrounded, rounded_to = converted(scaled)
            if dtype is x and (eps := _normalised(scaled, x)) is not None:
                return _Form(weight[0], eps, weight[1], "gemma")
            narrow = (
                dtype is None
                and factor.op == "attribute"
                and rounded_to is (x if is_wide else None)
            )
            if narrow and (eps := _normalised(unrounded, x)) is not None:
                return _Form(weight[0], eps, 0.0, "llama")
    raise Refusal("its forward is not an RMS norm")


def form_of(module: nn.Module, code: Code, rank: int = 3) -> _Form:
    return read_graph(module, _form, one_input(code, rank))


def norm(module: nn.Module, code: Code, name: str, rank: int = 3) -> Norm:
    if code.stock is nn.RMSNorm and len(module.normalized_shape) == 1 and module.eps is not None:  # type: ignore[arg-type]
        form = _Form("weight" if module.elementwise_affine else None, module.eps, 0.0, "gemma")  # type: ignore[arg-type]
    else:
        try:
            form = form_of(module, code, rank)
        except Refusal as refusal:
            raise Refusal(refusal.args[0] if name == "it" else f"{name} is no RMS norm") from None
    weight = None if form.weight is None else parameter(module, name, form.weight)
    if weight is not None and weight.dim() != 1:
        raise Refusal(f"the weight of {name} is no vector")
    return Norm(weight, form.eps, form.weight_offset, form.rounding)


def child_norm(parent: nn.Module, name: str, rank: int = 3) -> Norm:
    return norm(*bypass(parent, name, None), name, rank)


def gated_norm(module: nn.Module, name: str) -> Norm:
    """That of a Gated DeltaNet, of transformers' own."""
    activation = getattr(module, "activation", "silu")
    if activation not in ("silu", "swish"):
        raise Refusal(f"the activation of {name} is {activation}")
    return Norm(parameter(module, name), module.variance_epsilon, 0.0, "llama")  # type: ignore[arg-type]
