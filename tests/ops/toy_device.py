"""Importing this makes a PrivateUse1 device, `npu`, for the rest of the process.

Its tensors have no memory: each carries its values as a CPU tensor, in the attribute `held`.
"""

import torch
from torch.utils._pytree import tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

_setup_privateuseone_for_python_backend("npu")
# Otherwise autograd runs this device's backward pass on a thread of its own, which may drop its
# last Python objects after the caller has gone on. If Python is by then shutting down, it ends that
# thread inside a C++ destructor, and the process aborts.
torch.autograd.set_multithreading_enabled(False)


def to_npu(values):
    tensor = torch._C._acc.create_empty_tensor(tuple(values.shape), values.dtype)
    tensor.held = values.detach()
    return tensor


def _on_cpu(op):
    def kernel(*args, **kwargs):
        args, kwargs = tree_map_only(torch.Tensor, lambda t: t.held, (args, kwargs))
        return to_npu(op(*args, **kwargs))

    return kernel


_aten = torch.library.Library("aten", "IMPL")
for _name in ("add.Tensor", "sub.Tensor", "mul.Tensor", "sigmoid", "copy_"):
    _aten.impl(_name, _on_cpu(getattr(torch.ops.aten, _name.partition(".")[0])), "PrivateUse1")
