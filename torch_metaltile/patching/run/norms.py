"""Runs the norms on the fused ops."""

import torch
from torch import Tensor, nn

from ...nn import torch_rms_norm
from ...ops.gate import silu_mul
from ...ops.norm import add_rms_norm, rms_norm
from ..admit import specimens
from ..admit.specimens import Arguments
from ..read import leaves
from ..read.blocks import Norm
from ..read.code import Code
from ..read.modules import parameter
from .route import Route


def _result_dtype(norm: Norm, dtype: torch.dtype) -> torch.dtype:
    if norm.weight.dtype == dtype or norm.rounding != "llama":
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
        return leaves.norm(module, code, "it")

    def suits(self, module: nn.Module, block: Norm, x: Tensor, given: Arguments) -> bool:
        return not given and x.shape[-1:] == block.weight.shape

    def weight_dtype(self, block: Norm, x: Tensor) -> torch.dtype:
        return block.weight.dtype

    def run(self, module: nn.Module, block: Norm, x: Tensor, given: Arguments) -> Tensor:
        return normalised(block, x)


class GatedNormRoute(NormRoute):
    fuses = "norm and gate"

    def read(self, module: nn.Module, code: Code) -> Norm:
        return leaves.gated_norm(module, "it")

    def suits(self, module: nn.Module, block: Norm, x: Tensor, given: Arguments) -> bool:
        return type(given.get("gate")) is Tensor and x.shape[-1:] == block.weight.shape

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
