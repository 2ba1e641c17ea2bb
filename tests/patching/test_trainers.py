"""The real Trainer, accelerate and TRL train a patched model as they train the stock one."""

import copy
import inspect
import os
from unittest import mock

import accelerate
import datasets
import peft
import pytest
import tokenizers
import torch
import transformers
import trl

import torch_metaltile as mt

from ..models import (
    VOCAB,
    assert_close,
    no_failed_trials,
    ours_in,
    pair,
    report_on,
    tokens,
    train_step,
)

pytestmark = no_failed_trials

# Plain SGD, since Adam would turn a rounding error in a gradient near zero into a whole step.
ARGUMENTS = {
    "per_device_train_batch_size": 2,
    "gradient_accumulation_steps": 2,
    "max_steps": 2,
    "optim": "sgd",
    "learning_rate": 0.5,
    "save_strategy": "no",
    "report_to": [],
    "use_cpu": True,
    "disable_tqdm": True,
    "bf16": False,
}


@pytest.fixture(autouse=True)
def fresh_accelerate(monkeypatch):
    """It keeps its settings for the whole process."""
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "no")
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    with mock.patch.dict(os.environ):
        yield
    accelerate.state.AcceleratorState._reset_state(True)


def examples():
    # Unequal counts of labels make the mean of the means wrong.
    return [
        {"input_ids": ids, "labels": ids.masked_fill(torch.arange(12) < row, -100)}
        for row, ids in enumerate(tokens("cpu", 8, 12))
    ]


def trainer_for(model, folder, data, cls=transformers.Trainer, **changes):
    arguments = transformers.TrainingArguments(folder, **ARGUMENTS | changes)
    return cls(model, arguments, train_dataset=data)


def assert_trained_alike(make_trainer, stock, ours):
    """Returns the kernels that ran."""
    start = copy.deepcopy(stock.state_dict())
    expected = make_trainer(stock).train().training_loss
    with mt.record_launches() as launches:
        assert make_trainer(ours).train().training_loss == pytest.approx(expected, 1e-4, 1e-6)
    steps = [
        torch.cat([(model.state_dict()[name] - value).flatten() for name, value in start.items()])
        for model in (ours, stock)
    ]
    assert steps[1].norm() > 0
    assert_close(*steps, 1e-3)
    return " ".join(launch.kernel for launch in launches)


class ReadsLogits(transformers.Trainer):
    def compute_loss(self, model, inputs, **kwargs):
        outputs = model(**inputs)
        return outputs.loss + outputs.logits.logsumexp(-1).square().mean() / 10


@pytest.mark.parametrize("cls", [transformers.Trainer, ReadsLogits])
def test_trainer_with_gradient_accumulation(cls, tmp_path):
    stock, ours = pair("llama")
    data = examples()
    assert_trained_alike(lambda model: trainer_for(model, tmp_path, data, cls), stock, ours)
    assert "only if they are read\n    cpu float32, with gradients: in use" in report_on(ours)


def test_a_compiled_trainer_reads_the_logits_under_mixed_precision(tmp_path):
    data, losses = examples(), []
    for model in pair("llama", num_hidden_layers=1):
        torch.compiler.reset()
        options = {"bf16": True, "max_steps": 1, "torch_compile_backend": "eager"}
        losses.append(
            trainer_for(model, tmp_path, data, ReadsLogits, **options).train().training_loss
        )
    assert losses[1] == pytest.approx(losses[0], rel=2**-7)


def test_the_trainer_passes_a_column_that_a_replaced_forward_names(monkeypatch, tmp_path):
    _, ours = pair("llama")
    cls, seen = transformers.LlamaForCausalLM, []

    def forward(self, input_ids, labels=None, weight=None, original=cls.forward):
        seen.append(weight)
        return original(self, input_ids, labels=labels)

    monkeypatch.setattr(cls, "forward", forward)
    trainer_for(ours, tmp_path, [row | {"weight": 2.0} for row in examples()], max_steps=1).train()
    assert seen[0].tolist() == [2, 2]


@pytest.mark.parametrize("label", [-1, VOCAB])
def test_a_bad_label_stops_the_trainer_before_a_step(label, tmp_path):
    _, ours = pair("llama")
    data, before = examples(), copy.deepcopy(ours.state_dict())
    for example in data:
        example["labels"][-1] = label
    with pytest.raises(RuntimeError, match=f"target.* {label}"):
        trainer_for(ours, tmp_path, data).train()
    assert all(torch.equal(value, before[name]) for name, value in ours.state_dict().items())


def prepared(model):
    return accelerate.Accelerator(cpu=True, mixed_precision="bf16").prepare(model)


@pytest.mark.parametrize("through", ["Trainer", "prepare"])
def test_a_copy_after_mixed_precision_has_its_own_weights(through, tmp_path):
    _, ours = pair("llama")
    if through == "Trainer":
        trainer_for(ours, tmp_path, examples(), bf16=True, max_steps=1).train()
    else:
        ours = prepared(ours)
    ids, copied = tokens(), copy.deepcopy(ours)
    expected = ours.eval()(ids).logits
    with torch.no_grad():
        for parameter in ours.parameters():
            parameter.zero_()
    assert torch.equal(copied.eval()(ids).logits, expected)
    assert "row_losses" in ours_in(lambda: train_step(copied, ids))
    assert all(parameter.grad is None for parameter in ours.parameters())
    assert all(parameter.grad is not None for parameter in copied.parameters())


def test_an_unwrapped_model_is_still_patched():
    stock, ours = pair("llama")
    ids = tokens()
    kernels = ours_in(lambda: train_step(ours, ids))
    accelerator = accelerate.Accelerator(cpu=True, mixed_precision="bf16")
    ours = accelerator.unwrap_model(accelerator.prepare(ours), keep_fp32_wrapper=False)
    assert_close(ours(ids).logits, stock(ids).logits)
    assert ours_in(lambda: train_step(ours, ids)) == kernels


def test_patch_prepare_unpatch_patch():
    ours, ids = prepared(pair("llama")[1]), tokens()
    kernels = ours_in(lambda: train_step(ours, ids))
    for _ in range(2):
        mt.unpatch(ours)
        assert ours_in(lambda: train_step(ours, ids)) == ""
        mt.patch(ours)
        assert ours_in(lambda: train_step(ours, ids)) == kernels
    assert "loss_backward" in kernels and "NOT in use" not in report_on(ours)


def test_the_report_says_when_a_wrapper_came_before_patch():
    stock, _ = pair("llama")
    report = mt.patch(prepared(stock))
    assert "NOT in use on 1: it has its own forward, from accelerate" in str(report)


def tokenizer():
    words = ["<pad>", "<end>", *(f"w{i}" for i in range(2, VOCAB))]
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel({w: i for i, w in enumerate(words)}))
    inner.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, pad_token="<pad>", eos_token="<end>"
    )


def texts(*columns):
    def text():
        return "".join(f" w{i}" for i in torch.randint(2, VOCAB, (int(torch.randint(3, 8, ())),)))

    return datasets.Dataset.from_dict({name: [text() for _ in range(8)] for name in columns})


def sft(model, folder, data, **options):
    config = trl.SFTConfig(folder, **ARGUMENTS)
    return trl.SFTTrainer(
        model, config, train_dataset=data, processing_class=tokenizer(), **options
    )


def dpo(model, folder, data):
    config, reference = trl.DPOConfig(folder, **ARGUMENTS), copy.deepcopy(model)
    return trl.DPOTrainer(
        model, reference, config, train_dataset=data, processing_class=tokenizer()
    )


def grpo(model, folder, data):
    def reward(completion_ids, **_):
        return [sum(ids) / VOCAB for ids in completion_ids]

    config = trl.GRPOConfig(folder, **ARGUMENTS, num_generations=2, max_completion_length=4)
    return trl.GRPOTrainer(model, reward, config, train_dataset=data, processing_class=tokenizer())


@pytest.mark.parametrize(
    ("make", "columns"),
    [(sft, ["text"]), (dpo, ["prompt", "chosen", "rejected"]), (grpo, ["prompt"])],
    ids=["SFT", "DPO", "GRPO"],
)
def test_trl_with_its_default_checkpointing(make, columns, tmp_path):
    stock, ours = pair("qwen3", eos_token_id=1)
    data = texts(*columns)
    kernels = assert_trained_alike(lambda model: make(model, tmp_path, data), stock, ours)
    assert "rms_norm_backward" in kernels and "gated_backward" in kernels
    assert ("gated_linear" in kernels) == (make is grpo)
    assert make is not sft or "none has come through the forward of trl" in report_on(ours)


def test_trl_with_lora(tmp_path):
    data, losses = texts("text"), []
    for model in pair("qwen3", eos_token_id=1):
        torch.manual_seed(0)
        lora = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear")
        with mt.record_launches() as launches:
            losses.append(sft(model, tmp_path, data, peft_config=lora).train().training_loss)
    assert losses[1] == pytest.approx(losses[0], rel=1e-5)
    assert any("gated_backward" in launch.kernel for launch in launches)


@pytest.mark.parametrize("bf16", [False, True])
def test_a_model_fresh_from_the_trainer_replays(tmp_path, bf16):
    _, ours = pair("qwen3")
    trainer_for(ours, tmp_path, examples(), bf16=bf16, gradient_checkpointing=True).train()
    assert ours.training and ("forward" in vars(ours)) == bf16
    if "cache" not in inspect.signature(ours.forward).parameters:
        ours.gradient_checkpointing_disable()  # before 5.27 it drops the cache, for stock too
    options = {"max_new_tokens": 4, "return_dict_in_generate": True, "output_logits": True}
    result = ours.generate(tokens(), use_cache=True, **options)
    assert "replayed\n    in use" in report_on(ours)
    with torch.no_grad():
        expected = ours(result.sequences[:, :-1]).logits[:, -4:]
    assert_close(torch.stack(result.logits, 1), expected, 0.03 if bf16 else 1e-4)
