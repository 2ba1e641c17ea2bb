"""Every kernel variant runs, in both of its forms, and is right."""

import pytest
import torch

import torch_metaltile as mt
from torch_metaltile._native import catalogue
from torch_metaltile.manifest.calls import build, mapped
from torch_metaltile.manifest.verify import verify

from ..helpers import ENTRIES, combinations, typical
from .test_linear_tiles import tiled_tokens
from .test_packed import case_of_variant

DTYPES = {"float": torch.float32, "half": torch.float16, "bfloat": torch.bfloat16}


def misaligned(tensor):
    buffer = torch.empty(tensor.numel() + 1, dtype=tensor.dtype, device=tensor.device)
    return buffer[1:].view(tensor.shape).copy_(tensor)


def ragged(case):
    """With an odd last dimension if the rules allow one, so that no buffer is aligned."""
    last = list(case.entry.dims)[-1]
    if (case.entry.family, last) == ("attention", "D"):
        return case  # an odd head size would be padded, in an aligned copy
    odd = case.changed(**{last: case.given[last] - 1})
    return odd if odd.is_valid() else case


def cases_of(entry):
    """Each combination of the dtypes, and of the other values that select a variant."""
    base = typical(entry)
    cases = (base.changed(**v) for v in combinations(entry.dtype_variables | entry.selects))
    return [case for case in cases if case.is_valid()]


def needs_huge_table_on_mps(variant):
    """There the ids are sorted as int32, unless the table has 2^31 rows or more."""
    return variant.kernel.name == "embedding_backward" and "int64_t" in variant.arguments


def is_used_on(device, variant):
    """Which kernel of a linear layer takes a number of tokens depends on the device."""
    if variant.name.startswith("packed_tiled_"):
        return bool(tiled_tokens(device, DTYPES[variant.arguments[2]]))
    if variant.source.name != "linear":
        return device != "mps" or not needs_huge_table_on_mps(variant)
    at_a_time, dtype = variant.arguments[:2]
    tiled = tiled_tokens(device, DTYPES[dtype])
    return bool(tiled) if variant.name.startswith("tiled_") else int(at_a_time) not in tiled


def is_always_aligned(variant):
    """Codes of an odd width are loaded a word at a time, and the result is a new tensor."""
    by_words = variant.name in ("unpack_Int1", "unpack_Int3", "unpack_Int5")
    return by_words or variant.kernel.name == "sequence_bounds"  # which has no vector access


def cases_in(family):
    """The packed kernels are told most dtypes at run time, so one case for each is enough."""
    if family.name == "packed":
        return list(map(case_of_variant, family.variants))
    return [case for entry in ENTRIES if entry.family == family.name for case in cases_of(entry)]


@pytest.mark.parametrize("family", catalogue.sources, ids=lambda source: source.name)
def test_every_variant_runs(family, device):
    with mt.record_launches() as launches:
        for case in cases_in(family):
            verify(case, build(case, device))
            if device != "cpu":
                verify(ragged(case), mapped(build(ragged(case), device), misaligned), misaligned)
    forms = [True] if device == "cpu" else [True, False]
    ran = {(launch.kernel, launch.aligned) for launch in launches}
    expected = [v for v in family.variants if is_used_on(device, v)]
    # No entry's op calls this one. It has no vector access, and test_sample.py runs it.
    expected = [v for v in expected if v.kernel.name != "append_token"]
    # An entry's weights lie by rows. test_moe.py runs these, in both forms.
    expected = [v for v in expected if not v.kernel.name.endswith("_by_columns")]
    wanted = {
        (v.name, form) for v in expected for form in forms if form or not is_always_aligned(v)
    }
    assert wanted - ran == set()


def test_a_listed_variant_comes_from_the_source_that_lists_it():
    listed = catalogue.listed()
    assert len({variant.name for variant in listed}) == len(listed)
    assert [catalogue.variant(v.kernel.name, v.arguments) for v in listed] == listed
