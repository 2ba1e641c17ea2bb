"""The examples, the `--model` command and the model benchmarks run."""

import json
import re
import runpy
import sys

import pytest
import tokenizers
import transformers

from benchmarks.models import accuracy
from benchmarks.models.__main__ import main as benchmark
from benchmarks.models.cases import CASES
from benchmarks.results import Results, speed_up
from torch_metaltile.__main__ import main
from torch_metaltile.machine import is_simulated

from ..helpers import ROOT
from ..models import SMOLLM2, VOCAB, build, no_failed_trials
from ..patching.test_trainers import fresh_accelerate  # noqa: F401

pytestmark = no_failed_trials


@pytest.fixture(params=["tiny", pytest.param(SMOLLM2, marks=pytest.mark.slow)])
def model(request, tmp_path):
    if request.param != "tiny":
        return request.param
    letters = {chr(32 + id_): id_ for id_ in range(VOCAB)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(letters, []))
    wrapped = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, pad_token="~", eos_token="}"
    )
    wrapped.chat_template = "{% for message in messages %}{{ message.content }}|{% endfor %}"
    wrapped.save_pretrained(tmp_path)
    build("llama").save_pretrained(tmp_path)
    return str(tmp_path)


@pytest.fixture
def example(model, monkeypatch, capsys):
    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, "--model", model, "--device", "cpu", *arguments])
        runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
        return capsys.readouterr().out

    return run


def test_own_model(monkeypatch, capsys):
    sizes = ["--steps", "15", "--batch", "2", "--tokens", "16", "--heads", "1"]
    monkeypatch.setattr(sys, "argv", ["own_model.py", "--device", "cpu", *sizes])
    runpy.run_path(str(ROOT / "examples" / "own_model.py"), run_name="__main__")
    out = capsys.readouterr().out
    assert "The losses are the same." in out
    for fused in ("4 add_layer_norm", "1 layer_norm", "1 linear_cross_entropy", "2 rope"):
        assert fused in out
    first, last = map(float, re.search(r"by hand +(\S+) +(\S+)", out).groups())
    assert last < first - 0.5


def test_residual_norms(example):
    assert "The texts are the same." in example("residual_norms.py", "--tokens", "6")


def test_lora(example):
    output = example("lora.py", "--steps", "10")
    first, *_, last = map(float, re.findall(r"loss (\d+\.\d+)", output))
    assert last < 0.95 * first
    assert "decode: norm, feed-forward block and residual\n    cpu float32" in output


@pytest.mark.parametrize("model", ["tiny"], indirect=True)
def test_qlora(example, tmp_path):
    messages = [{"role": "user", "content": "Who?"}, {"role": "assistant", "content": "Tomas."}]
    (tmp_path / "data.jsonl").write_text(json.dumps({"messages": messages}) + "\n\n")
    output = example("qlora.py", "--steps", "10", "--data", str(tmp_path / "data.jsonl"))
    first, last = map(float, re.findall(r"'loss': '?([\d.e-]+)", output))
    before, after = output.split("After:")
    assert last < 0.95 * first and "'Who?'" in before and "'Who?'" in after
    (tmp_path / "data.jsonl").write_text('\n{"text": "x"}')
    with pytest.raises(SystemExit, match=r"data\.jsonl:2: expected"):
        example("qlora.py", "--data", str(tmp_path / "data.jsonl"))


@pytest.mark.parametrize("model", ["tiny"], indirect=True)
@pytest.mark.parametrize("name", ["trl_sft.py", "trl_dpo.py", "trl_grpo.py"])
def test_trl(name, example, monkeypatch):
    pytest.importorskip("torch_metaltile.trl", exc_type=ImportError)
    monkeypatch.syspath_prepend(ROOT / "examples")
    output = example(name, "--steps", "2")
    assert "The losses are the same." in output and len(re.findall(r"peak [\d.]+ MiB", output)) == 2


def test_the_model_command(model, monkeypatch, capsys):
    arguments = ["--model", model, "--tokens", "6", "--dtype", "float32", "--device", "cpu"]
    monkeypatch.setattr(sys, "argv", ["", *arguments])
    assert main() == 0
    output = capsys.readouterr().out
    stock, ours = map(int, re.findall(r"\| \w+ \| [\d.]+ \| \d+% \| (\d+) \|", output))
    assert "GB/s" in output and "in use, on our kernels alone" in output
    assert 0 < ours < stock and "The text is the same." in output


def test_the_model_command_names_a_folder_that_holds_no_model(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["", "--model", str(tmp_path)])
    assert main() == 1
    assert f"cannot load {tmp_path}" in capsys.readouterr().err
    monkeypatch.setattr(sys, "argv", ["", "--model", str(tmp_path / "typo")])
    assert main() == 1
    assert "typo: there is no such folder" in capsys.readouterr().err


def test_every_model_benchmark_runs_at_a_tiny_size(device, tmp_path):
    path = tmp_path / "models.json"
    assert benchmark(["--tiny", "--rounds", "1", "--device", device, "--out", str(path)]) == 0
    rows = Results.load(path).rows
    assert list(rows) == [f"model/{label}-tiny/bfloat16" for label in CASES]
    for row in rows.values():
        rivals = row["microseconds"].keys() - {"ours"}
        assert rivals and all(speed_up(row, rival) > 0 for rival in rivals)


def test_the_model_benchmark_does_not_overwrite_a_file(tmp_path, capsys):
    path = tmp_path / "models.json"
    path.write_text("precious")
    arguments = ["--tiny", "--rounds", "1", "--case", "smollm2-135m-matvec", "--out", str(path)]
    with pytest.raises(SystemExit):
        benchmark(arguments)
    assert "replace it with --force" in capsys.readouterr().err
    assert path.read_text() == "precious"
    assert benchmark([*arguments, "--force"]) == 0 and Results.load(path).rows


@pytest.mark.slow
def test_smollm2_is_as_accurate_as_the_stock_model(device):
    if is_simulated(device):
        pytest.skip("too large to simulate")
    figures = accuracy.measure(device)
    assert figures["tokens"] >= 800
    for route in ("prefill", "decode"):
        assert figures[f"float32 {route}"] <= 1e-5
        assert figures[f"bfloat16 {route}"] <= 1.10
