"""Preference tuning, with stock TRL and then with `torch_metaltile.trl`.

python examples/trl_dpo.py [--model NAME] [--device cpu] [--steps 3]
"""

from types import ModuleType
from typing import Any

import trl
from datasets import Dataset
from trl_common import compare


def make(
    trainers: ModuleType,
    model: Any,
    tokenizer: Any,
    facts: dict[str, str],
    settings: dict[str, Any],
) -> Any:
    right = list(facts.values())
    data = Dataset.from_dict({"prompt": list(facts), "chosen": right, "rejected": right[::-1]})
    config = trl.DPOConfig(**settings)
    return trainers.DPOTrainer(model, args=config, train_dataset=data, processing_class=tokenizer)


if __name__ == "__main__":
    compare(make)
