"""Our subclasses of TRL's trainers train as TRL's do, and log the same, on our kernels."""

import copy

import peft
import pytest
import torch
import trl

import torch_metaltile as mt

from .models import VOCAB, assert_close, build
from .patching.test_trainers import ARGUMENTS, fresh_accelerate, texts, tokenizer  # noqa: F401

ours = pytest.importorskip("torch_metaltile.trl", exc_type=ImportError)

SETTINGS = ARGUMENTS | {"logging_steps": 1, "gradient_checkpointing": False}


def sft(module, model, data, settings, **options):
    config = trl.SFTConfig(**settings)
    return module.SFTTrainer(model, config, train_dataset=data, **options)


def dpo(module, model, data, settings, **options):
    config = trl.DPOConfig(**settings)
    return module.DPOTrainer(model, copy.deepcopy(model), config, train_dataset=data, **options)


def grpo(module, model, data, settings, **options):
    def reward(completion_ids, **_):
        return [sum(ids) / VOCAB for ids in completion_ids]

    config = trl.GRPOConfig(**settings, num_generations=2, max_completion_length=4)
    return module.GRPOTrainer(model, reward, config, train_dataset=data, **options)


COLUMNS = {sft: ["prompt", "completion"], dpo: ["prompt", "chosen", "rejected"], grpo: ["prompt"]}


def assert_alike(make, model, folder, *, lora=False, within=1e-3, **settings):
    """Returns whether our head ran, forward and backward."""
    data, logs, steps = texts(*COLUMNS[make]), [], []
    settings = SETTINGS | settings | {"output_dir": folder}
    for module in (trl, ours):
        torch.manual_seed(0)
        options = {"processing_class": tokenizer()}
        if lora:
            options["peft_config"] = peft.LoraConfig(task_type="CAUSAL_LM")
        trainer = make(module, copy.deepcopy(model), data, settings, **options)
        trained = [p for p in trainer.model.parameters() if p.requires_grad]
        start = torch.nn.utils.parameters_to_vector(trained).detach()
        with mt.record_launches() as launches:
            trainer.train()
        logs.append(
            [
                {k: v for k, v in e.items() if "time" not in k}
                for e in trainer.state.log_history[:-1]
            ]
        )
        steps.append(torch.nn.utils.parameters_to_vector(trained).detach() - start)
    assert steps[0].norm() > 0 and len(logs[0]) == 2
    assert logs[1] == [pytest.approx(entry, rel=within, abs=within / 10) for entry in logs[0]]
    assert_close(steps[1], steps[0], within)
    return any(launch.kernel.startswith("loss_backward") for launch in launches)


def tiny(name="qwen3", **changes):
    return build(name, eos_token_id=1, num_hidden_layers=1, **changes)


@pytest.mark.parametrize(
    ("make", "settings"),
    [(sft, {}), (dpo, {}), (dpo, {"use_weighting": True}), (grpo, {"temperature": 0.7})],
    ids=["SFT", "DPO", "weighted DPO", "GRPO"],
)
def test_the_same_steps_and_logs(make, settings, tmp_path):
    assert assert_alike(make, tiny(), tmp_path, **settings)


def test_a_head_with_a_soft_cap_and_a_bias(tmp_path):
    model = tiny()
    model.config.final_logit_softcapping = 0.5
    model.lm_head.bias = torch.nn.Parameter(torch.randn(VOCAB))
    assert assert_alike(dpo, model, tmp_path)


def test_lora_under_mixed_precision(tmp_path):
    assert assert_alike(sft, tiny(), tmp_path, lora=True, bf16=True, within=0.05)


def test_scaled_logits_are_left_to_trl(tmp_path):
    model = tiny()
    model.config.logit_scale = 3.0
    assert not assert_alike(sft, model, tmp_path)


def test_a_packed_head_stays_packed(tmp_path):
    model, data, losses = tiny(), texts("text"), []
    mt.quantize(model, group_size=32)
    for module in (trl, ours):
        torch.manual_seed(0)
        options = {"peft_config": peft.LoraConfig(task_type="CAUSAL_LM")}
        settings = SETTINGS | {"output_dir": tmp_path}
        trainer = sft(
            module, copy.deepcopy(model), data, settings, processing_class=tokenizer(), **options
        )
        with mt.record_launches() as launches:
            losses.append(trainer.train().training_loss)
    assert losses[1] == pytest.approx(losses[0], rel=1e-4)
    assert any(launch.kernel.startswith("row_losses") for launch in launches)
