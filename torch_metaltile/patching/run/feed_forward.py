"""The gated MLP and the mixture of experts, for any number of tokens and with gradients."""

from typing import cast

import torch
from torch import Tensor, nn
from transformers.integrations import moe

from ..._native import ops
from ...nn import PackedWeight
from ...ops import product
from ...ops.fma import sigmoid_scalar_fma
from ...ops.gate import gelu_mul, silu_mul
from ...ops.linear import Activation
from ...ops.moe import moe_combine
from ..admit import specimens
from ..admit.specimens import Arguments
from ..read import feed_forward as read
from ..read.blocks import Experts, Refusal
from ..read.code import Code
from ..read.leaves import matrix
from .adapters import project
from .route import Context, Route, part

# Each activation's name in the kernels.
_FUNCTIONS = {"silu": "Silu", "gelu": "Gelu", "gelu_tanh": "GeluTanh"}
_MPS_HAS_GROUPED_PRODUCTS = torch._C._dispatch_has_kernel_for_dispatch_key(
    "aten::_grouped_mm", "MPS"
)


def _gated(gate: Tensor, up: Tensor, activation: Activation, out: Tensor | None = None) -> Tensor:
    if activation == "silu":
        return silu_mul(gate, up, out=out)
    return gelu_mul(gate, up, "none" if activation == "gelu" else "tanh", out=out)


class _Down(torch.autograd.Function):
    """The gated activation and down_proj. The activation is not kept, but computed again."""

    @staticmethod
    def forward(
        ctx: Context, gate: Tensor, up: Tensor, weight: Tensor, activation: Activation
    ) -> Tensor:
        ctx.save_for_backward(gate, up, weight)
        ctx.activation = activation
        return product(_gated(gate, up, activation), weight)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        gate, up, weight = ctx.saved_tensors
        for_gate, for_up, _, _ = ctx.needs_input_grad
        rows = grad.reshape(-1, weight.shape[0])
        d_weight = rows.T @ _gated(gate, up, ctx.activation).view(len(rows), -1).to(rows.dtype)
        if not (for_gate or for_up):
            return None, None, d_weight, None
        d_hidden = (rows @ weight.to(rows.dtype)).view(gate.shape).to(gate.dtype)
        function = _FUNCTIONS[ctx.activation]
        d_gate, _ = ops().gated_backward(d_hidden, gate, up, function, for_gate, False)
        # In place, since a checkpointed model's memory peaks here.
        d_up = _gated(gate, d_hidden, ctx.activation, out=d_hidden) if for_up else None
        return d_gate, d_up, d_weight, None


def _grouped(rows: Tensor, matrices: Tensor, ends: Tensor) -> Tensor:
    """Each run of rows times its own expert's matrix."""
    if rows.is_mps and not _MPS_HAS_GROUPED_PRODUCTS:
        # Torch would call `mm` for an expert without tokens too, which has left results unwritten.
        return torch.ops.transformers.grouped_mm_fallback(
            rows.to(matrices.dtype), matrices.mT, ends
        )
    return moe._grouped_linear(rows, matrices, ends)


def _trained_down_weight(module: nn.Module) -> Tensor | None:
    try:
        weight = matrix(module, "down_proj")
    except Refusal:
        return None
    return weight if weight.requires_grad else None


class MLPRoute(Route[Activation]):
    fuses = "gated activation"
    specimen = specimens.MLP()

    def read(self, module: nn.Module, code: Code) -> Activation:
        return read.activation(module)

    def run(self, module: nn.Module, block: Activation, x: Tensor, given: Arguments) -> Tensor:
        gate, up = project(module, "gate_proj", x), project(module, "up_proj", x)
        # torch.compile chooses for itself what to save for backward, so `_Down` is for eager.
        training = torch.is_grad_enabled() and not torch.compiler.is_compiling()
        weight = _trained_down_weight(module) if training else None
        if weight is None or (gate.shape, gate.dtype) != (up.shape, up.dtype) or x.numel() == 0:
            hidden = _gated(gate, up, block)
            del gate, up  # before the next product allocates
            return project(module, "down_proj", hidden)
        return _Down.apply(gate, up, weight, block)


class ExpertsRoute(Route[Experts]):
    fuses = "gated activation and expert combine"
    when = "calls for which transformers would use grouped products"
    specimen = specimens.Experts()

    def read(self, module: nn.Module, code: Code) -> Experts:
        chosen = cast(read.ExpertsModule, module).config._experts_implementation
        if chosen not in ("auto", "grouped_mm"):
            raise Refusal(f"the model's experts_implementation is {chosen}")
        # Before transformers 5.27 expert parallelism shows only as hooks.
        if module._forward_pre_hooks:
            raise Refusal("it has a hook")
        return read.experts(module, "it")

    def suits(self, module: nn.Module, block: Experts, x: Tensor, given: Arguments) -> bool:
        if len(given) != 2 or x.numel() == 0:
            return False
        return (
            cast(read.ExpertsModule, module).config._experts_implementation == "grouped_mm"
            or type(block.gate_up) is PackedWeight
            or moe.get_best_experts_implementation(module, x, given["top_k_index"]) == "grouped_mm"
        )

    def matrices(self, block: Experts) -> dict[str, Tensor]:
        return {"gate_up_proj": block.gate_up, "down_proj": block.down}

    def run(self, module: nn.Module, block: Experts, x: Tensor, given: Arguments) -> Tensor:
        chosen, weights = given["top_k_index"], given["top_k_weights"]
        # On MPS, torch's sort of int64 has been wrong, and its `index_copy_` very slow.
        ids, order = chosen.flatten().int().sort()
        experts = torch.arange(block.gate_up.shape[0], device=x.device, dtype=torch.int32)
        ends = torch.searchsorted(ids, experts, right=True, out_int32=True)
        y = _grouped(x[order // chosen.shape[1]], block.gate_up, ends)
        gate, up = y.chunk(2, -1)
        y = _gated(gate, up, block.activation)
        del gate, up  # or the peak would be above the original's
        y = _grouped(y, block.down, ends)
        y = torch.empty_like(y).index_put_((order,), y)
        return moe_combine(y.view(*chosen.shape, x.shape[1]), weights).to(x.dtype)


class SharedExpertRoute(Route[nn.Module]):
    fuses = "shared expert's gate"
    specimen = specimens.Specimen()

    def read(self, module: nn.Module, code: Code) -> nn.Module:
        """All of its parts are called, so there is nothing to read."""
        return module

    def run(self, module: nn.Module, block: nn.Module, x: Tensor, given: Arguments) -> Tensor:
        rows = x.view(-1, x.shape[-1])
        shared = part(module, "shared_expert")(rows)
        _, weights, ids = part(module, "gate")(rows)
        routed = part(module, "experts")(rows, ids, weights)
        gate = part(module, "shared_expert_gate")(rows)
        return sigmoid_scalar_fma(gate, shared, routed).view(x.shape)
