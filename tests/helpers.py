"""What several test files need."""

import itertools
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import torch_metaltile as mt
from torch_metaltile.manifest.loader import entries
from torch_metaltile.manifest.sampling import optional_inputs

ROOT = Path(__file__).resolve().parents[1]
FLOATS = [torch.float32, torch.float16, torch.bfloat16]
HALVES = FLOATS[1:]
ENTRIES = list(entries().values())
# The unary ops share their host code, so three stand for all where only that is tested.
DISTINCT = [e for e in ENTRIES if e.family != "unary" or e.name in ("exp", "gelu", "round")]

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="stands in for a Mac on Linux")


def each(some_entries):
    return pytest.mark.parametrize("entry", some_entries, ids=lambda entry: entry.name)


def typical(entry):
    """A small case of the op's first workload, with several rows and every optional input."""
    case = next(entry.cases()).capped()
    several = {
        name: dim.cap for name, dim in entry.dims.items() if dim.cap and case.given[name] == 1
    }
    return case.changed(**several, **dict.fromkeys(optional_inputs(entry), True))


def bits(x):
    """Equal for equal bits, except that all NaNs are one."""
    x = x.detach().cpu().contiguous()
    if not x.is_floating_point():
        return x
    return x.where(~x.isnan(), torch.nan).view(torch.int32 if x.itemsize == 4 else torch.int16)


def assert_same_bits(got, expected):
    assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
    assert torch.equal(bits(got), bits(expected))


def assert_values(got, expected, atol=1e-4):
    expected = torch.as_tensor(expected, dtype=torch.float64).expand(got.shape)
    rtol = torch.finfo(got.dtype).eps
    torch.testing.assert_close(got.detach().cpu().double(), expected, atol=atol, rtol=rtol)


def every_value(dtype):
    """All 65,536 numbers of a 16-bit type."""
    return torch.arange(-(2**15), 2**15).to(torch.int16).view(dtype)


def kernels_of(call):
    with mt.record_launches() as launches:
        call()
    return [launch.kernel for launch in launches]


def combinations(options):
    return [
        dict(zip(options, values, strict=True)) for values in itertools.product(*options.values())
    ]


def python(*arguments, check=True, env=None, cwd=ROOT):
    """Runs Python in a new process."""
    return run(sys.executable, *arguments, check=check, env=env, cwd=cwd)


def run(*command, check=True, env=None, cwd=ROOT):
    environment = os.environ | {name: str(value) for name, value in (env or {}).items()}
    done = subprocess.run(
        list(map(str, command)), capture_output=True, text=True, env=environment, cwd=cwd
    )
    assert done.returncode == 0 or not check, done.stdout[-3000:] + done.stderr[-3000:]
    return done


def python_calls(call):
    """How many functions, Python's and C's, the interpreter calls."""
    count, simulating = 0, None

    def note(frame, event, argument):
        nonlocal count, simulating
        # The simulated device runs some of torch's ops in Python.
        if simulating is None and "virtual_mps" in frame.f_code.co_filename:
            simulating = frame
        count += simulating is None and event in ("call", "c_call")
        if frame is simulating and event == "return":
            simulating = None

    sys.setprofile(note)
    try:
        call()
    finally:
        sys.setprofile(None)
    return count
