"""Decides whether a fusion may replace a module's own code, by a trial that compares the two.

A trial is held at the fusion's first use in each setting: device, dtypes, autocast and so on.
"""
