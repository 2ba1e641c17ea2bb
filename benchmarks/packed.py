"""Times one token through packed weights, beside torch's 4-bit product and our dense one.

These calls are so short that launching them can take longer than running them, and most of the
weights would fit in a GPU's cache. So each rival goes through copies of its weights that together
are several times the cache, as a model's layers are, and on CUDA those calls are one graph.
"""

import argparse
import math
import statistics
from collections.abc import Callable
from fnmatch import fnmatch
from typing import NamedTuple

import torch
from torch import Tensor

import torch_metaltile as mt
from torch_metaltile import machine
from torch_metaltile.manifest.calls import build, mapped
from torch_metaltile.manifest.loader import entries
from torch_metaltile.manifest.model import Case
from torch_metaltile.ops.packed_format import unpack_codes
from torch_metaltile.timing import race

from .measure import check_answer

# The least that the copies of one rival's weights hold.
BYTES_IN_TURN = {"cuda": 512 << 20, "mps": 256 << 20, "cpu": 128 << 20}


class Rival(NamedTuple):
    function: Callable[..., Tensor]
    weights: tuple[Tensor, ...]

    @property
    def nbytes(self) -> int:
        return sum(part.nbytes for part in self.weights)


def torch_int4(x: Tensor, weight: mt.Packed) -> Rival | None:
    """`_weight_int4pack_mm`, whose weights are `(q - 8) * scale + zero`."""
    if weight.bits != 4 or weight.offsets is None or weight.scales.dtype != x.dtype:
        return None
    zeros = (weight.offsets.float() + 8 * weight.scales.float()).to(x.dtype)
    pairs = torch.stack([weight.scales.T, zeros.T], -1).contiguous()
    codes, group = unpack_codes(weight.codes, 4), weight.group_size
    if x.is_cpu:
        tiles = torch._convert_weight_to_int4pack_for_cpu(codes.int(), 1)
        product = torch._weight_int4pack_mm_for_cpu
    else:
        tiles = torch._convert_weight_to_int4pack(codes[:, ::2] << 4 | codes[:, 1::2], 8)
        product = torch._weight_int4pack_mm
    return Rival(lambda tiles, pairs: product(x, tiles, group, pairs), (tiles, pairs))


def rivals_for(case: Case, device: str) -> dict[str, Rival]:
    arguments = build(case, device)
    check_answer(case, arguments, device)
    x, bits, kind = arguments.pop("x"), arguments.pop("bits"), arguments.pop("kind")

    def ours(codes: Tensor, scales: Tensor, offsets: Tensor | None = None) -> Tensor:
        return mt.packed_linear(x, codes, scales, offsets, bits, kind)

    weight = mt.Packed(**arguments, bits=bits, kind=kind)
    rivals = {
        "ours": Rival(ours, tuple(arguments.values())),
        "dense": Rival(lambda dense: mt.linear(x, dense), (mt.unpack(weight, x.dtype),)),
    }
    if theirs := torch_int4(x, weight):
        expected, got = ours(*arguments.values()).float(), theirs.function(*theirs.weights).float()
        if not (got - expected).norm() < 0.05 * expected.norm():
            raise AssertionError(f"{case.id}: torch's product was given other weights")
        rivals["torch"] = theirs
    return rivals


def in_turn(rival: Rival, device: str, least_bytes: int) -> tuple[Callable[[], object], int]:
    """A function that calls the rival once on each copy of its weights, and their number."""
    count = math.ceil(least_bytes / rival.nbytes)
    copies = [mapped(rival.weights, torch.clone) for _ in range(count)]

    def call_each() -> None:
        for weights in copies:
            rival.function(*weights)

    if device != "cuda":
        return call_each, count
    call_each()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        call_each()

    def replay() -> object:
        graph.replay()
        return copies  # which the graph does not keep alive

    return replay, count


class Row(NamedTuple):
    seconds: dict[str, float]
    bytes_a_second: dict[str, float]


def measure(case: Case, device: str, rounds: int, least_bytes: int) -> Row:
    rivals = rivals_for(case, device)
    turns = {name: in_turn(rival, device, least_bytes) for name, rival in rivals.items()}
    times = race({name: call for name, (call, _) in turns.items()}, device, rounds)
    seconds = {name: times[name].median / count for name, (_, count) in turns.items()}
    return Row(seconds, {name: rivals[name].nbytes / time for name, time in seconds.items()})


def summary(rows: dict[str, Row]) -> list[str]:
    """Each format's bytes a second over those of the 4-bit products, on the shapes that both have.

    A label is a format and then a shape. For 4 bits, the ratio to torch is that of the times too.
    """
    pairs: dict[str, list[tuple[Row, Row]]] = {}
    for label, row in rows.items():
        name, _, shape = label.rpartition("-")
        if (int4 := rows.get(f"int4-{shape}")) and name[0].isalpha():
            pairs.setdefault(name, []).append((row, int4))

    def mean(some: list[tuple[Row, Row]], rival: str) -> float:
        return statistics.geometric_mean(
            row.bytes_a_second["ours"] / int4.bytes_a_second[rival] for row, int4 in some
        )

    return [
        f"{name}: {mean(some, 'torch'):.2f}x the bytes a second of torch's int4, and "
        f"{mean(some, 'ours'):.2f}x those of ours (geometric mean of {len(some)} shapes)"
        for name, some in pairs.items()
    ]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.packed", description=__doc__)
    parser.add_argument("--case", action="append", help="a label of packed_linear, or a pattern")
    parser.add_argument("--device", choices=machine.devices(), default=machine.devices()[0])
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    device, rows = options.device, {}
    labelled = {case.label.partition("/")[0]: case for case in entries()["packed_linear"].cases()}
    chosen = {
        label: case
        for label, case in labelled.items()
        if case.runs_on(device) and any(fnmatch(label, each) for each in options.case or ["*"])
    }
    if not chosen or options.rounds < 1:
        parser.error(f"--rounds must be positive, and --case match one of {', '.join(labelled)}")
    print(machine.describe(device))
    for label, case in chosen.items():
        rows[label] = row = measure(case, device, options.rounds, BYTES_IN_TURN[device])
        cells = (
            f"{name} {time * 1e6:8.1f} us {row.bytes_a_second[name] / 1e9:6.1f} GB/s"
            for name, time in row.seconds.items()
        )
        print(f"{label:16}", *cells, sep="   ", flush=True)
    print(*summary(rows), sep="\n")


if __name__ == "__main__":
    main()
