"""Renders docs/api and docs/benchmarks from the manifest, the wrappers and the result files."""
