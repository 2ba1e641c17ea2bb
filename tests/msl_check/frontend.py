"""Parses a shader with libclang, and puts what clang says into Metal's words."""

import ctypes
import re
from collections.abc import Iterator
from pathlib import Path

from clang import cindex
from clang.cindex import Diagnostic, SourceLocation, TranslationUnit

from . import dialect

Finding = tuple[SourceLocation, str]

INCLUDE = Path(__file__).resolve().parent / "include"
SHADER = "shader.metal"
HEADERS = ["stdlib", "array", "atomic", "common", "compute", "geometric", "integer", "limits"]
HEADERS += ["math", "matrix", "pack", "relational", "simdgroup", "simdgroup_matrix", "type_traits"]
FLAGS = [
    "--target=spir64",
    "-xclcpp",
    "-cl-std=clc++1.0",
    "-cl-no-stdinc",
    "-Xclang",
    "-cl-ext=-all,+cl_khr_fp16,+__cl_clang_bitfields,+__cl_clang_function_pointers",
    "-nostdinc",
    f"-isystem{INCLUDE}",
    "-includelanguage.h",
    "-ferror-limit=0",
    "-ftemplate-backtrace-limit=0",
    "-fno-spell-checking",
    "-fno-elide-type",
    "-Werror=pre-c++17-compat",
    "-Werror=unknown-attributes",
    "-Werror=missing-declarations",
]

UNSUFFIXED = "double precision constant"
# C++17 by the letter, but common in shaders that Apple's compiler builds.
TOLERATED = re.compile(r"hexadecimal floating literals|'static_assert' with no message")
WORDING = {
    rf"{UNSUFFIXED}.*": "a literal without a suffix is a double off Metal: write 0.5f for 0.5",
    r"use of type '(.*?)' requires cl_khr_fp64.*": "Metal has no double",
    r"'(.*)' file not found": r"cannot include '\1': Metal gets one text, and no C++ library",
    r"static assertion failed(?: due to requirement '.*')?: ": "",
    r"'annotate' attribute cannot be applied to types": "an attribute goes before the function",
    r"(non-kernel function|function scope) variable cannot be declared in .*": (
        "a local variable cannot be device or constant"
    ),
    r".* must reside in global or constant address space": "a variable here must be constant",
    r"incompatible with C\+\+ standards before C\+\+17": "not C++14",
    r"(C\+\+ for )?OpenCL( version [\d.]+)?": "Metal",
    r"const __global|__global": "constant",
    r"__local": "device",
    r"__attribute__\(\(address_space\(9\)\)\)": "threadgroup",
    r"(?<=[*&])(const )?__private|__generic |__msl::|__msl_name_": "",
    r"__private": "thread",
}


def parse(text: str) -> TranslationUnit:
    """The syntax tree. Its top level lists each instantiated function too."""
    files = [(SHADER, dialect.translated(text))]
    files += [(str(INCLUDE / f"metal_{name}"), '#include "library.h"\n') for name in HEADERS]
    macros = [f"-D{name}={value}" for name, value in dialect.macros(text).items()]
    # With this, libclang lists what the parser handed over, rather than what the file declares.
    index = cindex.Index.create(excludeDecls=True)
    return index.parse(SHADER, FLAGS + macros, files)


def errors(unit: TranslationUnit) -> Iterator[Finding]:
    """Clang's errors. One inside the library is laid at the shader's line that led to it."""
    for diagnostic in unit.diagnostics:
        message = diagnostic.spelling
        refused = diagnostic.severity >= Diagnostic.Error or message.startswith(UNSUFFIXED)
        if not refused or TOLERATED.search(message):
            continue
        notes = (note for note in diagnostic.children if "included from" not in note.spelling)
        places = [diagnostic.location, *(note.location for note in notes)]
        for pattern, replacement in WORDING.items():
            message = re.sub(pattern, replacement, message)
        yield next(filter(in_shader, places), places[0]), message


def in_shader(location: SourceLocation) -> bool:
    return location.file is not None and location.file.name == SHADER


def presumed(location: SourceLocation) -> tuple[str, int]:
    """The file and line, as #line directives have them."""
    file, line = cindex._CXString(), ctypes.c_uint()
    cindex.conf.lib.clang_getPresumedLocation(
        location, ctypes.byref(file), ctypes.byref(line), None
    )
    return cindex._CXString.from_result(file), line.value
