"""A packed matrix as a module's parameter.

PEFT, TRL and transformers read `module.weight`, slice it, convert it and add to it in place. So the
modules keep their classes, and it is the weight that knows how it is stored.
"""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch._guards import TracingContext
from torch.utils._pytree import tree_map_only

from ..ops import FLOATS
from ..ops.packed_format import Kind, Packed
from .routing import Routed, packed_of, shape_of

# Of a pickle, and of a state dict's entries. docs/quantized.md describes both.
FORMAT = 1
# The `quantization_method` of a transformers model that has such weights.
METHOD = "metaltile"
PARTS = ("codes", "scales", "offsets", "factor")
# Bits, kind, dtype, and whether it is transposed.
_Description = tuple[int, Kind, torch.dtype, bool]
_CONVERSIONS = frozenset(("to", "cpu", "cuda", "float", "half", "bfloat16", "type_as"))


class _UnlessConverted:
    """A method that the result of a parameter's conversion lacks.

    `Module.to` swaps a parameter with a result that has `__tensor_flatten__`, which fails once
    torch.compile or a graph refers to the parameter. Any other result it assigns to `data`.
    """

    def __init__(self, method: Callable[..., object]) -> None:
        self._method = method

    def __get__(self, weight: "PackedWeight | None", cls: type) -> Callable[..., object]:
        if weight is not None and weight._is_converted:
            raise AttributeError(self._method.__name__)
        return self._method.__get__(weight, cls)


class PackedWeight(Routed):
    """A `Packed` matrix as a frozen tensor, to be the weight of a layer or of a stack of experts.

    `dtype` is that of the layer's results: a conversion changes it, and never the scales. Products
    and look-ups run on the packed ops, and other functions on an unpacked copy. A write, such as
    the merge of an adapter, turns this very object into an ordinary dense tensor.

    With `transposed` it stands for the transpose, as experts that are held `[E, in, out]` need.
    """

    codes: Tensor
    scales: Tensor
    offsets: Tensor | None
    factor: Tensor | None
    bits: int
    kind: Kind
    # The weight whose `data` or `detach()` this is, and which a write must reach too.
    _owner: Tensor | None = None
    _is_converted = False

    def __new__(
        cls, packed: Packed, dtype: torch.dtype, transposed: bool = False
    ) -> "PackedWeight":
        shape = shape_of(packed, transposed)
        return Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=packed.device)

    def __init__(self, packed: Packed, dtype: torch.dtype, transposed: bool = False) -> None:
        self.codes, self.scales, self.offsets, self.bits, self.kind, self.factor = packed
        self.transposed = transposed

    @property
    def packed(self) -> Packed:
        return Packed(self.codes, self.scales, self.offsets, self.bits, self.kind, self.factor)

    def element_size(self) -> float:  # type: ignore[override]
        """Bytes for each weight, scales included, so that a model's size adds up."""
        return self.nbytes / self.numel()

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        return self.packed.nbytes

    # `nn.Parameter(weight)` marks the result of `detach` in this way.
    @property
    def _is_param(self) -> bool:
        return vars(self).get("is_parameter", False)

    @_is_param.setter
    def _is_param(self, value: bool) -> None:
        vars(self).update(is_parameter=value, _owner=None)

    def _take(self, values: Tensor) -> None:
        owner = self._owner
        if isinstance(owner, PackedWeight):
            owner._take(values)
        elif owner is not None:
            raise RuntimeError("the weight that this came from has changed: take its `data` again")
        self._become(values)

    def _become(self, values: Tensor) -> None:
        """As `torch.utils.swap_tensors`, which refuses a tensor that has a weak reference."""
        with torch.inference_mode(False):
            other = nn.Parameter(values, requires_grad=False) if self._is_param else values.detach()
        torch._C._swap_tensor_impl(self, other)
        self.__class__, other.__class__ = other.__class__, self.__class__  # type: ignore[assignment]
        self.__dict__, other.__dict__ = other.__dict__, self.__dict__

    def _alias(self) -> Tensor:
        return PackedWeight(self.packed, self.dtype, self.transposed)

    def _as_parameter(
        self, func: Callable[..., Any], name: str, args: Sequence[Any], kwargs: dict[str, Any]
    ) -> object:
        if name in ("data", "detach"):
            alias = PackedWeight(self.packed, self.dtype, self.transposed)
            alias._owner = self
            return alias
        if name == "data=":
            given = args[0]
            is_same = type(given) is PackedWeight and given._owner is self
            if not is_same and given is not self:
                self._become(given)
            return None
        if name == "_has_compatible_shallow_copy_type":
            return True
        if name == "clone":
            return PackedWeight(copy.deepcopy(self.packed), self.dtype, self.transposed)
        if name in _CONVERSIONS:
            target = func(torch.empty(0, dtype=self.dtype, device=self.device), *args, **kwargs)
            if target.dtype in FLOATS:
                converted = PackedWeight(
                    self.packed.to(target.device), target.dtype, self.transposed
                )
                converted._is_converted = self._is_param
                if (target.dtype, target.device) == (self.dtype, self.device):
                    converted._owner = None if kwargs.get("copy") else self
                return converted
        if name == "copy_" and type(args[0]) is PackedWeight and args[0].shape == self.shape:
            self._take(args[0].to(self.device, self.dtype).clone())
            return self
        if name == "share_memory_":
            tree_map_only(Tensor, Tensor.share_memory_, self.packed)
            return self
        # The codes' address tells weights apart. Code that hands addresses to a kernel first asks
        # for a contiguous tensor, and so gets an unpacked one.
        if name == "untyped_storage" and TracingContext.try_get():
            with torch._C.DisableTorchFunctionSubclass():  # a fake copy needs the wrapper's own
                return func(self)
        if name in ("data_ptr", "untyped_storage"):
            return func(self.codes)
        return False if name == "is_contiguous" else NotImplemented

    def __repr__(self, *, tensor_contents: object = None) -> str:  # type: ignore[override]
        return (
            f"PackedWeight({self.bits}-bit {self.kind}, group_size={self.packed.group_size}, "
            f"size={tuple(self.shape)}, dtype={self.dtype}, device='{self.device}')"
        )

    def __reduce_ex__(self, protocol: object) -> tuple[object, ...]:
        return _rebuild, (FORMAT, tuple(self.packed), self.dtype, self._is_param, self.transposed)

    def __deepcopy__(self, memo: dict[int, object]) -> Tensor:
        fields = copy.deepcopy(tuple(self.packed), memo)
        return _rebuild(FORMAT, fields, self.dtype, self._is_param, self.transposed)

    @_UnlessConverted
    def __tensor_flatten__(self) -> tuple[list[str], _Description]:
        names = [name for name in PARTS if getattr(self, name) is not None]
        return names, (self.bits, self.kind, self.dtype, self.transposed)

    @staticmethod
    def __tensor_unflatten__(
        parts: dict[str, Tensor], rest: _Description, size: object, stride: object
    ) -> "PackedWeight":
        bits, kind, dtype, transposed = rest
        return PackedWeight(Packed(**parts, bits=bits, kind=kind), dtype, transposed)


def require_format(version: int) -> None:
    if version != FORMAT:
        raise RuntimeError(
            f"this packed weight was stored in format {version}, and this version of "
            f"torch_metaltile reads formats up to {FORMAT}; upgrade it"
        )


def _rebuild(
    version: int,
    fields: tuple[Any, ...],
    dtype: torch.dtype,
    is_param: bool,
    transposed: bool = False,
) -> Tensor:
    require_format(version)
    weight = PackedWeight(Packed(*fields), dtype, transposed)
    weight._is_param = is_param
    return weight


def stored(weight: Tensor) -> Tensor | Packed:
    """A weight as the ops take it. Of a transposed `PackedWeight`, they take the `mT`."""
    packed = packed_of(weight)
    return weight if packed is None else packed
