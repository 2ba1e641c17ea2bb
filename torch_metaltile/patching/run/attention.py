"""Runs an attention module on the fused ops."""

import itertools
from typing import Any, NamedTuple

from torch import Tensor, nn

from ...ops.gate import sigmoid_mul
from ..admit import specimens
from ..admit.setting import Setting, setting_of
from ..admit.specimens import CACHE_NAMES, Arguments
from ..read import attention as read
from ..read.attention import TABLES, Projections, Rotated, Rotation
from ..read.blocks import Refusal
from ..read.code import Code
from ..read.graph import Graph, Node, arguments, either_way, item_of
from ..read.modules import own_code
from ..read.readings import read_graph, signature_of, usual_signature
from .adapters import project
from .program import Context, Function, Program
from .rotation import Probe, Rotate, rotated
from .route import Mixer, MixerRoute


class Compiled(NamedTuple):
    function: Function
    projections: Projections | None
    rotates: bool


def _shorten_rotation(
    program: Program, graph: Graph, found: Rotation
) -> tuple[Rotate, list[Node]] | None:
    """Gives the widest shortcut that has been put in, and the heads that it starts from."""
    probe, results, widest = Probe(graph, found), [each.result for each in found.heads], None
    normed = [pair for pair in map(read.before_norm, found.heads) if pair]
    choices: list[tuple[tuple[str, ...], tuple[Rotated, ...]]] = [((), found.heads)]
    if len(normed) == len(found.heads):
        choices.append((tuple(name for name, _ in normed), tuple(heads for _, heads in normed)))
    for norms, heads in choices:
        how = Rotate(probe, tuple(each.tokens_first for each in heads), norms)
        sources = [each.source for each in heads]
        if program.shorten(results, rotated, how, found.cos, found.sin, *sources):
            widest = how, sources
    return widest


def _shorten_interface(
    program: Program,
    graph: Graph,
    call: Node,
    found: Rotation | None,
    widest: tuple[Rotate, list[Node]] | None,
) -> None:
    from .attend import attend, into_cache  # it imports transformers, as this module's class has

    if len(call.args) != 6:
        return
    function, module, q, k, v, mask = call.args
    if not isinstance(module, Node) or (module.op, module.name) != ("attribute", ""):
        return
    if mask is not None and not (isinstance(mask, Node) and mask.op == "input"):
        program.shorten([call], attend, function, None, q, k, v, mask, call.kwargs)
        return
    cache = next((node for node in graph.having("input") if node.name in CACHE_NAMES), None)
    if not program.shorten([call], attend, function, cache, q, k, v, mask, call.kwargs):
        return

    update = item_of(k, 0)
    if (
        update is None
        or item_of(v, 1) is not update
        or update.op != "update"
        or len(update.args) < 4
    ):
        return
    # Any other op that read the cache would be recorded for one capacity alone.
    readers = {user for node in (k, v) for user in graph.users(node)} - {call}
    if update.args[0] is not cache or any(user is None or user.op != "setitem" for user in readers):
        return
    _, key, value, index = update.args[:4]
    if found and widest and [each.result for each in found.heads] == [q, key]:
        tables = found.cos, found.sin
        program.shorten([q, update], into_cache, widest[0], cache, index, value, tables, *widest[1])
    else:
        program.shorten([update], into_cache, None, cache, index, value, (), key)


def _gated(module: nn.Module, context: Context, y: Tensor, gate: Tensor) -> tuple[Tensor] | None:
    """The gate is a view among the queries, which the original copies to give it the shape of y."""
    is_plain = type(y) is type(gate) is Tensor and y.numel() == gate.numel()
    return (sigmoid_mul(y.reshape(gate.shape), gate).view(y.shape),) if is_plain else None


def _shorten_gate(program: Program, node: Node) -> None:
    for y, sigmoid in either_way(node, "mul"):
        [gate] = arguments(sigmoid, "sigmoid", "input") or [None]
        [shaped] = arguments(y, "contiguous", "input") or [y]
        both: list[Any] = [gate, shaped]
        sizes = [n.args[1:] for n in both if getattr(n, "op", "") == "reshape" and not n.kwargs]
        if len(sizes) == 2 and sizes[0] == sizes[1]:
            program.shorten([node], _gated, y, both[0].args[0])


def _split(
    module: nn.Module, context: Context, x: Tensor, starts: tuple[int, ...]
) -> tuple[Tensor, ...] | None:
    """The gradient of each slice would be as large as x. That of a split is one concatenation."""
    if type(x) is not Tensor or not x.requires_grad or starts[-1] > x.shape[-1]:
        return None
    return x.split([end - start for start, end in itertools.pairwise((*starts, x.shape[-1]))], -1)


def _compiled(graph: Graph) -> Compiled:
    program, found = Program(graph), read.rotation(graph)
    widest = found and _shorten_rotation(program, graph, found)
    for call in graph.having("attention"):
        _shorten_interface(program, graph, call, found, widest)
    for node in graph.having("call"):
        if pieces := read.pieces_of(graph, node):
            program.shorten([*pieces.values()], _split, node, (*pieces,))
    for node in graph.having("mul"):
        _shorten_gate(program, node)
    if not program.has_shortcuts:
        raise Refusal(
            "its forward has neither RoPE nor a call of transformers' attention interface"
        )
    rotates = any(node.name == TABLES and graph.users(node) for node in graph.having("input"))
    return Compiled(program.function(), read.projections(graph), rotates)


def _tables_in(given: Arguments) -> tuple[object, ...]:
    """Their width and dtype, for a trial."""
    tables = given.get(TABLES)
    cos = tables[0] if isinstance(tables, tuple) else tables
    return (int(cos.shape[-1]), cos.dtype) if isinstance(cos, Tensor) else ()


class AttentionRoute(MixerRoute[Compiled]):
    fuses = "RoPE, with any QK-norm and output gate"
    specimen = specimens.Attention()

    def read(self, module: nn.Module, code: Code) -> Compiled:
        return read_graph(module, _compiled, usual_signature(code))

    def read_call(self, module: nn.Module, code: Code, x: Tensor, given: Arguments) -> Compiled:
        return read_graph(module, _compiled, signature_of(x, code, given))

    def suits(self, module: nn.Module, block: Compiled, x: Tensor, given: Arguments) -> bool:
        return x.dim() == 3

    def setting(self, block: Compiled, x: Tensor, given: Arguments) -> Setting:
        return setting_of(x, x.dtype).with_form(*(_tables_in(given) if block.rotates else ()))

    def run(self, module: nn.Module, block: Compiled, x: Tensor, given: Arguments) -> object:
        first = own_code(module, "it").parameters[0]
        return block.function(module, Context(project), {first: x, **given})

    def mixer(self, module: nn.Module, code: Code, x: Tensor | None, given: Arguments) -> Mixer:
        block = self.read(module, code) if x is None else self.read_call(module, code, x, given)
        form = _tables_in(given) if block.rotates else ()
        return Mixer(block.function, block.projections, form)

    def ours(self, module: nn.Module, x: Tensor, given: Arguments) -> object:
        """The specimen is a branch around the module, which drops eager attention's weights."""
        inner = module.get_submodule("block")
        code = own_code(inner, "it")
        function = self.read_call(inner, code, x, given).function
        result = function(
            inner, Context(project, wants_weights=False), {code.parameters[0]: x, **given}
        )
        return result[0] if isinstance(result, tuple) else result
