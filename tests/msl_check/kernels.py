"""Metal's rules for a kernel's signature, and for the names that the host finds kernels by."""

from collections.abc import Iterator

from clang.cindex import Cursor, CursorKind, Type, TypeKind

from .dialect import INDICES, POSITIONS
from .frontend import Finding
from .tree import INDIRECT, annotations, argument_of, element_of, shape_of, space_of


def findings(functions: list[Cursor], complete: bool) -> Iterator[Finding]:
    """Unless `complete`, clang has dropped functions that it found errors in."""
    kernels = [f for f in functions if "kernel" in annotations(f) and f.is_definition()]
    templates = [k for k in kernels if k.kind == CursorKind.FUNCTION_TEMPLATE]
    entries = [k for k in kernels if k.kind != CursorKind.FUNCTION_TEMPLATE]
    # A text may hold templates that it has no use for, as long as it gives the host something.
    if templates and complete and not entries:
        yield (
            templates[0].location,
            "a kernel template needs an explicit instantiation with host_name",
        )
    yield from _names(entries)
    for kernel in entries:
        if kernel.result_type.get_canonical().kind != TypeKind.VOID:
            yield kernel.location, "a kernel must return void"
        parameters = list(kernel.get_arguments())
        for parameter in parameters:
            yield from _parameter(parameter)
        yield from _slots(parameters)
        yield from _widths(parameters)


def _names(entries: list[Cursor]) -> Iterator[Finding]:
    taken = set()
    for kernel in entries:
        marks = annotations(kernel)
        given = marks.get("host_name")
        if given is None and kernel.get_num_template_arguments() > 0:
            yield marks["kernel"].location, "a kernel's instantiation needs a host_name"
            continue
        name = kernel.spelling if given is None else argument_of(given)
        if name in taken:
            yield (given or kernel).location, f"two kernels are named '{name}'"
        taken.add(name)


def _parameter(parameter: Cursor) -> Iterator[Finding]:
    type, marks = parameter.type.get_canonical(), annotations(parameter).keys()
    if inputs := marks & (POSITIONS | INDICES):
        scalar, width = shape_of(type)
        most = 3 if inputs & POSITIONS else 1
        if scalar not in ("unsigned int", "unsigned short") or width > most:
            vectors = ", or a vector of 2 or 3 of them" if most > 1 else ""
            yield parameter.location, f"{min(inputs)} must be a uint or ushort{vectors}"
    elif type.kind not in INDIRECT:
        yield parameter.location, "a kernel takes no argument by value: write constant T&"
    else:
        spaces = ["device", "constant"] + ([] if "buffer" in marks else ["threadgroup"])
        if space_of(type.get_pointee()) not in spaces:
            yield parameter.location, f"a kernel's buffer must be {' or '.join(spaces)}"
        elif space_of(type.get_pointee()) == "constant":
            yield from _three_vectors(type.get_pointee())


def _three_vectors(type: Type) -> Iterator[Finding]:
    for field in element_of(type).get_fields():
        if shape_of(element_of(field.type))[1] == 3:
            yield field.location, "a 3-vector takes the room of 4: keep it out of parameter structs"
        else:
            yield from _three_vectors(field.type)


def _slots(parameters: list[Cursor]) -> Iterator[Finding]:
    taken = set()
    for parameter in parameters:
        if mark := annotations(parameter).get("buffer"):
            if (slot := argument_of(mark)) in taken:
                yield parameter.location, f"buffer index {slot} is used twice"
            taken.add(slot)


def _widths(parameters: list[Cursor]) -> Iterator[Finding]:
    positions = [p for p in parameters if annotations(p).keys() & POSITIONS]
    for parameter in positions:
        if shape_of(parameter.type)[1] != shape_of(positions[0].type)[1]:
            yield parameter.location, "positions and sizes must all be scalars, or of one width"
