"""The state that a model's code can reach besides the library modules' own attributes."""

import copy
import functools
import sys
from collections.abc import Callable, Iterator, Mapping
from types import CellType, FunctionType, MethodType, ModuleType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from .code import author_of, names_in

_LIBRARIES = ("torch", "transformers", "peft", "accelerate", "torch_metaltile")
_INTERFACES = ALL_ATTENTION_FUNCTIONS, ALL_MASK_ATTENTION_FUNCTIONS


def is_library(python_module: str) -> bool:
    package = python_module.partition(".")[0]
    return package in _LIBRARIES or package in sys.stdlib_module_names


class Outside:
    """The classes of a model's modules, the libraries' functions, and the globals and closures that
    anyone else's code names, however indirectly. It holds no module."""

    def __init__(self, model: nn.Module) -> None:
        self._classes = list({c: None for m in model.modules() for c in type(m).__mro__[:-1]})
        homes = {cls.__module__ for cls in self._classes if is_library(cls.__module__)}
        self._homes = [F, *(sys.modules[name] for name in sorted(homes))]
        self._globals: list[tuple[Mapping[str, object], str]] = []
        self._cells: list[CellType] = []
        seen: set[object] = set()
        for table in (
            *map(vars, self._classes),
            *map(vars, model.modules()),
            ALL_ATTENTION_FUNCTIONS,
        ):
            for value in table.values():
                self._follow(value, seen)

    def _follow(self, value: object, seen: set[object]) -> None:
        if isinstance(value, property):
            value = value.fget
        if isinstance(value, functools.partial):
            value = value.func
        if isinstance(value, MethodType | staticmethod | classmethod):
            value = value.__func__
        if not isinstance(value, FunctionType) or value in seen:
            return
        seen.add(value)
        self._follow(getattr(value, "__wrapped__", None), seen)
        if is_library(author_of(value)):
            return
        names = names_in(value.__code__)
        for holder in _namespaces(value.__globals__, names):
            for name in sorted(names & holder.keys()):
                self._globals.append((holder, name))
                self._follow(holder[name], seen)
        for cell in value.__closure__ or ():
            if cell != CellType():  # an empty one
                self._cells.append(cell)
                self._follow(cell.cell_contents, seen)

    def values(self) -> object:
        return (
            [list(vars(cls).values()) for cls in self._classes],
            [list(filter(_is_function, vars(home).values())) for home in self._homes],
            [(table._global_mapping, table) for table in _INTERFACES],
            self._named(),
        )

    def _named(self) -> list[object]:
        in_globals = [holder.get(name) for holder, name in self._globals]
        return in_globals + [cell.cell_contents for cell in self._cells]

    def saved(self, model: nn.Module) -> Callable[[], bool]:
        """A function that takes back what code from outside the libraries has changed since now.

        It tells whether that code had written to a tensor.
        """
        named = self._named()
        own = [vars(m) for m in model.modules() if not is_library(type(m).__module__)]
        copies = {id(each): (each, copy.copy(each)) for each in _containers([*own, *named], set())}
        tensors = {
            id(t): (t, t.detach().clone())
            for each in (named, *(each for each, _ in copies.values()))
            for t in _items(each)
            if type(t) is Tensor and t.layout == torch.strided and not t.is_meta
        }

        def restore() -> bool:
            for (holder, name), value in zip(self._globals, named, strict=False):
                if isinstance(holder, dict) and holder.get(name) is not value:
                    holder[name] = value
            for cell, value in zip(self._cells, named[len(self._globals) :], strict=True):
                cell.cell_contents = value
            for container, then in copies.values():
                if list(map(id, _items(container))) != list(map(id, _items(then))):
                    container.clear()
                    (container.extend if isinstance(container, list) else container.update)(then)
            written = [
                pair for pair in tensors.values() if not pair[0].allclose(pair[1], 0, 0, True)
            ]
            for tensor, then in written:
                tensor.copy_(then)
            return bool(written)

        return restore


_is_function = FunctionType.__instancecheck__


def _namespaces(own: dict[str, object], names: frozenset[str]) -> Iterator[Mapping[str, object]]:
    """A function's globals, and the attributes of the Python modules and classes that it names."""
    yield own
    for value in map(own.get, sorted(names)):
        if isinstance(value, ModuleType | type):
            origin = value.__name__ if isinstance(value, ModuleType) else value.__module__
            if not is_library(origin):
                yield vars(value)


def _items(container: Any) -> list[object]:
    return list(container.values() if isinstance(container, dict) else container)


def _containers(values: list[object], seen: set[int]) -> Iterator[Any]:
    for value in values:
        if isinstance(value, dict | list | set) and id(value) not in seen:
            seen.add(id(value))
            yield value
            yield from _containers(_items(value), seen)
