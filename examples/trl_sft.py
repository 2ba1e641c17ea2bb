"""Supervised tuning, with stock TRL and then with `torch_metaltile.trl`.

python examples/trl_sft.py [--model NAME] [--device cpu] [--steps 3]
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
    data = Dataset.from_dict({"text": [start + end for start, end in facts.items()]})
    config = trl.SFTConfig(**settings)
    return trainers.SFTTrainer(model, config, train_dataset=data, processing_class=tokenizer)


if __name__ == "__main__":
    compare(make)
