"""Says in one line why this machine cannot build the project. Runs on any Python 3."""

import os
import runpy
import sys

ROOT = os.path.dirname(os.path.dirname(os.path.abspath(__file__)))

if sys.version_info < (3, 10):  # noqa: UP036
    sys.exit(
        "torch-metaltile needs Python 3.10 or later, and this is "
        + sys.version.split()[0]
        + "; install a newer one, and name it as in `make demo PYTHON=python3.12`"
    )
try:
    if "--build" in sys.argv:
        import torch_metaltile  # noqa: F401
    else:
        runpy.run_path(os.path.join(ROOT, "torch_metaltile", "_build", "toolchain.py"))[
            "extension_compiler"
        ]()
except ImportError as error:
    sys.exit(str(error))
