"""A packed weight behaves as the dense tensor of its values, and stays packed while it can."""

import copy
import io
import pickle

import pytest
import safetensors.torch
import torch
import torch.nn.functional as F
from torch import nn

from torch_metaltile.nn import PackedWeight, grouped
from torch_metaltile.nn.packed_state import as_parameter, set_parameter
from torch_metaltile.ops.packed_format import BITS, pack_codes, unpack_codes

from .models import assert_close
from .packed_models import random_packed, saved_for_backward, values_of


def layer(device="cpu", kind="affine"):
    module = nn.Linear(64, 24)
    set_parameter(module, "weight", as_parameter(random_packed((24, 64), kind), torch.float32))
    return module.to(device)


@pytest.mark.parametrize("bits", BITS)
def test_a_row_is_one_little_endian_stream(bits):
    codes = torch.randint(2**bits, (3, 64))
    words = pack_codes(codes, bits)
    stream = sum(code << (bits * i) for i, code in enumerate(codes[1].tolist()))
    assert int.from_bytes(words[1].numpy().tobytes(), "little") == stream
    assert torch.equal(unpack_codes(words, bits).long(), codes)


@pytest.mark.parametrize("rows", [1, 3])
def test_a_row_of_one_word_may_have_any_stride(rows):
    codes = torch.randint(16, (rows, 8))
    words = pack_codes(codes, 4).as_strided((rows, 1), (1, 3))
    assert torch.equal(unpack_codes(words, 4).long(), codes)


@pytest.mark.parametrize("tokens", [1, 40])
def test_a_layer_has_its_inputs_gradient_and_saves_nothing_unpacked(device, tokens):
    module, x = layer(device), torch.randn(tokens, 64).to(device).requires_grad_()
    dense = values_of(module.weight)
    with saved_for_backward() as saved:
        y = module(x)
    assert all(t.shape not in (dense.shape, dense.T.shape) for t in saved.values())
    assert_close(y, F.linear(x.cpu(), dense, module.bias.cpu()))
    y.sum().backward()
    assert_close(x.grad, dense.sum(0).expand(tokens, -1))


READS = {
    "sum": lambda w: w + 1,
    "rows": lambda w: w[3:9].to(torch.float32).t() * 2,
    "row": lambda w: w[-1] * 1,
    "ids": lambda w: w[torch.tensor([5, 0, 5])],
    "columns": lambda w: w[:, 2:5] * 1,
    "transpose": lambda w: torch.ones(2, 64) @ w.T,
    "product": lambda w: torch.ones(2, 24) @ w,
    "list": lambda w: torch.cat([w, w.data]),
    "numpy": lambda w: torch.from_numpy(w.detach().numpy()),
    "double": lambda w: w.double().float(),
    "contiguous": lambda w: w.contiguous().mul_(2),
    "clone": lambda w: w.clone().mul_(2),
    "embedding": lambda w: F.embedding(torch.tensor([[1, 23]]), w, padding_idx=1),
}


@pytest.mark.parametrize("read", READS)
def test_reading_gives_the_values_and_leaves_it_packed(read):
    weight = layer().weight
    before = values_of(weight)
    assert_close(READS[read](weight), READS[read](before.clone()))
    assert type(weight) is PackedWeight and torch.equal(values_of(weight), before)


def _add_to_data(module):
    module.weight.data += 1


def _add_to_a_row(module):
    module.weight[2] = module.weight[2] + 1


WRITES = {
    "data": _add_to_data,
    "row": _add_to_a_row,
    "copy": lambda m: m.weight.data.copy_(torch.ones(24, 64)),
    "detach": lambda m: m.weight.detach().mul_(2),
    "init": lambda m: nn.init.constant_(m.weight, 3),
    "out": lambda m: torch.neg(m.weight, out=m.weight.data),
    "foreach": lambda m: torch._foreach_add_([m.weight.data], 1),
    "assign": lambda m: setattr(m.weight, "data", torch.ones(24, 64)),
    "state": lambda m: m.load_state_dict({"weight": torch.ones(24, 64)}, strict=False),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("write", WRITES)
def test_a_write_makes_that_very_parameter_dense(write, mode):
    module, dense = layer(), nn.Linear(64, 24)
    weight = module.weight
    dense.weight.data = values_of(weight)
    with mode():
        WRITES[write](module), WRITES[write](dense)
    assert module.weight is weight and type(weight) is nn.Parameter and not weight.requires_grad
    assert_close(weight, dense.weight)


@pytest.mark.parametrize("view", [lambda w: w[2], lambda w: w.T, lambda w: w.view(-1)[4:].data])
def test_a_write_to_a_view_is_refused_and_not_lost(view):
    weight = layer().weight
    with pytest.raises(RuntimeError, match="would be lost"):
        view(weight).zero_()


def test_it_cannot_be_trained():
    module = layer()
    for ask in module.requires_grad_, lambda: setattr(module.weight, "requires_grad", True):
        with pytest.raises(RuntimeError, match=r"cannot be trained.*LoRA"):
            ask()
    module.requires_grad_(False)


def test_an_id_outside_the_embedding_raises_as_in_torch():
    with pytest.raises(IndexError, match="24 rows"):
        F.embedding(torch.tensor([24]), layer().weight)


def _through_state_dict(module):
    other = layer(kind="symmetric")
    other.load_state_dict(safetensors.torch.load(safetensors.torch.save(module.state_dict())))
    return other


def _through_torch_save(module):
    torch.save(module, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("kind", ["affine", "nvfp4"])
@pytest.mark.parametrize(
    "copied",
    [
        copy.deepcopy,
        lambda module: pickle.loads(pickle.dumps(module)),
        _through_torch_save,
        _through_state_dict,
    ],
)
def test_a_copy_has_the_same_bits(copied, kind):
    module = layer(kind=kind)
    other = copied(module)
    assert isinstance(other.weight, nn.Parameter) and other.weight.kind == kind
    assert other.weight.codes.data_ptr() != module.weight.codes.data_ptr()
    torch.testing.assert_close(other.state_dict(), module.state_dict(), rtol=0, atol=0)
    assert _through_state_dict(other).weight.kind == kind


@pytest.mark.parametrize("is_tied", [True, False])
def test_assigning_a_state_dict_keeps_a_tie_that_its_values_keep(is_tied):
    model, source = (nn.Sequential(layer(), layer()) for _ in range(2))
    model[1].weight = model[0].weight
    if is_tied:
        source[1].weight = source[0].weight
    model.load_state_dict({k: v.clone() for k, v in source.state_dict().items()}, assign=True)
    assert (model[1].weight is model[0].weight) == is_tied
    torch.testing.assert_close(model.state_dict(), source.state_dict(), rtol=0, atol=0)


def test_a_later_format_is_refused():
    state = layer().state_dict()
    state["weight_format"][0] = 2
    with pytest.raises(RuntimeError, match=r"format 2.*upgrade"):
        layer().load_state_dict(state)


def _grouped_product(rows, matrices, ends):
    return torch._grouped_mm(rows, matrices, offs=ends)


@pytest.mark.parametrize("counts", [(3, 0, 0, 1, 4), (0, 0, 90, 60, 0)])
@pytest.mark.parametrize("gradients", [False, True])
def test_experts_with_an_adapter_are_unpacked_a_slice_at_a_time(counts, gradients, monkeypatch):
    monkeypatch.setattr(grouped, "SLICE", 2 * 32 * 64)
    sizes, unpack = [0], grouped.unpack
    monkeypatch.setattr(grouped, "unpack", lambda p, t: sizes.append(len(p.codes)) or unpack(p, t))
    weight = PackedWeight(random_packed((5, 32, 64), "nvfp4", group_size=16), torch.float32)
    ends = torch.tensor(counts).cumsum(0).int()
    shapes = (sum(counts), 64), (5, 32, 8), (5, 8, 64)
    rows, left, right = leaves = [torch.randn(shape, requires_grad=True) for shape in shapes]
    results = []
    for stack in values_of(weight), weight:
        with torch.set_grad_enabled(gradients), saved_for_backward() as saved:
            adapted = torch.baddbmm(stack, left, right, alpha=0.5)
            y = _grouped_product(rows, adapted.transpose(-2, -1), ends)
        results.append([y, *(torch.autograd.grad(y.square().sum(), leaves) if gradients else ())])
    for got, expected in zip(results[1], results[0], strict=True):
        assert_close(got, expected)
    assert max(sizes) <= 2 and all(t.shape[-2:] not in ((32, 64), (64, 32)) for t in saved.values())
