"""Runs the norms on the fused ops."""

import torch
from torch import Tensor, nn

from ...nn import layer_norm_is_faster, torch_layer_norm, torch_rms_norm
from ...ops.gate import silu_mul
from ...ops.norm import add_rms_norm, rms_norm
from ..admit import specimens
from ..admit.specimens import Arguments
from ..read import norms as read
from ..read.blocks import Norm
from ..read.code import Code
from ..read.modules import parameter
from .route import MAY_BE_OVERWRITTEN, Route


def _result_dtype(norm: Norm, dtype: torch.dtype) -> torch.dtype:
    if norm.weight is None or norm.weight.dtype == dtype or norm.rounding != "llama":
        return dtype
    return torch.promote_types(dtype, norm.weight.dtype)


def normalised(norm: Norm, x: Tensor) -> Tensor:
    weight, eps, offset, rounding = norm
    dtype = _result_dtype(norm, x.dtype)
    return rms_norm(x, weight, eps, weight_offset=offset, rounding=rounding, out_dtype=dtype)


def added_and_normalised(norm: Norm, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    weight, eps, offset, rounding = norm
    total = a.dtype if a.dtype == b.dtype else torch.promote_types(a.dtype, b.dtype)
    dtype = _result_dtype(norm, total)
    return add_rms_norm(a, b, weight, eps, weight_offset=offset, rounding=rounding, out_dtype=dtype)


class NormRoute(Route[Norm]):
    fuses = "norm"
    specimen = specimens.Norm()

    def read(self, module: nn.Module, code: Code) -> Norm:
        return read.norm(module, code, "it")

    def read_call(self, module: nn.Module, code: Code, x: Tensor, given: Arguments) -> Norm:
        return read.norm(module, code, "it", x.dim())

    def recognises(self, module: nn.Module, code: Code) -> None:
        read.form_of(module, code)

    def suits(self, module: nn.Module, block: Norm, x: Tensor, given: Arguments) -> bool:
        return (
            not given
            and x.dim() > 0
            and (block.weight is None or x.shape[-1:] == block.weight.shape)
        )

    def weight_dtype(self, block: Norm, x: Tensor) -> torch.dtype:
        return x.dtype if block.weight is None else block.weight.dtype

    def run(self, module: nn.Module, block: Norm, x: Tensor, given: Arguments) -> Tensor:
        # The original keeps its float32 copy for the backward pass, where the op keeps x itself.
        must_copy = MAY_BE_OVERWRITTEN in module.__dict__ and x.requires_grad
        return normalised(block, x.clone() if must_copy and x.dtype.itemsize == 2 else x)


class GatedNormRoute(NormRoute):
    fuses = "norm and gate"

    def read(self, module: nn.Module, code: Code) -> Norm:
        return read.gated_norm(module, "it")

    def read_call(self, module: nn.Module, code: Code, x: Tensor, given: Arguments) -> Norm:
        return self.read(module, code)

    def recognises(self, module: nn.Module, code: Code) -> None:
        """Its architecture has told."""

    def suits(self, module: nn.Module, block: Norm, x: Tensor, given: Arguments) -> bool:
        return type(given.get("gate")) is Tensor and super().suits(module, block, x, {})

    def run(self, module: nn.Module, block: Norm, x: Tensor, given: Arguments) -> Tensor:
        return silu_mul(given["gate"], normalised(block, x)).to(x.dtype)


class TorchNormRoute(Route[nn.RMSNorm]):
    fuses = "norm"
    specimen = specimens.TorchNorm()

    def read(self, module: nn.Module, code: Code) -> nn.RMSNorm:
        assert isinstance(module, nn.RMSNorm)
        if module.weight is not None:
            parameter(module, "it")
        return module

    def suits(self, module: nn.Module, block: nn.RMSNorm, x: Tensor, given: Arguments) -> bool:
        return not given and not x.is_nested

    def weight_dtype(self, block: nn.RMSNorm, x: Tensor) -> torch.dtype:
        return x.dtype if block.weight is None else block.weight.dtype

    def run(self, module: nn.Module, block: nn.RMSNorm, x: Tensor, given: Arguments) -> Tensor:
        return torch_rms_norm(block, x)


class TorchLayerNormRoute(Route[nn.LayerNorm]):
    fuses = "norm"
    when = "calls for which ours is the faster"
    specimen = specimens.TorchNorm()

    def read(self, module: nn.Module, code: Code) -> nn.LayerNorm:
        assert isinstance(module, nn.LayerNorm)
        for name in "weight", "bias":
            if getattr(module, name) is not None:
                parameter(module, "it", name)
        return module

    def suits(self, module: nn.Module, block: nn.LayerNorm, x: Tensor, given: Arguments) -> bool:
        return not given and not x.is_nested and layer_norm_is_faster(block, x)

    def weight_dtype(self, block: nn.LayerNorm, x: Tensor) -> torch.dtype:
        return x.dtype if block.weight is None else block.weight.dtype

    def run(self, module: nn.Module, block: nn.LayerNorm, x: Tensor, given: Arguments) -> Tensor:
        return torch_layer_norm(block, x)
