"""Builds the extension for arm64 macOS on Linux, and inspects the result. Nothing is run."""
