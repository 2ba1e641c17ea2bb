"""The loop of `generate`, around a step that is recorded once and replayed.

It knows transformers, and of architectures only what media.py lists.
docs/generation.md says what it does for users.
"""
