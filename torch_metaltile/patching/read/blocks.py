"""Blocks: the weights and options of each kind of module, as far as the fused ops need them.

Any matrix may be a `PackedWeight`, which `stored` turns into what the ops take.
"""

from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

from ...ops.linear import Activation
from ...ops.norm import Rounding
from .architectures import Architecture


class Refusal(Exception):
    """A module has to run its own code. The message is the reason, for the report."""


class Norm(NamedTuple):
    weight: Tensor
    eps: float
    weight_offset: float
    rounding: Rounding


class Projection(NamedTuple):
    weight: Tensor
    bias: Tensor | None


class Adapted(NamedTuple):
    """A packed projection with a LoRA adapter, which adds `scaling * up(down(dropout(x)))`."""

    base: Projection
    dropout: Callable[[Tensor], Tensor]
    down: Tensor
    up: Tensor
    scaling: float


class Heads(NamedTuple):
    """The part of attention that lies between its projections."""

    architecture: Architecture
    head_dim: int
    layer_idx: int
    scaling: float
    # `normed` says that there is a q_norm and a k_norm. `norms` holds them if `qk_norm_rope` can
    # replace them; otherwise they are called as modules.
    normed: bool
    norms: tuple[Norm, Norm] | None
    # The name of the forward's cache argument, and whether the cache's `update` is also given the
    # forward's other arguments.
    cache_name: str
    cache_takes_kwargs: bool
    # The function that transformers' attention interface picks, and its name there.
    function: Callable[..., tuple[Tensor, Tensor | None]]
    implementation: str


class Attention(NamedTuple):
    q: Projection
    k: Projection
    v: Projection
    heads: Heads
    out: Projection


class Recurrence(NamedTuple):
    """The part of a Gated DeltaNet that lies between its projections."""

    layer_idx: int
    cache_name: str
    # The names of the projections before it. Qwen3-Next has two, which hold each key head's q, k, v
    # and z, and its b and a. Qwen3.5 has one for all of q, k and v, and one each for z, b and a.
    inputs: tuple[str, ...]
    key_heads: int
    key_width: int
    value_heads: int
    value_width: int
    conv_weight: Tensor
    a_log: Tensor
    dt_bias: Tensor
    # None if the gated norm has to be called as a module.
    norm: Norm | None


class DeltaNet(NamedTuple):
    inputs: tuple[Tensor, ...]
    recurrence: Recurrence
    out: Projection


class MLP(NamedTuple):
    gate: Tensor
    up: Tensor
    activation: Activation
    down: Projection


class Experts(NamedTuple):
    gate_up: Tensor
    activation: Activation
    down: Tensor


class SharedExpert(NamedTuple):
    mlp: MLP
    gate: Tensor


class Mixture(NamedTuple):
    router: Tensor
    top_k: int
    renormalize: bool
    experts: Experts
    shared: SharedExpert | None


class Layer(NamedTuple):
    """The layout of a decoder layer. Its submodules are each read into a block, or else called."""

    architecture: Architecture
    cache_name: str
    # The name of the norm before the feed-forward block.
    second_norm: str
    # Whether the outputs of attention and feed-forward are normalised before the residual add.
    sandwich: bool
