"""Decides whether a call of attention takes our kernel or torch's, from rules and stored tuning."""

from typing import TYPE_CHECKING, TypeGuard

import torch
from torch import Tensor

from .._native import extension as _  # noqa: F401  (defines torch.ops.metaltile_host)
from . import store

if TYPE_CHECKING:
    from torch.nn.attention.bias import CausalBias

LONG = 1024  # queries, from which a call is tuned as "long"
# Calls with fewer queries are not tuned, and their scores count as linear in the keys.
FEWEST_QUERIES = 64
WIDEST_HEAD: int = torch.ops.metaltile_host.widest_head()
MPS_HAS_EFFICIENT_ATTENTION: bool = torch.ops.metaltile_host.mps_has_efficient_attention()
# On MPS, torch may hold this many scores for the length of one call: 64 MB in float32.
MOST_SCORES_ON_MPS = 1 << 24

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
    return width <= WIDEST_HEAD


def is_causal_bias(mask: object) -> "TypeGuard[CausalBias]":
    """Whether `mask` is torch's `CausalBias`, whose import would load torch's whole compiler."""
    return mask is not None and hasattr(mask, "seq_len_kv")


def _within(size: int | torch.SymInt, limit: int) -> bool:
    """`size <= limit`; False for a symbolic size, which a comparison would constrain."""
    return isinstance(size, int) and size <= limit


def _training(q: Tensor, k: Tensor, v: Tensor) -> bool:
    return torch.is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad)


def _kernel_can_run(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None) -> bool:
    """False for malformed arguments too, which are left for the op to name."""
    if not (isinstance(q, Tensor) and isinstance(k, Tensor) and isinstance(v, Tensor)):
        return False
    if mask is not None and (
        not isinstance(mask, Tensor) or (mask.requires_grad and torch.is_grad_enabled())
    ):
        return False
    if torch._C._are_functorch_transforms_active():
        return False  # so that torch.func works alike on every device
    on_our_device = q.is_cpu or q.is_cuda or q.is_mps
    return on_our_device and q.dim() == k.dim() == 4 and fits_kernel(q.shape[3])


def _mask_would_grow(mask: Tensor, causal: bool) -> bool:
    """Whether torch would need a term for each query and key, where the mask stores far fewer."""
    sizes, strides = (1, 1, *mask.shape)[-2:], (0, 0, *mask.stride())[-2:]
    by_query, by_key = (size > 1 and step != 0 for size, step in zip(sizes, strides, strict=True))
    if not by_query:
        return causal
    return not by_key or strides[0] == strides[1]


def _needs_unfused(mask: Tensor, causal: bool) -> bool:
    """Whether torch's fused attention may have a wrong gradient: for a row of large mask terms."""
    if causal or torch.compiler.is_compiling() or type(mask) is not Tensor:
        return mask.is_floating_point()  # the rows that count cannot be read here
    return torch.ops.metaltile_host.spoils_fused_gradient(mask)


def _torch_is_linear(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, causal: bool) -> bool:
    """Whether the memory of the torch route is linear in the tokens."""
    training = _training(q, k, v)
    if training and mask is not None and _needs_unfused(mask, causal):
        return False
    if training and q.is_mps and not MPS_HAS_EFFICIENT_ATTENTION:
        return False  # all the scores are kept until the backward pass
    if (
        mask is not None
        and _mask_would_grow(mask, causal)
        and not _within(q.shape[2], FEWEST_QUERIES - 1)
    ):
        return False
    if q.is_mps and training:
        # The efficient attention keeps no scores, but its backward pass computes all at once.
        return _within(q.shape[0] * q.shape[1] * q.shape[2] * k.shape[2], MOST_SCORES_ON_MPS)
    if q.is_mps and causal and mask is None and not MPS_HAS_EFFICIENT_ATTENTION:
        return _within(q.shape[2] * k.shape[2], MOST_SCORES_ON_MPS)  # torch needs a whole mask
    return True


def read_winners(device: str) -> None:
    if device not in winners:
        winners[device] = store.load(device)


def _tuned(route: str, q: Tensor, k: Tensor, v: Tensor, causal: bool) -> str | None:
    """The stored winner for "auto" or "fused", if there is one."""
    device = q.device.type
    if device not in winners and not torch.compiler.is_compiling():
        read_winners(device)
    known = winners.get(device)
    if not known or not isinstance(q.shape[2], int) or q.shape[2] < FEWEST_QUERIES:
        return None
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else q.dtype
    kind = kind_of_call(dtype, q.shape[3], q.shape[2], causal, _training(q, k, v))
    return known.get(kind, {}).get(route)


def _needs_kernel(q: Tensor, k: Tensor, causal: bool, window: int | None, reweighted: bool) -> bool:
    """Whether torch would hold the scores, for a cap or sinks, or a whole mask, for the window."""
    if reweighted or window is None or _within(q.shape[2], FEWEST_QUERIES - 1):
        return reweighted
    return not (_within(q.shape[2], window) and (causal or _within(k.shape[2], window)))


def preferred_route(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    causal: bool,
    window: int | None = None,
    reweighted: bool = False,
) -> str:
    """The faster route, as far as is known, among those whose memory is linear in the tokens.

    A call is `reweighted` if it has a soft cap or sinks.
    """
    if not _kernel_can_run(q, k, v, mask):
        return "torch"
    if not _needs_kernel(q, k, causal, window, reweighted):
        winner = _tuned("auto", q, k, v, causal) or "torch"
        if winner != "torch" or _torch_is_linear(q, k, v, mask, causal):
            return winner
    return _tuned("fused", q, k, v, causal) or "fused"


def chosen_route(
    route: str,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    causal: bool,
    window: int | None = None,
    reweighted: bool = False,
) -> str:
    """What a call that asks for `route` runs. Never "auto"."""
    if not _kernel_can_run(q, k, v, mask):
        return "torch" if route == "auto" else route
    if route in ("auto", "torch") and (
        window == 1 or k.shape[2] <= 1 or (causal and q.shape[2] == 1)
    ):
        return "fused"  # with one key there is nothing to weigh, and our kernel is exact
    if route == "auto":
        return preferred_route(q, k, v, mask, causal, window, reweighted)
    return (_tuned(route, q, k, v, causal) or route) if route == "fused" else route


def tuned_route(
    route: str,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    causal: bool,
    window: int | None = None,
    reweighted: bool = False,
) -> str:
    """`chosen_route`, except that an exported program decides "auto" where it runs."""
    if route == "auto" and torch.compiler.is_exporting():
        return route
    return chosen_route(route, q, k, v, mask, causal, window, reweighted)


@torch.library.impl("metaltile_host::auto_route", "CompositeImplicitAutograd")
def _auto_route(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    is_causal: bool,
    window: int | None,
    reweighted: bool,
) -> str:
    """`torch.ops.metaltile.attention` asks this when it is given "auto"."""
    if is_causal_bias(mask):  # its tensor data is not the mask
        raise RuntimeError("attention: only torch_metaltile.attention takes a causal bias")
    return chosen_route("auto", q, k, v, mask, is_causal, window, reweighted)
