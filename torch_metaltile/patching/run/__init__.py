"""Runs blocks on the fused ops, in place of their modules' own code."""
