"""Runs a Gated DeltaNet, the linear attention of Qwen3.5 and Qwen3-Next, on the fused ops."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.cache_utils import LinearAttentionLayer

from ..._native import ops
from ...generation.cache import StepCache
from ...ops.delta import gated_delta_rule, gated_delta_step
from ..admit import specimens
from ..admit.setting import Setting, setting_of
from ..admit.specimens import CACHE_NAMES, Arguments
from ..read import delta as read
from ..read.attention import Projections
from ..read.blocks import Recurrence, Refusal
from ..read.code import Code
from .adapters import project
from .program import Context
from .route import Mixer, MixerRoute, Patch, part

Block = TypeVar("Block", bound=tuple[Any, ...])


class _Inputs(NamedTuple):
    """Views of the projections' results, each `[B, T, key heads, ...]`."""

    q: Tensor
    k: Tensor
    v: Tensor
    z: Tensor
    b: Tensor
    a: Tensor


def _split(block: Recurrence, inputs: Sequence[Tensor]) -> _Inputs:
    heads, keys = block.key_heads, block.key_width
    sharing = block.value_heads // heads
    values = sharing * block.value_width
    if len(inputs) == 2:
        qkvz, ba = [x.unflatten(2, (heads, -1)) for x in inputs]
        q, k, v, z = qkvz.split([keys, keys, values, values], 3)
        b, a = ba.chunk(2, 3)
    else:
        qkv = inputs[0].split([heads * keys, heads * keys, heads * values], 2)
        q, k, v, z, b, a = [x.unflatten(2, (heads, -1)) for x in (*qkv, *inputs[1:])]
    return _Inputs(q, k, v.unflatten(3, (sharing, -1)), z.unflatten(3, (sharing, -1)), b, a)


def _is_usual_call(block: Any, x: Tensor, given: Arguments) -> bool:
    """A cache that keeps past states, to be rolled back, is left to the original."""
    if any(name in given for name in CACHE_NAMES if name != block.cache_name):
        return False
    if x.dim() != 3 or x.numel() == 0:
        return False
    cache, is_packed = given.get(block.cache_name), given.get("seq_idx") is not None
    if cache is None:
        return is_packed or given.get("cu_seq_lens_q") is None
    layer = cache.layers[block.layer_idx]
    if is_packed or given.get("cu_seq_lens_q") is not None:
        return False
    return type(layer) is LinearAttentionLayer and not layer.record_past


def without_padding(x: Tensor, given: Arguments) -> Tensor:
    mask = given.get("attention_mask")
    return x if mask is None else (x * mask[:, :, None]).to(x.dtype)


def _is_step(block: Any, x: Tensor, cache: Any) -> bool:
    return (
        cache is not None
        and x.shape[1] == 1
        and not torch.is_grad_enabled()
        and cache.layers[block.layer_idx].has_previous_state[0]
    )


def between_projections(
    module: nn.Module, block: Recurrence, inputs: Sequence[Tensor], given: Arguments
) -> Tensor:
    """From the results of `block.inputs` to the input of out_proj."""
    cache: Any = given.get(block.cache_name)
    (B, T, _), dtype = inputs[0].shape, inputs[0].dtype
    parts, weight = _split(block, inputs), block.conv_weight.squeeze(1)
    layer: Any = None if cache is None else cache.layers[block.layer_idx]
    state: Any = (
        layer.recurrent_states[0] if layer is not None and layer.has_previous_state[0] else None
    )
    if (
        _is_step(block, inputs[0], cache)
        and block.norm is not None
        and block.norm.weight is not None
        and weight.dtype == block.norm.weight.dtype == layer.conv_states[0].dtype == dtype
        and state.dtype == torch.float32
    ):
        if type(cache) is not StepCache and hasattr(cache, "increase_count"):
            cache.increase_count(block.layer_idx, 0)
        q, k, v, z, b, a = [x.squeeze(1) for x in parts]
        weights = weight, block.a_log, block.dt_bias, block.norm.weight
        y = gated_delta_step(
            q, k, v, z, a, b, *weights, layer.conv_states[0], state, block.norm.eps
        )
        return y.view(B, 1, -1)

    mixed = inputs[0] if len(inputs) > 2 else torch.cat([x.flatten(2) for x in parts[:3]], 2)
    if cache is not None:
        taps = weight.shape[1]
        mixed = cache.update_conv_state(mixed.mT, block.layer_idx, conv_kernel_size=taps).mT
    starts, cu_seqlens = starts_of(given, B), given.get("cu_seq_lens_q")
    mixed = ops().conv_forward(mixed, weight, None, starts, True)
    mixed = mixed if mixed.shape[1] == T else mixed[:, -T:]
    keys = block.key_heads * block.key_width
    q, k, v = mixed.split([keys, keys, mixed.shape[2] - 2 * keys], 2)
    q, k = [x.unflatten(2, (block.key_heads, -1)) for x in (q, k)]
    g = -block.a_log.float().exp() * F.softplus(parts.a.flatten(2).float() + block.dt_bias)
    if starts is not None:
        g = g.masked_fill(starts[..., None], -torch.inf)  # which clears the state
    if state is not None:
        state = state.to(torch.float32, copy=torch.is_grad_enabled())  # the cache overwrites it
    v, beta = v.unflatten(2, (block.value_heads, -1)), parts.b.flatten(2).sigmoid()
    o, state = gated_delta_rule(q, k, v, g, beta, state, cu_seqlens=cu_seqlens)
    del mixed, q, k, v
    if cache is not None:
        cache.update_recurrent_state(state, block.layer_idx)
    width = block.value_width
    return part(module, "norm")(o.view(-1, width), parts.z.reshape(-1, width)).view(B, T, -1)


def starts_of(given: Arguments, batch: int) -> Tensor | None:
    """True at each token that begins a packed sequence, other than a row's first."""
    if (seq_idx := given.get("seq_idx")) is None:
        return None
    return (seq_idx.diff(prepend=seq_idx[:, :1]) != 0).expand(batch, -1)


class RecurrentRoute(MixerRoute[Block]):
    """For a block that has `layer_idx`, `cache_name` and `conv_weight`, and keeps states."""

    specimen = specimens.Recurrent()

    def projections(self, block: Block) -> Projections:
        raise NotImplementedError

    def forward(
        self, module: nn.Module, block: Block, context: Context, x: Tensor, given: Arguments
    ) -> Tensor:
        raise NotImplementedError

    def recognises(self, module: nn.Module, code: Code) -> None:
        """Its architecture has told."""

    def suits(self, module: nn.Module, block: Block, x: Tensor, given: Arguments) -> bool:
        return _is_usual_call(block, x, given)

    def setting(self, block: Any, x: Tensor, given: Arguments) -> Setting:
        is_step = _is_step(block, x, given.get(block.cache_name))
        return setting_of(x, block.conv_weight.dtype)._replace(tokens=int(is_step))

    def run(self, module: nn.Module, block: Block, x: Tensor, given: Arguments) -> Tensor:
        return self.forward(module, block, Context(project), x, given)

    def mixer(self, module: nn.Module, code: Code, x: Tensor | None, given: Arguments) -> Mixer:
        block = self.read(module, code)
        if x is not None and not _is_usual_call(block, x, given):
            raise Refusal("it is given a cache or arguments that are not usual")

        def function(module: nn.Module, context: Context, given: Arguments) -> Tensor:
            return self.forward(module, block, context, given[code.parameters[0]], given)

        return Mixer(function, self.projections(block))


class DeltaNetRoute(RecurrentRoute[Recurrence]):
    fuses = "convolution and gated delta rule"

    def read(self, module: nn.Module, code: Code) -> Recurrence:
        return read.recurrence(module, code, "it")

    def projections(self, block: Recurrence) -> Projections:
        return Projections(block.inputs, "out_proj", False)

    def forward(
        self, module: nn.Module, block: Recurrence, context: Context, x: Tensor, given: Arguments
    ) -> Tensor:
        x = without_padding(x, given)
        y = between_projections(
            module, block, [context.project(module, n, x) for n in block.inputs], given
        )
        return context.project(module, "out_proj", y)

    def call(self, patch: Patch, module: nn.Module, code: Code, given: Arguments) -> object:
        result = super().call(patch, module, code, given)
        if result is None and given.get("seq_idx") is not None:
            # Transformers' own code would let the sequences run into each other, or raise.
            raise ValueError(
                "packed rows need the fused linear attention, which is not in use for this call; "
                "the report of mt.patch gives the reason"
            )
        return result


ROUTE = DeltaNetRoute()
