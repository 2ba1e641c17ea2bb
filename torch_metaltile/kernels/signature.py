"""What a user's op takes and gives, read from words such as `x[C] float lse[] eps`."""

import enum
import keyword
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import torch

from .._native import extension as _  # noqa: F401  (defines torch.ops.metaltile_host)

MOST_TENSORS, MOST_SCALARS = torch.ops.metaltile_host.user_op_limits()

IDENTIFIER = re.compile(r"[A-Za-z][A-Za-z0-9_]{0,63}")
DECLARATION = re.compile(
    r"\s*(?:(?P<type>float|int)\s+)?(?P<name>[^\s,\[\]]+)(?:\[(?P<width>[^\]]*)\])?\s*,?"
)
# Words of Metal's, and those that the code around a user's gives a meaning.
RESERVED = {
    *("auto", "bfloat", "bool", "char", "const", "constant", "default", "device", "do", "double"),
    *("float", "fragment", "half", "int", "kernel", "long", "new", "real", "short", "this"),
    *("thread", "threadgroup", "uint", "vertex", "void", "out", "self", "team", "P"),
}


class Role(enum.Enum):
    """The letters are those of csrc/ops/user.cpp."""

    DATA = "d"  # an input of any float dtype, or an output of the inputs' promoted one
    FLOAT32 = "f"  # an output
    INDICES = "i"
    NUMBER = "n"
    WANTED = "w"  # a bit for each output that is to be computed


@dataclass(frozen=True)
class Operand:
    name: str
    role: Role = Role.DATA
    width: str | None = None  # a name or digits; None unless the tensor has rows
    optional: bool = False

    @property
    def is_tensor(self) -> bool:
        return self.role not in (Role.NUMBER, Role.WANTED)

    @property
    def in_schema(self) -> str:
        kind = {Role.NUMBER: "float", Role.WANTED: "int"}.get(self.role, "Tensor")
        return f"{kind}{'?' * self.optional} {self.name}"


@dataclass(frozen=True)
class Signature:
    inputs: Sequence[Operand]
    outputs: Sequence[Operand]
    # A team of threads spans the first. An elementwise op has none.
    widths: Sequence[str] = ()

    def __post_init__(self) -> None:
        numbers = sum(each.role is Role.NUMBER for each in self.inputs)
        if len(self.tensors) > MOST_TENSORS or max(numbers, len(self.widths)) > MOST_SCALARS:
            raise ValueError(
                f"a kernel takes at most {MOST_TENSORS} tensors, counting gradients, "
                f"{MOST_SCALARS} numbers and {MOST_SCALARS} widths"
            )

    @property
    def operands(self) -> list[Operand]:
        return [*self.inputs, *self.outputs]

    @property
    def tensors(self) -> list[Operand]:
        return [each for each in self.operands if each.is_tensor]

    def schema(self, name: str) -> str:
        inputs, outputs = (
            ", ".join(each.in_schema for each in side) for side in (self.inputs, self.outputs)
        )
        return f"{name}({inputs}) -> ({outputs})"


def check_identifier(what: str, name: object) -> None:
    if not isinstance(name, str) or not IDENTIFIER.fullmatch(name):
        raise ValueError(
            f"{what} must be an identifier of up to 64 ASCII letters, digits and underscores "
            f"that starts with a letter, but is {name!r}"
        )


def check_names(names: Iterable[str]) -> None:
    for name, count in Counter(names).items():
        check_identifier("each name", name)
        if name in RESERVED or keyword.iskeyword(name):
            raise ValueError(f"the name {name!r} is reserved")
        if count > 1:
            raise ValueError(f"the name {name!r} stands for two things")


def _declared(side: str, text: str) -> list[Operand]:
    if not isinstance(text, str):
        raise TypeError(f"{side} must be a string such as 'x[C]', but is {text!r}")
    operands, at = [], 0
    while text[at:].strip():
        if not (found := DECLARATION.match(text, at)):
            raise ValueError(f"{side} cannot be read from {text[at:].strip()!r} on")
        name, width, at = found["name"], found["width"], found.end()
        roles = {
            ("inputs", None): Role.NUMBER if width is None else Role.DATA,
            ("inputs", "float"): Role.NUMBER if width is None else None,
            ("inputs", "int"): None if width is None else Role.INDICES,
            ("outputs", None): None if width is None else Role.DATA,
            ("outputs", "float"): None if width is None else Role.FLOAT32,
        }
        if (role := roles.get((side, found["type"]))) is None:
            forms = "x[C], x[], int ids[C] or a bare name" if side == "inputs" else "y[C] or y[]"
            raise ValueError(f"{side} cannot hold {found[0].strip()!r}; write {forms}")
        operands.append(Operand(name, role, (width or "").strip() or None))
    return operands


def _widths(operands: Iterable[Operand]) -> list[str]:
    return list(dict.fromkeys(each.width for each in operands if each.width))


def is_fixed(width: str) -> bool:
    return bool(re.fullmatch(r"0|[1-9][0-9]{0,8}", width))


def of_rows(inputs: str, outputs: str, has_backward: bool) -> Signature:
    given, made = _declared("inputs", inputs), _declared("outputs", outputs)
    if not made or not _widths(given):
        raise ValueError("a kernel needs an input with a width, such as x[C], and an output")
    signature = Signature(given, made, _widths(given + made))
    names = [each.name for each in given + made]
    named_widths = [width for width in signature.widths if not is_fixed(width)]
    check_names(names + named_widths + [f"d{name}" for name in names if has_backward])
    if unknown := {*named_widths} - {*_widths(given)}:
        raise ValueError(f"no input has the width {min(unknown)}")
    return signature


def backward_of_rows(forward: Signature, words: set[str]) -> Signature:
    """It takes the outputs' gradients and what its source names, and gives the gradients named."""
    data = [each for each in forward.inputs if each.role is Role.DATA]
    outputs = [
        Operand(f"d{each.name}", Role.DATA if each.width else Role.FLOAT32, each.width)
        for each in data
        if f"d{each.name}" in words
    ]
    if not outputs:
        raise ValueError("backward must write a gradient, such as dx for the input x")
    incoming = [Operand(f"d{y.name}", width=y.width, optional=True) for y in forward.outputs]
    saved = [each for each in forward.operands if each.name in words]
    # Any one gradient may be absent, so a width is known only if all have it, or a saved tensor.
    known = {*_widths(saved)} | set.intersection(*({y.width or ""} for y in incoming))
    for width in forward.widths:
        if width not in known and not is_fixed(width):
            saved.append(next(each for each in forward.inputs if each.width == width))
    read = [replace(each, role=Role.DATA) if each.role is Role.FLOAT32 else each for each in saved]
    return Signature(incoming + read, outputs, forward.widths)
