"""A machine that cannot build is told why in one line, and the builder rebuilds what it must."""

import os
import platform
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest

from tools import compile_metal
from torch_metaltile._build import binaries, builder, recipe, toolchain
from torch_metaltile._native import catalogue

from ..helpers import python, run


def assert_refused(call, reason):
    with pytest.raises(ImportError, match=reason) as refusal:
        call()
    assert len(str(refusal.value).splitlines()) == 1


def write_script(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return path


@pytest.fixture
def mac(monkeypatch, tmp_path):
    """A Mac that can build, until a test changes it. A tool's answer is its status and its text."""
    mac = SimpleNamespace(
        system="Darwin", machine="arm64", release="14.0", tools=(0, tmp_path), sdk=(0, "14.0")
    )
    mac.clang = (0, "")

    def answer(command, **options):
        answers = {"xcode-select": mac.tools, "xcrun": mac.sdk, "clang++": mac.clang}
        status, text = answers[command[0].removeprefix("/usr/bin/")]
        streams = ("", f"{text}\n") if status else (f"{text}\n", "")
        return subprocess.CompletedProcess(command, status, *streams)

    monkeypatch.setattr(platform, "system", lambda: mac.system)
    monkeypatch.setattr(platform, "machine", lambda: mac.machine)
    monkeypatch.setattr(platform, "mac_ver", lambda: (mac.release, ("", "", ""), mac.machine))
    monkeypatch.setattr(subprocess, "run", answer)
    monkeypatch.setattr(shutil, "which", lambda name: name)
    monkeypatch.delenv("CXX", raising=False)
    return mac


@pytest.mark.parametrize("release", ["14.0", "15.6.1", "26.0", "10.16"])
def test_a_mac_uses_apples_compiler(mac, release):
    mac.release = release
    assert toolchain.compiler() == ["/usr/bin/clang++"]


@pytest.mark.parametrize(
    ("name", "value", "reason"),
    [
        ("system", "Windows", "not on Windows"),
        ("machine", "x86_64", "Rosetta"),
        ("release", "13.6.1", "macOS 14 or later, and this is 13.6.1"),
        ("tools", (2, "no developer directory"), "xcode-select --install"),
        ("tools", (0, "/Applications/Deleted.app"), "xcode-select --install"),
        ("sdk", (69, "\nYou have not agreed\nto the license"), "not agreed to the license"),
        ("sdk", (0, "13.3"), "macOS 14 SDK or later, not 13.3"),
        ("clang", (1, "fatal error: 'cstdint' file not found"), "<cstdint>; reinstall them"),
    ],
)
def test_an_unfit_machine(mac, name, value, reason):
    setattr(mac, name, value)
    assert_refused(toolchain.compiler, reason)


@pytest.mark.parametrize("script", ["tools/preflight.py", "setup.py"])
def test_too_old_a_python(script):
    pretend = "import runpy, setuptools, sys; sys.version_info = (3, 9, 6); sys.version = '3.9.6'"
    done = python("-c", f"{pretend}; runpy.run_path({script!r})", check=False)
    (line,) = done.stderr.splitlines()
    assert done.returncode == 1 and "needs Python 3.10 or later, and this is 3.9.6" in line


@pytest.mark.parametrize(
    ("system", "wanted"), [("Darwin", "'torch'"), ("Linux", "'torch==2.13.0'")]
)
def test_the_torch_that_setup_installs(tmp_path, monkeypatch, system, wanted):
    write_script(tmp_path / "uname", f"echo {system}")
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    for inherited in ("TORCH", "MAKEFLAGS"):
        monkeypatch.delenv(inherited, raising=False)
    assert wanted in run("make", "--dry-run", "--always-make", ".venv/installed").stdout


def test_no_compiler():
    done = python("tools/preflight.py", env={"CXX": "absent++"}, check=False)
    (line,) = done.stderr.splitlines()
    assert done.returncode == 1 and "no C++ compiler (absent++ was not found)" in line


@pytest.mark.parametrize("version", ["2.9.1", "2.10.0+cpu"])
def test_too_old_a_torch(monkeypatch, tmp_path, version):
    monkeypatch.setattr(recipe.Target, "running", lambda: recipe.Target(tmp_path, f"{version}-0"))
    monkeypatch.setattr(recipe, "source_root", lambda: tmp_path)
    monkeypatch.setenv("METALTILE_CACHE", str(tmp_path))
    assert_refused(binaries.matching_binary, f"torch 2.11 or later, and this is {version[:4]}")


def test_a_new_compiler_rebuilds_everything(tmp_path):
    """Clang refuses a precompiled header that another version wrote."""
    prelude, source, log = tmp_path / "a prelude.h", tmp_path / "a unit.cpp", tmp_path / "log"
    texts = {prelude: "constexpr int ONE = 1;\n", source: "int one() { return ONE; }\n"}
    units = [recipe.Unit("unit", source, uses_prelude=True)]
    small = recipe.Recipe(units, ["-std=c++20", "-fPIC"], ["-shared"], texts, prelude)

    def commands_run(version):
        log.write_text("")
        text = f'[ "$1" = --version ] && exec echo {version}\necho >>"{log}"\nexec "$0".real "$@"'
        write_script(tmp_path / "cxx.real", f'exec {" ".join(toolchain.compiler())} "$@"')
        compiler = write_script(tmp_path / "cxx", text)
        builder.build(small, tmp_path / "the objects", tmp_path / "small.so", [str(compiler)])
        return len(log.read_text())

    assert [commands_run(version) for version in (15, 15, 16)] == [3, 0, 3]


@pytest.mark.parametrize("terminal", [True, False])
def test_only_a_terminal_gets_a_progress_bar(monkeypatch, tmp_path, capsys, terminal):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: terminal)
    monkeypatch.setenv("TERM", "xterm")
    source = tmp_path / "unit.cpp"
    small = recipe.Recipe([recipe.Unit("unit", source)], [], ["-shared"], {source: ""})
    builder.build(small, tmp_path, tmp_path / "small.so", toolchain.compiler())
    shown = capsys.readouterr().err
    assert "100%" in shown if terminal else shown == ""


@pytest.mark.parametrize("refused", [False, True])
def test_compile_metal_reports_what_the_compiler_refuses(monkeypatch, tmp_path, capsys, refused):
    first, second = catalogue.listed()[:2]
    refuse = f"grep -q 'host_name(\"{second.name}\")' && echo bad text >&2 && exit 1; exit 0"
    write_script(tmp_path / "xcrun", refuse if refused else "cat >/dev/null")
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setattr(catalogue, "listed", lambda: [first, second])
    monkeypatch.setattr(sys, "argv", ["compile_metal"])
    assert compile_metal.main() == int(refused)
    printed = capsys.readouterr().out
    assert f"{2 if refused else 4} of 4 compiled" in printed
    assert (f"FAILED {second.name} (unaligned)\nbad text" in printed) == refused
