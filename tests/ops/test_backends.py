"""Threads, instruction sets, CUDA streams and graphs, and the cache of compiled kernels."""

import platform
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import torch_metaltile as mt
from torch_metaltile._build.cache import digest

from ..helpers import assert_same_bits, python

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")


def test_calls_from_many_threads(device):
    inputs = [torch.randn(3, 100 + 8 * i).to(device) for i in range(16)]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(mt.rms_norm, inputs))
    for x, y in zip(inputs, results, strict=True):
        assert_same_bits(y, mt.rms_norm(x))


@needs_cuda
def test_a_launch_goes_to_the_current_stream():
    x = mt.neg(torch.zeros(1 << 20, device="cuda"))
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        y = mt.neg(x.fill_(2))
        assert y.unique().tolist() == [-2]


@needs_cuda
def test_a_scalar_on_the_device_needs_no_synchronisation():
    x = torch.ones(4, 8, device="cuda", requires_grad=True)
    torch.cuda.set_sync_debug_mode("error")
    try:
        mt.scalar_fma(x[0, 0], x, x).sum().backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert x.grad[0, 0] == 34


OWN_CONTEXT = """
import ctypes, torch, torch_metaltile as mt
x, y = torch.ones(8, device="cuda"), torch.empty(8, device="cuda")
driver, own, after = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_void_p()
assert driver.cuCtxCreate_v2(ctypes.byref(own), 0, 0) == 0
mt.neg(x, out=y)
driver.cuCtxPopCurrent_v2(ctypes.byref(after))
print(after.value == own.value, y.sum().item())
"""


@needs_cuda
def test_a_callers_own_context_is_restored():
    assert python("-c", OWN_CONTEXT).stdout.split() == ["True", "-8.0"]


GRAPH = """
import torch, torch_metaltile as mt
x = torch.zeros(8, 256, device="cuda")
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    residual, normed = mt.add_rms_norm(x, x)
x.fill_(3)
graph.replay()
print(residual.mean().item(), round(normed.mean().item(), 4))
"""


@needs_cuda
def test_first_use_inside_a_graph_with_an_empty_then_a_damaged_cache(tmp_path):
    cache = {"METALTILE_CACHE": tmp_path}
    assert python("-c", GRAPH, env=cache).stdout.split() == ["6.0", "1.0"]
    [code] = tmp_path.glob("kernels/*/*.code")
    code.write_bytes(code.read_bytes()[:-100])
    assert python("-c", GRAPH, env=cache).stdout.split() == ["6.0", "1.0"]
    assert any(f.stem == digest(f.read_bytes()) for f in tmp_path.glob("kernels/*/*.code"))


@pytest.mark.skipif(
    platform.machine() != "x86_64", reason="only x86 has a choice of instruction set"
)
@pytest.mark.parametrize(("capability", "name"), [("default", "SSE2"), ("avx2", "AVX2")])
def test_the_narrower_instruction_sets(capability, name):
    if name == "AVX2" and torch.backends.cpu.get_cpu_capability() == "DEFAULT":
        pytest.skip("this processor has no AVX2")
    env = {"ATEN_CPU_CAPABILITY": capability, "OMP_NUM_THREADS": 1}
    report = python("-m", "torch_metaltile", "check", "--device", "cpu", env=env).stdout
    assert name in report and "All passed" in report
    python("-m", "pytest", "-q", "--device", "cpu", "tests/ops/test_unary.py", env=env)


@pytest.mark.parametrize(
    ("name", "ulps"), {"sin": 2, "cos": 2, "tan": 1, "asin": 1, "acos": 1, "atan": 1}.items()
)
def test_trigonometry_on_the_cpu_to_the_last_bits(name, ulps):
    anywhere = torch.randint(-(2**31), 2**31, (50000,)).int().view(torch.float32)
    dense = [torch.linspace(-end, end, 20001) for end in (1, 4, 2e5)]
    # Reducing these cancels the most bits. The last is the worst of all floats.
    right_angles = (torch.arange(100000).double() * torch.pi / 2).float()
    x = torch.cat([anywhere, *dense, right_angles, torch.tensor([16367173 * 2.0**72])])
    got, exact = getattr(mt, name)(x), getattr(torch, name)(x.double())
    ulp = 2.0 ** (exact.frexp().exponent.clamp(min=-125) - 24).double()
    assert torch.equal(got.isnan(), exact.isnan())
    assert ((got - exact).abs() / ulp).nan_to_num().max() <= ulps


def test_the_number_of_threads_changes_no_bit():
    x, weight = torch.randn(300, 1000), torch.randn(1000, requires_grad=True)
    threads, grads = torch.get_num_threads(), []
    for count in (1, 3):
        torch.set_num_threads(count)
        grads += torch.autograd.grad(mt.rms_norm(x, weight), weight, x)
    torch.set_num_threads(threads)
    assert_same_bits(*grads)


def test_every_thread_flushes_subnormals_as_the_caller_does():
    x = torch.full((1 << 20,), 1e-20)
    assert mt.square(x).all()
    torch.set_flush_denormal(True)
    try:
        flushed = [mt.square(x) for _ in range(5)]
    finally:
        torch.set_flush_denormal(False)
    assert not any(y.any() for y in flushed)
    assert mt.square(x).all() and (x * x).all()
