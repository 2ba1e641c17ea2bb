"""Blocks: the weights and options of each kind of module, as far as the fused ops need them.

Any matrix may be a `PackedWeight`, which `stored` turns into what the ops take.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor

from ...ops.linear import Activation
from ...ops.norm import Rounding


class Refusal(Exception):
    """A module has to run its own code. The message is the reason, for the report."""


class Norm(NamedTuple):
    weight: Tensor | None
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


class MLP(NamedTuple):
    # The gate's and up's, or one matrix with the first above the second.
    inputs: tuple[Tensor, ...]
    activation: Activation
    down: Projection
    # Of those projections.
    names: tuple[str, ...]


class Experts(NamedTuple):
    gate_up: Tensor
    activation: Activation
    down: Tensor
    biases: tuple[Tensor, Tensor] | None
    # Whether the matrices are [experts, inputs, outputs].
    transposed: bool
    # Of `clamped_silu`, with which gate and up take turns in the outputs.
    alpha: float
    limit: float


class SharedExpert(NamedTuple):
    mlp: MLP
    gate: Tensor | None
    name: str


class Router(NamedTuple):
    weight: Tensor
    bias: Tensor | None
    top_k: int
    renormalize: bool


class Mixture(NamedTuple):
    # None if the router has to be called.
    router: Router | None
    # Its module, whether that takes rows, and the places of the weights and the ids in its result.
    called: tuple[Callable[[Tensor], Sequence[Tensor]], bool, tuple[int, int]]
    experts: Experts
    shared: SharedExpert | None
    returns_tuple: bool
