"""What a graph cannot show of the architectures that are tested: what some of their code does.

Any other architecture has Llama's description for each function that is a copy of Llama's.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class Architecture:
    # The keywords that its eager attention obeys, besides Llama's.
    eager_obeys: tuple[str, ...] = ()
    # Its rotary embedding gives float32 tables; or each angle once, and not in both halves.
    float32_tables: bool = False
    half_tables: bool = False


LLAMA = Architecture()
_CAPPED = Architecture(eager_obeys=("softcap",))
_OLMO = Architecture(float32_tables=True)

# By their folders in transformers.
ARCHITECTURES = {
    **dict.fromkeys(("llama", "mistral", "mixtral", "phi3", "granite", "smollm3", "lfm2"), LLAMA),
    **dict.fromkeys(("qwen2", "qwen3", "qwen3_moe", "qwen3_next", "qwen3_5", "qwen3_5_moe"), LLAMA),
    **dict.fromkeys(("glm4", "glm4_moe"), LLAMA),
    **dict.fromkeys(("gemma2", "gemma3", "gemma4"), _CAPPED),
    **dict.fromkeys(("olmo2", "olmo3"), _OLMO),
    "gpt_oss": Architecture(eager_obeys=("s_aux",), half_tables=True),
}

_BY_MODULE = {f"transformers.models.{n}.modeling_{n}": each for n, each in ARCHITECTURES.items()}


def architecture_of(python_module: str) -> Architecture | None:
    return _BY_MODULE.get(python_module)
