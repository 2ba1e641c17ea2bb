"""Which routes a module has, by its structure."""

import inspect
from typing import cast

from torch import nn

from ..read.architectures import architecture_of
from ..read.code import stock_class
from ..read.leaves import EPSILON_NAMES
from .norms import GatedNormRoute, NormRoute, TorchNormRoute
from .route import Routes


def routes_of(module: nn.Module) -> Routes:
    """Empty for a module that has nothing to fuse, or whose architecture is not admitted."""
    stock = stock_class(type(module))
    if stock is nn.RMSNorm:
        return (TorchNormRoute(),)
    if architecture_of(stock) is None:
        return ()
    # These import transformers, which a model of one of its classes has done already.
    from . import adapters, attention, delta, feed_forward, head, layer, packing, rotary

    def has(*names: str) -> bool:
        return all(hasattr(module, name) for name in names)

    if has("lm_head"):
        return head.ROUTES
    if has("input_layernorm", "mlp"):
        return layer.ROUTES
    if has("q_proj", "k_proj", "v_proj", "o_proj"):
        return (attention.AttentionRoute(), adapters.ADAPTERS)
    if has("conv1d", "A_log"):
        return (delta.DeltaNetRoute(), adapters.ADAPTERS)
    if has("layers") and any(hasattr(each, "linear_attn") for each in module.modules()):
        return (packing.PackingRoute(),)
    if has("gate_proj", "up_proj", "down_proj"):
        return (feed_forward.MLPRoute(), adapters.ADAPTERS)
    if has("gate_up_proj", "down_proj"):
        return (feed_forward.ExpertsRoute(),)
    if has("experts", "shared_expert"):
        return (feed_forward.SharedExpertRoute(),)
    if has("rope_type", "config"):
        return (rotary.RotaryRoute(),)
    if has("weight") and any(has(name) for name in EPSILON_NAMES):
        gated = "gate" in inspect.signature(cast(type[nn.Module], stock).forward).parameters
        return (GatedNormRoute() if gated else NormRoute(),)
    return ()
