"""Tries each fusion against the original, at its first use in each setting."""
