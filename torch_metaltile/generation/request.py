"""One call of transformers' sampling loop: its arguments, and whether a replay can serve it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor
from transformers import DynamicCache, GenerationConfig, PreTrainedModel

from ..replay import NotRecordable, Substitutes
from .cache import require_supported
from .media import Media

# Before transformers 5.27 it had the second name.
CACHE_NAMES = ("cache", "past_key_values")
_UNDERSTOOD = {
    "attention_mask",
    "position_ids",
    "inputs_embeds",
    "use_cache",
    "logits_to_keep",
    "tokenizer",
}


class Outside(Protocol):
    """The state that a model's code can reach besides the modules' attributes."""

    def values(self) -> object: ...

    def saved(self, model: PreTrainedModel) -> Callable[[], bool]:
        """A function that takes back what steps change from now on: true if they wrote a tensor."""


class Knowledge(Protocol):
    """What `patch` knows of a model, and the loop does not."""

    # Whether the caller's own code runs between steps, and could change the model.
    has_callbacks: bool

    @property
    def is_known(self) -> bool:
        """Whether its masks are the usual ones, and each layer mixes tokens on our kernels."""

    def audit(self, model: PreTrainedModel) -> Outside:
        """Raises `NotRecordable` if the model has Python that must run in every step."""

    def substitutes(self) -> Substitutes: ...


@dataclass
class Request:
    """Raises `NotRecordable` for a call that needs transformers' own loop."""

    input_ids: Tensor
    config: GenerationConfig
    # The model's arguments for the prompt.
    arguments: Mapping[str, Any]

    def __post_init__(self) -> None:
        config, arguments = self.config, self.arguments
        self.device = self.input_ids.device
        self.cache_name = next((name for name in CACHE_NAMES if name in arguments), "")
        self.cache: DynamicCache = arguments.get(self.cache_name)
        require_supported(self.cache if arguments["use_cache"] else None)
        self.cache_is_callers = getattr(self.cache, "_is_user_defined", False)
        self.cache_is_seen = self.cache_is_callers or bool(config.return_dict_in_generate)
        if config.is_assistant:
            raise NotRecordable("it drafts for assisted decoding")
        for name in ("output_attentions", "output_hidden_states"):
            if getattr(config, name):
                raise NotRecordable(f"it is asked for {name}")
        self.extras = {
            name: value
            for name, value in arguments.items()
            if name not in (*_UNDERSTOOD, self.cache_name)
            and value is not None
            and value is not False
        }
        self.positions: Tensor | None = arguments.get("position_ids")
        self.mask: Tensor | None = arguments.get("attention_mask")
        self.starts = None if self.mask is None else self._left_padding(self.mask)

    def require_plain_steps(self, media: Media) -> None:
        """Raises `NotRecordable` unless a step needs only a token and a position for each row."""
        for name in sorted(self.extras.keys() - media.arguments):
            raise NotRecordable(f"the model is given {name}")
        positions = self.input_ids if self.positions is None else self.positions
        if media.has_axes and positions.dim() == 3:
            last = positions[-3:, :, -1]
            if (last != last[0]).any():
                raise NotRecordable("its prompt ends inside an image")
            positions = positions[-1]
        if self.input_ids.dim() != 2 or positions.dim() != 2:
            raise NotRecordable("its tokens or positions are not [batch, tokens]")

    @staticmethod
    def _left_padding(mask: Tensor) -> Tensor | None:
        """None if there is none."""
        if mask.dim() != 2:
            raise NotRecordable("its attention_mask is not [batch, tokens]")
        present = mask.cpu() != 0
        if present.all():
            return None
        starts = (~present).sum(1)
        if not torch.equal(present, torch.arange(mask.shape[1], device="cpu") >= starts[:, None]):
            raise NotRecordable("its attention_mask has padding that is not on the left")
        return starts

    def step_arguments(
        self, ids: Tensor, cache: object, mask: Tensor | None, positions: Tensor
    ) -> Any:
        given = {"input_ids": ids, "attention_mask": mask, self.cache_name: cache}
        if self.positions is not None:
            given["position_ids"] = positions
        if "logits_to_keep" in self.arguments:
            given["logits_to_keep"] = 1
        return given | {"use_cache": True, "return_dict": True}
