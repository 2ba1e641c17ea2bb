"""What the norms promise beyond their manifest entries."""

import pytest
import torch

import torch_metaltile as mt
from torch_metaltile.manifest.calls import build
from torch_metaltile.manifest.loader import entries
from torch_metaltile.manifest.verify import verify

from ..helpers import FLOATS, HALVES, assert_same_bits, assert_values, kernels_of, typical


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize(("rounding", "offset"), [("once", 0.0), ("gemma", 1.0), ("llama", 0.0)])
def test_each_rounding_matches_its_models_and_no_other(rounding, offset, dtype, device):
    a, b, weight = (torch.randn(shape).to(dtype) for shape in [(256, 1024), (256, 1024), (1024,)])

    def share_identical(ours):
        on_device = (t.to(device) for t in (a, b, weight))
        got = mt.add_rms_norm(*on_device, weight_offset=offset, rounding=ours)[1].cpu()
        expected = mt.reference.add_rms_norm(a, b, weight, weight_offset=offset, rounding=rounding)[
            1
        ]
        return (got == expected).double().mean()

    for ours in ("once", "gemma", "llama"):
        assert share_identical(ours) >= 0.9999 if ours == rounding else share_identical(ours) < 0.9


@pytest.mark.parametrize("width", [1, 7, 2048, 4099, 20000])
def test_f16norm_is_the_cast_of_the_norm(width, device):
    a, b, weight = (torch.randn(shape).to(device) for shape in [(9, width), (9, width), (width,)])
    residual, normed = mt.add_rms_norm(a, b, weight)
    got = mt.add_rms_norm_f16norm(a, b, weight)
    assert_same_bits(got[0], residual)
    assert_same_bits(got[1], mt.cast_f32_f16(normed))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize("width", [12, 128, 1023, 4096, 9000])
def test_a_row_does_not_depend_on_the_others_or_on_its_place(width, dtype, device):
    x = torch.randn(19, width + 1).to(device, dtype)[:, 1:]
    whole = mt.rms_norm(x, out_dtype=torch.float32)
    for rows in (x[5:6], x[5:8], x[5:6].clone(), x[5:].contiguous()):
        assert_same_bits(mt.rms_norm(rows, out_dtype=torch.float32)[0], whole[5])


@pytest.mark.parametrize("residual", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("weight", [torch.float32, torch.bfloat16], ids=str)
def test_mixed_precision_takes_one_launch(residual, weight, device):
    x = torch.ones(3, 64, dtype=torch.bfloat16, device=device)
    r, w = x.to(residual), x[0].to(weight)
    assert len(kernels_of(lambda: (mt.add_rms_norm(x, r, w), mt.add_rms_norm(r, x, w)))) == 2


@pytest.mark.parametrize(("rows", "width"), [(3, 300_001), (1100, 264), (70_000, 3), (300, 4200)])
def test_very_wide_or_many_rows(rows, width, device):
    case = typical(entries()["add_rms_norm"]).changed(
        N=rows, H=width, T="float32", B="float32", W="float32"
    )
    verify(case, build(case, device))


def test_a_nan_stays_in_its_row(device):
    x = torch.ones(3, 40)
    x[1, 7] = torch.nan
    assert mt.rms_norm(x.to(device)).isnan().sum(-1).tolist() == [0, 40, 0]


def test_zero_and_many_dimensions(device):
    assert_values(mt.rms_norm(torch.tensor(-3.0, device=device)), -1)
    x = torch.randn(2, 3, 4, 8, device=device).transpose(1, 2)
    torch.testing.assert_close(mt.rms_norm(x).cpu(), mt.reference.rms_norm(x.cpu()))


@pytest.mark.parametrize("used", [0, 1])
def test_one_output_alone_has_its_gradient(used, device):
    inputs = [torch.randn(shape) for shape in [(3, 20), (3, 20), (20,)]]
    grads = []
    for function, place in ((mt.add_rms_norm, device), (mt.reference.add_rms_norm, "cpu")):
        leaves = [t.to(place).detach().requires_grad_() for t in inputs]
        grads.append(torch.autograd.grad(function(*leaves)[used].sum(), leaves, allow_unused=True))
    torch.testing.assert_close(*grads, check_device=False)


def test_a_frozen_weight_gets_no_buffer(device):
    x = torch.ones(3, 8, device=device)
    dx, dw = torch.ops.metaltile.rms_norm_backward(x, None, x, x[0], 1e-6, 0.0, True, False)
    assert dx.shape == x.shape and dw is None
    y = mt.rms_norm(x.clone().requires_grad_(), x[0])
    assert kernels_of(lambda: y.backward(x)) == ["rms_norm_backward_float_float_float"]


def test_the_width_limit_is_stated():
    with pytest.raises(RuntimeError, match=r"last dimension of x must be under 2\^31"):
        mt.rms_norm(torch.ones(1).expand(2**31))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
@pytest.mark.parametrize(
    "options",
    [
        {"normalized_shape": 24},
        {"normalized_shape": (5, 24), "eps": 0.1},
        {"normalized_shape": 24, "elementwise_affine": False},
    ],
)
def test_the_module_is_a_drop_in(options, dtype, device):
    theirs, ours = torch.nn.RMSNorm(**options, dtype=dtype), mt.nn.RMSNorm(**options, dtype=dtype)
    for parameter in theirs.parameters():
        torch.nn.init.normal_(parameter)
    ours.load_state_dict(theirs.state_dict())
    x = (torch.randn(2, 5, 24) * 1e-3).to(dtype)  # small, so that eps shows
    torch.testing.assert_close(ours.to(device)(x.to(device)).cpu(), theirs(x))
    with pytest.raises(RuntimeError, match="normalized_shape"):
        ours(x[..., 1:].to(device))


def test_a_float32_weights_gradient_sees_the_unrounded_sum(device):
    case = typical(entries()["add_rms_norm"]).changed(W="float32", rounding="once")
    verify(case, build(case, device))
