"""Every kernel variant runs, in both of its forms, and is right."""

import pytest
import torch

import torch_metaltile as mt
from torch_metaltile._build.kernels import variants_of
from torch_metaltile._native import extension
from torch_metaltile.manifest.calls import build, mapped
from torch_metaltile.manifest.verify import verify

from .helpers import ENTRIES, ROOT, combinations, typical

FAMILIES = sorted((ROOT / "metal").glob("*.metal"))


def misaligned(tensor):
    buffer = torch.empty(tensor.numel() + 1, dtype=tensor.dtype, device=tensor.device)
    return buffer[1:].view(tensor.shape).copy_(tensor)


def ragged(case):
    """With an odd last dimension if the rules allow one, so that no buffer is aligned."""
    last = list(case.entry.dims)[-1]
    odd = case.changed(**{last: case.given[last] - 1})
    return odd if odd.is_valid() else case


def cases_of(entry):
    """Each combination of the dtypes, and of the other values that select a variant."""
    base = typical(entry)
    cases = (base.changed(**v) for v in combinations(entry.dtype_variables | entry.selects))
    return [case for case in cases if case.is_valid()]


@pytest.mark.parametrize("family", FAMILIES, ids=lambda path: path.stem)
def test_every_variant_runs(family, device):
    with mt.record_launches() as launches:
        for entry in ENTRIES:
            for case in cases_of(entry) if entry.family == family.stem else ():
                verify(case, build(case, device))
                if device != "cpu":
                    verify(
                        ragged(case), mapped(build(ragged(case), device), misaligned), misaligned
                    )
    forms = [True] if device == "cpu" else [True, False]
    ran = {(launch.kernel, launch.aligned) for launch in launches}
    assert {(v.name, aligned) for v in variants_of(family) for aligned in forms} - ran == set()


def test_the_extension_holds_the_listed_variants():
    listed = [variant.name for family in FAMILIES for variant in variants_of(family)]
    assert extension.variants() == listed
    assert len(set(listed)) == len(listed)
