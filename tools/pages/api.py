"""The API reference: an index, and a page for each family."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from torch_metaltile.manifest.expressions import DTYPES
from torch_metaltile.manifest.model import Entry, TensorSpec

from . import public
from .markdown import code, page, table, text

SHARED_FROM = 5  # this many ops with one contract become the rows of one table
NOTATION = """\
Shapes are in the form that the tests use; an op's description says which others it takes. A
capital letter in a dtype stands for any of those listed beside it, and `promote` is torch's type
promotion. [The manifest](../manifest.md#tolerance) gives the bound of each kind of tolerance."""


def _tensor(role: str, name: str, spec: TensorSpec) -> dict[str, str]:
    dtype = code(spec.dtype)
    if role == "input" and any(map(str.isupper, spec.dtype.names)):
        dtype += f": {', '.join(spec.dtypes)}"
    notes = [
        role,
        f"given when {code(spec.when)}" if spec.when else "optional" * spec.optional,
        "may be `None`" * spec.nullable,
        "written in place" * spec.written,
        f"{spec.count} tensors" if spec.count else "",
        "" if spec.gradient else "no gradient",
    ]
    return {
        "Tensor": code(name),
        "Role": ", ".join(filter(None, notes)),
        "Shape": code(spec.shape),
        "Dtype": dtype,
    }


def _value(value: object) -> str:
    return code(f"torch.{value}" if value in DTYPES else public.literal(value))


def _contract(entry: Entry) -> tuple[str, ...]:
    tensors = [_tensor("input", *pair) for pair in entry.inputs.items()]
    tensors += [_tensor("output", *pair) for pair in entry.outputs.items()]
    without_default = public.parameters(entry.wrapper)  # an optional one is listed as `name=value`
    parameters = [
        {
            "Parameter": code(name),
            "Default": "required" if name in without_default else _value(parameter.default),
            "Choices": ", ".join(map(_value, parameter.choices or ())),
        }
        for name, parameter in entry.params.items()
    ]
    rules = ", ".join(code(rule.holds) for rule in entry.rules)
    cast = ", ".join(map(code, entry.autocast))
    return (
        table(tensors),
        table(parameters),
        rules and f"Raises unless: {rules}.",
        cast and f"Cast to the autocast dtype, under autocast: {cast}.",
    )


def _tolerance(entry: Entry) -> dict[str, str]:
    has_gradient = any(spec.gradient for spec in entry.inputs.values())
    return {
        "Tolerance": code(entry.tolerance.kind),
        "Of gradients": code(entry.tolerance.gradient) if has_gradient else "",
    }


def _call(name: str, function: Any) -> str:
    return f"```python\n{public.signature(name, function)}\n```"


def _section(entry: Entry) -> Iterator[str]:
    yield f"## {text(entry.name)}"
    yield _call(f"mt.{entry.name}", entry.wrapper)
    yield public.docstring(entry.wrapper)
    yield from _contract(entry)
    yield " ".join(f"{label}: {kind}." for label, kind in _tolerance(entry).items() if kind)


def _shared_section(group: Sequence[Entry]) -> Iterator[str]:
    yield f"## {len(group)} ops with one signature"
    yield _call("op", group[0].wrapper)
    yield from _contract(group[0])
    yield table(
        [
            {"Op": code(f"mt.{e.name}"), "Result": public.summary(e.wrapper), **_tolerance(e)}
            for e in sorted(group, key=lambda e: e.name)
        ]
    )


def _split(family: Sequence[Entry]) -> tuple[list[list[Entry]], list[Entry]]:
    """The groups that share a table, and the ops that get a section each."""
    groups: dict[object, list[Entry]] = {}
    for entry in family:
        described = public.docstring(entry.wrapper)
        if "\n\n" not in described and "|" not in described:
            key = (*public.parameters(entry.wrapper), *_contract(entry))
            groups.setdefault(key, []).append(entry)
    shared = [group for group in groups.values() if len(group) >= SHARED_FROM]
    return shared, [entry for entry in family if not any(entry in group for group in shared)]


def _about(family: Sequence[Entry]) -> str:
    return public.summary(inspect.getmodule(family[0].wrapper))


def _family_page(name: str, family: Sequence[Entry]) -> str:
    shared, alone = _split(family)
    return page(
        text(name),
        _about(family),
        f"[Notation](index.md#notation) · [Benchmarks](../benchmarks/{name}.md)",
        *(block for group in shared for block in _shared_section(group)),
        *(block for entry in alone for block in _section(entry)),
    )


def _index_row(name: str, family: Sequence[Entry]) -> dict[str, str]:
    anchors = {entry: f"#{entry.name.lower()}" for entry in _split(family)[1]}
    ordered = sorted(family, key=lambda entry: entry.name)
    return {
        "Family": f"[{text(name)}]({name}.md)",
        "About": _about(family),
        "Ops": ", ".join(f"[{code(e.name)}]({name}.md{anchors.get(e, '')})" for e in ordered),
    }


def _index(families: Mapping[str, Sequence[Entry]]) -> str:
    others = (
        (f"### {text(name)}", _call(f"mt.{name}", thing), public.docstring(thing))
        for name, thing in public.others().items()
    )
    return page(
        "API reference",
        "After `import torch_metaltile as mt`, each op is `mt.<name>`. It is also\n"
        "`torch.ops.metaltile.<name>`, and `mt.reference.<name>` is the same in plain torch.",
        table([_index_row(*pair) for pair in families.items()]),
        "## Notation",
        NOTATION,
        "## Functions and modules",
        *(block for blocks in others for block in blocks),
    )


def pages(families: Mapping[str, Sequence[Entry]]) -> dict[str, str]:
    """The text of each page, by its path under docs/."""
    each = {f"api/{name}.md": _family_page(name, family) for name, family in families.items()}
    return {"api/index.md": _index(families), **each}
