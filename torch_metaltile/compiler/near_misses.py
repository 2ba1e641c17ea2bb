"""Says why a part of the graph that looks like one of our ops matched no pattern."""

from collections.abc import Iterator

import torch
from torch.fx import Node

from . import attention, losses, norms, rotary
from .nodes import dtype, is_axis, is_data, kind, number, operands, unwidened, value

NOT_THE_LAST = "it is not over the last dimension alone"
EPS_FROM_DATA = "its eps comes from a tensor"


def near_miss(node: Node) -> tuple[str, str] | None:
    """The op's name, and the reason."""
    return next(_reasons(node), None)


def _reasons(node: Node) -> Iterator[tuple[str, str]]:
    if isinstance(reason := attention.match_or_reason(node), str):
        yield "attention", reason
    if reason := losses.obstacle(node):
        yield "cross_entropy", reason
    for name in ("layer_norm", "rms_norm"):
        if found := operands(node, name):
            if len(value(found[1])) != 1:
                yield name, NOT_THE_LAST
            elif found[-1] is not None and number(found[-1]) is None:
                yield name, EPS_FROM_DATA
    for x, mean, eps in norms.scalings(node):
        if not (found := operands(mean, "mean")) or not norms.is_square_of(found[0], x):
            continue
        if not is_axis(found[1], found[0], -1):
            yield "rms_norm", NOT_THE_LAST
        elif dtype(found[0]) != torch.float32:
            yield "rms_norm", "its squares are in 16 bits; widen them with .float()"
        elif number(eps) is None:
            yield "rms_norm", EPS_FROM_DATA
    if rotary.has_unswapped_halves(node):
        yield "rope", "its second term is not the pairs of the first, swapped and with one negated"
    if node.target is torch.view_as_real and kind(node.args[0]) == "mul":
        yield "rope", "it is in complex numbers; write it with cos and sin"
    if getattr(node.target, "__name__", node.target) in ("imul", "mul_") and is_data(node):
        activations = {"silu": "silu_mul", "gelu": "gelu_mul", "sigmoid": "sigmoid_mul"}
        for factor in filter(is_data, node.all_input_nodes):
            if op := activations.get(kind(unwidened(factor)) or ""):
                yield op, "its product is in place"
