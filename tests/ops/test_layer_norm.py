"""What the manifest's cases do not show of the layer norms."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import torch_metaltile as mt
from torch_metaltile.testing import assert_matches

from ..helpers import FLOATS, assert_same_bits, kernels_of

BF16 = torch.bfloat16


@pytest.mark.parametrize("width", [7, 3072, 8203])
@pytest.mark.parametrize("mean", [1e3, -1e6])
def test_a_large_mean_costs_no_accuracy(mean, width, device):
    x = (torch.randn(3, width) + mean).to(device).requires_grad_()
    assert_matches(mt.layer_norm, x)
    wide, dy = x.detach().cpu().double().requires_grad_(), torch.randn(x.shape)
    [exact] = torch.autograd.grad(F.layer_norm(wide, (width,)), wide, dy.double())
    [got] = torch.autograd.grad(mt.layer_norm(x), x, dy.to(device))
    assert_close(got.cpu().double(), exact, rtol=0, atol=1e-5)


def test_an_outlier_in_the_first_channel_and_a_constant_row(device):
    x = torch.randn(2, 3072)
    x[0, 0], x[1] = 1e4, 0.1
    assert_matches(mt.layer_norm, x.to(device))


@pytest.mark.parametrize(
    "scale, shift, gate",
    [
        ((2, 1, 1), (2, 1, 1), (2, 1, 1)),
        ((2, 3, 1), (), (2, 3, 5)),
        ((5,), (3, 1), (2, 1, 5)),
        ((1, 1, 1), (1,), (2, 1, 1)),
    ],
)
def test_each_modulation_broadcasts_in_its_own_way(scale, shift, gate, device):
    shapes = {"scale": scale, "shift": shift, "gate": gate, "weight": (), "bias": ()}
    terms = {name: torch.randn(*shape, 24).to(device) for name, shape in shapes.items()}
    a, b = torch.randn(2, 2, 3, 5, 24).to(device)
    assert_matches(mt.add_layer_norm, a, b, **terms, gradients=True)


@pytest.mark.parametrize("width", [264, 263])
def test_more_rows_than_teams(width, device):
    """Some teams have no last row. Without eps, one that took a row of zeros would sum NaN."""
    rows = 45 if device == "cpu" else 301 if device == "mps" else 1501
    a, b = torch.randn(2, 3, rows, width).to(device, BF16)
    scale, gate = torch.randn(2, 3, 1, width).to(device, BF16)
    assert_matches(mt.add_layer_norm, a, b, eps=0.0, scale=scale, gate=gate, gradients=True)


@pytest.mark.parametrize("name", ["bias", "shift"])
def test_a_gradient_is_rounded_only_after_its_whole_sum(name, device):
    """The sum under each of the gate's rows is past float16's range."""
    x, gate = torch.randn(2, 64, 8).half().to(device), torch.ones(2, 1, 8).half().to(device)
    term = torch.zeros(8, dtype=torch.float16, device=device, requires_grad=True)
    dy = torch.tensor([1500.0, -1400.0]).view(2, 1, 1).expand(x.shape).to(x)
    [got] = torch.autograd.grad(mt.add_layer_norm(x, x, gate=gate, **{name: term})[1], term, dy)
    assert got.tolist() == [6400] * 8


@pytest.mark.parametrize("odd", ["weight", "bias", "scale", "shift", "gate"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_one_term_of_another_dtype(odd, dtype, device):
    names = ["weight", "bias", "scale", "shift", "gate"]
    terms = {name: torch.randn(40).to(device, dtype if name == odd else BF16) for name in names}
    a, b = torch.randn(2, 3, 40).to(device, BF16)
    assert_matches(mt.add_layer_norm, a, b, **terms, gradients=True)
    expected = torch.float32 if odd == "gate" else BF16
    assert [y.dtype for y in mt.add_layer_norm(a, b, **terms)] == [expected] * 2


@pytest.mark.parametrize("used", [0, 1])
def test_only_one_result_is_used(used, device):
    def one(op):
        return lambda a, b, gate: op(a, b, gate=gate)[used]

    a, b, gate = torch.randn(3, 2, 3, 24).to(device)
    reference = one(mt.reference.add_layer_norm)
    assert_matches(one(mt.add_layer_norm), a, b, gate[:, :1], reference=reference, gradients=True)


def test_the_chunks_of_one_modulation_take_one_launch(device):
    x, modulation = torch.randn(2, 5, 16).to(device), torch.randn(2, 1, 96).to(device)
    shift, scale, gate, *_ = modulation.chunk(6, -1)
    assert (
        len(kernels_of(lambda: mt.add_layer_norm(x, x, scale=scale, shift=shift, gate=gate))) == 1
    )


@pytest.mark.parametrize("shape", [(), (1,), (2, 8), (2, 1, 1), (1, 2, 3, 8)])
def test_a_modulation_of_the_wrong_shape_is_refused(shape):
    with pytest.raises(RuntimeError, match=r"^layer_norm: scale must have shape"):
        mt.layer_norm(torch.ones(2, 3, 8), scale=torch.ones(shape))


@pytest.mark.parametrize("op", [mt.layer_norm, mt.rms_norm])
@pytest.mark.parametrize("shape", [(8,), [8], torch.Size([8]), 8])
def test_torchs_way_of_calling_is_refused(op, shape):
    with pytest.raises(TypeError, match=f"^{op.__name__}: it takes no normalized_shape"):
        op(torch.ones(2, 8), shape, torch.ones(8))


@pytest.mark.parametrize("dtype", FLOATS)
def test_a_row_does_not_depend_on_the_others(dtype, device):
    x = torch.randn(5, 1031).to(device, dtype)
    assert_same_bits(mt.layer_norm(x)[3], mt.layer_norm(x[3].clone()))


@pytest.mark.parametrize("options", [{}, {"bias": False}, {"elementwise_affine": False}])
@pytest.mark.parametrize("shape", [(8,), (3, 8)])
@pytest.mark.parametrize("autocast", [False, True])
def test_the_module_is_torchs(shape, options, autocast, device):
    theirs = torch.nn.LayerNorm(shape, 1e-3, **options)
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter)
    ours = mt.nn.LayerNorm(shape, 1e-3, **options)
    ours.load_state_dict(theirs.state_dict())
    x = torch.randn(2, 3, 8).to(device, BF16 if autocast else None)
    with torch.autocast(device, BF16, enabled=autocast):
        assert_close(ours.to(device)(x), theirs.to(device)(x))
        [kernel] = kernels_of(lambda: ours(x))
    assert kernel.startswith("layer_norm")


def test_the_module_leaves_the_rest_to_torch():
    ours, theirs, x = mt.nn.LayerNorm(8), torch.nn.LayerNorm(8), torch.randn(3, 8)
    assert_close(*(torch.func.grad(lambda x, m=m: m(x).sin().sum())(x) for m in (ours, theirs)))
    assert_close(ours.double()(x.double()), theirs.double()(x.double()))
    with pytest.raises(RuntimeError, match="Given normalized_shape"):
        ours(x.double().T)


@pytest.mark.parametrize("shape", [(), (3, 8)])
@pytest.mark.parametrize("number", [-0.1234567, 3])
def test_scalar_fma_takes_a_number(number, shape, device):
    value, base = torch.randn(2, *shape).to(device, BF16)
    expected = (base.cpu().double() + number * value.cpu().double()).to(BF16)
    compiled = torch.compile(mt.scalar_fma, backend="aot_eager", fullgraph=True)
    replayed = mt.capture(lambda value, base: mt.scalar_fma(number, value, base), base, value)
    for got in (
        mt.scalar_fma(number, value, base),
        mt.scalar_fma(number, value, base, out=torch.empty_like(base)),
        compiled(number, value, base),
        *(replayed(value, base) for _ in range(3)),
    ):
        assert_same_bits(got, expected)
