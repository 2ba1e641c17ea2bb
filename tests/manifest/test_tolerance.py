"""The comparison that every accuracy test rests on. The bounds here are worked out by hand."""

import pytest
import torch
from torch import bfloat16, float16, float32, inf, nan

from torch_metaltile.manifest.calls import build
from torch_metaltile.manifest.loader import entries
from torch_metaltile.manifest.tolerance import Expected, check, ulp
from torch_metaltile.manifest.verify import verify

from ..helpers import typical

KINDS = ["exact", "equal", "unary", "gelu", "rounded", "like_eager", "unary_gradient"]
EPS = 2.0**-23


def wide(*values):
    return torch.tensor(values, dtype=torch.float64)


def accepts(kind, got, exact, dtype=float32, **more):
    more.setdefault("eager", wide(exact).to(dtype))
    try:
        check("y", wide(got).to(dtype), Expected(kind, wide(exact), **more))
    except AssertionError as error:
        assert str(error).startswith("y is wrong in 1 of 1 elements")
        return False
    return True


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("dtype", [float32, float16, bfloat16], ids=str)
def test_nan_and_infinity_equal_only_themselves(kind, dtype):
    values = [1.0, nan, inf, -inf]
    for i, got in enumerate(values):
        for j, exact in enumerate(values):
            assert accepts(kind, got, exact, dtype) == (i == j), (got, exact)


@pytest.mark.parametrize("kind", KINDS)
def test_only_exact_ops_keep_the_sign_of_zero(kind):
    assert accepts(kind, -0.0, -0.0)
    assert accepts(kind, -0.0, 0.0) == accepts(kind, 0.0, -0.0) == (kind != "exact")


@pytest.mark.parametrize(
    ("kind", "dtype", "exact", "within", "beyond", "more"),
    [
        ("exact", float32, 1.5, 0, EPS, {}),
        ("equal", bfloat16, 1.5, 0, 2**-7, {}),
        ("unary", float32, 1.5, 25 * EPS, 26 * EPS, {}),
        ("unary", float16, 1.5, 2**-10, 2 * 2**-10, {}),
        ("unary", bfloat16, 1.5, 2**-7, 2 * 2**-7, {}),
        ("unary", float32, 0, 0.99e-30, 1.01e-30, {}),
        ("gelu", float32, 0, 0.99e-7, 1.01e-7, {}),
        ("gelu", float32, 1.5, 25 * EPS, 26 * EPS, {}),
        ("gelu", bfloat16, 0, 0.99e-30, 1.01e-30, {}),
        ("unary_gradient", float32, 0, 1.99e-6, 2.01e-6, {}),
        ("unary_gradient", float32, 1.5, 142 * EPS, 143 * EPS, {}),
        ("unary_gradient", float16, 1.5, 2**-10, 2 * 2**-10, {}),
        ("rounded", float32, 1.5, 12 * EPS, 13 * EPS, {}),
        ("rounded", float32, 1.5, 80 * EPS, 81 * EPS, {"terms": wide(10)}),
        ("rounded", bfloat16, 1.5, 2**-7, 2 * 2**-7, {}),
        ("rounded", bfloat16, 1.5, 3 * 2**-7, 4 * 2**-7, {"roundings": {bfloat16: 2}}),
        ("like_eager", float32, 1.5, 125 * EPS, 126 * EPS, {}),
        ("like_eager", bfloat16, 1.5, 5 * 2**-7, 6 * 2**-7, {"eager": wide(1.5 + 2 * 2**-7)}),
    ],
)
def test_an_error_just_over_the_bound_is_rejected(kind, dtype, exact, within, beyond, more):
    for sign in (1, -1):
        assert accepts(kind, exact + sign * within, exact, dtype, **more)
        assert not accepts(kind, exact + sign * beyond, exact, dtype, **more)


def test_overflow_is_right_only_where_the_reference_overflows():
    assert accepts("unary", inf, 70000.0, float16)
    assert not accepts("unary", inf, 65000.0, float16)
    assert not accepts("unary", 65504.0, 70000.0, float16)


def test_the_ulp_follows_the_exponent_and_stops_at_the_subnormals():
    assert ulp(wide(0, 1e-7, 1, 1.99, -2), float16).log2().tolist() == [-24, -24, -10, -10, -9]


def test_one_bad_element_among_many_is_located():
    got = torch.ones(100, 100)
    got[41, 7] = 1.001
    with pytest.raises(
        AssertionError, match=r"1 of 10000 elements. The worst, at \[41, 7\], is 1.001"
    ):
        check("y", got, Expected("rounded", torch.ones(100, 100).double()))


def test_shapes_are_not_broadcast():
    with pytest.raises(AssertionError, match=r"y has shape \(1,\), not \(2,\)"):
        check("y", torch.ones(1), Expected("exact", wide(1, 1)))


def test_an_op_that_spoils_its_input_does_not_fool_the_reference(monkeypatch):
    def spoiler(x):
        x.data.fill_(nan)
        return -x

    case = typical(entries()["neg"])
    monkeypatch.setattr(type(case.entry), "wrapper", staticmethod(spoiler))
    with pytest.raises(AssertionError, match="the input x was changed"):
        verify(case, build(case, "cpu"))
