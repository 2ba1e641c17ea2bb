"""Patterns: layer norms with their modulation, and the gated residual add before one."""

from collections.abc import Iterator
from typing import cast

from torch.fx import Node

from .nodes import (
    before_rounding,
    both_ways,
    dtype,
    equal,
    factors,
    is_data,
    made_by,
    number,
    operands,
    uncopied,
    unwidened,
    value,
)
from .rewrite import Match, fused


def layer_norm(node: Node) -> Iterator[Match]:
    """`F.layer_norm(x) * (1 + scale) + shift`, or its first steps, with or without a last cast."""
    if not (result := before_rounding(node)):
        return
    for normed, scale, shift in _modulations(result):
        found = operands(unwidened(normed), "layer_norm")
        if not found or (eps := number(found[4])) is None or len(value(found[1])) != 1:
            continue
        x, weight, bias = (each and unwidened(each) for each in (found[0], *found[2:4]))
        if all(each is None or _modulates(each, x) for each in (scale, shift)):
            options = {"scale": scale, "shift": shift, "out_dtype": dtype(node)}
            yield Match({node: fused("layer_norm", x, weight, bias, float(eps), **options)})


def add_layer_norm(node: Node) -> Iterator[Match]:
    """A `layer_norm` of `a + gate * b`, or of `a + b`."""
    if node.meta.get("metaltile") != "layer_norm":
        return
    x, *rest = node.args
    total = uncopied(cast(Node, x))

    def is_whole(term: Node) -> bool:
        return is_data(term) and equal(value(term).shape, value(total).shape)

    terms = operands(total, "add")
    if not terms or not all(map(is_whole, terms)):
        return
    gated = [
        (a, b, gate)
        for a, product in both_ways(terms)
        for gate, b in factors(product)
        if is_whole(b) and _modulates(gate, total)
    ]
    for a, b, gate in (*gated[:1], (*terms, None)):
        both = fused("add_layer_norm", a, b, *rest, gate=gate, **node.kwargs)
        yield Match({total: both.result(0), node: both.result(1)})


def _modulations(node: Node) -> Iterator[tuple[Node, Node | None, Node | None]]:
    """Each way to read `node` as `normed * (1 + scale) + shift`."""
    for product, shift in both_ways(operands(node, "add")) or [(node, None)]:
        if not is_data(product) or not (shift is None or is_data(shift)):
            continue
        for normed, factor in factors(product):
            for scale, one in both_ways(made_by(factor, "add")):
                if is_data(scale) and isinstance(one, int | float) and one == 1:
                    yield normed, unwidened(scale), shift and unwidened(shift)
    yield node, None, None


def _modulates(term: Node, x: Node) -> bool:
    """Whether `term` broadcasts to `x`, but not along its last dimension."""
    shape, full = value(term).shape, value(x).shape
    pairs = zip(shape[::-1], full[::-1], strict=False)
    return (
        0 < len(shape) <= len(full)
        and equal(shape[-1], full[-1])
        and all(equal(size, 1) or equal(size, other) for size, other in pairs)
    )
