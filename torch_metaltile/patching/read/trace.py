"""Runs a forward on stand-ins, and gives its graph with all the state that it has read.

The forward sees nothing real: its module, arguments, globals and builtins are all replaced. What
cannot be followed, such as a branch on a size or a write to a list, raises `Refusal`. So as long as
the `Guards` hold, the graph is what the forward would run, for every input of the same signature.
"""

import builtins
import copy
import functools
import inspect
import math
from collections.abc import Callable
from types import (
    BuiltinFunctionType,
    CodeType,
    FunctionType,
    MappingProxyType,
    MethodType,
    ModuleType,
    NoneType,
)
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .blocks import Refusal
from .code import author_of, without_hub
from .graph import IDLE, Graph, Kind, Node, needed_for, nodes_in
from .nones import refusing_tests_for_none
from .symbols import FirstInput, Holder, StandIn, Symbol, instructions

# The first argument's name and dimensions. Then each other's name, with its value if that is None
# or a bool, and else with GIVEN.
Signature = tuple[tuple[str, object], ...]
GIVEN = "given"
# What an attribute is expected to be, if its value does not matter.
PRESENT, ABSENT = "<present>", "<absent>"
# A key in the globals of each function that runs on stand-ins.
_TRACED = "<traced>"

_PLAIN = (NoneType, bool, int, float, str, torch.dtype, type(Ellipsis))
_BUILTINS = (
    "abs all any bool dict enumerate float int len list max min range round slice sum tuple zip"
)
_UNSEEN = {
    "STORE_GLOBAL": "sets a global",
    "DELETE_GLOBAL": "deletes a global",
    "IMPORT_NAME": "imports a module",
    "PUSH_EXC_INFO": "has a try or a with statement",
    "SETUP_FINALLY": "has a try statement",
    "MATCH_CLASS": "has a match statement",
    "MATCH_SEQUENCE": "has a match statement",
    "MATCH_MAPPING": "has a match statement",
}


class Guards(NamedTuple):
    # Paths from the module, each with its value, PRESENT or ABSENT.
    attributes: tuple[tuple[tuple[str, ...], object], ...]
    # Globals, and the members of Python modules: a holder, a name and the object that it held.
    names: tuple[tuple[object, str, object], ...]

    def hold_for(self, module: nn.Module) -> bool:
        for path, expected in self.attributes:
            value: object = module
            for name in path:
                is_method = name == "__func__" and isinstance(value, MethodType)
                # Dynamo would give the default for a method's function.
                value = getattr(value, name) if is_method else getattr(value, name, ABSENT)
            if expected is PRESENT:
                if value is None or value is ABSENT:
                    return False
            elif value is not expected and (type(value) is not type(expected) or value != expected):
                return False
        return all(getattr(holder, name, None) is value for holder, name, value in self.names)


def _is_plain(value: object) -> bool:
    if type(value) in (tuple, list, dict, torch.Size):
        items: Any = value
        return all(map(_is_plain, items.values() if isinstance(items, dict) else items))
    return type(value) in _PLAIN


def _frozen(value: Any) -> object:
    if isinstance(value, dict):
        return MappingProxyType({key: _frozen(item) for key, item in value.items()})
    return tuple(map(_frozen, value)) if isinstance(value, tuple | list) else value


def _kind(child: nn.Module) -> Kind:
    if hasattr(child, "in_features"):
        return "linear"
    if isinstance(child, nn.Dropout):
        return "dropout"
    if any(inner is not None for inner in child._modules.values()) and not hasattr(
        child, "has_gate"
    ):
        return "block"
    return "leaf" if any(p is not None for p in child._parameters.values()) else "activation"


def _globals_of(code: CodeType) -> set[str]:
    """Raises `Refusal` for an instruction whose effect no stand-in would see."""
    names, last = set(), None
    for each in instructions(code):
        if each.opname in _UNSEEN:
            raise Refusal(_UNSEEN[each.opname])
        if each.opname == "IS_OP" and last != ("LOAD_CONST", None):
            raise Refusal("tests whether two objects are the same")
        if each.opname == "LOAD_GLOBAL":
            names.add(each.argval)
        last = each.opname, each.argval
    return names.union(
        *(_globals_of(each) for each in code.co_consts if isinstance(each, CodeType))
    )


class _Function(StandIn):
    """One of torch's, whose call is a node, or any other, whose code is traced."""

    __slots__ = ()

    def __call__(self, *args: object, **kwargs: object) -> object:
        return self._notes.apply(self._real, args, kwargs)  # type: ignore[attr-defined]


class _Namespace(StandIn):
    __slots__ = ()

    def __getattr__(self, name: str) -> object:
        return self._notes.named(self._real, name)  # type: ignore[attr-defined]


class Tracer:
    """Makes one graph. With `by_index`, `layer_idx` is a number, so a graph serves one layer."""

    def __init__(self, by_index: bool) -> None:
        self._by_index = by_index
        self._nodes: list[Node] = []
        self._attributes: dict[tuple[str, ...], object] = {}
        self._names: dict[tuple[int, str], tuple[object, str, object]] = {}
        self._homes: dict[int, object] = {}

    def guards(self) -> Guards:
        """Also those of a refusal, which stands as long as they hold."""
        return Guards(tuple(self._attributes.items()), tuple(self._names.values()))

    def expect_method(self, module: nn.Module, name: str) -> None:
        """For one other than `forward`, which the class or the instance may come to replace."""
        self._attributes[name, "__func__"] = getattr(getattr(module, name), "__func__", ABSENT)
        if name in vars(module):
            raise Refusal(f"it has its own {name}")

    def trace(self, module: nn.Module, method: FunctionType, signature: Signature) -> Graph:
        (first, rank), *others = signature
        assert isinstance(rank, int)
        x = self.add("input", name=first)
        sizes = tuple(self.add("size", x, d) for d in range(rank))
        given = {
            name: self.add("input", name=name) if kind == GIVEN else kind for name, kind in others
        }
        arguments = given | {first: FirstInput(self, x._node, sizes)}
        itself = Holder(self, self.add("attribute")._node, module)
        try:
            with refusing_tests_for_none(lambda frame: _TRACED in frame.f_globals):
                result = self._operand(self._inlined(method)(itself, **arguments))
        except Refusal as refusal:
            raise Refusal(f"its {method.__name__} {refusal}") from None
        except Exception as error:
            cause = f"uses {error.name}" if isinstance(error, NameError) else "cannot be followed"
            raise Refusal(f"its {method.__name__} {cause}") from None
        busy = [node for node in self._nodes if node.op not in IDLE]
        kept = needed_for([x._node, *busy, *nodes_in(result)])
        return Graph([n for n in self._nodes if n in kept or n.op == "input"], result, rank)

    def add(self, op: str, /, *args: object, **fields: Any) -> Symbol:
        kwargs = self._operand(fields.pop("kwargs", {}))
        self._nodes.append(Node(op, self._operand(args), kwargs, **fields))
        return Symbol(self, self._nodes[-1])

    def _operand(self, value: Any) -> Any:
        """What a node holds of a value: other nodes, and constants."""
        if isinstance(value, StandIn):
            if value._node.op == "unknown":
                raise Refusal(f"uses {value._node.name}")
            return value._real if value._node.op == "constant" else value._node
        if type(value) in (tuple, list):
            return type(value)(map(self._operand, value))
        if type(value) is dict and all(type(key) is str for key in value):
            return {key: self._operand(item) for key, item in value.items()}
        if isinstance(value, slice):
            return slice(*self._operand((value.start, value.stop, value.step)))
        if isinstance(value, Node) or type(value) in _PLAIN or _is_interface(value):
            return value
        raise Refusal(f"passes on a {type(value).__name__}")

    def _inlined(self, function: FunctionType) -> Callable[..., object]:
        if function.__closure__:
            raise Refusal(f"uses {function.__code__.co_freevars[0].replace('__class__', 'super')}")
        home = self._homes.setdefault(id(function.__globals__), _Globals(function.__globals__))
        names = _globals_of(function.__code__) & function.__globals__.keys()
        own = {name: getattr(builtins, name) for name in _BUILTINS.split()}
        in_library = author_of(function).startswith("transformers.")
        own |= {"getattr": _getattr, "hasattr": lambda *both: _getattr(*both, ABSENT) is not ABSENT}
        own["isinstance"] = functools.partial(self._isinstance, in_library)
        scope = {name: self.named(home, name) for name in sorted(names)}
        scope |= {"__builtins__": own, _TRACED: True}
        defaults = tuple(self._value("a default", each) for each in function.__defaults__ or ())
        inlined = FunctionType(function.__code__, scope, argdefs=defaults)
        keywords = function.__kwdefaults__ or {}
        inlined.__kwdefaults__ = {name: self._value(name, each) for name, each in keywords.items()}
        return inlined

    def _isinstance(self, in_library: bool, value: object, classes: Any) -> bool:
        if not isinstance(value, StandIn) and classes in (bool, int, float):
            return isinstance(value, classes)
        # Transformers asks so whether a block has returned more than its hidden states.
        if in_library and classes is tuple and type(value) is Symbol and value._node.op == "call":
            object.__setattr__(value, "_node", self.add("untupled", value, function=untupled)._node)
            return False
        raise Refusal("depends on a type")

    def named(self, holder: object, name: str) -> object:
        value = getattr(holder, name)
        self._names[id(holder), name] = holder, name, value
        return value if holder is math else self._value(name, value)

    def _value(self, name: str, value: Any) -> object:
        """A list or a dict is unknown, since it could change and still be the same object."""
        constant = Node("constant")
        if type(value) in _PLAIN or (type(value) is tuple and {*map(type, value)} <= {*_PLAIN}):
            return value
        if isinstance(value, ModuleType):
            return _Namespace(self, Node("unknown", name=name), value)
        if _is_interface(value):
            return _Interface(self, constant, value)
        value = without_hub(value)
        if isinstance(value, FunctionType) or (callable(value) and _is_torchs(value)):
            return _Function(self, constant, value)
        return _Unknown(self, Node("unknown", name=name))

    def apply(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
        if not _is_torchs(function):
            return self._inlined(function)(*args, **kwargs)
        if function is nn.functional.dropout:
            given = inspect.signature(function).bind(*args, **kwargs).arguments
            if given.get("training") is False or given.get("p") == 0:
                return given["input"]
        if function is nn.functional.silu and kwargs.get("inplace") is False:
            del kwargs["inplace"]
        is_named = isinstance(function, FunctionType | BuiltinFunctionType)
        op = function.__name__ if is_named else "function"
        return self.add(op, *args, kwargs=kwargs, function=function)

    def attribute(self, holder: Holder, name: str) -> object:
        real, path = holder._real, (*filter(None, holder._node.name.split(".")), name)
        if not name.isidentifier():
            raise Refusal(f"reads the attribute {name!r}")
        if isinstance(real, nn.Module) and isinstance(getattr(type(real), name, None), property):
            raise Refusal(f"reads {'.'.join(path)}, which is computed")
        value = getattr(real, name, ABSENT)
        was_called = any(node.op == "call" and node.name == path[0] for node in self._nodes)
        if was_called and len(path) > 1 and (value is ABSENT or _is_plain(value)):
            raise Refusal(f"reads {'.'.join(path)} after a call that may have set it")
        if value is ABSENT:
            self._attributes[path] = ABSENT
            raise AttributeError(name)
        is_index = name == "layer_idx" and type(value) is int and not self._by_index
        if _is_plain(value) and not is_index:
            self._attributes[path] = copy.deepcopy(value)
            return _frozen(value)
        if isinstance(value, MethodType) and value.__self__ is real:
            self._attributes[(*path, "__func__")] = value.__func__
            if _is_torchs(value.__func__) or not isinstance(value.__func__, FunctionType):
                raise Refusal(f"calls {'.'.join(path)}")
            return functools.partial(self._inlined(value.__func__), holder)
        if isinstance(value, functools.partial) and not value.args and _is_plain(value.keywords):
            self._attributes[(*path, "keywords")] = dict(value.keywords)
            self._attributes[(*path, "func")] = value.func
            function: Any = self._value(name, value.func)
            return functools.partial(function, **value.keywords)
        if isinstance(value, FunctionType | BuiltinFunctionType):
            self._attributes[path] = value
            return self._value(name, value)
        self._attributes[path] = PRESENT
        symbol = self.add("attribute", name=".".join(path))
        return (
            symbol if is_index or isinstance(value, Tensor) else Holder(self, symbol._node, value)
        )

    def call(self, holder: Holder, args: tuple[object, ...], kwargs: dict[str, object]) -> object:
        name = holder._node.name
        if not isinstance(holder._real, nn.Module) or not name.isidentifier():
            raise Refusal(f"calls {name or 'itself'}")
        if any(type(each) in (list, dict) for each in (*args, *kwargs.values())):
            raise Refusal(f"gives {name} a list or a dict, which that may change")
        return self.add("call", *args, kwargs=kwargs, name=name, kind=_kind(holder._real))


class _Globals:
    """A function's globals as attributes, whether or not they are those of an imported module."""

    def __init__(self, names: dict[str, object]) -> None:
        self.__dict__ = names


class _Unknown(StandIn):
    __slots__ = ()

    def __getattr__(self, name: str) -> object:
        raise Refusal(f"uses {self._node.name}")


class _Interface(StandIn):
    """Transformers' table of attention functions, which is looked into when the graph runs."""

    __slots__ = ()

    def get_interface(self, *args: object) -> object:
        return self._notes.add("get_interface", self, *args)

    def __getitem__(self, name: object) -> object:
        return self._notes.add("__getitem__", self, name)


def _is_interface(value: object) -> bool:
    return type(value).__name__ == "AttentionInterface"


def _is_torchs(function: object) -> bool:
    return author_of(function).partition(".")[0] == "torch"


def _getattr(holder: object, name: str, *default: object) -> object:
    if isinstance(holder, Symbol):
        raise Refusal(f"looks for {name} on an argument or a result")
    return getattr(holder, name, *default)


def untupled(result: object) -> object:
    return result[0] if isinstance(result, tuple) else result
