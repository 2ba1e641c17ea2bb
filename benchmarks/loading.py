"""Time and peak memory of `mt.load`, for generated 4-bit checkpoints of about 1 GB. Needs Linux."""

import argparse
import multiprocessing
import re
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import gguf
import numpy as np
import torch
from safetensors.torch import save_file
from transformers import Qwen3Config

import torch_metaltile as mt
from torch_metaltile import machine
from torch_metaltile.loading.quantizer import expected_shapes

# Qwen3-1.7B's shape.
SIZES = {
    "num_hidden_layers": ("block_count", 28),
    "hidden_size": ("embedding_length", 2048),
    "intermediate_size": ("feed_forward_length", 6144),
    "num_attention_heads": ("attention.head_count", 16),
    "num_key_value_heads": ("attention.head_count_kv", 8),
    "head_dim": ("attention.key_length", 128),
    "max_position_embeddings": ("context_length", 40960),
}
CONFIG = Qwen3Config(**{k: v for k, (_, v) in SIZES.items()}, tie_word_embeddings=True)


def write_mlx(folder: Path) -> Path:
    tensors = {}
    for name, (*rows, width) in expected_shapes(CONFIG).items():
        if rows:
            tensors[name] = torch.ones(*rows, width // 8, dtype=torch.int32).view(torch.uint32)
            for part in "scales", "biases":
                tensors[name.replace("weight", part)] = torch.ones(*rows, width // 64).bfloat16()
        else:
            tensors[name] = torch.ones(width).bfloat16()
    save_file(tensors, folder / "model.safetensors")
    quantised = CONFIG.to_dict() | {"quantization": {"bits": 4, "group_size": 64}}
    Qwen3Config.from_dict(quantised).save_pretrained(folder)
    return folder / "model.safetensors"


def write_gguf(folder: Path) -> Path:
    """Q4_K_M: Q4_K, with Q6_K for the embedding and half of the value and down projections."""
    writer = gguf.GGUFWriter(folder / "model.gguf", "qwen3")
    for key, value in SIZES.values():
        writer.add_uint32(f"qwen3.{key}", value)
    writer.add_layer_norm_rms_eps(1e-6)
    words = [f"token{number}" for number in range(CONFIG.vocab_size)]
    writer.add_token_list(words)
    writer.add_token_types([1] * len(words))
    writer.add_token_merges(words)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, CONFIG.num_hidden_layers)
    for name, shape in expected_shapes(CONFIG).items():
        stored = names.get_name(name, [".weight"]) or name
        if len(shape) == 1:
            writer.add_tensor(stored, np.ones(shape, np.float32))
            continue
        is_wide = re.search(r"token_embd|[02468]\.(attn_v|ffn_down)", stored)
        kind = gguf.GGMLQuantizationType["Q6_K" if is_wide else "Q4_K"]
        data = np.full(gguf.quant_shape_to_byte_shape(shape, kind), 17, np.uint8)
        writer.add_tensor(stored, data, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return folder / "model.gguf"


def _held(device: str) -> int:
    found = re.search(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())
    assert found
    return int(found[1]) * 1024 + (torch.cuda.memory_reserved() if device == "cuda" else 0)


def measure(file: Path, device: str) -> tuple[float, int]:
    """Seconds, and the peak growth of anonymous and device memory, sampled every millisecond."""
    torch.ones(1, device=device)
    samples, done = [_held(device)], threading.Event()

    def watch() -> None:
        while not done.wait(0.001):
            samples.append(_held(device))

    threading.Thread(target=watch, daemon=True).start()
    start = time.perf_counter()
    model = mt.load(file, device=device)
    seconds = time.perf_counter() - start
    done.set()
    samples.append(_held(device))
    del model
    return seconds, max(samples) - samples[0]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.loading", description=__doc__)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    device = parser.parse_args().device
    print(machine.describe(device))
    for label, write in ("MLX, 4 bits", write_mlx), ("GGUF, Q4_K_M", write_gguf):
        # In a new process, whose heap has no freed memory to use again.
        fresh = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        with tempfile.TemporaryDirectory() as folder, fresh:
            size = (file := write(Path(folder))).stat().st_size
            seconds, peak = fresh.submit(measure, file, device).result()
        print(f"{label}: {size / 1e9:.2f} GB in {seconds:.1f} s, {peak / size:.2f} times the file")


if __name__ == "__main__":
    main()
