"""Replaces the nodes that a pattern matched by our op, if nothing but rounding can change."""

import logging
import operator
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._dispatch.python import enable_python_dispatcher
from torch.fx import Node
from torch.fx.node import Argument, Target, map_aggregate, map_arg

from .effects import is_barrier, written
from .nodes import MOVES, equal, is_plain, kind, relayout, storage, value


class Call:
    """A call that is not in the graph yet, of a function or of the method with this name."""

    def __init__(self, target: Target, *args: Any, **kwargs: Any) -> None:
        self.target, self.args, self.kwargs = target, args, kwargs

    def result(self, index: int) -> "Call":
        return Call(operator.getitem, self, index)


def fused(name: str, *args: object, **kwargs: object) -> Call:
    return Call(getattr(torch.ops.metaltile, name).default, *args, **kwargs)


def op_name(target: Target) -> str | None:
    """The name of an op of ours."""
    ours = getattr(target, "namespace", None) == "metaltile"
    return getattr(target, "__name__", "").split(".")[0] if ours else None


@dataclass
class Match:
    """The call that replaces each node.

    `duplicates` are further inputs of the old nodes, each equal to one that the calls read.
    """

    results: dict[Node, Call]
    duplicates: Sequence[Node] = ()
    worth_a_copy: bool = False  # of a result to other strides, however few nodes it replaces

    def parts(self) -> list[object]:
        found: list[object] = list(self.results.values())
        for part in found:
            if isinstance(part, Call):
                map_aggregate((part.args, part.kwargs), found.append)
        return found

    def name(self) -> str:
        names = (op_name(part.target) for part in self.parts() if isinstance(part, Call))
        return next(filter(None, names))

    def inputs(self) -> set[Node]:
        return {part for part in self.parts() if isinstance(part, Node)}


class Refused(Exception):
    """A match cannot be applied. The message is the reason, for the report."""


def apply(match: Match, writers: Sequence[Node]) -> None:
    """Rewrites the graph, or raises `Refused` and leaves it. `writers` are its in-place nodes."""
    inputs, outputs = match.inputs(), set(match.results)
    covered = _covered(outputs, inputs | set(match.duplicates))
    dead = _dead(covered, outputs)
    _check_effects(covered, inputs, outputs, writers)
    place = min([max(outputs), *(u for node in outputs for u in node.users if u not in dead)])
    if inputs & outputs or max(inputs) >= place:
        raise Refused("one result is needed before the inputs of the other exist")

    fakes: dict[Call, object] = {}
    with _faking(outputs):
        _check_devices(inputs, outputs)
        # A copy pays only if it and the op replace more than two nodes.
        may_copy = match.worth_a_copy or len(dead) > 2
        results = {old: _fitted(old, call, fakes, may_copy) for old, call in match.results.items()}

    graph, last = place.graph, max(outputs)

    def emit(call: Call, args: Sequence[Argument], kwargs: Mapping[str, Argument]) -> Node:
        op = "call_method" if isinstance(call.target, str) else "call_function"
        node = graph.create_node(op, call.target, tuple(args), dict(kwargs))
        node.meta = last.meta | {"example_value": fakes[call], "metaltile": op_name(call.target)}
        return node

    made: dict[Call, object] = {}
    with graph.inserting_before(place):
        replacements = {old: _fold(call, emit, made) for old, call in results.items()}
    for old, new in replacements.items():
        # Keep the old fake tensor: those of later views share its storage.
        new.meta["example_value"] = value(old)
        old.replace_all_uses_with(new)
    for node in sorted(dead, reverse=True):
        graph.erase_node(node)


def _covered(outputs: set[Node], inputs: set[Node]) -> list[Node]:
    """The nodes from the inputs, exclusive, to the outputs, in order."""
    found, pending = set(outputs), list(outputs)
    while pending:
        node = pending.pop()
        # The second tensor of `type_as` or `view_as` gives only its dtype or shape.
        for source in node.all_input_nodes[: 1 if kind(node) in ("to", "reshape") else None]:
            held = value(source)
            many = isinstance(held, tuple | list) and any(isinstance(x, Tensor) for x in held)
            if (many or isinstance(held, Tensor)) and source not in inputs and source not in found:
                found.add(source)
                pending.append(source)
    return sorted(found)


def _dead(covered: list[Node], outputs: set[Node]) -> set[Node]:
    dead = set(outputs)
    for node in reversed(covered):
        if node in outputs or (node.op != "placeholder" and dead.issuperset(node.users)):
            dead.add(node)
        elif kind(node) not in MOVES:
            raise Refused("a value inside it is used elsewhere")
    return dead


def _check_effects(
    covered: list[Node], inputs: set[Node], outputs: set[Node], writers: Sequence[Node]
) -> None:
    node = covered[0]
    while node is not covered[-1]:
        if is_barrier(node):
            raise Refused("an in-place or unknown op, or a change of mode, lies within it")
        node = node.next
    # Our ops keep their inputs for the backward pass, where torch's may have kept a copy.
    if any(value(output).requires_grad for output in outputs):
        kept = {storage(each) for each in inputs | outputs if is_plain(each)}
        if any(writer > node and written(writer) & kept for writer in writers):
            raise Refused("a tensor that its gradient may need is overwritten later")


def _check_devices(inputs: set[Node], outputs: set[Node]) -> None:
    tensors = [node for node in inputs | outputs if isinstance(value(node), Tensor)]
    if not all(map(is_plain, tensors)) or len({value(node).device for node in tensors}) > 1:
        raise Refused("its tensors are not plain tensors on one device")


@contextmanager
def _faking(outputs: set[Node]) -> Iterator[None]:
    values = [value(node) for node in outputs]
    # Fake mode logs a traceback for each op that rejects its arguments.
    log = logging.getLogger("torch._subclasses.fake_tensor")
    was_disabled, log.disabled = log.disabled, True
    try:
        with (
            values[0].fake_mode,
            enable_python_dispatcher(),
            torch.set_grad_enabled(any(x.requires_grad for x in values)),
        ):
            yield
    finally:
        log.disabled = was_disabled


def _fold(part: object, make: Callable[..., object], done: dict[Call, object]) -> Any:
    """Calls `make` once for each `Call`, arguments first."""
    if not isinstance(part, Call):
        return part
    if part not in done:
        args: Any = map_aggregate((part.args, part.kwargs), lambda x: _fold(x, make, done))
        done[part] = make(part, *args)
    return done[part]


def _run(call: Call, args: Any, kwargs: Any) -> Any:
    args, kwargs = map_arg((args, kwargs), value)
    target = getattr(Tensor, call.target) if isinstance(call.target, str) else call.target
    try:
        return target(*args, **kwargs)
    except (RuntimeError, TypeError, ValueError, IndexError) as error:
        raise Refused(str(error).splitlines()[0]) from error


def _fitted(old: Node, call: Call, fakes: dict[Call, object], may_copy: bool) -> Call:
    """`call`, copied to the strides of `old` if need be. Raises `Refused` if it cannot match.

    The call is run on fake tensors, so that the op's own checks judge its arguments.
    """
    wanted, got = value(old), _fold(call, _run, fakes)
    if got.dtype != wanted.dtype or not equal(got.shape, wanted.shape):
        raise Refused("the result would have another dtype or shape")
    if _same_strides(got, wanted):
        return call
    if may_copy:
        call = Call(relayout, call, _run(Call("dim_order"), (wanted,), {}))
        if _same_strides(_fold(call, _run, fakes), wanted):
            return call
    raise Refused("the result would have other strides")


def _same_strides(a: Tensor, b: Tensor) -> bool:
    steps = zip(a.shape, a.stride(), b.stride(), strict=True)
    return all(equal(size, 1) or equal(one, other) for size, one, other in steps)
