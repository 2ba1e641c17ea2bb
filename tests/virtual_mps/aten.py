"""Which of torch's own ops a Mac can run on MPS."""

from importlib.resources import files

import torch
import yaml
from torch.utils._pytree import tree_leaves, tree_map_only

from .known_faults import refuse_if_faulty, watch

_LIBRARY = torch.library.Library("aten", "IMPL")


def ops_with_mps_kernels():
    """From torch's list of its ops, which is the same file in its wheels for every platform.

    Ops that torch composes of others are not here: those never reach the device as themselves.
    """
    text = files("torchgen").joinpath("packaged/ATen/native/native_functions.yaml").read_bytes()
    listed = yaml.load(text, getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    functions = {function["func"].partition("(")[0]: function for function in listed}

    def has_kernel(function):
        keys = {key.strip() for keys in function.get("dispatch", ()) for key in keys.split(",")}
        delegate = function.get("structured_delegate")
        return "MPS" in keys or bool(delegate and has_kernel(functions[delegate]))

    return [f"aten::{name}" for name, function in functions.items() if has_kernel(function)]


def _lend(name):
    op = getattr(torch.ops.aten, name).default

    def on_the_cpu(*args, **kwargs):
        refuse_if_faulty(name, *args, **kwargs)
        args, kwargs = tree_map_only(torch.Tensor, torch.Tensor.cpu, (args, kwargs))
        return op(*args, **kwargs).to("mps")

    def with_autograd(*args, **kwargs):
        needed = any(getattr(x, "requires_grad", False) for x in tree_leaves((args, kwargs)))
        if (needed and torch.is_grad_enabled()) or type(args[0]) is not torch.Tensor:  # or traced
            return on_the_cpu(*args, **kwargs)
        # So that a dispatch mode sees one op, as on a Mac, and not the copies.
        with torch._C._AutoDispatchBelowAutograd():
            return op(*args, **kwargs)

    _LIBRARY.impl(name, on_the_cpu, "MPS")
    _LIBRARY.impl(name, with_autograd, "AutogradMPS")


def lend_from_the_cpu():
    """Ops that a Mac runs, but whose way to its kernels is compiled only into torch for a Mac."""
    for name in ("scaled_dot_product_attention", "conv1d"):
        _lend(name)
    watch()
