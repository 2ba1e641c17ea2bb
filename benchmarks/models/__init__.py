"""Benchmarks of whole models, patched and stock."""
