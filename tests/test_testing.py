"""`mt.testing.assert_matches` passes what is right, and says where the rest is wrong."""

import pytest
import torch

import torch_metaltile as mt
from torch_metaltile.manifest.calls import build
from torch_metaltile.testing import assert_matches

from .helpers import DISTINCT, each, typical


@each(DISTINCT)
def test_every_op_passes(entry):
    gradients = any(spec.gradient for spec in entry.inputs.values())
    assert_matches(entry.wrapper, **build(typical(entry), "cpu"), gradients=gradients)


def test_calls_as_users_write_them(device):
    x, w = torch.randn(2, 3, 40).to(device, torch.bfloat16), torch.randn(40).to(device)
    assert_matches(mt.rms_norm, x, None, rounding="llama", out_dtype=torch.float32, gradients=True)
    assert_matches(torch.ops.metaltile.silu_mul.default, x, w, gradients=True)
    assert_matches(mt.scalar_fma, -1.0, x, x)
    assert_matches(torch.lerp, x, end=x.flip(0), weight=0.3, reference=torch.lerp, gradients=True)
    assert not x.requires_grad


def test_an_op_is_held_to_its_own_bound():
    x = torch.rand(50) + 1

    def slightly_off(x):
        return x.exp() * (1 + 4e-6)

    assert_matches(slightly_off, x, reference=torch.exp)
    with torch.library._scoped_library("metaltile", "IMPL") as library:
        library.impl("exp", slightly_off, "AutogradCPU")
        with pytest.raises(AssertionError, match=r"^the result is wrong in 50 of 50"):
            assert_matches(mt.exp, x)


@pytest.mark.parametrize("error", [0.5, torch.nan, torch.inf])
def test_the_worst_element_is_named(error):
    errors = torch.zeros(4, 5)
    errors[0, 1], errors[2, 3] = 0.1, error
    with pytest.raises(AssertionError, match=r"^result 1 is wrong in 2 of 20 .* at \[2, 3\]"):
        assert_matches(lambda x: (x, x + errors), torch.ones(4, 5), reference=lambda x: (x, x))


def test_a_wrong_gradient_a_changed_input_and_a_wrong_shape_are_found():
    x, product = torch.randn(20), torch.mul
    assert_matches(lambda a, b: a * b.detach(), x, x, reference=product)
    with pytest.raises(AssertionError, match=r"^the gradient of argument 1 is wrong"):
        assert_matches(lambda a, b: a * b.detach(), x, x, reference=product, gradients=True)
    with pytest.raises(AssertionError, match=r"^no result has a gradient"):
        assert_matches(lambda a, b: (a * b).detach(), x, x, reference=product, gradients=True)
    with pytest.raises(AssertionError, match=r"^the input argument 0 was changed"):
        assert_matches(torch.Tensor.mul_, x.clone(), x, reference=product)
    with pytest.raises(AssertionError, match=r"has shape \(1, 20\), not \(20,\)"):
        assert_matches(lambda a, b: a * b[None], x, x, reference=product)
    with pytest.raises(AssertionError, match="there are 2 results, and the reference has 1"):
        assert_matches(lambda a, b: (a, b), x, x, reference=product)


def test_a_result_must_have_the_references_dtype():
    x = torch.randn(20)
    with pytest.raises(AssertionError, match=r"^the result is torch.bfloat16, .* torch.float32"):
        assert_matches(lambda x: x.exp().bfloat16(), x, reference=torch.exp)
    assert_matches(lambda x: x.exp().bfloat16(), x, reference=lambda x: x.exp().bfloat16())


def test_a_module_is_a_reference_and_is_left_as_it_was(device):
    ours, theirs = mt.nn.LayerNorm(37).to(device), torch.nn.LayerNorm(37).to(device)
    x, weight = torch.randn(3, 37).to(device), theirs.weight
    weight.data = torch.randn(37).to(device)
    with pytest.raises(AssertionError, match=r"^the result is wrong"):
        assert_matches(ours, x, reference=theirs)
    ours.load_state_dict(theirs.state_dict())
    assert_matches(ours, x, reference=theirs, gradients=True)
    assert (weight.dtype, weight.device, weight.grad) == (x.dtype, x.device, None)


def test_float64_is_blamed_only_if_it_is_the_cause():
    product = torch.ones(3, 3).matmul
    with pytest.raises(RuntimeError, match=r"^assert_matches: the reference fails on float64"):
        assert_matches(product, torch.ones(3, 3), reference=product)
    with pytest.raises(RuntimeError, match=r"^mat1 and mat2 shapes"):
        assert_matches(torch.neg, torch.ones(2, 2), reference=product)


def test_what_cannot_be_checked_is_refused():
    with pytest.raises(TypeError, match="'exp' is not one of the package's ops"):
        assert_matches(torch.exp, torch.ones(2))
    with pytest.raises(ValueError, match="no argument has a gradient"):
        assert_matches(torch.neg, torch.arange(2), reference=torch.neg, gradients=True)
    with pytest.raises(RuntimeError, match=r"^rms_norm: weight must have shape"):
        assert_matches(mt.rms_norm, torch.ones(2), torch.ones(3))
