"""The devices that are present, and how to describe them."""

import os
import platform
import subprocess
import sys
from pathlib import Path

import torch

from ._native import extension
from ._version import __version__


def devices() -> list[str]:
    """The types of device that are present, best first."""
    present = {"mps": torch.backends.mps.is_available(), "cuda": torch.cuda.device_count() > 0}
    return [*(name for name, found in present.items() if found), "cpu"]


def is_simulated(device: str) -> bool:
    """Off a Mac, `mps` can only be the test suite's simulator, whose times mean nothing."""
    return device == "mps" and sys.platform != "darwin"


def synchronize(device: str) -> None:
    if device != "cpu":
        getattr(torch, torch.device(device).type).synchronize()


def processor() -> str:
    if sys.platform == "darwin":
        command = ["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"]
        return subprocess.run(command, capture_output=True, text=True, check=False).stdout.strip()
    lines = Path("/proc/cpuinfo").read_text(errors="replace").splitlines()
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.machine())


def memory_bytes(device: str) -> int:
    """The device's total memory; on MPS, the most that Metal recommends using."""
    if device == "cuda":
        return torch.cuda.get_device_properties().total_memory
    if device == "mps":
        return torch.mps.recommended_max_memory()
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def describe(device: str) -> str:
    if device == "cuda":
        return torch.cuda.get_device_name()
    if device == "mps":
        return "a simulated Apple GPU" if is_simulated(device) else f"{processor()} GPU"
    threads = torch.get_num_threads()
    return f"{processor()}, {threads} thread{'s' * (threads > 1)}, {extension.instruction_set()}"


def versions() -> dict[str, str]:
    return {
        "torch_metaltile": __version__,
        "torch": str(torch.__version__),
        "python": platform.python_version(),
        "system": platform.platform(terse=sys.platform == "darwin").split("-with-")[0],
    }
