"""Checks the manifest against the code: the signature and bench levels of the validator."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from functools import partial

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode

from .._native import op_names
from .calls import Arguments, build, bytes_moved, dtype_of, invoke, output_specs
from .model import Case, Entry

Mistakes = Iterator[tuple[str, str]]  # the field, and what is wrong


def _names_and_defaults(entry: Entry) -> Mistakes:
    declared: dict[str, object] = {
        name: None if spec.optional else inspect.Parameter.empty
        for name, spec in entry.inputs.items()
    }
    declared |= {
        name: inspect.Parameter.empty if p.required else p.default
        for name, p in entry.params.items()
    }
    parameters = inspect.signature(entry.wrapper).parameters
    wrapper = {name: p.default for name, p in parameters.items() if name != "out"}
    registered = getattr(torch.ops.metaltile, entry.name).default._schema.arguments
    schema = {
        a.name: a.default_value if a.has_default_value() else inspect.Parameter.empty
        for a in registered
    }
    for name in {a.name for a in registered if a.is_write} ^ {*entry.written}:
        yield f"inputs.{name}.written", "disagrees with the schema"
    if list(wrapper) != list(schema):
        yield "inputs", f"the wrapper takes {list(wrapper)}, but the schema {list(schema)}"
    if [name for name in wrapper if name in entry.inputs] != list(entry.inputs) or {*wrapper} != {
        *declared
    }:
        yield "inputs", f"declares {list(declared)}, but the wrapper takes {list(wrapper)}"
        return
    for name, default in declared.items():
        field = f"params.{name}.default" if name in entry.params else f"inputs.{name}.optional"
        given = wrapper[name]
        is_dtype = isinstance(given, torch.dtype)
        if (str(given).removeprefix("torch.") if is_dtype else given) != default:
            yield field, f"the wrapper's default is {given!r}"
        # The schema gives a dtype as a number.
        if not is_dtype and schema.get(name, given) != given:
            yield field, f"the schema's default is {schema[name]!r}, but the wrapper's {given!r}"


def _outputs(case: Case) -> Mistakes:
    real = invoke(case.entry.wrapper, build(case, "cpu"))
    with FakeTensorMode():
        fake = invoke(case.entry.wrapper, build(case, "cpu", seed=None))
    specs = output_specs(case)
    if len(real) != len(specs):
        yield "outputs", f"declares {len(specs)} tensors, but the op returns {len(real)}"
        return
    for (name, spec), *tensors in zip(specs, real, fake, strict=True):
        for kind, tensor in zip(("real", "fake"), tensors, strict=True):
            if tensor.shape != case.shape(spec):
                yield (
                    f"outputs.{name}.shape",
                    f"the {kind} output of {case.id} has {tuple(tensor.shape)}",
                )
            if tensor.dtype != dtype_of(case, spec):
                yield f"outputs.{name}.dtype", f"the {kind} output of {case.id} is {tensor.dtype}"


def bad_calls(case: Case, device: str = "cpu") -> Iterator[tuple[str, Arguments]]:
    """Calls that break one rule each, with the field that declares the rule."""
    entry = case.entry
    good = build(case, device)

    def with_first(name: str, change: Callable[[Tensor], Tensor]) -> Arguments:
        given = good[name]
        return good | {
            name: [change(given[0]), *given[1:]] if isinstance(given, list) else change(given)
        }

    for i, rule in enumerate(entry.rules):
        yield f"rules[{i}]", build(case.changed(**rule.broken_by), device)
    for name, parameter in entry.params.items():
        if parameter.choices:
            wrong = torch.int32 if "float32" in parameter.choices else "unknown"
            if not isinstance(parameter.default, bool):
                yield f"params.{name}.choices", good | {name: wrong}
    for name, spec in case.inputs.items():
        yield f"inputs.{name}.dtype", with_first(name, lambda t: t.cpu().to(torch.int16).to(device))
        if spec.count:
            yield f"inputs.{name}.count", good | {name: good[name] * 9}
        others = {str(dim) for other, s in case.inputs.items() if other != name for dim in s.shape}
        for axis, dim in enumerate(spec.shape):
            if str(dim) in others & entry.dims.keys() and dim(case.values) > 1:
                shape = [size + (d == axis) for d, size in enumerate(case.shape(spec))]
                yield (
                    f"inputs.{name}.shape",
                    with_first(name, partial(Tensor.new_empty, size=shape)),
                )


def _rules(case: Case) -> Mistakes:
    for i, rule in enumerate(case.entry.rules):
        if rule.holds(case.changed(**rule.broken_by).values):
            yield f"rules[{i}].broken_by", "does not break the rule"
    for field, arguments in bad_calls(case):
        try:
            invoke(case.entry.wrapper, arguments)
        except RuntimeError as error:
            if not str(error).startswith(f"{case.entry.name}: "):
                yield field, f"breaking it gives an error that does not name the op: {error}"
        else:
            yield field, "breaking it does not raise"


def signature_level(entry: Entry) -> Mistakes:
    """The entry agrees with the wrapper, the schema and the op's behaviour."""
    if entry.name not in op_names():
        yield "name", "there is no such op"
        return
    for helper in {*entry.helpers} - {*op_names()}:
        yield "helpers", f"there is no op {helper}"
    for role in ("reference", "eager"):
        try:
            entry.function(role)
        except (AttributeError, ImportError) as error:
            yield role, str(error)
    if disagreements := list(_names_and_defaults(entry)):
        yield from disagreements
        return
    cases = [case.capped() for case in entry.cases()]
    for case in cases:
        yield from _outputs(case)
    yield from _rules(
        max(cases, key=lambda c: (len(c.present), min(c.given[d] for d in entry.dims)))
    )


def bench_level(entry: Entry) -> Mistakes:
    """Every workload can be built and called, at its full size, on tensors without memory."""
    for case in entry.cases():
        if not case.is_valid():
            yield "workloads", f"{case.id} breaks a rule"
            continue
        invoke(entry.wrapper, build(case, "meta", seed=None))
        if bytes_moved(case) <= 0:
            yield "bytes", f"is not positive for {case.id}"
        if entry.flops(case.values) < 0:
            yield "flops", f"is negative for {case.id}"


LEVELS = {"signature": signature_level, "bench": bench_level}


def mistakes(manifest: Mapping[str, Entry], level: str) -> list[str]:
    """Each as `file: entry: field: what is wrong`."""
    found = []
    for entry in manifest.values():
        place = f"{entry.file}: {entry.name}"
        try:
            for field, problem in LEVELS[level](entry):
                found.append(f"{place}: {field}: {problem}")
        except Exception as error:
            found.append(f"{place}: workloads: cannot be called: {str(error).splitlines()[0]}")
    if level == "signature":
        covered = {*manifest, *(name for entry in manifest.values() for name in entry.helpers)}
        found += [
            f"spec: {name}: this op has no entry" for name in op_names() if name not in covered
        ]
    return list(dict.fromkeys(found))
