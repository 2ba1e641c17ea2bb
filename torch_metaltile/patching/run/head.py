"""The language-model head, and the loss after it.

The model's own forward runs, so that all else in it, such as a soft cap or the routers' auxiliary
loss, stays the original's. Only what it takes for `self.lm_head` and `self.loss_function` is ours.
"""

import functools
from collections.abc import Callable
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedConfig
from transformers.loss.loss_utils import ForCausalLMLoss

from ...nn.packed import stored
from ...ops.linear import linear
from ...ops.loss import Reduction, cross_entropy, linear_cross_entropy
from ..admit.draw import Draw
from ..admit.setting import setting_of
from ..admit.specimens import VOCAB, Arguments, Specimen
from ..admit.trial import Rivals
from ..read.blocks import Projection, Refusal
from ..read.code import Code, author_of, code_of
from ..read.leaves import matrix, projection
from ..tracing import is_exporting
from .compiled_logits import Placeholder, resolving
from .logits import Logits, Recipe, deferred, fingerprint, tied_to
from .route import WHEN_DECODING, Patch, Route, decode_setting, part


class LanguageModel(nn.Module):
    """For the type checker: the attributes of transformers' models with a head."""

    config: PreTrainedConfig
    loss_function: Callable[..., Tensor]


def _loss(
    hidden_or_logits: Tensor,
    weight: Tensor | None,
    labels: Tensor,
    vocab_size: int,
    num_items_in_batch: Tensor | int | None = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    **kwargs: object,
) -> Tensor:
    """Transformers' `ForCausalLMLoss`: of the hidden states, if the head's weight is given."""
    x = hidden_or_logits
    if shift_labels is None:
        shift_labels = F.pad(labels[..., 1:], (0, 1), value=ignore_index)
    target = shift_labels.to(x.device).reshape(x.shape[:-1])
    reduction: Reduction = "mean" if num_items_in_batch is None else "sum"
    if weight is None:
        loss = cross_entropy(x, target, ignore_index=ignore_index, reduction=reduction)
    else:
        loss = linear_cross_entropy(
            x, stored(weight), target, ignore_index=ignore_index, reduction=reduction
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

    def build(self, real: nn.Module, code: Code) -> nn.Module:
        width = cast(LanguageModel, real).config.get_text_config().hidden_size
        biased = not self.labelled and projection(real, "lm_head").bias is not None
        return _SmallHead(width, biased)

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
        return [_loss(logits, None, labels, VOCAB, count) for count in _counts(labels)]


class HeadAndLossRoute(Route[Tensor]):
    fuses = "head and loss, with the logits computed only if they are read"
    when = "calls with labels in training mode, unless fused_loss=False"
    specimen = _HeadSpecimen(labelled=True)

    def read(self, module: nn.Module, code: Code) -> Tensor:
        _LOSS.read(module, code)
        config = cast(LanguageModel, module).config.get_text_config()
        if "final_logit_softcapping" in code.names and config.final_logit_softcapping is not None:
            raise Refusal("its logits have a soft cap")
        return matrix(module, "lm_head")

    def ours(self, module: nn.Module, x: Tensor, given: Arguments) -> list[Tensor]:
        weight, labels = matrix(module, "lm_head"), given["labels"]
        return [_loss(x, weight, labels, VOCAB, count) for count in _counts(labels)]


class HeadRoute(Route[Projection]):
    fuses = "decode: language-model head"
    when = WHEN_DECODING
    specimen = _HeadSpecimen(labelled=False)

    def read(self, module: nn.Module, code: Code) -> Projection:
        return projection(module, "lm_head")

    def ours(self, module: nn.Module, x: Tensor, given: Arguments) -> Tensor:
        return _logits(x, projection(module, "lm_head"))

    def rivals(self, module: nn.Module, draw: Draw) -> Rivals:
        head = projection(module, "lm_head")
        x = draw.hidden(head.weight.shape[1])
        return Rivals(
            functools.partial(_logits, x, head), functools.partial(part(module, "lm_head"), x)
        )

    def call(self, patch: Patch, module: nn.Module, code: Code, given: Arguments) -> object:
        forward: Callable[..., object] = cast(type[nn.Module], code.stock).forward
        call = _Call(patch, module, code, _may_withhold(patch, cast(LanguageModel, module), given))
        output = forward(_Model(call), **given)
        traced = call.withheld is not None and type(call.withheld[0]) is Placeholder
        return resolving(output) if traced else output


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
        # What the head returned in place of logits, and the hidden states and the weight.
        self.withheld: tuple[Tensor | Placeholder, Tensor, Tensor] | None = None

    def lm_head(self, hidden: Tensor) -> Tensor | Placeholder:
        model, code, ledger = self.model, self.code, self.patch.ledger
        if type(hidden) is not Tensor or hidden.numel() == 0:
            return part(model, "lm_head")(hidden)
        weight = _HEAD_AND_LOSS.try_read(model, code) if self.withholds else None
        if weight is not None:
            setting = setting_of(hidden, weight.dtype).with_formats({"lm_head": weight})
            usable = setting.autocast is not None or hidden.dtype == weight.dtype
            if usable and ledger.admits(_HEAD_AND_LOSS, model, code.stock, setting):
                dtype = setting.autocast or hidden.dtype
                recipe = Recipe(hidden, weight, (dtype,), fingerprint(weight))
                logits = Placeholder(recipe) if torch.compiler.is_compiling() else deferred(recipe)
                self.withheld = logits, hidden, weight
                return logits
        few = decode_setting(model, hidden, setting_of(hidden, hidden.dtype))
        head = None if few is None else _HEAD.try_read(model, code)
        if few is None or head is None or head.weight.dtype != hidden.dtype:
            return part(model, "lm_head")(hidden)
        admitted = ledger.admits(
            _HEAD, model, code.stock, few.with_formats({"lm_head": head.weight})
        )
        return _logits(hidden, head) if admitted else part(model, "lm_head")(hidden)

    def loss_function(self, *args: Any, **kwargs: Any) -> Tensor:
        model, code = self.model, self.code
        logits, rest = args[0] if args else kwargs.pop("logits"), args[1:]
        if self.withheld is not None and logits is self.withheld[0]:
            _, hidden, weight = self.withheld
            loss = _loss(hidden, weight, *rest, **kwargs)
            if type(logits) is not Logits:
                return loss
            return tied_to(logits, loss, lambda values: _loss(values, None, *rest, **kwargs))
        if (
            type(logits) is Tensor
            and _LOSS.try_read(model, code) is not None
            and self.patch.ledger.admits(_LOSS, model, code.stock, setting_of(logits, logits.dtype))
        ):
            return _loss(logits, None, *rest, **kwargs)
        theirs = cast(LanguageModel, model).loss_function
        return theirs(*args, **kwargs) if args else theirs(logits=logits, **kwargs)


class _Model:
    """Passed as `self` to the original forward: the model, with our head and loss."""

    _call: _Call

    def __init__(self, call: _Call) -> None:
        object.__setattr__(self, "_call", call)

    def __getattr__(self, name: str) -> object:
        call = self._call
        return getattr(call if name in ("lm_head", "loss_function") else call.model, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._call.model, name, value)
