"""The backend of `torch.compile(model, backend="metaltile")`. Importing it imports Dynamo."""

import logging
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch._dynamo
from torch.fx import GraphModule

from .fuse import fuse
from .report import Report

__all__ = ["Report", "backend"]

log = logging.getLogger(__name__)


def backend(
    module: GraphModule,
    example_inputs: list[torch.Tensor | int | torch.SymInt | None],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., object]:
    """Puts our ops into a graph that Dynamo captured, before autograd is traced.

    `options["report"]` is a `Report` to add to. With `options["inductor"]`, Inductor compiles the
    result, and gets `mode` and the other options.
    """
    rest = dict(options or {})
    inductor, report = rest.pop("inductor", False), rest.pop("report", Report())
    if not isinstance(report, Report):
        raise TypeError(f"metaltile: the option 'report' must be a Report, but is {report!r}")
    if not inductor and (rest or mode):
        raise ValueError(
            "metaltile: a mode, or options other than 'inductor' and 'report', need"
            f" options={{'inductor': True}}, but got {sorted(rest) or mode!r}"
        )
    # Inductor merges a lone cast into its neighbours, which it cannot do with an op of ours.
    found = fuse(module, lone_casts=not inductor)
    compiled: Callable[..., object] = module.forward
    if inductor:
        from torch import _inductor

        settings = _inductor.list_mode_options(mode) if mode else {}
        compiled = _inductor.compile(module, example_inputs, settings | rest)
    # Counted only after Inductor, which may have Dynamo trace the graph again.
    report.add(found)
    log.info("%s", found)
    return compiled


# An installed package registers the backend by an entry point; a bare checkout has none.
if "metaltile" not in torch.compiler.list_backends(exclude_tags=()):
    torch._dynamo.register_backend(backend, name="metaltile")  # type: ignore[arg-type]
