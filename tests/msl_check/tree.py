"""Questions about clang's syntax tree, answered in Metal's terms."""

import re

from clang.cindex import Cursor, CursorKind, Type, TypeKind

# Clang's numbers for the spaces that include/language.h chooses.
SPACES = {0: "thread", 1: "constant", 2: "device", 4: "thread", 5: None, 9: "threadgroup"}
REFERENCES = {TypeKind.LVALUEREFERENCE, TypeKind.RVALUEREFERENCE}
INDIRECT = {TypeKind.POINTER, *REFERENCES}
ARRAYS = {TypeKind.CONSTANTARRAY, TypeKind.INCOMPLETEARRAY, TypeKind.DEPENDENTSIZEDARRAY}
VECTOR = re.compile(r"__msl::vec<([\w ]+), (\d+)(, false)?>$")


def space_of(type: Type) -> str | None:
    """None where the shader named no space."""
    return SPACES[type.get_canonical().get_address_space()]


def object_space(operand: Cursor) -> str | None:
    """Where the object is that an expression names or points to, before implicit conversions."""
    while len(children := list(operand.get_children())) == 1:
        constructor = operand.referenced if operand.kind == CursorKind.CALL_EXPR else None
        is_copy = constructor is not None and constructor.is_copy_constructor()
        if operand.kind != CursorKind.UNEXPOSED_EXPR and not is_copy:
            break
        operand = children[0]
    type = operand.type.get_canonical()
    return space_of(type.get_pointee() if type.kind == TypeKind.POINTER else type)


def element_of(type: Type) -> Type:
    """The type itself, unless it is an array."""
    type = type.get_canonical()
    return element_of(type.element_type) if type.kind in ARRAYS else type


def shape_of(type: Type) -> tuple[str, int]:
    """The scalar type and the width of a scalar, or of a vector that is not packed."""
    spelling = re.sub(r"\b(const|__private|__global) ", "", type.get_canonical().spelling)
    vector = VECTOR.search(spelling)
    return (vector[1], int(vector[2])) if vector else (spelling, 1)


def annotations(cursor: Cursor) -> dict[str, Cursor]:
    """The marks that dialect.py left on a declaration, by name."""
    marks = (c for c in cursor.get_children() if c.kind == CursorKind.ANNOTATE_ATTR)
    return {mark.spelling.partition("=")[0]: mark for mark in marks}


def argument_of(mark: Cursor) -> str:
    """The text of an attribute's argument, with macros expanded and strings joined."""
    return re.sub(r'[\s"]', "", mark.spelling.partition("=")[2])
