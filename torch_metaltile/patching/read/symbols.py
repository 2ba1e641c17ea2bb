"""What a traced forward is given in place of tensors, modules and anything else that is real.

Each either notes what is done with it, or refuses. So nothing that the forward does goes unseen.
"""

import bisect
import dis
import functools
import operator
import sys
from collections.abc import Callable, Iterator
from types import CodeType, FrameType
from typing import Any, NoReturn, Protocol

from torch import Tensor

from .blocks import Refusal
from .graph import Node

# The first two may be None.
_MEMBERS = frozenset(dir(Tensor)) - {"grad", "grad_fn"} | {"update"}


class Notes(Protocol):
    """The trace that a stand-in belongs to."""

    def add(self, op: str, /, *args: object, **fields: Any) -> "Symbol": ...

    def attribute(self, holder: "Holder", name: str) -> object: ...

    def call(
        self, holder: "Holder", args: tuple[object, ...], kwargs: dict[str, object]
    ) -> object: ...


@functools.lru_cache(1024)
def instructions(code: CodeType) -> list[dis.Instruction]:
    return list(dis.get_instructions(code))


def instruction_in(frame: FrameType) -> dis.Instruction:
    """The one that it is running."""
    code = instructions(frame.f_code)
    return code[bisect.bisect_right(code, frame.f_lasti, key=lambda each: each.offset) - 1]


def _refusing(reason: str) -> Callable[..., NoReturn]:
    def refuse(*args: object, **kwargs: object) -> NoReturn:
        raise Refusal(reason)

    return refuse


class StandIn:
    """It can be passed on, and no more."""

    __slots__ = ("_node", "_notes", "_real")
    _node: Node
    _notes: Notes
    _real: Any

    def __init__(self, notes: Notes, node: Node, real: object = None) -> None:
        for name, value in ("_notes", notes), ("_node", node), ("_real", real):
            object.__setattr__(self, name, value)

    __setattr__ = __delattr__ = _refusing("sets an attribute")
    __bool__ = __index__ = __float__ = __len__ = __contains__ = _refusing(
        "depends on a size, a dtype or a tensor's values"
    )
    __eq__ = __ne__ = __hash__ = __format__ = _refusing("looks into an object")


class Symbol(StandIn):
    """A value that is known only when the forward runs: mostly a tensor, or one of its sizes."""

    __slots__ = ()

    def __getattr__(self, name: str) -> object:
        if name not in _MEMBERS:
            raise Refusal(f"reads {name} from an argument or a result")
        return self._notes.add("member", self, name=name)

    def __call__(self, *args: object, **kwargs: object) -> object:
        node = self._node
        if node.op == "member":
            return self._notes.add(node.name, node.args[0], *args, kwargs=kwargs)
        if not any(type(each).__name__ == "AttentionInterface" for each in node.args):
            raise Refusal("calls an argument or a result")
        return self._notes.add("attention", self, *args, kwargs=kwargs)

    def __iter__(self) -> Iterator[object]:
        """Only for `a, b = symbol`, whose instruction tells how many items there are."""
        now = instruction_in(sys._getframe(1))
        if now.opname != "UNPACK_SEQUENCE":
            raise Refusal("loops over an argument or a result")
        return iter([self[i] for i in range(now.argval)])  # type: ignore[index]


def _operator(name: str, reflected: bool = False) -> Callable[..., object]:
    def apply(self: Symbol, *others: object) -> object:
        operands = (*others, self) if reflected else (self, *others)
        return self._notes.add(name, *operands, function=getattr(operator, f"__{name}__"))

    return apply


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "matmul", "and", "or"):
    setattr(Symbol, f"__{_name}__", _operator(_name))
    setattr(Symbol, f"__r{_name}__", _operator(_name, reflected=True))
for _name in ("iadd", "isub", "imul", "itruediv", "neg", "invert", "getitem", "setitem"):
    setattr(Symbol, f"__{_name}__", _operator(_name))
for _name in ("lt", "le", "gt", "ge", "eq", "ne"):
    setattr(Symbol, f"__{_name}__", _operator(_name))
# Python would turn one of these into its plain form, and the write would be lost.
for _name in ("ifloordiv", "imod", "ipow", "imatmul", "iand", "ior"):
    setattr(Symbol, f"__{_name}__", _refusing("changes a tensor in place"))


class FirstInput(Symbol):
    """Its number of dimensions is known, so its shape is a tuple. `_real` holds that."""

    __slots__ = ()
    shape = property(lambda self: self._real)
    ndim = property(lambda self: len(self._real))

    def dim(self) -> int:
        return len(self._real)

    def size(self, dim: int | None = None) -> object:
        return self._real if dim is None else self._real[dim]


class Holder(StandIn):
    """The traced module, or an object that it leads to, such as a child or the config."""

    __slots__ = ()

    def __getattr__(self, name: str) -> object:
        return self._notes.attribute(self, name)

    def __call__(self, *args: object, **kwargs: object) -> object:
        return self._notes.call(self, args, kwargs)
