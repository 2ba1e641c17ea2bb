"""Print the polynomial coefficients in metal/lib, with the error of each fit.

Each fit minimises the largest weighted error by Lawson's reweighted least squares.
"""

import argparse
import math
from collections.abc import Callable

import torch
from torch import Tensor, special

LN2 = math.log(2)


def fit(name: str, f: Callable[[Tensor], Tensor], low: float, high: float, degree: int) -> None:
    """Fit `f` on [low, high] for relative error, and print the coefficients, constant first."""
    angles = (torch.arange(4000, dtype=torch.float64) + 0.5) * math.pi / 4000
    t = low + (high - low) * (1 - angles.cos()) / 2
    basis = torch.vander(t, degree + 1, increasing=True) / f(t)[:, None]
    weight = torch.ones_like(t)
    for _ in range(200):
        root = weight.sqrt()[:, None]
        coefficients = torch.linalg.lstsq(basis * root, root, driver="gels").solution[:, 0]
        error = (basis @ coefficients - 1).abs()
        weight = weight * error / (weight * error).sum()
    print(f"{name} ({error.max():.1e}):", ", ".join(f"{c:.9g}f" for c in coefficients.tolist()))


def normal_tail(t: Tensor) -> Tensor:
    """Phi(-a) * exp(a^2 / 2) / t, where t = 1 / (1 + 0.3 a)."""
    return special.erfcx((1 / t - 1) / 0.3 / math.sqrt(2)) / 2 / t


def erfinv_argument(t: Tensor) -> Tensor:
    """The x at which sqrt(4 - log2(1 - x^2)) - 3.5 is t."""
    return (-torch.expm1((4 - (t + 3.5) ** 2) * LN2)).sqrt()


def erfinv_slope(t: Tensor) -> Tensor:
    """(1 - x^2) times the derivative of erfinv."""
    x = erfinv_argument(t)
    return (1 - x * x) * math.sqrt(math.pi) / 2 * (x.erfinv() ** 2).exp()


def after_first_term(f: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    """(f(x) - x) / x^3, as a function of x^2."""
    return lambda s: (f(s.sqrt()) - s.sqrt()) / s**1.5


if __name__ == "__main__":
    argparse.ArgumentParser("python -m tools.fit_polynomials", description=__doc__).parse_args()
    fit("expm1(x) / x", lambda x: x.expm1() / x, -0.5, 0.5, 6)
    fit("log1p(e) / e", lambda e: e.log1p() / e, 0, 1, 8)
    fit("tanh(x) / x in x^2", lambda s: s.sqrt().tanh() / s.sqrt(), 0, 0.36, 4)
    fit("sinh(x) / x in x^2", lambda s: s.sqrt().sinh() / s.sqrt(), 0, 1, 3)
    fit("erf(x) / x in x^2", lambda s: s.sqrt().erf() / s.sqrt(), 0, 1, 5)
    fit("log2(erfc(a)) in a - 1", lambda t: special.erfc(t + 1).log2(), 0, 3, 6)
    fit("normal tail", normal_tail, 1 / (1 + 0.3 * 14), 1, 8)
    fit(
        "erfinv(x) / x",
        lambda t: erfinv_argument(t).erfinv() / erfinv_argument(t),
        -1.5,
        math.sqrt(27.1) - 3.5,
        12,
    )
    fit("erfinv slope", erfinv_slope, -1.5, 1.7, 11)
    fit("CPU expm1(r) / r", lambda r: r.expm1() / r, -LN2 / 2, LN2 / 2, 4)
    fit("log1p(m) / m", lambda m: m.log1p() / m, math.sqrt(0.5) - 1, math.sqrt(2) - 1, 8)
    # These are fits in s = x^2. They start a little above 0, where the subtraction would cancel.
    quarter = (math.pi / 4 + 0.01) ** 2
    fit("CPU sin", after_first_term(torch.sin), 1e-4, quarter, 2)
    fit("CPU cos", lambda s: (s.sqrt().cos() - 1 + s / 2) / s**2, 1e-3, quarter, 2)
    fit("CPU tan", after_first_term(torch.tan), 1e-4, quarter, 6)
    fit("CPU asin", after_first_term(torch.asin), 1e-4, 0.25, 5)
    fit("CPU atan", after_first_term(torch.atan), 1e-4, 0.25, 5)
