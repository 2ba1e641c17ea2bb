"""Every variant compiles for NVIDIA GPUs, which takes no GPU."""

import pytest

from torch_metaltile._build.kernels import variants_of
from torch_metaltile._native import extension

from .helpers import ROOT, linux_only

pytestmark = [pytest.mark.slow, linux_only]


@pytest.mark.parametrize("family", sorted((ROOT / "metal").glob("*.metal")), ids=lambda p: p.stem)
@pytest.mark.parametrize("aligned", [True, False], ids=["aligned", "unaligned"])
def test_every_variant_compiles(family, aligned):
    variants = variants_of(family)
    # Hopper for all; Turing, which takes other instructions, for a sample.
    for capability, some in ((90, variants), (75, variants[2::13])):
        for variant in some:
            code = extension.compile_cuda(variant.name, aligned, capability)
            assert code.startswith(b"\x7fELF") and variant.name.encode() in code


def test_a_gpu_that_nvrtc_does_not_know():
    """It gets PTX, which the driver compiles for any later architecture."""
    assert b".target sm_90\n" in extension.compile_cuda("total_loss_float", True, 95)
    assert b".target sm_1" in extension.compile_cuda("total_loss_float", True, 990)
    with pytest.raises(RuntimeError, match=r"capability, 3\.0, is too old"):
        extension.compile_cuda("total_loss_float", True, 30)
