"""Our ops for those of torch's that a known architecture's step would still have.

They are put in while the step is recorded, so they also reach code that is not ours, such as the
base product of a LoRA layer.
"""

import torch
from torch import Tensor

from ...ops import FLOATS
from ...ops.embedding import embedding_gather
from ...ops.fma import scalar_fma
from ...ops.linear import MOST_ROWS, linear
from ...replay import Substitutes

aten = torch.ops.aten


def _alike(first: Tensor, *others: object) -> bool:
    return first.dtype in FLOATS and all(
        isinstance(t, Tensor) and (t.dtype, t.device) == (first.dtype, first.device) for t in others
    )


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    suits = (
        _alike(x, weight, x if bias is None else bias)
        and weight.dim() == 2
        and weight.stride(1) == 1
        and (bias is None or bias.shape == weight.shape[:1])
        and 0 < x.numel() <= MOST_ROWS * x.shape[-1]
    )
    return linear(x, weight, bias) if suits else None


def _mm(x: Tensor, matrix: Tensor) -> Tensor | None:
    return _linear(x, matrix.T)


def _addmm(bias: Tensor, x: Tensor, matrix: Tensor, **factors: float) -> Tensor | None:
    return None if factors else _linear(x, matrix.T, bias)


def _embedding(table: Tensor, ids: Tensor, *for_gradients: object) -> Tensor | None:
    return embedding_gather(table, ids, out_dtype=table.dtype) if _alike(table) else None


def _add(a: Tensor, b: Tensor, **factors: float) -> Tensor | None:
    if factors or not _alike(a, b) or a.shape != b.shape or not a.is_contiguous() or a.dim() == 0:
        return None
    return scalar_fma(torch.ones(1, dtype=a.dtype, device=a.device), b, a)


def _mul(x: Tensor, factor: Tensor | float) -> Tensor | None:
    is_scalar = type(factor) in (int, float) or (_alike(x, factor) and factor.dim() == 0)  # type: ignore[union-attr]
    if not is_scalar or not _alike(x) or not x.is_contiguous() or x.dim() == 0:
        return None
    # Adding -0 changes nothing, not even the sign of a zero.
    return scalar_fma(factor, x, torch.full(x.shape, -0.0, dtype=x.dtype, device=x.device))


PRODUCTS: Substitutes = {
    aten.linear.default: _linear,
    aten.mm.default: _mm,
    aten.addmm.default: _addmm,
}
OTHERS: Substitutes = {
    aten.embedding.default: _embedding,
    aten.add.Tensor: _add,
    aten.mul.Tensor: _mul,
}
