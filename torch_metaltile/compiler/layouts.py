"""Takes views in an order that gives the same ones, and a gradient that needs no copy."""

import operator

from torch.fx import Graph, Node

from .nodes import is_data, value


def unbind_before_permuting(graph: Graph) -> None:
    """Many models cut a fused projection by `qkv.permute(2, 0, 3, 1, 4).unbind(0)`.

    Its gradient is stacked in the permuted order, and then copied to the projection's.
    """
    for cut in graph.find_nodes(op="call_method", target="unbind"):
        turned = cut.args[0]
        is_permuted = (turned.op, turned.target, turned.kwargs) == ("call_method", "permute", {})
        if not is_permuted or cut.args[1:] not in ((), (0,)) or cut.kwargs or len(turned.users) > 1:
            continue
        whole, *order = turned.args
        order = order[0] if isinstance(order[0], tuple | list) else order
        is_taken_apart = all(user.target is operator.getitem for user in cut.users)
        if not (is_data(whole) and is_taken_apart and all(type(d) is int for d in order)):
            continue
        if any(not is_data(user) for user in cut.users) or not value(whole).requires_grad:
            continue
        first, *rest = (d % len(order) for d in order)
        cut.args = whole, first
        cut.meta["example_value"] = value(whole).unbind(first)
        graph.erase_node(turned)
        for piece in list(cut.users):
            _permute_after(graph, piece, [d - (d > first) for d in rest])


def _permute_after(graph: Graph, piece: Node, order: list[int]) -> None:
    with graph.inserting_after(piece):
        turned = graph.call_method("permute", (piece, order))
    piece.replace_all_uses_with(turned, lambda user: user is not turned)
    turned.meta = dict(piece.meta)
    piece.meta["example_value"] = value(piece.args[0])[piece.args[1]]
