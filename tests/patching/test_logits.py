"""In training, the logits are computed only if they are read, and are then the stock model's."""

import copy
import pickle

import accelerate
import pytest
import torch
import torch.nn.functional as F

import torch_metaltile as mt
from benchmarks.memory import peak_bytes

from ..models import (
    VOCAB,
    assert_close,
    assert_same_gradients,
    compiled,
    no_failed_trials,
    ours_in,
    pair,
    tokens,
    train_step,
)

pytestmark = no_failed_trials


class Squares(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.square().mean()

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        return grad * 2 * x / x.numel()


def first_without_gradients(logits, ids):
    with torch.no_grad():
        logits.argmax(-1)
    return logits.square().mean()


def after_a_copy_and_a_write(logits, ids):
    kept = logits.clone()
    logits.mul_(3)
    logits[..., 0] = 1
    return kept.square().mean() + logits.tanh().mean()


USES = {
    "slice": lambda x, ids: F.cross_entropy(x[:, :-1].flatten(0, 1), ids[:, 1:].flatten()),
    "arithmetic": lambda x, ids: (2 * x.float() / 3).logsumexp(-1).mean(),
    "torch function": lambda x, ids: -torch.cat([x, x]).log_softmax(-1)[..., 0].mean(),
    "our op": lambda x, ids: mt.cross_entropy(x, ids),
    "autograd function": lambda x, ids: Squares.apply(x),
    "first without gradients": first_without_gradients,
    "in place": after_a_copy_and_a_write,
}


def outputs(models, ids, **options):
    return [model.train()(ids, labels=ids, **options) for model in models]


@pytest.mark.parametrize("use", USES)
def test_a_loss_of_the_logits(use, device):
    stock, ours = pair("llama", device, tie_word_embeddings=True)
    ids = tokens(device)
    losses = [y.loss + USES[use](y.logits, ids) for y in outputs((ours, stock), ids)]
    assert_close(*losses)
    sum(losses).backward()
    assert_same_gradients(ours, stock)


@pytest.mark.parametrize("way", ["hook", "retain_grad", "grad"])
def test_the_loss_s_gradient_passes_through_them_for_whoever_looks(way, device):
    stock, ours = pair("qwen3_moe", device)
    ids, seen = tokens(device), []
    for y in outputs((ours, stock), ids, output_router_logits=True):
        if way == "hook":
            y.logits.register_hook(lambda grad, seen=seen: seen.append(grad) or grad / 10)
        elif way == "retain_grad":
            y.logits.retain_grad()
        else:
            seen += torch.autograd.grad(y.loss, y.logits, retain_graph=True)
        y.loss.backward()
        seen += [y.logits.grad] if way == "retain_grad" else []
    assert_close(*seen)
    assert_same_gradients(ours, stock)


def test_they_read_as_any_tensor():
    got, expected = (y.logits for y in outputs(pair("llama")[::-1], tokens()))
    assert isinstance(got, torch.Tensor) and got.requires_grad and got.shape == expected.shape
    assert_close(torch.tensor(got.tolist()), expected)
    assert_close(torch.from_numpy(got.detach().numpy()), expected)
    assert_close(pickle.loads(pickle.dumps(got)), expected)
    assert repr(got).startswith("tensor([[[") and got.data_ptr() == got.view(-1).data_ptr() != 0
    with pytest.raises(RuntimeError, match="fused_loss=False"):
        got.transpose_(0, 1)


def test_under_autocast_and_after_backward(device):
    stock, ours = pair("llama", device)
    ids = tokens(device)
    with torch.autocast(device, torch.bfloat16):
        got, expected = outputs((ours, stock), ids)
    got[0].backward()
    with torch.inference_mode():
        assert_close(got[1], expected[1], 6 * 2.0**-7)


@pytest.mark.parametrize(
    "change",
    [
        lambda model: torch.optim.SGD(model.parameters(), 1e-3).step(),
        lambda model: torch.optim.AdamW(model.parameters(), 1e-6, fused=True).step(),
        lambda model: model.lm_head.weight.data[3, 5].add_(1e-3),
        lambda model: model.lm_head.weight.data.neg_(),
    ],
    ids=["SGD", "fused AdamW", "one element", "every sign"],
)
def test_after_the_weights_have_changed_they_are_an_error(change):
    _, ours = pair("llama")
    unread, read = train_step(ours, tokens()), train_step(ours, tokens())
    expected = read.logits.sum()
    change(ours)
    with pytest.raises(RuntimeError, match=r"weight has changed.*fused_loss=False"):
        unread.logits.argmax(-1)
    assert read.logits.sum() == expected
    assert "fused_loss=False" in repr(unread)


def test_a_frozen_head_keeps_them_readable_after_a_step():
    stock, ours = pair("llama")
    ours.lm_head.requires_grad_(False)
    ids = tokens()
    output = train_step(ours, ids)
    torch.optim.SGD(ours.parameters(), 1.0).step()
    assert_close(output.logits, stock(ids).logits)


def test_they_are_plain_unless_the_loss_is_fused():
    _, ours = pair("llama")
    ids = tokens()
    assert (
        type(ours.train()(ids).logits) is type(ours.eval()(ids, labels=ids).logits) is torch.Tensor
    )
    assert type(ours.train()(ids, labels=ids, return_dict=False)[1]) is torch.Tensor
    mt.patch(ours, fused_loss=False)
    for model in (ours, copy.deepcopy(ours)):
        assert type(train_step(model, ids).logits) is torch.Tensor
        assert "row_losses" in ours_in(lambda model=model: train_step(model, ids))


@pytest.mark.parametrize("mixed_precision", ["no", "bf16"])
def test_a_run_that_never_reads_them_never_holds_them(mixed_precision):
    _, ours = pair("llama", vocab_size=32 * VOCAB, hidden_size=16, num_hidden_layers=1)
    ids = tokens("cpu", 16, 64)
    accelerate.state.AcceleratorState._reset_state(True)
    ours = accelerate.Accelerator(cpu=True, mixed_precision=mixed_precision).prepare(ours)
    accelerate.state.AcceleratorState._reset_state(True)
    logits = train_step(ours, ids).logits
    assert logits.dtype == torch.float32
    assert peak_bytes(lambda: train_step(ours, ids), "cpu") < logits.nbytes / 2


def test_after_a_compiled_graph():
    stock, ours = pair("llama", num_hidden_layers=1)
    ids, graphs = tokens(), []
    call = compiled(ours.train(), graphs)
    for name, use in USES.items():
        both = outputs((call, stock), ids, use_cache=False)
        losses = [y.loss + use(y["logits"] if name == "slice" else y.logits, ids) for y in both]
        assert_close(*losses)
        sum(losses).backward()
        assert_same_gradients(ours, stock)
    [code] = graphs
    assert "linear_cross_entropy" in code and "nn.linear" not in code.partition("cross_entropy")[2]
    output = call(ids, labels=ids, use_cache=False)
    for misuse in (
        output.logits.retain_grad,
        lambda: Squares.apply(dict(output.items())["logits"]),
    ):
        with pytest.raises(RuntimeError, match="fused_loss=False"):
            misuse()


def test_inside_a_compiled_function():
    stock, ours = pair("llama", num_hidden_layers=1)
    ids = tokens()

    def step(model):
        output = model(ids, labels=ids, use_cache=False)
        return output.loss + output.logits.square().mean()

    losses = compiled(step, [])(ours.train()), step(stock.train())
    assert_close(*losses)
    sum(losses).backward()
    assert_same_gradients(ours, stock)
