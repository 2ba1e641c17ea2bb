"""The unary ops. Each is like its namesake in torch, also under autocast."""

import math
from typing import Literal, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor

from .._native import elementwise

# fmt: off
__all__ = [
    "abs",
    "acos",
    "acosh",
    "asin",
    "asinh",
    "atan",
    "atanh",
    "ceil",
    "cos",
    "cosh",
    "erf",
    "erfinv",
    "exp",
    "exp2",
    "expm1",
    "floor",
    "gelu",
    "log",
    "log1p",
    "log2",
    "log10",
    "neg",
    "recip",
    "relu",
    "round",
    "rsqrt",
    "sigmoid",
    "sign",
    "silu",
    "sin",
    "sinh",
    "softplus",
    "sqrt",
    "square",
    "tan",
    "tanh",
    "trunc",
]
# fmt: on

Approximate = Literal["none", "tanh"]


class Unary(Protocol):
    def __call__(self, x: Tensor, *, out: Tensor | None = None) -> Tensor: ...


def _unary(name: str, doc: str) -> Unary:
    def op(x: Tensor, *, out: Tensor | None = None) -> Tensor:
        if out is not None and torch.compiler.is_compiling():
            # Autocast skips a call with `out`. When compiled, that becomes a call without `out` and
            # a copy, so autocast is turned off here.
            with torch.autocast(out.device.type, enabled=False):
                return elementwise(name, out, x)
        return elementwise(name, out, x)

    op.__name__ = op.__qualname__ = name
    op.__doc__ = doc
    # torch.compile limits how often it compiles one code object, so each op gets its own.
    op.__code__ = op.__code__.replace(co_name=name)
    return op


abs = _unary("abs", "The absolute value.")
acos = _unary("acos", "The arc cosine.")
acosh = _unary("acosh", "The inverse hyperbolic cosine.")
asin = _unary("asin", "The arc sine.")
asinh = _unary("asinh", "The inverse hyperbolic sine.")
atan = _unary("atan", "The arc tangent.")
atanh = _unary("atanh", "The inverse hyperbolic tangent.")
ceil = _unary("ceil", "The nearest integer that is not less.")
cos = _unary("cos", "The cosine.")
cosh = _unary("cosh", "The hyperbolic cosine.")
erf = _unary("erf", "The error function.")
erfinv = _unary("erfinv", "The inverse of the error function.")
exp = _unary("exp", "`e^x`.")
exp2 = _unary("exp2", "`2^x`.")
expm1 = _unary("expm1", "`e^x - 1`, accurate near 0.")
floor = _unary("floor", "The nearest integer that is not greater.")
log = _unary("log", "The natural logarithm.")
log10 = _unary("log10", "The logarithm to base 10.")
log1p = _unary("log1p", "`log(1 + x)`, accurate near 0.")
log2 = _unary("log2", "The logarithm to base 2.")
neg = _unary("neg", "`-x`.")
recip = _unary("recip", "`1 / x`.")
relu = _unary("relu", "`max(x, 0)`; NaN stays NaN.")
round = _unary("round", "The nearest integer; ties go to even.")
rsqrt = _unary("rsqrt", "`1 / sqrt(x)`.")
sigmoid = _unary("sigmoid", "`1 / (1 + e^-x)`.")
sign = _unary("sign", "-1, 0 or 1; NaN gives 0.")
silu = _unary("silu", "`x * sigmoid(x)`.")
sin = _unary("sin", "The sine.")
sinh = _unary("sinh", "The hyperbolic sine.")
softplus = _unary("softplus", "`log(1 + e^x)`.")
sqrt = _unary("sqrt", "The square root.")
square = _unary("square", "`x * x`.")
tan = _unary("tan", "The tangent.")
tanh = _unary("tanh", "The hyperbolic tangent.")
trunc = _unary("trunc", "The nearest integer toward 0.")


def gelu(x: Tensor, approximate: Approximate = "none", *, out: Tensor | None = None) -> Tensor:
    """`x` times the normal distribution function, or with `"tanh"` the usual approximation.

    Unlike torch's, both keep their relative accuracy in the negative tail.
    """
    return elementwise("gelu", out, x, approximate)


def gelu_reference(x: Tensor, approximate: Approximate = "none") -> Tensor:
    if x.dtype != torch.float64:
        return F.gelu(x, approximate=approximate)
    # Torch's GELU loses its digits to cancellation in the negative tail, even in float64.
    if approximate == "tanh":
        return x * torch.sigmoid(2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))
    return x / 2 * torch.erfc(-x / math.sqrt(2))
