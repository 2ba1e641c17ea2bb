"""What `torch.utils.flop_counter.FlopCounterMode` counts for our products and attention.

As for torch's ops, only products count: a backward pass that computes one again counts it
again, and a mask saves nothing.
"""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import register_flop_formula

from .._native import extension as _  # noqa: F401  (defines the ops)

# It is given an op's arguments by name, with the first also as `first`, and its results as `out`.
Formula = Callable[[Any], int]


def _each_result_is_a_dot(a: Any) -> int:
    return 2 * a.first.shape[-1] * sum(y.numel() for y in tree_leaves(a.out))


def _gated(a: Any) -> int:
    return 2 * _each_result_is_a_dot(a)


def _experts_down(a: Any) -> int:
    shared = 0 if a.shared_hidden is None else a.shared_hidden.numel()
    return 2 * a.out.shape[-1] * (a.hidden.numel() + shared)


def _experts_backward(a: Any) -> int:
    return 2 * a.grad.numel() * a.x.shape[-1] * (a.for_x + a.for_matrices)


def _logits(a: Any) -> int:
    matrix: Tensor = a.weight if hasattr(a, "weight") else a.codes
    return 2 * a.hidden.numel() * matrix.shape[0]


def _logits_backward(a: Any) -> int:
    return _logits(a) * (1 + sum(a.wanted[:2]))


def _recurrence(a: Any) -> int:
    """As the rule is defined, token by token: a decay of the state, and three products with it."""
    return 7 * a.v.numel() * a.k.shape[-1]


def _convolution(a: Any) -> int:
    return 2 * a.x.numel() * a.weight.shape[-1]


FORMULAS: dict[str, Formula] = {
    "linear": _each_result_is_a_dot,
    "multi_linear": _each_result_is_a_dot,
    "gated_linear": _gated,
    "moe_gate_up": _gated,
    "moe_down": _experts_down,
    "moe_products": _each_result_is_a_dot,
    "linear_cross_entropy_forward": _logits,
    "linear_cross_entropy_backward": _logits_backward,
}
FORMULAS |= {f"packed_{name}": formula for name, formula in FORMULAS.items()}
FORMULAS |= {
    "packed_linear_backward": _each_result_is_a_dot,
    "moe_products_backward": _experts_backward,
    "packed_moe_products_backward": _each_result_is_a_dot,
    "attention_forward": lambda a: 4 * a.q.numel() * a.k.shape[2],
    # The five products that torch counts for its own, so that the routes compare.
    "attention_backward": lambda a: 10 * a.q.numel() * a.k.shape[2],
    "decode_attention": lambda a: 4 * a.q.numel() * a.keys.shape[2],
    "gated_delta_rule": _recurrence,
    "gated_delta_rule_backward": lambda a: 2 * _recurrence(a),
    "gated_delta_step": _recurrence,
    "conv_forward": _convolution,
    "conv_backward": lambda a: _convolution(a) * (a.for_x + a.for_weights),
}


def _count(op: Any, formula: Formula, *args: object, out_val: object, **kwargs: object) -> int:
    schema = op.default._schema.arguments
    given = {each.name: each.default_value for each in schema}
    given |= dict(zip(list(given), args, strict=False)) | kwargs
    return formula(SimpleNamespace(**given, first=given[schema[0].name], out=out_val))


for _name, _formula in FORMULAS.items():
    _op = getattr(torch.ops.metaltile, _name)
    register_flop_formula(_op, get_raw=True)(partial(_count, _op, _formula))
