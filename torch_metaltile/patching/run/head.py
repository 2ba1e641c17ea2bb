"""The language-model head, and the loss after it.

The model's own forward runs, so that all else in it, such as the routers' auxiliary loss, stays
the original's. Only what it takes for `self.lm_head` and `self.loss_function` is ours.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers.loss.loss_utils import ForCausalLMLoss
from transformers.utils import ModelOutput

from ...nn.packed import stored
from ...ops.linear import linear
from ...ops.loss import Reduction, cross_entropy, linear_cross_entropy
from ..admit.draw import Draw
from ..admit.setting import Setting, setting_of
from ..admit.specimens import VOCAB, WIDTH, Arguments, Specimen
from ..admit.trial import Rivals
from ..read.blocks import Projection, Refusal
from ..read.code import Code, author_of, code_of
from ..read.leaves import projection
from ..tracing import is_exporting
from .compiled_logits import Placeholder, resolving
from .logits import Logits, Recipe, deferred, fingerprint, tied_to
from .route import WHEN_DECODING, Patch, Route, decode_setting, part


class LanguageModel(nn.Module):
    """For the type checker: the attributes of transformers' models with a head."""

    config: PreTrainedConfig
    loss_function: Callable[..., Tensor]


class _Head(NamedTuple):
    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    softcap: float | None = None


def _loss(
    source: Tensor | _Head,
    labels: Tensor,
    vocab_size: int,
    num_items_in_batch: Tensor | int | None = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    **kwargs: object,
) -> Tensor:
    """Transformers' `ForCausalLMLoss`: of the logits, or of what they would be made from."""
    x = source if isinstance(source, Tensor) else source.hidden
    if shift_labels is None:
        shift_labels = F.pad(labels[..., 1:], (0, 1), value=ignore_index)
    target = shift_labels.to(x.device).reshape(x.shape[:-1])
    reduction: Reduction = "mean" if num_items_in_batch is None else "sum"
    if isinstance(source, Tensor):
        loss = cross_entropy(x, target, ignore_index=ignore_index, reduction=reduction)
    else:
        loss = linear_cross_entropy(
            x,
            stored(source.weight),
            target,
            ignore_index=ignore_index,
            reduction=reduction,
            softcap=source.softcap,
            bias=source.bias,
        )
    if isinstance(num_items_in_batch, Tensor):
        return loss / num_items_in_batch.to(loss.device)
    return loss if num_items_in_batch is None else loss / num_items_in_batch


def _logits(hidden: Tensor, head: Projection) -> Tensor:
    return linear(hidden, stored(head.weight), head.bias)


class _SmallHead(nn.Module):
    """A small head for trials. With labels it gives transformers' loss, as a mean and a sum."""

    def __init__(self, width: int, bias: bool) -> None:
        super().__init__()
        self.lm_head = nn.Linear(width, VOCAB, bias)

    def forward(self, hidden: Tensor, labels: Tensor | None = None) -> Tensor | list[Tensor]:
        logits = self.lm_head(hidden)
        if labels is None:
            return logits
        return [ForCausalLMLoss(logits, labels, VOCAB, count) for count in _counts(labels)]


def _counts(labels: Tensor) -> tuple[None, Tensor]:
    return None, torch.tensor(3, device=labels.device)


class _HeadSpecimen(Specimen):
    def __init__(self, labelled: bool) -> None:
        self.labelled = labelled

    def build(self, real: nn.Module, setting: Setting) -> nn.Module:
        head: Any = real.lm_head
        return _SmallHead(
            getattr(head, "in_features", WIDTH), getattr(head, "bias", None) is not None
        )

    def example(self, module: nn.Module, code: Code, draw: Draw) -> tuple[Tensor, Arguments]:
        hidden = draw.hidden(cast(_SmallHead, module).lm_head.in_features)
        if not self.labelled:
            return hidden, {}
        labels = draw.ids(VOCAB, *draw.shape)
        labels[0, 2] = -100
        return hidden, {"labels": labels}


class LossRoute(Route[nn.Module]):
    fuses = "loss of the logits"
    when = "calls with labels that compute the logits"
    specimen = _HeadSpecimen(labelled=True)

    def read(self, module: nn.Module, code: Code) -> nn.Module:
        if "loss_function" not in code.names:
            raise Refusal("its forward does not call loss_function")
        function = cast(LanguageModel, module).loss_function
        if function is not ForCausalLMLoss:
            raise Refusal(f"its loss_function is from {author_of(function)}")
        refusal = code_of(function).refusal
        if refusal is not None:
            raise Refusal(refusal)
        return module

    def ours(self, module: nn.Module, x: Tensor, given: Arguments) -> list[Tensor]:
        logits, labels = part(module, "lm_head")(x), given["labels"]
        return [_loss(logits, labels, VOCAB, count) for count in _counts(labels)]


class HeadAndLossRoute(Route[Projection]):
    fuses = "head and loss, with the logits computed only if they are read"
    when = "calls with labels in training mode, unless fused_loss=False"
    specimen = _HeadSpecimen(labelled=True)

    def read(self, module: nn.Module, code: Code) -> Projection:
        _LOSS.read(module, code)
        return projection(module, "lm_head")

    def ours(self, module: nn.Module, x: Tensor, given: Arguments) -> list[Tensor]:
        head, labels = _Head(x, *projection(module, "lm_head")), given["labels"]
        return [_loss(head, labels, VOCAB, count) for count in _counts(labels)]


class HeadRoute(Route[Projection]):
    fuses = "decode: language-model head"
    when = WHEN_DECODING
    specimen = _HeadSpecimen(labelled=False)

    def read(self, module: nn.Module, code: Code) -> Projection:
        self.recognises(module, code)
        return projection(module, "lm_head")

    def recognises(self, module: nn.Module, code: Code) -> None:
        """The forward gets another `self`, of another class."""
        if code.refusal is None and "lm_head" not in code.names:
            raise Refusal("its forward does not name lm_head")
        if "lm_head" in code.types_tested:
            raise Refusal("its forward tests the type of lm_head")
        if code.names & {"super", "__class__"} or "_CAN_RECORD_REGISTRY" in code.decorated_with:
            raise Refusal("its forward depends on its class")

    def ours(self, module: nn.Module, x: Tensor, given: Arguments) -> Tensor:
        return _logits(x, projection(module, "lm_head"))

    def rivals(self, module: nn.Module, draw: Draw) -> Rivals:
        head = projection(module, "lm_head")
        x = draw.hidden(head.weight.shape[1])
        return Rivals(
            functools.partial(_logits, x, head), functools.partial(part(module, "lm_head"), x)
        )

    def call(self, patch: Patch, module: nn.Module, code: Code, given: Arguments) -> object:
        try:
            self.recognises(module, code)
        except Refusal:
            return None
        forward: Callable[..., Any] = cast(type[nn.Module], code.stock).forward
        call = _Call(patch, module, code, _may_withhold(patch, cast(LanguageModel, module), given))
        output = forward(_Model(call), **given)
        if call.withheld is None or not torch.compiler.is_compiling():
            return output
        logits, recipe = call.withheld
        is_unchanged = isinstance(output, ModelOutput) and output.get("logits") is logits
        return resolving(output, Placeholder(recipe)) if is_unchanged and call.was_fused else output


_HEAD, _LOSS, _HEAD_AND_LOSS = ROUTES = HeadRoute(), LossRoute(), HeadAndLossRoute()


def _may_withhold(patch: Patch, model: LanguageModel, given: Arguments) -> bool:
    if given.get("labels") is None or not patch.fused_loss or not model.training:
        return False
    as_dict = given.get("return_dict")
    as_dict = model.config.return_dict if as_dict is None else as_dict
    return bool(as_dict) and not is_exporting()


class _Call:
    """The head and the loss of one forward call."""

    def __init__(self, patch: Patch, model: nn.Module, code: Code, withholds: bool) -> None:
        self.patch = patch
        self.model = model
        self.code = code
        self.withholds = withholds
        # What the head returned in place of logits, and what those would be made from.
        self.withheld: tuple[Tensor, Recipe] | None = None
        self.was_fused = False

    def lm_head(self, hidden: Tensor) -> Tensor:
        model, code, ledger = self.model, self.code, self.patch.ledger
        if type(hidden) is not Tensor or hidden.numel() == 0:
            return part(model, "lm_head")(hidden)
        head = _HEAD_AND_LOSS.try_read(model, code) if self.withholds else None
        if head is not None:
            weight, bias = head
            setting = setting_of(hidden, weight.dtype).with_formats({"lm_head": weight})
            usable = setting.autocast is not None or hidden.dtype == weight.dtype
            if usable and ledger.admits(_HEAD_AND_LOSS, model, code.stock, setting):
                dtype = setting.autocast or hidden.dtype
                recipe = Recipe(hidden, weight, bias, (dtype,), fingerprint(weight))
                # The compiler drops a product that nothing reads.
                logits = recipe.logits() if torch.compiler.is_compiling() else deferred(recipe)
                self.withheld = logits, recipe
                return logits
        few = decode_setting(hidden, setting_of(hidden, hidden.dtype), model.training)
        head = None if few is None else _HEAD.try_read(model, code)
        if few is None or head is None or head.weight.dtype != hidden.dtype:
            return part(model, "lm_head")(hidden)
        admitted = ledger.admits(
            _HEAD, model, code.stock, few.with_formats({"lm_head": head.weight})
        )
        return _logits(hidden, head) if admitted else part(model, "lm_head")(hidden)

    def _source_of(self, logits: object) -> _Head | None:
        """None unless these are the withheld logits, at most scaled and capped."""
        if self.withheld is None:
            return None
        first, (hidden, weight, bias, _, mark) = self.withheld
        if torch.compiler.is_compiling():
            # A write in place would not show here, so the forward must have none.
            return _Head(hidden, weight, bias) if logits is first and not self.code.writes else None
        recipe = logits.unread if type(logits) is Logits else None
        found = recipe.as_capped() if recipe is not None and recipe.fingerprint is mark else None
        if found is None or not _follows_from(logits, first):
            return None
        scale, cap = found
        if math.isclose(scale, 1, rel_tol=1e-9):
            return _Head(hidden, weight, bias, cap)
        return _Head(hidden * scale, weight, None if bias is None else bias * scale, cap)

    def loss_function(self, *args: Any, **kwargs: Any) -> Tensor:
        model, code = self.model, self.code
        logits, rest = args[0] if args else kwargs.pop("logits"), args[1:]
        if (head := self._source_of(logits)) is not None:
            loss, self.was_fused = _loss(head, *rest, **kwargs), True
            if type(logits) is not Logits:
                return loss
            return tied_to(logits, loss, lambda values: _loss(values, *rest, **kwargs))
        if (
            type(logits) is Tensor
            and _LOSS.try_read(model, code) is not None
            and self.patch.ledger.admits(_LOSS, model, code.stock, setting_of(logits, logits.dtype))
        ):
            return _loss(logits, *rest, **kwargs)
        theirs = cast(LanguageModel, model).loss_function
        return theirs(*args, **kwargs) if args else theirs(logits=logits, **kwargs)


def _follows_from(logits: Any, first: Tensor) -> bool:
    """Whether the gradient would get there: not if they were detached on the way."""
    node = logits.grad_fn
    while node is not None and node is not first.grad_fn:
        node = node.next_functions[0][0] if node.next_functions else None
    return node is first.grad_fn


class _LanguageHead:
    """What the original forward finds as `self.lm_head`."""

    def __init__(self, call: _Call) -> None:
        self._call = call

    def __call__(self, *args: Any, **kwargs: Any) -> object:
        if len(args) == 1 and not kwargs:
            return self._call.lm_head(args[0])
        return part(self._call.model, "lm_head")(*args, **kwargs)

    def __getattr__(self, name: str) -> object:
        return getattr(self._call.model.lm_head, name)


class _Model:
    """Passed as `self` to the original forward: the model, with our head and loss."""

    _call: _Call

    def __init__(self, call: _Call) -> None:
        object.__setattr__(self, "_call", call)

    def __getattr__(self, name: str) -> object:
        call = self._call
        if name == "lm_head" and hasattr(call.model.lm_head, "in_features"):
            return _LanguageHead(call)
        return getattr(call if name == "loss_function" else call.model, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._call.model, name, value)
