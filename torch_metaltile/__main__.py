"""Fused LLM kernels for PyTorch. With no command, times the ops on the best device present."""

import argparse
import sys

from ._native import CompilerError
from ._version import __version__
from .cli import build, chat, check, demo, generate, tune
from .cli.flags import refuse_flags
from .machine import devices
from .manifest.expressions import FLOATS
from .manifest.loader import select


def _for_chat(words: list[str]) -> list[str] | None:
    """The other words if the command is `chat`, which has flags of its own."""
    # Before a command, each flag comes with its value.
    at = 0
    while at < len(words) and words[at].startswith("--"):
        at += 1 if "=" in words[at] else 2
    return words[:at] + words[at + 1 :] if words[at : at + 1] == ["chat"] else None


def main() -> int:
    if (words := _for_chat(sys.argv[1:])) is not None:
        return chat.main(words)
    parser = argparse.ArgumentParser("python -m torch_metaltile", description=__doc__)
    parser.add_argument(
        "command",
        nargs="?",
        choices=["demo", "chat", "check", "tune", "build"],
        default="demo",
        help="chat MODEL: talk to a model; see chat --help. "
        "check: test every op on each device, and print a report for a bug. "
        "tune: time the routes of attention, and store the winners. "
        "build: compile every CPU kernel now, as for an image with no compiler",
    )
    parser.add_argument("--version", action="version", version=f"torch-metaltile {__version__}")
    parser.add_argument("--device", choices=devices(), help="use this device alone")
    parser.add_argument(
        "--op", action="append", help="demo, check: only this op or family; may be repeated"
    )
    parser.add_argument(
        "--dtype", action="append", choices=FLOATS, help="tune: only this; --model: load it as this"
    )
    parser.add_argument(
        "--model", metavar="NAME_OR_FOLDER", help="generate text with it, stock and patched"
    )
    parser.add_argument("--prompt", default=generate.PROMPT, help="for --model")
    parser.add_argument("--tokens", type=int, default=64, help="for --model: how many at most")
    options = parser.parse_args()
    if options.command == "chat":
        parser.error("give chat as the first word")
    if options.model is not None:
        dtype, *others = options.dtype or ["bfloat16"]
        if options.command != "demo" or options.op or others:
            parser.error("--model takes no command, no --op, and one --dtype at most")
        if options.tokens < 1 or not options.prompt:
            parser.error("--tokens must be at least 1, and --prompt must not be empty")
        device = options.device or devices()[0]
        return generate.run(options.model, device, dtype, options.prompt, options.tokens)
    if options.command == "build":
        refuse_flags(parser, None, "build", ["--device", "--op", "--dtype", "--prompt", "--tokens"])
        return build.run()
    unused = ["--prompt", "--tokens", "--op" if options.command == "tune" else "--dtype"]
    refuse_flags(parser, None, options.command, unused)
    if options.command == "tune":
        return tune.run(
            options.device or devices()[0],
            list(dict.fromkeys(options.dtype or FLOATS)),
            (64, 128, 256),
        )
    try:
        selected = select(options.op)
    except ValueError as error:
        parser.error(str(error))
    if options.command == "check":
        return check.run(
            [options.device] if options.device else devices(), selected, compile_all=not options.op
        )
    return demo.run(options.device or devices()[0], selected, named=bool(options.op))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except CompilerError as error:
        sys.exit(str(error))
