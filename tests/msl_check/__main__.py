"""Checks Metal shaders for what Apple's compiler refuses and C++ accepts."""

import argparse
import importlib
import sys
from pathlib import Path

from . import check

ROOT = Path(__file__).resolve().parents[2]


def texts_of(path: Path) -> list[str]:
    """The file's text or, for one of the project's families, both forms with every variant."""
    text = path.read_bytes().decode(errors="replace")
    if not (path.parent / "lib" / "mps" / "target.h").exists() or '#include "' not in text:
        return [text]
    # Not through the package, whose import loads torch and builds the extension.
    sys.path.append(str(ROOT / "torch_metaltile"))
    kernels, codegen = map(importlib.import_module, ("_build.kernels", "_build.codegen"))
    sys.path.pop()
    source = kernels.Source.read(path.absolute())
    return [codegen.mps_text(source, source.variants, aligned) for aligned in (False, True)]


def problems_of(path: Path) -> list[str]:
    try:
        texts = texts_of(path)
    except OSError as error:
        return [f"{path}: {error.strerror}"]
    except UnicodeDecodeError:
        return [f"{path}: a character in it or in a header is not ASCII"]
    except ValueError as error:
        return [str(error)]
    return list(map(str, sorted({problem for text in texts for problem in check(text, str(path))})))


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tests.msl_check", description=__doc__)
    parser.add_argument("files", metavar="FILE", nargs="+", type=Path)
    problems = [problem for path in parser.parse_args().files for problem in problems_of(path)]
    for problem in problems:
        print(problem)
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
