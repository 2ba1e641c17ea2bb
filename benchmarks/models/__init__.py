"""Whole models, patched and stock."""
