"""What a manifest entry holds. The loader fills these classes by their fields' names and types."""

import importlib
from collections.abc import Callable, Container, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from .expressions import FLOATS, Expression, Value

# Row widths to test: on both sides of each vector load's width, of the SIMD width, and of the
# longest row that a reduction keeps in registers.
WIDTHS = [0, 1, 3, 4, 7, 8, 9, 15, 16, 17, 31, 32, 33, 127, 128, 136, 257, 1024, 1031, 4096, 4104,
          8192, 8200, 8203]  # fmt: skip
NAMED_LISTS = {"floats": list(FLOATS), "widths": WIDTHS}

Kind = Literal["exact", "equal", "unary", "gelu", "rounded", "like_eager", "unary_gradient"]


@dataclass(frozen=True)
class Dimension:
    edges: list[int]
    cap: int | None = None


@dataclass(frozen=True)
class TensorSpec:
    shape: list[Expression]
    dtype: Expression
    dtypes: list[str] = field(default_factory=lambda: list(FLOATS))
    optional: bool = False
    nullable: bool = False
    when: Expression | None = None
    count: int | None = None
    values: list[Expression] | None = None
    cuts: Expression | None = None
    order: list[int] | None = None
    gradient: bool = True
    written: bool = False


@dataclass(frozen=True)
class Parameter:
    default: Value
    choices: list[Value] | None = None
    tries: list[Value] = field(default_factory=list)
    required: bool = False

    @property
    def values(self) -> list[Value]:
        return self.choices or [self.default, *self.tries]


@dataclass(frozen=True)
class Rule:
    holds: Expression
    broken_by: dict[str, Value]


@dataclass(frozen=True)
class Tolerance:
    kind: Kind
    gradient: Kind = "like_eager"
    roundings: dict[Expression, Expression] = field(default_factory=dict)
    terms: list[str] | str | None = None
    exact_inputs: str | None = None


@dataclass(frozen=True)
class Workload:
    label: str
    dims: dict[str, int]
    dtypes: list[str | dict[str, str]]
    present: list[str] = field(default_factory=list)
    params: dict[str, Value] = field(default_factory=dict)
    only: Literal["cpu", "gpu"] | None = None
    backward: bool = False


@dataclass(frozen=True, eq=False)
class Entry:
    name: str
    family: str
    file: str
    dims: dict[str, Dimension]
    inputs: dict[str, TensorSpec]
    outputs: dict[str, TensorSpec]
    reference: str
    tolerance: Tolerance
    bytes: Expression
    flops: Expression
    workloads: list[Workload]
    params: dict[str, Parameter] = field(default_factory=dict)
    rules: list[Rule] = field(default_factory=list)
    selects: dict[str, list[Value]] = field(default_factory=dict)
    independent: str | None = None
    eager: str | None = None
    helpers: list[str] = field(default_factory=list)
    autocast: list[str] = field(default_factory=list)
    one_launch: bool = True

    @property
    def dtype_variables(self) -> dict[str, list[str]]:
        """Each name that stands for a dtype, with the dtypes that it may be."""
        specs = self.inputs.values()
        return {name: spec.dtypes for spec in specs for name in spec.dtype.names - {*self.params}}

    @property
    def written(self) -> list[str]:
        """The inputs that the op changes in place."""
        return [name for name, spec in self.inputs.items() if spec.written]

    @property
    def wrapper(self) -> Callable[..., object]:
        return self.resolve(self.name)

    def function(self, role: Literal["reference", "eager"]) -> Callable[..., object]:
        return self.resolve(getattr(self, role) or self.reference)

    def resolve(self, name: str) -> Callable[..., Any]:
        """A function of torch's, or of the family's module."""
        module, _, attribute = name.rpartition(".")
        if module and module.split(".")[0] != "torch":
            raise AttributeError(f"{name} is neither torch's nor in the family's module")
        return getattr(
            importlib.import_module(module or f"torch_metaltile.ops.{self.family}"), attribute
        )

    def cases(self) -> Iterator["Case"]:
        for workload in self.workloads:
            for given in workload.dtypes:
                named = given if isinstance(given, dict) else {}
                main = given if isinstance(given, str) else next(iter(given.values()))
                dtypes = {
                    name: named.get(name, main if main in allowed else allowed[0])
                    for name, allowed in self.dtype_variables.items()
                }
                label = f"{workload.label}/{'+'.join(named.values()) or main}"
                values = {**workload.dims, **dtypes, **workload.params}
                yield Case(
                    self, label, values, tuple(workload.present), workload.only, workload.backward
                )


@dataclass(frozen=True)
class Case:
    """One call of an op: the value of each dimension, dtype variable and parameter."""

    entry: Entry
    label: str
    given: dict[str, Any]
    present: tuple[str, ...] = ()
    only: str | None = None
    backward: bool = False

    @property
    def id(self) -> str:
        return f"{self.entry.name}/{self.label}"

    def __repr__(self) -> str:
        return f"<{self.id} {self.given} with {list(self.present)}>"

    @property
    def values(self) -> dict[str, Any]:
        return self._values(self.inputs)

    def _values(self, present: Container[str]) -> dict[str, Any]:
        entry = self.entry
        defaults = {name: parameter.default for name, parameter in entry.params.items()}
        return {**defaults, **{name: name in present for name in entry.inputs}, **self.given}

    @property
    def inputs(self) -> dict[str, TensorSpec]:
        def is_given(name: str, spec: TensorSpec) -> bool:
            if spec.when:
                return bool(spec.when(self._values(self.present)))
            return not spec.optional or name in self.present

        return {name: spec for name, spec in self.entry.inputs.items() if is_given(name, spec)}

    def shape(self, spec: TensorSpec) -> tuple[int, ...]:
        """The tensor's shape in this case. A dimension whose expression gives None is left out."""
        values = self.values
        return tuple(size for dim in spec.shape if (size := dim(values)) is not None)

    def is_valid(self) -> bool:
        return all(rule.holds(self.values) for rule in self.entry.rules)

    def changed(self, **values: Value) -> "Case":
        """A copy with these values. For an optional input, the value is whether it is present."""
        present = tuple(
            name for name in self.entry.inputs if values.pop(name, name in self.present)
        )
        return replace(self, given=self.given | values, present=present)

    def capped(self) -> "Case":
        """The same case, small enough for a test."""
        caps = {name: dim.cap for name, dim in self.entry.dims.items() if dim.cap}
        return self.changed(**{name: min(cap, self.given[name]) for name, cap in caps.items()})

    def runs_on(self, device: str) -> bool:
        return self.only is None or (self.only == "cpu") == (device == "cpu")
