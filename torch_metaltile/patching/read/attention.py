"""Reads an attention module into a `Heads` or an `Attention`, or raises `Refusal`."""

import sys
from typing import cast

from torch import nn
from transformers import PreTrainedConfig
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from ...generation.request import CACHE_NAMES
from .architectures import Architecture
from .blocks import Attention, Heads, Norm, Refusal
from .code import Code, code_of
from .leaves import child_norm, projections
from .modules import bypass, unexpected

_PARAMETERS = frozenset(
    ("hidden_states", "position_embeddings", "attention_mask", "position_ids", "use_cache")
).union(CACHE_NAMES)


class AttentionModule(nn.Module):
    """For the type checker: the attributes of transformers' attention modules."""

    config: PreTrainedConfig
    head_dim: int
    layer_idx: int
    scaling: float
    attention_dropout: float
    is_causal: bool


def cache_name(code: Code) -> str:
    """The name of the forward's cache argument, which depends on the release of transformers."""
    name = CACHE_NAMES[0 if CACHE_NAMES[0] in code.parameters else 1]
    if name not in code.parameters or not _PARAMETERS.issuperset(code.parameters):
        raise Refusal(f"its forward takes other arguments than expected: {code.parameters}")
    return name


def heads(given: nn.Module, code: Code, name: str) -> Heads:
    architecture, module = code.architecture, cast(AttentionModule, given)
    if architecture is None or "o_proj" not in code.names:
        raise unexpected(module, name)
    normed = "q_norm" in code.names
    eager = sys.modules[code.stock.__module__].eager_attention_forward
    implementation = module.config._attn_implementation
    function = ALL_ATTENTION_FUNCTIONS.get_interface(implementation, eager)
    return Heads(
        architecture,
        module.head_dim,
        module.layer_idx,
        module.scaling,
        normed,
        _norms(module, architecture) if normed else None,
        cache_name(code),
        "kwargs" in code.names,
        function,
        implementation,
    )


def is_own(block: Heads, *implementations: str) -> bool:
    """Whether the attention function is one of these, with none of its code replaced."""
    return block.implementation in implementations and code_of(block.function).refusal is None


def _norms(module: nn.Module, architecture: Architecture) -> tuple[Norm, Norm] | None:
    try:
        q, k = (
            child_norm(module, "q_norm", architecture),
            child_norm(module, "k_norm", architecture),
        )
    except Refusal:
        return None
    return (q, k) if q.eps == k.eps else None


def attention(layer: nn.Module, architecture: Architecture) -> Attention:
    module, code = bypass(layer, "self_attn", architecture.module)
    block = heads(module, code, "self_attn")
    q, k, v, out = projections(module, "q_proj", "k_proj", "v_proj", "o_proj")
    if not (q.bias is None) == (k.bias is None) == (v.bias is None):
        raise Refusal("only some of q_proj, k_proj and v_proj have a bias")
    return Attention(q, k, v, block, out)
