"""The graph of a forward: every op that it runs, in order. trace.py makes one."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

# What a called child was when it was traced. It guides a search, and is checked at each use.
Kind = Literal["linear", "dropout", "activation", "leaf", "block"]


@dataclass(eq=False)
class Node:
    """One value. Besides the name of a tensor's method, an operator or a function, `op` may be:

    | `op` | The value | `name` |
    |---|---|---|
    | `input` | An argument of the forward | Its name |
    | `attribute` | The module, or a tensor or object that it holds | The path to it |
    | `member` | An attribute of `args[0]`, such as its dtype | Its name |
    | `call` | The result of a child module | The child's name |
    | `attention` | The result of `args[0]`, from transformers' attention interface | |
    """

    op: str
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    name: str = ""
    # None for a method of `args[0]`.
    function: Callable[..., object] | None = None
    kind: Kind | None = None

    @property
    def operands(self) -> list["Node"]:
        return list(nodes_in((self.args, self.kwargs)))

    @property
    def writes(self) -> bool:
        """Whether it changes a tensor or a container in place."""
        in_place = self.op.endswith("_") or self.op in ("iadd", "isub", "imul", "itruediv")
        return in_place or self.op == "setitem" or "out" in self.kwargs or "inplace" in self.kwargs


def nodes_in(value: object) -> Iterator[Node]:
    if isinstance(value, Node):
        yield value
    elif isinstance(value, tuple | list | dict | slice):
        parts = (value.start, value.stop, value.step) if isinstance(value, slice) else value
        for part in parts.values() if isinstance(parts, dict) else parts:
            yield from nodes_in(part)


class Graph(NamedTuple):
    # The first is the forward's first argument.
    nodes: list[Node]
    # A node, or a tuple that holds some.
    result: Any
    # The dimensions of the first argument.
    rank: int

    @property
    def x(self) -> Node:
        return self.nodes[0]

    def users(self, node: Node) -> list[Node | None]:
        """None stands for the caller."""
        found: list[Node | None] = [each for each in self.nodes if node in each.operands]
        return found + [None] * (node in nodes_in(self.result))

    def only_user(self, node: Node) -> Node | None:
        users = self.users(node)
        return users[0] if len(users) == 1 else None

    def having(self, op: str) -> list[Node]:
        return [node for node in self.nodes if node.op == op]

    def is_all_for(self, result: object) -> bool:
        """Whether it does nothing but compute `result`."""
        needed = needed_for(nodes_in(result))
        return all(node in needed or node.op in IDLE for node in self.nodes)


# These compute nothing, and change nothing.
IDLE = ("input", "attribute", "member", "size", "getitem")


def needed_for(results: Iterable[Node], given: Iterable[Node] = ()) -> set[Node]:
    """The results and all that they are computed from, down to the given nodes and without them."""
    found: set[Node] = set()
    waiting, stops = list(results), set(given)
    while waiting:
        if (node := waiting.pop()) not in found and node not in stops:
            found.add(node)
            waiting += node.operands
    return found


def arguments(node: object, ops: str, names: str, **defaults: object) -> tuple[Any, ...] | None:
    """Those of a call of one of `ops`, in the order of `names` and then `defaults`.

    None for any other node, and for a call with any other argument.
    """
    if not isinstance(node, Node) or node.op not in ops.split():
        return None
    order = [*names.split(), *defaults]
    given = defaults | dict(zip(order, node.args, strict=False)) | node.kwargs
    if len(node.args) > len(order) or given.keys() != set(order):
        return None
    return tuple(given[name] for name in order)


def either_way(node: object, op: str) -> list[tuple[Any, Any]]:
    """The two operands of a sum or a product, in both orders."""
    both = arguments(node, op, "input other")
    return [(both[0], both[1]), (both[1], both[0])] if both else []


def child_input(node: object, kind: Kind) -> Node | None:
    """The one argument with which a child of that kind is called."""
    given = arguments(node, "call", "input")
    is_call = given and isinstance(node, Node) and node.kind == kind and isinstance(given[0], Node)
    return given[0] if given and is_call else None


def item_of(node: object, index: object) -> Node | None:
    """What `node` is the item of, at this index."""
    given = arguments(node, "getitem", "input index")
    return given[0] if given and given[1] == index else None
