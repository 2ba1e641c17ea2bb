"""Builds the tensors and other arguments for a case of the manifest, and calls an op with them."""

import inspect
import math
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from .expressions import DTYPES
from .model import Case, Entry, TensorSpec

Arguments = dict[str, Any]
Result = TypeVar("Result")
Tree = TypeVar("Tree")  # a tensor, or lists and mappings that hold some


def dtype_of(case: Case, spec: TensorSpec) -> torch.dtype:
    return getattr(torch, spec.dtype(case.values))


def tensor_for(
    case: Case, spec: TensorSpec, device: str, generator: torch.Generator | None
) -> Tensor:
    """Normal numbers, or uniform ones within the spec's `values`; or random bits, for int32."""
    shape, dtype = case.shape(spec), dtype_of(case, spec)
    order = spec.order or list(range(len(shape)))
    stored = [shape[d] for d in order]
    if generator is None:
        data = torch.empty(stored, dtype=dtype, device=device)
    elif spec.cuts:
        total = int(spec.cuts(case.values))
        data = torch.randint(total + 1, stored, generator=generator, device=generator.device)
        data[0], data[-1] = 0, total
        data = data.sort().values.to(device, dtype)
    elif dtype == torch.int32 and not spec.values:
        source = generator.device
        data = torch.randint(
            -(2**31), 2**31, stored, generator=generator, device=source, dtype=dtype
        )
        data = data.to(device)
    else:
        data = torch.empty(stored, device=generator.device)
        if spec.values:
            low, high = (limit(case.values) for limit in spec.values)
            data.uniform_(low, high, generator=generator)
        else:
            data.normal_(generator=generator)
        data = (data if dtype.is_floating_point else data.floor_()).to(dtype).to(device)
    return data.permute([order.index(d) for d in range(len(order))]).detach()


def build(case: Case, device: str, seed: int | None = 0) -> Arguments:
    """The arguments by name. With no seed, the tensors are left unwritten."""
    source = "cuda" if device.startswith("cuda") else "cpu"
    generator = None if seed is None else torch.Generator(source).manual_seed(seed)
    arguments: Arguments = {}
    for name, spec in case.inputs.items():
        made = [tensor_for(case, spec, device, generator) for _ in range(spec.count or 1)]
        arguments[name] = made if spec.count else made[0]
    for name in case.entry.params:
        value = case.values[name]
        arguments[name] = getattr(torch, value) if value in DTYPES else value
    return arguments


def invoke(function: Callable[..., object], arguments: Arguments) -> list[Tensor]:
    """The outputs, as a flat list. The first argument goes by position: torch calls it `input`."""
    first, *rest = arguments
    return tree_leaves(function(arguments[first], **{name: arguments[name] for name in rest}))


def bound(
    entry: Entry, function: Callable[..., Result], arguments: Arguments
) -> Callable[[], Result]:
    """The call as a user would write it, with nothing left to work out while it is timed."""
    call = inspect.signature(entry.wrapper).bind(**arguments)
    args, kwargs = call.args, call.kwargs
    return lambda: function(*args, **kwargs)


def mapped(arguments: Tree, change: Callable[[Tensor], Tensor]) -> Tree:
    return tree_map_only(Tensor, change, arguments)


def spared(entry: Entry, arguments: Arguments) -> Arguments:
    """With copies of the inputs that the op writes, so that a call leaves these as they are."""
    return arguments | {name: arguments[name].clone() for name in entry.written}


def differentiable(entry: Entry, arguments: Arguments) -> Iterator[tuple[str, Tensor]]:
    """The tensors that have a gradient, with their names."""
    for name, spec in entry.inputs.items():
        if spec.gradient and name in arguments:
            yield from ((name, t) for t in tree_leaves(arguments[name]) if t.is_floating_point())


def output_specs(case: Case) -> list[tuple[str, TensorSpec]]:
    """The name and spec of each output tensor, with a list's repeated for each of its tensors."""
    outputs = case.entry.outputs.items()
    return [(name, spec) for name, spec in outputs for _ in range(spec.count or 1)]


def bytes_moved(case: Case) -> int:
    """The least that a forward call reads and writes, by the entry's `bytes` expression.

    In that expression, a tensor's name stands for its size in bytes.
    """
    sizes = dict.fromkeys(case.entry.inputs, 0)
    for name, spec in (*case.inputs.items(), *case.entry.outputs.items()):
        sizes[name] = (
            math.prod(case.shape(spec)) * dtype_of(case, spec).itemsize * (spec.count or 1)
        )
    return int(case.entry.bytes(case.values | sizes))
