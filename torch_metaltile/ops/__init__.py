"""The wrappers, one module for each family, each with its plain-torch reference beside it.

A reference is the composition that one would write in eager torch. Given float64 inputs it stays
in float64, and is then the standard of accuracy.
"""

import torch
from torch import Tensor


def as_dtype(x: Tensor, dtype: torch.dtype | None) -> Tensor:
    """`x.to(dtype)` for references: float64 stays as it is."""
    return x if dtype is None or x.dtype == torch.float64 else x.to(dtype)
