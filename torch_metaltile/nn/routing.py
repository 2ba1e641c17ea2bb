"""Sends torch's functions on a packed tensor to the packed ops, or else to an unpacked copy."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._guards import TracingContext
from torch.utils._pytree import tree_leaves, tree_map_only

from ..ops import DEVICES, FLOATS
from ..ops.embedding import embedding_gather
from ..ops.linear import linear
from ..ops.packed import unpack
from ..ops.packed_format import Packed, unpack_reference
from .grouped import LowRank, grouped_linear, select_experts

aten = torch.ops.aten

_NOT_TRAINABLE = (
    "a packed weight cannot be trained. Train an adapter on it, such as PEFT's LoRA, or first make "
    "it dense: `model.dequantize()`, or for one layer `weight.data = weight.dequantize()` and then "
    "`weight.requires_grad_()`"
)
_READ_ONLY = (
    "this is an unpacked copy of part of a packed weight, so a write to it would be lost. Write to "
    "the weight itself, as in `weight[rows] = values`, which makes it dense"
)
# These need none of the values.
_ABOUT_THE_TENSOR = frozenset(
    {"__len__", "__hash__", "__dir__", "size", "dim", "stride", "numel", "nelement", "ndimension"}
    | {"storage_offset", "get_device"}
    | {"is_floating_point", "is_complex", "is_signed", "is_inference", "is_conj", "is_neg"}
    | {"is_pinned", "is_shared", "has_names", "register_hook", "_is_view", "_is_zerotensor"}
    | {"_use_count"}
)
_GROUPED = frozenset(("_grouped_mm", "grouped_mm_fallback"))
# Of a tensor's attributes, only these are about its values.
_VALUE_ATTRIBUTES = frozenset(("data", "data=", "T", "mT", "H", "mH", "real"))


def _unpacked(packed: Packed, dtype: torch.dtype) -> Tensor:
    return (unpack if packed.device.type in DEVICES else unpack_reference)(packed, dtype)


def shape_of(packed: Packed, transposed: bool) -> tuple[int, ...]:
    *stack, height, width = packed.shape
    return (*stack, width, height) if transposed else (*stack, height, width)


class _Unpacking(Tensor):
    """A tensor that is unpacked for each function of torch's that needs its values."""

    def dequantize(self) -> Tensor:
        """The values, as an ordinary tensor."""
        raise NotImplementedError

    def _take(self, values: Tensor) -> None:
        """Keeps `values`, which are its own after a function has written to them."""
        raise RuntimeError(_READ_ONLY)

    @classmethod
    def __torch_function__(
        cls,
        func: Callable[..., Any],
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        result = None
        if func is F.linear:
            result = _linear(*args, **kwargs)
        elif func is F.embedding:
            result = _embedding(*args, **kwargs)
        elif not torch.compiler.is_dynamo_compiling():
            return _call(func, args, kwargs)
        if result is not None:
            return result
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls,
        func: torch._ops.OpOverload,
        types: Sequence[type],
        args: Sequence[Any] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> object:
        """For callers in C++, such as autograd and DDP, and for torch.compile."""
        kwargs, first = kwargs or {}, args[0]
        if isinstance(first, Routed) and func in (aten.detach.default, aten.alias.default):
            return first._alias()
        if func is aten.copy_.default and isinstance(first, _Unpacking):
            if torch.equal(first.dequantize(), args[1]):  # as after DDP's broadcast
                return first
            raise RuntimeError("a packed weight cannot be given other values from C++")
        for position, argument in enumerate(func._schema.arguments):
            given = args[position] if position < len(args) else kwargs.get(argument.name)
            written = argument.alias_info is not None and argument.alias_info.is_write
            if written and any(isinstance(each, _Unpacking) for each in tree_leaves(given)):
                raise RuntimeError(f"{func} cannot write to a packed weight")
        args, kwargs = tree_map_only(_Unpacking, lambda each: each.dequantize(), (args, kwargs))
        return func(*args, **kwargs)


class Routed(_Unpacking):
    """A whole packed matrix, or a stack of them."""

    # Whether the tensor is the transpose of `packed`, in its last two dimensions.
    transposed = False

    @property
    def packed(self) -> Packed:
        raise NotImplementedError

    def dequantize(self) -> Tensor:
        """The values, as an ordinary tensor."""
        values = _unpacked(self.packed, self.dtype)
        return values.mT.contiguous() if self.transposed else values

    def _alias(self) -> Tensor:
        """Another tensor with the same codes and scales."""
        raise NotImplementedError

    def _as_parameter(
        self, func: Callable[..., Any], name: str, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> object:
        """What a module does to its parameters. `NotImplemented` for any other function."""
        raise NotImplementedError


class _Derived(_Unpacking):
    """What stays packed of a weight: its transpose, one expert, or its sum with low-rank terms."""

    def __new__(
        cls,
        packed: Packed,
        dtype: torch.dtype,
        additions: tuple[LowRank, ...],
        transposed: bool = False,
    ) -> "_Derived":
        shape = shape_of(packed, transposed)
        return Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=packed.device)

    def __init__(
        self,
        packed: Packed,
        dtype: torch.dtype,
        additions: tuple[LowRank, ...],
        transposed: bool = False,
    ) -> None:
        self.packed, self.additions, self.transposed = packed, additions, transposed

    def dequantize(self) -> Tensor:
        values = _unpacked(self.packed, self.dtype)
        for left, right, scaling in self.additions:
            values = values + (left @ right * scaling).to(self.dtype)
        return values.mT if self.transposed else values


class _View(_Unpacking):
    """A view of an unpacked copy, which must not be taken for a view of the weight."""

    def __new__(cls, values: Tensor) -> "_View":
        return Tensor._make_wrapper_subclass(
            cls, values.shape, values.stride(), dtype=values.dtype, device=values.device
        )

    def __init__(self, values: Tensor) -> None:
        self.values_ = values

    def dequantize(self) -> Tensor:
        return self.values_


def _view(values: Tensor) -> Tensor:
    """One with a gradient is of a sum with an adapter, and autograd must see it as it is."""
    return values if values.requires_grad else _View(values)


def _matrix(weight: object, transposed: bool) -> tuple[Packed, tuple[LowRank, ...]] | None:
    """The terms of `weight`, if it is packed, and is or is not a transpose, as asked."""
    if isinstance(weight, Routed) and weight.transposed == transposed:
        return weight.packed, ()
    if type(weight) is _Derived and weight.transposed == transposed:
        return weight.packed, weight.additions
    return None


def packed_of(weight: Tensor) -> Packed | None:
    """The `Packed` that has just this tensor's shape and values, if it is held as one."""
    terms = _matrix(weight, transposed=False)
    return None if terms is None or terms[1] else terms[0]


def _linear(
    input: Tensor, weight: Tensor, bias: Tensor | None = None, transposed: bool = False
) -> Tensor | None:
    terms = _matrix(weight, transposed)
    if terms is None or terms[0].codes.dim() != 2 or not _ops_take(input):
        return None
    y = linear(input, terms[0], bias)
    for left, right, scaling in terms[1]:
        y = y + input @ right.T @ left.T * scaling
    return y


def _ops_take(x: Tensor) -> bool:
    return not isinstance(x, _Unpacking) and x.dtype in FLOATS and x.device.type in DEVICES


def _embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    *for_gradients: object,
    **also_for_gradients: object,
) -> Tensor | None:
    is_table = isinstance(weight, Routed) and not weight.transposed
    if not is_table or max_norm is not None or input.device.type not in DEVICES:
        return None
    assert isinstance(weight, Routed)
    packed = weight.packed
    # Our op gives zeros for such an id, and torch raises. A step that is replayed cannot ask.
    if input.is_cpu and input.numel() and _may_read():
        lowest, highest = input.aminmax()
        if lowest < 0 or highest >= len(packed.codes):
            raise IndexError(f"index out of range: the embedding has {len(packed.codes)} rows")
    return embedding_gather(packed, input, out_dtype=weight.dtype)


def _may_read() -> bool:
    return not torch.compiler.is_compiling() and not torch._C._len_torch_dispatch_stack()


def _call(func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> object:
    name = getattr(func, "__name__", "").partition(".")[0]
    is_attribute = name in ("__get__", "__set__", "__delete__")
    if is_attribute:
        name = func.__self__.__name__ + "=" * (name == "__set__")  # type: ignore[attr-defined]
    asks_to_train = name in ("requires_grad_", "requires_grad=")
    if asks_to_train and next(iter((*args[1:], *kwargs.values())), True):
        raise RuntimeError(_NOT_TRAINABLE)
    if (
        name not in _VALUE_ATTRIBUTES
        if is_attribute
        else asks_to_train or name in _ABOUT_THE_TENSOR
    ):
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs)
    # While torch.compile finds a graph's shapes, it can take only ordinary tensors for results.
    is_traced = TracingContext.try_get() is not None
    if not is_traced and (result := _while_packed(func, name, args, kwargs)) is not None:
        return result
    if args and isinstance(args[0], Routed):
        answer = args[0]._as_parameter(func, name, args[1:], kwargs)
        if answer is not NotImplemented:
            return answer
    elif name == "data=" and isinstance(args[0], _Unpacking):
        raise RuntimeError(_READ_ONLY)
    elif name == "data":
        return args[0]
    if is_traced:
        args, kwargs = tree_map_only(_Unpacking, lambda each: each.dequantize(), (args, kwargs))
        return func(*args, **kwargs)
    return _on_copies(func, args, kwargs)


def _while_packed(
    func: Callable[..., Any], name: str, args: Sequence[Any], kwargs: dict[str, Any]
) -> Tensor | None:
    """The result, if it is a product that needs no unpacked copy, or a step towards one."""
    if name in ("mm", "matmul", "__matmul__") and len(args) == 2 and not kwargs:
        return _linear(args[0], args[1], transposed=True)
    if name in _GROUPED and len(args) > 1 and (terms := _matrix(args[1], transposed=True)):
        options = dict(kwargs)
        ends = args[2] if len(args) == 3 else options.pop("offs", None)
        if ends is None or any(option is not None for option in options.values()):
            return None
        return grouped_linear(args[0], terms[0], ends, func, terms[1])
    transposed = bool(args) and getattr(args[0], "transposed", False)
    if not args or (terms := _matrix(args[0], transposed)) is None:
        return None
    (packed, additions), dtype, dims = terms, args[0].dtype, terms[0].codes.dim()
    swaps_last = name == "transpose" and sorted(d % dims - dims for d in args[1:]) == [-2, -1]
    if swaps_last or name == "mT" or (name in ("T", "t") and dims == 2):
        return _Derived(packed, dtype, additions, not transposed)
    if name == "baddbmm" and len(args) == 3 and kwargs.keys() <= {"alpha"} and dims == 3:
        # This is how PEFT adds an adapter to a stack of experts.
        left, right = (args[2].mT, args[1].mT) if transposed else args[1:]
        addition = LowRank(left, right, kwargs.get("alpha", 1))
        return _Derived(packed, dtype, (*additions, addition), transposed)
    return (
        _indexed(packed, dtype, additions, transposed, args[1]) if name == "__getitem__" else None
    )


def _indexed(
    packed: Packed, dtype: torch.dtype, additions: tuple[LowRank, ...], transposed: bool, index: Any
) -> Tensor | None:
    """Unpacks no more than the rows or the experts that are asked for."""
    is_ids = type(index) is Tensor and index.dtype in (torch.int32, torch.int64)
    is_one = type(index) is int or (is_ids and index.dim() == 0)
    if not (is_one or isinstance(index, slice) or (is_ids and index.dim() == 1)):
        return None
    if packed.codes.dim() == 3:
        chosen = packed.expert(index) if is_one else select_experts(packed, index)
        terms = tuple(LowRank(left[index], right[index], by) for left, right, by in additions)
        part = _Derived(chosen, dtype, terms, transposed)
        return part if is_one or not is_ids else part.dequantize()
    if additions or transposed:
        return None
    rows = packed.map_rows(lambda part: torch.atleast_2d(part[index]).contiguous())
    values = _unpacked(rows, dtype)[0] if is_one else _unpacked(rows, dtype)
    return values if is_ids and not is_one else _View(values)


def _on_copies(func: Callable[..., Any], args: Sequence[Any], kwargs: dict[str, Any]) -> object:
    """Calls any function on unpacked copies, and keeps what it writes to them."""
    copies: dict[int, tuple[_Unpacking, Tensor, int]] = {}
    with_gradients = torch.is_grad_enabled()

    def unpacked(weight: _Unpacking) -> Tensor:
        if id(weight) not in copies:
            # An inference tensor would not count its writes.
            with torch.inference_mode(False), torch.set_grad_enabled(with_gradients):
                values = weight.dequantize()
                values = values.clone() if values.is_inference() else values
            copies[id(weight)] = weight, values, values._version
        return copies[id(weight)][1]

    args, kwargs = tree_map_only(_Unpacking, unpacked, (args, kwargs))
    result = func(*args, **kwargs)
    for weight, values, version in copies.values():
        if values._version != version:
            weight._take(values)
            result = weight if result is values else result
        elif getattr(func, "__name__", "") != "contiguous":
            result = _guarding_views(result, values)
    return result


def _guarding_views(result: object, values: Tensor) -> object:
    if type(result) in (tuple, list):
        return type(result)(_guarding_views(each, values) for each in result)  # type: ignore[attr-defined,call-arg]
    is_view = type(result) is Tensor and torch._C._is_alias_of(result, values)  # type: ignore[attr-defined]
    return _view(result) if is_view else result  # type: ignore[arg-type]
