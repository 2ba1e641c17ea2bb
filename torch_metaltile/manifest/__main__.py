"""Validates the manifest."""

import argparse
import sys
from pathlib import Path

from .loader import SPEC, ManifestError, load, load_file
from .validate import LEVELS, mistakes


def main() -> int:
    levels = ["schema", *LEVELS]
    parser = argparse.ArgumentParser("python -m torch_metaltile.manifest", description=__doc__)
    parser.add_argument(
        "path", nargs="?", type=Path, default=SPEC, help="a folder, or one family's file"
    )
    parser.add_argument("--level", choices=levels, default="bench", help="the last level to check")
    options = parser.parse_args()
    try:
        if options.path.is_dir():
            manifest = load(options.path)
        else:
            own = {entry.name: entry for entry in load_file(options.path)}
            manifest = {n: e for n, e in load(SPEC).items() if e.family != options.path.stem} | own
    except (ManifestError, OSError) as error:
        print(error, file=sys.stderr)
        return 1
    if not manifest:
        print(f"{options.path}: holds no entries", file=sys.stderr)
        return 1
    for level in levels[1 : levels.index(options.level) + 1]:
        if found := mistakes(manifest, level):
            print("\n".join(found), file=sys.stderr)
            return 1
    cases = sum(len(list(entry.cases())) for entry in manifest.values())
    print(f"{len(manifest)} ops and {cases} cases are valid at the {options.level} level")
    return 0


if __name__ == "__main__":
    sys.exit(main())
