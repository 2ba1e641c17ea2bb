"""Exclusive self-attention as one Helion kernel, to time ours against. Forward only, no mask."""

import math

import helion
import helion.language as hl
import torch
from torch import Tensor

from torch_metaltile.ops.attention import xsa_eager

TUNING_SECONDS = 60  # for each shape; a full search takes many minutes


def _expected(q: Tensor, k: Tensor, v: Tensor, eps: float) -> Tensor:
    return xsa_eager(q[None], k[None], v[None], eps)[0]


# Helion drops each configuration whose answer differs from the baseline's.
@helion.kernel(
    autotune_effort="quick", autotune_budget_seconds=TUNING_SECONDS, autotune_baseline_fn=_expected
)
def _kernel(q: Tensor, k: Tensor, v: Tensor, eps: hl.constexpr) -> Tensor:
    heads, tokens, _ = q.shape
    width = hl.specialize(q.size(2))
    to_log2 = math.log2(math.e) / math.sqrt(width)
    out = torch.empty_like(q)
    for head, rows in hl.tile([heads, tokens], block_size=[1, None]):
        queries = q[head.begin, rows, :]
        largest = hl.full([rows], -math.inf, dtype=torch.float32)
        total = hl.zeros([rows], dtype=torch.float32)
        y = hl.zeros([rows, width], dtype=torch.float32)
        for columns in hl.tile(tokens):
            scores = hl.dot(queries, k[head.begin, columns, :].T, out_dtype=torch.float32) * to_log2
            top = torch.maximum(largest, scores.amax(-1))
            weights = torch.exp2(scores - top[:, None])
            shrink = torch.exp2(largest - top)
            total = total * shrink + weights.sum(-1)
            y = hl.dot(weights.to(v.dtype), v[head.begin, columns, :], acc=y * shrink[:, None])
            largest = top
        y = y / total[:, None]
        own = v[head.begin, rows, :].to(torch.float32)
        share = (y * own).sum(-1) / (own * own).sum(-1).clamp(min=eps * eps)
        out[head.begin, rows, :] = (y - share[:, None] * own).to(out.dtype)
    return out


def xsa(q: Tensor, k: Tensor, v: Tensor, eps: float = 1e-6, **_: object) -> Tensor:
    return _kernel(q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), eps).view_as(q)
