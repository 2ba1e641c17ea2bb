"""The rivals: other implementations that each op is timed against.

Each is found by a function of the case and the device, which gives None if it does not apply.
"""

import importlib.util
import inspect
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from torch_metaltile.manifest.model import Case
from torch_metaltile.ops.xsa import repeated

Function = Callable[..., Any]

PACKAGES = {"liger": "liger_kernel", "helion": "helion", "mlx": "mlx", "fla": "fla"}


def is_missing(name: str) -> bool:
    return name in PACKAGES and not importlib.util.find_spec(PACKAGES[name])


def _compiled(function: Function) -> Function:
    return torch.compile(lambda *args, **kwargs: function(*args, **kwargs), dynamic=False)


def compiled(case: Case, device: str) -> Function | None:
    torch.compiler.reset()
    return _compiled(case.entry.function("eager"))


def matmuls(case: Case, device: str) -> Function | None:
    """Exclusive self-attention with explicit matrix products, where eager uses SDPA."""
    return case.entry.function("reference") if case.entry.name == "xsa" else None


def compiled_matmuls(case: Case, device: str) -> Function | None:
    function = matmuls(case, device)
    return function and _compiled(function)


def sdpa_backend(backend: SDPBackend, case: Case, device: str) -> Function | None:
    if case.entry.family != "attention" or device != "cuda":
        return None

    def call(q: Tensor, k: Tensor, v: Tensor, *args: Any, **kwargs: Any) -> Any:
        if backend == SDPBackend.EFFICIENT_ATTENTION:  # which has no grouped queries
            k, v = repeated(k, q), repeated(v, q)
        with sdpa_kernel(backend):
            return case.entry.function("eager")(q, k, v, *args, **kwargs)

    return call


@cache
def _identity(width: int, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    ones = torch.ones(width, dtype=dtype, device="cuda")
    return ones, torch.zeros_like(ones)


def liger(case: Case, device: str) -> Function | None:
    if device != "cuda" or is_missing("liger"):
        return None
    from liger_kernel import ops

    def mode(options: dict[str, Any]) -> tuple[float, str]:
        return options["weight_offset"], "llama" if options["rounding"] == "llama" else "gemma"

    def layer_norm(
        x: Tensor, weight: Any = None, bias: Any = None, eps: float = 1e-5, **o: Any
    ) -> Tensor:
        """Liger's needs a weight and a bias, and leaves the modulation to torch."""
        if weight is None:
            weight, bias = _identity(x.shape[-1], x.dtype)
        y = ops.LigerLayerNormFunction.apply(x, weight, bias, eps)
        return torch.addcmul(o["shift"], y, 1 + o["scale"]) if o.get("scale") is not None else y

    def add_layer_norm(a: Tensor, b: Tensor, *args: Any, **o: Any) -> tuple[Tensor, Tensor]:
        residual = torch.addcmul(a, o["gate"], b)
        return residual, layer_norm(residual, *args, **o)

    # Not in place: Liger would otherwise overwrite the incoming gradient, which the rivals share.
    functions: dict[str, Function] = {
        "rms_norm": lambda x, w, eps, **o: ops.LigerRMSNormFunction.apply(
            x, w, eps, *mode(o), False
        ),
        "add_rms_norm": lambda a, b, w, eps, **o: ops.LigerFusedAddRMSNormFunction.apply(
            a, b, w, eps, *mode(o), False
        )[::-1],
        "layer_norm": layer_norm,
        "add_layer_norm": add_layer_norm,
        "silu_mul": ops.LigerSiLUMulFunction.apply,
        "linear_cross_entropy": lambda hidden, weight, target, **_: (
            ops.LigerFusedLinearCrossEntropyFunction.apply(hidden, weight, target)[0].float()
        ),
        "gelu_mul": lambda gate, up, _: ops.LigerGELUMulFunction.apply(gate, up),
    }
    return functions.get(case.entry.name)


def _delta_rule(function: Function) -> Function:
    def call(q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor) -> Any:
        q, k = (repeated(x.transpose(1, 2), v.transpose(1, 2)).transpose(1, 2) for x in (q, k))
        return function(q, k, v, g, beta, output_final_state=True, use_qk_l2norm_in_kernel=True)

    return call


def fla(case: Case, device: str) -> Function | None:
    if case.entry.name != "gated_delta_rule" or device != "cuda" or is_missing("fla"):
        return None
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    return _delta_rule(chunk_gated_delta_rule)


def transformers(case: Case, device: str) -> Function | None:
    if case.entry.name != "gated_delta_rule":
        return None
    from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule

    # Its wrapper would call flash-linear-attention.
    return _delta_rule(inspect.unwrap(torch_chunk_gated_delta_rule))


def helion(case: Case, device: str) -> Function | None:
    values = case.values
    if case.entry.name != "xsa" or device != "cuda" or is_missing("helion"):
        return None
    if case.backward or values.get("is_causal") or values["QH"] != values["KH"]:
        return None

    def call(*args: Any, **kwargs: Any) -> Tensor:
        from .helion_xsa import xsa  # here, so that a Helion that cannot load fails alone

        return xsa(*args, **kwargs)

    return call


def mlx(case: Case, device: str) -> Callable[..., Callable[[], object]] | None:
    """Gives not the op itself, but a function that copies arguments to MLX and returns the call."""
    if device == "cuda" or case.backward or is_missing("mlx"):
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


FUNCTIONS: dict[str, Callable[[Case, str], Function | None]] = {
    "eager": eager,
    "compile": compiled,
    "liger": liger,
    "matmuls": matmuls,
    "matmuls-compile": compiled_matmuls,
    "flash": partial(sdpa_backend, SDPBackend.FLASH_ATTENTION),
    "efficient": partial(sdpa_backend, SDPBackend.EFFICIENT_ATTENTION),
    "cudnn": partial(sdpa_backend, SDPBackend.CUDNN_ATTENTION),
    "helion": helion,
    "fla": fla,
    "transformers": transformers,
}
NAMES = [*FUNCTIONS, "mlx", "copy", "add"]
