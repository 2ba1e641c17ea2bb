"""The gated MLP, and the block around a set of experts, for any number of tokens."""

import torch
from torch import Tensor, nn

from ..._native import ops
from ...ops import FLOATS, product
from ...ops.fma import sigmoid_scalar_fma
from ...ops.gate import gelu_mul, silu_mul
from ...ops.linear import Activation
from ..admit import specimens
from ..admit.specimens import Arguments
from ..read import feed_forward as read
from ..read.blocks import Refusal
from ..read.code import Code
from ..read.feed_forward import Applied
from ..read.graph import Graph, arguments, child_input, either_way
from ..read.leaves import matrix
from ..read.modules import own_code
from ..read.readings import one_input, read_graph
from .adapters import project
from .program import Context, Function, Program
from .route import Route, Saved

# Each activation's name in the kernels.
_FUNCTIONS = {"silu": "Silu", "gelu": "Gelu", "gelu_tanh": "GeluTanh"}


def gated(gate: Tensor, up: Tensor, activation: Activation, out: Tensor | None = None) -> Tensor:
    if activation == "silu":
        return silu_mul(gate, up, out=out)
    return gelu_mul(gate, up, "none" if activation == "gelu" else "tanh", out=out)


class _Down(torch.autograd.Function):
    """The gated activation and the last projection. The activation is computed again, not kept."""

    @staticmethod
    def forward(
        ctx: Saved, gate: Tensor, up: Tensor, weight: Tensor, activation: Activation
    ) -> Tensor:
        ctx.save_for_backward(gate, up, weight)
        ctx.activation = activation
        return product(gated(gate, up, activation), weight)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Saved, grad: Tensor) -> tuple[Tensor | None, ...]:
        gate, up, weight = ctx.saved_tensors
        for_gate, for_up, _, _ = ctx.needs_input_grad
        rows = grad.reshape(-1, weight.shape[0])
        d_weight = rows.T @ gated(gate, up, ctx.activation).view(len(rows), -1).to(rows.dtype)
        if not (for_gate or for_up):
            return None, None, d_weight, None
        d_hidden = (rows @ weight.to(rows.dtype)).view(gate.shape).to(gate.dtype)
        function = _FUNCTIONS[ctx.activation]
        d_gate, _ = ops().gated_backward(d_hidden, gate, up, function, for_gate, False)
        # In place, since a checkpointed model's memory peaks here.
        d_up = gated(gate, d_hidden, ctx.activation, out=d_hidden) if for_up else None
        return d_gate, d_up, d_weight, None


def _are_plain(*values: object) -> bool:
    return all(type(x) is Tensor and x.dtype in FLOATS for x in values)  # type: ignore[attr-defined]


def _activated(
    module: nn.Module, context: Context, how: Applied, gate: Tensor, up: Tensor
) -> tuple[Tensor] | None:
    try:
        return (gated(gate, up, read.activation(module, how)),) if _are_plain(gate, up) else None
    except Refusal:
        return None


def _down(
    module: nn.Module, context: Context, how: Applied, name: str, gate: Tensor, up: Tensor
) -> tuple[Tensor] | None:
    # torch.compile chooses for itself what to save for backward, so `_Down` is for eager.
    if not torch.is_grad_enabled() or torch.compiler.is_compiling() or not _are_plain(gate, up):
        return None
    try:
        weight, activation = matrix(module, name), read.activation(module, how)
    except Refusal:
        return None
    suits = weight.requires_grad and (gate.shape, gate.dtype) == (up.shape, up.dtype) and up.numel()
    return (_Down.apply(gate, up, weight, activation),) if suits else None


def _with_shared(
    module: nn.Module, context: Context, gate: Tensor, shared: Tensor, routed: Tensor
) -> tuple[Tensor] | None:
    suits = _are_plain(gate, shared, routed) and shared.shape == routed.shape
    is_scalar = suits and gate.shape == (*shared.shape[:-1], 1)
    return (sigmoid_scalar_fma(gate, shared, routed),) if is_scalar else None


def _compiled(graph: Graph) -> tuple[Function, tuple[Applied, ...]]:
    program, applied = Program(graph), []
    for node in graph.having("mul"):
        found, user = read.gated(node), graph.only_user(node)
        if found and program.shorten([node], _activated, *found[1:]):
            applied.append(found.activation)
            if user and child_input(user, "linear"):
                program.shorten([user], _down, found.activation, user.name, found.gate, found.up)
    for node in graph.having("add"):
        for routed, weighted in either_way(node, "add"):
            for sigmoid, shared in either_way(weighted, "mul"):
                if gate := arguments(sigmoid, "sigmoid", "input"):
                    program.shorten([node], _with_shared, gate[0], shared, routed)
    if not program.has_shortcuts:
        raise Refusal("its forward has no gate")
    return program.function(), tuple(applied)


class FeedForwardRoute(Route[Function]):
    fuses = "gated activation"
    specimen = specimens.FeedForward()

    def read(self, module: nn.Module, code: Code) -> Function:
        return self._function(module, code, 3)

    def read_call(self, module: nn.Module, code: Code, x: Tensor, given: Arguments) -> Function:
        return self._function(module, code, x.dim())

    def _function(self, module: nn.Module, code: Code, rank: int) -> Function:
        function, applied = read_graph(module, _compiled, one_input(code, rank))
        for how in applied:
            read.activation(module, how)  # for its refusal
        return function

    def recognises(self, module: nn.Module, code: Code) -> None:
        read_graph(module, _compiled, one_input(code))

    def run(self, module: nn.Module, block: Function, x: Tensor, given: Arguments) -> object:
        return block(module, Context(project), {own_code(module, "it").parameters[0]: x})


class SharedExpertRoute(FeedForwardRoute):
    fuses = "shared expert's gate"
