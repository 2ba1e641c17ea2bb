"""Compiles every kernel variant with Apple's Metal compiler, which needs Xcode but no GPU."""

import argparse
import itertools
import os
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from torch_metaltile._build.kernels import Variant
from torch_metaltile._native import catalogue

# The language version and the maths that csrc/backends/mps/bridge.mm asks for.
METAL = ["xcrun", "-sdk", "macosx", "metal", "-std=metal3.1", "-fno-fast-math"]


def failure_of(form: tuple[Variant, bool]) -> str | None:
    variant, aligned = form
    with tempfile.TemporaryDirectory() as folder:
        done = subprocess.run(
            [*METAL, "-x", "metal", "-c", "-", "-o", Path(folder, "kernel.air")],
            input=catalogue.mps_source(variant, aligned),
            capture_output=True,
            text=True,
            check=False,
        )
    if done.returncode == 0:
        return None
    return f"FAILED {variant.name} ({'aligned' if aligned else 'unaligned'})\n{done.stderr}"


def main() -> int:
    argparse.ArgumentParser("python -m tools.compile_metal", description=__doc__).parse_args()
    if not shutil.which("xcrun"):
        sys.exit("Apple's Metal compiler needs a Mac with Xcode")
    forms = list(itertools.product(catalogue.listed(), (True, False)))
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        failures = list(filter(None, pool.map(failure_of, forms)))
    print(*failures, f"{len(forms) - len(failures)} of {len(forms)} compiled", sep="\n")
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())
