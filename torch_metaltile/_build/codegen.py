"""The text that each target's compiler is given: a source, and an entry point for each variant."""

import re
from collections.abc import Iterable, Mapping

from .kernels import Source, Variant

# CUDA wants __shared__ on a threadgroup variable, and nothing on a pointer to one.
THREADGROUP_ARRAY = re.compile(r"^( *)threadgroup (?=[\w:<>]+ \w+\[)", re.MULTILINE)


def _call(variant: Variant, buffer: str, positions: Mapping[str, str]) -> str:
    struct = variant.kernel.bound[-1]
    arguments = [
        "params"
        if p is struct
        else positions[p.attribute]
        if p.slot is None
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
        f"  await_earlier_kernels();\n  {_call(variant, 'b{}', positions)}\n}}\n"
    )


def cpu_entry(variant: Variant) -> str:
    struct = variant.kernel.bound[-1].element
    positions = {"threadgroup_position_in_grid": "group", "thread_index_in_threadgroup": "0"}
    # The copy of the parameters tells the compiler that no store can change them.
    return (
        f'extern "C" void {variant.name}(\n'
        "    void* const* buffers, const void* given, uint group, uint end) {\n"
        f"  const {struct} params = *static_cast<const {struct}*>(given);\n"
        f"  for (; group < end; ++group) {_call(variant, 'buffers[{}]', positions)}\n}}\n"
    )


def mps_text(source: Source, variants: Iterable[Variant], aligned: bool) -> str:
    text = "".join(source.expanded("mps"))
    return f"#define ALIGNED {aligned:d}\n{text}{''.join(map(mps_entry, variants))}"


def cuda_text(source: Source, variants: Iterable[Variant], aligned: bool) -> str:
    text = THREADGROUP_ARRAY.sub(r"\1__shared__ __align__(16) ", "".join(source.expanded("cuda")))
    return f"#define ALIGNED {aligned:d}\n{text}{''.join(map(cuda_entry, variants))}"


def cpu_text(source: Source, variants: Iterable[Variant]) -> str:
    primitives, text = source.expanded("cpu")
    return f"{primitives}namespace {{\n{text}}}\n{''.join(map(cpu_entry, variants))}"
