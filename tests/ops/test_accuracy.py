"""Every op of the manifest against float64, forward and backward."""

import random
from functools import partial

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from torch_metaltile.manifest.calls import build, invoke, mapped, spared
from torch_metaltile.manifest.sampling import covering_cases, draw
from torch_metaltile.manifest.verify import verify

from ..helpers import DISTINCT, ENTRIES, each, typical

WORKLOADS = [case for entry in ENTRIES for case in entry.cases()]


@pytest.mark.parametrize("case", WORKLOADS, ids=lambda case: case.id)
def test_workload(case, device):
    verify(case.capped(), build(case.capped(), device))


@each(DISTINCT)
def test_every_edge_dtype_and_option(entry, device):
    for case in covering_cases(entry):
        try:
            verify(case, build(case, device))
        except AssertionError as error:
            raise AssertionError(f"{case}: {error}") from None


def laid_out(tensor, rng, expand):
    """The values somewhere in a larger buffer of NaN: offset, permuted, sliced or expanded."""
    source = tensor.cpu()
    order = list(range(source.dim()))
    if rng.random() < 0.3:
        rng.shuffle(order)
    strides, extent = [0] * source.dim(), rng.choice([1, 1, 1, 2])
    for d in reversed(order):
        if source.size(d) > 1 and rng.random() < 0.08 and expand:
            source = source.narrow(d, 0, 1)
            continue
        strides[d] = extent
        extent = extent * max(source.size(d), 1) + rng.choice([0, 0, 1, 8])
    offset = rng.choice([0, 1, 3, 8])
    filler = torch.nan if source.is_floating_point() else 1
    buffer = torch.full((offset + extent,), filler).to(source.dtype)
    buffer.as_strided(source.shape, strides, offset).copy_(source)
    return buffer.to(tensor.device).as_strided(tensor.shape, strides, offset)


@each(DISTINCT)
@settings(max_examples=25)
@given(seed=st.integers(0, 2**32))
def test_any_shape_strides_and_offset(entry, device, seed):
    rng = random.Random(seed)
    case = draw(entry, rng)
    # Repeated values can make a result cancel to zero, and a bound relative to it says nothing.
    expand = entry.tolerance.kind != "like_eager"
    arguments = {
        name: mapped(given, partial(laid_out, rng=rng, expand=expand and name not in entry.written))
        for name, given in build(case, device, seed).items()
    }
    verify(case, arguments, lambda grad: laid_out(grad, rng, expand=False))


@each([entry for entry in DISTINCT if entry.tolerance.kind == "like_eager"])
def test_an_expanded_input_is_as_its_copy(entry, device):
    arguments = build(typical(entry), device)
    for name, spec in entry.inputs.items():
        for d in range(0 if spec.cuts else len(spec.shape)):  # equal cuts would be refused
            view = mapped(arguments[name], lambda t, d=d: t.narrow(d, 0, 1).expand(t.shape))
            copy = mapped(view, torch.Tensor.contiguous)
            calls = (spared(entry, arguments | {name: given}) for given in (view, copy))
            torch.testing.assert_close(*(invoke(entry.wrapper, call) for call in calls))
