"""Every variant compiles for NVIDIA GPUs, which takes no GPU."""

import pytest

from torch_metaltile._build import nvrtc
from torch_metaltile._native import CompilerError, catalogue

from .helpers import linux_only

pytestmark = [pytest.mark.slow, linux_only]

SMALL = catalogue.variant("total_loss", ("float",))


@pytest.mark.parametrize("family", catalogue.sources, ids=lambda source: source.name)
@pytest.mark.parametrize("aligned", [True, False], ids=["aligned", "unaligned"])
def test_every_variant_compiles(family, aligned):
    # Hopper for all; Turing, which takes other instructions, for a sample.
    for capability, some in ((90, family.variants), (75, family.variants[2::13])):
        code = nvrtc.compiled(some, aligned, capability)
        assert code.startswith(b"\x7fELF")
        assert [v.name for v in some if f".text.{v.name}\0".encode() not in code] == []


def test_a_gpu_that_nvrtc_does_not_know():
    """It gets PTX, which the driver compiles for any later architecture."""
    assert b".target sm_90\n" in nvrtc.compiled([SMALL], True, 95)
    assert b".target sm_1" in nvrtc.compiled([SMALL], True, 990)
    with pytest.raises(CompilerError, match=r"capability, 3\.0, is too old"):
        nvrtc.compiled([SMALL], True, 30)


def test_the_cache_keeps_each_form_for_each_gpu(tmp_path, monkeypatch):
    def codes():
        return [nvrtc.cached(tmp_path, SMALL, *form) for form in ((1, 90), (0, 90), (1, 80))]

    first = codes()
    assert len(set(first)) == 3
    next(tmp_path.glob("*/*.code")).write_bytes(b"damaged")
    assert codes() == first
    monkeypatch.delattr(nvrtc, "compiled")
    assert codes() == first
