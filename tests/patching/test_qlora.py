"""PEFT, the Trainer and TRL tune a packed model as they tune the dense model of its values."""

import copy
import subprocess
import sys

import peft
import pytest
import torch
import trl

import torch_metaltile as mt

from ..generation.helpers import assert_generates_alike
from ..models import (
    assert_close,
    assert_same_gradients,
    no_failed_trials,
    report_on,
    tokens,
    train_step,
)
from ..packed_models import packed_names, packed_pair, saved_for_backward
from . import test_trainers as trainers
from .test_trainers import fresh_accelerate  # noqa: F401

pytestmark = no_failed_trials

CASES = {
    "lora": ("qwen2", {}),
    "dora": ("llama", {"use_dora": True}),
    "experts": ("qwen3_moe", {"r": 3}),
    "head": ("llama", {"target_modules": ["embed_tokens", "lm_head", "q_proj"]}),
}
each_case = pytest.mark.parametrize("case", CASES)


def with_lora(model, **options):
    torch.manual_seed(1)
    options = {"task_type": "CAUSAL_LM", "target_modules": "all-linear"} | options
    model = peft.get_peft_model(model, peft.LoraConfig(**options))
    for name, weight in model.named_parameters():
        if "lora_B" in name or "lora_embedding_A" in name:
            weight.data.copy_(torch.randn(weight.shape) * 0.03)
    return model


def adapted_pair(case, device="cpu", **changes):
    family, options = CASES[case]
    return [with_lora(model, **options).to(device) for model in packed_pair(family, **changes)]


@each_case
@pytest.mark.parametrize("checkpointing", [False, True])
def test_gradients(case, checkpointing, device):
    family, options = CASES[case]
    stock, ours = packed_pair(family, device)
    peft.prepare_model_for_kbit_training(ours, use_gradient_checkpointing=checkpointing)
    assert ours.is_gradient_checkpointing == checkpointing
    packed = len(packed_names(ours))
    stock, ours, ids = with_lora(stock, **options), with_lora(ours, **options), tokens(device)
    assert_close(train_step(ours, ids).loss, train_step(stock, ids).loss)
    assert_same_gradients(ours, stock)
    assert len(packed_names(ours)) == packed
    assert case != "experts" or any("experts.lora_A" in n for n, _ in ours.named_parameters())


@pytest.mark.parametrize("case", ["lora", "experts"])
def test_a_bfloat16_step_keeps_no_float32_input_and_no_dense_weight(case):
    stock, ours = adapted_pair(case, dtype=torch.bfloat16)
    ids = tokens(length=21)
    train_step(stock.float(), ids)
    with saved_for_backward() as saved:
        loss = ours.train()(input_ids=ids, labels=ids).loss
    loss.backward()
    assert_same_gradients(ours, stock.to(torch.float32), 0.15)
    floats = [t for t in saved.values() if t.is_floating_point()]
    assert not [t.shape for t in floats if t.dtype == torch.float32 and t.numel() >= 42 * 64]
    assert not [t.shape for t in floats if t.dim() == 3 and min(t.shape[1:]) >= 32]
    assert "adapters\n    cpu bfloat16, float32 weights, 4-bit affine, with gradients: in use" in (
        report_on(ours)
    )


def test_dropout_hooks_and_a_second_adapter_are_kept():
    models, ids, seen = [], tokens(), []
    for model in packed_pair("llama"):
        model = with_lora(model, lora_dropout=0.3)
        layer = model.get_base_model().model.layers[0]
        layer.mlp.up_proj.lora_A.default.register_forward_hook(lambda *_: seen.append(1))
        model.add_adapter(
            "other", peft.LoraConfig(target_modules=["v_proj"], init_lora_weights=False)
        )
        model.base_model.set_adapter(["default", "other"])
        train_step(model, ids)
        models.append(model)
    assert_same_gradients(*reversed(models))
    assert seen == [1, 1]


@each_case
def test_unmerged_adapters_replay(case, device):
    stock, ours = adapted_pair(case, device)
    ids = tokens(device, 1)
    assert_generates_alike(stock.eval(), ours.eval(), 4, input_ids=ids)
    with stock.disable_adapter(), ours.disable_adapter():
        assert_generates_alike(stock, ours, 4, input_ids=ids)


@each_case
@pytest.mark.parametrize("safe_merge", [False, True])
@torch.no_grad()
def test_a_merge_keeps_the_adapter(case, safe_merge, tmp_path):
    (stock, ours), ids = adapted_pair(case), tokens()
    ours.eval().generate(input_ids=ids, max_new_tokens=3)
    expected = ours(ids).logits
    with ours.disable_adapter():
        assert (ours(ids).logits - expected).norm() > 0.01 * expected.norm()
    stock, merged = (m.eval().merge_and_unload(safe_merge=safe_merge) for m in (stock, ours))
    assert_close(merged(ids).logits, expected, 1e-4)
    assert_generates_alike(stock, merged, 3, input_ids=ids)
    merged.save_pretrained(tmp_path)
    assert_close(mt.load(tmp_path, device="cpu")(ids).logits, expected, 1e-4)
    assert all(
        name.endswith("mlp.gate") for name in mt.quantize(merged, bits=8, group_size=32).dense
    )
    assert_close(merged(ids).logits, expected, 0.1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@torch.no_grad()
def test_a_merge_keeps_a_tenth_of_a_step(dtype):
    model = with_lora(packed_pair("llama", dtype=dtype)[1], target_modules=["q_proj"], lora_alpha=8)
    layer = model.get_base_model().model.layers[0].self_attn.q_proj
    before, change = layer.weight.dequantize().float(), layer.weight.scales.abs().mean().item() / 10
    layer.lora_A.default.weight.fill_(change), layer.lora_B.default.weight.fill_(1 / 8)
    after = model.merge_and_unload().model.layers[0].self_attn.q_proj.weight.float()
    assert_close(after - before, torch.full_like(before, change), 0.1)


@each_case
def test_the_trainer_resumes(case, tmp_path):
    stock, ours = adapted_pair(case)
    fresh, data = copy.deepcopy(ours), trainers.examples()
    options = {"save_strategy": "steps", "save_steps": 1}
    trainers.trainer_for(stock, tmp_path / "stock", data).train()
    trainers.trainer_for(ours, tmp_path, data, **options).train()
    trainers.trainer_for(fresh, tmp_path, data).train(str(tmp_path / "checkpoint-1"))
    assert packed_names(fresh) == packed_names(ours)
    for name, weight in stock.named_parameters():
        if weight.requires_grad:
            assert_close(ours.get_parameter(name), weight, 1e-3)
            assert_close(fresh.get_parameter(name), weight, 1e-3)


def test_training_the_packed_weights_is_an_error(tmp_path):
    _, model = packed_pair("llama")
    with pytest.raises(ValueError, match="attach trainable adapters"):
        trainers.trainer_for(model, tmp_path, trainers.examples())
    with pytest.raises(RuntimeError, match="packed weight cannot be trained"):
        with_lora(model, modules_to_save=["lm_head"])


def dpo(model, folder, data):
    config = trl.DPOConfig(folder, **trainers.ARGUMENTS)
    return trl.DPOTrainer(
        model, args=config, train_dataset=data, processing_class=trainers.tokenizer()
    )


@pytest.mark.parametrize(
    ("make", "columns"),
    [
        (trainers.sft, ["text"]),
        (dpo, ["prompt", "chosen", "rejected"]),
        (trainers.grpo, ["prompt"]),
    ],
    ids=["SFT", "DPO", "GRPO"],
)
def test_trl(make, columns, tmp_path):
    models, data = adapted_pair("experts", eos_token_id=1), trainers.texts(*columns)
    packed, steps = packed_names(models[1]), []
    for model in models:
        trained = [weight for _, weight in sorted(model.named_parameters()) if weight.requires_grad]
        start = torch.nn.utils.parameters_to_vector(trained)
        make(model, tmp_path, data).train()
        steps.append(torch.nn.utils.parameters_to_vector(trained) - start)
    assert steps[0].norm() > 0 and {*packed_names(models[1])} == {*packed}
    assert_close(*reversed(steps), 1e-3)


LOAD = """
import sys, peft, torch, torch_metaltile as mt
model = peft.PeftModel.from_pretrained(mt.load(sys.argv[1], device="cpu"), sys.argv[2])
torch.save(model(torch.arange(9)[None]).logits.detach(), sys.argv[2] + "/logits.pt")
"""


@pytest.mark.slow
def test_an_adapter_loads_in_a_new_process(tmp_path):
    folders = tmp_path / "model", tmp_path / "adapter"
    packed_pair("qwen3_moe")[1].save_pretrained(folders[0])
    model = with_lora(mt.load(folders[0], device="cpu")).eval()
    model.save_pretrained(folders[1])
    subprocess.run([sys.executable, "-c", LOAD, *folders], check=True)
    assert_close(torch.load(folders[1] / "logits.pt"), model(torch.arange(9)[None]).logits)
