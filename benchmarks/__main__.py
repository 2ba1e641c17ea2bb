"""Times the ops beside their rivals. Each ratio is the rival's time over ours."""

import argparse
import datetime
import importlib
import os
import sys
from fnmatch import fnmatch
from pathlib import Path

from torch_metaltile.cli.flags import refuse_flags
from torch_metaltile.machine import devices
from torch_metaltile.manifest.loader import select

from . import rivals
from .results import Results, ResultsError, comparison, prepare_path
from .suite import Suite

LONGEST_TIMEOUT = 1_000_000  # seconds; the system's poll takes 32-bit milliseconds
FLAGS_OF_A_RUN = ["--rivals", "--isolate", "--timeout", "--rounds", "--out", "--force"]


def parser_of_options() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add(
        "--op",
        action="append",
        help="an op, a pattern such as 'cast_*' or a family; may be repeated",
    )
    add("--case", action="append", help="a pattern, or a part of a case id; may be repeated")
    add("--device", choices=devices(), default=devices()[0])
    add("--rivals", nargs="*", choices=rivals.NAMES, default=rivals.NAMES)
    add(
        "--isolate",
        choices=["op", "case", "run"],
        default="op",
        help="what gets a process of its own",
    )
    add("--timeout", type=float, default=300, help="seconds for one case")
    add("--rounds", type=int, default=15)
    add("--out", type=Path, help="the result file (default: a new one under build/benchmarks)")
    add("--force", action="store_true", help="replace the result file if it exists")
    add("--list", action="store_true", help="print the ids of the selected cases, and stop")
    add("--compare", nargs=2, type=Path, metavar=("OLD", "NEW"), help="compare two result files")
    return parser


def main() -> int:
    parser = parser_of_options()
    options = parser.parse_args()
    if options.compare:
        selecting = ["--op", "--case", "--device", "--list"]
        refuse_flags(parser, None, "--compare", selecting + FLAGS_OF_A_RUN)
    if options.list:
        refuse_flags(parser, None, "--list", FLAGS_OF_A_RUN)
    if options.force and not options.out:
        parser.error("--force needs --out")
    try:
        if options.compare:
            print("\n".join(comparison(*map(Results.load, options.compare))))
            return 0
        cases = [
            c for entry in select(options.op) for c in entry.cases() if c.runs_on(options.device)
        ]
    except (ResultsError, ValueError) as error:
        parser.error(str(error))
    # As a part of an id, "float16" would select bfloat16 too.
    parts = [f"/{part}" if part == "float16" else part for part in options.case or [""]]
    cases = [c for c in cases if any(fnmatch(c.id, f"*{part}*") for part in parts)]
    if not cases:
        parser.error(f"no case for {options.device} matches; --list shows their ids")
    if options.list:
        print("\n".join(case.id for case in cases))
        return 0
    if options.rounds < 1 or not 0 < options.timeout <= LONGEST_TIMEOUT:
        parser.error(f"--rounds must be positive, and --timeout from 0 to {LONGEST_TIMEOUT}")
    if options.rivals is not rivals.NAMES:  # only those asked for by name get a notice
        for name in filter(rivals.is_missing, options.rivals):
            print(f"Leaving out {name}: {rivals.PACKAGES[name]} is not installed", file=sys.stderr)
    now = datetime.datetime.now().astimezone()
    path = options.out or Path(f"build/benchmarks/{options.device}-{now:%Y%m%d-%H%M%S}.json")
    try:
        prepare_path(path, options.force)
    except ResultsError as error:
        parser.error(str(error))

    if "compile" in options.rivals:
        # Imported once, before the processes fork, and without starting CUDA, which cannot fork.
        os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
        importlib.import_module("torch._inductor.compile_fx")
    suite = Suite(options.device, options.rivals, options.rounds, options.timeout, options.isolate)
    results = suite.run(cases, path)
    print(f"Saved {path}")
    return int(any("error" in row for row in results.rows.values()))


if __name__ == "__main__":
    sys.exit(main())
