"""Small packed models, each with a stock one that holds the same values unpacked."""

import contextlib
import copy

import torch

import torch_metaltile as mt
from torch_metaltile.nn import PackedWeight
from torch_metaltile.ops.packed_format import pack_codes, unpack_reference

from .models import FAMILIES, MORE_FAMILIES, build

WIDTHS = {"intermediate_size": 96, "shared_expert_intermediate_size": 64}


def dense_model(family, dtype=torch.float32, **changes):
    own = (FAMILIES | MORE_FAMILIES)[family][1]
    widths = {k: v for k, v in WIDTHS.items() if k == "intermediate_size" or k in own}
    return build(family, dtype=dtype, **widths | changes)


def values_of(weight):
    if isinstance(weight, PackedWeight):
        values = unpack_reference(weight.packed.to("cpu"), weight.dtype)
        return values.mT if weight.transposed else values
    return weight.detach().cpu()


def packed_pair(family, device="cpu", dtype=torch.float32, bits=4, **changes):
    stock = dense_model(family, dtype, **changes)
    ours = copy.deepcopy(stock)
    mt.quantize(ours, bits=bits, group_size=32)
    with torch.no_grad():
        for name, weight in ours.named_parameters():
            stock.get_parameter(name).copy_(values_of(weight)).requires_grad_(weight.requires_grad)
    return stock.to(device), ours.to(device)


def packed_names(model):
    return [name for name, weight in model.named_parameters() if isinstance(weight, PackedWeight)]


def random_packed(shape, kind="affine", bits=4, group_size=32, dtype=torch.float16):
    groups = (*shape[:-1], shape[-1] // group_size)
    codes = pack_codes(torch.randint(2**bits, shape), bits)
    if kind == "mxfp4":
        return mt.Packed(codes, torch.randint(120, 123, groups).byte(), kind=kind)
    if kind == "nvfp4":
        factor = torch.rand(shape[:-2]) / 4 + 0.25
        return mt.Packed(codes, torch.randint(24, 36, groups).byte(), kind=kind, factor=factor)
    step = 0.4 / (256 if kind == "iq4" else 2**bits)
    scales = ((torch.rand(groups) + 0.5) * step).to(dtype)
    offsets = (-0.2 + torch.randn(groups) / 50).to(dtype) if kind == "affine" else None
    return mt.Packed(codes, scales, offsets, bits, kind)


@contextlib.contextmanager
def saved_for_backward():
    """Yields the ordinary tensors that autograd keeps, by their memory."""
    saved = {}

    def note(tensor):
        if type(tensor) in (torch.Tensor, torch.nn.Parameter):
            saved[tensor.untyped_storage().data_ptr()] = tensor.detach()
        return tensor.detach()

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        yield saved
