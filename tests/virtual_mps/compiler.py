"""usage: compiler.py CACHE SOURCE_FILE KERNEL_NAME

Compiles one kernel of an MSL text for the simulator, and prints the path of the library.
It runs as a script, without torch, once for each kernel. `compile_together` saves it the work.
"""

import contextlib
import hashlib
import os
import re
import shlex
import subprocess
import sys
import tempfile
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
        f"static void run_{name}(const sim::Thread& thread_) "
        f"{{ {instance}({', '.join(arguments)}); }}\n"
        f'extern "C" const sim::Kernel sim_{name} = '
        f"{{run_{name}, {kernel[1] or 1024}, {slots}, {written}}};\n"
    )


def as_cpp(text, names):
    """The text itself, but for the two things that macros cannot turn into C++."""
    body = INSTANTIATION.sub("", text)
    body = THREADGROUP_VARIABLE.sub(r"\1auto& \3 = sim::shared<\2\4>(__COUNTER__);", body)
    entries = "".join(entry_point(text, name) for name in names)
    return f"#include <metal_stdlib>\n#line 1\n{body}\n{entries}"


def library_of(cache, text, name):
    inputs = [text.encode(), *map(Path.read_bytes, [*sorted(INCLUDE.iterdir()), Path(__file__)])]
    return Path(cache, f"{name}-{hashlib.sha256(b''.join(inputs)).hexdigest()[:16]}.so")


def compile_together(text, libraries):
    """Compiles the kernels of these names into one library, and links it at the path of each."""
    folder = next(iter(libraries.values())).parent
    folder.mkdir(parents=True, exist_ok=True)
    compiler = shlex.split(os.environ.get("CXX", "c++"))
    with tempfile.TemporaryDirectory(dir=folder) as temporary:
        compiled, linked = Path(temporary, "kernels.o"), Path(temporary, "kernels.so")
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
        subprocess.run(command, input=as_cpp(text, libraries), text=True, check=True)
        subprocess.run(
            [*compiler, "-shared", "-nostdlib", compiled, "-o", linked, "-lm"], check=True
        )
        for library in libraries.values():
            with contextlib.suppress(FileExistsError):
                os.link(linked, library)


def main(cache, source, name):
    text = Path(source).read_text(encoding="ascii")
    library = library_of(cache, text, name)
    if not library.exists():
        compile_together(text, {name: library})
    print(library, end="")


if __name__ == "__main__":
    try:
        main(*sys.argv[1:])
    except subprocess.CalledProcessError:
        sys.exit(1)  # the compiler has said why
