"""Patterns: cross entropy, and the projection before it."""

import operator
from collections.abc import Iterator

from torch.fx import Node

from .nodes import dtype, equal, is_data, is_plain, number, operands, unwidened, value
from .rewrite import Call, Match, fused


def cross_entropy(node: Node) -> Iterator[Match]:
    """Torch's loss on rows of logits, which may have been widened, shifted and flattened."""
    found = operands(node, "cross_entropy")
    if not found:
        return
    logits, target, ignored, reduction = found
    if not is_data(logits) or not is_plain(target) or number(ignored) is None:
        return
    if value(logits).dim() != 2 or value(target).dim() != 1:
        return
    options = {"ignore_index": number(ignored), "reduction": reduction}
    logits = _unflattened(logits)
    shift = operands(logits, "getitem")
    index = shift[1] if shift and _keeps_rows(*shift) else None
    if shift and index:
        logits = unwidened(shift[0])

    def rows(x: Node | Call) -> Call:
        return Call("flatten", Call(operator.getitem, x, index) if index else x, 0, -2)

    if projection := _projection(logits):
        # Under autocast, the product is not in the dtype of its operands.
        hidden, weight = (Call("to", x, dtype(logits)) for x in projection)
        yield Match({node: fused("linear_cross_entropy", rows(hidden), weight, target, **options)})
    yield Match({node: fused("cross_entropy", rows(logits), target, **options)})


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


def _projection(node: Node) -> tuple[Node, Node | Call] | None:
    linear = operands(node, "linear")
    found = linear or operands(node, "matmul")
    if not found or not all(map(is_data, found)) or value(found[1]).dim() != 2:
        return None
    return found[0], found[1] if linear else Call("t", found[1])
