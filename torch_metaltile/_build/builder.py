"""Builds the extension's `Recipe` with ninja, which recompiles only what changed."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path

from . import toolchain
from .files import replacing
from .recipe import Recipe

RULES = """\
rule compile
  command = $cxx $flags $own -MD -MF $out.d -c $in -o $out
  depfile = $out.d
  deps = gcc
  description = $name
rule link
  command = $cxx $in $link -o $out
  description = link
"""


def _path(path: Path | str) -> str:
    return str(path).replace("$", "$$").replace(" ", "$ ").replace(":", "$:")


def _words(words: Sequence[str]) -> str:
    return shlex.join(words).replace("$", "$$")


def _write_if_changed(path: Path, text: str) -> None:
    if not path.exists() or path.read_text(encoding="utf-8") != text:
        path.write_text(text, encoding="utf-8")


def _ninja_file(recipe: Recipe, compiler: Sequence[str], version: str) -> str:
    lines = [
        f"cxx = {_words(compiler)}",
        f"flags = {_words(recipe.flags)}",
        f"link = {_words(recipe.link_flags)}",
        RULES,
    ]
    if recipe.prelude:
        # Both GCC and Clang take prelude.h.gch for prelude.h, if it is there.
        # Without the flag, Clang refuses the .gch once a header's modification time has gone back,
        # which ninja does not notice.
        own = "-x c++-header" + (" -Xclang -fno-pch-timestamp" if "clang" in version else "")
        lines.append("build prelude.h.gch: compile prelude.h | compiler.txt")
        lines += [f"  own = {own}", "  name = headers"]
    for unit in recipe.units:
        precompiled = recipe.prelude and unit.uses_prelude
        flags = [*unit.flags, *(["-include", "prelude.h"] if precompiled else [])]
        needs = "prelude.h.gch" if precompiled else "compiler.txt"
        lines.append(f"build {_path(unit.name)}.o: compile {_path(unit.source)} | {needs}")
        lines += [f"  own = {_words(flags)}", f"  name = {_path(unit.name)}"]
    objects = " ".join(f"{_path(unit.name)}.o" for unit in recipe.units)
    return "\n".join([*lines, f"build library.so: link {objects}", ""])


def _with_progress_bar(lines: Iterable[str]) -> str:
    """Ninja's output. Meanwhile a terminal shows how many of the steps have finished."""
    if sys.stderr is None or not sys.stderr.isatty():
        return "".join(lines)
    # Imported late, since setup.py may run where rich is not installed.
    from rich.console import Console
    from rich.progress import Progress, TimeElapsedColumn

    log = ""
    columns = *Progress.get_default_columns()[:3], TimeElapsedColumn()
    with Progress(*columns, console=Console(stderr=True), transient=True) as progress:
        task = progress.add_task("compiling", total=None)
        for line in lines:
            log += line
            if steps := re.match(r"\[(\d+)/(\d+)\] ", line):
                progress.update(task, completed=int(steps[1]), total=int(steps[2]))
    return log


def build(recipe: Recipe, folder: Path, binary: Path, compiler: Sequence[str]) -> None:
    """Builds in `folder`. The binary appears whole or not at all."""
    folder.mkdir(parents=True, exist_ok=True)
    for path, text in recipe.generated.items():
        _write_if_changed(path, text)
    if recipe.prelude:
        _write_if_changed(folder / "prelude.h", f'#include "{recipe.prelude}"\n')
    # Every object depends on compiler.txt: an update of Xcode changes the compiler but not its
    # path.
    version = toolchain.version(compiler, folder)
    _write_if_changed(folder / "compiler.txt", version)
    _write_if_changed(folder / "build.ninja", _ninja_file(recipe, compiler, version))

    with subprocess.Popen(
        [toolchain.ninja(), f"-j{toolchain.jobs()}"],
        cwd=folder,
        env=os.environ | {"NINJA_STATUS": "[%f/%t] "},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        errors="replace",
    ) as ninja:
        try:
            log = _with_progress_bar(ninja.stdout or ())
        except BaseException:
            ninja.terminate()
            raise
    if ninja.returncode != 0:
        raise toolchain.BuildError(
            f"{compiler[0]} failed\n{log[max(log.find('FAILED'), 0) :][:8000]}"
        )
    with replacing(binary) as partial:
        shutil.copy(folder / "library.so", partial)
