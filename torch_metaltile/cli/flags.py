"""Refuses a flag that a command would otherwise ignore."""

import argparse
import sys
from collections.abc import Iterable, Sequence


def refuse_flags(
    parser: argparse.ArgumentParser,
    arguments: Sequence[str] | None,
    command: str,
    flags: Iterable[str],
) -> None:
    """Exits if one of the flags is among the arguments, even with its default value."""
    given = sys.argv[1:] if arguments is None else arguments
    # The parser has accepted them, so a word with dashes is one flag's name, or the start of it.
    words = [word.partition("=")[0] for word in given if word.startswith("--") and word != "--"]
    for flag in flags:
        if any(flag.startswith(word) for word in words):
            parser.error(f"{command} takes no {flag}")
