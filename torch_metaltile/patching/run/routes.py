"""Which routes a module has, by its structure."""

import contextlib
import re
from collections.abc import Iterator

from torch import nn

from ..read.blocks import Refusal
from ..read.code import Code, code_of
from ..read.experts import is_experts
from . import adapters, feed_forward, layer
from .mixers import ATTENTION, mixer_route
from .norms import GatedNormRoute, NormRoute, TorchLayerNormRoute, TorchNormRoute
from .route import Routes

# Their modules are read where a fusion would skip them, and keep their classes.
_LEFT_ALONE = ("torch", "peft", "bitsandbytes", "torch_metaltile")
# While a class's code is replaced, only its name tells which routes it would have.
_NAMED = re.compile(r"RMSNorm|MLP$|Attention$|DecoderLayer$")


def _is_mixer(module: nn.Module | None) -> bool:
    if module is None or not any(hasattr(child, "in_features") for child in module.children()):
        return False
    with contextlib.suppress(Refusal):
        return bool(mixer_route(module, code_of(type(module))))
    return type(module).__name__.endswith("Attention")


def _of_transformers(module: nn.Module, code: Code) -> Routes:
    """The routes that import transformers, for modules whose classes have done so already."""
    if "lm_head" in module._modules and hasattr(module, "loss_function"):
        from . import head

        return head.ROUTES
    if is_experts(module):
        from . import experts

        return (experts.ExpertsRoute(),)
    if hasattr(module, "rope_type") and hasattr(module, "config"):
        from . import rotary

        return (rotary.RotaryRoute(),)
    layers = module._modules.get("layers") if code.architecture else None
    if layers is not None and any(hasattr(each, "linear_attn") for each in layers.children()):
        from . import packing

        return (packing.PackingRoute(),)
    return ()


def _candidates(module: nn.Module, code: Code) -> Iterator[Routes]:
    children = list(module.children())
    if routes := _of_transformers(module, code):
        yield routes
    elif any(map(_is_mixer, children)):
        yield layer.ROUTES
    elif _is_mixer(module):
        # Without its code, which has been replaced, it is taken for attention.
        yield (
            ATTENTION if code.refusal and not code.parameters else mixer_route(module, code),
            adapters.ADAPTERS,
        )
    elif "experts" in module._modules:
        yield (feed_forward.SharedExpertRoute(),)
    elif sum(hasattr(child, "in_features") for child in children) > 1:
        yield feed_forward.FeedForwardRoute(), adapters.ADAPTERS
    elif not children and [p.dim() for p in module.parameters()] in ([], [1]):
        yield (
            GatedNormRoute() if code.architecture and "gate" in code.parameters else NormRoute(),
        )


def routes_of(module: nn.Module) -> Routes:
    """Raises `Refusal`, with the reason, for a module that has nothing to fuse."""
    code = code_of(type(module))
    if code.stock in (nn.RMSNorm, nn.LayerNorm):
        return (TorchNormRoute() if code.stock is nn.RMSNorm else TorchLayerNormRoute(),)
    if code.stock.__module__.partition(".")[0] in _LEFT_ALONE:
        raise Refusal("it is not one of the blocks that are fused")
    routes = next(_candidates(module, code), None)
    if routes is None:
        raise Refusal(code.refusal or "it is not one of the blocks that are fused")
    if code.refusal is not None:
        if _NAMED.search(code.stock.__name__) or _of_transformers(module, code):
            return routes
        raise Refusal(code.refusal)
    routes[0].recognises(module, code)
    return routes
