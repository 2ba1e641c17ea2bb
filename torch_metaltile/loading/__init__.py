"""Checkpoints in, patched models out. Transformers is imported only when a function needs it."""
