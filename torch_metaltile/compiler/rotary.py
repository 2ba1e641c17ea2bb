"""Patterns: rotary position embeddings, and the norm of each head before them."""

import operator
from collections.abc import Iterator
from typing import NamedTuple, TypeVar, cast

import torch
from torch.fx import Node

from .nodes import (
    both_ways,
    dtype,
    equal,
    factors,
    is_axis,
    is_data,
    made_by,
    operands,
    storage,
    uncopied,
    value,
)
from .rewrite import Call, Match, fused

Heads = TypeVar("Heads", Node, Call)


class Rotation(NamedTuple):
    result: Node
    total: Node  # The rotated channels alone.
    x: Node
    cos: Node
    sin: Node


def rope(node: Node) -> Iterator[Match]:
    """`x * cos + rotate_half(x) * sin`, paired with the previous rotation by the same angles."""
    k = _rotation(node)
    if not k:
        return
    if q := _partner(k):
        yield _match([q, k])
    yield _match([k])


def qk_norm_rope(node: Node) -> Iterator[Match]:
    """A `rope` of two `rms_norm`s with the same options."""
    if node.meta.get("metaltile") != "rope":
        return
    cos, sin = node.args[2:]
    q, k = (_before_norm(cast(Node, x)) for x in node.args[:2])
    if not q or not k:
        return
    (q_norm, q_input), (k_norm, k_input) = q, k
    (x, q_weight, eps), (_, k_weight, k_eps) = q_norm.args, k_norm.args
    if not q_weight or not k_weight or (eps, q_norm.kwargs) != (k_eps, k_norm.kwargs):
        return
    options = dict(q_norm.kwargs)
    if options.pop("out_dtype") == torch.promote_types(value(x).dtype, value(cos).dtype):
        both = fused("qk_norm_rope", q_input, k_input, q_weight, k_weight, cos, sin, eps, **options)
        yield Match({user: Call(operator.getitem, both, user.args[1]) for user in node.users})


def _before_norm(node: Node) -> tuple[Node, object] | None:
    """The norm that gives `node`, and its input, transposed as its result is."""
    node = uncopied(node)
    if node.meta.get("metaltile") == "rms_norm":
        return node, node.args[0]
    swap = operands(node, "transpose")
    if swap and {*swap[1:]} <= {0, 1, 2, -4, -3, -2} and (inner := _before_norm(swap[0])):
        return inner[0], Call("transpose", inner[1], *swap[1:])
    return None


def _match(rotations: list[Rotation]) -> Match:
    first, last = rotations[0], rotations[-1]
    batch, heads, tokens = -4, -3, -2
    shape = (1, 1, 1, *value(first.cos).shape)
    by_token = not (equal(shape[heads], 1) and equal(shape[tokens], value(first.x).shape[tokens]))

    def heads_first(x: Heads) -> Heads | Call:
        return Call("transpose", x, 1, 2) if by_token else x

    def angles(node: Node) -> Call:
        missing = -batch - value(node).dim()
        full = Call(operator.getitem, node, (None,) * missing) if missing else node
        # Angles that differ between heads keep four dimensions, which the op refuses.
        return Call("squeeze", full, tokens if by_token else heads)

    q = heads_first(first.x)
    k = heads_first(last.x) if last is not first else Call("narrow", Call("detach", q), 1, 0, 0)
    both = fused("rope", q, k, angles(first.cos), angles(first.sin))
    results = {each.result: heads_first(both.result(i)) for i, each in enumerate(rotations)}
    return Match(results, duplicates=(last.cos, last.sin))


def _partner(k: Rotation) -> Rotation | None:
    node = k.result.prev
    while node.op != "root":
        if (q := _rotation(node)) and q.total is not k.total:
            return q if _same_view(q.cos, k.cos) and _same_view(q.sin, k.sin) else None
        node = node.prev
    return None


def _same_view(a: object, b: object) -> bool:
    if a is b:
        return True
    return (
        isinstance(a, Node)
        and isinstance(b, Node)
        and any(operands(a, kind) and operands(b, kind) for kind in ("getitem", "unsqueeze"))
        and storage(a) == storage(b)
        and bool(a.args and b.args)
        and (a.args[1:], a.kwargs) == (b.args[1:], b.kwargs)
        and _same_view(a.args[0], b.args[0])
    )


def _rotation(node: Node) -> Rotation | None:
    total, passed = _joined(node) or (node, None)
    whole = _sliced_from(passed)
    for straight, crossed in both_ways(operands(total, "add")):
        for x, cos in factors(straight):
            if value(x).dim() != 4 or not 2 <= value(cos).dim() <= 4:
                continue
            width = value(x).shape[-1]
            for turned, sin in factors(crossed):
                if not _is_turned(turned, x, whole) or not equal(value(cos).shape[-1], width):
                    continue
                if not equal(value(sin).shape, value(cos).shape):
                    continue
                if passed is None:
                    return Rotation(node, total, x, cos, sin)
                if whole and _are_channels(x, whole, 0, width) and dtype(node) == dtype(total):
                    rest = value(whole).shape[-1] - width
                    if _are_channels(passed, whole, width, rest):
                        return Rotation(node, total, whole, cos, sin)
    return None


def _joined(node: Node) -> tuple[Node, Node] | None:
    """Two tensors that are concatenated in their last dimension."""
    cat = operands(node, "cat")
    if cat and isinstance(cat[0], list | tuple) and len(cat[0]) == 2 and is_axis(cat[1], node, -1):
        return cat[0][0], cat[0][1]
    return None


def _is_turned(node: Node, x: Node, whole: Node | None) -> bool:
    """Whether `node` is `rotate_half(x)`. `x` may be the first channels of `whole`."""
    halves = _joined(node)
    negated = made_by(halves[0], "neg") if halves else None
    if not halves or not negated:
        return False
    half = value(x).shape[-1] // 2
    return all(
        _are_channels(part, x, start, half) or (whole and _are_channels(part, whole, start, half))
        for part, start in ((halves[1], 0), (negated[0], half))
    )


def _sliced_from(node: Node | None) -> Node | None:
    found = operands(node, "getitem") or operands(node, "narrow")
    source = (operands(found[0], "split") or found)[0] if found else None
    return source if is_data(source) else None


def _are_channels(
    part: Node, whole: Node, start: int | torch.SymInt, count: int | torch.SymInt
) -> bool:
    """Whether `part` is `whole[..., start : start + count]`, however that was spelt."""
    if part is not whole and (_sliced_from(part) is not whole or storage(part) != storage(whole)):
        return False
    a, b = value(part), value(whole)
    return (
        equal(a.shape, (*b.shape[:-1], count))
        and equal(a.stride(), b.stride())
        and equal(a.storage_offset(), b.storage_offset() + start * b.stride(-1))
        and not equal(b.stride(-1), 0)
    )
