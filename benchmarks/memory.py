"""Measures a call's peak memory, and keeps the heap from favouring one timed call."""

import ctypes
import itertools
import os
import platform
from collections.abc import Callable

import torch
from torch.profiler import ProfilerActivity, profile

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3  # from glibc's malloc.h


def keep_freed_memory() -> None:
    """Stops glibc from returning freed memory to the system.

    Otherwise chance decides which implementation's temporaries take page faults at every call.
    """
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_THRESHOLD, 32 << 20)  # the most that every version allows
        libc.mallopt(M_TRIM_THRESHOLD, 1 << 30)


def peak_bytes(call: Callable[[], object], device: str) -> int | None:
    """The most that the call holds at once, result included. None on MPS, which keeps no peak."""
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        call()
        return int(torch.cuda.memory_stats()["requested_bytes.all.peak"] - before)
    if device != "cpu":
        return None
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # or the profiler logs each start and stop
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recorded:
        call()
    assert recorded.profiler is not None
    events = sorted(recorded.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    changes = (event.nbytes() for event in events if event.name() == "[memory]")
    return max(itertools.accumulate(changes, initial=0))
