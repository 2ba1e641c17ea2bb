"""Patterns: cross entropy, and the projection before it."""

import math
import operator
from collections.abc import Iterator
from typing import Any

from torch.fx import Node

from .nodes import (
    both_ways,
    dtype,
    equal,
    is_data,
    is_plain,
    made_by,
    number,
    operands,
    unwidened,
    value,
)
from .rewrite import Call, Match, fused


def cross_entropy(node: Node) -> Iterator[Match]:
    """Torch's loss on rows of logits, which may be widened, capped, shifted and flattened."""
    if not (found := operands(node, "cross_entropy")) or obstacle(node):
        return
    logits, target, class_weight, ignored, reduction, smoothing = found
    logits, cap = _uncapped(_unflattened(logits))
    shift = operands(logits, "getitem")
    index = shift[1] if shift and _keeps_rows(*shift) else None
    if shift and index:
        logits, cap = (unwidened(shift[0]), cap) if cap else _uncapped(unwidened(shift[0]))
    options = {
        "ignore_index": number(ignored),
        "reduction": reduction,
        "label_smoothing": number(smoothing),
        "class_weight": class_weight,
        "softcap": cap,
    }

    def rows(x: Node | Call) -> Call:
        return Call("flatten", Call(operator.getitem, x, index) if index else x, 0, -2)

    if projection := _projection(logits):
        # Under autocast, the product is not in the dtype of its operands.
        hidden, weight, bias = (x and Call("to", x, dtype(logits)) for x in projection)
        both = fused("linear_cross_entropy", rows(hidden), weight, target, **options, bias=bias)
        yield Match({node: both})
    yield Match({node: fused("cross_entropy", rows(logits), target, **options)})


def obstacle(node: Node) -> str | None:
    """Why the op cannot stand for this loss of torch's."""
    if not (found := operands(node, "cross_entropy")):
        return None
    logits, target, _, ignored, _, smoothing = found
    if not is_data(logits) or not is_plain(target):
        return "its tensors are not plain ones"
    if value(target).is_floating_point():
        return "its targets are probabilities"
    if value(logits).dim() != 2:
        return "its logits are not [rows, classes]; flatten them"
    if number(ignored) is None or number(smoothing) is None:
        return "an option of it comes from a tensor"
    return None


def _uncapped(node: Node) -> tuple[Node, float | None]:
    """`(x, cap)` if `node` is `cap * tanh(x / cap)`, and otherwise `(node, None)`."""
    for squashed, factor in both_ways(operands(node, "mul")):
        if not (tanh := made_by(squashed, "tanh")) or (cap := number(factor) or 0) <= 0:
            continue
        forms = [(x, number(c), 1 / cap) for x, c in both_ways(made_by(tanh[0], "mul"))]
        if quotient := made_by(tanh[0], "div"):
            forms.append((quotient[0], number(quotient[1]), cap))
        for x, given, wanted in forms:
            if is_data(x) and given is not None and math.isclose(given, wanted, rel_tol=1e-7):
                return _unflattened(x), float(cap)
    return node, None


def _unflattened(node: Node) -> Node:
    node = unwidened(node)
    found = operands(node, "reshape")
    if found and is_data(found[0]) and dtype(found[0]) == dtype(node):
        shape = value(found[0]).shape
        if len(shape) >= 2 and equal(shape[-1], value(node).shape[-1]):
            return _unflattened(found[0])
    return node


def _keeps_rows(x: Node, index: object) -> bool:
    """Whether `x[index]` only slices dimensions before the last."""
    index = index if isinstance(index, tuple) else (index,)
    if not is_data(x) or not all(each is ... or isinstance(each, slice) for each in index):
        return False
    reaches_last = ... in index or len(index) == value(x).dim()
    return not reaches_last or index[-1] in (..., slice(None))


def _projection(node: Node) -> tuple[Any, ...] | None:
    """`(hidden, weight, bias)`."""
    linear = operands(node, "linear")
    found = linear or operands(node, "matmul")
    if not found or not all(map(is_data, found[:2])) or value(found[1]).dim() != 2:
        return None
    return linear or (found[0], Call("t", found[1]), None)
