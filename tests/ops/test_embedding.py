"""Ids outside the table, and ids of any shape."""

import pytest
import torch

import torch_metaltile as mt

from ..helpers import assert_same_bits


@pytest.mark.parametrize(
    ("dtype", "outside"),
    [
        (torch.int32, [-1, 4, 2**31 - 1]),
        (torch.uint32, [4, 2**31, 2**32 - 1]),
        (torch.int64, [-1, 4, 2**32 + 1]),
    ],
)
def test_an_id_outside_gives_zeros_and_no_gradient(dtype, outside, device):
    table = torch.full((4, 9), torch.inf, device=device, requires_grad=True)
    ids = torch.tensor([*outside, 1, 1]).to(dtype).to(device)
    rows = mt.embedding_gather(table, ids, scale=3.0)
    rows.backward(torch.ones_like(rows))
    assert rows[:, 0].tolist() == [0, 0, 0, torch.inf, torch.inf]
    assert table.grad.tolist() == [[0] * 9, [6] * 9, [0] * 9, [0] * 9]


@pytest.mark.parametrize("shape", [(), (0, 2), (2, 3, 4)])
def test_ids_of_any_shape(shape, device):
    table, ids = torch.randn(7, 12), torch.randint(7, shape)
    assert_same_bits(mt.embedding_gather(table.to(device), ids.to(device)), table[ids])


def test_an_empty_table(device):
    rows = mt.embedding_gather(torch.ones(0, 3, device=device), torch.tensor([0, 1], device=device))
    assert rows.tolist() == [[0] * 3] * 2
