"""The language-model head, and the loss after it."""

import functools
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.loss.loss_utils import ForCausalLMLoss
from transformers.modeling_outputs import MoeModelOutputWithPast

from ..ops.linear import linear
from ..ops.loss import cross_entropy, linear_cross_entropy
from . import specimens
from .fusion import Arguments, Fusion, Rivals, bare, decode_setting, plain, untouched
from .trial import setting_of


class Head(Fusion):
    routes: ClassVar = {"decode": "decode: language-model head"}

    def call(self, module: Any, given: Arguments) -> Tensor | None:
        x, weight = given.get("input"), plain(module)
        if type(x) is not Tensor or weight is None or weight.dtype != x.dtype or x.dim() == 0:
            return None
        few = decode_setting(module, x, setting_of(x, x.dtype))
        if few is None or not self.trials["decode"].passed(few, self):
            return None
        return self.fused(module, x, given)

    def fused(self, module: Any, x: Tensor, given: Arguments) -> Tensor:
        return linear(x, module._parameters["weight"], module.bias)

    def blueprint(self, module: Any) -> tuple[Any, ...]:
        return module.in_features, specimens.VOCAB, module.bias is not None

    def example(self, module: Any, draw: specimens.Draw) -> tuple[Tensor, Arguments]:
        return draw.hidden(module.in_features), {}

    def rivals(self, module: Any, draw: specimens.Draw, route: str) -> Rivals:
        x, _ = self.example(module, draw)
        return {
            "ours": functools.partial(self.fused, module, x, {}),
            "torch": functools.partial(F.linear, x, module.weight, module.bias),
        }


class _WithOurLoss:
    """The model, as its own forward sees it, with another `loss_function` and `lm_head`.

    Everything else in that forward, such as the routers' auxiliary loss, stays the original's.
    Given the head's `weight`, it passes the hidden states off as the logits.
    """

    def __init__(self, model: Any, weight: Tensor | None) -> None:
        self._model = model
        self._weight = weight

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)

    def lm_head(self, hidden: Tensor) -> Tensor:
        return self._model.lm_head(hidden) if self._weight is None else hidden

    def loss_function(
        self,
        logits: Tensor,
        labels: Tensor,
        vocab_size: int,
        num_items_in_batch: Tensor | int | None = None,
        ignore_index: int = -100,
        shift_labels: Tensor | None = None,
        **kwargs: Any,
    ) -> Tensor:
        if self._weight is None and type(logits) is not Tensor:
            arguments = num_items_in_batch, ignore_index, shift_labels
            return ForCausalLMLoss(logits, labels, vocab_size, *arguments, **kwargs)
        if shift_labels is None:
            shift_labels = F.pad(labels[..., 1:], (0, 1), value=ignore_index)
        target = shift_labels.to(logits.device).reshape(logits.shape[:-1])
        reduction: Any = "mean" if num_items_in_batch is None else "sum"
        if self._weight is None:
            loss = cross_entropy(logits, target, ignore_index=ignore_index, reduction=reduction)
        else:
            loss = linear_cross_entropy(
                logits, self._weight, target, ignore_index=ignore_index, reduction=reduction
            )
        if isinstance(num_items_in_batch, Tensor):
            return loss / num_items_in_batch.to(loss.device)
        return loss if num_items_in_batch is None else loss / num_items_in_batch


class _Headless(nn.Module):
    """A specimen with no layers: `inputs_embeds` are its last hidden states."""

    loss_function = staticmethod(ForCausalLMLoss)

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.config = config
        self.vocab_size = config.vocab_size
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias=False)

    def model(self, inputs_embeds: Tensor, **kwargs: Any) -> Any:
        return MoeModelOutputWithPast(last_hidden_state=inputs_embeds)


class Loss(Fusion):
    routes: ClassVar = {"logits": "loss", "hidden": "head and loss, withholding the logits"}
    may_withhold = True

    def call(self, module: Any, given: Arguments) -> Any:
        if given.get("labels") is None or module.loss_function is not ForCausalLMLoss:
            return None
        # The one weight near the head that adapters and quantisers leave in place.
        sample = getattr(getattr(module.model, "norm", None), "weight", None)
        if sample is None:
            return None
        setting = setting_of(sample, sample.dtype)
        if self._withholds(module, given) and self.trials["hidden"].passed(setting):
            return self._run(module, given, module.lm_head.weight)
        return self._run(module, given, None) if self.trials["logits"].passed(setting) else None

    def _withholds(self, module: Any, given: Arguments) -> bool:
        head, config = module.lm_head, module.config
        as_dict = given.get("return_dict")
        return (
            self.may_withhold
            and module.training
            # In a tuple, what follows the logits would move up.
            and (config.return_dict if as_dict is None else as_dict)
            and getattr(config, "final_logit_softcapping", None) is None
            and type(head) is nn.Linear
            and (bare(head, Head) or untouched(head))
            and plain(head) is not None
            and head.bias is None
        )

    def _run(self, module: Any, given: Arguments, weight: Tensor | None) -> Any:
        output = self.cls.forward(_WithOurLoss(module, weight), **given)
        if weight is None:
            return output
        return type(output)(**{name: value for name, value in output.items() if name != "logits"})

    def blueprint(self, module: Any) -> tuple[Any, ...]:
        config = specimens.small_config(module)
        config.return_dict = True
        return (config,)

    @classmethod
    def specimen(cls, original: Any, blueprint: tuple[Any, ...]) -> nn.Module:
        return _Headless(*blueprint)

    def example(self, module: Any, draw: specimens.Draw) -> tuple[Tensor, Arguments]:
        labels = draw.ids(module.vocab_size, *draw.shape)
        labels[0, 2] = -100
        return draw.hidden(module.config.hidden_size), {"labels": labels}

    def _both_reductions(self, x: Tensor, given: Arguments) -> list[Arguments]:
        count = torch.tensor(3, device=x.device)
        return [{"inputs_embeds": x, **given, "num_items_in_batch": n} for n in (None, count)]

    def theirs(self, module: Any, x: Tensor, given: Arguments, route: str) -> list[Tensor]:
        return [self.cls.forward(module, **call).loss for call in self._both_reductions(x, given)]

    def ours(self, module: Any, x: Tensor, given: Arguments, route: str) -> list[Tensor]:
        weight = module.lm_head.weight if route == "hidden" else None
        return [self._run(module, call, weight).loss for call in self._both_reductions(x, given)]
