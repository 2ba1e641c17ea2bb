"""Builds the extension, for setup.py and at import. Nothing here imports the rest of the package."""
