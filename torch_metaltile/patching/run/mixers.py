"""Which route serves the module that mixes a layer's tokens."""

from typing import Any

from torch import nn

from ..read.attention import TABLES
from ..read.blocks import Refusal
from ..read.code import Code
from .attention import AttentionRoute
from .route import MixerRoute

ATTENTION = AttentionRoute()


def mixer_route(module: nn.Module, code: Code) -> MixerRoute[Any]:
    """Raises `Refusal` for a module that is neither attention nor one of the convolutional ones."""
    children = module._modules
    if code.architecture is not None and ("conv1d" in children or "conv" in children):
        from . import convolution, delta  # they import transformers, as the module's class has

        return delta.ROUTE if "conv1d" in children else convolution.ROUTE
    if TABLES in code.parameters or "ALL_ATTENTION_FUNCTIONS" in code.names:
        return ATTENTION
    raise Refusal(f"a {code.stock.__name__} is no attention that is known")
