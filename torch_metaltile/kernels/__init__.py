"""Users' own kernels, as ops. docs/kernels.md is the tutorial."""

from .define import elementwise, kernel

__all__ = ["elementwise", "kernel"]
