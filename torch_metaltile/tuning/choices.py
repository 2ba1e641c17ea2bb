"""Looks a call up among the stored winners. It never measures anything."""

import torch
from torch import Tensor

from . import store

LONG = 1024  # queries
# A few queries are a different problem, which is not tuned.
FEWEST_QUERIES = 64

winners: dict[str, store.Winners] = {}  # by type of device, once they have been read


def kind_of_call(dtype: torch.dtype, width: int, queries: int, causal: bool, training: bool) -> str:
    words = (
        str(dtype).removeprefix("torch."),
        "head64" if width <= 64 else "head128" if width <= 128 else "head256",
        "long" if queries >= LONG else "short",
        "causal" if causal else "full",
        "training" if training else "inference",
    )
    return " ".join(words)


def fits_kernel(width: int) -> bool:
    """Whether the fused route takes this head size."""
    return width % 8 == 0 and width <= 256


def tuned_route(
    route: str, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool
) -> str:
    """The stored winner for "auto" or "fused"; otherwise `route`, for the op to judge."""
    if not isinstance(q, Tensor) or (device := q.device.type) not in ("cpu", "cuda", "mps"):
        return route
    if device not in winners and not torch.compiler.is_compiling():
        winners[device] = store.load(device)
    known = winners.get(device)
    if not known or q.dim() != 4 or not (isinstance(k, Tensor) and isinstance(v, Tensor)):
        return route
    if mask is not None and (not isinstance(mask, Tensor) or mask.requires_grad):
        return route
    queries, width = q.shape[2:]
    if queries < FEWEST_QUERIES or not fits_kernel(width):
        return route
    training = torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad)
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else q.dtype
    return known.get(kind_of_call(dtype, width, queries, causal, training), {}).get(route, route)
