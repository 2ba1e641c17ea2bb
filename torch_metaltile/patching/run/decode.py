"""Runs a decoder layer's two halves, attention and feed-forward, on the linear ops.

Those ops fuse the norm before a half and the residual add after it.
"""

from typing import NamedTuple

from torch import Tensor, nn

from ...nn.packed import stored
from ...ops.linear import gated_linear, linear, multi_linear
from ...ops.moe import moe_down, moe_gate_up, moe_route
from ..admit.specimens import Arguments
from ..read.blocks import MLP, Attention, DeltaNet, Mixture, Norm
from . import delta
from .attention import between_projections
from .norms import normalised
from .route import is_prompt


class AttentionHalf(NamedTuple):
    norm: Norm
    attention: Attention | DeltaNet


class FeedForwardHalf(NamedTuple):
    norm: Norm
    block: MLP | Mixture


def _input(norm: Norm, x: Tensor) -> tuple[Tensor, Tensor | None]:
    """A product's input and norm weight. A prompt is normalised first, with the norm's rounding."""
    return (normalised(norm, x), None) if is_prompt(x) else (x, norm.weight)


def attention(
    module: nn.Module, half: AttentionHalf, x: Tensor, residual: Tensor | None, given: Arguments
) -> Tensor:
    norm, block = half
    if isinstance(block, DeltaNet):
        return _delta_net(module, norm, block, x, residual, given)
    q, k, v, heads, out = block
    x, weight = _input(norm, x)
    biases = None if q.bias is None else [q.bias, k.bias, v.bias]
    matrices = [stored(q.weight), stored(k.weight), stored(v.weight)]
    query, key, value = multi_linear(
        x, matrices, biases, weight, norm.eps, weight_offset=norm.weight_offset
    )
    y, _ = between_projections(module, heads, query, key, value, given)
    return linear(y, stored(out.weight), out.bias, residual)


def _delta_net(
    module: nn.Module,
    norm: Norm,
    block: DeltaNet,
    x: Tensor,
    residual: Tensor | None,
    given: Arguments,
) -> Tensor:
    x, weight = _input(norm, delta.without_padding(x, given))
    matrices, offset = [stored(matrix) for matrix in block.inputs], norm.weight_offset
    inputs: list[Tensor] = []
    for i in range(0, len(matrices), 2):
        inputs += multi_linear(x, matrices[i : i + 2], None, weight, norm.eps, weight_offset=offset)
    y = delta.between_projections(module, block.recurrence, inputs, given)
    return linear(y, stored(block.out.weight), block.out.bias, residual)


def feed_forward(half: FeedForwardHalf, x: Tensor, residual: Tensor | None) -> Tensor:
    norm, block = half
    if isinstance(block, Mixture):
        return _mixture(norm, block, x, residual)
    x, weight = _input(norm, x)
    down, bias = block.down
    return linear(_gated(block, x, weight, norm), stored(down), bias, residual)


def _gated(block: MLP, x: Tensor, weight: Tensor | None, norm: Norm) -> Tensor:
    gate, up, activation = stored(block.gate), stored(block.up), block.activation
    offset = norm.weight_offset
    return gated_linear(x, gate, up, weight, norm.eps, weight_offset=offset, activation=activation)


def _mixture(norm: Norm, block: Mixture, x: Tensor, residual: Tensor | None) -> Tensor:
    weight, eps, offset, _ = norm
    experts, shared = block.experts, block.shared
    gate_up, activation, down = stored(experts.gate_up), experts.activation, stored(experts.down)
    rows = x.reshape(-1, x.shape[-1])
    scorers = [stored(block.router)] + ([] if shared is None else [stored(shared.gate)])
    scores = multi_linear(rows, scorers, None, weight, eps, weight_offset=offset)
    weights, ids = moe_route(scores[0], block.top_k, renormalize=block.renormalize)
    y = moe_gate_up(rows, gate_up, ids, weight, eps, weight_offset=offset, activation=activation)
    base = None if residual is None else rows if residual is x else residual.reshape(rows.shape)
    if shared is None:
        return moe_down(y, down, ids, weights, base).view_as(x)
    extra = _gated(shared.mlp, rows, weight, norm)
    shared_down = stored(shared.mlp.down.weight)
    return moe_down(y, down, ids, weights, base, extra, shared_down, scores[1]).view_as(x)
