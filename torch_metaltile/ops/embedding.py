"""Looking up rows of a table."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .._native import ops
from . import as_dtype
from .packed_format import Packed

__all__ = ["embedding_gather"]


def embedding_gather(
    table: Tensor | Packed,
    ids: Tensor,
    *,
    out_dtype: torch.dtype = torch.float32,
    scale: float = 1.0,
) -> Tensor:
    """Rows of a `[vocab, dim]` table, times `scale`, for int32, uint32 or int64 ids of any shape.

    An id outside `[0, vocab)` gives a row of zeros and no gradient. The table may be a `Packed`.
    """
    if isinstance(table, Packed):
        return ops().packed_embedding_gather(ids, *table, out_dtype=out_dtype, scale=scale)
    return ops().embedding_gather(table, ids, out_dtype=out_dtype, scale=scale)


def embedding_gather_eager(
    table: Tensor, ids: Tensor, *, out_dtype: torch.dtype = torch.float32, scale: float = 1.0
) -> Tensor:
    """The lookup as eager code writes it, which assumes that the ids are in range."""
    rows = F.embedding(ids, table)
    return as_dtype(rows if scale == 1 else as_dtype(rows, torch.float32) * scale, out_dtype)


def embedding_gather_reference(
    table: Tensor, ids: Tensor, *, out_dtype: torch.dtype = torch.float32, scale: float = 1.0
) -> Tensor:
    ids = ids.long()
    found = (ids >= 0) & (ids < len(table))
    rows = embedding_gather_eager(table, ids * found, out_dtype=out_dtype, scale=scale)
    return rows.where(found[..., None], 0)
