"""The error allowed in each kind of result, and the check. docs/accuracy.md gives it in words."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from .model import Kind

FLOAT32_ULPS = 8  # the error allowed in a sum, relative to the magnitudes of its terms
NEGLIGIBLE = 1e-30


def ulp(x: Tensor, dtype: torch.dtype) -> Tensor:
    """The spacing of `dtype` at each float64 value."""
    info = torch.finfo(dtype)
    exponent = x.abs().clamp(info.tiny, info.max).frexp().exponent
    return torch.exp2((exponent - 1).double()) * info.eps


@dataclass
class Expected:
    """A result in float64, with what its bound depends on."""

    kind: Kind
    exact: Tensor
    eager: Tensor | None = None
    terms: Tensor | None = None  # the sum of the magnitudes that were added up
    # counts the intermediate roundings to each dtype
    roundings: dict[torch.dtype, int] = field(default_factory=dict)

    def bound(self, dtype: torch.dtype) -> Tensor:
        """The largest error allowed in each element."""
        exact, size = self.exact, self.exact.abs()
        if self.kind in ("exact", "equal") or not dtype.is_floating_point:
            return torch.zeros_like(exact)
        last = ulp(exact, dtype) * (dtype != torch.float32)
        match self.kind:
            case "unary" | "gelu":
                floor = 1e-7 if self.kind == "gelu" and dtype == torch.float32 else NEGLIGIBLE
                return (2e-6 * size if dtype == torch.float32 else last).clamp(min=floor)
            case "unary_gradient":
                return 1e-5 * size + 2e-6 + last
            case "like_eager":
                return self._like_eager(dtype).expand_as(exact)
        terms = size if self.terms is None else self.terms
        bound = last + FLOAT32_ULPS * torch.finfo(torch.float32).eps * terms + NEGLIGIBLE
        for inner, count in self.roundings.items():
            # An ulp at the point of rounding, which later factors scale along with the value.
            if inner != torch.float32:
                bound = bound + count * torch.maximum(ulp(terms, inner), ulp(terms * 0, inner) * 4)
        return bound

    def _like_eager(self, dtype: torch.dtype) -> Tensor:
        assert self.eager is not None
        scale = self.exact.abs().nan_to_num(0, 0, 0).max()
        eager_error = (self.eager.double() - self.exact).abs().nan_to_num(0, 0, 0).max()
        bound = 2 * eager_error + ulp(scale, dtype)
        return bound.maximum(1e-5 * scale) if dtype == torch.float32 else bound


def check(name: str, got: Tensor, expected: Expected) -> None:
    """Raises AssertionError unless every element is within its bound. NaN equals only NaN."""
    exact, dtype = expected.exact, got.dtype
    if got.shape != exact.shape:
        raise AssertionError(f"{name} has shape {tuple(got.shape)}, not {tuple(exact.shape)}")
    if got.numel() == 0:
        return
    value = got.detach().to(exact.device).double()
    rounded = exact.to(dtype).double()
    bound = expected.bound(dtype)
    right = ((value - exact).abs() <= bound) & exact.isfinite()
    right |= (value == rounded) | (value.isnan() & exact.isnan())
    if expected.kind == "exact":
        right &= (value.signbit() == rounded.signbit()) | exact.isnan()
    if not right.all():
        # A NaN or an infinity that should not be there is as bad as can be.
        excess = ((value - exact).abs() / (bound + NEGLIGIBLE)).nan_to_num(torch.inf, torch.inf)
        worst = excess.masked_fill(right, -1).argmax().cpu()
        at = tuple(int(i) for i in torch.unravel_index(worst, got.shape)) if got.dim() else ()
        raise AssertionError(
            f"{name} is wrong in {int((~right).sum())} of {got.numel()} elements. The worst, at "
            f"{list(at)}, is {value[at].item():.9g}, not {exact[at].item():.9g} within "
            f"{bound[at].item():.3g}"
        )
