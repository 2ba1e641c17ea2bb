"""The manifest's expressions: a small part of Python's syntax, interpreted without `eval`."""

import ast
import operator
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

FLOATS = ("bfloat16", "float16", "float32")
DTYPES = (*FLOATS, "float64", "int32", "int64", "uint32", "uint8", "bool")


def promote(*dtypes: str) -> str:
    return dtypes[0] if len(set(dtypes)) == 1 else "float32"


# The value of a dimension, a dtype variable or a parameter.
Value = int | float | str | None

FUNCTIONS: dict[str, Callable[..., Value]] = {"min": min, "max": max, "promote": promote}
OPERATORS: dict[type, Callable[..., Value]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
    ast.USub: operator.neg,
    ast.Not: operator.not_,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
STRUCTURE = (ast.BinOp, ast.UnaryOp, ast.BoolOp, ast.Compare, ast.IfExp, ast.And, ast.Or)


class Expression:
    """Numbers, strings, names, arithmetic, comparisons, `and`, `or`, `if` and FUNCTIONS."""

    def __init__(self, text: object) -> None:
        self.text = str(text)
        self._tree = _parse(self.text)
        nodes = list(ast.walk(self._tree))
        called = {node.func for node in nodes if isinstance(node, ast.Call)}
        names = {node.id for node in nodes if isinstance(node, ast.Name) and node not in called}
        self.names = names - {*DTYPES}

    def __call__(self, values: Mapping[str, Value]) -> Any:
        return _value(self._tree, values)

    def __repr__(self) -> str:
        return self.text


@cache
def _parse(text: str) -> ast.expr:
    try:
        tree = ast.parse(text.strip(), mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        raise ValueError(f"{text!r} is not an expression") from None
    for node in ast.walk(tree):
        known_call = isinstance(node, ast.Call) and getattr(node.func, "id", "") in FUNCTIONS
        plain = isinstance(node, (*STRUCTURE, *OPERATORS, ast.Constant, ast.Name, ast.Load))
        if not (plain or known_call):
            raise ValueError(f"{text!r} uses {type(node).__name__}, which expressions may not")
    return tree


def _value(node: ast.expr, values: Mapping[str, Value]) -> Any:
    match node:
        case ast.Constant(value):
            return value
        case ast.Name(name):
            return name if name in DTYPES else values[name]
        case ast.BinOp(left, op, right):
            return OPERATORS[type(op)](_value(left, values), _value(right, values))
        case ast.UnaryOp(op, operand):
            return OPERATORS[type(op)](_value(operand, values))
        case ast.IfExp(test, body, otherwise):
            return _value(body if _value(test, values) else otherwise, values)
        case ast.Call(ast.Name(name), arguments):
            return FUNCTIONS[name](*(_value(argument, values) for argument in arguments))
        case ast.Compare(left, ops, rest):
            terms = [_value(term, values) for term in (left, *rest)]
            return all(OPERATORS[type(op)](*terms[i : i + 2]) for i, op in enumerate(ops))
        case ast.BoolOp(op, terms):
            for term in terms:
                result = _value(term, values)
                if bool(result) == isinstance(op, ast.Or):
                    break
            return result
    raise AssertionError(node)
