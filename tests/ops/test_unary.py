"""The unary ops and casts over their whole range."""

import pytest
import torch

import torch_metaltile as mt
from torch_metaltile.manifest.tolerance import Expected, check

from ..helpers import ENTRIES, FLOATS, HALVES, assert_same_bits, every_value

FORMS = [(entry, {}) for entry in ENTRIES if entry.family == "unary"]
FORMS += [(entry, {"approximate": "tanh"}) for entry, _ in FORMS if entry.name == "gelu"]
each_form = pytest.mark.parametrize(
    ("entry", "options"), FORMS, ids=["-".join([e.name, *o.values()]) for e, o in FORMS]
)


def sweep(dtype):
    """All of a 16-bit type. Of float32: random bits, dense ranges and the neighbours of 1."""
    if dtype != torch.float32:
        return every_value(dtype)
    anywhere = torch.randint(-(2**31), 2**31, (30000,)).int().view(dtype)
    dense = [torch.linspace(-end, end, 10001) for end in (1, 4, 20, 110)]
    near_one = 1 + torch.cat([torch.arange(-500, 500) * 2.0**-24, -torch.logspace(-7, -1, 2000)])
    special = torch.tensor([0.0, -0.0, torch.inf, -torch.inf, torch.nan])
    return torch.cat([anywhere, *dense, near_one, -near_one, special])


def is_subnormal(x):
    return (x != 0) & (x.double().abs() < 2.0**-126)


def promised(name, x):
    """Leaves out the inputs for which docs/accuracy.md allows either of two results."""
    if name in ("silu", "gelu"):
        x = x[x != -torch.inf]
    return x if name in ("abs", "neg") else x[~is_subnormal(x)]


@each_form
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_values(entry, options, dtype, device):
    x = promised(entry.name, sweep(dtype))
    exact = entry.function("reference")(x.double(), **options)
    check(entry.name, entry.wrapper(x.to(device), **options), Expected(entry.tolerance.kind, exact))


@each_form
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_subnormal_is_itself_or_zero(entry, options, dtype, device):
    x = torch.tensor([1e-39, -1e-39, 9e-39]).to(dtype)
    got = entry.wrapper(x.to(device), **options).cpu().double()
    matches = [
        got.isclose(
            entry.function("reference")(read, **options).to(dtype).double(), 0.01, 1e-30, True
        )
        for read in (x.double(), x.double() * 0)
    ]
    assert (matches[0] | matches[1]).all()


@each_form
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_gradients(entry, options, dtype, device):
    x = promised(entry.name, sweep(dtype))
    wide = x[~is_subnormal(x) & x.isfinite()].double().requires_grad_()
    y = entry.function("reference")(wide, **options)
    [exact] = torch.autograd.grad(y.sum(), wide)
    # Outside the domain, torch's formulas give NaN or a number by accident.
    defined = ~y.isnan() & ~exact.isnan()
    x = wide.detach()[defined].to(dtype).to(device).requires_grad_()
    y = entry.wrapper(x, **options)
    [got] = torch.autograd.grad(y, x, torch.ones_like(y))
    check(entry.name, got, Expected("unary_gradient", exact[defined]))


CASTS = {
    torch.float32: mt.cast_to_f32,
    torch.float16: mt.cast_f32_f16,
    torch.bfloat16: mt.cast_f32_bf16,
}


@pytest.mark.parametrize("target", FLOATS, ids=str)
@pytest.mark.parametrize("source", FLOATS, ids=str)
def test_casts_give_torchs_bits(source, target, device):
    x = sweep(source)
    assert_same_bits(CASTS[target](x.to(device)), x.to(target))


@pytest.mark.parametrize("target", HALVES, ids=str)
def test_casts_round_each_tie_to_even(target, device):
    values = every_value(target).double()
    values = values[values.isfinite()].unique()
    ties = ((values[1:] + values[:-1]) / 2).float()
    x = torch.cat(
        [ties, ties.nextafter(ties * 2), ties.nextafter(ties * 0), torch.tensor([65520.0])]
    )
    assert_same_bits(CASTS[target](x.to(device)), x.to(target))


@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_silu_cast_is_silu_of_the_cast(dtype, device):
    x = sweep(dtype).to(device)
    assert_same_bits(mt.silu_cast_to_f32(x), mt.silu(mt.cast_to_f32(x)))


def test_a_cast_has_second_derivatives(device):
    x = torch.tensor([3.0], device=device, dtype=torch.float16, requires_grad=True)
    [slope] = torch.autograd.grad(mt.cast_to_f32(x) ** 3, x, create_graph=True)
    assert (slope.item(), torch.autograd.grad(slope, x)[0].item()) == (27, 18)


@pytest.mark.parametrize("name", ["cosh", "sinh"])
def test_hyperbolic_functions_are_finite_for_as_long_as_their_values_are(name, device):
    x = torch.tensor([79.9, 80.1, 88.5, 89.0, -89.0, 89.4, 89.5, -89.5], requires_grad=True)
    got, exact = getattr(mt, name)(x.to(device)), getattr(torch, name)(x.double())
    assert got.isfinite().tolist() == [True] * 6 + [False] * 2
    check(name, got, Expected("unary", exact.detach()))
    slopes = [torch.autograd.grad(y.sum(), x)[0] for y in (got, exact)]
    torch.testing.assert_close(*slopes)


def test_each_op_follows_its_namesake_under_autocast(device):
    x = torch.tensor([0.5, 12.0], dtype=torch.float16, device=device)
    with torch.autocast(device, torch.float16):
        for entry in ENTRIES:
            if entry.family == "unary":
                assert entry.wrapper(x).dtype == entry.function("reference")(x).dtype, entry.name
        assert mt.exp(x)[1].item() == pytest.approx(torch.inf if device == "cpu" else 162754.8)
        compiled = torch.compile(mt.exp, backend="aot_eager", fullgraph=True)
        for exp in (mt.exp, compiled):
            assert exp(x, out=torch.empty_like(x))[1] == torch.inf
