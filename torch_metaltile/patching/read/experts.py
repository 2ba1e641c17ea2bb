"""Reads experts, their router and the block around them into blocks, or raises `Refusal`."""

from typing import Any, NamedTuple

import torch
from torch import nn

from .blocks import Experts, Mixture, Refusal, Router, SharedExpert
from .code import Code, code_of
from .copies import has_usual_loop
from .feed_forward import Applied, activation, gated, halved, mlp
from .graph import Graph, Node, arguments, child_input, either_way, item_of, needed_for
from .leaves import matrix, require_one_dtype
from .modules import bypass, parameter
from .norms import converted, unwidened
from .readings import one_input, read_graph

# The attributes that transformers' experts functions read, each with the one value that we fuse.
_PLAIN = (("has_gate", True), ("has_post_expert_norm", False), ("_is_expert_parallel", False))


class _Gate(NamedTuple):
    activation: Applied
    # Of `clamped_silu`, whose gate and up take turns in the columns.
    alpha: float = 0.0
    limit: float = 0.0


def _clamped_columns(node: object, x: Node, first: int | None) -> tuple[object, object] | None:
    """The bounds to which every second column of x, from `first` on, is clamped."""
    given = arguments(node, "clamp", "input", min=None, max=None)
    return given[1:] if given and item_of(given[0], (..., slice(first, None, 2))) is x else None


def _gate(graph: Graph) -> _Gate:
    x, result = graph.x, graph.result
    if isinstance(result, Node) and graph.is_all_for(result):
        if (found := gated(result)) and halved(found) is x:
            return _Gate(found.activation)
        spellings = (
            (up, one, gate, scaled, alpha)
            for raised, glu in either_way(result, "mul")
            for up, one in either_way(raised, "add")
            for gate, sigmoid in either_way(glu, "mul")
            for scaled, alpha in either_way(
                (arguments(sigmoid, "sigmoid", "input") or [0])[0], "mul"
            )
        )
        for up, one, gate, scaled, alpha in spellings:
            match _clamped_columns(gate, x, None), _clamped_columns(up, x, 1), alpha:
                case ((None, int() | float() as limit), bounds, int() | float()):
                    if bounds == (-limit, limit) and one == 1 and scaled is gate:
                        return _Gate(Applied("clamped_silu"), float(alpha), float(limit))
    raise Refusal("its _apply_gate is not known")


def is_experts(module: nn.Module) -> bool:
    """Whether it has the attributes that transformers' experts functions read."""
    return "gate_up_proj" in module._parameters and "has_gate" in module.__dict__


def experts(given: nn.Module, code: Code, name: str) -> Experts:
    from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS

    module: Any = given
    if not is_experts(module) or "experts_interface" not in code.decorated_with:
        raise Refusal(f"{name} does not go through transformers' experts interface")
    implementation = module.config._experts_implementation
    if implementation in ALL_EXPERTS_FUNCTIONS:
        refusal = code_of(ALL_EXPERTS_FUNCTIONS[implementation]).refusal
        if refusal is not None:
            raise Refusal(refusal)
    elif not has_usual_loop(type(module)):
        raise Refusal(f"{name} has a loop of its own over the experts")
    for attribute, plain in _PLAIN:
        if getattr(module, attribute, plain) != plain:
            raise Refusal(f"{name} has {attribute}={not plain}")
    gate_up, down = parameter(module, name, "gate_up_proj"), parameter(module, name, "down_proj")
    require_one_dtype(gate_up, down)
    biases = None
    if module.has_bias:
        biases = (
            parameter(module, name, "gate_up_proj_bias"),
            parameter(module, name, "down_proj_bias"),
        )
        require_one_dtype(gate_up, biases[0])
        require_one_dtype(gate_up, biases[1])
    gate = read_graph(module, _gate, ((code.gate_parameter, 2),), "_apply_gate")
    applied = activation(module, gate.activation)
    return Experts(gate_up, applied, down, biases, module.is_transposed, gate.alpha, gate.limit)


def _reshaped(node: object) -> object:
    """Under any reshapes. Before a matrix, they can only have changed the leading sizes."""
    while isinstance(node, Node) and node.op in ("view", "reshape") and not node.kwargs:
        if any(isinstance(each, torch.dtype) for each in node.args):
            break
        node = node.args[0]
    return node


class _Choice(NamedTuple):
    weight: str
    bias: str | None
    top_k: int
    renormalize: bool
    # The places of the weights and the ids in the router's result.
    places: tuple[int, int]


def _softmax_of(node: object, is_matrix: bool) -> object:
    given = arguments(node, "softmax", "input dim", dtype=None)
    is_last = given and (given[1] == -1 or (given[1] == 1 and is_matrix))
    return unwidened(given[0]) if given and is_last else None


def _renormalizes(weights: object, top: Node, of_logits: bool, is_matrix: bool) -> bool | None:
    """None unless the weights are the chosen experts' softmax, among all or among themselves."""
    weights = converted(weights)[0]
    if of_logits:
        return True if item_of(_softmax_of(weights, is_matrix), 0) is top else None
    if item_of(weights, 0) is top:
        return False
    match arguments(weights, "truediv itruediv", "input other"):
        case (values, total) if item_of(values, 0) is top:
            summed = arguments(total, "sum", "input dim", keepdim=False)
            return True if summed == (values, -1, True) else None
    return None


def _choice(graph: Graph) -> _Choice:
    tops, result = graph.having("topk"), graph.result
    given = tops and arguments(tops[0], "topk", "input k", dim=-1, largest=True, sorted=True)
    if (
        given
        and given[2:4] == (-1, True)
        and isinstance(result, tuple)
        and graph.is_all_for(result)
    ):
        logits = _softmax_of(given[0], graph.rank == 2) or given[0]
        product = arguments(logits, "linear", "input weight", bias=None) or (None, None, None)
        own = [
            isinstance(n, Node) and n.op == "attribute" and n.name.isidentifier() for n in product
        ]
        is_linear = _reshaped(product[0]) is graph.x and own[1] and (own[2] or product[2] is None)
        ids = [i for i, node in enumerate(result) if item_of(node, 1) is tops[0]]
        for i, weights in enumerate(result if is_linear and ids and type(given[1]) is int else ()):
            renormalize = _renormalizes(weights, tops[0], logits is given[0], graph.rank == 2)
            # A write, such as a division in place, must be part of what the weights were read as.
            writes = {node for node in graph.nodes if node.writes}
            if renormalize is not None and writes <= needed_for([weights]):
                bias = product[2] and product[2].name
                return _Choice(product[1].name, bias, given[1], renormalize, (i, ids[0]))
    raise Refusal("its forward is not a softmax and a choice of the largest")


class _Form(NamedTuple):
    router: str
    # Whether it is given rows, and the places of the weights and the ids in its result.
    takes_rows: bool
    places: tuple[int, int]
    experts: str
    shared: str | None
    shared_rank: int
    shared_gate: str | None
    returns_tuple: bool


def _shared(node: object, x: Node) -> tuple[Node, str | None] | None:
    """The call of a shared expert, and the name of its gate."""
    if isinstance(node, Node) and _reshaped(child_input(node, "block")) is x:
        return node, None
    for sigmoid, call in either_way(node, "mul"):
        gate = (arguments(sigmoid, "sigmoid", "input") or [None])[0]
        given = child_input(call, "block")
        if gate and _reshaped(given) is x and child_input(gate, "linear") is given:
            return call, gate.name
    return None


def _has_shape_of(node: object, x: Node) -> bool:
    """Whether it is a reshape to `[B, T, width]`, with the first two sizes of x."""
    if not isinstance(node, Node) or _reshaped(node) is node:
        return False
    sizes = node.args[1] if isinstance(node.args[1], tuple) else node.args[1:]
    return len(sizes) == 3 and [arguments(s, "size", "x d") for s in sizes[:2]] == [(x, 0), (x, 1)]


def _form(graph: Graph) -> _Form:
    x, returns_tuple = graph.x, isinstance(graph.result, tuple)
    result = graph.result[0] if returns_tuple else graph.result
    total = _reshaped(result)
    for routed, other in [(total, None), *either_way(total, "add")]:
        call, shared = _reshaped(routed), _shared(other, x)
        given = arguments(call, "call", "hidden_states top_k_index top_k_weights")
        if not given or (other and not shared) or not graph.is_all_for(result):
            continue
        ids, weights = (arguments(each, "getitem", "input index") for each in given[1:])
        if not ids or not weights or ids[0] is not weights[0] or _reshaped(given[0]) is not x:
            continue
        router, is_shaped = ids[0], _has_shape_of(result, x) or _has_shape_of(routed, x)
        scored = child_input(router, "leaf") or child_input(router, "block")
        places = weights[1], ids[1]
        if is_shaped and _reshaped(scored) is x and all(type(i) is int for i in places):
            assert isinstance(call, Node)
            name, gate = (shared[0].name, shared[1]) if shared else (None, None)
            rank = 3 if shared and shared[0].args[0] is x else 2
            return _Form(
                router.name, scored is not x, places, call.name, name, rank, gate, returns_tuple
            )
    raise Refusal("its forward is not a router and its experts")


def _router(block: nn.Module, form: _Form) -> Router | None:
    """None for one that has to be called."""
    module, code = bypass(block, form.router, None)  # a hook would see the call of a rehearsal
    try:
        choice = read_graph(module, _choice, one_input(code, 2 if form.takes_rows else 3))
        weight = parameter(module, form.router, choice.weight)
        bias = None if choice.bias is None else parameter(module, form.router, choice.bias)
    except Refusal:
        return None
    is_right = choice.places == form.places and (bias is None or form.shared_gate is None)
    return Router(weight, bias, choice.top_k, choice.renormalize) if is_right else None


def mixture(layer: nn.Module, name: str) -> Mixture:
    module, code = bypass(layer, name, None)
    try:
        form = read_graph(module, _form, one_input(code))
    except Refusal as refusal:
        raise Refusal(f"in {name}, {refusal.args[0]}") from None
    block = experts(*bypass(module, form.experts, None), form.experts)
    router = _router(module, form)
    if router is not None and router.weight.dtype != block.gate_up.dtype:
        router = None
    shared = None
    if form.shared is not None:
        gate = None if form.shared_gate is None else matrix(module, form.shared_gate)
        shared = SharedExpert(mlp(module, form.shared, form.shared_rank), gate, form.shared)
        if shared.mlp.down.bias is not None:
            raise Refusal(f"the last projection of {form.shared} has a bias")
        require_one_dtype(block.gate_up, shared.mlp.down.weight)
        require_one_dtype(block.gate_up, block.gate_up if gate is None else gate)
    called = getattr(module, form.router), form.takes_rows, form.places
    return Mixture(router, called, block, shared, form.returns_tuple)
