"""The loop that replaces transformers' `_sample`.

A GPU is given the model's next step before the host reads the last token. Nothing else runs ahead:
a token is chosen only once the one before it is known not to end the text. So no random number and
no processor's state ever has to be taken back, and the step itself only leaves a key behind.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import LogitsProcessorList, PreTrainedModel, StoppingCriteriaList
from transformers.generation import GenerateDecoderOnlyOutput

from .choice import Chooser, is_stock
from .request import Request
from .step import Step


def _is_asynchronous(device: torch.device) -> bool:
    return device.type != "cpu"


def _on_its_way(status: Tensor) -> Callable[[], Tensor]:
    """Starts a copy to the host. The function waits for that alone, and not for later work."""
    if status.is_cpu:
        return status.clone
    copy = status.to("cpu", non_blocking=True)
    arrived = torch.Event(status.device)
    arrived.record(torch.cuda.current_stream(status.device) if status.is_cuda else None)

    def wait() -> Tensor:
        arrived.synchronize()
        return copy

    return wait


def decode(
    model: PreTrainedModel,
    request: Request,
    step: Step,
    logits: Tensor,
    processors: LogitsProcessorList,
    criteria: StoppingCriteriaList,
    streamer: Any,
    has_callbacks: bool,
) -> Tensor | GenerateDecoderOnlyOutput:
    """Generates from the prompt's last `logits` on. `step` has begun."""
    chooser = Chooser(request, processors, criteria, has_callbacks, logits.shape[1])
    runs_ahead = _is_asynchronous(request.device) and not has_callbacks
    is_watched = request.cache_is_callers and not all(map(is_stock, (*processors, *criteria)))
    counters, kept = step.cache.position.counters, step.length
    try:
        while True:
            status = chooser.choose(logits, step.ids, counters)
            ahead = runs_ahead and step.may_run_ahead and not chooser.is_full
            if ahead:
                wait = _on_its_way(status)
                logits = step.run()
                status = wait()
            else:
                status = status.cpu()
            if streamer is not None:
                streamer.put(status[0].clone())
            if chooser.is_full or not any(status.tolist()[1]):
                break
            if not ahead:
                if has_callbacks and not step.left_because and not step.fits(model):
                    step.leave("the model was changed between two tokens")
                logits = step.run()
                if is_watched:
                    step.show()
            kept = step.length
    finally:
        step.end(kept)
    if streamer is not None:
        streamer.end()
    if not request.config.return_dict_in_generate:
        return chooser.text()
    results = {
        "scores": chooser.scores,
        "logits": chooser.logits,
        request.cache_name: request.cache,
    }
    return GenerateDecoderOnlyOutput(sequences=chooser.text(), **results)
