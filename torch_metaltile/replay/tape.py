"""A recorded call, and the CUDA graph that is made of it."""

import functools
import threading
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

# Held while a graph is captured, since all captures on a GPU share one stream.
_capturing = threading.Lock()


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """One for all graphs: cuBLAS keeps a workspace for each stream that it has seen."""
    return torch.cuda.Stream(device)


def _caches_memory(device: torch.device) -> bool:
    """Whether torch's allocator can keep a graph's temporaries. Switched off, it counts nothing."""

    def allocations() -> int:
        return torch.cuda.memory_stats(device)["allocation.all.allocated"]

    if torch.cuda.get_allocator_backend() != "native":
        return False
    before = allocations()
    torch.empty(1, device=device)
    return allocations() > before


class Tape:
    """The Python side of `Tape` in csrc/replay/tape.h, for one thread at a time."""

    def __init__(self, native: Any, is_random: bool, writes: Sequence[bool]) -> None:
        self._native = native
        self.is_random = is_random
        # For each input, whether the call writes to it.
        self.writes = writes
        self._free_pool: weakref.finalize[..., Tape] | None = None

    def replay(self) -> list[Tensor]:
        """The outputs, which the next replay overwrites."""
        if self._native.wants_graph() and _caches_memory(self._native.device()):
            self._make_graph()
        return self._native.replay()

    def pause(self) -> None:
        """Lets go of the inputs, and holds the weights weakly."""
        self._native.sleep()

    def wake(self) -> bool:
        """Holds the weights again, or is false if one has been freed. `bind` must follow."""
        return self._native.wake()

    def bind(self, inputs: Sequence[Tensor]) -> None:
        if not self._native.bind(inputs):
            raise RuntimeError("these tensors are not like those that the tape was recorded with")

    def free_plan(self) -> None:
        """Frees the memory that replays work in. The next one allocates it again."""
        self._native.forget_plan()
        if self._free_pool:
            self._free_pool()

    def other_ops(self) -> list[str]:
        """The name of each op on the tape that is not ours."""
        return self._native.other_ops()

    def _make_graph(self) -> None:
        """What torch's ops allocate in a graph must stay reserved for it, so it comes from a pool.

        `torch.cuda.MemPool` cannot be used: freeing one while any graph is captured aborts.
        """
        device, pool = self._native.device(), torch.cuda.graph_pool_handle()
        if self._free_pool:
            self._free_pool()
        with _capturing, torch.cuda.stream(_side_stream(device)):
            torch._C._cuda_beginAllocateCurrentThreadToPool(device.index, pool)
            try:
                self._native.make_graph()
            finally:
                torch._C._cuda_endAllocateToPool(device.index, pool)
                release = torch._C._cuda_releasePool
                self._free_pool = weakref.finalize(self, release, device.index, pool)
                self._free_pool.atexit = False
