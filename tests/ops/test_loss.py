"""Bad targets, errors that a GPU reports late, and the memory of the loss's products."""

from contextlib import contextmanager

import pytest
import torch
import torch.nn.functional as F
from torch.profiler import profile

import torch_metaltile as mt
from torch_metaltile import machine

from ..helpers import kernels_of, python

LOSSES = {
    "cross_entropy": lambda h, w, *rest, **options: mt.cross_entropy(h @ w.T, *rest, **options),
    "linear_cross_entropy": mt.linear_cross_entropy,
}


def operands(device, tokens=2, vocabulary=5, width=8, **options):
    return [
        torch.randn(rows, width, **options).to(device).requires_grad_()
        for rows in (tokens, vocabulary)
    ]


def launch_on(device):
    mt.neg(torch.ones(4, device=device))


@contextmanager
def held_back(device):
    """The device does not reach the work of this block until the block has ended."""
    if machine.is_simulated(device):
        torch.ops.virtual_mps.hold_back(True)
    elif device == "cuda":
        torch.cuda._sleep(500_000_000)
    else:
        pytest.skip("this device cannot be held back")
    try:
        yield
    finally:
        if machine.is_simulated(device):
            torch.ops.virtual_mps.hold_back(False)
        machine.synchronize(device)


def assert_raises_once(call, device, message):
    if device != "cpu":
        call()
        machine.synchronize(device)
    with pytest.raises(RuntimeError, match=message):
        call() if device == "cpu" else launch_on(device)
    launch_on(device)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize(
    ("bad", "dtype"), [(-1, torch.int64), (5, torch.int32), (2**40, torch.int64)], ids=str
)
@pytest.mark.parametrize("op", LOSSES)
def test_a_bad_target_raises(op, bad, dtype, reduction, device):
    target = torch.tensor([1, bad], dtype=dtype, device=device)
    assert_raises_once(
        lambda: LOSSES[op](*operands(device), target, reduction=reduction),
        device,
        rf"^{op}: target must be in \[0, 5\) or be ignore_index \(-100\), but holds {bad}\b",
    )


def test_bad_targets_in_many_slices_raise_once(device):
    target = torch.zeros(300, dtype=torch.int64)
    target[[70, 71, 299]] = torch.tensor([600, 601, -100])
    tensors = *operands(device, 300, 600), target.to(device)
    assert_raises_once(
        lambda: mt.linear_cross_entropy(*tensors, ignore_index=7),
        device,
        r"\(7\), but holds (60[01]|-100)",
    )


def test_a_bad_target_raises_through_the_compile_backend(device):
    loss = torch.compile(lambda h, w, t: F.cross_entropy(F.linear(h, w), t), backend="metaltile")
    tensors, target = operands(device), torch.tensor([1, -1], device=device)
    assert_raises_once(lambda: loss(*tensors, target), device, "^linear_cross_entropy: .*holds -1")


@pytest.mark.parametrize("targets", [[1, -1, 3], [5, -1, -100]], ids=["one", "all"])
@pytest.mark.parametrize("op", LOSSES)
def test_until_it_raises_a_bad_target_is_ignored(op, targets, device):
    def gradients(target):
        # The square would carry a NaN in the loss into every gradient.
        loss = LOSSES[op](*tensors, target)
        return loss, *torch.autograd.grad(loss.square(), tensors)

    tensors, target = operands(device, 3), torch.tensor(targets, device=device)
    ignoring = gradients(target.where((target >= 0) & (target < 5), -100))
    with held_back(device):
        got = gradients(target)
    with pytest.raises(RuntimeError, match=r"but holds .* earlier work"):
        launch_on(device)
    torch.testing.assert_close(got, [each.nan_to_num() for each in ignoring], rtol=0, atol=0)


def test_a_failed_command_buffer_raises(device):
    if not machine.is_simulated(device):
        pytest.skip("only the virtual mps device can be made to fail")
    with held_back(device):
        # A launch that commits leaves nothing of ours in the next command buffer.
        for _ in range(2):
            launch_on(device)
            torch.ops.virtual_mps.fail_command_buffer("Insufficient Memory")
    with pytest.raises(RuntimeError, match=r"command buffer failed.*Insufficient Memory"):
        launch_on(device)
    launch_on(device)


GRAPH = """
import torch, torch_metaltile as mt
logits, target = torch.zeros(2, 5, device="cuda"), torch.zeros(2, dtype=torch.int64, device="cuda")
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    mt.cross_entropy(logits, target)
target.fill_(9)
graph.replay()
torch.cuda.synchronize()
mt.neg(logits)
"""


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs an NVIDIA GPU")
def test_a_bad_target_in_a_replayed_graph():
    assert "but holds 9" in python("-c", GRAPH, check=False).stderr


def test_no_product_over_no_terms(device):
    hidden, weight = operands(device, width=0)
    target = torch.tensor([1, 2], device=device)
    loss = mt.linear_cross_entropy(hidden, weight, target)
    assert loss.item() == pytest.approx(torch.tensor(5.0).log().item())
    step = kernels_of(lambda: mt.linear_cross_entropy(hidden, weight, target).backward())
    assert "aten::mm" not in step


@pytest.mark.parametrize(
    ("tokens", "vocabulary", "width"), [(1024, 4096, 4), (2, 4096, 512), (4096, 2, 512)]
)
def test_16_bit_products_on_the_cpu_leave_room_for_float32_scratch(tokens, vocabulary, width):
    """The largest result in turn is the logits, the weight's gradient and that of `hidden`."""
    tensors = operands("cpu", tokens, vocabulary, width, dtype=torch.bfloat16)
    with profile(record_shapes=True) as recorded:
        mt.linear_cross_entropy(*tensors, torch.randint(vocabulary, (tokens,))).backward()
    shapes = [event.input_shapes for event in recorded.events() if event.name == "aten::mm"]
    largest = max(a[0] * b[1] for a, b, *_ in shapes)
    whole = max(tokens * vocabulary, vocabulary * width, tokens * width)
    assert largest * (2 + 4) <= whole * 2 / 8
