"""Reads the weights and options of modules into blocks (blocks.py), for the fused ops to run.

A module whose own code has to run raises `Refusal`. Modules are read anew at every call (but see
kept.py), so that a hook, an adapter or replaced code is noticed whenever it was added.
"""
