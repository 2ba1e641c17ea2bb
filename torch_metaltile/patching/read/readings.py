"""Keeps what has been made of each class's graphs, and finds the one that holds for a module."""

import inspect
import weakref
from collections.abc import Callable, Mapping
from types import FunctionType
from typing import Any, NamedTuple, TypeVar

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from ..tracing import guarded_result
from .blocks import Refusal
from .code import Code, author_of, code_of, notice_replaced_code, wrappers_of
from .graph import Graph
from .trace import GIVEN, Guards, Signature, Tracer

Result = TypeVar("Result")
# Makes something of a graph, or raises `Refusal`. What it returns must hold no module.
Reader = Callable[[Graph], Result]

# More than this many graphs for one signature mean that an attribute changes all the time.
_MOST_GRAPHS = 256

# Those that rename an argument, that checkpoint a layer, and that choose the Hub's kernels. The
# patched class of a layer has the second around our forward too.
_DECORATORS = ("transformers.utils.deprecation", "transformers.modeling_layers", "kernels.")

# The patched modules. Dynamo cannot hand a module to a function that it does not trace.
patched: "weakref.WeakSet[nn.Module]" = weakref.WeakSet()


class _Reading(NamedTuple):
    guards: Guards
    result: Any
    refusal: str | None


def signature_of(x: Tensor, code: Code, others: Mapping[str, object]) -> Signature:
    kinds = [(n, v if v is None or v is True or v is False else GIVEN) for n, v in others.items()]
    return ((code.parameters[0], x.dim()), *kinds)


def one_input(code: Code, rank: int = 3) -> Signature:
    if not code.parameters:
        raise Refusal("its forward names no argument")
    return ((code.parameters[0], rank),)


def usual_signature(code: Code) -> Signature:
    """That of a call in a model: with hidden states, and all that would otherwise be None."""
    return (*one_input(code), *[(name, GIVEN) for name in code.usually_given[1:]])


def read_graph(
    module: nn.Module, reader: Reader[Result], signature: Signature, method: str = "forward"
) -> Result:
    """What `reader` makes of the graph of the module's method. Raises `Refusal`."""
    key = type(module), reader, signature, method
    if is_dynamo_compiling():
        readings = guarded_result(_for_every_module, key)
    else:
        readings = code_of(type(module)).readings.setdefault(key, [])
    for reading in readings:
        if reading.guards.hold_for(module):
            break
    else:
        if is_dynamo_compiling() or len(readings) >= _MOST_GRAPHS:
            raise Refusal("its attributes keep changing")
        readings.append(reading := _read(module, reader, signature, method))
    if reading.refusal is not None:
        raise Refusal(reading.refusal)
    return reading.result


def _for_every_module(key: tuple[type, Reader[object], Signature, str]) -> list[_Reading]:
    cls, reader, signature, method = key
    notice_replaced_code()
    for parent in list(patched):
        for module in (parent, *parent._modules.values()):
            if module is not None and type(module) is cls:
                try:
                    read_graph(module, reader, signature, method)
                except Refusal:
                    continue
    return code_of(cls).readings.setdefault(key, [])


def _read(module: nn.Module, reader: Reader[object], signature: Signature, method: str) -> _Reading:
    for by_index in False, True:
        tracer = Tracer(by_index)
        try:
            if method != "forward":
                tracer.expect_method(module, method)
            function = _undecorated(getattr(code_of(type(module)).stock, method), signature)
            graph = tracer.trace(module, function, signature)
        except Refusal as refusal:
            reason = str(refusal)
            continue
        try:
            return _Reading(tracer.guards(), reader(graph), None)
        except Refusal as refusal:
            return _Reading(tracer.guards(), None, str(refusal))
    return _Reading(tracer.guards(), None, reason)


def _undecorated(method: object, signature: Signature) -> FunctionType:
    """Without `_DECORATORS`, unless an argument has to be renamed."""
    for function in wrappers_of(method):
        if not isinstance(function, FunctionType):
            break
        if not author_of(function).startswith(_DECORATORS):
            return function
        if (old := inspect.getclosurevars(function).nonlocals.get("old_name")) in dict(signature):
            raise Refusal(f"it is given {old}, which has been renamed")
    raise Refusal("its forward is not written in Python")
