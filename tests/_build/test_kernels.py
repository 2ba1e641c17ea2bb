"""Kernels at run time: their lists, their first use, and the cache that keeps them."""

import ctypes
import os
import platform
import shlex
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from torch_metaltile._build import binaries, cache, cpu, recipe, toolchain
from torch_metaltile._build.catalogue import Catalogue
from torch_metaltile._build.kernels import Source
from torch_metaltile._native import CompilerError, catalogue

from ..helpers import ROOT, python

TEXT = """#include "target.h"
template <typename T, int N>
[[max_total_threads_per_threadgroup(32)]] kernel void add(
    device T* y [[buffer(0)]], constant int& p [[buffer(1)]]) {
  *y = p + N;
}
// variants: add<T, N> for T in float; N in 1 2 3
"""
# The one with the shortest headers.
NARROWEST = next(iter(cpu.INSTRUCTION_SETS[platform.machine()]))


def source(text=TEXT):
    return Source("add.metal", text, catalogue.sources[0].headers)


def result(root, text=TEXT, n="1"):
    """10 + n, as a new process with this cache would compute it."""
    fresh = Catalogue([source(text)], root, NARROWEST)
    address = fresh.cpu_entry(fresh.variant("add", ("float", n)))
    entry = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)
    y = ctypes.c_float()
    entry(address)(ctypes.byref(ctypes.pointer(y)), ctypes.byref(ctypes.c_int(10)), 0, 1)
    return y.value


@pytest.fixture
def root(tmp_path):
    return tmp_path / "the cache"


@pytest.fixture
def compiler(tmp_path, monkeypatch):
    """Puts a script before the compiler. Calling it sets the script; `runs()` counts the runs."""
    real, log, script = shlex.join(toolchain.compiler()), tmp_path / "log", tmp_path / "cxx"

    def before(commands=""):
        # A Mac's toolchain is first asked whether it finds its headers.
        probe = 'case "$*" in *-fsyntax-only*) exit; esac'
        script.write_text(f'#!/bin/sh\n{probe}\necho >>"{log}"\n{commands}\nexec {real} "$@"\n')
        script.chmod(0o755)

    before.runs = lambda: len(log.read_text())
    log.touch()
    before()
    monkeypatch.setenv("CXX", shlex.quote(str(script)))
    return before


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("// variants:", "// varaints:", "7: a list must read"),
        ("// variants:", "//variants:", "7: a list must read"),
        ("> for", "> fro", "7: a list must read"),
        ("N in", "N on", "7: a list must read"),
        (": add<", ": ad<", "7: ad is no kernel"),
        ("<T, N> for T in float; N in 1 2 3", "<T> for T in float", "7: add takes .* T, N"),
        ("in float", "in flaots", "7: 'flaots' is defined nowhere"),
        ("N in", "M in", "7: the variable M is not used"),
        ("// variants: add<T, N>", "// All of them", " no `// variants:` line lists add"),
    ],
)
def test_a_misspelt_list_is_an_error(old, new, reason):
    with pytest.raises(ValueError, match=f"^add.metal:{reason}"):
        list(source(TEXT.replace(old, new)).variants)


@pytest.mark.parametrize("function", ["Absent", "Exp, float, float>(); //", ""])
def test_a_template_argument_is_only_ever_a_name(function):
    with pytest.raises(RuntimeError, match=r"has no kernel map_backward.* is defined nowhere"):
        torch.ops.metaltile.unary_backward(torch.ones(2), torch.ones(2), function)


def test_a_kernel_compiles_once_and_then_needs_no_compiler(root, compiler, monkeypatch):
    assert (result(root), result(root), compiler.runs()) == (11, 11, 1)
    assert result(root, n="7") == 17  # which is not listed
    assert result(root, TEXT.replace("p + N", "p - N")) == 9
    monkeypatch.setenv("CXX", "absent++")
    assert result(root) == 11
    with pytest.raises(CompilerError, match=r"add_float_2: no C\+\+ compiler \(absent"):
        result(root, n="2")


def test_an_error_names_its_own_line(root):
    with pytest.raises(CompilerError, match=r"add\.metal:5:.*absent"):
        result(root, TEXT.replace("p + N", "absent"))


@pytest.mark.parametrize("jobs", [1, 2])
def test_several_compile_together_and_in_parallel(root, compiler, monkeypatch, tmp_path, jobs):
    monkeypatch.setenv("MAX_JOBS", str(jobs))
    all_started = f'[ $(wc -l <"{tmp_path}/log") -ge {jobs} ]'
    compiler(
        f"for i in $(seq 100); do {all_started} && break; sleep 0.1; done; {all_started} || exit"
    )
    cpu.CpuCompiler(root, NARROWEST).prepare(source().variants)
    assert ([result(root, n=n) for n in "123"], compiler.runs()) == ([11, 12, 13], jobs)


def test_callers_that_come_together_compile_once_and_say_why_they_wait(root, compiler, capsys):
    compiler("sleep 1.5")
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(result, [root] * 3)) == [11] * 3
    said = capsys.readouterr().err
    assert (compiler.runs(), said.count("compiling add_float_1")) == (1, 1) and "waiting" in said


@pytest.mark.parametrize(
    "damage",
    [lambda data: b"", lambda data: data[:-9], lambda data: b"\0\xff" + data[2:]],
    ids=["empty", "cut short", "overwritten"],
)
@pytest.mark.parametrize("files", ["*.code", "?" * 32], ids=["code", "name"])
def test_a_damaged_entry_is_compiled_again(root, compiler, files, damage):
    cpu.CpuCompiler(root, NARROWEST).prepare(source().variants[:1])
    [file] = root.glob(f"*/{files}")
    file.write_bytes(damage(file.read_bytes()))
    assert (result(root), result(root), compiler.runs()) == (11, 11, 2)


def test_intact_code_that_does_not_load_is_compiled_again(root, compiler):
    foreign = 'for last; do :; done; echo "for another system" >"$last"; exit'
    compiler(foreign)
    with pytest.raises(CompilerError, match=r"its code does not load: .*\.so"):
        result(root)
    compiler()
    runs = compiler.runs()
    assert (result(root), result(root), compiler.runs()) == (11, 11, runs + 1)


def test_options_in_cxx_reach_no_other_machine(root, compiler, monkeypatch):
    text = TEXT.replace("  *y = p + N;", "#ifndef __FAST_MATH__\n  *y = p + N;\n#endif")
    plain, name = os.environ["CXX"], recipe.binary_name(ROOT, recipe.Target.running())
    monkeypatch.setenv("CXX", f"{plain} -ffast-math -mtune=generic")
    assert result(root, text) == 11 and recipe.binary_name(ROOT, recipe.Target.running()) != name
    monkeypatch.setenv("CXX", plain)
    assert (result(root, text), compiler.runs()) == (11, 2)


def test_processes_that_come_together_compile_once(root, compiler):
    compiler("sleep 1.5")
    script = "import torch, torch_metaltile as mt; assert mt.neg(torch.ones(1)).item() == -1"
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda _: python("-c", script, env={"METALTILE_CACHE": root}), range(3)))
    assert compiler.runs() == 1


def test_a_slow_compile_for_metal_says_so(capsys):
    catalogue.wait_for_mps(source().variants[0], lambda: time.sleep(1.5))
    assert "compiling add_float_1 for Metal" in capsys.readouterr().err


def test_an_interrupted_compile_leaves_nothing(root, compiler):
    compiler('for last; do :; done; echo half >"$last"; kill -KILL $$')
    with pytest.raises(CompilerError, match="failed"):
        result(root)
    compiler()
    assert not list(root.glob("*/*.code")) and result(root) == 11


def test_a_cache_that_cannot_be_written(root, capsys):
    root.touch()  # permissions would not stop the superuser
    assert result(root / "below") == 11
    assert "cannot keep kernels" in capsys.readouterr().err
    with pytest.raises(CompilerError, match="METALTILE_CACHE can name a folder"):
        cpu.build_all(source().variants, root / "below")


def test_a_full_cache(root, compiler, monkeypatch):
    def full(path, text):
        path.touch()
        raise OSError("No space left on device")

    write = type(root).write_text
    monkeypatch.setattr(
        type(root),
        "write_text",
        lambda path, text, **rest: (full if root in path.parents else write)(path, text),
    )
    assert (result(root), compiler.runs()) == (11, 1) and not list(root.glob("*/.*"))


def test_each_instruction_set_has_its_own_code(root):
    variants = source(TEXT.replace("p + N", "REAL_WIDTH")).variants
    names = cpu.build_all(variants, root)
    assert len({cpu.CpuCompiler(root, name).find(variants[0])[1] for name in names}) == len(names)


def test_old_builds_go(root):
    def shelf(kind, key, days):
        made = cache.Shelf.under(root, kind, str(key))
        made.store(["entry"], b"code")
        os.utime(made.folder, (0, time.time() - days * 24 * 3600))
        return made

    edits = [shelf("edited", i, 20 - i) for i in range(cache.KEPT_OF_A_KIND)]
    other, only = shelf("other", 0, 80), shelf("for another processor", 0, 100)
    forgotten = shelf("other", 1, 100)
    (root / "a user's file").touch()
    os.utime(root / "a user's file", (0, 0))
    assert edits[0].find("entry")  # which counts as a use
    shelf("edited", "again", 0)
    assert [each for each in (*edits, other, only, forgotten) if not each.folder.exists()] == [
        edits[1],
        forgotten,
    ]
    assert (root / "a user's file").exists()


def test_old_extensions_go(tmp_path):
    count = cache.KEPT_OF_A_KIND
    old = [tmp_path / f"_C-torch2.{i}-x-{'0' * 16}-{'0' * 8}.so" for i in range(count + 1)]
    for age, path in enumerate(old):
        path.touch()
        os.utime(path, (0, time.time() - age))
    cache.prune(tmp_path, binaries.BINARY_NAME)
    assert [path.exists() for path in old] == [True] * count + [False]


def test_the_extension_does_not_depend_on_the_kernels(tmp_path):
    def name_after_editing(file):
        with (tmp_path / file).open("a") as text:
            text.write("\n")
        return recipe.binary_name(tmp_path, recipe.Target.running())

    for folder in recipe.SOURCE_FOLDERS:
        shutil.copytree(ROOT / folder, tmp_path / folder)
    same = {name_after_editing(f"metal/{file}") for file in ("norm.metal", "lib/pack.h")}
    assert same == {recipe.binary_name(ROOT, recipe.Target.running())}
    shared = [name_after_editing(f"metal/lib/{file}") for file in ("layout.h", "params/loss.h")]
    assert len({*same, *shared}) == 3


FIRST_USES = """
import os, torch, torch_metaltile as mt
from concurrent.futures import ThreadPoolExecutor
from torch_metaltile._native import CompilerError, catalogue

def refused(call):
    try:
        call()
    except CompilerError as error:
        return "no C++ compiler" in str(error)

x = torch.ones(4, requires_grad=True)
with ThreadPoolExecutor(4) as pool:
    y, *others = pool.map(mt.neg, [x] * 4)
assert all(other.tolist() == [-1] * 4 for other in others)

compiler, os.environ["CXX"] = os.environ["CXX"], "absent++"
assert refused(lambda: mt.exp(x)) and refused(lambda: torch.ops.metaltile.exp(x))
assert refused(y.sum().backward)

os.environ["CXX"], os.environ["MAX_JOBS"] = compiler, "1"
catalogue.prepare_cpu_for([lambda: mt.exp(x), lambda: 1 / 0, lambda: mt.square(x).sum().backward()])
os.environ["CXX"] = "absent++"
assert torch.allclose(mt.exp(x), x.exp())
assert torch.autograd.grad(mt.square(x).sum(), x)[0].tolist() == [2] * 4
"""


def test_first_uses_inside_ops(root, compiler):
    python("-c", FIRST_USES, env={"METALTILE_CACHE": root})
    assert compiler.runs() == 2


UNDER_DYNAMO = """
import torch, torch_metaltile as mt
from torch._dynamo.eval_frame import set_eval_frame
frames, x, neg = [], torch.ones(2), torch.ops.metaltile.neg.default._op

def hook(frame, *_):
    frames.append(frame.f_code.co_filename)
    raise AssertionError(frames)

set_eval_frame(hook)
y = neg(x)
assert set_eval_frame(None) is hook and y.tolist() == [-1, -1]
"""


def test_dynamo_is_not_shown_a_first_use():
    python("-c", UNDER_DYNAMO)
