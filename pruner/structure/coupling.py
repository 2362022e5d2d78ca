"""Sets of channels that several layers share, and so can only lose together."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import accumulate
from typing import NamedTuple

from torch import nn

from .branches import Structure
from .flow import Flow, width_of
from .graph import Graph, Op, ancestors
from .layers import Layer

MOST_CHANNELS = 8192  # Choosing among them takes a matrix of this side.
_ATTENTION = {"scaled_dot_product_attention", "softmax"}
_PRODUCTS = {"scaled_dot_product_attention", "matmul", "__matmul__", "bmm", "einsum"}
_MIXING_NORMS = {"layer_norm", "rms_norm"}


class Span(NamedTuple):
    """A run of channels within a concatenation."""

    start: int
    width: int
    total: int


@dataclass(eq=False)
class Group:
    """Channels from the layers that write them to the layers that read them.

    They go in equal slices: single channels, the groups of a convolution or a norm, or attention heads.
    """

    writers: list[Op] = field(default_factory=list)
    between: list[Op] = field(default_factory=list)
    readers: list[Op] = field(default_factory=list)  # The largest first.
    spans: dict[Op, list[Span]] = field(default_factory=dict)  # For those that take other channels too.
    sizes: set[int] = field(default_factory=set)  # The channel counts that its layers have for them.
    width: int = 0  # As they are read. A fused layer writes a multiple.
    slices: int = 0
    is_attention: bool = False
    is_fused: bool = False  # One layer writes several parts: queries, keys and values, or a split's halves.
    reason: str | None = None  # Why it cannot be narrowed.

    @property
    def name(self) -> str:
        return self.writers[0].module

    def runs(self, size: int, taker: Op | None = None) -> list[range]:
        """Where it lies along an axis of this size: of what `taker` takes, or else of a writer's output."""
        spans = self.spans.get(taker) if taker else None
        return [
            range(size * start // total, size * (start + width) // total)
            for start, width, total in spans or [Span(0, 1, 1)]
        ]

    def parts(self, run: range) -> int:
        return len(run) // self.width if self.is_fused and run and len(run) % self.width == 0 else 1

    def channels(self, slices: Iterable[int], size: int, taker: Op | None = None) -> list[int]:
        """The positions of these slices along such an axis, slice by slice."""
        starts = [
            (start, length // self.slices)
            for run in self.runs(size, taker)
            if (length := len(run) // self.parts(run))
            for start in run[::length]
        ]
        return [start + index * each + n for index in slices for start, each in starts for n in range(each)]


def find_groups(
    model: nn.Module, structure: Structure, layers: dict[Op, Layer], training: Graph | None
) -> dict[str, Group]:
    """By name, in forward order. `layers` has those of the `training` pass too."""
    graph, live = structure.graph, ancestors(structure.graph.output)
    flow = Flow(_leading_to_weights(graph, training), layers)
    stream, groups = {each.merge for each in structure.branches.values() if not each.is_dense}, {}
    ends = graph.output.inputs if graph.output.name == "outputs" else [graph.output]
    for group in _gathered(flow, layers):
        members = {*group.writers, *group.between}
        if live.isdisjoint(group.readers) or any(op is graph.output or op.name == "input" for op in members):
            continue
        _measure(model, group, layers, flow)
        group.reason = _obstacle(group, layers, flow, graph.head)
        # With one answer for a sample, retraining leans on matching the teacher's stream, so that stays.
        if not members & stream or (not group.reason and any(len(op.shape) > 2 for op in ends)):
            groups[group.name] = group
    for op in graph.ops:
        if op.name == "multi_head_attention_forward":
            heads = getattr(model.get_submodule(op.module), "num_heads", 0)
            groups[op.module] = Group(
                [op], slices=heads, reason="nn.MultiheadAttention ties its heads to the stream's width"
            )
    return dict(sorted(groups.items(), key=lambda item: item[1].writers[0].index))


def _leading_to_weights(graph: Graph, training: Graph | None) -> list[Op]:
    """A head whose output does not count must still fit what it reads."""
    ops, later = graph.ops, training.ops if training else []
    needed = {graph.output, *(op for op in ops if op.parameters)}
    needed |= {op for op in later if op.parameters and op.module not in graph.calls}
    for op in reversed(ops + later):
        needed.update(op.inputs if op in needed else ())
    return [op for op in ops + later if op in needed and op.from_input]


def _gathered(flow: Flow, layers: dict[Op, Layer]) -> list[Group]:
    groups = defaultdict[str | Op, Group](Group)
    for op, layout in flow.layouts.items():
        if is_dense := op in layers and layers[op].groups == 1:
            if layout:
                groups[flow.root(op.module)].writers.append(op)
            layout = flow.layouts.get(op.inputs[0], ())
        starts = accumulate((part.width for part in layout), initial=0)
        for (source, width), start in zip(layout, starts, strict=False):
            group = groups[flow.root(source)]
            if op not in (takers := group.readers if is_dense else group.between)[-1:]:
                takers.append(op)
            if len(layout) > 1:
                group.spans.setdefault(op, []).append(Span(start, width, width_of(layout)))
    for group in groups.values():
        group.readers.sort(key=lambda op: -op.macs)
    return [group for group in groups.values() if group.writers]


def _measure(model: nn.Module, group: Group, layers: dict[Op, Layer], flow: Flow) -> None:
    heads = [op.shape[1] for op in group.between if op.name in _ATTENTION and len(op.shape) == 4]
    group.is_attention = bool(heads) and any(op.name in _PRODUCTS for op in group.between)
    group.is_fused = group.is_attention or any(op.splits or op in flow.splits for op in group.between)
    group.sizes = {len(run) for op in group.readers for run in group.runs(layers[op].inputs, op)}
    group.width = min(group.sizes)
    group.sizes |= {layers[op].outputs for op in group.writers}
    counts = heads if group.is_attention else []
    for op in group.between:
        if op in layers:
            size, bundles = layers[op].outputs, layers[op].groups
            group.sizes |= {len(run) for run in group.runs(size, op)}
        elif op.name == "group_norm":
            size, bundles = op.shape[1], getattr(model.get_submodule(op.module), "num_groups", 1)
        else:
            continue
        # A slice is made of whole groups of a convolution or a norm, in each part alike.
        for run in group.runs(size, op):
            length, bundle = len(run) // group.parts(run), size // bundles
            counts.append(1 if run.start % bundle or length % bundle else length // bundle)
    group.slices = math.gcd(*group.sizes, *counts)


def _obstacle(group: Group, layers: dict[Op, Layer], flow: Flow, head: str | None) -> str | None:
    if any(op.module == head for op in group.readers):
        return "the head reads these channels"
    for op in (*group.between, *group.readers):
        place = op.module or "forward"
        if op in flow.tangles:
            return f"they are concatenated, and {op.name} in {place} crosses the seams"
        if op.name in _MIXING_NORMS and (op.shape[-1] in group.sizes or op in group.spans):
            return f"{place} normalises them together"
        if op.macs and op not in layers and not (group.is_attention and op.name in _PRODUCTS):
            return f"{op.name} in {place} mixes them"
    if group.slices == 1:
        return "they form a single head" if group.is_attention else "they are split or normalised as one"
    if max(layers[op].inputs for op in group.readers) > MOST_CHANNELS:
        return f"a layer reads more than {MOST_CHANNELS:,} of them"
    return None
