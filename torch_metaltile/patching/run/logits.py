"""Logits that are computed when they are first read, since the fused loss does not need them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from ...nn import PackedWeight
from ...ops import product
from ...ops.linear import linear
from .route import Saved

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


# What is done to the product: a conversion to a dtype, or one of `_ARITHMETIC` with any number.
Step = torch.dtype | tuple[Any, ...]
# By these a model caps or scales its logits.
_ARITHMETIC = (aten.mul.Tensor, aten.div.Tensor, aten.tanh.default)


class Recipe(NamedTuple):
    """`hidden @ weight.T + bias` in the dtype that is the first step, and then the other steps."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    steps: tuple[Step, ...]
    # Of the weight, when the loss was taken.
    fingerprint: Tensor

    @property
    def dtype(self) -> torch.dtype:
        return [step for step in self.steps if isinstance(step, torch.dtype)][-1]

    def then(self, step: Step) -> "Recipe":
        return Recipe(self.hidden, self.weight, self.bias, (*self.steps, step), self.fingerprint)

    def logits(self) -> Tensor:
        first: Any = self.steps[0]
        with torch.autocast(self.hidden.device.type, enabled=False):
            bias = None if self.bias is None else self.bias.to(first)
            if type(self.weight) is PackedWeight:
                logits = linear(self.hidden.to(first), self.weight.packed, bias)
            else:
                logits = product(self.hidden.to(first), self.weight.to(first), bias)
            for step in self.steps[1:]:
                logits = (
                    logits.to(step) if isinstance(step, torch.dtype) else step[0](logits, *step[1:])
                )
        return logits

    def as_capped(self) -> tuple[float, float | None] | None:
        """`(scale, cap)`, if the logits are `cap * tanh(scale * product / cap)` or have no tanh."""
        factors = [1.0]
        for step in self.steps[1:]:
            if isinstance(step, torch.dtype):
                if step not in (torch.float32, self.steps[0]):
                    return None
            elif step[0] is aten.tanh.default:
                factors.append(1.0)
            elif step[1] == 0 or not math.isfinite(step[1]):
                return None
            else:
                factors[-1] *= step[1] if step[0] is aten.mul.Tensor else 1 / step[1]
        if len(factors) > 2 or factors[-1] < 0:
            return None
        return math.prod(factors), factors[1] if len(factors) == 2 else None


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
    of every output, needs none; nor does a soft cap or a scale.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    tap: Tap
    _recipe: Recipe
    _hidden_version: int
    _computed: Tensor | None
    # Whether autograd is about to detach them, for the backward of the tanh that gave them.
    _awaits_saving = False

    def __new__(cls, recipe: Recipe, hidden_version: int) -> "Logits":
        shape = (*recipe.hidden.shape[:-1], recipe.weight.shape[0])
        device = recipe.hidden.device
        self = Tensor._make_wrapper_subclass(cls, shape, dtype=recipe.dtype, device=device)
        self._recipe, self._hidden_version, self._computed = recipe, hidden_version, None
        self.tap = Tap()
        return self

    @property
    def unread(self) -> Recipe | None:
        """None once they have values, which may since have been changed."""
        return self._recipe if self._computed is None else None

    def computed(self) -> Tensor:
        if self._computed is None:
            self._require_unchanged()
            with torch.inference_mode(False):
                self._computed = self._recipe.logits()
        return self._computed

    def _require_unchanged(self) -> None:
        hidden, weight, _, _, expected = self._recipe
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
        is_by_number = all(type(each) in (int, float) for each in args[1:]) and not kwargs
        if func in _ARITHMETIC and is_by_number and args[0]._computed is None:
            result = Logits(args[0]._recipe.then((func, *args[1:])), args[0]._hidden_version)
            result._awaits_saving = func is aten.tanh.default and args[0].requires_grad
            return result
        if func is aten.detach.default and args[0]._awaits_saving:
            # The saved ones are detached again when they are unpacked.
            saved, args[0]._awaits_saving = Logits(args[0]._recipe, args[0]._hidden_version), False
            saved._awaits_saving = True
            return saved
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
    def forward(
        ctx: Saved, hidden: Tensor, weight: Tensor, bias: Tensor | None, recipe: Recipe
    ) -> Logits:
        ctx.save_for_backward(hidden, weight)
        # Mostly no gradient comes, and zeros in its place would be as large as the logits.
        ctx.set_materialize_grads(False)
        # The bias is small, so a copy keeps it from changing.
        bias = None if bias is None else bias.detach().clone()
        detached = recipe._replace(hidden=hidden.detach(), weight=weight.detach(), bias=bias)
        return Logits(detached, _version(hidden))

    @staticmethod
    def backward(ctx: Saved, grad: Tensor | None) -> tuple[Tensor | None, ...]:
        if grad is None:
            return None, None, None, None
        hidden, weight = ctx.saved_tensors
        for_hidden, for_weight, for_bias, _ = ctx.needs_input_grad
        rows = grad.reshape(-1, weight.shape[0])
        d_hidden = (rows @ weight.to(grad.dtype)).view(hidden.shape) if for_hidden else None
        inputs = hidden.reshape(-1, weight.shape[1])
        d_weight = rows.T @ inputs.to(grad.dtype) if for_weight else None
        return d_hidden, d_weight, rows.sum(0) if for_bias else None, None


def deferred(recipe: Recipe) -> Logits:
    """After the first of the recipe's steps."""
    first = recipe._replace(steps=recipe.steps[:1])
    return _Head.apply(recipe.hidden, recipe.weight, recipe.bias, first)


class _Fork(torch.autograd.Function):
    """Sends the loss's gradient the fused way, or through the logits if it is wanted there."""

    @staticmethod
    def forward(
        ctx: Saved, loss: Tensor, logits: Logits, loss_of: Callable[[Tensor], Tensor]
    ) -> Tensor:
        hidden, weight, *ctx.rest = logits._recipe
        ctx.save_for_backward(hidden, weight)
        ctx.tap, ctx.loss_of = logits.tap, loss_of
        return loss.clone()

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Saved, grad: Tensor) -> tuple[Tensor | None, ...]:
        # `autograd.grad(loss, logits)` leaves the fused way out.
        if not ctx.tap.wanted and torch._C._will_engine_execute_node(ctx.next_functions[0][0]):
            return grad, None, None
        hidden, weight = ctx.saved_tensors
        logits = Recipe(hidden, weight, *ctx.rest).logits().requires_grad_()
        with torch.enable_grad():
            return None, *torch.autograd.grad(ctx.loss_of(logits), logits, grad), None


def tied_to(logits: Logits, loss: Tensor, loss_of: Callable[[Tensor], Tensor]) -> Tensor:
    """`loss`, which equals `loss_of(logits)`, such that hooks on the logits see its gradient."""
    return _Fork.apply(loss, logits, loss_of) if loss.requires_grad else loss
