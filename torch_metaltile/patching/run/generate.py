"""Sends `generate` to the replayed loop, or else to transformers' own, and notes why."""

import contextlib
import functools
from typing import Any

from torch import Tensor
from transformers import (
    GenerationConfig,
    LogitsProcessorList,
    PreTrainedModel,
    StoppingCriteriaList,
)

from ...generation.loop import decode
from ...generation.prompt import run_prompt
from ...generation.recordings import Recordings
from ...generation.request import Request
from ...ops import DEVICES, FLOATS
from ...replay import NotRecordable, Substitutes
from ..admit.ledger import Ledger
from ..read import frozen
from ..read.blocks import Refusal
from ..read.code import stock_class
from ..read.kept import may_change
from ..read.outside import Outside
from . import substitutes
from .known import is_known
from .route import Patch


class _Knowledge:
    def __init__(self, model: PreTrainedModel, ledger: Ledger) -> None:
        self.has_callbacks = may_change()
        self._model, self._ledger = model, ledger

    @functools.cached_property
    def is_known(self) -> bool:
        return is_known(self._model)

    def audit(self, model: PreTrainedModel) -> Outside:
        try:
            frozen.audit(model)
        except Refusal as refusal:
            raise NotRecordable(str(refusal)) from None
        return Outside(model)

    def substitutes(self) -> Substitutes:
        if not self.is_known:
            return {}
        # A trial may have found our matrix-vector kernels slower, or wrong.
        verdicts = (pair for each in self._ledger.verdicts.values() for pair in each.items())
        if any(setting.tokens and not verdict.used for setting, verdict in verdicts):
            return substitutes.OTHERS
        return {**substitutes.OTHERS, **substitutes.PRODUCTS}


class _AfterPrompt:
    """Passed as `self` to transformers' loop: the model, whose prompt has been run."""

    def __init__(self, model: PreTrainedModel, output: object) -> None:
        self._model, self._outputs = model, [output]

    def __getattr__(self, name: str) -> object:
        return getattr(self._model, name)

    def _prefill(self, *args: object, **kwargs: object) -> object:
        return self._outputs.pop()


def _require_replayable(model: PreTrainedModel, ids: Tensor, synced_gpus: bool) -> None:
    if synced_gpus:
        raise Refusal("it keeps in step with other processes")
    if model.config.is_encoder_decoder:
        raise Refusal("it has an encoder")
    if ids.device != model.device:
        raise Refusal(f"its input is on {ids.device}, and the model on {model.device}")
    if ids.device.type not in DEVICES or model.dtype not in FLOATS:
        raise Refusal("the ops do not take its device or dtype")
    if len(ids) == 0:
        raise Refusal("its batch is empty")


def sample(
    patch: Patch,
    model: PreTrainedModel,
    input_ids: Tensor,
    logits_processor: LogitsProcessorList,
    stopping_criteria: StoppingCriteriaList,
    generation_config: GenerationConfig,
    synced_gpus: bool = False,
    streamer: Any = None,
    **arguments: Any,
) -> object:
    """Takes the arguments of transformers' `_sample`."""
    stock: Any = stock_class(type(model))
    rules = logits_processor, stopping_criteria
    ledger, for_stock = patch.ledger, model
    with contextlib.ExitStack() as lent:
        try:
            _require_replayable(model, input_ids, synced_gpus)
            most = stopping_criteria.max_length
            frozen.require_usual_loop(model, input_ids.shape[1], most)
            request = Request(input_ids, generation_config, arguments)
            knowledge = _Knowledge(model, ledger)
            for_stock = _AfterPrompt(model, output := run_prompt(model, request, knowledge))
            if most is not None and most <= input_ids.shape[1] + 1:
                raise Refusal("one token needs no step")
            if output.get(request.cache_name) is not request.cache:
                raise Refusal("its forward does not keep to the cache that it is given")
            recordings = patch.kept.setdefault("recordings", Recordings())
            step = lent.enter_context(recordings.begun(model, request, knowledge))
        except (Refusal, NotRecordable) as refusal:
            ledger.note_generation(f"NOT in use: {refusal}")
            output = None
        else:
            others = len(step.other_ops())
            of_torch = (
                f"with {others} of torch's ops in a step" if others else "on our kernels alone"
            )
            ledger.note_generation(f"in use, {of_torch}")
            # A copy, since the prompt's logits may be large.
            logits, for_stock, output = output.logits[:, -1].clone(), None, None
            result = decode(model, request, step, logits, *rules, streamer, knowledge.has_callbacks)
            if step.left_because:
                ledger.note_generation(f"in use for part of a call, until: {step.left_because}")
            return result
    return stock._sample(
        for_stock, input_ids, *rules, generation_config, synced_gpus, streamer, **arguments
    )
