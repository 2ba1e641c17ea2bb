"""Running every pattern over a graph."""

from collections.abc import Callable, Iterator, Sequence

from torch.fx import GraphModule, Node

from . import attention, elementwise, layer_norms, losses, norms, rotary
from .effects import spoils_graph, written
from .layouts import unbind_before_permuting
from .near_misses import near_miss
from .report import Report
from .rewrite import Match, Refused, apply

# A pattern yields the ways to replace a node, best first.
Pattern = Callable[[Node], Iterator[Match]]

# A pattern comes before those that match a part of it, and after those whose ops it builds on.
PATTERNS: tuple[Pattern, ...] = (
    losses.cross_entropy,
    attention.attention,
    layer_norms.layer_norm,
    norms.rms_norm,
    rotary.rope,
    rotary.qk_norm_rope,
    elementwise.moe_combine,
    elementwise.chain8,
    elementwise.scalar_fma,
    norms.add_rms_norm,
    layer_norms.add_layer_norm,
    elementwise.gate,
    elementwise.silu_cast,
)


def fuse(module: GraphModule, *, lone_casts: bool) -> Report:
    """Rewrites `module` in place."""
    report = Report(graphs=1)
    _fuse(module, (*PATTERNS, elementwise.cast) if lone_casts else PATTERNS, report)
    return report


def _fuse(module: GraphModule, patterns: Sequence[Pattern], report: Report) -> None:
    graph = module.graph
    if any(map(spoils_graph, graph.nodes)):
        report.left["a whole graph", "it reshapes in place, or uses forward-mode autograd"] += 1
        return
    writers = [node for node in graph.nodes if written(node)]
    for pattern in patterns:
        # Last node first, so that a pattern's longest match is found before a part of it.
        for node in reversed(list(graph.nodes)):
            if node.users:
                _apply_first(pattern(node), writers, report)
    if not writers:
        unbind_before_permuting(graph)
    for node in graph.nodes:
        if name := node.meta.get("metaltile"):
            report.fused[name] += 1
        elif getattr(node.target, "__name__", None) == "tag_activation_checkpoint":
            _fuse(getattr(module, node.args[0].target), patterns, report)
        elif missed := near_miss(node):
            report.left[missed] += 1
    graph.lint()
    module.recompile()


def _apply_first(matches: Iterator[Match], writers: Sequence[Node], report: Report) -> None:
    reasons: dict[str, str] = {}
    for match in matches:
        try:
            apply(match, writers)
        except Refused as refusal:
            reasons.setdefault(match.name(), str(refusal))
        else:
            reasons.pop(match.name(), None)
            break
    report.left.update(reasons.items())
