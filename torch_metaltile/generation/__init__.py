"""The loop of `generate`, around a step that is recorded once and replayed.

It knows transformers, and no architecture. docs/generation.md says what it does for users.
"""
