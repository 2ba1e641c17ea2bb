"""Bad targets, errors that a GPU reports late, and the memory of the loss's products."""

from contextlib import contextmanager

import pytest
import torch
import torch.nn.functional as F
from torch.profiler import profile
from torch.utils._pytree import tree_leaves, tree_map_only

import torch_metaltile as mt
import torch_metaltile.compiler  # registers the backend, where the package is not installed
from benchmarks.memory import peak_bytes
from torch_metaltile import machine
from torch_metaltile.loading.packing import pack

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


def in_slices(device):
    """Hidden states, a head, its bias and targets, whose logits take several slices each way."""
    target = torch.randint(1500, (3, 50))
    target[1, :20] = -100
    tensors = torch.randn(3, 50, 32), torch.randn(1500, 32) / 2, torch.randn(1500), target
    return [t.to(device) for t in tensors]


@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize(
    ("op", "options"),
    [
        ("linear_cross_entropy", {"label_smoothing": 0.2, "z_loss": 0.01, "softcap": 4.0}),
        ("linear_log_probs", {"temperature": 0.7, "softcap": 4.0}),
        ("linear_log_probs", {}),
    ],
)
def test_the_options_over_many_slices(op, options, is_packed, device):
    hidden, weight, bias, target = in_slices("cpu")
    options = options | ({"class_weight": torch.rand(1500)} if "z_loss" in options else {})
    head = pack(weight, group_size=32) if is_packed else weight
    results = []
    for module, place, matrix in (
        (mt, device, head),
        (mt.reference, "cpu", mt.unpack(head) if is_packed else weight),
    ):
        h, b, matrix, given = tree_map_only(
            torch.Tensor, lambda t, to=place: t.to(to, copy=True), (hidden, bias, matrix, options)
        )
        leaves = [t.requires_grad_() for t in (h, b, matrix)[: 3 - is_packed]]
        y = tree_leaves(getattr(module, op)(h, matrix, target.to(place), bias=b, **given))
        results.append([*y, *torch.autograd.grad([t.sin().sum() for t in y], leaves)])
    torch.testing.assert_close(*results, check_device=False, rtol=1e-3, atol=1e-4)


@pytest.mark.parametrize("fill", [-torch.inf, torch.finfo(torch.float32).min])
def test_classes_that_the_bias_rules_out_leave_the_entropy_of_the_others(fill, device):
    hidden, weight, bias, target = in_slices(device)
    target, bias[:1000] = target.clamp(min=1000), fill
    results = []
    for first in (0, 1000):
        _, entropy = mt.linear_log_probs(
            hidden.requires_grad_(), weight[first:], target - first, bias=bias[first:]
        )
        results.append([entropy, *torch.autograd.grad(entropy.sum(), hidden)])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-5)


def test_log_probs_hold_a_fraction_of_the_logits():
    tensors = *operands("cpu", 512, 8192, 4), torch.randint(8192, (512,))
    peak = peak_bytes(lambda: sum(mt.linear_log_probs(*tensors)).sum().backward(), "cpu")
    assert peak < 512 * 8192 * 4 / 5


def test_a_class_weight_has_no_gradient():
    logits, weight = torch.randn(2, 5), torch.ones(5, requires_grad=True)
    with pytest.raises(RuntimeError, match="cross_entropy: class_weight has no gradient"):
        mt.cross_entropy(logits, torch.tensor([0, 1]), class_weight=weight).backward()
