"""Small cases of an op, drawn from its entry."""

import math
import random
from collections.abc import Iterator, Mapping, Sequence

from .expressions import Value
from .model import Case, Entry

LARGEST_INPUT = 1 << 17  # elements


def choices(entry: Entry) -> Mapping[str, Sequence[Value]]:
    """The values to try for each dimension, dtype variable and parameter."""
    dims = {name: dim.edges for name, dim in entry.dims.items()}
    return dims | entry.dtype_variables | {name: p.values for name, p in entry.params.items()}


def optional_inputs(entry: Entry) -> list[str]:
    return [name for name, spec in entry.inputs.items() if spec.optional]


def is_small(case: Case) -> bool:
    sizes = ([max(size, 1) for size in case.shape(spec)] for spec in case.inputs.values())
    return all(math.prod(shape) <= LARGEST_INPUT for shape in sizes)


def draw(entry: Entry, rng: random.Random, **fixed: Value) -> Case:
    """A small valid case with these values, and the others at random."""
    for _ in range(1000):
        values = {name: rng.choice(options) for name, options in choices(entry).items()} | fixed
        present = tuple(name for name in optional_inputs(entry) if rng.random() < 0.75)
        case = Case(entry, "drawn", values, present)
        if case.is_valid() and is_small(case):
            return case
    raise ValueError(
        f"{entry.file}: {entry.name}: dims: no small case with {fixed} keeps the rules"
    )


def covering_cases(entry: Entry) -> Iterator[Case]:
    """The same cases each time, in which every value of `choices` comes up."""
    rng = random.Random(entry.name)
    missing = [(name, value) for name, options in choices(entry).items() for value in options]
    while missing:
        case = draw(entry, rng, **dict(missing[:1]))
        missing = [(name, value) for name, value in missing if case.given[name] != value]
        yield case
