"""The modules that bear torch's names do what torch's do, or raise."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.testing import assert_close

import torch_metaltile as mt

from .helpers import kernels_of


def test_logits_of_three_dimensions_need_class_dim(device):
    logits, target = torch.randn(2, 8, 8), torch.randint(8, (2, 8))
    for class_dim in (None, 2):
        with pytest.raises(RuntimeError, match="class_dim must be 1"):
            mt.nn.CrossEntropyLoss(class_dim=class_dim)(logits, target)
    for class_dim in (1, -1):
        ours = mt.nn.CrossEntropyLoss(class_dim=class_dim, reduction="none")
        expected = torch.nn.CrossEntropyLoss(reduction="none")(logits.movedim(class_dim, 1), target)
        with mt.record_launches() as launches:
            assert_close(ours(logits.to(device), target.to(device)).cpu(), expected)
        assert any(not launch.kernel.startswith("aten::") for launch in launches)


@pytest.mark.parametrize("class_dim", [1, -1])
@pytest.mark.parametrize("shape", [(5,), (3, 5), (2, 5, 3)])
@pytest.mark.parametrize(
    "change", ["weight", "label_smoothing", "ignore_index", "reduction", "soft", "float64"]
)
def test_the_loss_obeys_what_torchs_does(class_dim, shape, change):
    axis = min(1, len(shape) - 1)
    logits = torch.randn(shape, dtype=torch.float64 if change == "float64" else None)
    target = torch.randn(shape).softmax(axis)
    target = target if change == "soft" else target.argmax(axis)
    ours, theirs = mt.nn.CrossEntropyLoss(class_dim=class_dim), torch.nn.CrossEntropyLoss()
    later = {
        "weight": torch.rand(5),
        "label_smoothing": 0.1,
        "ignore_index": 2,
        "reduction": "none",
    }
    for module in (ours, theirs) if change in later else ():
        setattr(module, change, later[change])
    expected = theirs(logits, target)
    if class_dim == -1:
        logits = logits.movedim(axis, -1)
        target = target.movedim(axis, -1) if change == "soft" else target
    assert_close(ours(logits, target), expected, equal_nan=True)


@pytest.mark.parametrize("linear", [False, True])
def test_class_weights_and_smoothing_take_the_kernel(linear, device):
    hidden, matrix, target = torch.randn(6, 8), torch.randn(5, 8), torch.tensor([0, 4, -100] * 2)
    theirs = torch.nn.CrossEntropyLoss(torch.rand(5) + 0.1, label_smoothing=0.1)
    ours = (mt.nn.LinearCrossEntropyLoss if linear else mt.nn.CrossEntropyLoss)(label_smoothing=0.1)
    ours.weight = theirs.weight
    operands = (hidden, matrix) if linear else (hidden @ matrix.T,)
    with mt.record_launches() as launches:
        got = ours.to(device)(*(t.to(device) for t in (*operands, target)))
    assert_close(got.cpu(), theirs(hidden @ matrix.T, target))
    assert any(not launch.kernel.startswith("aten::") for launch in launches)


def tangent(module, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(module(forward_ad.make_dual(x, x.cos()))).tangent


@pytest.mark.parametrize(
    "use",
    [
        lambda module, x: module.double()(x.double()),
        lambda module, x: torch.func.grad(lambda x: module(x).sin().sum())(x),
        lambda module, x: torch.vmap(module)(x),
        lambda module, x: module.to("meta")(x.to("meta")),
        tangent,
    ],
    ids=["float64", "grad", "vmap", "meta", "forward mode"],
)
def test_the_norm_takes_what_torchs_does(use):
    x = torch.randn(3, 8)
    assert_close(use(mt.nn.RMSNorm(8), x), use(torch.nn.RMSNorm(8), x))


def test_a_norm_over_no_dimension_raises_as_torchs_does():
    for kind in (torch.nn.RMSNorm, mt.nn.RMSNorm):
        with pytest.raises(RuntimeError, match="at least 1-dimensional"):
            kind(())(torch.ones(2, 3))


def test_the_norm_follows_torchs_under_autocast(device):
    x = torch.randn(3, 8).to(device, torch.bfloat16)
    ours, theirs = (kind(8).to(x) for kind in (mt.nn.RMSNorm, torch.nn.RMSNorm))
    with torch.autocast(device, torch.bfloat16):
        assert_close(ours(x), theirs(x))
        assert len(kernels_of(lambda: ours(x))) == 1


def test_the_norm_compiles_into_one_graph():
    module, x = mt.nn.RMSNorm(8), torch.randn(3, 8)
    compiled = torch.compile(module, backend="aot_eager", fullgraph=True)
    assert_close(compiled(x), module(x))
    assert len(kernels_of(lambda: compiled(x))) == 1
