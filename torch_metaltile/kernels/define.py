"""`mt.elementwise` and `mt.kernel`. csrc/ops/user.cpp runs the ops that they define."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from .._build.cache import digest
from .._native import catalogue, copied_into, extension
from ..ops import batching
from . import text
from .code import Code
from .signature import (
    Operand,
    Role,
    Signature,
    backward_of_rows,
    check_identifier,
    check_names,
    is_fixed,
    of_rows,
)

_defining = threading.Lock()


@dataclass(frozen=True)
class _Pass:
    """The forward or the backward half of an op."""

    signature: Signature
    codes: list[Code]
    write: Callable[[str, Signature], str]  # the kernel with this name


def elementwise(
    name: str, inputs: str, value: str, gradients: Mapping[str, str] | None = None
) -> Callable[..., Tensor]:
    """A new op, whose result is the Metal expression `value` of each element of its inputs.

    `inputs` names them, as in `"x u"`. `gradients` maps an input to the expression of its gradient,
    in which `dy` is the result's. The op broadcasts, takes `out=`, and keeps the
    [rules](../accuracy.md) of the package's own. [Kernels of one's own](../kernels.md) lists the
    functions.
    """
    with _naming("elementwise", name):
        if not isinstance(inputs, str) or not (names := inputs.replace(",", " ").split()):
            raise ValueError(f"inputs must be a string of names such as 'x u', but is {inputs!r}")
        check_names([*names, "dy"])
        if not isinstance(gradients, Mapping | None):
            raise TypeError(f"gradients must map names to expressions, but is {gradients!r}")
        if unknown := [each for each in gradients or () if each not in names]:
            raise ValueError(f"gradients has {unknown[0]!r}, which is not one of the inputs")
        formula = Code.expression("value", value)
        forward = _Pass(
            Signature([*map(Operand, names)], [Operand("_y")]),
            [formula],
            partial(text.elementwise, formulas=[formula]),
        )
        backward = None
        if gradients:
            slopes = [Code.expression(f"the gradient of {x}", gradients[x]) for x in gradients]
            saved = [Operand(x) for x in names if any(x in slope.words for slope in slopes)]
            taken = [Operand("dy"), *saved, Operand("_wanted", Role.WANTED)]
            signature = Signature(taken, [Operand(f"_{x}_") for x in gradients])
            backward = _Pass(signature, slopes, partial(text.elementwise, formulas=slopes))
        return _define(name, forward, backward, list(gradients or ()))


def kernel(
    name: str, source: str, inputs: str, outputs: str, backward: str | None = None
) -> Callable[..., Any]:
    """A new op, which runs the Metal statements `source` once for each row of its inputs.

    `inputs` and `outputs` give the tensors' last dimensions, as in `"x[C] weight[C] eps"` and
    `"y[C] float scale[]"`; the dimensions before those broadcast. `backward` is the source that
    writes the gradients, such as `dx` from `dy`. [Kernels of one's own](../kernels.md) describes
    the primitives.
    """
    with _naming("kernel", name):
        signature = of_rows(inputs, outputs, backward is not None)
        code = Code.statements("source", source)
        forward = _Pass(signature, [code], partial(text.rows, code=code))
        if backward is None:
            return _define(name, forward, None, [])
        code = Code.statements("backward", backward)
        signature = backward_of_rows(signature, code.words)
        reverse = _Pass(signature, [code], partial(text.rows, code=code))
        return _define(name, forward, reverse, [each.name[1:] for each in signature.outputs])


@contextlib.contextmanager
def _naming(function: str, name: str) -> Iterator[None]:
    check_identifier(f"{function}: the name", name)
    try:
        yield
    except (TypeError, ValueError) as error:
        raise type(error)(f"{name}: {error}") from None


def _define(
    name: str, forward: _Pass, backward: _Pass | None, differentiated: list[str]
) -> Callable[..., Any]:
    """The op's own name ends in a digest, so that no cache or graph mistakes old code for new."""
    passes = [each for each in (forward, backward) if each]
    meaning = [(each.signature, [code.text for code in each.codes]) for each in passes]
    unique = f"{name}_{digest(repr(meaning).encode())[:12]}"
    with _defining:
        is_new = not hasattr(torch.ops.metaltile_user, unique)
        saves = []
        if backward:
            _register(f"{name}_backward", f"{unique}_backward", backward, is_backward=True)
            taken = backward.signature.inputs[len(forward.signature.outputs) :]
            saves = [each.name for each in taken if each.is_tensor]
        _register(name, unique, forward, saves, differentiated)
        op = getattr(torch.ops.metaltile_user, unique)
        if is_new and forward.signature.widths:
            with_rows = {each.name for each in forward.signature.inputs if each.width}
            batching.register(op.default, partial(batching.by_rows, with_rows))
        elif is_new:
            batching.register(op.default, batching.by_elements)
    return _function(name, op, forward.signature)


def _register(
    name: str,
    unique: str,
    half: _Pass,
    saves: list[str] | None = None,
    differentiated: list[str] | None = None,
    is_backward: bool = False,
) -> None:
    signature, widths = half.signature, half.signature.widths
    catalogue.add(unique, f"user_{name}", half.write(unique, signature))
    schemas = [signature.schema(unique)]
    if not widths and not is_backward:
        inputs = ", ".join(each.in_schema for each in signature.inputs)
        schemas.append(f"{unique}.out({inputs}, *, Tensor(a!) out) -> Tensor(a!)")
    torch.ops.metaltile_host.define_user_op(
        name,
        schemas,
        "".join(each.role.value for each in signature.operands),
        [widths.index(each.width) if each.width else -1 for each in signature.operands],
        [int(width) if is_fixed(width) else -1 for width in widths],
        saves or [],
        differentiated or [],
        is_backward,
    )


def _function(name: str, op: Any, signature: Signature) -> Callable[..., Any]:
    traced, takes_out = op.default, not signature.widths
    fast = extension.fast_call(traced.name(), traced)

    def call(*args: Any, out: Tensor | None = None, **kwargs: Any) -> Any:
        if out is None:
            return traced(*args, **kwargs) if is_compiling() else fast(*args, **kwargs)
        if not takes_out:
            raise TypeError(f"{name}: only an elementwise op takes out=")
        if is_compiling():
            return copied_into(name, out, traced(*args, **kwargs))
        return op.out(*args, **kwargs, out=out)

    call.__name__ = call.__qualname__ = name
    # Pickle then finds it, if the user's module keeps it under its name.
    call.__module__ = sys._getframe(3).f_globals.get("__name__", "__main__")
    call.__doc__ = signature.schema(name)
    # torch.compile limits how often it compiles one code object, so each op gets its own.
    call.__code__ = call.__code__.replace(co_name=name)
    call.__dict__["op"] = traced
    return call
