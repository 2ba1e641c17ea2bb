"""Times rivals: calls that do the same work, such as our op and torch's."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch

from .machine import is_simulated, synchronize


class Timing(NamedTuple):
    """Seconds a call: the median of the rounds, and their extremes."""

    median: float
    fastest: float
    slowest: float


def plain_reads(size: int, device: str) -> dict[str, Callable[[], object]]:
    """Two ways to read this many bytes once. The faster gives the device's read bandwidth."""
    buffer = torch.rand(-(-size // 4096), 1024, device=device)
    return {"read_sum": buffer.sum, "read_mv": lambda: buffer.mv(buffer[0])}


def seconds_for(call: Callable[[], object], count: int, device: str) -> float:
    """The mean of `count` calls in a row."""
    synchronize(device)
    start = time.perf_counter()
    for _ in range(count):
        call()
    synchronize(device)
    return (time.perf_counter() - start) / count


def race(
    rivals: Mapping[str, Callable[[], object]], device: str, rounds: int = 9, seconds: float = 0.02
) -> dict[str, Timing]:
    """Wall time a call, in rounds of about `seconds` that take the rivals in turn."""
    if is_simulated(device):
        rounds, seconds = 1, 0
    counts = {}
    for name, call in rivals.items():
        call()  # compiles
        counts[name] = 1
        while (spent := seconds_for(call, counts[name], device) * counts[name]) < seconds / 4:
            counts[name] *= 4
        counts[name] = max(1, round(counts[name] * seconds / spent))
    times: dict[str, list[float]] = {name: [] for name in rivals}
    warm_up = 0 if is_simulated(device) else 1
    for _ in range(warm_up + rounds):
        for name, call in rivals.items():
            times[name].append(seconds_for(call, counts[name], device))
            # First calls can be far slower, as when a heap grows. A count kept from them would
            # leave that rival with short rounds, and so with cold caches.
            counts[name] = max(1, round(seconds / times[name][-1]))
    kept = {name: t[warm_up:] for name, t in times.items()}
    return {name: Timing(statistics.median(t), min(t), max(t)) for name, t in kept.items()}
