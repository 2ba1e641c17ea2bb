"""Writes the C++ that embeds the kernels' text and gives each variant its entry points."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from .kernels import Variant, flattened, variants_of

INSTRUCTION_SETS = ("baseline", "avx2", "avx512")  # in the order of csrc/backends/variant.h

# CUDA wants __shared__ on a threadgroup variable, and nothing on a pointer to one.
THREADGROUP_ARRAY = re.compile(r"^( *)threadgroup (?=[\w:<>]+ \w+\[)", re.MULTILINE)


def _call(variant: Variant, buffer: str, positions: Mapping[str, str]) -> str:
    struct = variant.kernel.bound[-1]
    arguments = [
        "params" if p is struct
        else positions[p.attribute] if p.slot is None
        else f"Buffer{{{buffer.format(p.slot)}}}"
        for p in variant.kernel.parameters
    ]
    return f"{variant.instance}({', '.join(arguments)});"


def mps_entry(variant: Variant) -> str:
    instance = variant.instance
    return f'template [[host_name("{variant.name}")]] kernel decltype({instance}) {instance};\n'


def cuda_entry(variant: Variant) -> str:
    *buffers, struct = variant.kernel.bound
    positions = {
        "threadgroup_position_in_grid": "blockIdx.x",
        "thread_index_in_threadgroup": "threadIdx.x",
    }
    parameters = "".join(f"void* b{buffer.slot}, " for buffer in buffers)
    return (
        f'extern "C" __global__ void __launch_bounds__({variant.kernel.max_threads})\n'
        f"{variant.name}({parameters}const __grid_constant__ {struct.element} params) {{\n"
        f"  {_call(variant, 'b{}', positions)}\n}}\n"
    )


def cpu_entry(variant: Variant) -> str:
    struct = variant.kernel.bound[-1].element
    positions = {"threadgroup_position_in_grid": "group", "thread_index_in_threadgroup": "0"}
    # The copy of the parameters tells the compiler that no store can change them.
    return (
        f"void {variant.name}(void* const* buffers, const void* given, uint group, uint end) {{\n"
        f"  const {struct} params = *static_cast<const {struct}*>(given);\n"
        f"  for (; group < end; ++group) {_call(variant, 'buffers[{}]', positions)}\n}}\n"
    )


def cpu_source(path: Path, variants: Sequence[Variant], instruction_set: str) -> str:
    """One family's kernels, to be compiled for one instruction set."""
    entries = "".join(map(cpu_entry, variants))
    names = ",\n".join(variant.name for variant in variants)
    return (
        '#include "backends/variant.h"\n#include "target.h"\n'
        f'namespace {{\n#include "{path.name}"\n{entries}}}\n'
        f"extern const metaltile::CpuEntry {path.stem}_{instruction_set}[] = {{\n{names}}};\n"
    )


def _literal(text: str) -> str:
    return "\n".join(json.dumps(line) for line in text.splitlines(keepends=True))


def table_source(families: Mapping[Path, Sequence[Variant]], built: Sequence[str]) -> str:
    """The table of all variants."""
    lines = ['#include "backends/variant.h"', "using namespace metaltile;"]
    rows = []
    for path, variants in families.items():
        family = path.stem
        lines += [f"extern const CpuEntry {family}_{name}[];" for name in built]
        entries = ", ".join(f"{family}_{s if s in built else built[0]}" for s in INSTRUCTION_SETS)
        cuda = THREADGROUP_ARRAY.sub(r"\1__shared__ __align__(16) ", flattened(path, "cuda"))
        texts = f"{_literal(flattened(path, 'mps'))},\n{_literal(cuda)}"
        lines.append(f"static const Family {family}_family = {{{texts}, {{{entries}}}}};")
        rows += [
            f'{{"{v.name}", &{family}_family, {i}, "{v.buffer_letters}",\n'
            f"{_literal(mps_entry(v))},\n{_literal(cuda_entry(v))}}},"
            for i, v in enumerate(variants)
        ]
    lines += ["static const Variant table[] = {", *rows, "};"]
    lines.append("std::span<const Variant> metaltile::all_variants() { return table; }\n")
    return "\n".join(lines)


def generate(metal: Path, instruction_sets: Sequence[str]) -> dict[str, str]:
    """The generated sources by name: `table`, and `<family>_<instruction set>`."""
    families = {path: variants_of(path) for path in sorted(metal.glob("*.metal"))}
    sources = {"table": table_source(families, instruction_sets)}
    for name in instruction_sets:
        for path, variants in families.items():
            sources[f"{path.stem}_{name}"] = cpu_source(path, variants, name)
    return sources
