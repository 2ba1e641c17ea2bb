"""Finds the graph nodes with side effects, across which a fusion must not move work."""

import inspect
import operator

import torch
from torch.fx import Node
from torch.multiprocessing.reductions import StorageWeakRef

from .nodes import is_plain, kind, storage, value

_OPERATORS = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift"
_ASSIGNMENTS = {f"i{name}" for name in _OPERATORS.split()} | {"setitem"}
# These functions write to an argument, though their names do not end in an underscore.
_QUIET_WRITERS = ("batch_norm", "instance_norm", "embedding", "embedding_bag")
_HARMLESS = ("_log_api_usage_once", "_check", "_assert", "_assert_scalar", "size", "stride")
_RESHAPERS = "t transpose swapaxes swapdims squeeze unsqueeze resize resize_as as_strided set"
_SPOILERS = {f"{name}_" for name in _RESHAPERS.split()} | {"detach_", "_make_dual"}
_KNOWN_MODULES = ("torch", "_operator", "builtins", "math")


def _name(node: Node) -> str:
    if node.op not in ("call_function", "call_method"):
        return ""
    return getattr(node.target, "__name__", str(node.target)).split(".")[0]


def spoils_graph(node: Node) -> bool:
    """Whether `node` rules out fusing anywhere in its graph.

    It reshapes in place, which outdates earlier nodes' fake tensors, or starts forward-mode
    autograd.
    """
    return _name(node) in _SPOILERS


def _has_inplace_flag(node: Node) -> bool:
    if inspect.isfunction(node.target):
        given = dict(zip(inspect.signature(node.target).parameters, node.args, strict=False))
        if given.get("inplace"):
            return True
    return bool(node.kwargs.get("inplace"))


def _targets(node: Node) -> list[Node]:
    name = _name(node)
    schemas = getattr(node.target, "_schemas", {"": getattr(node.target, "_schema", None)})
    if node.kwargs.get("out") is not None or any(s and s.is_mutable for s in schemas.values()):
        return node.all_input_nodes
    underscored = name.endswith("_") and not name.endswith("__")
    if (
        name.strip("_") in _ASSIGNMENTS
        or (underscored and node.target not in (operator.and_, operator.or_, operator.not_))
        or _has_inplace_flag(node)
    ):
        first = node.args[0] if node.args else None
        return [first] if isinstance(first, Node) else node.all_input_nodes
    return []


def written(node: Node) -> set[StorageWeakRef]:
    """The memory that `node` is known to change."""
    return {storage(target) for target in _targets(node) if is_plain(target)}


def is_barrier(node: Node) -> bool:
    """Whether `node` may write to a tensor, or change a mode such as grad or autocast."""
    if node.op in ("placeholder", "get_attr") or _name(node) in _HARMLESS:
        return False
    if node.op == "call_module" or value(node) is None or _targets(node):
        return True
    if node.op == "call_method" or kind(node) or "metaltile" in node.meta:
        return _name(node) in ("backward", "register_hook")
    module = getattr(node.target, "__module__", None) or ""
    return (
        module.split(".")[0] not in _KNOWN_MODULES
        or module.startswith(("torch.amp", "torch.autograd", "torch._C._functorch"))
        or isinstance(node.target, torch._ops.HigherOrderOperator)
        or _name(node) in _QUIET_WRITERS
    )
