"""`mt.capture`."""

import threading
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_flatten, tree_unflatten

from .recorder import NotRecordable, record

Result = TypeVar("Result")

# What a result may hold besides tensors. Any other object might hide some, which would go stale.
_PLAIN = (type(None), int, float, complex, str, bytes, torch.dtype, torch.device)


def capture(fn: Callable[..., Result], *example_tensors: Tensor) -> Callable[..., Result]:
    """Records `fn` without gradients, and returns a function that replays it with no Python.

    That function takes tensors of the examples' shapes, dtypes and devices, and each of its results
    stays valid after later calls. `fn` runs once, on copies of the examples. Its Python is then
    frozen, but the other tensors that it uses, such as weights, are read anew in every replay.
    Raises `RuntimeError`, naming the op, if `fn` reads the device from the host.
    """
    _require_tensors("example", example_tensors)
    with torch.inference_mode(False):
        inputs = [example.detach().clone() for example in example_tensors]
    leaves: list[Any] = []
    structure = None

    def call() -> list[Tensor]:
        nonlocal leaves, structure
        # Views, so that a change of shape in place leaves `inputs` as they are.
        leaves, structure = tree_flatten(fn(*map(Tensor.detach, inputs)))
        for leaf in leaves:
            if not isinstance(leaf, (Tensor, *_PLAIN)):
                raise NotRecordable(f"it returns a {type(leaf).__name__}; return tensors alone")
        return [leaf for leaf in leaves if isinstance(leaf, Tensor)]

    try:
        tape, parameters = record(call, inputs)
        # If only the tape holds a tensor from outside, `fn` has put another in its place.
        tape.pause()
        if not tape.wake():
            raise NotRecordable("it replaces a tensor that it reads; update that one in place")
        tape.bind(inputs)
    except NotRecordable as refusal:
        raise RuntimeError(f"capture: cannot record this function: {refusal}") from refusal
    leaves = [Tensor if isinstance(leaf, Tensor) else leaf for leaf in leaves]
    lock, addresses = threading.Lock(), list(map(Tensor.data_ptr, parameters))

    @torch.no_grad()
    def replay(*tensors: Tensor) -> Result:
        _require_like(inputs, tensors)
        if list(map(Tensor.data_ptr, parameters)) != addresses:
            raise RuntimeError("capture: a parameter has moved, as by `.to()`; capture it again")
        for i in (i for i, written in enumerate(tape.writes) if written):
            _require_apart(i, tensors)
        with lock:
            for own, given in zip(inputs, tensors, strict=True):
                own.copy_(given)
            outputs = iter(tape.replay())
            result = [next(outputs).clone() if leaf is Tensor else leaf for leaf in leaves]
            for own, given, written in zip(inputs, tensors, tape.writes, strict=True):
                if written:
                    given.copy_(own)
        assert structure is not None
        return tree_unflatten(result, structure)

    return replay


def _require_tensors(role: str, values: tuple[object, ...]) -> None:
    for i, value in enumerate(values):
        if not isinstance(value, Tensor):
            raise TypeError(f"capture: {role} {i} must be a tensor, but is {type(value).__name__}")
        if value.layout != torch.strided or value.is_nested:
            raise TypeError(f"capture: {role} {i} must be a dense tensor")


def _require_apart(i: int, tensors: tuple[Tensor, ...]) -> None:
    """A replay works on copies, so a write to one argument would not show in another."""

    def extent(t: Tensor) -> range:
        last = sum((size - 1) * stride for size, stride in zip(t.shape, t.stride(), strict=True))
        count = last + 1 if t.numel() else 0
        return range(
            int(t.storage_offset()) * t.itemsize, int(t.storage_offset() + count) * t.itemsize
        )

    for j, other in enumerate(tensors):
        if j != i and other.untyped_storage() is tensors[i].untyped_storage():
            a, b = extent(tensors[i]), extent(other)
            if max(a.start, b.start) < min(a.stop, b.stop):
                raise RuntimeError(
                    f"capture: it writes to argument {i}, which overlaps argument {j}"
                )


def _require_like(inputs: list[Tensor], tensors: tuple[Tensor, ...]) -> None:
    if len(tensors) != len(inputs):
        raise TypeError(f"capture: recorded with {len(inputs)} tensors, but given {len(tensors)}")
    _require_tensors("argument", tensors)
    for i, (own, given) in enumerate(zip(inputs, tensors, strict=True)):
        if (own.shape, own.dtype, own.device) != (given.shape, given.dtype, given.device):
            was, now = (f"shape {list(t.shape)}, {t.dtype} on {t.device}" for t in (own, given))
            raise RuntimeError(f"capture: argument {i} was recorded with {was}, but has {now}")
