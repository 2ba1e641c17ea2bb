"""Logits that are computed when they are first read, since the fused loss does not need them."""

import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ...ops import product

aten = torch.ops.aten

_ADVICE = "Read them sooner, or use mt.patch(model, fused_loss=False), which always computes them"


def checksums(rows: Tensor) -> Tensor:
    """Of each row's bits. A fused optimizer, or a write to `.data`, leaves `_version` as it was."""
    bits = torch.int16 if rows.dtype.itemsize == 2 else torch.int32
    return rows.detach().view(bits).sum(-1, dtype=bits)


class Recipe(NamedTuple):
    """`hidden @ weight.T` in the first of the dtypes, and then converted to each of the others."""

    hidden: Tensor
    weight: Tensor
    dtypes: tuple[torch.dtype, ...]
    # The `checksums` of the weight when the loss was taken.
    checksums: Tensor

    def then(self, dtype: torch.dtype) -> "Recipe":
        return Recipe(self.hidden, self.weight, (*self.dtypes, dtype), self.checksums)

    def logits(self) -> Tensor:
        first = self.dtypes[0]
        logits = product(self.hidden.to(first), self.weight.to(first))
        for dtype in self.dtypes[1:]:
            logits = logits.to(dtype)
        return logits


class Logits(Tensor):
    """To autograd and to wrappers such as DDP, an ordinary result of the head.

    It has no values until an op needs them. A conversion or a clone, which accelerate and DDP make
    of every output, needs none.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    _recipe: Recipe
    _hidden_version: int
    _computed: Tensor | None

    def __new__(cls, recipe: Recipe, hidden_version: int) -> "Logits":
        shape = (*recipe.hidden.shape[:-1], recipe.weight.shape[0])
        device = recipe.hidden.device
        self = Tensor._make_wrapper_subclass(cls, shape, dtype=recipe.dtypes[-1], device=device)
        self._recipe, self._hidden_version, self._computed = recipe, hidden_version, None
        return self

    def computed(self) -> Tensor:
        if self._computed is None:
            self._require_unchanged()
            with torch.inference_mode(False), torch.autocast(self.device.type, enabled=False):
                self._computed = self._recipe.logits()
        return self._computed

    def _require_unchanged(self) -> None:
        hidden, weight, _, expected = self._recipe
        if weight.untyped_storage().nbytes() == 0:
            cause = "the head's weight has been resharded"
        elif not torch.equal(checksums(weight), expected):
            cause = "the head's weight has changed"
        elif _version(hidden) != self._hidden_version:
            cause = "the last hidden states have been changed in place"
        else:
            return
        raise RuntimeError(
            f"torch_metaltile computes the logits of a training step when they are first read, but "
            f"{cause} since the forward call. {_ADVICE}"
        )

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls,
        func: torch._ops.OpOverload,
        types: object,
        args: Sequence[Any],
        kwargs: dict | None = None,
    ) -> object:
        kwargs = kwargs or {}
        if func in (aten._to_copy.default, aten.clone.default) and args[0]._computed is None:
            logits = args[0]
            if kwargs.get("device", logits.device) == logits.device and logits.dim() < 4:
                recipe = logits._recipe.then(kwargs.get("dtype") or logits.dtype)
                return Logits(recipe, logits._hidden_version)
        if torch.Tag.inplace_view in func.tags:
            raise RuntimeError(
                f"torch_metaltile cannot change the shape of these logits in place ({func}); "
                "use the op that returns a view, or mt.patch(model, fused_loss=False)"
            )
        args, kwargs = tree_map_only(Logits, Logits.computed, (args, kwargs))
        return func(*args, **kwargs)


def _version(x: Tensor) -> int:
    return 0 if x.is_inference() else x._version


def _on_values(name: str) -> Callable[..., object]:
    def method(self: Logits, *args: object, **kwargs: object) -> object:
        values = self.computed().detach().requires_grad_(self.requires_grad)
        return getattr(values, name)(*args, **kwargs)

    return method


# These reach for a tensor's memory without an op.
for _name in (
    *("data_ptr", "untyped_storage", "numpy", "tolist"),
    *("__repr__", "__reduce_ex__", "__deepcopy__", "__dlpack__"),
):
    setattr(Logits, _name, _on_values(_name))


class _Head(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, weight: Tensor, recipe: Recipe) -> Logits:
        ctx.save_for_backward(hidden, weight)
        # DDP sends an undefined gradient to every output, and zeros would take as much as logits.
        ctx.set_materialize_grads(False)
        detached = recipe._replace(hidden=hidden.detach(), weight=weight.detach())
        return Logits(detached, _version(hidden))

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return None, None, None
        hidden, weight = ctx.saved_tensors
        for_hidden, for_weight, _ = ctx.needs_input_grad
        rows = grad.reshape(-1, weight.shape[0])
        d_hidden = (rows @ weight.to(grad.dtype)).view(hidden.shape) if for_hidden else None
        inputs = hidden.reshape(-1, weight.shape[1])
        return d_hidden, rows.T @ inputs.to(grad.dtype) if for_weight else None, None


def _deferred(recipe: Recipe) -> Tensor:
    first, *later = recipe.dtypes
    logits: Tensor = _Head.apply(recipe.hidden, recipe.weight, recipe._replace(dtypes=(first,)))
    for dtype in later:
        logits = logits.to(dtype)
    return logits


class TracedLogits:
    """Stands for `Logits` under torch.compile, whose graphs cannot return a tensor without values.

    It passes every use on: inside the graph to the plain product, and after it to `Logits`.
    """

    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe
        self.dtype = recipe.dtypes[-1]
        self.resolved: Tensor | None = None

    def float(self) -> "Tensor | TracedLogits":
        if torch.compiler.is_compiling() and self.resolved is None:
            return TracedLogits(self.recipe.then(torch.float32))
        return self.tensor().float()

    def tensor(self) -> Tensor:
        if self.resolved is None and torch.compiler.is_compiling():
            self.resolved = self.recipe.logits()
        elif self.resolved is None:
            # Whichever mode it is first read in, it has a gradient if the loss has one.
            with (
                torch.inference_mode(False),
                torch.set_grad_enabled(self.recipe.hidden.requires_grad),
            ):
                self.resolved = _deferred(self.recipe)
        return self.resolved

    def __getattr__(self, name: str) -> object:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.tensor(), name)

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., object], types: object, args: object = (), kwargs: object = None
    ) -> object:
        plain, named = tree_map_only(TracedLogits, TracedLogits.tensor, (args, kwargs or {}))
        return func(*plain, **named)


def _passed_on(function: Callable[..., object], reflected: bool) -> Callable[..., object]:
    def method(self: TracedLogits, *others: object) -> object:
        return function(*others, self.tensor()) if reflected else function(self.tensor(), *others)

    return method


for _name in ("add", "sub", "mul", "truediv", "pow", "matmul"):
    setattr(TracedLogits, f"__r{_name}__", _passed_on(getattr(operator, _name), True))
for _name in (
    *("add", "sub", "mul", "truediv", "pow", "matmul", "neg"),
    *("lt", "le", "gt", "ge", "getitem", "setitem"),
):
    setattr(TracedLogits, f"__{_name}__", _passed_on(getattr(operator, _name), False))


def withheld(hidden: Tensor, weight: Tensor, dtype: torch.dtype) -> Tensor | TracedLogits:
    recipe = Recipe(hidden, weight, (dtype,), checksums(weight))
    return TracedLogits(recipe) if torch.compiler.is_compiling() else _deferred(recipe)
