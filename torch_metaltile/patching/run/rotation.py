"""Finds out which form of RoPE a traced rotation is, and runs it on the fused ops."""

import itertools
import weakref
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes

from ...ops import FLOATS
from ...ops.rope import qk_norm_rope, rope, rope_reference
from ..read.attention import Rotation
from ..read.blocks import Norm, Refusal
from ..read.graph import Graph, needed_for
from ..read.norms import child_norm
from ..tracing import run_while_tracing
from .program import Context, function_of

# `interleaved` and `half_tables` as for the op, and whether only the tables' first half is read.
_FORMS = (
    (False, False, False),
    (False, True, False),
    (True, True, True),
    (True, True, False),
    (True, False, False),
)
# One of those, and then the results' dtype. A plain tuple, which Dynamo takes for a constant.
Form = tuple[bool, bool, bool, torch.dtype]

_numbers = itertools.count()
_probes: "weakref.WeakValueDictionary[int, Probe]" = weakref.WeakValueDictionary()


class Probe:
    """The polynomial of a rotation, and what has been found out about it at each size."""

    def __init__(self, graph: Graph, rotation: Rotation) -> None:
        self._heads = rotation.heads
        inputs = [rotation.cos, rotation.sin, *(each.source for each in rotation.heads)]
        results = [each.result for each in rotation.heads]
        inner = needed_for(results, inputs)
        self._original: Callable[..., list[Tensor]]
        self._original = function_of([n for n in graph.nodes if n in inner], inputs, results)
        self._forms: dict[object, Form | None] = {}
        # Dynamo can hand only constants to `_form`.
        self.number = next(_numbers)
        _probes[self.number] = self

    def form(self, *key: int | torch.dtype) -> Form | None:
        if key not in self._forms:
            with (
                _disable_current_modes(),
                torch.device("cpu"),
                torch.autocast("cpu", enabled=False),
            ):
                self._forms[key] = self._find(*key)  # type: ignore[arg-type]
        return self._forms[key]

    def _run(self, heads: Tensor, tables: Tensor) -> list[Tensor]:
        given = [
            x.transpose(1, 2) if own.tokens_first else x
            for x, own in zip(heads, self._heads, strict=False)
        ]
        return self._original(*tables, *given)

    def _find(
        self, width: int, angles: int, rank: int, dtype: torch.dtype, table_dtype: torch.dtype
    ) -> Form | None:
        generator = torch.Generator().manual_seed(0)
        # Equal sizes would hide an exchange of two axes.
        heads = torch.randn(2, 2, 3, 5, width, generator=generator, dtype=torch.float64)
        tables = torch.randn(2, *(2, 5, angles)[-rank:], generator=generator, dtype=torch.float64)
        try:
            got = torch.stack(self._run(heads, tables)).double()
            [result_dtype] = {y.dtype for y in self._run(heads.to(dtype), tables.to(table_dtype))}
        except (RuntimeError, IndexError, ValueError):
            return None
        for interleaved, half_tables, halved in _FORMS:
            cos, sin = tables[..., : angles // 2] if halved else tables
            rotated = cos.shape[-1] * (1 + half_tables)
            if rotated > width or rotated % 2:
                continue
            both = rope_reference(
                heads[0], heads[1], cos, sin, interleaved=interleaved, half_tables=half_tables
            )
            expected = torch.stack(both)[: len(got)]
            if got.shape == expected.shape and torch.allclose(got, expected, 2e-6, 2e-6):
                return interleaved, half_tables, halved, result_dtype
        return None


@run_while_tracing
def _form(number: int, *key: int | torch.dtype) -> Form | None:
    return _probes[number].form(*key)


class Rotate(NamedTuple):
    """What a shortcut knows of a rotation."""

    probe: Probe
    # For the query and, if there is one, the key: whether it comes with its tokens first, and the
    # name of the child that normalises it. Either each has a norm, or neither.
    tokens_first: tuple[bool, ...]
    norms: tuple[str, ...]


class Prepared(NamedTuple):
    """The arguments of `rope` or `qk_norm_rope`."""

    q: Tensor
    k: Tensor
    cos: Tensor
    sin: Tensor
    norms: tuple[Norm, Norm] | None
    interleaved: bool
    half_tables: bool
    dtype: torch.dtype


def _norms(module: nn.Module, names: tuple[str, ...], x: Tensor) -> tuple[Norm, Norm] | None:
    """If one op can take both in. Its norms give the dtype of x, which they must have too."""
    try:
        q, k = child_norm(module, names[0], 4), child_norm(module, names[-1], 4)
    except Refusal:
        return None
    if q[1:] != k[1:] or (q.weight is None) != (k.weight is None):
        return None
    for weight in q.weight, k.weight:
        if weight is not None and weight.shape != x.shape[-1:]:
            return None
    return q, k


def prepared(
    module: nn.Module, how: Rotate, cos: Tensor, sin: Tensor, heads: tuple[Tensor, ...]
) -> Prepared | None:
    first, last = heads[0], heads[-1]
    if not all(type(x) is Tensor for x in (cos, sin, first, last)) or cos.dim() not in (2, 3):
        return None
    if first.dim() != 4 or last.dim() != 4 or first.dtype not in FLOATS or cos.dtype not in FLOATS:
        return None
    q = first.transpose(1, 2) if how.tokens_first[0] else first
    k = last.transpose(1, 2) if how.tokens_first[-1] else last
    fits = cos.shape[-2] == q.shape[2] and (
        cos.dim() == 2 or cos.shape[0] == 1 or cos.shape[0] == len(q)
    )
    alike = (k.dtype, len(k), k.shape[2:], sin.dtype, sin.shape) == (
        q.dtype,
        len(q),
        q.shape[2:],
        cos.dtype,
        cos.shape,
    )
    norms = _norms(module, how.norms, q) if how.norms else None
    if not (fits and alike) or (how.norms and norms is None):
        return None
    dtype = q.dtype
    if norms is not None and norms[0].weight is not None and norms[0].rounding == "llama":
        dtype = torch.promote_types(dtype, norms[0].weight.dtype)
    form = _form(how.probe.number, int(q.shape[3]), int(cos.shape[-1]), cos.dim(), dtype, cos.dtype)
    if form is None:
        return None
    interleaved, half_tables, halved, dtype = form
    if halved:
        cos, sin = cos[..., : cos.shape[-1] // 2], sin[..., : sin.shape[-1] // 2]
    return Prepared(
        q, k if len(heads) == 2 else k[:, :0], cos, sin, norms, interleaved, half_tables, dtype
    )


def rotated(
    module: nn.Module, context: Context, how: Rotate, cos: Tensor, sin: Tensor, *heads: Tensor
) -> tuple[Tensor, ...] | None:
    ready = prepared(module, how, cos, sin, heads)
    if ready is None:
        return None
    q, k, cos, sin, norms, interleaved, half_tables, dtype = ready
    if norms is None:
        both = rope(
            q, k, cos, sin, interleaved=interleaved, half_tables=half_tables, out_dtype=dtype
        )
    else:
        (q_weight, eps, offset, rounding), k_norm = norms
        both = qk_norm_rope(
            q,
            k,
            q_weight,
            k_norm.weight,
            cos,
            sin,
            eps,
            weight_offset=offset,
            rounding=rounding,
            interleaved=interleaved,
            half_tables=half_tables,
            out_dtype=dtype,
        )
    return tuple(both[: len(heads)])
