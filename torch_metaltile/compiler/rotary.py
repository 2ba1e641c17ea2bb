"""Patterns: rotary position embeddings, and the norm of each head before them."""

import itertools
import math
import operator
from collections.abc import Iterator
from typing import NamedTuple, TypeVar, cast

import torch
from torch.fx import Node

from .nodes import (
    before_rounding,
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
    unwidened,
    value,
)
from .rewrite import Call, Match, fused

Heads = TypeVar("Heads", Node, Call)
Size = int | torch.SymInt

VIEWS = ("getitem", "narrow", "unsqueeze", "reshape", "to")


class Form(NamedTuple):
    interleaved: bool = False
    half_tables: bool = False
    backwards: bool = False  # by the negatives of the angles


Found = tuple[Node, tuple[Node, ...], tuple[Node, ...], Form]  # x, its tables and its form


class Rotation(NamedTuple):
    result: Node
    total: Node  # The rotated channels alone.
    x: Node
    # Each table once for each time that it is used.
    cosines: tuple[Node, ...]
    sines: tuple[Node, ...]
    form: Form


def rope(node: Node) -> Iterator[Match]:
    """A rotation of pairs of channels, along with the previous one by the same angles."""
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
        both = fused(
            "qk_norm_rope",
            q_input,
            k_input,
            q_weight,
            k_weight,
            cos,
            sin,
            eps,
            **options,
            **node.kwargs,
        )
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
    shape = (1, 1, 1, *value(first.cosines[0]).shape)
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
    cos, sin = angles(first.cosines[0]), angles(first.sines[0])
    options = {**first.form._asdict(), "out_dtype": dtype(first.result)}
    both = fused(
        "rope", q, k, cos, Call("neg", sin) if options.pop("backwards") else sin, **options
    )
    results = {each.result: heads_first(both.result(i)) for i, each in enumerate(rotations)}
    tables = [table for each in rotations for table in (*each.cosines, *each.sines)]
    return Match(results, duplicates=tables)


def _partner(k: Rotation) -> Rotation | None:
    node = k.result.prev
    while node.op != "root":
        if (q := _rotation(node)) and q.total is not k.total:
            alike = (q.form, dtype(q.result)) == (k.form, dtype(k.result))
            tables = (q.cosines[0], k.cosines[0]), (q.sines[0], k.sines[0])
            return q if alike and all(_same_view(*pair) for pair in tables) else None
        node = node.prev
    return None


def _viewed(node: Node) -> list[Node]:
    """`node`, and then each tensor that the one before is a view of."""
    found = next(filter(None, (operands(node, kind) for kind in VIEWS)), None)
    if not found or not is_data(source := (operands(found[0], "split") or found)[0]):
        return [node]
    is_view = dtype(source) == dtype(node) and storage(source) == storage(node)
    return [node, *_viewed(source)] if is_view else [node]


def _same_view(a: Node, b: Node) -> bool:
    x, y = value(a), value(b)
    return (
        _viewed(a)[-1] is _viewed(b)[-1]
        and equal((*x.shape, x.storage_offset()), (*y.shape, y.storage_offset()))
        and equal(x.stride(), y.stride())
    )


def _rotation(node: Node) -> Rotation | None:
    result = before_rounding(node) or uncopied(node)
    joined = _joined(result)
    for total, passed in [(result, None), *([joined] if joined else [])]:
        whole = _sliced_from(passed)
        for x, cosines, sines, form in (*_by_whole_tables(total, whole), *_by_half_tables(total)):
            if value(x).dim() != 4 or not 2 <= value(cosines[0]).dim() <= 4:
                continue
            width = value(x).shape[-1]
            shape = (*value(cosines[0]).shape[:-1], width // 2 if form.half_tables else width)
            if not all(equal(value(each[0]).shape, shape) for each in (cosines, sines)):
                continue
            if passed is None:
                return Rotation(node, total, unwidened(x), cosines, sines, form)
            if whole and _are_channels(x, whole, 0, width) and dtype(result) == dtype(total):
                rest = value(whole).shape[-1] - width
                if _are_channels(passed, whole, width, rest):
                    return Rotation(node, total, whole, cosines, sines, form)
    return None


def _by_whole_tables(total: Node, whole: Node | None) -> Iterator[Found]:
    """`x * cos + turned(x) * sin`. `x` may be the first channels of `whole`."""
    for straight, crossed in both_ways(operands(total, "add")):
        for turned, sin in factors(crossed):
            halves, interleaved = _pairs(unwidened(turned))
            if not halves or not (negated := made_by(halves[0], "neg")):
                continue
            for x, cos in factors(straight):
                width = value(x).shape[-1:]
                sources = filter(None, (x, unwidened(x), whole))
                if width and any(
                    _are_pairs(halves[1], negated[0], each, width[0], interleaved)
                    for each in sources
                ):
                    narrow = dtype(unwidened(cos)) == dtype(unwidened(sin))
                    tables = [unwidened(each) if narrow else each for each in (cos, sin)]
                    yield x, (tables[0],), (tables[1],), Form(interleaved)


def _by_half_tables(total: Node) -> Iterator[Found]:
    """`x1 * cos - x2 * sin` beside `x2 * cos + x1 * sin`, or the same with the other signs."""
    halves, interleaved = _pairs(total)
    readings = itertools.product(*map(_mixtures, halves)) if halves else ()
    for (x1, cos, x2, sin, sign), (y2, cos2, y1, sin2, sign2) in readings:
        twins = (x1, y1), (x2, y2), (cos, cos2), (sin, sin2)
        if sign == sign2 or not all(_same_view(*pair) for pair in twins):
            continue
        for x in _viewed(x1)[1:]:
            width = value(x).shape[-1:]
            if width and _are_pairs(x1, x2, x, width[0], interleaved):
                yield x, (cos, cos2), (sin, sin2), Form(interleaved, True, sign > 0)


def _mixtures(node: Node) -> Iterator[tuple[Node, Node, Node, Node, int]]:
    """Each way to read `node` as `a * cos + sign * b * sin`."""
    added, taken = made_by(node, "add"), made_by(node, "sub")
    terms = added or taken
    for (first, one), (second, other) in both_ways(
        terms and ((terms[0], 1), (terms[1], 1 if added else -1))
    ):
        for (sign, a, cos), (sign2, b, sin) in itertools.product(_signed(first), _signed(second)):
            if one * sign > 0:
                yield a, cos, b, sin, other * sign2


def _signed(product: Node) -> Iterator[tuple[int, Node, Node]]:
    """Each way to read a product as `sign * part * table`."""
    for pair in factors(product):
        negated = [made_by(each, "neg") for each in pair]
        part, table = (
            found[0] if found else each for found, each in zip(negated, pair, strict=True)
        )
        yield (-1) ** sum(map(bool, negated)), unwidened(part), table


def has_unswapped_halves(node: Node) -> bool:
    """Whether `node` is `x * cos + cat((-a, b)) * sin`, for parts of `x` that make no rotation."""
    for straight, crossed in both_ways(operands(node, "add")):
        for (x, _), (turned, _) in itertools.product(factors(straight), factors(crossed)):
            halves, _ = _pairs(unwidened(turned))
            if halves and (negated := made_by(halves[0], "neg")) and x in _viewed(negated[0]):
                return not any(_by_whole_tables(node, None))
    return False


def _pairs(node: Node) -> tuple[tuple[Node, Node] | None, bool]:
    """The two tensors that make up the channels of `node`, and whether they are interleaved."""
    flat = operands(node, "reshape")
    stack = operands(flat[0], "stack") if flat else None
    if flat and stack and isinstance(stack[0], list | tuple) and len(stack[0]) == 2:
        sizes = tuple(value(flat[0]).shape)
        merged = (*sizes[:-2], math.prod(sizes[-2:]))
        if is_axis(stack[1], flat[0], -1) and equal(value(node).shape, merged):
            return (stack[0][0], stack[0][1]), True
    return _joined(node), False


def _are_pairs(first: Node, second: Node, x: Node, width: Size, interleaved: bool) -> bool:
    """Whether these hold the two members of each pair, among the first `width` channels of `x`."""
    half, step = width // 2, 2 if interleaved else 1
    return (
        equal(2 * half, width)
        and _are_channels(first, x, 0, half, step)
        and _are_channels(second, x, 1 if interleaved else half, half, step)
    )


def _joined(node: Node) -> tuple[Node, Node] | None:
    """Two tensors that are concatenated in their last dimension."""
    cat = operands(node, "cat")
    if cat and isinstance(cat[0], list | tuple) and len(cat[0]) == 2 and is_axis(cat[1], node, -1):
        return cat[0][0], cat[0][1]
    return None


def _sliced_from(node: Node | None) -> Node | None:
    found = operands(node, "getitem") or operands(node, "narrow")
    source = (operands(found[0], "split") or found)[0] if found else None
    return source if is_data(source) else None


def _are_channels(part: Node, whole: Node, start: Size, count: Size, step: int = 1) -> bool:
    """Whether `part` is `whole[..., start::step][..., :count]`, however that was spelt."""
    if whole not in _viewed(part):
        return False
    a, b = value(part), value(whole)
    steps = zip(a.shape, a.stride(), (*b.stride()[:-1], step * b.stride(-1)), strict=False)
    return (
        equal(a.shape, (*b.shape[:-1], count))
        and all(equal(n, 1) or equal(got, wanted) for n, got, wanted in steps)
        and equal(a.storage_offset(), b.storage_offset() + start * b.stride(-1))
        and not equal(b.stride(-1), 0)
    )
