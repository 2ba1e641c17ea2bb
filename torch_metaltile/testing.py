"""For users' tests: holds one call to float64, with the checker of the package's own tests."""

import copy
import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from .manifest.calls import Arguments, differentiable, invoke, spared
from .manifest.loader import entries
from .manifest.model import Case, Entry, Kind
from .manifest.tolerance import Expected, check
from .manifest.verify import Leaves, check_unchanged, compare_gradients, copy_to, expectations
from .ops.packed_format import Packed

__all__ = ["assert_matches"]

Function = Callable[..., object]


@dataclass
class _Standard:
    """A call, and what it is held to."""

    function: Function
    reference: Function
    arguments: Arguments
    expected: list[Expected]
    leaves_in: Leaves
    gradient: Kind = "like_eager"
    written: tuple[str, ...] = ()
    # These two are for a reference of the user's: its form for float64, and its results' dtypes.
    wide_reference: Function | None = None
    dtypes: tuple[torch.dtype, ...] = ()


def assert_matches(
    op: Function,
    /,
    *args: object,
    reference: Function | None = None,
    gradients: bool = False,
    **kwargs: object,
) -> None:
    """Raises `AssertionError`, naming the worst element, unless `op(*args, **kwargs)` is right.

    An op of the package's is held to its `mt.reference` in float64, within its
    [bounds](../accuracy.md#accuracy). Any other function needs a `reference` in plain torch, which
    is run on the CPU on copies of the arguments: in float64, and as they are. A module is copied
    likewise. The function must give the dtypes of the second run, and may err twice as much, plus
    1 ulp; in float32, or by 1e-5 of the largest value. With `gradients`, those of the floating
    arguments are checked too, but not those of a module's parameters. No input may change.
    """
    if "out" in kwargs:
        raise TypeError("assert_matches: leave out out=; the result is what is checked")
    with torch.no_grad():
        standard = _of_any(op, reference, args, kwargs) if reference else _of_ours(op, args, kwargs)
        arguments = standard.arguments
        before = copy_to(arguments, "cpu", wide=False)
        outputs = invoke(standard.function, arguments)
    check_unchanged(standard.written, before, arguments)
    names = [f"result {i}" for i in range(len(outputs))] if len(outputs) != 1 else ["the result"]
    results = [*zip(names, outputs, strict=True), *((n, arguments[n]) for n in standard.written)]
    if not results or len(results) != len(standard.expected):
        raise AssertionError(
            f"there are {len(results)} results, and the reference has {len(standard.expected)}"
        )
    for i, ((name, got), expected) in enumerate(zip(results, standard.expected, strict=True)):
        if not isinstance(got, Tensor):
            raise AssertionError(f"{name} is {type(got).__name__}, not a tensor")
        if standard.dtypes and got.dtype != standard.dtypes[i]:
            raise AssertionError(
                f"{name} is {got.dtype}, but the reference gives {standard.dtypes[i]} for these "
                "arguments; if that is meant, cast the reference's result"
            )
        check(name, got, expected)
    if not gradients:
        return
    if not any(standard.leaves_in(arguments)):
        raise ValueError("assert_matches: gradients=True, but no argument has a gradient")
    with torch.enable_grad():
        layouts = [(y.shape, y.dtype) for y in outputs]
        compare_gradients(
            standard.function,
            standard.reference,
            arguments,
            standard.leaves_in,
            layouts,
            standard.gradient,
            wide_reference=standard.wide_reference,
        )


def _entry_of(op: Function) -> Entry:
    packet = getattr(op, "overloadpacket", op)
    name = getattr(packet, "__name__", "")
    entry = entries().get(name)
    if entry is None or packet not in (entry.wrapper, getattr(torch.ops.metaltile, name)):
        raise TypeError(
            f"assert_matches: {name or op!r} is not one of the package's ops, so it needs a "
            "reference: a function that computes the same in plain torch"
        )
    return entry


def _of_ours(op: Function, args: tuple[object, ...], kwargs: dict[str, object]) -> _Standard:
    entry = _entry_of(op)
    bound = inspect.signature(entry.wrapper).bind(*args, **kwargs).arguments
    arguments = {
        name: given
        for name, given in bound.items()
        if given is not None or name not in entry.inputs or not entry.inputs[name].optional
    }
    values: dict[str, object] = {name: kinds[0] for name, kinds in entry.dtype_variables.items()}
    for name, given in arguments.items():
        if any(isinstance(x, Packed) for x in tree_leaves(given, lambda x: isinstance(x, Packed))):
            raise TypeError(
                f"assert_matches: for a packed {name}, check mt.packed_{entry.name}, or give a "
                "reference"
            )
        if name in entry.params:
            values[name] = _plain(given)
        elif isinstance(given, int | float):
            arguments[name] = torch.tensor(given, dtype=torch.float32, device="cpu")
        elif isinstance(first := next(iter(tree_leaves(given)), None), Tensor):
            values |= dict.fromkeys(entry.inputs[name].dtype.names & {*values}, _plain(first.dtype))
    case = Case(entry, "given", values, tuple(arguments))
    written = tuple(name for name in entry.written if name in arguments)
    # First, so that bad arguments get the op's own error and not the reference's.
    invoke(op, spared(entry, arguments))
    return _Standard(
        op,
        entry.function("reference"),
        arguments,
        expectations(case, arguments),
        lambda given: differentiable(entry, {n: t for n, t in given.items() if t is not None}),
        entry.tolerance.gradient,
        written,
    )


def _plain(value: object) -> object:
    """As the manifest's expressions take it."""
    return str(value).removeprefix("torch.") if isinstance(value, torch.dtype) else value


def _floating(arguments: Arguments) -> Iterator[tuple[str, Tensor]]:
    for name, given in arguments.items():
        tensors = (leaf for leaf in tree_leaves(given) if isinstance(leaf, Tensor))
        yield from ((name, tensor) for tensor in tensors if tensor.is_floating_point())


def _on_cpu(reference: Function, wide: bool) -> Function:
    """A module has tensors of its own, which must follow the arguments."""
    if not isinstance(reference, torch.nn.Module):
        return reference
    module = copy.deepcopy(reference).cpu()
    return module.double() if wide else module


def _in_float64(reference: Function, /, *args: object, **kwargs: object) -> object:
    try:
        return reference(*args, **kwargs)
    except Exception as error:
        raise RuntimeError(
            f"assert_matches: the reference fails on float64 copies of the arguments: {error}\n"
            "It must take float64. Pass the tensors that it uses as arguments, or give a module"
        ) from error


def _of_any(
    op: Function, reference: Function, args: tuple[object, ...], kwargs: dict[str, object]
) -> _Standard:
    arguments = {f"argument {i}": given for i, given in enumerate(args)} | kwargs
    if not arguments:
        raise TypeError("assert_matches: give the tensors as arguments, to be copied to float64")

    def call(function: Function, first: object, /, **rest: object) -> object:
        given = [first, *rest.values()]
        return function(*given[: len(args)], **dict(zip(kwargs, given[len(args) :], strict=True)))

    plain = partial(call, _on_cpu(reference, wide=False))
    wide = partial(call, partial(_in_float64, _on_cpu(reference, wide=True)))
    # This run comes first, so that float64 is blamed only for what fails in float64 alone.
    eager = invoke(plain, copy_to(arguments, "cpu", wide=False))
    exact = invoke(wide, copy_to(arguments, "cpu", wide=True))
    expected = [Expected("like_eager", a.double(), b) for a, b in zip(exact, eager, strict=True)]
    dtypes = tuple(result.dtype for result in eager)
    return _Standard(
        partial(call, op), plain, arguments, expected, _floating, wide_reference=wide, dtypes=dtypes
    )
