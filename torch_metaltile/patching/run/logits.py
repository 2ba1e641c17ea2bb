"""Logits that are computed when they are first read, since the fused loss does not need them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ...nn import PackedWeight
from ...ops import product
from .route import Context

aten = torch.ops.aten


class Unavailable(RuntimeError):
    def __init__(self, cause: str) -> None:
        super().__init__(
            f"torch_metaltile computes the logits of a training step only when they are read, and "
            f"{cause}. With mt.patch(model, fused_loss=False) they are an ordinary tensor"
        )


def fingerprint(rows: Tensor) -> Tensor:
    """A checksum of a weight. A fused optimizer, or a write to `.data`, leaves its `_version`.

    The sum of a row's bits shows a change to any one element. It wraps, and so can miss a scaling
    of them all, which the first column shows.
    """
    if type(rows) is PackedWeight:  # which no write leaves packed
        return rows.codes[:, 0]
    integer = torch.int16 if rows.dtype.itemsize == 2 else torch.int32
    bits = rows.detach().view(integer)
    return torch.stack((bits.sum(-1, dtype=integer), bits[:, 0]))


class Recipe(NamedTuple):
    """`hidden @ weight.T` in the first of the dtypes, and then converted to each of the others."""

    hidden: Tensor
    weight: Tensor
    dtypes: tuple[torch.dtype, ...]
    # Of the weight, when the loss was taken.
    fingerprint: Tensor

    def then(self, dtype: torch.dtype) -> "Recipe":
        return Recipe(self.hidden, self.weight, (*self.dtypes, dtype), self.fingerprint)

    def logits(self) -> Tensor:
        first = self.dtypes[0]
        with torch.autocast(self.hidden.device.type, enabled=False):
            logits = product(self.hidden.to(first), self.weight.to(first))
        for dtype in self.dtypes[1:]:
            logits = logits.to(dtype)
        return logits


@dataclass
class Tap:
    """Whether the loss's gradient is to pass through the logits."""

    # False under torch.compile, where the loss is part of the graph.
    possible: bool = True
    # Set by a hook on the logits, or by `retain_grad`.
    wanted: bool = False


class Logits(Tensor):
    """To autograd and to wrappers such as DDP, an ordinary result of the head.

    It has no values until an op needs them. A conversion or a clone, which accelerate and DDP make
    of every output, needs none.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    tap: Tap
    _recipe: Recipe
    _hidden_version: int
    _computed: Tensor | None

    def __new__(cls, recipe: Recipe, hidden_version: int) -> "Logits":
        shape = (*recipe.hidden.shape[:-1], recipe.weight.shape[0])
        device = recipe.hidden.device
        self = Tensor._make_wrapper_subclass(cls, shape, dtype=recipe.dtypes[-1], device=device)
        self._recipe, self._hidden_version, self._computed = recipe, hidden_version, None
        self.tap = Tap()
        return self

    def computed(self) -> Tensor:
        if self._computed is None:
            self._require_unchanged()
            with torch.inference_mode(False):
                self._computed = self._recipe.logits()
        return self._computed

    def _require_unchanged(self) -> None:
        hidden, weight, _, expected = self._recipe
        if weight.untyped_storage().nbytes() == 0:
            raise Unavailable("the head's weight has been resharded since the forward call")
        if not torch.equal(fingerprint(weight), expected):
            raise Unavailable("the head's weight has changed since the forward call")
        if _version(hidden) != self._hidden_version:
            raise Unavailable("the last hidden states have changed since the forward call")

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls,
        func: torch._ops.OpOverload,
        types: object,
        args: Sequence["Logits"],
        kwargs: dict | None = None,
    ) -> object:
        kwargs = kwargs or {}
        if func in (aten._to_copy.default, aten.clone.default) and args[0]._computed is None:
            logits = args[0]
            if kwargs.get("device", logits.device) == logits.device and logits.dim() < 4:
                recipe = logits._recipe.then(kwargs.get("dtype") or logits.dtype)
                return Logits(recipe, logits._hidden_version)
        if torch.Tag.inplace_view in func.tags:
            raise Unavailable(f"{func} cannot change their shape in place")
        args, kwargs = tree_map_only(Logits, Logits.computed, (args, kwargs))
        return func(*args, **kwargs)

    def _want_gradient(self) -> None:
        if not self.tap.possible:
            raise Unavailable("under torch.compile the loss's gradient does not pass through them")
        self.tap.wanted = True

    def register_hook(self, hook: Callable[[Tensor], Tensor | None]) -> object:
        # FSDP hooks every output, only to learn that the backward pass has begun.
        if not getattr(hook, "__module__", "").startswith("torch.distributed."):
            self._want_gradient()
        return super().register_hook(hook)

    def retain_grad(self) -> None:
        self._want_gradient()
        super().retain_grad()

    def __repr__(self, *, tensor_contents: object = None) -> str:  # type: ignore[override]
        try:
            return repr(self.computed())
        except Unavailable as reason:
            return f"tensor(<{reason}>, size={tuple(self.shape)})"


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
    *("__reduce_ex__", "__deepcopy__", "__dlpack__"),
):
    setattr(Logits, _name, _on_values(_name))


class _Head(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Context, hidden: Tensor, weight: Tensor, recipe: Recipe) -> Logits:
        ctx.save_for_backward(hidden, weight)
        # Mostly no gradient comes, and zeros in its place would be as large as the logits.
        ctx.set_materialize_grads(False)
        detached = recipe._replace(hidden=hidden.detach(), weight=weight.detach())
        return Logits(detached, _version(hidden))

    @staticmethod
    def backward(ctx: Context, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return None, None, None
        hidden, weight = ctx.saved_tensors
        for_hidden, for_weight, _ = ctx.needs_input_grad
        rows = grad.reshape(-1, weight.shape[0])
        d_hidden = (rows @ weight.to(grad.dtype)).view(hidden.shape) if for_hidden else None
        inputs = hidden.reshape(-1, weight.shape[1])
        return d_hidden, rows.T @ inputs.to(grad.dtype) if for_weight else None, None


def deferred(recipe: Recipe) -> Logits:
    """In the first of the recipe's dtypes."""
    return _Head.apply(recipe.hidden, recipe.weight, recipe._replace(dtypes=recipe.dtypes[:1]))


class _Fork(torch.autograd.Function):
    """Sends the loss's gradient the fused way, or through the logits if it is wanted there."""

    @staticmethod
    def forward(
        ctx: Context, loss: Tensor, logits: Logits, loss_of: Callable[[Tensor], Tensor]
    ) -> Tensor:
        hidden, weight, ctx.dtypes, ctx.fingerprint = logits._recipe
        ctx.save_for_backward(hidden, weight)
        ctx.tap, ctx.loss_of = logits.tap, loss_of
        return loss.clone()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Context, grad: Tensor) -> tuple[Tensor | None, ...]:
        # `autograd.grad(loss, logits)` leaves the fused way out.
        if not ctx.tap.wanted and torch._C._will_engine_execute_node(ctx.next_functions[0][0]):
            return grad, None, None
        hidden, weight = ctx.saved_tensors
        logits = Recipe(hidden, weight, ctx.dtypes, ctx.fingerprint).logits().requires_grad_()
        with torch.enable_grad():
            return None, *torch.autograd.grad(ctx.loss_of(logits), logits, grad), None


def tied_to(logits: Logits, loss: Tensor, loss_of: Callable[[Tensor], Tensor]) -> Tensor:
    """`loss`, which equals `loss_of(logits)`, such that hooks on the logits see its gradient."""
    return _Fork.apply(loss, logits, loss_of) if loss.requires_grad else loss
