"""Reads the manifest, and checks that each file is well formed."""

import dataclasses
import difflib
import re
import types
import typing
from collections.abc import Iterable, Iterator, Sequence
from fnmatch import fnmatch
from functools import cache
from pathlib import Path
from typing import Any, Literal

import yaml

from .expressions import DTYPES, Expression, Value
from .model import NAMED_LISTS, Entry

SPEC = Path(__file__).resolve().parents[1] / "spec"
NOUNS = {
    int: "a whole number",
    str: "text",
    bool: "true or false",
    dict: "a mapping",
    list: "a list",
}


class ManifestError(ValueError):
    """A mistake in the manifest, as `file: entry: field: what is wrong`."""


class _Loader(yaml.SafeLoader):
    def construct_document(self, node: yaml.Node) -> object:
        _check_keys(node, "", "")
        return super().construct_document(node)


# YAML 1.1 would read 1e-6 and 1.5e3 as text.
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?\d+(\.\d*)?[eE][-+]?\d+$"), None
)


def _check_keys(node: yaml.Node, entry: str, path: str) -> None:
    """Refuses a duplicate key, of which YAML parsers silently keep the last."""
    if isinstance(node, yaml.SequenceNode):
        for i, item in enumerate(node.value):
            _check_keys(item, entry, f"{path}[{i}]")
    elif isinstance(node, yaml.MappingNode):
        lines: dict[str, int] = {}
        for key, value in node.value:
            name = str(key.value)
            place = (entry, f"{path}.{name}".strip(".")) if entry else (name, "")
            if name in lines:
                problem = [*filter(None, place), f"duplicate key, first on line {lines[name]}"]
                raise yaml.MarkedYAMLError(None, None, ": ".join(problem), key.start_mark)
            lines[name] = key.start_mark.line + 1
            _check_keys(value, *place)


def _mistake(path: str, problem: str) -> ManifestError:
    return ManifestError(f"{path.strip('.')}: {problem}")


def _unknown(path: str, name: object, known: Iterable[object]) -> ManifestError:
    close = difflib.get_close_matches(str(name), [str(k) for k in known], n=1)
    hint = f"did you mean {close[0]!r}?" if close else f"known: {', '.join(map(str, known))}"
    return _mistake(path, f"unknown {name!r}; {hint}")


def _convert(kind: Any, value: Any, path: str) -> Any:
    """`value` as the annotated type `kind`."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if kind is object:
        return value
    if kind == Value:
        if not isinstance(value, Value):
            raise _mistake(path, f"must be a number, text, true, false or null, but is {value!r}")
        return value
    if origin in (types.UnionType, typing.Union):
        if value is None and type(None) in arguments:
            return None
        fitting = (a for a in arguments if (typing.get_origin(a) or a) is type(value))
        return _convert(next(fitting, arguments[0]), value, path)
    if origin is Literal:
        if value not in arguments:
            raise _unknown(path, value, arguments)
        return value
    if kind is Expression:
        try:
            return Expression(value)
        except ValueError as error:
            raise _mistake(path, str(error)) from None
    if origin is list and isinstance(value, str):
        value = NAMED_LISTS.get(value, value)
    expected = dict if dataclasses.is_dataclass(kind) else origin or kind
    if type(value) is not expected:
        raise _mistake(path, f"must be {NOUNS[expected]}, but is {value!r}")
    if origin is list:
        return [_convert(arguments[0], item, f"{path}[{i}]") for i, item in enumerate(value)]
    if origin is dict:
        keys, items = arguments
        return {
            _convert(keys, k, path): _convert(items, v, f"{path}.{k}") for k, v in value.items()
        }
    return _instance(kind, value, path) if expected is dict else value


def _instance(kind: Any, given: dict[str, object], path: str) -> Any:
    fields = {field.name: field for field in dataclasses.fields(kind)}
    for name in (name for name in given if name not in fields):
        raise _unknown(f"{path}.{name}", name, fields)
    for name, field in fields.items():
        if name not in given and field.default is field.default_factory is dataclasses.MISSING:
            raise _mistake(f"{path}.{name}", "is missing")
    return kind(**{k: _convert(fields[k].type, v, f"{path}.{k}") for k, v in given.items()})


def _merged(base: object, changes: object) -> Any:
    """`base` with `changes` applied: mappings merge, null removes a key, changed keys come last."""
    if not (isinstance(base, dict) and isinstance(changes, dict)):
        return changes
    kept = {key: value for key, value in base.items() if key not in changes}
    return kept | {k: _merged(base.get(k), v) for k, v in changes.items() if v is not None}


def _expressions(entry: Entry) -> Iterator[tuple[str, Expression]]:
    for group in ("inputs", "outputs"):
        for name, spec in getattr(entry, group).items():
            for part in ("shape", "values"):
                yield from ((f"{group}.{name}.{part}", e) for e in getattr(spec, part) or ())
            yield f"{group}.{name}.dtype", spec.dtype
            for part in ("when", "cuts"):
                if expression := getattr(spec, part):
                    yield f"{group}.{name}.{part}", expression
    yield from ((f"rules[{i}].holds", rule.holds) for i, rule in enumerate(entry.rules))
    for pair in entry.tolerance.roundings.items():
        yield from (("tolerance.roundings", expression) for expression in pair)
    yield from (("bytes", entry.bytes), ("flops", entry.flops))


def _check_sizes(entry: Entry) -> None:
    for name, dim in entry.dims.items():
        if min(dim.edges, default=-1) < 0:
            raise _mistake(f"dims.{name}.edges", "must give sizes, none of them negative")
    for group in ("inputs", "outputs"):
        for name, spec in getattr(entry, group).items():
            if not spec.dtypes:
                raise _mistake(f"{group}.{name}.dtypes", "must not be empty")
            if spec.values is not None and len(spec.values) != 2:
                raise _mistake(f"{group}.{name}.values", "must be [low, high]")
            if spec.order and sorted(spec.order) != list(range(len(spec.shape))):
                raise _mistake(f"{group}.{name}.order", "must name each axis once, from 0")
    for i, workload in enumerate(entry.workloads):
        if not workload.dtypes or not all(workload.dtypes):
            raise _mistake(f"workloads[{i}].dtypes", "must not be empty")
        if min(workload.dims.values(), default=0) < 0:
            raise _mistake(f"workloads[{i}].dims", "must not be negative")


def _check_names(entry: Entry) -> None:
    def among(path: str, names: Iterable[object], known: Iterable[object]) -> None:
        for name in names:
            if name not in known:
                raise _unknown(path, name, known)

    variables = entry.dtype_variables
    for path, expression in _expressions(entry):
        among(
            path,
            expression.names,
            [*entry.dims, *entry.params, *variables, *entry.inputs, *entry.outputs],
        )
    for name, spec in entry.inputs.items():
        among(f"inputs.{name}.dtypes", spec.dtypes, DTYPES)
    for i, rule in enumerate(entry.rules):
        among(f"rules[{i}].broken_by", rule.broken_by, [*entry.dims, *entry.params, *entry.inputs])
    among("selects", entry.selects, [*entry.dims, *entry.params, *variables])
    among("autocast", entry.autocast, entry.inputs)
    among("independent", filter(None, [entry.independent]), entry.dims)
    if isinstance(entry.tolerance.terms, list):
        among("tolerance.terms", entry.tolerance.terms, entry.inputs)
    for i, workload in enumerate(entry.workloads):
        path = f"workloads[{i}]"
        if not re.fullmatch(r"[\w.-]+", workload.label, re.ASCII):
            raise _mistake(f"{path}.label", "may hold only letters, digits, '.', '-' and '_'")
        among(f"{path}.dims", workload.dims, entry.dims)
        for name in entry.dims.keys() - workload.dims.keys():
            raise _mistake(f"{path}.dims.{name}", "is missing")
        among(f"{path}.params", workload.params, entry.params)
        among(
            f"{path}.present", workload.present, [n for n, s in entry.inputs.items() if s.optional]
        )
        for given in workload.dtypes:
            among(f"{path}.dtypes", given.values() if isinstance(given, dict) else [given], DTYPES)
            among(f"{path}.dtypes", given if isinstance(given, dict) else (), variables)
    labels = [case.label for case in entry.cases()]
    if not labels:
        raise _mistake("workloads", "must give at least one case")
    for label in {label for label in labels if labels.count(label) > 1}:
        raise _mistake("workloads", f"two cases have the id {entry.name}/{label}")


def _entry(fields: dict[str, object], origin: dict[str, str]) -> Entry:
    fields = dict(fields)
    defaults = _convert(dict[str, object], fields.pop("workload_defaults", {}), "workload_defaults")
    if isinstance(workloads := fields.get("workloads"), list):
        fields["workloads"] = [_merged(defaults, workload) for workload in workloads]
    for name in origin.keys() & fields.keys():
        raise _mistake(name, "comes from the file and the entry's key, and cannot be set")
    entry: Entry = _instance(Entry, fields | origin, "")
    _check_sizes(entry)
    _check_names(entry)
    return entry


def load_file(path: Path, shown: str | None = None) -> list[Entry]:
    """The entries of one family."""
    file = shown or path.name
    try:
        # Given bytes, the parser finds the encoding from a byte-order mark.
        document = yaml.load(path.read_bytes(), _Loader)
    except yaml.MarkedYAMLError as error:
        line = f":{error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ManifestError(f"{file}{line}: {error.problem}") from None
    except yaml.YAMLError as error:
        raise ManifestError(f"{file}: is not UTF-8 text: {str(error).splitlines()[0]}") from None
    except RecursionError:
        raise ManifestError(f"{file}: holds itself, or is nested too deeply") from None
    except ValueError as error:
        raise ManifestError(f"{file}: has a value that YAML cannot read: {error}") from None
    if not isinstance(document, dict):
        raise ManifestError(f"{file}: must map the name of each op to its entry")
    written: dict[str, dict[str, object]] = {}
    loaded = []
    for name, given in document.items():
        try:
            fields = _convert(dict[str, object], given, "entry")
            if (like := _convert(str | None, fields.pop("like", None), "like")) is not None:
                if like not in written:
                    raise _unknown("like", like, written)
                fields = _merged(written[like], fields)
            written[name] = fields
            loaded.append(_entry(fields, {"name": name, "family": path.stem, "file": file}))
        except ManifestError as error:
            raise ManifestError(f"{file}: {name}: {error}") from None
    return loaded


def load(folder: Path) -> dict[str, Entry]:
    """The entries of every YAML file in a folder and its subfolders, by op."""
    found: dict[str, Entry] = {}
    for path in sorted(folder.rglob("*")):
        if path.suffix.lower() in (".yaml", ".yml") and not path.name.startswith("."):
            for entry in load_file(path, path.relative_to(folder).as_posix()):
                if found.setdefault(entry.name, entry) is not entry:
                    other = found[entry.name].file
                    raise ManifestError(f"{entry.file}: {entry.name}: is also defined in {other}")
    return found


@cache
def entries() -> dict[str, Entry]:
    """This package's manifest."""
    return load(SPEC)


def select(patterns: Sequence[str] | None) -> list[Entry]:
    """The entries whose op or family matches a pattern such as `cast_*`; with no patterns, all."""

    def matching(pattern: str) -> list[Entry]:
        found = [e for e in entries().values() if fnmatch(e.name, pattern) or e.family == pattern]
        if not found:
            raise _unknown("op", pattern, entries())
        return found

    return list(
        dict.fromkeys(entry for pattern in patterns or ["*"] for entry in matching(pattern))
    )
