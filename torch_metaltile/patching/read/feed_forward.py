"""Reads gated MLPs into blocks, or raises `Refusal`."""

from typing import NamedTuple

from torch import Tensor, nn

from ...ops.linear import Activation
from .blocks import MLP, Refusal
from .graph import Graph, Node, arguments, child_input, either_way, item_of
from .leaves import projections
from .modules import bypass
from .readings import one_input, read_graph

_GELUS: dict[object, Activation] = {"none": "gelu", "tanh": "gelu_tanh"}


class Applied(NamedTuple):
    """An activation as a forward applies it: by one of torch's functions, or else by a child."""

    function: Activation | None
    child: str = ""


class Gated(NamedTuple):
    """`activation(gate) * up`."""

    result: Node
    activation: Applied
    gate: Node
    up: Node


class _Form(NamedTuple):
    # One projection that gives the gate and then up, or one for each.
    inputs: tuple[str, ...]
    activation: Applied
    down: str


def _function(node: object) -> tuple[Activation, Node] | None:
    if given := arguments(node, "silu", "input"):
        return "silu", given[0]
    if (given := arguments(node, "gelu", "input", approximate="none")) and given[1] in _GELUS:
        return _GELUS[given[1]], given[0]
    return None


def gated(node: Node) -> Gated | None:
    for activated, up in either_way(node, "mul"):
        if not isinstance(up, Node):
            continue
        if gate := child_input(activated, "activation"):
            return Gated(node, Applied(None, activated.name), gate, up)
        if found := _function(activated):
            return Gated(node, Applied(found[0]), found[1], up)
    return None


def _whole_function(graph: Graph) -> Activation:
    found = _function(graph.result)
    if not found or found[1] is not graph.x or not graph.is_all_for(graph.result):
        raise Refusal("its forward is neither SiLU nor GELU")
    return found[0]


def activation(parent: nn.Module, applied: Applied) -> Activation:
    if applied.function is not None:
        return applied.function
    module, code = bypass(parent, applied.child, None)
    origin, name = code.stock.__module__, code.stock.__name__
    if (origin, name) == ("transformers.activations", "NewGELUActivation"):
        return "gelu_tanh"  # whose forward spells out the formula
    try:
        return read_graph(module, _whole_function, one_input(code))
    except Refusal:
        raise Refusal(f"{applied.child} is a {name}, which is neither SiLU nor GELU") from None


def halved(found: Gated) -> Node | None:
    """What the gate and up are the first and the second half of."""
    both = item_of(found.gate, 0)
    given = arguments(both, "chunk", "input chunks", dim=0)
    return given[0] if given and given[1:] == (2, -1) and item_of(found.up, 1) is both else None


def _form(graph: Graph) -> _Form:
    hidden = child_input(graph.result, "linear")
    found = hidden and gated(hidden)
    if found and graph.is_all_for(graph.result):
        inputs = [whole] if (whole := halved(found)) else [found.gate, found.up]
        if all(child_input(node, "linear") is graph.x for node in inputs):
            return _Form(tuple(n.name for n in inputs), found.activation, graph.result.name)
    raise Refusal("its forward is not a gated MLP")


def mlp(parent: nn.Module, name: str, rank: int = 3) -> MLP:
    module, code = bypass(parent, name, None)
    try:
        form = read_graph(module, _form, one_input(code, rank))
    except Refusal as refusal:
        raise Refusal(f"in {name}, {refusal.args[0]}") from None
    *inputs, down = projections(module, *form.inputs, form.down)
    if any(each.bias is not None for each in inputs):
        raise Refusal(f"{' or '.join(form.inputs)} has a bias")
    weights: list[Tensor] = [each.weight for each in inputs]
    return MLP(tuple(weights), activation(module, form.activation), down, (*form.inputs, form.down))
