"""Reads modules into typed blocks, or says why a module cannot be bypassed.

A reading is made anew at every call, so that it notices a hook, an adapter or replaced code
whenever that came.
"""
