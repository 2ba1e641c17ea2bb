"""Pickles of patched models open in every later version."""

import pickle
import pickletools

import pytest
import torch

import torch_metaltile as mt
from torch_metaltile.patching import Report

from ..helpers import ROOT, python
from ..models import assert_close, no_failed_trials, ours_in, pair, train_step

pytestmark = no_failed_trials
RELEASED = ROOT / "tests" / "fixtures" / "d2ab7fa"


def names_in(model):
    """What a pickle of it would import from this package."""
    named = (
        value for op, value, _ in pickletools.genops(pickle.dumps(model, 2)) if op.name == "GLOBAL"
    )
    return {name for name in named if "metaltile" in name}


@pytest.mark.parametrize(
    ("name", "kernel"),
    [("llama", "gated_linear"), ("qwen3_next", "moe_down"), ("rms_norm", "rms_norm")],
)
@torch.no_grad()
def test_a_pickle_in_format_1_opens_patched(name, kernel):
    stored = torch.load(RELEASED / f"{name}.pt", weights_only=False)
    model, x = stored["model"], stored["input"]
    y = model(x)
    assert_close(getattr(y, "logits", y), stored["output"])
    assert kernel in ours_in(lambda: model(x))
    assert names_in(model) == {"torch_metaltile _rebuild"}
    assert len({patch.ledger for _, patch, _ in Report(model)._patched}) == 1
    mt.unpatch(model)
    assert names_in(model) == set() and ours_in(lambda: model(x)) == ""


@pytest.mark.parametrize(("name", "fused_loss"), [("llama", False), ("qwen3_next", True)])
def test_it_keeps_its_choice_of_loss(name, fused_loss):
    stored = torch.load(RELEASED / f"{name}.pt", weights_only=False)
    logits = train_step(stored["model"], stored["input"]).logits
    assert (type(logits) is not torch.Tensor) == fused_loss
    assert_close(logits, stored["output"])


def test_a_new_pickle_names_one_function():
    stock, ours = pair("qwen3_moe")
    ours.model.norm.__class__ = type(stock.model.norm)
    assert names_in(ours) == {"torch_metaltile _rebuild"}


def test_both_formats_open_before_the_package_is_imported(tmp_path):
    mt.patch(norm := torch.nn.RMSNorm(8))
    torch.save({"model": norm}, tmp_path / "new.pt")
    script = (
        "import sys, torch\n"
        "for path in sys.argv[1:]:\n"
        "    print(torch.load(path, weights_only=False)['model'](torch.ones(8)).grad_fn.name())"
    )
    printed = python("-c", script, RELEASED / "rms_norm.pt", tmp_path / "new.pt").stdout
    assert printed.count("metaltile") == 2


def test_a_later_format_is_refused():
    with pytest.raises(RuntimeError, match=r"pickled in format 3.*upgrade"):
        mt._rebuild(3, torch.nn.RMSNorm)
