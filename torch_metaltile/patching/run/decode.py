"""Runs a decoder layer's two halves, attention and feed-forward, on the linear ops.

Those ops fuse the norm before a half and the residual add after it.
"""

from typing import Any, NamedTuple

from torch import Tensor, nn

from ...nn.packed import stored
from ...ops.linear import gated_linear, linear, multi_linear
from ...ops.moe import moe_route
from ...ops.packed_format import Packed
from ..admit.specimens import Arguments
from ..read.blocks import MLP, Mixture, Norm, Projection
from .norms import normalised
from .program import Context
from .route import Mixer, is_prompt


class MixerHalf(NamedTuple):
    norm: Norm | None
    module: nn.Module
    mixer: Mixer
    # The name of the module's first argument.
    first: str
    inputs: dict[str, Projection]
    out: Projection


class FeedForwardHalf(NamedTuple):
    norm: Norm | None
    block: MLP | Mixture


def _input(norm: Norm | None, x: Tensor) -> tuple[Tensor, Norm | None]:
    """A product's input, and the norm that it takes in. A prompt keeps the norm's own rounding."""
    if norm is not None and (is_prompt(x) or norm.weight is None):
        return normalised(norm, x), None
    return x, norm


def _options(norm: Norm | None) -> dict[str, Any]:
    if norm is None:
        return {}
    return {"norm_weight": norm.weight, "eps": norm.eps, "weight_offset": norm.weight_offset}


def _products(x: Tensor, norm: Norm | None, inputs: list[Projection]) -> list[Tensor]:
    results: list[Tensor] = []
    step = 3 if len(inputs) == 3 else 2
    for i in range(0, len(inputs), step):
        some = inputs[i : i + step]
        biases = None if some[0].bias is None else [each.bias for each in some]
        results += multi_linear(x, [stored(each.weight) for each in some], biases, **_options(norm))
    return results


def mix(half: MixerHalf, x: Tensor, residual: Tensor | None, given: Arguments) -> Any:
    """The module's own program runs on x as it is: its projections are what take the norm in."""
    results: dict[str, Tensor] = {}

    def project(module: nn.Module, name: str, y: Tensor) -> Tensor:
        assert half.mixer.projections is not None
        if name == half.mixer.projections.out:
            return linear(y, stored(half.out.weight), half.out.bias, residual)
        if name not in half.inputs:
            return getattr(module, name)(y)
        if not results:
            products = _products(*_input(half.norm, y), list(half.inputs.values()))
            results.update(zip(half.inputs, products, strict=True))
        return results.pop(name)

    context = Context(project, wants_weights=False)
    return half.mixer.function(half.module, context, {half.first: x, **given})


def feed_forward(half: FeedForwardHalf, x: Tensor, residual: Tensor | None) -> Tensor:
    norm, block = half
    if isinstance(block, Mixture):
        return _mixture(norm, block, x, residual)
    down, bias = block.down
    return linear(_gated(block, *_input(norm, x)), stored(down), bias, residual)


def _halves(both: Tensor | Packed) -> tuple[Tensor | Packed, ...]:
    half = both.shape[0] // 2
    if isinstance(both, Packed):
        return both.map_rows(lambda rows: rows[:half]), both.map_rows(lambda rows: rows[half:])
    return both[:half], both[half:]


def _gated(block: MLP, x: Tensor, norm: Norm | None) -> Tensor:
    matrices = [stored(each) for each in block.inputs]
    gate, up = matrices if len(matrices) == 2 else _halves(matrices[0])
    return gated_linear(x, gate, up, activation=block.activation, **_options(norm))


def _mixture(norm: Norm | None, block: Mixture, x: Tensor, residual: Tensor | None) -> Tensor:
    from . import experts  # it imports transformers, as the experts' class has

    router, shared = block.router, block.shared
    if router is None and norm is not None:
        x, norm = normalised(norm, x), None
    x, norm = _input(norm, x)
    rows = x.reshape(-1, x.shape[-1])
    scorers = [] if router is None else [Projection(router.weight, router.bias)]
    scorers += [] if shared is None or shared.gate is None else [Projection(shared.gate, None)]
    scores = _products(rows, norm, scorers)
    if router is None:
        module, takes_rows, places = block.called
        chosen = module(rows if takes_rows else x)
        weights, ids = chosen[places[0]], chosen[places[1]]
    else:
        weights, ids = moe_route(scores[0], router.top_k, renormalize=router.renormalize)
    y = experts.gate_up(block.experts, rows, ids, norm)
    more: list[object] = [None if residual is None else residual.reshape(rows.shape)]
    if shared is not None:
        more += [_gated(shared.mlp, rows, norm), stored(shared.mlp.down.weight)]
        more += [None if shared.gate is None else scores[-1]]
    return experts.down(block.experts, y, ids, weights, *more).view_as(x)
