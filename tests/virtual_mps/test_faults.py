"""The net holds: each fault planted in a small kernel, or in its launch, is caught."""

import pytest
import torch

import torch_metaltile as mt
from torch_metaltile import machine

from ..helpers import python

SOUND = """
#include <metal_stdlib>
using namespace metal;
[[max_total_threads_per_threadgroup(64)]] kernel void normalise(
    device const float* x [[buffer(0)]], device float* y [[buffer(1)]],
    constant uint& n [[buffer(2)]], uint i [[thread_position_in_grid]],
    uint lane [[thread_index_in_simdgroup]], uint simd [[simdgroup_index_in_threadgroup]]) {
  threadgroup float sums[2];
  const float value = i < n ? x[i] : 0.0f;
  const float sum = simd_sum(value);
  if (lane == 0) sums[simd] = sum;
  threadgroup_barrier(mem_flags::mem_threadgroup);
  if (i < n) y[i] = value / (sums[0] + sums[1]);
}
"""
BARRIER = "threadgroup_barrier(mem_flags::mem_threadgroup);"
STORE = "if (i < n) y[i] = value / (sums[0] + sums[1]);"


@pytest.fixture(autouse=True)
def simulated(device):
    if not machine.is_simulated(device):
        pytest.skip("tests the virtual mps device; `make verify` runs it there")


def launch(source=SOUND, threads=64, group=64, misdeed="", **given):
    arguments = {
        "x": torch.ones(50, device="mps"),
        "y": torch.empty(50, device="mps"),
        "n": torch.tensor(50, dtype=torch.int32),
    } | given
    torch.ops.virtual_mps.launch(
        source, "normalise", [*arguments.values()], threads, group, misdeed
    )
    return arguments["y"].cpu()


def changed(*replacements):
    source = SOUND
    for old, new in replacements:
        assert old in source
        source = source.replace(old, new)
    return source


def test_the_sound_kernel_passes():
    assert torch.equal(launch(), torch.full((50,), 0.02))


PLANTED = {
    "dropped barrier": ([(BARRIER, "")], "depends on the order of threads"),
    "racing stores": ([("y[i] = value /", "y[0] = i /")], "depends on the order of threads"),
    "swapped indices": (
        [("x [[buffer(0)]]", "x [[buffer(2)]]"), ("n [[buffer(2)]]", "n [[buffer(0)]]")],
        "a tensor is bound to a slot that takes bytes",
    ),
    "no guard on the load": ([("i < n ? x[i] : 0.0f", "x[i]")], "a load out of bounds"),
    "no guard on the store": ([("if (i < n) y", "y")], "a store out of bounds"),
    "small scratch": ([("float sums[2]", "float sums[1]")], "a store out of bounds"),
    "large scratch": ([("float sums[2]", "float sums[8193]")], "32 KiB of threadgroup memory"),
    "misaligned store": (
        [(STORE, "*(device float4*)(y + 1) = float4(value);")],
        "a misaligned access",
    ),
    "misaligned scratch": (
        [(STORE, "*(threadgroup float2*)sums = float2(0.0f);")],
        "a misaligned access",
    ),
    "divergent barrier": (
        [(BARRIER, f"if (i < n) {BARRIER}")],
        "only some threads reach the barrier",
    ),
    "divergent sum": ([("simd_sum(value)", "i < n ? simd_sum(value) : 0.0f")], "only some lanes"),
}


@pytest.mark.parametrize("fault", PLANTED)
def test_a_fault_in_the_kernel(fault):
    replacements, message = PLANTED[fault]
    with pytest.raises(RuntimeError, match=f"^normalise: .*{message}"):
        launch(changed(*replacements))


def test_swapped_buffers_leave_poison():
    swaps = [("x [[buffer(0)]]", "x [[buffer(1)]]"), ("y [[buffer(1)]]", "y [[buffer(0)]]")]
    assert launch(changed(*swaps)).isnan().all()


def test_threadgroup_memory_starts_as_poison():
    assert launch(changed(("if (lane == 0) sums[simd] = sum;", ""))).isnan().all()


def test_subnormals_flush():
    x = torch.tensor([1e-39, 1] + [0] * 48, device="mps")
    assert launch(x=x)[:2].tolist() == [0, 1]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"y": None}, "buffer 1 is not bound"),
        ({"n": torch.tensor(50)}, "bytes of the wrong size"),
        ({"threads": 0}, "an empty dispatch"),
        ({"threads": 128, "group": 128}, "an oversized dispatch"),
        ({"misdeed": "tensor op"}, "inside a command block"),
    ],
)
def test_a_fault_in_the_launch(change, message):
    with pytest.raises(RuntimeError, match=f"^normalise: .*{message}"):
        launch(**change)


def test_a_data_pointer_is_no_address(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(f"from {__name__} import launch\nlaunch(misdeed='data pointer')")
    done = python("-m", "tests.virtual_mps", script, check=False)
    assert done.returncode == 1
    assert "normalise: the data pointer of an mps tensor was used as an address" in done.stderr


def test_a_pipeline_that_allows_fewer_threads():
    torch.ops.virtual_mps.limit_threads(32)
    try:
        with pytest.raises(RuntimeError, match="normalise: an oversized dispatch"):
            launch()
        with pytest.raises(RuntimeError, match=r"rms_norm\w+ needs 256 threads .* allows it 32"):
            mt.rms_norm(torch.ones(4096, device="mps"))
    finally:
        torch.ops.virtual_mps.limit_threads(1024)


def test_what_a_mac_refuses():
    with pytest.raises(TypeError, match="no float64"):
        torch.ones(2, device="mps").double()
    with pytest.raises(NotImplementedError, match="a Mac cannot run aten::geqrf"):
        torch.geqrf(torch.ones(2, 2, device="mps"))
    with pytest.raises(RuntimeError, match="to be on mps"):
        torch.ones(2, 2, device="mps") @ torch.ones(2, 2)


def test_the_launcher_commits_every_few_dozen_launches():
    x, before = torch.ones(4, device="mps"), torch.ops.virtual_mps.commits()
    for _ in range(96):
        mt.neg(x)
    assert torch.ops.virtual_mps.commits() - before == 3


@pytest.mark.parametrize(
    "command",
    [
        ["torch_metaltile"],
        ["benchmarks", "--op", "add_rms_norm", "--case", "moe-decode", "--out", "{}/results.json"],
    ],
)
def test_times_are_marked_as_simulated(command, tmp_path):
    output = python("-m", "tests.virtual_mps", "-m", *(w.format(tmp_path) for w in command)).stdout
    assert "are simulated" in output and "add_rms_norm" in output
