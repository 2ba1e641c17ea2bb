"""The tuner, and its file."""

import json

import pytest
import torch

import torch_metaltile as mt
from torch_metaltile._native import CompilerError
from torch_metaltile.cli import tune
from torch_metaltile.tuning import choices, store

from ..helpers import ROOT, kernels_of

KIND = "float32 head64 short full inference"


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("METALTILE_CACHE", str(tmp_path))
    monkeypatch.setattr(choices, "winners", {})


def route_taken(route="auto"):
    q = torch.ones(1, 1, 64, 32)
    [kernel] = kernels_of(lambda: mt.attention(q, q, q, route=route))
    return kernel


def test_an_untuned_call_measures_and_writes_nothing(tmp_path):
    assert route_taken() == "aten::scaled_dot_product_attention"
    assert list(tmp_path.iterdir()) == []


def test_winners_are_used_on_their_own_machine_alone(monkeypatch):
    store.save("cpu", {KIND: {"auto": "fused-2-128", "fused": "fused-2-128"}})
    assert route_taken() == route_taken("fused") == "attention_float_64_2"
    assert route_taken("torch").startswith("aten::")
    monkeypatch.setattr(store.machine, "describe", lambda device: "another processor")
    assert store.load("cpu") == {}
    store.save("cpu", {KIND: {"auto": "torch"}})
    assert len(json.loads(store.path().read_text())["machines"]) == 2


def test_a_tuned_device_still_names_a_bad_argument():
    store.save("cpu", {KIND: {"auto": "fused-2-128"}})
    q = torch.ones(1, 1, 64, 32)
    for name, arguments in {"k": (None, q), "v": (q, None), "attn_mask": (q, q, True)}.items():
        with pytest.raises(RuntimeError, match=f"{name} must be a tensor|argument '{name}'"):
            mt.attention(q, *arguments)


def test_wrong_and_failing_candidates_are_dropped(monkeypatch, capsys):
    def faulty(q, k, v, *rest, route, **options):
        if route == "torch":
            raise RuntimeError("planted")
        return mt.attention(q, k, v, *rest, route=route, **options) + (route == "fused-1-128")

    monkeypatch.setattr(tune, "attention", faulty)
    monkeypatch.setattr(choices, "LONG", 256)
    assert tune.run("cpu", ["float32"], [64]) == 0
    assert "dropped torch: planted" in capsys.readouterr().out
    stored = store.load("cpu")
    assert len(stored) == 8
    assert {route for winner in stored.values() for route in winner.values()} == {"fused-2-128"}


def test_a_missing_compiler_is_no_reason_to_drop_a_candidate(monkeypatch):
    def uncompiled(*_):
        raise CompilerError("no C++ compiler")

    monkeypatch.setattr(tune, "_check", uncompiled)
    with pytest.raises(CompilerError):
        tune.contest("cpu", "float32", 64, 64, False, False)


def test_a_contest_times_every_candidate(device):
    assert list(tune.contest(device, "bfloat16", 64, 256, True, True)) == tune.candidates(
        device, True
    )


@pytest.mark.parametrize(
    "text",
    [
        "",
        '{"format": 1, "mach',
        "[]",
        pytest.param("[" * 2000, id="nested"),
        '{"format": 1, "machines": {"a": {"b": {"fused": "torch"}}}}',
        '{"format": 2}',
        '{"format": 1, "machines": {"a": {"b": {"auto": "x"}}}}',
    ],
)
def test_a_damaged_file_costs_one_warning_and_is_kept(text, tmp_path):
    store.path().write_text(text)
    with pytest.warns(UserWarning, match="runs untuned") as warned:
        assert route_taken() == route_taken()
    assert len(warned) == 1
    with pytest.warns(UserWarning, match="moved"):
        assert store.save("cpu", {KIND: {"auto": "torch"}})
    assert [old.read_text() for old in tmp_path.glob("*.old")] == [text]


def test_an_unwritable_cache_costs_a_warning(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("METALTILE_CACHE", str(tmp_path / "file" / "cache"))
    with pytest.warns(UserWarning, match="cannot store"):
        assert not store.save("cpu", {})


def test_torch_is_a_candidate_for_training_on_mps_if_it_keeps_no_scores(monkeypatch):
    for efficient in (False, True):
        monkeypatch.setattr(choices, "MPS_HAS_EFFICIENT_ATTENTION", efficient)
        assert ("torch" in tune.candidates("mps", True)) == efficient


def test_a_winner_does_not_make_memory_quadratic():
    store.save("cpu", {KIND.replace("full", "causal"): {"auto": "torch", "fused": "fused-2-128"}})
    q, mask = torch.ones(1, 1, 64, 32), torch.ones(64, dtype=torch.bool)
    assert kernels_of(lambda: mt.attention(q, q, q, mask, is_causal=True)) == [
        "attention_float_64_2"
    ]


def test_the_file_of_an_earlier_release_opens_whole(monkeypatch):
    text = (ROOT / "tests/fixtures/d2ab7fa/tuning.json").read_text()
    store.path().write_text(text)
    [(key, winners)] = json.loads(text)["machines"].items()
    monkeypatch.setattr(store, "machine_key", lambda device: key)
    assert store.load("cpu") == winners and len(winners) == 8
