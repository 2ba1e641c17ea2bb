"""Compiles all that would otherwise be compiled at first use, as for an image with no compiler."""

from .._build.cpu import build_all
from .._native import catalogue, extension


def run() -> int:
    variants = catalogue.listed()
    instruction_sets = build_all(variants, catalogue.root)
    print(f"The extension is {extension.__file__}")
    print(f"{len(variants)} CPU kernels for {', '.join(instruction_sets)} are in {catalogue.root}")
    return 0
