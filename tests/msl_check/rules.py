"""What Metal refuses and clang accepts, found in the syntax tree. kernels.py has the rest."""

import re
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter

from clang.cindex import Cursor, StorageClass, TranslationUnit, Type, TypeKind
from clang.cindex import CursorKind as Kind

from . import kernels
from .frontend import Finding, errors, in_shader
from .tree import INDIRECT, annotations, element_of, object_space, space_of

MISSING = {
    Kind.LAMBDA_EXPR: "Metal 3.1 has no lambdas",
    Kind.CXX_BASE_SPECIFIER: "Metal has no inheritance",
    Kind.GOTO_STMT: "Metal has no goto",
    Kind.INDIRECT_GOTO_STMT: "Metal has no goto",
    Kind.CXX_TRY_STMT: "Metal has no exceptions",
    Kind.CXX_THROW_EXPR: "Metal has no exceptions",
    Kind.CXX_NEW_EXPR: "Metal has no new",
    Kind.CXX_DELETE_EXPR: "Metal has no delete",
    Kind.UNION_DECL: "avoid unions: use as_type",
}
MISSING_TYPES = re.compile(r"\b(long long|long double|__int128)\b")
MEMBERS = {Kind.CXX_METHOD, Kind.CONVERSION_FUNCTION}
FUNCTIONS = {
    Kind.FUNCTION_DECL,
    Kind.FUNCTION_TEMPLATE,
    Kind.CONSTRUCTOR,
    Kind.DESTRUCTOR,
    *MEMBERS,
}
TYPED = {
    Kind.VAR_DECL,
    Kind.PARM_DECL,
    Kind.FIELD_DECL,
    Kind.TYPEDEF_DECL,
    Kind.TYPE_ALIAS_DECL,
    Kind.TEMPLATE_NON_TYPE_PARAMETER,
    Kind.CSTYLE_CAST_EXPR,
    Kind.CXX_STATIC_CAST_EXPR,
    Kind.CXX_REINTERPRET_CAST_EXPR,
    Kind.CXX_CONST_CAST_EXPR,
    Kind.CXX_FUNCTIONAL_CAST_EXPR,
    Kind.INTEGER_LITERAL,
    Kind.FLOATING_LITERAL,
}


def findings(unit: TranslationUnit) -> Iterator[Finding]:
    """Judges each template both as written and as instantiated."""
    functions = []
    calls: dict[str, dict[str, Cursor]] = {}
    top = [cursor for cursor in unit.cursor.get_children() if in_shader(cursor.location)]
    pending: list[tuple[Cursor, Cursor | None]] = [(cursor, None) for cursor in reversed(top)]
    while pending:
        cursor, function = pending.pop()
        kind = cursor.kind
        reasons: list[str | None] = [MISSING.get(kind)]
        if kind in FUNCTIONS:
            function = cursor
            functions.append(cursor)
            reasons.append(_type(cursor.result_type))
            if cursor.is_virtual_method():
                reasons.append("Metal has no virtual functions")
        elif kind in TYPED:
            reasons.append(_type(cursor.type))
            if kind == Kind.VAR_DECL:
                reasons.append(_variable(cursor, function))
            elif kind == Kind.PARM_DECL:
                reasons.append(_parameter(cursor))
        elif kind == Kind.CALL_EXPR and function and (callee := _own_callee(cursor)):
            calls.setdefault(function.get_usr(), {})[callee.get_usr()] = cursor
            reasons += [_member_call(cursor, callee), *_thread_references(cursor, callee)]
        yield from ((cursor.location, reason) for reason in reasons if reason)
        pending += [(child, function) for child in cursor.get_children()][::-1]
    yield from _recursion(calls)
    yield from kernels.findings(functions, complete=not any(errors(unit)))


def _type(type: Type) -> str | None:
    spelling = type.get_canonical().spelling
    if missing := MISSING_TYPES.search(spelling):
        return f"Metal has no {missing[0]}"
    if "__generic" in spelling and type.kind != TypeKind.AUTO and _lacks_space(type):
        return "a pointer or reference must name its address space"
    return None


def _lacks_space(type: Type) -> bool:
    if type.kind in INDIRECT and _is_deduced(type):
        return False
    type = element_of(type)
    return type.kind in INDIRECT and (
        space_of(type.get_pointee()) is None or _lacks_space(type.get_pointee())
    )


def _is_deduced(type: Type) -> bool:
    """Clang deduces no space for a reference to a temporary, where Metal deduces `thread`."""
    # libclang leaves unexposed the type that stands in for a template parameter.
    deduced = type.get_pointee().kind in (TypeKind.AUTO, TypeKind.UNEXPOSED)
    return deduced and type.kind != TypeKind.POINTER


def _variable(variable: Cursor, function: Cursor | None) -> str | None:
    marks = annotations(variable)
    if function is None:
        is_pointer = variable.type.kind == TypeKind.POINTER
        is_constant = variable.type.is_const_qualified() if is_pointer else "in constant" in marks
        return None if is_constant else "a file-scope variable or static member must be constant"
    if variable.storage_class == StorageClass.STATIC:
        return "Metal has no static local variables"
    if "threadgroup variable" in marks and "kernel" not in annotations(function):
        return "a threadgroup variable must be declared in a kernel's body"
    return None


def _parameter(parameter: Cursor) -> str | None:
    marks = annotations(parameter)
    if "kernel" in marks:
        return "kernel is a reserved name"
    by_value = parameter.type.get_canonical().kind not in INDIRECT
    if by_value and "in thread" in marks and "[" not in parameter.type.spelling:
        return "a parameter passed by value may not be qualified with an address space"
    return None


def _own_callee(call: Cursor) -> Cursor | None:
    callee = call.referenced
    own = callee is not None and callee.kind in FUNCTIONS and in_shader(callee.location)
    return callee if own and not callee.is_default_method() else None


def _member_call(call: Cursor, member: Cursor) -> str | None:
    """Clang itself judges the members that it sees qualified with a space."""
    if member.kind not in MEMBERS or not re.search(r"\)[\w ]*__generic", member.type.spelling):
        return None
    wanted = "threadgroup" if "in threadgroup" in annotations(member) else "thread"
    operand = next(call.get_children())
    if operand.kind == Kind.MEMBER_REF_EXPR and operand.referenced == member:
        operand = next(operand.get_children(), None)  # none for an implicit `this`
    if operand is None or (space := object_space(operand)) in (None, wanted):
        return None
    return f"'{member.spelling}' is a member for {wanted} objects, but this one is {space}"


def _thread_references(call: Cursor, callee: Cursor) -> Iterator[str]:
    """These parameters are by value for clang: see `_temporaries` in dialect.py."""
    # From the end, since a member operator's object counts as an argument.
    parameters, arguments = (list(c.get_arguments())[::-1] for c in (callee, call))
    for parameter, argument in zip(parameters, arguments, strict=False):
        if "thread reference" in annotations(parameter):
            space = object_space(argument)
            if space not in (None, "thread"):
                yield f"the thread reference '{parameter.spelling}' cannot bind to {space} memory"


def _recursion(calls: dict[str, dict[str, Cursor]]) -> Iterator[Finding]:
    try:
        TopologicalSorter(calls).prepare()
    except CycleError as error:
        callee, caller = error.args[1][:2]
        call = calls[caller][callee]
        yield call.location, f"avoid recursion: '{call.spelling}' leads back to itself"
