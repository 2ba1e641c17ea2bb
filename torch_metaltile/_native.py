"""Loads the C++ extension, and gives the wrappers in ops/ the functions that call its ops."""

import importlib.util
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import torch.compiler.config
from torch import Tensor
from torch.compiler import is_compiling

from ._build.binaries import matching_binary
from ._build.cache import cache_folder
from ._build.catalogue import Catalogue, sources_in
from ._build.recipe import source_root
from ._build.toolchain import CompilerError as CompilerError


def _load(path: Path) -> Any:
    spec = importlib.util.spec_from_file_location(f"{__package__}._C", path)
    assert spec is not None and spec.loader is not None
    try:
        module = importlib.util.module_from_spec(spec)
    except ImportError as error:
        reason = f"torch_metaltile cannot load {path}; delete it to have it rebuilt ({error})"
        raise ImportError(reason) from None
    spec.loader.exec_module(module)
    return module


def op_names() -> list[str]:
    """The names of all ops in `torch.ops.metaltile`."""
    qualified = torch._C._dispatch_get_all_op_names()
    ours = (
        name.removeprefix("metaltile::") for name in qualified if name.startswith("metaltile::")
    )
    return sorted(name for name in ours if "." not in name)


_binary = matching_binary()
extension = _load(_binary)
# Torch stores a compiled backward under its forward graph, which an upgrade of ours leaves alike.
torch.compiler.config.cache_key_tag += f"+metaltile{_binary.stem.rpartition('-')[0]}"
catalogue = Catalogue(
    sources_in(source_root() / "metal"), cache_folder() / "kernels", extension.instruction_set()
)
extension.use_catalogue(catalogue)

_fast = SimpleNamespace(
    **{
        name: extension.fast_call(f"metaltile::{name}", getattr(torch.ops.metaltile, name).default)
        for name in op_names()
    }
)


def ops() -> Any:
    """`torch.ops.metaltile` under torch.compile; otherwise the same ops, with less overhead."""
    return torch.ops.metaltile if is_compiling() else _fast


def elementwise(name: str, out: Tensor | None, *arguments: object) -> Tensor:
    """Calls an op that has an `out` overload."""
    if out is None:
        return getattr(ops(), name)(*arguments)
    if not is_compiling():
        getattr(torch.ops.metaltile, name).out(*arguments, out=out)
        return out
    return copied_into(name, out, getattr(torch.ops.metaltile, name)(*arguments))


def copied_into(name: str, out: Tensor, result: Tensor) -> Tensor:
    """What `out=` does under torch.compile."""
    if (result.shape, result.dtype, result.device) != (out.shape, out.dtype, out.device):
        raise RuntimeError(f"{name}: out must have the shape, dtype and device of the result")
    if torch.is_grad_enabled() and (result.requires_grad or out.requires_grad):
        raise RuntimeError(f"{name}: out= has no gradient, but an argument requires one")
    return out.copy_(result)
