"""Finds the parts of attention in a graph: RoPE, the norms before it, and the projections."""

from types import EllipsisType
from typing import NamedTuple

from .graph import Graph, Node, arguments, child_input, item_of, needed_for
from .layer import norm_input

TABLES = "position_embeddings"
# These only move, add and multiply elements. A function made of them is a polynomial, which one
# comparison on random numbers tells from any other: no clamp, cap or window can hide in it.
_POLYNOMIAL = frozenset(
    [
        "add",
        "sub",
        "mul",
        "neg",
        "cat",
        "concat",
        "stack",
        "flatten",
        "chunk",
        "split",
        "unbind",
        "unsqueeze",
        "repeat_interleave",
        "contiguous",
        "float",
        "to",
        "type_as",
        "floordiv",
    ]
)
# Each gives a tuple.
_CUTS = ("chunk", "split", "unbind")


class Rotated(NamedTuple):
    """A query or a key, from before its rotation to after it, where its heads come first."""

    source: Node
    result: Node
    # Whether `source` is `[B, T, heads, D]`.
    tokens_first: bool


class Rotation(NamedTuple):
    """A polynomial of the tables and of one or two tensors. Only a probe shows that it is RoPE."""

    cos: Node
    sin: Node
    heads: tuple[Rotated, ...]


class Projections(NamedTuple):
    """The linear children that alone read a module's input, and the one that gives its result."""

    inputs: tuple[str, ...]
    out: str
    # Whether the module returns more than that.
    in_tuple: bool


def _is_polynomial(node: Node) -> bool:
    """It must not depend on the number of tokens either, so only the last axis may be cut."""
    if node.op == "member":
        return node.name in ("shape", "dtype")
    if node.op == "size":
        return node.args[1:] == (-1,)
    if node.op in _CUTS:
        return -1 in (*node.args[2:], node.kwargs.get("dim")) or node.args[1:] == (-1,)
    if node.op != "getitem":
        return node.op in _POLYNOMIAL and not node.writes
    value, index = node.args
    if not isinstance(index, tuple):
        return index == -1 if value.op == "member" else value.op in _CUTS
    is_last = index[0] is Ellipsis or len(index) == 4
    return is_last and all(each in (Ellipsis, slice(None)) for each in index[:-1])


def turned(node: object) -> Node | None:
    """What a node is the transpose of, in its tokens and heads."""
    given = arguments(node, "transpose", "input dim0 dim1")
    return given[0] if given and given[1:] in ((1, 2), (2, 1), (-3, -2), (-2, -3)) else None


def _source(graph: Graph, result: Node, of_tables: set[Node]) -> Node | None:
    """The last node through which all that `result` is computed from has passed, but the tables."""
    frontier = {result}
    while len(frontier) > 1 or any(n in of_tables or n.op in _CUTS for n in frontier):
        node = max(frontier, key=graph.nodes.index)
        if not _is_polynomial(node):
            return None
        frontier.remove(node)
        frontier |= {
            operand
            for operand in node.operands
            if (operand.op, operand.name) != ("member", "dtype") and _has_data(operand)
        }
    return next(iter(frontier), None)


def _has_data(node: Node) -> bool:
    return any(each.op == "input" and each.name != TABLES for each in needed_for([node]))


def rotation(graph: Graph) -> Rotation | None:
    given = next((node for node in graph.having("input") if node.name == TABLES), None)
    tables = [[n for n in graph.nodes if given and item_of(n, i) is given] for i in (0, 1)]
    if [len(each) for each in tables] != [1, 1]:
        return None
    [cos], [sin] = tables
    region = {cos, sin}
    for node in graph.nodes:
        if region.intersection(node.operands) and _is_polynomial(node):
            region.add(node)
    heads = []
    for end in graph.nodes:
        leaves = end in region and any(user not in region for user in graph.users(end))
        if not leaves or end.op == "member" or not _has_data(end):
            continue
        if (source := _source(graph, end, region)) is None:
            return None
        after = graph.only_user(end)
        is_turned = after is not None and turned(after) is end
        heads.append(Rotated(source, after if after and is_turned else end, is_turned))
    inner = needed_for([h.result for h in heads], [cos, sin, *(h.source for h in heads)])
    ends = {each.result for each in heads if each.tokens_first}
    is_closed = all(_is_polynomial(node) or node in ends for node in inner)
    is_apart = len({each.source for each in heads}) == len(heads)
    return (
        Rotation(cos, sin, tuple(heads))
        if len(heads) in (1, 2) and is_closed and is_apart
        else None
    )


def before_norm(heads: Rotated) -> tuple[str, Rotated] | None:
    """The name of the child that the heads come from, which may be a norm, and from before it."""
    inner = turned(heads.source)
    call = inner or heads.source
    source = norm_input(call)
    if source is None:
        return None
    return call.name, Rotated(source, heads.result, heads.tokens_first != (inner is not None))


def pieces_of(graph: Graph, whole: Node) -> dict[int, Node] | None:
    """By their starts, the slices into which a fused projection's result is cut without a rest."""
    pieces, start = {}, 0
    for user in graph.users(whole):
        match arguments(user, "getitem", "input index"):
            case (_, (EllipsisType(), slice(step=None) as cut)) if (
                user and (cut.start or 0) == start
            ):
                pieces[start], start = user, cut.stop
            case _:
                return None
        if start is not None and (type(start) is not int or start <= max(pieces)):
            return None
    # Autograd forbids a write to a piece of a split.
    is_whole = start is None and len(pieces) > 1 and not any(node.writes for node in graph.nodes)
    return pieces if is_whole else None


def projections(graph: Graph) -> Projections | None:
    x, result = graph.x, graph.result[0] if isinstance(graph.result, tuple) else graph.result
    readers = [n for n in graph.users(x) if n is None or n.op not in ("size", "member")]
    members = [n.name for n in graph.having("member") if n.args[0] is x]
    if not readers or not {*members} <= {"dtype", "device"} or graph.users(result) != [None]:
        return None
    if any(child_input(n, "linear") is not x for n in readers) or not child_input(result, "linear"):
        return None
    names = [node.name for node in readers if node]
    every = [node.name for node in graph.having("call")]
    is_once = (
        all(every.count(name) == 1 for name in (*names, result.name)) and result not in readers
    )
    return Projections(tuple(names), result.name, result is not graph.result) if is_once else None
