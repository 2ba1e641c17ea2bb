"""The projection of exclusive self-attention."""

import torch.nn.functional as F
from torch import Tensor

from .._native import ops

__all__ = ["xsa_project"]


def xsa_project(
    y: Tensor, v: Tensor, eps: float = 1e-6, *, strength: Tensor | None = None
) -> Tensor:
    """`y - strength * <y, u> u` for each token, with `u = v / max(norm(v), eps)`.

    `y` and `v` are `[B, heads, T, D]`, and `v` may have fewer heads. `strength` has one value for
    each head of `y`, and defaults to 1.
    """
    return ops().xsa_project(y, v, eps, strength=strength)


def repeated(shared: Tensor, heads: Tensor) -> Tensor:
    """`shared` with each head repeated, to as many heads as the tensor `heads` has."""
    sharing = heads.shape[1] // shared.shape[1]
    return shared if sharing == 1 else shared.repeat_interleave(sharing, 1)


def xsa_project_reference(
    y: Tensor, v: Tensor, eps: float = 1e-6, *, strength: Tensor | None = None
) -> Tensor:
    u = repeated(F.normalize(v, dim=-1, eps=eps), y)
    along = (y * u).sum(-1, keepdim=True)
    if strength is not None:
        along = (along * strength[:, None, None]).to(along.dtype)
    return y - along * u
