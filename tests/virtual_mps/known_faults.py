"""Refuses, when our code makes them, the calls that torch has got wrong on real Apple GPUs.

The virtual device runs torch's ops on the CPU, where all of these work. Other callers, such as a
test or a model's own layers, may make them.
"""

import ctypes
import inspect
import math
from pathlib import Path

import torch

import torch_metaltile
from torch_metaltile._native import extension

_PACKAGE = Path(torch_metaltile.__file__).parent
_TORCH = Path(torch.__file__).parent
_LIBRARY = torch.library.Library("aten", "IMPL")


def _linear(x, weight, bias=None):
    if x.numel() == 0 or weight.numel() == 0:
        return "with an empty dimension, it aborts"
    if x.dim() > 2 and x.element_size() == 2:
        return "in 16 bits on more than two dimensions, its results vary"
    if bias is not None or math.prod(x.shape[:-1]) > 65536:
        return "with a bias or over 65,536 rows, it is wrong"


def _mm(a, b, out=None):
    if a.numel() == 0 or b.numel() == 0:
        return "with an empty dimension, its result is left unwritten"


def _attention(q, *_, scale=None, **__):
    if scale is not None and not math.isclose(scale, q.shape[-1] ** -0.5, rel_tol=1e-6):
        return "with a scale of its own, it may use an earlier call's"


def _index_copy(*_, **__):
    return "it is over 200 times slower than a gather"


_FAULTS = {
    "linear": _linear,
    "mm": _mm,
    "mm.out": _mm,
    "scaled_dot_product_attention": _attention,
    "index_copy": _index_copy,
    "index_copy_": _index_copy,
}


def _called_by_our_extension():
    libc, addresses = ctypes.CDLL(None), (ctypes.c_void_p * 256)()
    found = (ctypes.c_char_p * 4)()  # a Dl_info, which starts with the name of the library
    return any(
        libc.dladdr(ctypes.c_void_p(address), found) and found[0].decode() == extension.__file__
        for address in addresses[: libc.backtrace(addresses, len(addresses))]
    )


def _called_by_our_python():
    """Looks through whatever only hands a call on. A module of torch's makes calls of its own."""
    frame = inspect.currentframe()
    while frame := frame.f_back:
        file, function = Path(frame.f_code.co_filename), frame.f_code.co_name
        hands_on = (
            function in ("__torch_dispatch__", "__torch_function__")
            or file in (Path(__file__), Path(__file__).with_name("aten.py"))
            or (file.is_relative_to(_TORCH) and not file.is_relative_to(_TORCH / "nn/modules"))
        )
        if not hands_on:
            return file.is_relative_to(_PACKAGE)
    return False


def _is_on_a_tape():
    """A tape only repeats its function's calls. Those inside our ops are checked when recorded."""
    frame = inspect.currentframe()
    while frame := frame.f_back:
        if Path(frame.f_code.co_filename).parent == _PACKAGE / "replay":
            op = frame.f_locals.get("op")
            return frame.f_code.co_name == "replay" if op is None else op.namespace == "aten"
    return False


def refuse_if_faulty(name, *args, **kwargs):
    # A tensor of another class is traced, and its sizes may be symbolic.
    if name not in _FAULTS or type(args[0]) not in (torch.Tensor, torch.nn.Parameter):
        return
    fault = _FAULTS[name](*args, **kwargs)
    if fault and (_called_by_our_python() or _called_by_our_extension()) and not _is_on_a_tape():
        raise RuntimeError(f"virtual mps: our code must not call torch's {name} so: {fault}")


def _watch(name, key):
    kernel = torch.library.get_kernel(f"aten::{name}", key)

    def watched(keys, *args, **kwargs):
        refuse_if_faulty(name, *args, **kwargs)
        return kernel.call_boxed(keys, *args, **kwargs)

    return lambda: _LIBRARY.impl(name, watched, key, with_keyset=True)


def watch():
    """Attention is watched where it is lent from the CPU."""
    places = [(name, "MPS") for name in _FAULTS if name != "scaled_dot_product_attention"]
    # Every kernel is fetched first: one for MPS would hide linear's composition from autograd.
    for register in [_watch(*place) for place in [*places, ("linear", "AutogradMPS")]]:
        register()
