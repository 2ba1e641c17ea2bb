"""Turns a forward's graph into a Python function, with shortcuts through our ops.

A shortcut stands for some nodes that have been recognised. All other nodes run as they were traced,
so a clamp or a multiplier that nobody expected is still there. A shortcut may decline any call by
returning None, and its nodes then run too.
"""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..admit.ledger import Ledger
from ..admit.specimens import Arguments
from ..read.graph import IDLE, Graph, Node, child_input, nodes_in


class Context(NamedTuple):
    """What a program is given besides its module and its arguments."""

    # Gives the result of the linear child of that name.
    project: Callable[[nn.Module, str, Tensor], Tensor]
    # For the shortcuts that hold trials of their own.
    ledger: Ledger | None = None
    # Whether attention's weights may be looked at.
    wants_weights: bool = True


Function = Callable[[nn.Module, Context, Arguments], Any]


class Shortcut(NamedTuple):
    """`function(module, context, *operands)` gives a tuple of the results, or None."""

    function: Callable[..., Sequence[object] | None]
    operands: tuple[object, ...]
    results: tuple[Node, ...]
    replaced: list["Statement"]


Statement = Node | Shortcut


def _made_by(statement: Statement) -> set[Node]:
    return {statement} if isinstance(statement, Node) else {*statement.results}


def _read_by(statement: Statement) -> set[Node]:
    if isinstance(statement, Node):
        return {*statement.operands}
    read, made = (set().union(*map(f, statement.replaced)) for f in (_read_by, _made_by))
    return read - made | {*nodes_in(statement.operands)}


def _all_nodes(statements: Iterable[Statement]) -> Iterator[Node]:
    for each in statements:
        yield from [each] if isinstance(each, Node) else _all_nodes(each.replaced)


class Program:
    def __init__(self, graph: Graph) -> None:
        self.statements: list[Statement] = list(graph.nodes)
        self._result = graph.result

    def shorten(
        self, results: Sequence[Node], function: Callable[..., Any], *operands: object
    ) -> bool:
        """Puts a shortcut in for all that lies between the operands and the results, if it can."""
        inner = self._between(results, {*nodes_in(operands)})
        if not inner or not {*results} <= set().union(
            *(_made_by(self.statements[i]) for i in inner)
        ):
            return False
        last = max(inner)
        first = min(i for i in inner if getattr(self.statements[i], "op", "") not in IDLE[:2])
        passed = [each for i, each in enumerate(self.statements[:last]) if i not in inner]
        is_ready = {*nodes_in(operands)} <= set().union(*map(_made_by, passed))
        # The shortcut comes where its last node was, which must make no difference.
        is_needed_sooner = any(_read_by(each) & {*results} for each in passed)
        between = [self.statements[i] for i in range(first, last) if i not in inner]
        is_overtaken = any(node.writes for node in _all_nodes(between))
        if is_needed_sooner or is_overtaken or not is_ready:
            return False
        replaced = [self.statements[i] for i in sorted(inner)]
        self.statements[: last + 1] = [*passed, Shortcut(function, operands, (*results,), replaced)]
        return True

    def _between(self, results: Sequence[Node], given: set[Node]) -> set[int]:
        """The places of the statements that only the results need. Empty if a child is shared."""
        wanted, outside = {*results}, {*nodes_in(self._result)} | given
        inner: set[int] = set()
        for i, statement in reversed(list(enumerate(self.statements))):
            made, read = _made_by(statement), _read_by(statement)
            is_wanted = bool(made & (wanted - given))
            if is_wanted and not made & (outside - {*results}):
                inner.add(i)
                wanted |= read
            elif is_wanted and any(node.op == "call" for node in _all_nodes([statement])):
                return set()
            else:
                outside |= read
        return inner

    @property
    def has_shortcuts(self) -> bool:
        return any(isinstance(each, Shortcut) for each in self.statements)

    def function(self) -> Function:
        writer = _Writer()
        writer.statements(self.statements, {*nodes_in(self._result)}, 1)
        return writer.function("module, context, given", self._result)


def function_of(
    nodes: Sequence[Node], inputs: Sequence[Node], results: object
) -> Callable[..., Any]:
    """These nodes alone, which must need no module, as a function of their inputs."""
    writer = _Writer()
    parameters = ", ".join(map(writer.expression, inputs))
    writer.statements(nodes, {*nodes_in(results)}, 1)
    return writer.function(parameters, results)


class _Writer:
    """A name from the model's code goes into the source only as a string literal, or as that of a
    tensor's method."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._names: dict[Node, str] = {}
        self._constants: dict[str, object] = {}

    def function(self, parameters: str, result: object) -> Callable[..., Any]:
        lines = [
            f"def forward({parameters}):",
            *self._lines,
            f"    return {self.expression(result)}",
        ]
        # A copy, in which Dynamo puts globals of its own.
        scope: dict[str, Any] = dict(self._constants)
        exec(_compiled("\n".join(lines)), scope)
        return scope["forward"]

    def expression(self, value: object) -> str:
        if isinstance(value, Node):
            return self._names.setdefault(value, f"v{len(self._names)}")
        if type(value) in (tuple, list):
            items = "".join(f"{self.expression(each)}, " for each in value)  # type: ignore[attr-defined]
            return f"({items})" if type(value) is tuple else f"[{items}]"
        if isinstance(value, dict):
            return "{" + ", ".join(f"{k!r}: {self.expression(v)}" for k, v in value.items()) + "}"
        if isinstance(value, slice):
            return f"slice{self.expression((value.start, value.stop, value.step))}"
        if value is None or type(value) in (bool, int, str):
            return repr(value)
        self._constants[name := f"c{len(self._constants)}"] = value
        return name

    def _value(self, node: Node) -> str:
        given = [self.expression(each) for each in node.args]
        given += [f"**{self.expression(node.kwargs)}"] * bool(node.kwargs)
        if node.op == "input":
            return f"given[{node.name!r}]"
        if node.op == "attribute":
            path = filter(None, node.name.split("."))
            return functools.reduce(lambda text, name: f"getattr({text}, {name!r})", path, "module")
        if node.op == "member":
            return f"{given[0]}.{node.name}"
        if child_input(node, "linear"):
            return f"context.project(module, {node.name!r}, {self.expression(node.operands[0])})"
        if node.op == "call":
            return f"getattr(module, {node.name!r})({', '.join(given)})"
        if node.op == "getitem":
            return f"{given[0]}[{given[1]}]"
        if node.function is not None:
            return f"{self.expression(node.function)}({', '.join(given)})"
        method = "" if node.op == "attention" else f".{node.op}"
        return f"{given[0]}{method}({', '.join(given[1:])})"

    def statements(self, statements: Sequence[Statement], needed: set[Node], depth: int) -> None:
        """Each tensor is let go after its last use, to keep the original's peak of memory."""
        needed_after = [needed]
        for statement in reversed(statements[1:]):
            needed_after.append(needed_after[-1] | _read_by(statement))
        indent = "    " * depth
        for statement, kept in zip(statements, reversed(needed_after), strict=False):
            if isinstance(statement, Node) and statement.op == "setitem":
                self._lines.append(
                    "{}{}[{}] = {}".format(indent, *map(self.expression, statement.args))
                )
            elif isinstance(statement, Node):
                self._lines.append(
                    f"{indent}{self.expression(statement)} = {self._value(statement)}"
                )
            else:
                function, operands = map(self.expression, statement[:2])
                self._lines.append(f"{indent}taken = {function}(module, context, *{operands})")
                self._lines.append(f"{indent}if taken is None:")
                self.statements(statement.replaced, kept | {*statement.results}, depth + 1)
                self._lines.append(f"{indent}else:")
                self._lines.append(f"{indent}    {self.expression(statement.results)} = taken")
                self._lines.append(f"{indent}    taken = None")
            done = (_read_by(statement) | _made_by(statement)) - kept
            if names := sorted(self.expression(n) for n in done if n.op not in IDLE[1:4]):
                self._lines.append(f"{indent}{' = '.join(names)} = None")


@functools.lru_cache(256)
def _compiled(source: str) -> Any:
    return compile(source, "<a traced forward>", "exec")
