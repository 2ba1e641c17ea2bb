"""The norms."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from ..nn import torch_rms_norm
from ..ops.gate import silu_mul
from ..ops.norm import add_rms_norm, rms_norm
from .families import Family
from .fusion import Arguments, Fusion, bare, plain
from .specimens import Draw
from .trial import Setting, setting_of


class _Weighted(Fusion):
    def applies(self, module: Any, x: Tensor, given: Arguments) -> bool:
        weight = plain(module)
        return weight is not None and x.shape[-1:] == weight.shape

    def setting(self, module: Any, x: Tensor) -> Setting:
        return setting_of(x, module._parameters["weight"].dtype)

    def variant(self, module: Any) -> str:
        return f"{len(module.weight)} wide"

    def blueprint(self, module: Any) -> tuple[Any, ...]:
        # An epsilon that is large enough to show in the result.
        return len(module.weight), 0.25

    def example(self, module: Any, draw: Draw) -> tuple[Tensor, Arguments]:
        return draw.hidden(len(module.weight)), {}


class Norm(_Weighted):
    routes: ClassVar = {"general": "norm"}

    def fused(self, module: Any, x: Tensor, given: Arguments) -> Tensor:
        family, weight = self.family, module._parameters["weight"]
        return rms_norm(
            x,
            weight,
            getattr(module, family.eps_name),
            weight_offset=family.weight_offset,
            rounding=family.rounding,
            out_dtype=_result_dtype(family, x.dtype, weight),
        )


class GatedNorm(_Weighted):
    routes: ClassVar = {"general": "norm and gate"}

    def applies(self, module: Any, x: Tensor, given: Arguments) -> bool:
        return (
            super().applies(module, x, given)
            and type(given.get("gate")) is Tensor
            and getattr(module, "activation", "silu") in ("silu", "swish")
        )

    def fused(self, module: Any, x: Tensor, given: Arguments) -> Tensor:
        weight = module._parameters["weight"]
        dtype = torch.promote_types(x.dtype, weight.dtype)
        normed = rms_norm(x, weight, module.variance_epsilon, rounding="llama", out_dtype=dtype)
        return silu_mul(given["gate"], normed).to(x.dtype)

    def example(self, module: Any, draw: Draw) -> tuple[Tensor, Arguments]:
        return draw.hidden(len(module.weight)), {"gate": draw.hidden(len(module.weight))}


class TorchNorm(Fusion):
    routes: ClassVar = {"general": "norm"}

    def applies(self, module: Any, x: Tensor, given: Arguments) -> bool:
        return not x.is_nested and (not module.elementwise_affine or plain(module) is not None)

    def setting(self, module: Any, x: Tensor) -> Setting:
        return setting_of(x, module.weight.dtype if module.elementwise_affine else x.dtype)

    def fused(self, module: Any, x: Tensor, given: Arguments) -> Tensor:
        return torch_rms_norm(module, x)

    def variant(self, module: Any) -> str:
        shape = " x ".join(map(str, module.normalized_shape))
        return f"{shape} wide" + ("" if module.elementwise_affine else ", no weight")

    def blueprint(self, module: Any) -> tuple[Any, ...]:
        return module.normalized_shape, module.eps, module.elementwise_affine

    def example(self, module: Any, draw: Draw) -> tuple[Tensor, Arguments]:
        return draw.hidden(*module.normalized_shape), {}


def _result_dtype(family: Family, dtype: torch.dtype, weight: Tensor) -> torch.dtype:
    if weight.dtype == dtype or family.rounding != "llama":
        return dtype
    return torch.promote_types(dtype, weight.dtype)


def norm_weight(module: Any, family: Family) -> Any:
    """The weight of one of this family's norms that may be bypassed, or None."""
    if bare(module, Norm) and module.forward.family.folder == family.folder:
        return plain(module)
    return None


def add_and_norm(module: Any, family: Family, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """`a + b`, and the module's result for it."""
    weight = norm_weight(module, family)
    if weight is None:
        total = a + b
        return total, module(total)
    dtype = a.dtype if a.dtype == b.dtype else torch.promote_types(a.dtype, b.dtype)
    return add_rms_norm(
        a,
        b,
        weight,
        getattr(module, family.eps_name),
        weight_offset=family.weight_offset,
        rounding=family.rounding,
        out_dtype=_result_dtype(family, dtype, weight),
    )
