"""Pattern: torch's attention, where `"auto"` would choose our kernel."""

from collections.abc import Iterator

import torch
from torch.fx import Node

from ..ops.drop_in import as_heads
from ..tuning.choices import preferred_route, read_winners
from .nodes import dtype, is_data, number, operands, value
from .rewrite import Call, Match, fused


def attention(node: Node) -> Iterator[Match]:
    if isinstance(found := match_or_reason(node), Match):
        yield found


def match_or_reason(node: Node) -> Match | str | None:
    """None unless `node` is attention."""
    if not (found := operands(node, "scaled_dot_product_attention")):
        return None
    *tensors, mask, dropout, causal, scale, grouped = found
    if number(dropout) != 0:
        return "it has dropout"
    if not all(is_data(t) and value(t).dim() == 4 for t in tensors):
        return "its tensors are not plain ones of four dimensions"
    if isinstance(causal, Node) or (scale is not None and number(scale) is None):
        return "its is_causal or scale is not a constant"
    fake = value(node)
    read_winners(fake.device.type)
    with fake.fake_mode, torch.set_grad_enabled(fake.requires_grad):
        # Under autocast, the result is not in the dtype of the operands.
        q, k, v = (value(t).to(fake.dtype) for t in tensors)
        heads = as_heads(q, k, v, value(mask), 0.0, causal, grouped)
        if not heads or heads[0] is not q:
            return "the op does not take these shapes, or this mask"
        route = preferred_route(*heads, causal)
    if route == "torch":
        return '"auto" prefers torch\'s here'
    cast = [t if dtype(t) == fake.dtype else Call("to", t, fake.dtype) for t in tensors]
    call = fused("attention", *cast, mask, is_causal=causal, scale=number(scale), route=route)
    return Match({node: call}, worth_a_copy=True)
