"""Faults that other kernel libraries have shipped, each as a small input with its right value."""

import pytest
import torch

import torch_metaltile as mt
from torch_metaltile import machine

from ..helpers import assert_same_bits, assert_values


@pytest.fixture
def tensor(device):
    return lambda data, dtype=torch.float32: torch.as_tensor(data, dtype=dtype).to(device)


def test_storage_offset(tensor):
    rows = tensor(torch.randn(3, 4))[1:]
    assert_same_bits(mt.rms_norm(rows), mt.rms_norm(rows.clone()))


def test_last_stride(tensor):
    x = tensor([[1, 9], [2, 9], [3, 9], [4, 9]]).t()
    assert_values(mt.rms_norm(x)[0], [0.3651, 0.7303, 1.0954, 1.4606])


def test_misaligned_second_half(tensor):
    gate, up = tensor([[1.0] * 3420 + [2.0] * 3420], torch.float16).chunk(2, -1)
    assert_values(mt.silu_mul(gate, up), 1.4621)


def test_vector_store_does_not_spill(tensor):
    buffer = tensor([5.0] * 17)
    mt.neg(tensor([1.0] * 16), out=buffer[1:])
    assert buffer.tolist() == [5] + [-1] * 16


@pytest.mark.parametrize("on_cpu", [False, True])
def test_scalar_offset(tensor, on_cpu):
    scalars = torch.tensor([9.0, 2, 7]) if on_cpu else tensor([9, 2, 7])
    assert_values(mt.scalar_fma(scalars[1], tensor([4] * 5), tensor([0] * 5)), 8)


@pytest.mark.parametrize("width", [3584, 16384])
def test_wide_rows(tensor, width):
    ones = tensor(torch.ones(2, width))
    residual, normed = mt.add_rms_norm(ones, ones)
    assert_values(residual, 2)
    assert_values(normed, 1)


def test_squares_do_not_overflow(tensor):
    assert_values(mt.rms_norm(tensor([[300] * 64], torch.float16)), 1)


def test_weight_dtype(tensor):
    assert_values(mt.rms_norm(tensor([[1] * 64], torch.bfloat16), tensor([2] * 64)), 2)


def test_empty_grid(tensor):
    x, weight = tensor(torch.ones(0, 4096)).requires_grad_(), tensor([1] * 4096).requires_grad_()
    y = mt.rms_norm(x, weight)
    y.backward(torch.ones_like(y))
    assert y.shape == x.grad.shape == (0, 4096)
    assert_values(weight.grad, 0, atol=0)


def test_more_than_two_billion_elements(device):
    if machine.is_simulated(device) or machine.memory_bytes(device) < 20 * 2**30:
        pytest.skip("needs a real device with 20 GiB of memory")
    table = torch.zeros(2**19 + 2, 4096, dtype=torch.bfloat16, device=device)
    row = torch.randn(4096).to(table)
    table[-1] = row
    last = torch.tensor([len(table) - 1], device=device)
    assert_same_bits(mt.embedding_gather(table, last)[0], row.float())
    assert_same_bits(mt.rms_norm(table)[-1], mt.rms_norm(row))
    assert_same_bits(mt.neg(table, out=table)[-1], -row)


def test_row_offsets_past_32_bits(device):
    if machine.memory_bytes(device) < 12 * 2**30:
        pytest.skip("needs 12 GiB of memory")
    buffer = torch.empty(2**31 + 64, dtype=torch.bfloat16, device=device)
    table, values = buffer.as_strided((3, 64), (2**30, 1)), torch.randn(3, 64).to(buffer)
    for row, value in zip(table, values, strict=True):
        row.copy_(value)
    assert_same_bits(
        mt.embedding_gather(table, torch.tensor([2], device=device))[0], values[2].float()
    )
    assert_same_bits(mt.rms_norm(table), mt.rms_norm(values))
    assert_same_bits(mt.silu_mul(table, table), mt.silu_mul(values, values))


def test_tanh_of_large_numbers(tensor):
    assert_values(mt.gelu(tensor([10.5, 15]), "tanh"), [10.5, 15])
    assert_values(mt.tanh(tensor([50])), 1)


def test_ties(tensor):
    assert_same_bits(mt.round(tensor([-2.5, -0.5, 0.5, 2.5])), torch.tensor([-2, -0.0, 0, 2]))


def test_cancellation(tensor):
    assert_values(mt.log1p(tensor([1e-8])), 1e-8, atol=0)


def test_backward_keeps_its_input(tensor):
    x, r = tensor([3, 4]).requires_grad_(), tensor([0, 0]).requires_grad_()
    (r + mt.rms_norm(x)).backward(tensor([1, 0]))
    assert_values(x.grad, [0.1810, -0.1358])
    assert_values(r.grad, [1, 0])
