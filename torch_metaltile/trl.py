"""TRL's trainers, with `linear_log_probs` as the model's head.

A trainer of TRL's gives its models a forward that, called with `fused_lm_head=True`, returns each
label's log-probability in place of the logits. Ours answers those calls for one trainer's models,
and passes on to TRL's whatever it does not cover.
"""

import functools
from types import MethodType
from typing import Any

import torch
import trl
from accelerate import Accelerator
from accelerate.utils import DistributedType, is_peft_model
from torch import Tensor
from transformers import PreTrainedModel
from trl.trainer import utils

from .nn.packed import stored
from .ops import DEVICES, FLOATS
from .ops.loss import linear_log_probs, log_probs_and_metrics

__all__ = ["DPOTrainer", "GRPOTrainer", "SFTTrainer"]

if not hasattr(utils, "add_fused_lm_head"):
    raise ImportError(f"torch_metaltile.trl is for TRL 1.20, but this is TRL {trl.__version__}")

IGNORED = -100
# With any of these in the config, TRL scales the logits, by a rule for each architecture.
SCALES = ("logit_scale", "output_multiplier", "lm_head_multiplier", "logits_scaling")
# A call with any of these needs more than the labels' log-probabilities.
EXTRAS = ("support_ids", "score_ids", "shift_labels", "output_router_logits")
# With these, each process holds the whole head.
UNSHARDED = (DistributedType.NO, DistributedType.MULTI_CPU, DistributedType.MULTI_GPU)


def _covers(model: PreTrainedModel, given: dict[str, Any]) -> bool:
    config, head = model.config.get_text_config(), model.get_output_embeddings()
    return (
        all(given.get(name) is None or given[name] is False for name in EXTRAS)
        and all(getattr(config, name, None) in (None, 1) for name in SCALES)
        and not getattr(config, "output_router_logits", False)
        and not hasattr(head, "_hf_hook")  # it may be offloaded, or on another device
        and head.weight.device.type in DEVICES
        and head.weight.dtype in FLOATS
    )


def _per_token(
    model: PreTrainedModel, hidden: Tensor, target: Tensor, temperature: float, weighting: bool
) -> dict[str, Tensor]:
    """The fields of TRL's output that have a value for each token."""
    head = model.get_output_embeddings()
    softcap = getattr(model.config.get_text_config(), "final_logit_softcapping", None)
    operands = hidden.to(head.weight.dtype), stored(head.weight), target
    fields = log_probs_and_metrics(*operands, head.bias, temperature, softcap)._asdict()
    if weighting:
        # At half the temperature, a probability is p^2 / sum(p^2).
        with torch.no_grad():
            sharper, _ = linear_log_probs(
                *operands, bias=head.bias, temperature=temperature / 2, softcap=softcap
            )
            fields["log_sum_sq_probs"] = 2 * fields["log_probs"] - sharper
    return fields


def _give_head(
    model: Any, accelerator: Accelerator, temperature: float = 1.0, weighting: bool = False
) -> None:
    if model is not None and is_peft_model(model):
        model = model.get_base_model()
    parallel = accelerator.parallelism_config
    whole = accelerator.distributed_type in UNSHARDED and not (parallel and parallel.tp_enabled)
    if not isinstance(model, PreTrainedModel) or not whole:
        return
    theirs = model.forward

    @functools.wraps(type(model).forward)  # `generate` checks its arguments against the signature
    def forward(self: PreTrainedModel, *args: Any, **given: Any) -> Any:
        if not (given.get("fused_lm_head") and _covers(self, given)):
            return theirs(*args, **given)
        labels, count = given.pop("labels")[:, 1:], given.pop("num_items_in_batch", None)
        for name in (*EXTRAS, "fused_lm_head", "router_aux_loss_coef"):
            given.pop(name, None)
        mask = labels != IGNORED
        with accelerator.autocast():
            hidden = self.base_model(*args, **given | {"use_cache": False}).last_hidden_state
            fields = _per_token(self, hidden[:, :-1][mask], labels[mask], temperature, weighting)
        fields = {
            name: x.new_zeros(mask.shape).masked_scatter(mask, x) for name, x in fields.items()
        }
        loss = -fields["log_probs"].sum() / (mask.sum().clamp(min=1) if count is None else count)
        return utils.FusedCausalLMOutput(loss=loss, label_mask=mask, **fields)

    model.forward = MethodType(forward, model)


class SFTTrainer(trl.SFTTrainer):
    """`trl.SFTTrainer`, with our head."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        _give_head(self.model, self.accelerator)


class DPOTrainer(trl.DPOTrainer):
    """`trl.DPOTrainer`, with our head in the model and in the reference."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        _give_head(self.model, self.accelerator, weighting=self.use_weighting)
        _give_head(self.ref_model, self.accelerator)


class GRPOTrainer(trl.GRPOTrainer):
    """`trl.GRPOTrainer`, with our head in the model and in the reference."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if not self.args.cast_lm_head_to_fp32:
            for model in (self.model, self.ref_model):
                _give_head(model, self.accelerator, self.temperature)
