"""The virtual device refuses torch's faulty calls to our code, and to nobody else."""

import pytest
import torch
import torch.nn.functional as F

import torch_metaltile as mt
from torch_metaltile import machine
from torch_metaltile.launches import all_launches


@pytest.fixture
def ones(device):
    if not machine.is_simulated(device):
        pytest.skip("tests the virtual mps device; `make verify` runs it there")
    return lambda *shape: torch.ones(shape, dtype=torch.float16, device=device)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize(
    "call",
    [
        "F.linear(ones(0, 4), ones(3, 4))",
        "F.linear(ones(2, 2, 4), ones(3, 4))",
        "F.linear(ones(2, 4), ones(3, 4), ones(3))",
        "F.linear(ones(65537, 1), ones(1, 1))",
        "F.scaled_dot_product_attention(*[ones(1, 1, 2, 8)] * 3, scale=0.5)",
        "ones(2, 0) @ ones(0, 3)",
        "ones(2, 3).index_copy_(0, ones(1).long(), ones(1, 3))",
    ],
)
def test_a_faulty_call_is_refused_to_our_python_alone(call, mode, ones):
    names = {"F": F, "ones": ones}
    with mode():
        with all_launches():
            eval(call, names)
        with pytest.raises(RuntimeError, match="our code must not call"):
            eval(compile(call, mt.nn.__file__, "eval"), names)


def test_a_faulty_call_is_refused_to_our_extension(ones, monkeypatch):
    from . import known_faults

    monkeypatch.setitem(known_faults._FAULTS, "mm", lambda *_: "planted")
    ones(33, 4) @ ones(4, 3)
    with pytest.raises(RuntimeError, match="planted"):
        torch.ops.metaltile.linear(ones(33, 4), ones(3, 4))


@pytest.mark.parametrize("linear", [mt.linear, mt.reference.linear])
@pytest.mark.parametrize(
    ("tokens", "width", "outputs"), [(17, 4, 3), (0, 4, 3), (17, 0, 3), (17, 4, 0)]
)
def test_our_linear_goes_round_the_faults(linear, tokens, width, outputs, ones):
    inputs = [ones(2, tokens, width), ones(outputs, width), ones(outputs)]
    results = []
    for function, device in [(linear, "mps"), (F.linear, "cpu")]:
        leaves = [t.detach().to(device).requires_grad_() for t in inputs]
        y = function(*leaves)
        results.append([t.cpu() for t in (y, *torch.autograd.grad(y.sum(), leaves))])
    torch.testing.assert_close(*results)
