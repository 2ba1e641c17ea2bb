"""The wrappers, one module for each family, each with its plain-torch reference beside it.

A reference is the composition that one would write in eager torch. Given float64 inputs it stays
in float64, and is then the standard of accuracy.
"""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd import forward_ad

# What every op takes.
DEVICES = ("cpu", "cuda", "mps")
FLOATS = (torch.float32, torch.float16, torch.bfloat16)


def suits_our_ops(tensor: Tensor, dtypes: tuple[torch.dtype, ...] = FLOATS) -> bool:
    """Our ops take plain, dense tensors, and have no gradients for `torch.func` or forward mode."""
    return (
        tensor.dtype in dtypes
        and tensor.device.type in DEVICES
        and tensor.layout == torch.strided
        and not tensor.is_nested
        and not hasattr(type(tensor), "__tensor_flatten__")  # a wrapper, such as DTensor
        and not torch._C._are_functorch_transforms_active()
        and forward_ad._current_level < 0
    )


def as_dtype(x: Tensor, dtype: torch.dtype | None) -> Tensor:
    """`x.to(dtype)` for references: float64 stays as it is."""
    return x if dtype is None or x.dtype == torch.float64 else x.to(dtype)


def product(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`, by a way that is safe on MPS.

    On MPS, `F.linear` has aborted on an empty dimension, given varying results for inputs of more
    than two dimensions, and dropped its bias.
    """
    if not x.is_mps:
        return F.linear(x, weight, bias)
    if x.numel() == 0 or weight.numel() == 0:
        y = (x[..., None, :] * weight).sum(-1)
    else:
        y = x.reshape(-1, x.shape[-1]).mm(weight.T).view(*x.shape[:-1], -1)
    return y if bias is None else y + bias.to(y.dtype)
