"""`torch.nn.Module`s that call the ops."""

from typing import Literal, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from ..ops import DEVICES, as_dtype, suits_our_ops
from ..ops.gate import gelu_mul, silu_mul
from ..ops.layer_norm import layer_norm
from ..ops.loss import Reduction, cross_entropy, linear_cross_entropy
from ..ops.norm import rms_norm
from ..ops.unary import Approximate
from .packed import PackedWeight

__all__ = [
    "CrossEntropyLoss",
    "GeGLU",
    "LayerNorm",
    "LinearCrossEntropyLoss",
    "PackedWeight",
    "RMSNorm",
    "SwiGLU",
]


def _widening(op: str) -> tuple[str, ...]:
    """The devices on which autocast runs this norm of torch's in float32."""
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    return tuple(d for d in DEVICES if has_kernel(f"aten::{op}", f"Autocast{d.upper()}"))


_WIDEN_RMS_NORM, _WIDEN_LAYER_NORM = _widening("rms_norm"), _widening("layer_norm")


def _widened(x: Tensor, devices: tuple[str, ...]) -> torch.dtype | None:
    device = x.device.type
    return torch.float32 if device in devices and torch.is_autocast_enabled(device) else None


def _suits_our_norms(x: Tensor, shape: tuple[int, ...], *parameters: Tensor | None) -> bool:
    return (
        suits_our_ops(x)
        and len(shape) > 0
        and x.shape[-len(shape) :] == shape
        and all(p is None or (suits_our_ops(p) and p.shape == shape) for p in parameters)
    )


def torch_rms_norm(module: torch.nn.RMSNorm, x: Tensor) -> Tensor:
    """What `torch.nn.RMSNorm` computes: in one launch, or else by torch's own function."""
    shape, weight, eps = tuple(module.normalized_shape), module.weight, module.eps
    if not (_suits_our_norms(x, shape, weight) and (eps is None or eps >= 0)):
        return F.rms_norm(x, list(shape), weight, eps)
    # Torch takes the epsilon of the type that it computes in, for 16-bit inputs too.
    eps = torch.finfo(torch.float32).eps if eps is None else eps
    dtype = _widened(x, _WIDEN_RMS_NORM)
    if len(shape) == 1:
        return rms_norm(x, weight, eps, out_dtype=dtype)
    flat = None if weight is None else weight.flatten()
    return rms_norm(x.flatten(-len(shape)), flat, eps, out_dtype=dtype).view(x.shape)


class RMSNorm(torch.nn.RMSNorm):
    """A drop-in for `torch.nn.RMSNorm`, with the same arguments and state.

    What the kernel does not take, such as float64 or a call under `torch.func`, goes to torch.
    """

    def forward(self, x: Tensor) -> Tensor:
        return torch_rms_norm(self, x)


def torch_layer_norm(module: torch.nn.LayerNorm, x: Tensor) -> Tensor:
    """What `torch.nn.LayerNorm` computes: in one launch, or else by torch's own function."""
    shape, weight, bias = tuple(module.normalized_shape), module.weight, module.bias
    if not (_suits_our_norms(x, shape, weight, bias) and module.eps >= 0):
        return F.layer_norm(x, shape, weight, bias, module.eps)
    dtype = _widened(x, _WIDEN_LAYER_NORM)
    if len(shape) == 1:
        return layer_norm(x, weight, bias, module.eps, out_dtype=dtype)
    flat = [None if each is None else each.flatten() for each in (weight, bias)]
    y = layer_norm(x.flatten(-len(shape)), flat[0], flat[1], module.eps, out_dtype=dtype)
    return y.view(x.shape)


def layer_norm_is_faster(module: torch.nn.LayerNorm, x: Tensor) -> bool:
    """Whether `torch_layer_norm` beats torch's function, as far as has been measured.

    On a CPU, torch's backward pass is the faster in float32. On CUDA it has fewer launches, which
    decides for a small input. Nothing is measured on MPS, where torch has a fused kernel too.
    """
    learns = x.requires_grad or (module.weight is not None and module.weight.requires_grad)
    if learns and torch.is_grad_enabled():
        return x.dtype != torch.float32 if x.is_cpu else x.is_cuda and x.numel() >= 1 << 24
    return not x.is_mps


class LayerNorm(torch.nn.LayerNorm):
    """A drop-in for `torch.nn.LayerNorm`, with the same arguments and state.

    What the kernel does not take, such as float64 or a call under `torch.func`, goes to torch.
    """

    def forward(self, input: Tensor) -> Tensor:
        return torch_layer_norm(self, input)


class SwiGLU(torch.nn.Module):
    """`silu_mul(gate, up)`. Given one tensor, its halves are the gate and the up."""

    def forward(self, gate: Tensor, up: Tensor | None = None) -> Tensor:
        return silu_mul(*_gate_and_up(gate, up))


class GeGLU(torch.nn.Module):
    """`gelu_mul(gate, up, approximate)`. Given one tensor, its halves are the gate and the up."""

    def __init__(self, approximate: Approximate = "none") -> None:
        super().__init__()
        self.approximate = approximate

    def forward(self, gate: Tensor, up: Tensor | None = None) -> Tensor:
        return gelu_mul(*_gate_and_up(gate, up), self.approximate)


def _gate_and_up(gate: Tensor, up: Tensor | None) -> tuple[Tensor, Tensor]:
    if up is not None:
        return gate, up
    if gate.dim() == 0 or gate.shape[-1] % 2:
        raise RuntimeError(
            f"a gate and an up in one tensor need an even width, not {tuple(gate.shape)}"
        )
    gate, up = gate.chunk(2, -1)
    return gate, up


class CrossEntropyLoss(torch.nn.CrossEntropyLoss):
    """`torch.nn.CrossEntropyLoss` through `cross_entropy`. The loss of 16-bit logits is float32.

    Logits of more than two dimensions need `class_dim`: 1 for torch's `[batch, classes, ...]`, or
    -1 for a language model's `[..., classes]`. What the kernel does not take goes to torch:
    probabilities as the target, float64, or `torch.func`.
    """

    class_dim: Literal[1, -1] | None = None
    label_smoothing = 0.0

    def __init__(
        self,
        weight: Tensor | None = None,
        *,
        ignore_index: int = -100,
        reduction: Reduction = "mean",
        label_smoothing: float = 0.0,
        class_dim: Literal[1, -1] | None = None,
    ) -> None:
        super().__init__(
            weight, ignore_index=ignore_index, reduction=reduction, label_smoothing=label_smoothing
        )
        self.class_dim = class_dim

    def forward(self, logits: Tensor, target: Tensor) -> Tensor:
        if self.class_dim not in (1, -1) and (self.class_dim is not None or logits.dim() > 2):
            raise RuntimeError(
                f"CrossEntropyLoss: for logits of shape {tuple(logits.shape)}, class_dim must be 1 "
                f"(as in torch) or -1 (the last dimension), but is {self.class_dim!r}"
            )
        weight = getattr(self, "weight", None)
        plain = not target.is_floating_point() and (weight is None or suits_our_ops(weight))
        class_dim = (self.class_dim or 1) if logits.dim() > 1 else 0
        if plain and suits_our_ops(logits) and target.dtype != torch.uint8:
            return cross_entropy(
                logits if class_dim in (-1, logits.dim() - 1) else logits.movedim(class_dim, -1),
                target,
                ignore_index=self.ignore_index,
                reduction=cast(Reduction, self.reduction),
                label_smoothing=self.label_smoothing,
                class_weight=weight,
            )
        if class_dim == -1:
            target = target.movedim(-1, 1) if target.is_floating_point() else target
            logits = logits.movedim(-1, 1)
        logits = as_dtype(logits, torch.float32)
        return F.cross_entropy(
            logits,
            target if target.is_floating_point() else target.long(),
            None if weight is None else weight.to(logits.dtype),
            ignore_index=self.ignore_index,
            reduction=self.reduction,
            label_smoothing=self.label_smoothing,
        )


class LinearCrossEntropyLoss(torch.nn.Module):
    """`linear_cross_entropy` as a module. Unlike torch's, it is given the matrix at each call.

    For class weights, set the attribute `weight`, which is a buffer as in torch's loss.
    """

    label_smoothing = 0.0  # for a pickle that lacks it

    def __init__(
        self,
        *,
        ignore_index: int = -100,
        reduction: Reduction = "mean",
        label_smoothing: float = 0.0,
    ) -> None:
        super().__init__()
        self.register_buffer("weight", None)
        self.label_smoothing = label_smoothing
        self.ignore_index = ignore_index
        self.reduction = reduction

    def forward(self, hidden: Tensor, weight: Tensor, target: Tensor) -> Tensor:
        return linear_cross_entropy(
            hidden,
            weight,
            target,
            ignore_index=self.ignore_index,
            reduction=self.reduction,
            label_smoothing=self.label_smoothing,
            class_weight=getattr(self, "weight", None),
        )
