"""The Python code that a fusion would skip, and whether all of it is the library's own.

A trial shows only that a fusion agrees with the code on one input. What someone has put in the
place of a library's code may read attributes, count calls or differ elsewhere, so it is never
skipped. A class from outside the libraries is skipped only as far as trace.py can follow it.
"""

import dis
import inspect
import itertools
import operator
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import PurePath
from types import BuiltinFunctionType, CodeType, FunctionType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn
from torch.compiler import is_dynamo_compiling

from ..tracing import guarded_result
from .architectures import Architecture, architecture_of

# A class that `patch` made has this attribute, which holds the forward that it was given.
OUR_FORWARD = "_metaltile_forward"
# The attribute that holds a module's `Patch`. Without it, our forward only calls the original.
PATCH = "_metaltile"

# The packages that may wrap a library's functions.
_LIBRARIES = {
    "transformers": ("transformers", "kernels"),
    "torch": ("torch",),
    "peft": ("peft", "contextlib"),
}
# A fusion looks this function up and calls it, as the original does, so anyone may replace it.
_NEVER_SKIPPED = "eager_attention_forward"
# The experts' interface calls this method, although their forward does not name it.
_CALLED_BY_INTERFACE = "_apply_gate"


class Watch(NamedTuple):
    """An attribute of a class or Python module, and the function that it held when inspected."""

    holder: object
    name: str
    value: object


@dataclass(frozen=True)
class Code:
    """What is known of the code that a function, or a module of some class, runs when called."""

    # The class without the subclasses of `patch` and FSDP2.
    stock: type
    architecture: Architecture | None
    # Why the code may not be skipped, or None.
    refusal: str | None
    # The forward's positional parameters after `self`, and the attributes, globals and keywords
    # that it names.
    parameters: tuple[str, ...]
    names: frozenset[str]
    # The methods that the forward calls, which an instance could override.
    methods: tuple[str, ...] = ()
    watches: tuple[Watch, ...] = ()
    # The forward under the libraries' decorators, and what those name and close over.
    function: FunctionType | None = None
    decorated_with: frozenset[str] = frozenset()
    # The parameters that have no default or None, and any that it takes from its `**kwargs`.
    usually_given: tuple[str, ...] = ()
    # The name of the argument of experts' `_apply_gate`.
    gate_parameter: str = ""
    # Whether the forward may change a tensor in place.
    writes: bool = False
    # The names that it reads in the first argument of an `isinstance` or a `type`.
    types_tested: frozenset[str] = frozenset()
    # What readings.py has made of the class's graphs.
    readings: dict[object, list[Any]] = field(default_factory=dict)


class _Known:
    """The `Code` of every class and function met so far.

    All their watches are kept in three parallel lists, for `notice_replaced_code` to map over.
    """

    def __init__(self) -> None:
        self.codes: dict[object, Code] = {}
        self.holders: list[object] = []
        self.names: list[str] = []
        self.values: list[object] = []
        self.lock = threading.Lock()

    def add(self, subject: object, code: Code) -> None:
        with self.lock:
            for holder, name, value in code.watches:
                if (holder, name) not in zip(self.holders, self.names, strict=True):
                    self.holders.append(holder)
                    self.names.append(name)
                    self.values.append(value)
            self.codes[subject] = code


# Replaced by an empty one when any watched function changes. The ledger then drops its verdicts.
known = _Known()


def notice_replaced_code() -> None:
    """Empties `known` if a watched function has been replaced. Call it before reading a module.

    It runs for every module in every step, so `map` keeps its loop in C.
    """
    global known
    if not is_dynamo_compiling():
        present = map(getattr, known.holders, known.names, itertools.repeat(None))
        if not all(map(operator.is_, present, known.values)):
            known = _Known()


def code_of(subject: Callable[..., object]) -> Code:
    """The `Code` of a module's class, or of a function."""
    if is_dynamo_compiling():
        traced = guarded_result(_present_code, subject)
        # The result is unused: reading each watched attribute makes Dynamo guard on it.
        all(getattr(holder, name) is value for holder, name, value in traced.watches)
        return traced
    code = known.codes.get(subject)
    if code is not None:
        return code
    if isinstance(subject, type) and hasattr(stock_class(subject), OUR_FORWARD):
        # Not stored in `known`: a parametrisation, which PEFT may add at each call, makes a new
        # class.
        reason = f"its class has been changed to {subject.__name__}"
        return Code(subject, None, reason, (), frozenset())
    known.add(subject, code := _inspect(subject))
    return code


def _present_code(subject: Callable[..., object]) -> Code:
    notice_replaced_code()
    return code_of(subject)


def stock_class(cls: type) -> type:
    """The class under the subclasses that `patch` and FSDP2 make. FSDP2's adds no arithmetic."""
    mixin = cls.__bases__[0]
    sharded = mixin.__name__ == "FSDPModule" and mixin.__module__.startswith("torch.distributed.")
    return stock_class(cls.__bases__[-1]) if sharded or OUR_FORWARD in vars(cls) else cls


def author_of(function: object) -> str:
    """The module that a callable comes from. `functools.wraps` cannot disguise it."""
    function = getattr(function, "__func__", function)
    if not isinstance(function, FunctionType):
        owner = function if isinstance(function, type | BuiltinFunctionType) else type(function)
        return owner.__module__ or "torch"
    source = function.__globals__.get("__file__") or ""
    if PurePath(function.__code__.co_filename).stem != PurePath(source).stem:
        return function.__code__.co_filename
    return str(function.__globals__["__name__"])


def wrappers_of(function: object) -> Iterator[object]:
    """The function, then what it wraps, and so on."""
    while function is not None:
        function = getattr(function, "__func__", function)
        yield function
        function = getattr(function, "__wrapped__", None)


def without_hub(function: object) -> object:
    """The `kernels` package turns a function that the Hub can replace into a module."""
    if isinstance(function, nn.Module) and hasattr(function, "kernel_layer_name"):
        return inspect.getclosurevars(type(function).forward).nonlocals.get("func")
    return function


def _is_no_grad(function: object) -> bool:
    """Whether it is `torch.no_grad`'s wrapper, which transformers 5.17 has on rotary embeddings."""
    if author_of(function) != "torch.utils._contextlib" or not isinstance(function, FunctionType):
        return False
    factory = inspect.getclosurevars(function).nonlocals.get("ctx_factory")
    return type(getattr(factory, "__self__", None)) is torch.no_grad


class _Inspection:
    """Follows a function through the helpers that it names, and watches each."""

    def __init__(self, library: str, cls: type | None) -> None:
        self.packages = _LIBRARIES.get(library, ())
        self.cls = cls
        self.watches: dict[tuple[object, str], object] = {}
        self.methods: list[str] = []
        self.refusal: str | None = None

    def own(self, function: object, name: str, packages: tuple[str, ...]) -> FunctionType | None:
        """The function under its decorators, if it and they are all from those packages."""
        function = without_hub(function)
        for layer in wrappers_of(function):
            if layer is getattr(self.cls, OUR_FORWARD, None):
                return None
            author = author_of(layer)
            harmless = hasattr(layer, "cache_info") or _is_no_grad(layer)
            if author.partition(".")[0] not in packages and not harmless:
                self.refusal = self.refusal or f"{name} is replaced, by {author}"
                return None
        return layer if function is not None and isinstance(layer, FunctionType) else None

    def watch(self, holder: object, name: str) -> FunctionType | None:
        if (holder, name) in self.watches:
            return None
        value = self.watches[holder, name] = getattr(holder, name)
        label = f"{holder.__name__}.{name}" if isinstance(holder, type) else name
        also_torch = holder is F or name == "__call__"
        return self.own(value, label, self.packages + ("torch",) * also_torch)

    def follow(self, function: FunctionType | None) -> None:
        if function is None:
            return
        home = sys.modules[function.__globals__["__name__"]]
        names = names_in(function.__code__)
        for name in sorted(names - {_NEVER_SKIPPED}):
            value = getattr(home, name, None)
            if callable(value) and not isinstance(value, type) and not hasattr(value, "cache_info"):
                helper = self.watch(home, name)
                if helper is not None and helper.__globals__ is function.__globals__:
                    self.follow(helper)
            if names & {"F", "functional"} and name != "torch" and callable(getattr(F, name, None)):
                self.watch(F, name)
            self.follow_method(name)

    def follow_method(self, name: str) -> None:
        if callable(getattr(self.cls, name, None)) and not hasattr(nn.Module, name):
            self.methods.append(name)
            self.follow(self.watch(self.cls, name))


def names_in(code: CodeType) -> frozenset[str]:
    inner = (names_in(each) for each in code.co_consts if isinstance(each, CodeType))
    return frozenset(code.co_names).union(*inner)


def _may_write(code: CodeType) -> bool:
    """As `logits *= 2`, `logits[0] = 0` and `logits.div_(2)` do. `loss += other` is usual."""
    steps = list(dis.get_instructions(code))
    for step, following in itertools.pairwise(steps):
        is_augmented = step.opname.startswith("INPLACE_") or (
            step.opname == "BINARY_OP" and step.argrepr.endswith("=")
        )
        if is_augmented and "loss" not in str(following.argval):
            return True
        if step.opname in ("STORE_SUBSCR", "STORE_SLICE"):
            return True
    return any(
        name.endswith("_") and hasattr(torch.Tensor, name) and name[0] != "_"
        for name in code.co_names
    )


def _types_tested(code: CodeType) -> frozenset[str]:
    names = [step.argval for step in dis.get_instructions(code) if step.opname.startswith("LOAD")]
    tests = [i for i, name in enumerate(names) if name in ("isinstance", "type")]
    return frozenset(name for i in tests for name in names[i + 1 : i + 3] if isinstance(name, str))


def _own_forward(inspection: _Inspection, stock: type, cls: type) -> FunctionType | None:
    """That of a class from outside the libraries, under any of transformers' decorators."""
    inspection.watch(cls, "__call__")
    for holder in stock, cls:
        inspection.watches[holder, "forward"] = holder.forward  # type: ignore[attr-defined]
    given = getattr(cls, OUR_FORWARD, stock.forward)  # type: ignore[attr-defined]
    if _under_decorators(cls.forward) is not _under_decorators(given):  # type: ignore[attr-defined]
        inspection.refusal = f"{cls.__name__}.forward is replaced"
    return _under_decorators(stock.forward)  # type: ignore[attr-defined]


def _under_decorators(forward: object) -> FunctionType | None:
    for layer in wrappers_of(forward):
        is_theirs = author_of(layer).startswith(("transformers.", "kernels."))
        if not (is_theirs or _is_no_grad(layer)) or not hasattr(layer, "__wrapped__"):
            break
    return layer if isinstance(layer, FunctionType) else None


def _inspect(subject: Callable[..., object]) -> Code:
    if not isinstance(subject, type):
        stock, inspection = type(subject), _Inspection("transformers", None)
        name = getattr(subject, "__name__", "its function")
        inspection.follow(function := inspection.own(subject, name, inspection.packages))
    elif (library := (stock := stock_class(subject)).__module__.partition(".")[0]) in _LIBRARIES:
        inspection = _Inspection(library, subject)
        function = inspection.watch(stock, "forward")
        inspection.watch(subject, "forward")
        inspection.watch(subject, "__call__")
        inspection.follow_method(_CALLED_BY_INTERFACE)
        inspection.follow(function)
    else:
        inspection = _Inspection("transformers", subject)
        function = _own_forward(inspection, stock, subject)
    architecture = architecture_of(stock.__module__)
    watches = tuple(Watch(*key, value) for key, value in inspection.watches.items())
    if function is None:
        return Code(stock, architecture, inspection.refusal, (), frozenset(), (), watches)

    code, defaults = function.__code__, function.__defaults__ or ()
    parameters = code.co_varnames[1 : code.co_argcount]
    flags = {n for n, d in zip(parameters[::-1], defaults[::-1], strict=False) if d is not None}
    keywords = (each for each in code.co_consts if isinstance(each, tuple))
    in_kwargs = {"position_ids"}.intersection(code.co_consts).difference(parameters)
    outer = itertools.takewhile(
        lambda f: f is not function, wrappers_of(getattr(stock, "forward", None))
    )
    decorators = [each.__code__ for each in outer if isinstance(each, FunctionType)]
    gate = getattr(getattr(stock, _CALLED_BY_INTERFACE, None), "__code__", None)
    return Code(
        stock,
        architecture,
        inspection.refusal,
        parameters,
        names_in(code).union(*keywords),
        tuple(dict.fromkeys(inspection.methods)),
        watches,
        function,
        frozenset(name for each in decorators for name in (*each.co_names, *each.co_freevars)),
        (*(name for name in parameters if name not in flags), *in_kwargs),
        gate.co_varnames[1] if gate and gate.co_argcount > 1 else "",
        _may_write(code),
        _types_tested(code),
    )
