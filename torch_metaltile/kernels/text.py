"""Writes the whole kernel around a user's code. In it, buffer i is `b<i>`, of type `Type<i>`."""

from collections.abc import Iterable, Mapping, Sequence

from .code import Code
from .signature import Operand, Role, Signature, is_fixed


def _types(signature: Signature) -> str:
    return ", ".join(f"typename Type{i}" for i in range(len(signature.tensors)))


def _pack(signature: Signature, elements: str) -> str:
    """One access takes as many elements as it would of the widest type."""
    sizes = " | ".join(
        f"sizeof(Type{i})"
        for i, each in enumerate(signature.tensors)
        if each.role is not Role.INDICES and (each.width or not signature.widths)
    )
    return f"typedef Unrolled<Pack<PACK_REALS((({sizes}) & 4) ? 4 : 2)>, {elements}> P;"


def _whole(name: str, signature: Signature, functions: str, body: Iterable[str]) -> str:
    buffers = "".join(
        f"    device {'const ' * (each not in signature.outputs)}Type{i}* b{i} [[buffer({i})]],\n"
        for i, each in enumerate(signature.tensors)
    )
    lines = "".join(f"  {line}\n" for line in body)
    return (
        f'#include "user.h"\nnamespace user {{\n{functions}}}\n'
        f"template <{_types(signature)}>\n"
        f"[[max_total_threads_per_threadgroup(MAX_THREADS)]] kernel void {name}(\n{buffers}"
        f"    constant UserParams& p [[buffer({len(signature.tensors)})]],\n"
        "    uint group [[threadgroup_position_in_grid]],\n"
        f"    uint tid [[thread_index_in_threadgroup]]) {{\n{lines}}}\n"
    )


def _row(i: int) -> str:
    return f"b{i} + start(team, p.tensors[{i}])"


def elementwise(name: str, signature: Signature, formulas: Sequence[Code]) -> str:
    """Each output is its formula of the inputs. A backward kernel's outputs are optional."""
    inputs = [each for each in signature.inputs if each.is_tensor]
    optional = len(inputs) < len(signature.inputs)
    parameters = ", ".join(f"real {each.name}" for each in inputs)
    functions = "".join(
        f"INLINE real _formula{n}({parameters}) {{\n" + code.placed("return _float(", "); }")
        for n, code in enumerate(formulas)
    )
    reads = range(len(inputs))
    arguments = ", ".join(f"x{i}[k].v[i]" for i in reads)
    body = [
        _pack(signature, "MAP_ELEMENTS / 2" if optional else "MAP_ELEMENTS"),
        "typedef Pack<P::access_reals> Part;",
        "const Team team = team_of(p.rows, group, tid);",
        "EACH_SLOT(s, team, P) {",
        # By accesses: given whole packs, NVIDIA's compiler puts loads after the arithmetic.
        *(f"  Part x{i}[P::accesses];" for i in reads),
        *(f"  EACH_ACCESS(k, s, P) x{i}[k] = load({_row(i)}, part(s, k));" for i in reads),
        "  EACH_ACCESS(k, s, P) {",
    ]
    for n in range(len(formulas)):
        slot = len(inputs) + n
        body += [
            f"    if ({f'is_given(p.tensors[{slot}])' if optional else 'true'}) {{",
            "      Part y;",
            f"      EACH(i, Part::reals) y.v[i] = user::_formula{n}({arguments});",
            f"      store({_row(slot)}, part(s, k), y);",
            "    }",
        ]
    return _whole(name, signature, functions, [*body, "  }", "}"])


def _given(i: int, operand: Operand, written: bool) -> tuple[str, str]:
    """How the user's code gets a tensor: as the start of its row, or as the row's one number."""
    if operand.width:
        return f"device {'const ' * (not written)}Type{i}* {operand.name}", _row(i)
    if written:
        return f"thread float& {operand.name}", f"result{i}"
    if operand.role is Role.INDICES:
        return f"const int64_t {operand.name}", f"int64_t(*({_row(i)}))"
    return f"const float {operand.name}", f"load_one({_row(i)})"


def _scalars(signature: Signature) -> Mapping[str, str]:
    numbers = (each for each in signature.inputs if each.role is Role.NUMBER)
    widths = (pair for pair in enumerate(signature.widths) if not is_fixed(pair[1]))
    return {
        **{f"const float {each.name}": f"p.numbers[{i}]" for i, each in enumerate(numbers)},
        **{f"const uint {width}": f"p.widths[{i}]" for i, width in widths},
    }


def rows(name: str, signature: Signature, code: Code) -> str:
    """A team of threads runs the code once for each row."""
    tensors = list(enumerate(signature.tensors))
    given = {
        "const Team team": "with_width(team, team.width > 0 ? p.widths[0] : 0)",
        "const bool _has_row": "team.width > 0",
        "threadgroup float* _scratch": "scratch",
        **dict(_given(i, each, each in signature.outputs) for i, each in tensors),
        **_scalars(signature),
    }
    types = ", ".join(f"Type{i}" for i, _ in tensors)
    function = (
        f"template <typename P, {_types(signature)}>\n"
        f"INLINE void _row({', '.join(given)}) {{\n{code.placed(after=' }')}"
    )
    results = [i for i, each in tensors if each in signature.outputs and not each.width]
    body = [
        _pack(signature, "MAP_ELEMENTS"),
        "threadgroup float scratch[SCRATCH_FLOATS];",
        "const Team team = summing(team_of(p.rows, group, tid));",
        *(f"float result{i} = 0.0f;" for i in results),
        f"user::_row<P, {types}>({', '.join(given.values())});",
        *(f"if (is_leader(team)) store_one({_row(i)}, result{i});" for i in results),
    ]
    return _whole(name, signature, function, body)
