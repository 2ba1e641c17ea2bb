"""Runs a set of experts on the fused ops: by grouped products, or for a few tokens by our own."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations import moe

from ...nn.packed import PackedWeight, stored
from ...ops.gate import clamped_silu_mul
from ...ops.moe import moe_combine, moe_down, moe_gate_up
from ..admit import specimens
from ..admit.setting import Setting, setting_of
from ..admit.specimens import Arguments
from ..read import experts as read
from ..read.blocks import Experts, Norm, Refusal
from ..read.code import Code, code_of
from .feed_forward import gated
from .route import Route, decode_setting

_MPS_HAS_GROUPED_PRODUCTS = torch._C._dispatch_has_kernel_for_dispatch_key(
    "aten::_grouped_mm", "MPS"
)


def _grouped(block: Experts, rows: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    """Each run of rows times its own expert's matrix."""
    if rows.is_mps and not _MPS_HAS_GROUPED_PRODUCTS:
        # Torch would call `mm` for an expert without tokens too, which has left results unwritten.
        columns = matrices if block.transposed else matrices.mT
        return torch.ops.transformers.grouped_mm_fallback(rows.to(matrices.dtype), columns, ends)
    return moe._grouped_linear(rows, matrices, ends, is_transposed=block.transposed)


def gate_up(block: Experts, rows: Tensor, ids: Tensor, norm: Norm | None = None) -> Tensor:
    """The first half of a few tokens' experts."""
    options: dict[str, Any] = {"activation": block.activation}
    if block.activation == "clamped_silu":
        options.update(alpha=block.alpha, limit=block.limit, interleaved=True)
    if norm is not None:
        options.update(norm_weight=norm.weight, eps=norm.eps, weight_offset=norm.weight_offset)
    matrices = stored(block.gate_up.mT if block.transposed else block.gate_up)
    bias = None if block.biases is None else block.biases[0]
    return moe_gate_up(rows, matrices, ids, bias=bias, **options)


def down(block: Experts, hidden: Tensor, ids: Tensor, weights: Tensor, *more: Any) -> Tensor:
    """The second half. `more` goes to `moe_down`."""
    matrices = stored(block.down.mT if block.transposed else block.down)
    bias = None if block.biases is None else block.biases[1]
    return moe_down(hidden, matrices, ids, weights, *more, bias=bias)


def matrices_of(block: Experts) -> dict[str, Tensor]:
    return {"gate_up_proj": block.gate_up, "down_proj": block.down}


def _few(block: Experts, x: Tensor) -> Setting | None:
    few = decode_setting(x, setting_of(x, x.dtype), is_training=True)
    return few if x.dtype == block.gate_up.dtype else None


class ExpertsRoute(Route[Experts]):
    fuses = "gated activation and expert combine"
    when = "calls of a few tokens, and those for which transformers would use grouped products"
    specimen = specimens.Experts()

    def read(self, module: nn.Module, code: Code) -> Experts:
        # Before transformers 5.27 expert parallelism shows only as hooks.
        if module._forward_pre_hooks:
            raise Refusal("it has a hook")
        block = read.experts(module, code, "it")
        chosen = specimens.config_of(module)._experts_implementation
        if chosen not in ("auto", "grouped_mm", "batched_mm"):
            raise Refusal(f"the model's experts_implementation is {chosen}")
        return block

    def recognises(self, module: nn.Module, code: Code) -> None:
        """Its attributes have told."""

    def suits(self, module: nn.Module, block: Experts, x: Tensor, given: Arguments) -> bool:
        if len(given) != 2 or x.dim() != 2 or x.numel() == 0:
            return False
        names = _argument_names(module, given)
        if not all(type(given.get(name)) is Tensor for name in names):
            return False
        chosen = module.config._experts_implementation  # type: ignore[union-attr]
        if chosen == "grouped_mm" or type(block.gate_up) is PackedWeight or _few(block, x):
            return True
        return (
            chosen == "auto"
            and moe.get_best_experts_implementation(module, x, given[names[0]]) == "grouped_mm"
        )

    def setting(self, block: Experts, x: Tensor, given: Arguments) -> Setting:
        return (_few(block, x) or setting_of(x, x.dtype)).with_formats(matrices_of(block))

    def run(self, module: nn.Module, block: Experts, x: Tensor, given: Arguments) -> Tensor:
        chosen, weights = [given[name] for name in _argument_names(module, given)]
        if _few(block, x):
            return down(block, gate_up(block, x, chosen), chosen, weights)
        # On MPS, torch's sort of int64 has been wrong, and its `index_copy_` very slow.
        ids, order = chosen.flatten().int().sort()
        experts = torch.arange(block.gate_up.shape[0], device=x.device, dtype=torch.int32)
        ends = torch.searchsorted(ids, experts, right=True, out_int32=True)
        y = _grouped(block, x[order // chosen.shape[1]], block.gate_up, ends)
        if block.biases is not None:
            y = _with_bias(y, block.biases[0], ids)
        if block.activation == "clamped_silu":
            y = clamped_silu_mul(y[:, ::2], y[:, 1::2], block.alpha, block.limit)
        else:
            y = gated(*y.chunk(2, -1), block.activation)  # type: ignore[call-arg,arg-type]
        y = _grouped(block, y, block.down, ends)
        if block.biases is not None:
            y = _with_bias(y, block.biases[1], ids)
        y = torch.empty_like(y).index_put_((order,), y)
        return moe_combine(y.view(*chosen.shape, x.shape[1]), weights).to(x.dtype)


def _with_bias(y: Tensor, biases: Tensor, ids: Tensor) -> Tensor:
    """As a product, whose gradient needs none of the atomics that an index's does."""
    chosen = ids[:, None] == torch.arange(len(biases), device=ids.device)
    return torch.addmm(y, chosen.to(y.dtype), biases.to(y.dtype))


def _argument_names(module: nn.Module, given: Arguments) -> tuple[str, ...]:
    """Those of the ids and of the weights: in the interface, or else in the class's own forward."""
    usual = "top_k_index", "top_k_weights"
    return usual if usual[0] in given else code_of(type(module)).parameters[1:]
