"""Fused LLM kernels for PyTorch. With no command, times the ops on the best device present."""

import argparse
import sys

from .cli import check, demo
from .machine import devices
from .manifest.expressions import FLOATS
from .manifest.loader import select
from .tuning import tuner


def main() -> int:
    parser = argparse.ArgumentParser("python -m torch_metaltile", description=__doc__)
    parser.add_argument(
        "command",
        nargs="?",
        choices=["demo", "check", "tune"],
        default="demo",
        help="check: test every op on each device, and print a report for a bug. "
        "tune: time the routes of attention, and store the winners",
    )
    parser.add_argument("--device", choices=devices(), help="use this device alone")
    parser.add_argument("--op", action="append", help="only this op; may be repeated")
    parser.add_argument("--dtype", action="append", choices=FLOATS, help="tune: only this dtype")
    options = parser.parse_args()
    if options.command == "tune":
        return tuner.run(options.device or devices()[0], options.dtype or FLOATS, (64, 128, 256))
    try:
        selected = select(options.op)
    except ValueError as error:
        parser.error(str(error))
    if options.command == "check":
        return check.run(
            [options.device] if options.device else devices(), selected, compile_all=not options.op
        )
    return demo.run(options.device or devices()[0], selected)


if __name__ == "__main__":
    sys.exit(main())
