"""Patterns: gates, scaled sums and casts."""

from collections.abc import Iterator

import torch
from torch.fx import Node

from .nodes import (
    Operands,
    both_ways,
    cast_from,
    dtype,
    equal,
    factors,
    is_axis,
    is_data,
    made_by,
    operands,
    unwidened,
    value,
)
from .rewrite import Call, Match, fused

CASTS = {
    (torch.float16, torch.float32): "cast_to_f32",
    (torch.bfloat16, torch.float32): "cast_to_f32",
    (torch.float32, torch.float16): "cast_f32_f16",
    (torch.float32, torch.bfloat16): "cast_f32_bf16",
}


def gate(node: Node) -> Iterator[Match]:
    """`act(gate) * up`."""
    for activated, up in factors(node) if operands(node, "mul") else ():
        if silu := made_by(activated, "silu"):
            yield Match({node: fused("silu_mul", silu[0], up)})
        elif gelu := made_by(activated, "gelu"):
            yield Match({node: fused("gelu_mul", gelu[0], up, gelu[1])})
        elif sigmoid := made_by(activated, "sigmoid"):
            yield Match({node: fused("sigmoid_mul", up, sigmoid[0])})


def scalar_fma(node: Node) -> Iterator[Match]:
    """`base + scalar * value`, where the scalar may be a sigmoid."""
    for base, product in both_ways(operands(node, "add")):
        if is_data(base) and (term := _scaled(product)):
            if sigmoid := made_by(term[0], "sigmoid"):
                yield Match({node: fused("sigmoid_scalar_fma", sigmoid[0], term[1], base)})
            yield Match({node: fused("scalar_fma", *term, base)})


def chain8(node: Node) -> Iterator[Match]:
    """Eight scaled tensors, added one after another."""
    if operands(node, "add") and (terms := _terms(node, 8)):
        scalars, values = map(list, zip(*terms, strict=True))
        yield Match({node: fused("scalar_fma_chain8", scalars, values)})


def moe_combine(node: Node) -> Iterator[Match]:
    """`(values * weights[..., None]).sum(1)`, also with the product taken over flat rows."""
    found = operands(node, "sum")
    if not found or found[2]:
        return
    for values, weights in factors(found[0]):
        shape = value(values).shape
        fits = len(shape) == 3 and equal(value(weights).shape, (*shape[:2], 1))
        if fits and is_axis(found[1], values, -2):
            yield Match({node: fused("moe_combine", values, Call("squeeze", weights, -1))})
    view = found[0]
    if view.op != "call_method" or view.target != "view" or not is_axis(found[1], view, -2):
        return
    for values, weights in factors(view.args[0]):
        flat, shape = value(values).shape, value(view).shape
        rows_only = len(flat) == 2 and len(shape) == 3 and equal(flat[1], shape[2])
        if rows_only and len(view.args) == 4 and equal(value(weights).shape, (flat[0], 1)):
            sizes = view.args[1:]
            split = Call("reshape", values, *sizes), Call("reshape", weights, *sizes[:2])
            yield Match({node: fused("moe_combine", *split)})


def silu_cast(node: Node) -> Iterator[Match]:
    """`silu(x.float())`."""
    found = operands(node, "silu")
    if found and dtype(source := unwidened(found[0])) != dtype(node):
        yield Match({node: fused("silu_cast_to_f32", source)})


def cast(node: Node) -> Iterator[Match]:
    source = cast_from(node)
    if source and (name := CASTS.get((dtype(source), dtype(node)))):
        yield Match({node: fused(name, source)})


def _is_scalar(node: Node) -> bool:
    """Whether `node` holds one number, or one for each row."""
    return value(node).dim() == 0 or equal(value(node).shape[-1], 1)


def _scaled(node: Node) -> Operands | None:
    return next(((s, v) for s, v in factors(node) if _is_scalar(s) and not _is_scalar(v)), None)


def _terms(node: Node, count: int) -> list[Operands] | None:
    if count == 1 and (only := _scaled(node)):
        return [only]
    for earlier, product in both_ways(made_by(node, "add")):
        if last := _scaled(product):
            # Python's `sum` starts from 0.
            if count == 1 and earlier == 0:
                return [last]
            if count > 1 and (terms := _terms(earlier, count - 1)):
                return [*terms, last]
    return None
