"""Virtual environments as users have them, for the tests of installs."""

import importlib
import importlib.metadata
import os
import shutil
import sysconfig
import venv
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from subprocess import CompletedProcess

from packaging.requirements import Requirement

from ..helpers import run

# Prints the package's folder, the binary's folder and the sum of a norm of sixteen elements.
USE = """
import os, torch, torch_metaltile as mt
print(os.path.dirname(mt.__file__), os.path.dirname(mt._native.extension.__file__), sep="\\n")
print(round(mt.rms_norm(torch.full((2, 8), 3.0), torch.ones(8)).sum().item()))
"""


def _with_dependencies(names: Iterable[str]) -> Iterator[importlib.metadata.Distribution]:
    waiting, seen = [Requirement(name) for name in names], set()
    while waiting:
        wanted = waiting.pop()
        if str(wanted) not in seen:
            seen.add(str(wanted))
            distribution = importlib.metadata.distribution(wanted.name)
            yield distribution
            for needed in map(Requirement, distribution.requires or ()):
                extras = ({"extra": extra} for extra in ("", *wanted.extras))
                if not needed.marker or any(map(needed.marker.evaluate, extras)):
                    waiting.append(needed)


def _link(source: Path, copy: Path) -> None:
    """Never a symbolic link, through which an uninstall would reach the original."""
    copy.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(source, copy)
    except OSError:
        shutil.copy2(source, copy)


class Environment:
    def __init__(self, folder: Path, installer: str, cache: Path) -> None:
        venv.create(folder, symlinks=True, with_pip=installer == "pip")
        self.folder, self.installer = folder, installer
        self.python = folder / "bin" / "python"
        self.packages = Path(sysconfig.get_path("purelib", "posix_prefix", {"base": str(folder)}))
        self.variables = {"METALTILE_CACHE": cache, "VIRTUAL_ENV": folder, "UV_PYTHON": self.python}

    def borrow(self, *names: str) -> None:
        """Puts the tests' own copies of these packages here, which is quicker than installing."""
        for distribution in _with_dependencies(names):
            # Some Pythons give each environment a setuptools.
            for present in self.packages.glob(f"{distribution.name}-*.dist-info"):
                for file in importlib.metadata.Distribution.at(present).files or ():
                    Path(file.locate()).unlink(missing_ok=True)
                shutil.rmtree(present)
            for file in distribution.files or ():
                source, copy = Path(file.locate()), self.packages / file
                if file.parts[0] != ".." and source.exists() and not copy.exists():
                    _link(source, copy)

    def run(
        self, *command: object, env: Mapping[str, object] | None = None, check: bool = True
    ) -> CompletedProcess[str]:
        return run(*command, env={**self.variables, **(env or {})}, cwd=self.folder, check=check)

    def install(self, *arguments: object, env: Mapping[str, object] | None = None) -> None:
        # Not `python -m uv`, which would install into the tests' own environment.
        tool = (
            [self.python, "-m", "pip"]
            if self.installer == "pip"
            else [importlib.import_module("uv").find_uv_bin(), "pip"]
        )
        self.run(*tool, "install", *arguments, env=env)

    def use(self, check: bool = True, **variables: object) -> CompletedProcess[str]:
        """Imports the package in a new process, and runs an op."""
        return self.run(self.python, "-I", "-c", USE, env=variables, check=check)
