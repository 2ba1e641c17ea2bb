"""What is recognised, and what happens when a replacement is wrong or slow."""

import functools

import pytest
import torch
from transformers.models.llama import modeling_llama

import torch_metaltile as mt
from benchmarks.memory import peak_bytes
from torch_metaltile import timing
from torch_metaltile._native import CompilerError
from torch_metaltile.patching import classes
from torch_metaltile.patching.admit import trial
from torch_metaltile.patching.run import decode, feed_forward

from ..helpers import python
from ..models import (
    assert_close,
    assert_same_gradients,
    build,
    greedy,
    no_failed_trials,
    ours_in,
    pair,
    tokens,
    train_step,
    warnings_of,
)


def test_a_model_with_nothing_to_fuse_gets_one_warning():
    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Tanh())
    with pytest.warns(mt.PatchWarning, match="nothing to fuse in this Sequential") as caught:
        report = str(mt.patch(model))
    assert len(caught) == 1 and report == "Nothing was patched."


def test_the_report_opens_with_its_counts():
    class OwnLayerNorm(torch.nn.Module):
        def forward(self, x):
            return x - x.mean(-1, keepdim=True)

    norms = torch.nn.RMSNorm(8), torch.nn.LayerNorm(8), mt.nn.LayerNorm(8), OwnLayerNorm()
    model = torch.nn.Sequential(*norms)
    report = mt.patch(model)
    assert str(report).startswith("Fusions: 0 used, 2 ready, 0 off. Modules left as they were: 1.")
    assert "1 x OwnLayerNorm: left as it was" in str(report)
    model[1].forward = torch.tanh
    model(torch.ones(2, 8))
    assert str(report).startswith("Fusions: 1 used, 0 ready, 1 off.")


def test_a_subclass_and_a_replaced_forward_are_left_and_reported():
    class LlamaRMSNorm(modeling_llama.LlamaRMSNorm):
        def forward(self, x):
            return -super().forward(x)

    model, ids = build("llama"), tokens("cpu", 1, 2)
    model.model.layers[0].post_attention_layernorm = LlamaRMSNorm(64)
    model.model.layers[1].mlp.forward = torch.tanh
    with torch.no_grad():
        expected = model(ids).logits
        report = str(mt.patch(model))
        assert_close(model(ids).logits, expected)
    assert "1 x LlamaRMSNorm: left as it was, since its forward uses super" in report
    assert "NOT in use on 1: it has its own forward, from torch" in report


def test_a_disagreement_goes_back_with_one_warning(monkeypatch, device):
    monkeypatch.setattr(feed_forward, "silu_mul", lambda *both, out: mt.silu_mul(*both) * 1.001)
    stock, ours = pair("llama", device)
    ids = tokens(device)
    [message] = warnings_of(lambda: (train_step(ours, ids), torch.no_grad()(ours)(ids)))
    assert "LlamaMLP" in message and "differs from the original by 1.0e-03" in message
    assert_close(ours(ids).logits, stock(ids).logits)
    assert str(mt.patch(ours)).count("NOT in use") == 2


@pytest.mark.parametrize("width", [576, 2112, 2816])
def test_the_loss_passes_its_trial_whatever_the_draw(width, device):
    """At these widths, of which the first is SmolLM2's, the two losses draw opposite gradients."""
    model = build("llama", device, torch.bfloat16, hidden_size=width, head_dim=16)
    report = mt.patch(model)
    train_step(model, tokens(device))
    [row] = [row for row in report.rows() if row.fuses.startswith("head and loss")]
    [(used, reason)] = row.verdicts.values()
    assert used and float(reason.removeprefix("agrees to ")) < 0.01


def test_a_wrong_gradient_is_found(monkeypatch):
    monkeypatch.setitem(feed_forward._FUNCTIONS, "silu", "Gelu")
    stock, ours = pair("llama")
    ids = tokens()
    assert warnings_of(lambda: torch.no_grad()(ours)(ids)) == []
    assert len(warnings_of(lambda: train_step(ours, ids))) == 1
    train_step(stock, ids)
    assert_same_gradients(ours, stock)


@pytest.mark.parametrize("rows", [64, 80], ids=["on the specimen", "at the real size"])
@torch.no_grad()
def test_a_kernel_that_fails_costs_only_its_own_route(rows, monkeypatch):
    def failing(x, gate, *args, **kwargs):
        if len(gate) == rows:
            raise RuntimeError("cannot compile")
        return mt.gated_linear(x, gate, *args, **kwargs)

    monkeypatch.setattr(decode, "gated_linear", failing)
    stock, ours = pair("llama")
    ids = tokens("cpu", 1, 1)
    [message] = warnings_of(lambda: ours(ids))
    assert "RuntimeError: cannot compile" in message
    assert_close(ours(ids).logits, stock(ids).logits)
    kernels = ours_in(lambda: ours(ids))
    assert "gated_linear" not in kernels and kernels.count("linear") == 5


@pytest.mark.parametrize("error", [CompilerError, torch.OutOfMemoryError])
def test_an_error_of_the_machine_is_no_verdict(error, monkeypatch):
    def failing(gate, up, out):
        raise error("not now")

    _, ours = pair("llama")
    with monkeypatch.context() as patched, pytest.raises(error, match="not now"):
        patched.setattr(feed_forward, "silu_mul", failing)
        ours(tokens())
    assert "gated_Silu" in ours_in(lambda: ours(tokens()))


@pytest.mark.parametrize("wrong", ["torch", "ours"])
@torch.no_grad()
def test_the_cpu_decides_between_us_and_torch_on_mps(wrong, device, monkeypatch):
    if device != "mps":
        pytest.skip("is about the mps device; `make verify` runs it on the virtual one")
    _, ours = pair("llama", device)
    mlp, x = ours.model.layers[0].mlp, torch.randn(2, 5, 64, device=device)

    class FaultySilu(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            y = func(*args, **kwargs or {})
            return y * 1.5 if func is torch.nn.functional.silu and y.is_mps else y

    if wrong == "ours":
        monkeypatch.setattr(feed_forward, "silu_mul", lambda *both, out: mt.silu_mul(*both) * 2)
    # The mode stands for a fault in torch, so the fusions are not to step aside for it.
    monkeypatch.setattr(classes, "all_must_be_called", lambda: False)
    with FaultySilu():
        assert len(warnings_of(lambda: mlp(x))) == (wrong == "ours")
        assert ("gated_Silu" in ours_in(lambda: mlp(x))) == (wrong == "torch")


@no_failed_trials
@pytest.mark.parametrize("ours_is_faster", [True, False])
@torch.no_grad()
def test_an_untuned_device_keeps_the_faster_route(ours_is_faster, monkeypatch):
    def race(rivals, device, **_):
        assert_close(rivals["ours"](), rivals["torch"]())
        ours = 10e-6 if ours_is_faster else 30e-6
        return {"ours": timing.Timing(ours, 0, 0), "torch": timing.Timing(20e-6, 0, 0)}

    monkeypatch.setattr(trial, "must_be_faster", lambda device: True)
    monkeypatch.setattr(timing, "race", race)
    stock, ours = pair("qwen3_moe")
    ids = tokens("cpu", 1, 1)
    assert_close(ours(ids).logits, stock(ids).logits)
    assert ("linear" in ours_in(lambda: ours(ids))) == ours_is_faster
    figures = f"ours takes {10 if ours_is_faster else 30} us, torch's route 20 us"
    assert str(mt.patch(ours)).count(figures) == 3


def test_only_a_real_apple_gpu_is_raced(monkeypatch):
    for simulated in (True, False):
        monkeypatch.setattr(trial.machine, "is_simulated", lambda _, answer=simulated: answer)
        assert trial.must_be_faster(torch.device("mps")) != simulated
        assert not trial.must_be_faster(torch.device("cuda"))


FIRST_TRAINING_STEP = """
import torch, torch_metaltile as mt
from torch_metaltile._build import cpu
compile_unit, units = cpu.CpuCompiler._compile, []
cpu.CpuCompiler._compile = lambda self, unit: units.append(len(unit)) or compile_unit(self, unit)
norm = torch.nn.Sequential(torch.nn.RMSNorm(64))
mt.patch(norm)
norm(torch.ones(3, 64, requires_grad=True)).sum().backward()
assert len(units) == 1 and units[0] > 1, units
"""


def test_the_kernels_of_a_trial_compile_together(tmp_path):
    python("-c", FIRST_TRAINING_STEP, env={"METALTILE_CACHE": tmp_path, "MAX_JOBS": "1"})


@no_failed_trials
def test_trials_leave_no_trace(device):
    _, ours = pair("qwen3_next", device)
    ids, state = tokens(device), torch.get_rng_state()
    ours.train()(ids, labels=ids)
    with torch.inference_mode():
        ours.eval()(ids[:, :1])
    assert torch.equal(torch.get_rng_state(), state)
    assert all(parameter.grad is None for parameter in ours.parameters())


@pytest.mark.parametrize("family", ["qwen3", "qwen3_moe"])
def test_the_peak_is_no_higher_even_with_the_trials(family):
    stock, ours = pair(family, vocab_size=2048, intermediate_size=256)
    ids = tokens("cpu", 4, 64)
    for work in (lambda m: greedy(m, 2, input_ids=ids), lambda m: train_step(m, ids)):
        got, most = (peak_bytes(functools.partial(work, m), "cpu") for m in (ours, stock))
        assert got <= most


def test_what_is_not_a_module_is_refused():
    with pytest.raises(TypeError, match=r"unpatch: model must be a torch\.nn\.Module"):
        mt.unpatch(None)
    with pytest.raises(TypeError, match=r"patch: model must be a torch\.nn\.Module, but is str"):
        mt.patch("a name")


def test_transformers_is_not_needed():
    python(
        "-c",
        "import sys; sys.modules['transformers'] = None\n"
        "import torch, torch_metaltile as mt\n"
        "norm = torch.nn.RMSNorm(8); report = mt.patch(norm); norm(torch.ones(8))\n"
        "assert ': in use' in str(report), report",
    )
