"""Reorders and stacks weights, dense or packed, and keeps their values."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..ops.packed_format import Packed, unpack_reference
from .checkpoint import Weight


def dense(weight: Weight) -> Tensor:
    return unpack_reference(weight) if isinstance(weight, Packed) else weight


def on_rows(weight: Weight, change: Callable[[Tensor], Tensor]) -> Weight:
    return weight.map_rows(change) if isinstance(weight, Packed) else change(weight)


def take_rows(weight: Weight, order: Tensor) -> Weight:
    return on_rows(weight, lambda rows: rows[order])


def take_column_blocks(weight: Weight, order: Tensor) -> Weight:
    """Cuts each row into `len(order)` equal blocks, and reorders those."""

    def reorder(rows: Tensor) -> Tensor:
        return rows.unflatten(-1, (len(order), -1))[..., order, :].flatten(-2)

    if isinstance(weight, Packed) and weight.shape[-1] // len(order) % weight.group_size == 0:
        as_bytes = weight._replace(codes=weight.codes.view(torch.uint8)).map_rows(reorder)
        return as_bytes._replace(codes=as_bytes.codes.view(torch.int32))
    return reorder(dense(weight))


def concatenate(weights: Sequence[Weight], shape: Sequence[int]) -> Weight:
    """The rows of matrices of one format, in order, as a weight of this shape."""
    parts = [weight for weight in weights if isinstance(weight, Packed)]
    whole: Weight
    if len(parts) == len(weights):
        offsets = [part.offsets for part in parts if part.offsets is not None]
        whole = parts[0]._replace(
            codes=torch.cat([part.codes for part in parts]),
            scales=torch.cat([part.scales for part in parts]),
            offsets=torch.cat(offsets) if offsets else None,
        )
    else:
        whole = torch.cat([dense(weight) for weight in weights])
    return on_rows(whole, lambda rows: rows.view(*shape[:-1], -1))
