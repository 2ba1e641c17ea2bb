"""Builds the extension and the kernels.

setup.py uses this folder on its own, so it imports nothing from the rest of the package.
"""
