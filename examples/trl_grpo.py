"""Reinforcement learning, with stock TRL and then with `torch_metaltile.trl`.

python examples/trl_grpo.py [--model NAME] [--device cpu] [--steps 3]
"""

from types import ModuleType
from typing import Any

import trl
from datasets import Dataset
from trl_common import compare


def variety(completions: list[str], **_: object) -> list[float]:
    """Rewards a completion for each different letter."""
    return [float(len(set(text))) for text in completions]


def make(
    trainers: ModuleType,
    model: Any,
    tokenizer: Any,
    facts: dict[str, str],
    settings: dict[str, Any],
) -> Any:
    data = Dataset.from_dict({"prompt": list(facts)})
    # With two updates for each batch of completions, the second has a loss that is not zero.
    config = trl.GRPOConfig(
        **settings, num_generations=4, max_completion_length=8, num_iterations=2
    )
    return trainers.GRPOTrainer(
        model, variety, config, train_dataset=data, processing_class=tokenizer
    )


if __name__ == "__main__":
    compare(make)
