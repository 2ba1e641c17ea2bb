"""Packages the sources, and compiles them if torch can be imported.

The extension works only with the torch that it was built against. An isolated build, which pip and
uv make by default, cannot see the user's torch, so its wheel carries the sources alone and the
first import compiles them. With `--no-build-isolation` the wheel holds the binary too, and
every CPU kernel, so that it needs no compiler.
"""

import importlib
import importlib.util
import shutil
import sys
import types
from pathlib import Path

from setuptools import Distribution, setup
from setuptools.command.build_ext import build_ext
from setuptools.command.build_py import build_py

# pip reads `requires-python` only after it has run this file, and a Mac comes with Python 3.9.
if sys.version_info < (3, 10):  # noqa: UP036
    sys.exit("torch-metaltile needs Python 3.10 or later, and this is " + sys.version.split()[0])

ROOT = Path(__file__).resolve().parent
HAS_TORCH = importlib.util.find_spec("torch") is not None

# `_build` is imported as a package of its own: importing torch_metaltile would load the extension.
sys.modules["_build"] = types.ModuleType("_build")
sys.modules["_build"].__path__ = [str(ROOT / "torch_metaltile" / "_build")]
recipe = importlib.import_module("_build.recipe")
binaries, cache, catalogue, cpu, toolchain = (
    importlib.import_module(f"_build.{name}")
    for name in ("binaries", "cache", "catalogue", "cpu", "toolchain")
)


class CarrySources(build_py):
    def run(self) -> None:
        package = Path(self.build_lib, "torch_metaltile")
        # Files left by an earlier build would end up in the wheel.
        if package.resolve() != recipe.PACKAGE:
            shutil.rmtree(package, ignore_errors=True)
        super().run()
        for source in () if self.editable_mode else recipe.source_files(ROOT):
            copy = package / "_sources" / source.relative_to(ROOT)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(source, copy)


class Compile(build_ext):
    def run(self) -> None:
        package = Path(self.build_lib, "torch_metaltile")
        try:
            binary = binaries.matching_binary()
            if self.editable_mode:
                return
            shutil.copy(binary, package)
            variants = [
                v for source in catalogue.sources_in(ROOT / "metal") for v in source.variants
            ]
            cpu.build_all(variants, cache.cache_folder() / "kernels", package / cpu.PREBUILT.name)
        except (toolchain.BuildError, toolchain.CompilerError) as error:
            raise SystemExit(str(error)) from None


class BinaryIfPossible(Distribution):
    def has_ext_modules(self) -> bool:
        return HAS_TORCH


# A universal2 Python would label the wheel as fit for Intel Macs too.
MAC_WHEEL = {"bdist_wheel": {"plat_name": "macosx_14_0_arm64"}}

setup(
    distclass=BinaryIfPossible,
    cmdclass={"build_py": CarrySources, "build_ext": Compile},
    options=MAC_WHEEL if HAS_TORCH and sys.platform == "darwin" else {},
)
