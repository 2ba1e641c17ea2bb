"""Reorders and stacks weights, dense or packed, and keeps their values."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..ops.packed_format import Packed, unpack_reference
from .checkpoint import Weight
from .packing import join_rows, same_format


def dense(weight: Weight) -> Tensor:
    return unpack_reference(weight) if isinstance(weight, Packed) else weight


def on_rows(weight: Weight, change: Callable[[Tensor], Tensor]) -> Weight:
    return weight.map_rows(change) if isinstance(weight, Packed) else change(weight)


def take_rows(weight: Weight, order: Tensor) -> Weight:
    return on_rows(weight, lambda rows: rows[order])


def interleave(gate: Weight, up: Weight) -> Weight:
    """Two stacks `[E, out, in]` as one whose rows come from each in turn, or two `[E, out]`."""
    if isinstance(gate, Tensor) and isinstance(up, Tensor):
        return torch.stack((gate, up), 2).flatten(1, 2)
    halves = join_rows(gate, up)
    return on_rows(halves, lambda rows: torch.stack(rows.chunk(2, 1), 2).flatten(1, 2))


def transposed_if_dense(weight: Weight) -> Weight:
    """Experts `[E, out, in]` for a model that holds `[E, in, out]`. Packed ones stay so."""
    return weight if isinstance(weight, Packed) else weight.mT


def take_column_blocks(weight: Weight, order: Tensor) -> Weight:
    """Cuts each row into `len(order)` equal blocks, and reorders those."""

    def reorder(rows: Tensor) -> Tensor:
        return rows.unflatten(-1, (len(order), -1))[..., order, :].flatten(-2)

    if isinstance(weight, Packed) and weight.shape[-1] // len(order) % weight.group_size == 0:
        as_bytes = weight._replace(codes=weight.codes.view(torch.uint8)).map_rows(reorder)
        return as_bytes._replace(codes=as_bytes.codes.view(torch.int32))
    return reorder(dense(weight))


def concatenate(weights: Sequence[Weight], shape: Sequence[int]) -> Weight:
    """The rows of matrices, in order, as a weight of this shape: dense, if formats differ."""
    parts = [weight for weight in weights if isinstance(weight, Packed)]
    whole: Weight
    if len(parts) == len(weights) and all(same_format(parts[0], part) for part in parts):
        offsets = [part.offsets for part in parts if part.offsets is not None]
        whole = parts[0]._replace(
            codes=torch.cat([part.codes for part in parts]),
            scales=torch.cat([part.scales for part in parts]),
            offsets=torch.cat(offsets) if offsets else None,
        )
    else:
        whole = torch.cat([dense(weight) for weight in weights])
    return on_rows(whole, lambda rows: rows.view(*shape[:-1], -1))
