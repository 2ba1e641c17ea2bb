"""Patterns: RMS norms, and the residual add before one."""

from collections.abc import Iterator
from typing import cast

import torch
from torch.fx import Node

from .nodes import (
    before_rounding,
    both_ways,
    cast_from,
    dtype,
    equal,
    factors,
    is_axis,
    is_data,
    made_by,
    number,
    operands,
    uncopied,
    unwidened,
    value,
)
from .rewrite import Match, fused


def rms_norm(node: Node) -> Iterator[Match]:
    """`x * rsqrt(mean(x^2) + eps)` in float32, with or without a weight and a last cast."""
    if not (product := before_rounding(node)):
        return
    for x, weight, eps, offset, rounding in _forms(product):
        options = {"weight_offset": offset, "rounding": rounding, "out_dtype": dtype(node)}
        yield Match({node: fused("rms_norm", x, weight, eps, **options)})


def add_rms_norm(node: Node) -> Iterator[Match]:
    """An `rms_norm` of a sum."""
    if node.meta.get("metaltile") != "rms_norm":
        return
    x, weight, eps = node.args
    total = uncopied(cast(Node, x))
    terms = operands(total, "add")
    if not terms or not all(is_data(t) and equal(value(t).shape, value(x).shape) for t in terms):
        return
    from_float = all(dtype(term) == torch.float32 for term in terms)
    if from_float and dtype(node) == torch.float16 and weight and not node.kwargs["weight_offset"]:
        both = fused("add_rms_norm_f16norm", *terms, weight, eps)
    else:
        both = fused("add_rms_norm", *terms, weight, eps, **node.kwargs)
    yield Match({total: both.result(0), node: both.result(1)})


def _forms(node: Node) -> Iterator[tuple[Node, Node | None, float, float, str]]:
    """Each way to read `node` as a norm: `(x, weight, eps, weight_offset, rounding)`.

    A norm that stays in float32 gets "gemma" and not "once", so that if `add_rms_norm` later takes
    in a sum before it, that sum is still rounded.
    """
    for scaled, scale in factors(node):
        normed = unwidened(scaled)
        rounded_to = dtype(normed)
        found = _normalised(uncopied(cast_from(normed) or normed))
        if found and found[1] is None and equal(value(scale).shape, value(found[0]).shape[-1:]):
            x, _, eps = found
            weight, offset = _weight(scale)
            if rounded_to == torch.float32:
                yield x, weight, eps, offset, "gemma"
            elif rounded_to == dtype(x) and _rounds_once(normed):
                yield x, weight, eps, offset, "llama"
    if found := _normalised(node):
        x, scale, eps = found
        weight, offset = _weight(scale)
        yield x, weight, eps, offset, "gemma"


def _rounds_once(node: Node) -> bool:
    source = cast_from(node)
    return source is None or dtype(source) == torch.float32


def _weight(node: Node | None) -> tuple[Node | None, float]:
    if node is None:
        return None, 0.0
    # `weight + offset` is split only in float32: a 16-bit sum is rounded, and the op's is not.
    node = unwidened(node)
    for weight, offset in both_ways(operands(node, "add")):
        if dtype(node) == torch.float32 and is_data(weight) and isinstance(offset, int | float):
            return unwidened(weight), float(offset)
    return node, 0.0


def _normalised(node: Node) -> tuple[Node, Node | None, float] | None:
    """`(x, weight, eps)` if `node` normalises `x`. Only `F.rms_norm` can give a weight here."""
    if (found := operands(node, "rms_norm")) and len(value(found[1])) == 1:
        x, _, weight, eps = found
        eps = torch.finfo(torch.float32).eps if eps is None else number(eps)
        return None if eps is None else (unwidened(x), weight, eps)
    for x, mean, eps in scalings(node):
        if _is_mean_square(mean, x) and (known := number(eps)) is not None:
            return x, None, float(known)
    return None


def scalings(node: Node) -> Iterator[tuple[Node, Node, object]]:
    """Each way to read `node` as `x * (mean + eps) ** -0.5`, in any spelling."""
    forms = [(x, _root(r, "rsqrt", -0.5)) for x, r in both_ways(operands(node, "mul"))]
    if quotient := operands(node, "div"):
        forms.append((quotient[0], _root(quotient[1], "sqrt", 0.5)))
    for x, root in forms:
        for mean, eps in both_ways(made_by(root, "add") if root and is_data(x) else None):
            yield unwidened(x), mean, eps


def _root(node: Node, function: str, exponent: float) -> Node | None:
    """What `node` is this function, or this power, of."""
    if (power := made_by(node, "pow")) and number(power[1]) == exponent:
        return power[0]
    return found[0] if (found := made_by(node, function)) else None


def _is_mean_square(node: Node, x: Node) -> bool:
    mean = made_by(node, "mean")
    if not mean or not is_axis(mean[1], mean[0], -1) or not mean[2]:
        return False
    return is_square_of(mean[0], x) and dtype(mean[0]) == torch.float32


def is_square_of(square: Node, x: Node) -> bool:
    bases = made_by(square, "square") or made_by(square, "mul")
    if (power := made_by(square, "pow")) and number(power[1]) == 2:
        bases = power[:1]
    return bases is not None and {*map(unwidened, bases)} == {x}
