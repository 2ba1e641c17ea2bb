"""Helpers for matching Dynamo's nodes, which give every spelling of an operation one form.

Torch's pattern matchers compare call targets and constants literally, and before autograd an
operation has many spellings. So patterns are functions over `operands`.
"""

import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._subclasses import FakeTensor
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode, guard_or_false
from torch.multiprocessing.reductions import StorageWeakRef

from ..ops import DEVICES, FLOATS

# Nodes, numbers and tuples: which is which depends on the kind of call.
Operands = tuple[Any, ...]


def relayout(x: Tensor, order: tuple[int, ...]) -> Tensor:
    """`x`, with its dimensions in this order in memory."""
    return x.permute(order).contiguous().permute([order.index(d) for d in range(len(order))])


def _one(input: object) -> Operands:
    return (input,)


def _two(input: object, other: object) -> Operands:
    return input, other


def _first(input: object, *_: object, **__: object) -> Operands:
    return (input,)


def _reduction(
    input: object,
    dim: object = None,
    keepdim: bool = False,
    *,
    axis: object = None,
    keepdims: bool = False,
) -> Operands:
    return input, axis if dim is None else dim, keepdim or keepdims


def _loss(
    input: object,
    target: object,
    weight: object = None,
    size_average: object = None,
    ignore_index: object = -100,
    reduce: object = None,
    reduction: str = "mean",
    label_smoothing: object = 0.0,
) -> Operands | None:
    plain = (size_average, reduce) == (None, None)
    return (input, target, weight, ignore_index, reduction, label_smoothing) if plain else None


def _layer_norm(
    input: object,
    normalized_shape: object,
    weight: object = None,
    bias: object = None,
    eps: object = 1e-5,
    cudnn_enable: bool = True,
) -> Operands:
    return input, normalized_shape, weight, bias, eps


def _attention(
    query: object,
    key: object,
    value: object,
    attn_mask: object = None,
    dropout_p: object = 0.0,
    is_causal: object = False,
    *,
    scale: object = None,
    enable_gqa: object = False,
) -> Operands:
    return query, key, value, attn_mask, dropout_p, is_causal, scale, enable_gqa


# Each kind: its other names, and its operands. A call with more arguments (`alpha`, `out`,
# `dtype`, `rounding_mode`) does not bind, and so is not of that kind.
KINDS: dict[str, tuple[str, Callable[..., Operands | None]]] = {
    "add": ("", _two),
    "sub": ("subtract", _two),
    "mul": ("multiply", _two),
    "div": ("divide truediv true_divide", _two),
    "matmul": ("mm", _two),
    "pow": ("", lambda input, exponent: (input, exponent)),
    "square": ("", _one),
    "sqrt": ("", _one),
    "rsqrt": ("", _one),
    "neg": ("negative", _one),
    "sigmoid": ("", _one),
    "tanh": ("", _one),
    "silu": ("", lambda input, inplace=False: None if inplace else (input,)),
    "gelu": ("", lambda input, approximate="none": (input, approximate)),
    "mean": ("", _reduction),
    "sum": ("", _reduction),
    "cat": ("concat concatenate", lambda tensors, dim=0: (tensors, dim)),
    "stack": ("", lambda tensors, dim=0: (tensors, dim)),
    "linear": ("", lambda input, weight, bias=None: (input, weight, bias)),
    "rms_norm": (
        "",
        lambda input, normalized_shape, weight=None, eps=None: (
            (input, normalized_shape, weight, eps)
        ),
    ),
    "layer_norm": ("", _layer_norm),
    "scaled_dot_product_attention": ("", _attention),
    "cross_entropy": ("", _loss),
    "to": ("float half bfloat16 type type_as contiguous", _first),
    "reshape": ("view flatten unflatten view_as reshape_as", _first),
    "transpose": ("", lambda input, dim0, dim1: (input, dim0, dim1)),
    "unsqueeze": ("", _first),
    "narrow": ("", _first),
    "split": ("chunk unbind", _first),
    "getitem": ("", _two),
}
# The kinds that only view, copy or cast. A match may hold one that has other users: it then stays
# in the graph, beside the fused op.
MOVES = ("to", "reshape", "transpose", "unsqueeze", "narrow", "split", "getitem")

_METHODS = {name: kind for kind, (names, _) in KINDS.items() for name in (kind, *names.split())}
_TARGETS: dict[object, str] = {
    **dict(_METHODS.items()),
    **{
        getattr(owner, name): kind
        for name, kind in _METHODS.items()
        for owner in (torch, Tensor, F, operator)
        if callable(getattr(owner, name, None))
    },
    relayout: "to",
}


def value(node: object) -> Any:
    """The fake tensor or symbol that Dynamo computed for a node. A constant is itself."""
    return node.meta.get("example_value") if isinstance(node, Node) else node


def is_plain(node: object) -> bool:
    """Whether `node` is a strided tensor on one of DEVICES: no subclass, outside `torch.func`."""
    x = value(node)
    return type(x) is FakeTensor and x.layout == torch.strided and x.device.type in DEVICES


def is_data(node: object) -> bool:
    """Whether `node` is a plain tensor in a float dtype that our ops take."""
    return is_plain(node) and value(node).dtype in FLOATS


def dtype(node: Node) -> torch.dtype:
    return value(node).dtype


def storage(node: Node) -> StorageWeakRef:
    return StorageWeakRef(value(node).untyped_storage())


def kind(node: object) -> str | None:
    if isinstance(node, Node) and node.op in ("call_function", "call_method"):
        return _TARGETS.get(node.target)
    return None


def operands(node: object, wanted: str) -> Operands | None:
    """The operands, if `node` is of this kind and computes data that our ops support."""
    if not isinstance(node, Node):
        return None
    if kind(node) != wanted or not (wanted == "split" or is_data(node)):
        return None
    try:
        return KINDS[wanted][1](*node.args, **node.kwargs)
    except TypeError:
        return None


def cast_from(node: object) -> Node | None:
    """What `node` converts, if it changes no more than the dtype and the layout."""
    found = operands(node, "to")
    if found and is_data(found[0]) and value(found[0]).device == value(node).device:
        return found[0]
    return None


def uncopied(node: Node) -> Node:
    """`node`, before any casts to the dtype that it had already."""
    while (source := cast_from(node)) and dtype(source) == dtype(node):
        node = source
    return node


def unwidened(node: Node) -> Node:
    """`node`, before any casts that keep every value."""
    while (source := cast_from(node)) and dtype(node) in (dtype(source), torch.float32):
        node = source
    return node


def before_rounding(node: Node) -> Node | None:
    """`node` before a last cast down from float32, an op's own rounding. None for other casts."""
    if not (source := cast_from(node)):
        return node
    return uncopied(source) if dtype(source) == torch.float32 != dtype(node) else None


def made_by(node: Node, wanted: str) -> Operands | None:
    """Like `operands`, but sees through casts that change nothing."""
    return operands(uncopied(node), wanted)


def both_ways(pair: Operands | None) -> list[Operands]:
    return [pair, pair[::-1]] if pair else []


def factors(node: Node) -> list[Operands]:
    """The two tensors of a product, in each order."""
    return [pair for pair in both_ways(made_by(node, "mul")) if all(map(is_data, pair))]


def number(argument: object) -> float | None:
    """The argument as a Python number, or None.

    A symbolic one is fixed by a guard, unless it depends on tensor data.
    """
    x = value(argument)
    try:
        if isinstance(x, int | torch.SymInt):
            return int(x)
        return float(x) if isinstance(x, float | torch.SymFloat) else None
    except GuardOnDataDependentSymNode:
        return None


def equal(a: Any, b: Any) -> bool:
    """Whether two sizes, or tuples of them, are equal. They may be symbolic."""
    if isinstance(a, tuple):
        return len(a) == len(b) and all(map(equal, a, b))
    return guard_or_false(a == b)


def is_axis(dim: object, node: Node, from_end: int) -> bool:
    if isinstance(dim, list | tuple) and len(dim) == 1:
        dim = dim[0]
    return isinstance(dim, int) and dim in (from_end, value(node).dim() + from_end)
