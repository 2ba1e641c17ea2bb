"""Finds the branches of a decoder layer in its graph."""

from typing import NamedTuple

from .graph import Graph, Node, arguments, child_input, either_way, item_of


class Branch(NamedTuple):
    """`residual + dropouts(block(norm(x), ...))`, or as much of it as is in one piece."""

    norm: str | None
    block: str
    # Whether the block takes further arguments, as attention does.
    mixes: bool
    # Whether the layer takes the first item of its result: True, False, or None if it looks first.
    indexed: bool | None
    dropouts: tuple[str, ...]
    adds: bool


class Found(NamedTuple):
    branch: Branch
    call: Node
    x: Node
    # The call's other arguments.
    positional: tuple[object, ...]
    keywords: dict[str, object]
    # The block's hidden states, and then what the branch gives.
    hidden: Node
    residual: Node | None
    result: Node


def norm_input(node: object) -> Node | None:
    """That of a child which may be a norm, with a weight or without."""
    return child_input(node, "leaf") or child_input(node, "activation")


def _branch(graph: Graph, call: Node) -> Found | None:
    keywords = dict(call.kwargs)
    x = call.args[0] if call.args else keywords.pop("hidden_states", None)
    if not isinstance(x, Node):
        return None
    hidden, user, indexed = call, graph.only_user(call), False
    if user and (item_of(user, 0) is call or arguments(user, "untupled", "input")):
        hidden, indexed = user, True if user.op == "getitem" else None  # type: ignore[assignment]
    elif any(each is None or each.op == "getitem" for each in graph.users(call)):
        return None

    end, dropouts = hidden, []
    while (user := graph.only_user(end)) and child_input(user, "dropout"):
        end = user
        dropouts.append(end.name)
    others = [
        b for a, b in either_way(user, "add") if a is end and isinstance(b, Node) and b is not a
    ]
    source = norm_input(x) if graph.only_user(x) is call else None
    mixes = bool(call.args[1:] or keywords)
    name = x.name if source else None
    branch = Branch(
        name, call.name, mixes, indexed, tuple(dropouts if others else ()), bool(others)
    )
    residual, result = (others[0], user) if others and user else (None, hidden)
    return Found(branch, call, source or x, call.args[1:], keywords, hidden, residual, result)


def branches(graph: Graph) -> list[Found]:
    found = (_branch(graph, call) for call in graph.having("call") if call.kind == "block")
    return [each for each in found if each]


def sums_before_norms(graph: Graph) -> list[tuple[Node, Node]]:
    """Each sum of two tensors that nothing changes later, with a child that may be its norm."""
    written = [node.args[0] for node in graph.nodes if node.writes and node.args]
    pairs = ((norm_input(call), call) for call in graph.having("call"))
    return [
        (total, call)
        for total, call in pairs
        if total and total not in written and len(total.operands) == 2 and either_way(total, "add")
    ]
