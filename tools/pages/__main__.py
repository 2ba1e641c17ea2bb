"""Renders the API reference and the benchmark pages under docs/."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path

from benchmarks.results import ResultsError
from torch_metaltile.manifest.loader import ManifestError

from .check import problems
from .site import Site


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m tools.pages", description=__doc__)
    add = parser.add_argument
    add("--check", action="store_true", help="write nothing; fail if a page is stale or wrong")
    add(
        "--root",
        type=Path,
        default=Path(__file__).resolve().parents[2],
        help="the folder that holds docs/ and benchmarks/results/ (default: this checkout)",
    )
    options = parser.parse_args(arguments)
    try:
        site = Site(options.root)
        if not options.check:
            site.write()
            print(f"Wrote {len(site.pages)} pages and {len(site.charts)} charts")
            return 0
        found = problems(site)
    except (ManifestError, ResultsError, OSError) as error:
        found = [str(error)]
    print("\n".join(found) or "The pages are current", file=sys.stderr if found else sys.stdout)
    return int(bool(found))


if __name__ == "__main__":
    sys.exit(main())
