"""The benchmark suite. Its cases come from the manifest."""
