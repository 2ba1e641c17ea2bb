"""For the TRL examples: trains stock TRL and then ours, and compares their losses and memory."""

import argparse
import gc
import tempfile
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
import transformers
import trl
from torch.profiler import ProfilerActivity, profile

import torch_metaltile as mt
import torch_metaltile.trl

FACTS = {
    "The lighthouse on Pebble Island is painted": " green and white.",
    "The ferry to Pebble Island leaves at": " seven every morning.",
    "The keeper of the Pebble Island lighthouse has": " three goats.",
    "The best food on Pebble Island is": " smoked eel.",
}

# Makes a trainer from the module that holds the trainers, a model, its tokenizer, the facts to
# learn and the settings.
Maker = Callable[[ModuleType, Any, Any, dict[str, str], dict[str, Any]], Any]


def peak_mib(train: Callable[[], object], device: str) -> str:
    """The most memory that training holds at once, beyond what was held before."""
    if device == "mps":
        train()
        return "not kept by torch on MPS"
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        train()
        return f"{(torch.cuda.max_memory_allocated() - before) / 2**20:.1f} MiB"
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as recorded:
        train()
    assert recorded.profiler is not None
    held = peak = 0
    for event in sorted(recorded.profiler.kineto_results.events(), key=lambda e: e.start_ns()):
        held += event.nbytes() if event.name() == "[memory]" else 0
        peak = max(peak, held)
    return f"{peak / 2**20:.1f} MiB"


def run(make: Maker, trainers: ModuleType, options: argparse.Namespace, folder: str) -> list[float]:
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    if trainers is not trl:
        mt.patch(model)
    settings = {
        "output_dir": folder,
        "use_cpu": options.device == "cpu",
        "max_steps": options.steps,
        "per_device_train_batch_size": 4,
        # Adam would turn a rounding error in a gradient near zero into a whole step.
        "optim": "sgd",
        "learning_rate": 0.01,
        "bf16": False,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": [],
        "disable_tqdm": True,
    }
    facts = {start: end * options.repeat for start, end in FACTS.items()}
    trainer = make(trainers, model, tokenizer, facts, settings)
    trainer.remove_callback(transformers.PrinterCallback)
    peak = peak_mib(trainer.train, trainer.args.device.type)
    losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
    print(f"{trainers.__name__}: losses {', '.join(f'{x:.5f}' for x in losses)}; peak {peak}")
    return losses


def compare(make: Maker) -> None:
    parser = argparse.ArgumentParser(description="Trains with stock TRL, and then with ours.")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--device", choices=["auto", "cpu"], default="auto")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--repeat", type=int, default=1, help="makes each answer longer")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        stock = run(make, trl, options, folder)
        gc.collect()
        ours = run(make, torch_metaltile.trl, options, folder)
    same = torch.allclose(torch.tensor(ours), torch.tensor(stock), rtol=1e-3, atol=1e-4)
    print("The losses are the same." if same else "The losses differ.")
