"""Every variant compiles for NVIDIA GPUs, which takes no GPU."""

import os

import pytest
import torch

from torch_metaltile._build import nvrtc, toolchain
from torch_metaltile._native import CompilerError, catalogue

from ..helpers import linux_only, python, run

pytestmark = [pytest.mark.slow, linux_only]

SMALL = catalogue.variant("total_loss", ("int",))


@pytest.mark.parametrize("family", catalogue.sources, ids=lambda source: source.name)
@pytest.mark.parametrize("aligned", [True, False], ids=["aligned", "unaligned"])
def test_every_variant_compiles(family, aligned, monkeypatch):
    def check(variants, capability):
        code = nvrtc.compiled(variants, aligned, capability)
        assert code.startswith(b"\x7fELF")
        assert [v.name for v in variants if f".text.{v.name}\0".encode() not in code] == []

    # A sample as it ships, for Turing, which takes other instructions than Hopper.
    check(family.variants[2::13], 75)
    # All for Hopper, but with few optimisations, which is several times quicker.
    if float(nvrtc._version()) >= 13:
        monkeypatch.setattr(nvrtc, "OPTIONS", (*nvrtc.OPTIONS, "--Ofast-compile=max"))
    check(family.variants, 90)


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


# A driver with one GPU, on a thread whose own context is number 7. Ours is number 1.
DRIVER = """
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
static long contexts[8] = {7}, *current = contexts;
extern "C" {
int cuInit() { return 0; }
int cuGetExportTable() { return 1; } // NVRTC asks a driver that is present for its cache
int cuGetErrorString() { return 0; }
int cuDeviceGet() { return 0; }
int cuLaunchKernelEx() { return 0; }
int cuDriverGetVersion() { return 0; }
int cuStreamBeginCapture_v2() { return 0; }
int cuStreamEndCapture() { return 0; }
int cuGraphInstantiateWithFlags() { return 0; }
int cuGraphDestroy() { return 0; }
int cuGraphLaunch() { return 0; }
int cuGraphExecDestroy() { return 0; }
int cuThreadExchangeStreamCaptureMode() { return 0; }
int cuDeviceGetAttribute(int* value, int which) { return *value = which == 75 ? 9 : 0, 0; }
int cuDevicePrimaryCtxRetain(long* context) { return *context = 1, 0; }
int cuCtxGetCurrent(long* context) { return *context = *current, 0; }
int cuCtxPushCurrent_v2(long context) { return *++current = context, 0; }
int cuCtxPopCurrent_v2(long* context) { return *context = *current--, 0; }
int cuMemHostAlloc(void** memory, size_t size) { return *memory = malloc(size), *current != 1; }
int cuModuleLoadData(void*, char* code) { return memcmp(code + 1, "ELF", 3) || *current != 1; }
int cuModuleGetFunction(void*, void*, char* name) { return puts(name), 0; }
__attribute__((destructor)) void report() { printf("%ld", *current); }
}
"""
LOAD_TWICE = """
from torch_metaltile._native import extension
for _ in range(2):
    extension.prepare("total_loss", ["int"], True, "cuda:0")
"""


@pytest.mark.skipif(bool(torch.version.cuda), reason="this torch needs the real driver")
def test_a_kernel_loads_once_in_our_context_and_the_callers_is_restored(tmp_path):
    (tmp_path / "driver.cpp").write_text(DRIVER)
    run(*toolchain.compiler(), "-shared", "-fPIC", "driver.cpp", "-o", "libcuda.so.1", cwd=tmp_path)
    folders = filter(None, [str(tmp_path), os.environ.get("LD_LIBRARY_PATH")])
    done = python("-c", LOAD_TWICE, env={"LD_LIBRARY_PATH": ":".join(folders)})
    assert done.stdout.split() == ["total_loss_int", "7"]
