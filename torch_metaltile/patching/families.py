"""The model families that are recognised, and how their blocks differ."""

from dataclasses import dataclass, replace
from typing import Literal

from ..ops.norm import Rounding


@dataclass(frozen=True)
class Family:
    # Its classes are `prefix` and a role, in transformers.models.<folder>.modeling_<folder>.
    folder: str
    prefix: str
    rounding: Rounding = "llama"
    weight_offset: float = 0.0
    eps_name: str = "variance_epsilon"
    qk_norm: bool = False
    # Whose `sliding_window` the attention function is given.
    window: Literal["module", "config"] | None = None
    # Each head of q_proj is a query and then a gate for the head's output.
    output_gate: bool = False
    # Each branch is also normalised before it joins the residual.
    sandwich: bool = False


def _zero_centred(family: Family) -> Family:
    return replace(family, rounding="gemma", weight_offset=1.0, eps_name="eps", qk_norm=True)


FAMILIES = (
    Family("llama", "Llama"),
    Family("mistral", "Mistral", window="config"),
    Family("qwen2", "Qwen2", window="module"),
    Family("qwen3", "Qwen3", qk_norm=True, window="module"),
    Family("qwen3_moe", "Qwen3Moe", qk_norm=True, window="module"),
    _zero_centred(Family("qwen3_next", "Qwen3Next", output_gate=True)),
    _zero_centred(Family("qwen3_5", "Qwen3_5", output_gate=True)),
    _zero_centred(Family("qwen3_5_moe", "Qwen3_5Moe", output_gate=True)),
    _zero_centred(Family("gemma3", "Gemma3", window="module", sandwich=True)),
)
TORCH = Family("torch", "")

_BY_MODULE = {f"transformers.models.{f.folder}.modeling_{f.folder}": f for f in FAMILIES}


def family_and_role(cls: type) -> tuple[Family, str] | None:
    """By the class's own module and name, so that a subclass or a copy of the code has none."""
    family = _BY_MODULE.get(cls.__module__)
    if family is None or not cls.__qualname__.startswith(family.prefix):
        return None
    return family, cls.__qualname__.removeprefix(family.prefix)
