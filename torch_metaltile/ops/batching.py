"""Rules for `torch.vmap`, by which the elementwise ops and the norms take a batch in one launch."""

import functools
from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._C import DispatchKey, _functorch
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from .._native import op_names

NORMS = ("rms_norm", "add_rms_norm", "add_rms_norm_f16norm", "layer_norm", "add_layer_norm")


@dataclass
class Batch:
    """A tensor for each sample, along its first dimension."""

    samples: Tensor

    def dim(self) -> int:
        return self.samples.dim() - 1

    def with_dims(self, dims: int) -> Tensor:
        """The samples, each with ones before its shape up to this many dimensions."""
        return self.samples[(slice(None), *[None] * (dims - self.dim()))]


Arguments = dict[str, Any]
# Given the op and its arguments by name, it returns the results with the batch first.
Rule = Callable[[OpOverload, Arguments], Any]


def _tensors(arguments: object) -> list[Any]:
    return [each for each in tree_leaves(arguments) if isinstance(each, Tensor | Batch)]


def _a_batch(arguments: Arguments) -> Tensor:
    return next(each.samples for each in _tensors(arguments) if isinstance(each, Batch))


def by_elements(op: OpOverload, arguments: Arguments) -> Tensor:
    tensors = _tensors(arguments)
    dims, device = max(each.dim() for each in tensors), _a_batch(arguments).device

    def lined_up(each: object) -> object:
        if isinstance(each, Batch):
            return each.with_dims(max(dims, 1))
        # A 0-dim tensor has a say in the dtype only among others like it.
        return (
            each[None] if not dims and isinstance(each, Tensor) and each.device == device else each
        )

    y = op(**tree_map(lined_up, arguments))
    if not dims:
        return y.squeeze(1)
    if all(each.dim() for each in tensors):
        return y
    dtypes = (getattr(each, "samples", each).dtype for each in tensors if each.dim())
    return y.to(functools.reduce(torch.promote_types, dtypes))


def by_rows(with_rows: Collection[str], op: OpOverload, arguments: Arguments) -> Any:
    """All dimensions broadcast, but the last of the tensors `with_rows`."""
    tensors = {name: each for name, each in arguments.items() if _tensors(each)}
    if any(tensors[name].dim() == 0 for name in with_rows):
        return _one_by_one(op, arguments)
    dims = max(each.dim() - (name in with_rows) for name, each in tensors.items())
    batches = {name: each for name, each in tensors.items() if isinstance(each, Batch)}
    return op(
        **arguments | {n: each.with_dims(dims + (n in with_rows)) for n, each in batches.items()}
    )


def _norm(op: OpOverload, arguments: Arguments) -> Any:
    terms = {name: arguments[name] for name in ("x", "a", "b") if name in arguments}
    dims = max(each.dim() for each in terms.values())
    # The ops take one weight for all rows.
    if not dims or any(isinstance(arguments.get(name), Batch) for name in ("weight", "bias")):
        return _one_by_one(op, arguments)
    size = len(_a_batch(arguments))
    whole = {
        name: each.samples if isinstance(each, Batch) else each.expand(size, *each.shape)
        for name, each in terms.items()
    }
    return op(**tree_map_only(Batch, lambda each: each.with_dims(dims), arguments) | whole)


def _one_by_one(op: OpOverload, arguments: Arguments) -> Any:
    def sample(i: int) -> Arguments:
        return tree_map_only(Batch, lambda each: each.samples[i], arguments)

    results = (op(**sample(i)) for i in range(len(_a_batch(arguments))))
    return tree_map(lambda *each: torch.stack(each), *results)


@functools.cache
def _library(namespace: str) -> torch.library.Library:
    return torch.library.Library(namespace, "IMPL")


def register(op: OpOverload, rule: Rule) -> None:
    """As `torch.library.register_vmap`, which refuses an op with a keyword-only tensor."""
    names = [argument.name for argument in op._schema.arguments]

    def batched(*args: object, **kwargs: object) -> object:
        level = _functorch.current_level()

        def unwrapped(tensor: Tensor) -> Tensor | Batch:
            inner, dim = _functorch._unwrap_batched(tensor, level)
            return inner if dim is None else Batch(inner.movedim(dim, 0))

        with torch._C._ExcludeDispatchKeyGuard(
            torch._C.DispatchKeySet(DispatchKey.FuncTorchBatched)
        ):
            given = dict(zip(names, args, strict=False)) | kwargs
            arguments = tree_map_only(Tensor, unwrapped, given)
            if not any(isinstance(each, Batch) for each in _tensors(arguments)):
                return op(*args, **kwargs)
            results = rule(op, arguments)
        return tree_map_only(Tensor, lambda y: _functorch._add_batch_dim(y, 0, level), results)

    _library(op.namespace).impl(op, batched, "FuncTorchBatched")


for _name in op_names():
    _op = getattr(torch.ops.metaltile, _name)
    if _name in NORMS or "out" in _op.overloads():
        register(_op.default, _norm if _name in NORMS else by_elements)
