"""Every way to install works outside the checkout. The tests share one cache, and one build."""

import os
import pickle
import shutil
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from filelock import FileLock

from torch_metaltile._native import catalogue

from ..helpers import ROOT, python, run
from .environments import Environment

pytestmark = pytest.mark.slow

NO_COMPILER = {"CXX": "absent++"}
OLDER_PROCESSOR = {"ATEN_CPU_CAPABILITY": "default"}


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    """A folder that all of pytest's workers see."""
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "installs"
    folder.mkdir(exist_ok=True)
    return folder


def once(path, make):
    """What `make` returns or raises, in whichever worker came first."""
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            try:
                outcome = make()
            except AssertionError as failure:
                outcome = AssertionError(str(failure))
            path.write_bytes(pickle.dumps(outcome))
    outcome = pickle.loads(path.read_bytes())
    if isinstance(outcome, AssertionError):
        raise outcome
    return outcome


@pytest.fixture(scope="module")
def sources(shared):
    """The working tree in each form that a user may install."""

    def make():
        origin, dist = shared / "origin", shared / "dist"
        listed = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard").stdout
        for name in listed.split("\0"):
            if (ROOT / name).is_file():
                (origin / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(ROOT / name, origin / name)
        settings = ("user.name=Test", "user.email=test@example.com", "commit.gpgsign=false")
        git = ["git", *(word for setting in settings for word in ("-c", setting))]
        for command in (["init"], ["add", "."], ["commit", "--message=All"]):
            run(*git, *command, cwd=origin)
        python("-m", "build", "--outdir", dist, origin, cwd=shared)
        (sdist,), (wheel,) = dist.glob("*.tar.gz"), dist.glob("*.whl")
        return {"origin": origin, "git": f"git+{origin.as_uri()}", "sdist": sdist, "wheel": wheel}

    return once(shared / "sources", make)


@pytest.fixture
def clone(sources, tmp_path):
    run("git", "clone", sources["origin"], tmp_path / "a clone")
    return tmp_path / "a clone"


@pytest.fixture(scope="module")
def first_imports(shared, sources):
    """Three processes that start at once, in a package whose binary is for another torch."""

    def make():
        env = Environment(shared / "first env", "uv", shared / "the cache")
        env.borrow("torch")
        env.install(sources["wheel"])
        other = "_C-torch2.11.0-00000000-cpython-0000000000000000-00000000.so"
        (env.packages / "torch_metaltile" / other).touch()
        with ThreadPoolExecutor(3) as pool:
            imports = list(pool.map(lambda _: env.use(), range(3)))
        return env, imports

    return once(shared / "first_imports", make)


@pytest.fixture
def cache(shared, first_imports):
    return shared / "the cache"


@pytest.fixture
def installed(first_imports):
    return first_imports[0]


@pytest.fixture(params=["pip", "uv"])
def env(request, tmp_path, cache):
    yield Environment(tmp_path / "an env", request.param, cache)
    shutil.rmtree(tmp_path / "an env")


def assert_worked(done, env, binary_folder):
    package = env.packages / "torch_metaltile"
    assert done.stdout.splitlines() == [str(package), str(binary_folder), "16"]


def assert_refused(done, reason):
    assert done.returncode == 1
    assert "torch_metaltile cannot build its extension: " in done.stderr.splitlines()[-1]
    assert reason in done.stderr.splitlines()[-1]


def test_processes_that_start_at_once_build_once(first_imports, cache):
    env, imports = first_imports
    for done in imports:
        assert_worked(done, env, cache)
    building = f"building the extension for torch {torch.__version__}"
    assert sum(building in done.stderr for done in imports) == 1
    assert sum("which is building the extension" in done.stderr for done in imports) == 2
    assert len(list(cache.glob("kernels/*/*.code"))) == 1


def test_a_later_import_is_silent_and_needs_no_compiler(installed, cache):
    done = installed.use(**NO_COMPILER)
    assert_worked(done, installed, cache)
    assert done.stderr == ""


@pytest.mark.parametrize("form", ["clone", "git", "sdist", "wheel"])
def test_an_install_keeps_the_users_torch(env, form, sources, clone, cache):
    def torch_files():
        records = env.packages.glob("torch-*.dist-info/RECORD")
        return [(path, path.stat().st_ino, path.stat().st_mtime_ns) for path in records]

    env.borrow("torch", "numpy")
    (before,) = torch_files()
    env.install(clone if form == "clone" else sources[form])
    assert torch_files() == [before]
    assert_worked(env.use(), env, cache)


def test_an_install_brings_torch(env, clone, cache, tmp_path):
    # The tests' own version, which is likely to be at hand and which the cache has a binary for.
    pin = tmp_path / "constraints.txt"
    pin.write_text(f"torch=={torch.__version__.partition('+')[0]}\n")
    variables = {"PIP_CONSTRAINT": pin, "UV_CONSTRAINT": pin, "PIP_COMPILE": "no"}
    if links := os.environ.get("PIP_FIND_LINKS"):
        variables["UV_FIND_LINKS"] = ",".join(links.split())
    env.install(clone, env=variables)
    assert_worked(env.use(), env, cache)


@pytest.fixture
def warm_cache(cache, tmp_path):
    """With the binary, and with the kernels that the other tests have compiled."""
    warm = tmp_path / "warm"
    warm.mkdir()
    shutil.copy(next(cache.glob("*.so")), warm)
    catalogue.root.mkdir(parents=True, exist_ok=True)
    (warm / "kernels").symlink_to(catalogue.root)
    return warm


def test_without_isolation_the_wheel_needs_no_compiler(env, clone, warm_cache, tmp_path):
    env.borrow("torch", "numpy", "setuptools")
    env.install("--no-build-isolation", clone, env={"METALTILE_CACHE": warm_cache})
    for processor in ({}, OLDER_PROCESSOR):
        done = env.use(METALTILE_CACHE=tmp_path / "empty", **NO_COMPILER, **processor)
        assert_worked(done, env, env.packages / "torch_metaltile")


def test_after_the_build_command_no_compiler_is_needed(installed, warm_cache):
    def command(*words, **variables):
        variables["METALTILE_CACHE"] = warm_cache
        return installed.run(installed.python, "-Im", "torch_metaltile", *words, env=variables)

    command("build")
    command("build", **NO_COMPILER)
    command("check", "--device=cpu", "--op=moe", **NO_COMPILER, **OLDER_PROCESSOR)


def test_the_wheel_holds_the_package_and_its_sources_alone(sources):
    with zipfile.ZipFile(sources["wheel"]) as wheel:
        names = {name for name in wheel.namelist() if ".dist-info/" not in name}
    tracked = run("git", "ls-files", "torch_metaltile", "csrc", "metal", cwd=sources["origin"])
    assert {n.removeprefix("torch_metaltile/_sources/") for n in names} == {*tracked.stdout.split()}
    assert sources["wheel"].name.endswith("-py3-none-any.whl")


def test_another_torch_does_not_load_the_binary(installed):
    script = "import torch; torch.__version__ = '2.99.0'; import torch_metaltile"
    done = installed.run(installed.python, "-I", "-c", script, env=NO_COMPILER, check=False)
    assert_refused(done, "no C++ compiler")


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[:100_000], lambda data: data[:4096].ljust(len(data))],
    ids=["empty", "cut short", "overwritten"],
)
def test_a_damaged_binary_is_built_again(installed, cache, tmp_path, damage):
    (binary,) = cache.glob("*.so")
    (tmp_path / binary.name).write_bytes(damage(binary.read_bytes()))
    # In place of a second real build, a compiler whose every output is the sound binary.
    compiler = tmp_path / "cxx"
    compiler.write_text(
        '#!/bin/sh\nfor last; do :; done\n[ "$1" = --version ] || cp "$SOUND" "$last"\n'
    )
    compiler.chmod(0o755)
    shutil.copytree(cache / "kernels", tmp_path / "kernels")
    forgotten = tmp_path / "_C-torch2.11.0-00000000-cpython-0000000000000000-00000000.so"
    forgotten.touch()
    os.utime(forgotten, (0, 0))
    done = installed.use(METALTILE_CACHE=tmp_path, CXX=compiler, SOUND=binary)
    assert_worked(done, installed, tmp_path)
    assert "building the extension" in done.stderr and not forgotten.exists()


def test_a_cache_that_cannot_be_written(installed, tmp_path):
    (tmp_path / "file").touch()  # permissions would not stop root
    done = installed.use(METALTILE_CACHE=tmp_path / "file" / "cache", check=False)
    assert_refused(done, "METALTILE_CACHE can name a folder")
