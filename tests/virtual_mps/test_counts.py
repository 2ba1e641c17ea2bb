"""The shapes in which MPS launches the kernels, as the simulator counts them."""

import pytest
import torch

import torch_metaltile as mt
from torch_metaltile import machine

from ..helpers import ROOT
from . import counts
from .counts import count


@pytest.fixture(autouse=True)
def simulated(device):
    if not machine.is_simulated(device):
        pytest.skip("tests the virtual mps device; `make verify` runs it there")


def test_the_counts_of_a_small_launch():
    """One SIMD group, of which 24 lanes load x and the weight and store y, and 8 are masked."""
    assert count(counts.rms_norm(96, tokens=1)) == counts.Counts(
        threads=32,
        group_size=32,
        threads_run=32,
        barriers=0,
        simd_operations=5 * 32,
        accesses=3 * 32,
        masked=3 * 8,
    )
    assert mt.neg(torch.ones(100_000, device="mps")).cpu().eq(-1).all()  # counting has stopped


@pytest.mark.parametrize("width", [1024, 2560, 4096, 5120])
@pytest.mark.parametrize(
    "op",
    [
        counts.rms_norm,
        counts.add_rms_norm,
        counts.linear,
        counts.gated_linear,
        counts.moe_gate_up,
        counts.moe_down,
        counts.moe_combine,
        counts.moe_products,
    ],
)
def test_few_accesses_are_masked(op, width):
    assert count(op(width)).masked_share <= 0.2


@pytest.mark.parametrize("width", [1024, 2560, 4096, 5120])
def test_one_simd_group_takes_four_rows_unless_they_are_few(width):
    many, few = count(counts.linear(width, outputs=1024)), count(counts.linear(width, outputs=64))
    assert (many.threads, many.barriers) == (1024 // 4 * 32, 0)
    assert few.threads // (64 // 4) >= width // 32
    assert few.masked_share <= 0.2


@pytest.mark.parametrize("tokens", [2, 3])
def test_tokens_are_not_rounded_up_to_four(tokens):
    one, some = count(counts.linear(1024)), count(counts.linear(1024, tokens=tokens))
    assert some.simd_operations == tokens * one.simd_operations


@pytest.mark.parametrize(("tokens", "groups"), [(6, 1), (9, 2), (17, 3), (32, 4)])
def test_tiles_multiply_only_the_groups_that_have_tokens(tokens, groups):
    one, some = (count(counts.linear(1024, tokens=n)) for n in (8, tokens))
    assert some.simd_operations == groups * one.simd_operations


def test_a_small_matrix_is_spread_over_many_threadgroups():
    few, many = (count(counts.linear(1024, outputs, tokens=8)) for outputs in (512, 4096))
    assert (few.threads // few.group_size, many.threads // many.group_size) == (
        512 // 8,
        4096 // 32,
    )


def test_each_chosen_expert_has_a_simd_group():
    assert count(counts.moe_down(1024, outputs=64)).threads == 64 // 4 * counts.CHOSEN * 32


def test_the_table_in_the_docs_is_current():
    assert f"\n\n{counts.table()}\n\n" in (ROOT / "docs/apple.md").read_text(encoding="utf-8")
