"""Broadcasting, promotion, scalars and overlap in the elementwise ops."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import torch_metaltile as mt

from ..helpers import FLOATS, assert_same_bits, kernels_of

SHAPES = [(), (1,), (5,), (3, 1), (3, 5), (2, 1, 1), (2, 1, 5), (2, 3, 1), (2, 3, 5), (1, 1, 1, 1)]
SCALAR_SHAPES = [shape for shape in SHAPES if shape[-1:] != (5,)]
shapes = st.sampled_from(SHAPES)
dtypes = st.sampled_from(FLOATS)


def compare(name, tensors, device):
    """The shape and dtype are torch's; values and gradients are within rounding of float64."""
    reference = getattr(mt.reference, name)
    leaves = [t.to(device).detach().requires_grad_() for t in tensors]
    wide = [t.double().requires_grad_() for t in tensors]
    got, exact = getattr(mt, name)(*leaves), reference(*wide)
    assert (got.shape, got.dtype) == (exact.shape, reference(*tensors).dtype)
    error = max(torch.finfo(t.dtype).eps for t in tensors) * 4
    pairs = zip(
        [got, *torch.autograd.grad(got.sum(), leaves)],
        [exact, *torch.autograd.grad(exact.sum(), wide)],
        strict=True,
    )
    for ours, theirs in pairs:
        torch.testing.assert_close(ours.cpu().double(), theirs, rtol=error, atol=0)


def positive(shape, dtype):
    return (torch.rand(shape) + 0.5).to(dtype)


@pytest.mark.parametrize("name", ["scalar_fma", "sigmoid_scalar_fma"])
@settings(max_examples=60)
@given(st.sampled_from(SCALAR_SHAPES), shapes, shapes, dtypes, dtypes, dtypes)
def test_fma_broadcasts_and_promotes_as_torch(name, device, s, v, b, s_type, v_type, b_type):
    compare(name, [positive(s, s_type), positive(v, v_type), positive(b, b_type)], device)


@pytest.mark.parametrize("name", ["sigmoid_mul", "silu_mul"])
@settings(max_examples=60)
@given(shapes, shapes, dtypes, dtypes)
def test_gates_broadcast_and_promote_as_torch(name, device, a, b, a_type, b_type):
    compare(name, [positive(a, a_type), positive(b, b_type)], device)


def test_a_chain_takes_any_mixture_of_scalars(device):
    scalars = [positive(SCALAR_SHAPES[k % 4], FLOATS[k % 3]) for k in range(8)]
    values = [positive((3, 5), FLOATS[k % 3]) for k in range(8)]
    given = [s if s.dim() == 0 else s.to(device) for s in scalars], [v.to(device) for v in values]
    expected = mt.reference.scalar_fma_chain8(
        [s.float() for s in scalars], [v.float() for v in values]
    )
    torch.testing.assert_close(mt.scalar_fma_chain8(*given).cpu(), expected)


def test_a_cpu_scalar_gets_its_gradient(device):
    scalar, value = torch.tensor(2.0, requires_grad=True), torch.ones(3, 5000, device=device)
    mt.scalar_fma(scalar, value, value).sum().backward()
    assert scalar.grad.item() == 15000


def test_a_vector_is_no_scalar(device):
    x = torch.ones(4, 4, device=device)
    with pytest.raises(
        RuntimeError, match=r"scalar must have one element, or one for each row.*\[4\]"
    ):
        mt.scalar_fma(x[0], x, x)


@pytest.mark.parametrize("dim", [0, 1, 2])
def test_the_halves_of_any_chunk_take_one_launch(dim, device):
    a, b = torch.randn(4, 6, 10, device=device).chunk(2, dim)
    expected = mt.sigmoid_mul(a.contiguous(), b.contiguous())
    assert len(kernels_of(lambda: mt.sigmoid_mul(a, b, out=a))) == 1
    assert_same_bits(a, expected)


def test_a_float32_base_takes_one_launch(device):
    base = torch.ones(3, 8, device=device)
    value = base.bfloat16()
    assert len(kernels_of(lambda: mt.scalar_fma(value[:, :1], value, base))) == 1


slices = st.tuples(
    st.integers(0, 4), st.integers(1, 2), st.integers(0, 4), st.integers(1, 2), st.booleans()
)


@settings(max_examples=300)
@given(slices, slices)
def test_overlap_is_an_error_exactly_when_memory_is_partly_shared(device, first, second):
    def view(x, row, row_step, column, column_step, transposed):
        x = x[row::row_step, column::column_step][:3, :3]
        return x.t() if transposed else x

    places = torch.arange(81.0).view(9, 9)
    read, written = view(places, *first), view(places, *second)
    buffer = places.to(device, copy=True)
    x, out = view(buffer, *first), view(buffer, *second)
    if {*read.flatten().tolist()} & {*written.flatten().tolist()} and not torch.equal(
        read, written
    ):
        with pytest.raises(
            RuntimeError, match="neg: out must be one of the inputs or share no memory"
        ):
            mt.neg(x, out=out)
        assert_same_bits(buffer, places)
    else:
        assert_same_bits(mt.neg(x, out=out), -read)
