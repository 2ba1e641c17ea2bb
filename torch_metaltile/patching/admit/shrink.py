"""Makes a small copy of a module of any class, without calling its constructor.

The copy has the real module's attributes, and empty weights for `fill`. It has no hook or adapter.
"""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ..read.code import PATCH, code_of

# What `nn.Module` itself keeps, and what others put on an instance.
_NOT_COPIED = {*vars(nn.Module()), "forward", "_compiled_call_impl", PATCH, "_hf_hook"}


def linear(inputs: int, outputs: int, like: Any) -> nn.Linear:
    return nn.Linear(inputs, outputs, getattr(like, "bias", None) is not None, device="meta")


def shrunk(real: nn.Module, sizes: Mapping[int, int] | None = None) -> nn.Module:
    """Each of `sizes` takes the place of another, in the weights' shapes and in the attributes."""
    sizes = sizes or {}
    while "base_layer" in real._modules:
        real = real.get_submodule("base_layer")
    source: Any = real
    if hasattr(real, "in_features"):
        ends = source.in_features, source.out_features
        return linear(*(sizes.get(size, size) for size in ends), real)  # type: ignore[call-arg]
    small: nn.Module = object.__new__(code_of(type(real)).stock)
    nn.Module.__init__(small)
    for name, value in vars(real).items():
        if name not in _NOT_COPIED:
            vars(small)[name] = _small_value(name, value, sizes)
    for name, weight in real._parameters.items():
        empty = None if weight is None else nn.Parameter(_like(weight, sizes, "meta"))
        small.register_parameter(name, empty)
    for name, buffer in real._buffers.items():
        small._buffers[name] = None if buffer is None else _small_buffer(buffer, sizes)
    for name, child in real._modules.items():
        small._modules[name] = None if child is None else shrunk(child, sizes)
    return small


def _like(tensor: Tensor, sizes: Mapping[int, int], device: str) -> Tensor:
    return torch.empty([sizes.get(size, size) for size in tensor.shape], device=device)


def _small_buffer(buffer: Tensor, sizes: Mapping[int, int]) -> Tensor:
    if buffer.is_meta:
        return torch.ones_like(_like(buffer, sizes, "cpu"), dtype=buffer.dtype)
    return buffer[tuple(slice(sizes.get(size, size)) for size in buffer.shape)].cpu().clone()


def _small_value(name: str, value: object, sizes: Mapping[int, int]) -> object:
    if name == "config":
        return copy.copy(value)  # whose implementations the trial chooses
    if type(value) is tuple and {*map(type, value)} == {int}:
        return tuple(sizes.get(each, each) for each in value)
    is_size = type(value) is int and name != "layer_idx"
    return sizes.get(value, value) if is_size else value  # type: ignore[call-overload]
