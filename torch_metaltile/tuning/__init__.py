"""Finds the fastest way to run attention on this machine, and remembers it."""
