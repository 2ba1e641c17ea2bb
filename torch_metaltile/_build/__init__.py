"""Builds the extension and the kernels. setup.py uses it too, so it imports nothing above it."""
