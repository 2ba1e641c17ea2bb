"""Times whole models, patched and stock, in bfloat16."""

import argparse
import gc
import sys
import traceback
import warnings
from pathlib import Path

import torch

import torch_metaltile as mt
from torch_metaltile import machine

from ..results import Results, ResultsError, prepare_path, summary
from ..suite import describe_run
from .cases import CASES
from .generating import COMPILED, decode
from .measuring import Options, Row


def measure(label: str, options: Options) -> Row:
    work, shape, _ = CASES[label]
    try:
        with warnings.catch_warnings():
            # A fusion that fell back would have the stock code timed as ours.
            warnings.simplefilter("error", mt.PatchWarning)
            if shape.startswith("unknown"):
                warnings.filterwarnings("ignore", ".*nothing to fuse")
            return work(shape, options)
    except Exception as error:
        traceback.print_exc()
        return {"error": f"{type(error).__name__}: {str(error).strip()[:300]}"}


def main(arguments: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser("python -m benchmarks.models", description=__doc__)
    parser.add_argument("--device", choices=machine.devices(), default=machine.devices()[0])
    parser.add_argument("--case", action="append", choices=CASES, help="may be repeated")
    parser.add_argument(
        "--rival",
        action="append",
        choices=COMPILED,
        default=[],
        help="also decode with the stock model compiled, which takes minutes; may be repeated",
    )
    parser.add_argument(
        "--gguf", type=Path, help="also decode with llama-cpp-python, from this file of the model"
    )
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--tiny", action="store_true", help="toy sizes, to check that it runs")
    parser.add_argument("--out", type=Path, help="write a result file")
    parser.add_argument("--force", action="store_true", help="replace the result file if it exists")
    given = parser.parse_args(arguments)
    if given.rounds < 1:
        parser.error("--rounds must be positive")
    if given.force and not given.out:
        parser.error("--force needs --out")
    labels = given.case or [n for n, case in CASES.items() if given.tiny or given.device in case[2]]
    if given.rival and not any(CASES[label][0] is decode for label in labels):
        parser.error("--rival needs a case that decodes")
    if given.gguf and (len(labels) > 1 or not given.gguf.is_file()):
        parser.error("--gguf needs a file that exists, and one --case")
    try:
        if given.out:
            prepare_path(given.out, given.force)
    except ResultsError as error:
        parser.error(str(error))
    options = Options(given.device, ["liger", *given.rival], given.rounds, given.tiny, given.gguf)

    if given.device == "cuda":
        # cuDNN's attention plans anew for each length of the cache, which slows every model's
        # decode.
        torch.backends.cuda.enable_cudnn_sdp(False)
    results = Results(describe_run(given.device), {})
    print(results.run["hardware"])
    for label in labels:
        id_ = f"model/{label}{'-tiny' * given.tiny}/bfloat16"
        row = results.rows[id_] = measure(label, options)
        print(id_, summary(row), flush=True)
        for name in ("launches_a_layer", "peak_bytes", "share_of_read_bandwidth"):
            if name in row:
                print(f"    {name.replace('_', ' ')}: {row[name]}", flush=True)
        if given.out:
            results.save(given.out)
        gc.collect()
        torch.cuda.empty_cache()
    return int(any("error" in row for row in results.rows.values()))


if __name__ == "__main__":
    sys.exit(main())
