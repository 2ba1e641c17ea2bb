"""usage: compiler.py CACHE SOURCE_FILE KERNEL_NAME

Compiles one kernel of an MSL text for the simulator, and prints the path of the library.
It runs as a script, without torch, once for each kernel.
"""

import hashlib
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

INCLUDE = Path(__file__).resolve().parent / "include"
# The sanitizers' calls before each access go to the simulator, not to their own libraries.
INSTRUMENT = ["-fsanitize=thread,alignment", "--param=tsan-instrument-func-entry-exit=0"]
FLAGS = ["-std=c++17", "-Og", "-fPIC", "-march=native", "-fsingle-precision-constant", "-w"]

INSTANTIATION = re.compile(r'^template \[\[host_name\("(\w+)"\)\]\].*? (\w+<[^()]*>);$', re.M)
THREADGROUP_VARIABLE = re.compile(r"^( *)threadgroup ([^*&(=;\n]+?) (\w+)((?:\[.*\])*);", re.M)
PARAMETER = re.compile(r"([*&]?)\s*\w+\s*\[\[(\w+)(?:\((\d+)\))?\]\]")
LIMIT = r"(?:\[\[max_total_threads_per_threadgroup\(([^\]]+)\)\]\]\s*)?"


def entry_point(text, name):
    """Binds each parameter as its attribute says."""
    instance = dict(INSTANTIATION.findall(text)).get(name, name)
    function = re.escape(instance.partition("<")[0])
    kernel = re.search(rf"{LIMIT}kernel void\s+{function}\(([^{{]*)\)\s*{{", text)
    if not kernel:
        sys.exit(f"the source has no kernel called {name}")
    arguments, slots, written = [], 0, 0
    for declaration in re.findall(r".*?\]\]", kernel[2], re.S):
        mark, attribute, slot = PARAMETER.search(declaration).groups()
        if attribute != "buffer":
            arguments.append(f"sim::Position{{thread_.{attribute}}}")
            continue
        arguments.append(f"sim::{'Pointer' if mark == '*' else 'Reference'}{{{slot}}}")
        slots |= 1 << int(slot)
        written |= (not re.search(r"\bconst(ant)?\b", declaration)) << int(slot)
    return (
        f"static void run(const sim::Thread& thread_) {{ {instance}({', '.join(arguments)}); }}\n"
        'extern "C" const sim::Kernel sim_kernel = '
        f"{{run, {kernel[1] or 1024}, {slots}, {written}}};\n"
    )


def as_cpp(text, name):
    """The text itself, but for the two things that macros cannot turn into C++."""
    body = INSTANTIATION.sub("", text)
    body = THREADGROUP_VARIABLE.sub(r"\1auto& \3 = sim::shared<\2\4>(__COUNTER__);", body)
    return f"#include <metal_stdlib>\n#line 1\n{body}\n{entry_point(text, name)}"


def main(cache, source, name):
    code = as_cpp(Path(source).read_text(encoding="ascii"), name)
    inputs = [
        code.encode(),
        *(path.read_bytes() for path in [*sorted(INCLUDE.iterdir()), Path(__file__)]),
    ]
    library = Path(cache, f"{name}-{hashlib.sha256(b''.join(inputs)).hexdigest()[:16]}.so")
    if not library.exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        compiled, linked = (library.with_suffix(f".{os.getpid()}.{end}") for end in ("o", "so"))
        compiler = shlex.split(os.environ.get("CXX", "c++"))
        command = [
            *compiler,
            *FLAGS,
            *INSTRUMENT,
            f"-I{INCLUDE}",
            "-xc++",
            "-",
            "-c",
            "-o",
            compiled,
        ]
        if subprocess.run(command, input=code, text=True, check=False).returncode:
            sys.exit(1)
        subprocess.run(
            [*compiler, "-shared", "-nostdlib", compiled, "-o", linked, "-lm"], check=True
        )
        compiled.unlink()
        linked.replace(library)
    print(library, end="")


if __name__ == "__main__":
    main(*sys.argv[1:])
