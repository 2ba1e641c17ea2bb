"""`python -m torch_metaltile`: the demo and `check`."""

import re
import sys

import pytest

from torch_metaltile import machine
from torch_metaltile.__main__ import main
from torch_metaltile.ops import gate

from ..helpers import python

TWO_OPS = ("--op", "sigmoid_mul", "--op", "cast_to_f32")


@pytest.fixture
def command(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setenv("COLUMNS", "100")
        monkeypatch.delenv("FORCE_COLOR", raising=False)
        monkeypatch.setattr(sys, "argv", ["torch_metaltile", "--device", "cpu", *arguments])
        return main(), capsys.readouterr().out

    return run


@pytest.fixture(params=["wrong answer", "exception"])
def planted_failure(request, monkeypatch):
    right = gate.sigmoid_mul

    def broken(a, b):
        if request.param == "exception":
            raise TypeError("[/planted]")
        return right(a, b) + 1

    monkeypatch.setattr(gate, "sigmoid_mul", broken)
    return "[/planted]" if request.param == "exception" else "y is wrong in"


def test_the_demo_has_a_row_for_each_phase(command):
    status, printed = command("--op", "sigmoid_mul")
    row = r"sigmoid_mul +[\d,.]+ +[\d,.]+ +[\d.]+x +1 / 2 +right"
    assert status == 0 and machine.describe("cpu") in printed
    assert re.search(rf"Decode.*{row}.*Prefill.*{row}", printed, re.DOTALL), printed


def test_the_demo_goes_on_after_a_failure(command, planted_failure):
    status, printed = command("demo", *TWO_OPS)
    assert status == 1 and planted_failure in printed
    assert len(re.findall(r"sigmoid_mul +FAILED\s+cast_to_f32 .* right", printed)) == 2


def test_the_demo_names_an_op_that_it_leaves_out(command):
    status, printed = command("--op", "sigmoid_mul", "--op", "acosh")
    assert status == 0 and "no case for acosh." in printed


def test_the_demo_says_when_it_has_nothing_to_show(command):
    status, printed = command("--op", "acosh")
    assert status == 1 and "no case for these ops" in printed


def test_check_passes_and_reports_the_machine():
    printed = python("-m", "torch_metaltile", "check", "--device", "cpu", *TWO_OPS).stdout
    assert re.search(r"cases of 2 ops, with gradients: ([1-9]\d*) of \1 passed", printed)
    assert f"torch: {machine.versions()['torch']}" in printed
    assert printed.endswith("All passed.\n")


def test_check_goes_on_after_a_failure(command, planted_failure):
    status, printed = command("check", *TWO_OPS)
    passed, total = map(int, re.search(r"(\d+) of (\d+) passed", printed).groups())
    assert status == 1 and 0 < passed < total
    assert "FAILED <sigmoid_mul/" in printed and "FAILED <cast_to_f32/" not in printed
    assert planted_failure in printed
    assert printed.endswith(f"FAILED: {total - passed} in all\n")


def test_an_unknown_op_is_refused_with_a_suggestion(command, capsys):
    with pytest.raises(SystemExit, match="2"):
        command("check", "--op", "rmsnorm")
    assert "did you mean 'rms_norm'" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["check", "--dtype", "float16"], "check takes no --dtype"),
        (["--dtype", "float16"], "demo takes no --dtype"),
        (["tune", "--op", "exp"], "tune takes no --op"),
        (["--tok=64"], "demo takes no --tokens"),
        (["check", "--prompt", "Hello"], "check takes no --prompt"),
    ],
)
def test_a_flag_that_a_command_has_no_use_for_is_refused(command, capsys, arguments, message):
    with pytest.raises(SystemExit, match="2"):
        command(*arguments)
    assert message in capsys.readouterr().err


def test_version(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        command("--version")
    assert capsys.readouterr().out == f"torch-metaltile {machine.versions()['torch_metaltile']}\n"
