"""What each op is timed against."""

import importlib.util
from collections.abc import Callable
from typing import Any

import torch

from torch_metaltile.manifest.model import Case

Function = Callable[..., Any]


def compiled(case: Case, device: str) -> Function | None:
    torch.compiler.reset()
    eager = case.entry.function("eager")
    return torch.compile(lambda *args, **kwargs: eager(*args, **kwargs), dynamic=False)


def liger(case: Case, device: str) -> Function | None:
    if device != "cuda" or not importlib.util.find_spec("liger_kernel"):
        return None
    from liger_kernel import ops

    def mode(options: dict[str, Any]) -> tuple[float, str]:
        return options["weight_offset"], "llama" if options["rounding"] == "llama" else "gemma"

    # Not in place: Liger would otherwise overwrite the incoming gradient, which the rivals share.
    functions: dict[str, Function] = {
        "rms_norm": lambda x, w, eps, **o: ops.LigerRMSNormFunction.apply(
            x, w, eps, *mode(o), False
        ),
        "add_rms_norm": lambda a, b, w, eps, **o: ops.LigerFusedAddRMSNormFunction.apply(
            a, b, w, eps, *mode(o), False
        )[::-1],
        "silu_mul": ops.LigerSiLUMulFunction.apply,
        "linear_cross_entropy": lambda hidden, weight, target, **_: (
            ops.LigerFusedLinearCrossEntropyFunction.apply(hidden, weight, target)[0].float()
        ),
        "gelu_mul": lambda gate, up, _: ops.LigerGELUMulFunction.apply(gate, up),
    }
    return functions.get(case.entry.name)


def mlx(case: Case, device: str) -> Callable[..., Callable[[], object]] | None:
    """Unlike the others, gives a function that copies the arguments to MLX and returns the call."""
    if device == "cuda" or case.backward or not importlib.util.find_spec("mlx"):
        return None
    import mlx.core as mx

    mx.set_default_device(mx.gpu if device == "mps" else mx.cpu)
    functions: dict[str, Function] = {
        "rms_norm": mx.fast.rms_norm,
        "add_rms_norm": lambda a, b, w, eps: (s := a + b, mx.fast.rms_norm(s, w, eps)),
        "sigmoid_mul": mx.compile(lambda a, b: a * mx.sigmoid(b)),
        "silu_mul": mx.compile(lambda gate, up: gate * mx.sigmoid(gate) * up),
    }
    name = case.entry.name
    function = functions.get(name) or (
        getattr(mx, name, None) if case.entry.family == "unary" else None
    )

    def to_mlx(value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return value
        dtype = getattr(mx, str(value.dtype).removeprefix("torch."))
        return mx.array(value.float().cpu().numpy()).astype(dtype)

    def prepare(*args: Any, **_: Any) -> Callable[[], object]:
        converted = [to_mlx(value) for value in args]
        mx.eval(converted)
        return lambda: mx.eval(function(*converted))  # type: ignore[misc]

    return prepare if function else None


def eager(case: Case, device: str) -> Function | None:
    return case.entry.function("eager")


FUNCTIONS = {"eager": eager, "compile": compiled, "liger": liger}
NAMES = [*FUNCTIONS, "mlx", "copy", "add"]
