"""Rows that are sorted by expert, each times its own expert's packed matrix."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..ops.linear import MOST_TOKENS
from ..ops.moe import moe_down
from ..ops.packed import unpack
from ..ops.packed_format import Packed

# `torch._grouped_mm`, or one like it: rows, matrices `[E, in, out]`, and where each run ends.
DenseProduct = Callable[[Tensor, Tensor, Tensor], Tensor]

# How many weights are unpacked at a time, unless one expert has more.
SLICE = 2**26
# Up to this many rows each read their expert anew, which needs no wait for the device.
_FEW_ROWS = 16 * MOST_TOKENS


class LowRank(NamedTuple):
    """`scaling * left @ right`, for each expert."""

    left: Tensor
    right: Tensor
    scaling: float


def select_experts(packed: Packed, index: slice | Tensor) -> Packed:
    chosen, factor = packed.map_rows(lambda part: part[index]), packed.factor
    return chosen if factor is None or not factor.dim() else chosen._replace(factor=factor[index])


def _in_slices(
    rows: Tensor, packed: Packed, ends: Tensor, product: DenseProduct, transposed: bool
) -> Tensor:
    def times(part: Tensor, experts: Packed, part_ends: Tensor) -> Tensor:
        dense = unpack(experts, rows.dtype)
        return product(part, dense.mT if transposed else dense, part_ends)

    count, height, width = packed.shape
    step = max(SLICE // (height * width), 1)
    if step >= count:
        return times(rows, packed, ends)
    result = rows.new_zeros(len(rows), height if transposed else width)
    bounds = [0, *ends.tolist()]
    for first in range(0, count, step):
        which = slice(first, first + step)
        start, end = bounds[first], bounds[min(first + step, count)]
        if start < end:
            experts = select_experts(packed, which)
            result[start:end] = times(rows[start:end], experts, ends[which] - start)
    return result


class _Grouped(torch.autograd.Function):
    """Unpacks again for the backward pass."""

    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, packed: Packed, ends: Tensor, product: DenseProduct
    ) -> Tensor:
        ctx.save_for_backward(ends)
        ctx.packed, ctx.product = packed, product
        return _in_slices(rows, packed, ends, product, transposed=True)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (ends,) = ctx.saved_tensors
        d_rows = _in_slices(grad.contiguous(), ctx.packed, ends, ctx.product, transposed=False)
        return d_rows, None, None, None


def _row_by_row(
    rows: Tensor, packed: Packed, ends: Tensor, additions: tuple[LowRank, ...]
) -> Tensor:
    positions = torch.arange(len(rows), device=rows.device, dtype=ends.dtype)
    ids = torch.searchsorted(ends, positions, right=True)
    y = moe_down(rows[:, None], packed, ids[:, None], rows.new_ones(len(rows), 1))
    for left, right, scaling in additions:
        ids = ids.clamp(max=len(left) - 1)
        y = y + (left[ids] @ (right[ids] @ rows[..., None]))[..., 0] * scaling
    return y


def grouped_linear(
    rows: Tensor,
    packed: Packed,
    ends: Tensor,
    product: DenseProduct,
    additions: tuple[LowRank, ...] = (),
) -> Tensor:
    """Each run of rows times the transpose of its expert's matrix, with the additions to that."""
    if len(rows) <= _FEW_ROWS and not torch.is_grad_enabled():
        return _row_by_row(rows, packed, ends, additions).to(rows.dtype)
    y = _Grouped.apply(rows, packed, ends, product)
    for left, right, scaling in additions:
        # Torch's grouped product needs rows of a multiple of 16 bytes.
        padding = -left.shape[-1] % 8
        narrow = product(rows, F.pad(right, (0, 0, 0, padding)).contiguous().mT, ends)
        y = y + product(narrow * scaling, F.pad(left, (0, padding)).contiguous().mT, ends)
    return y
