"""Sets of inner channels that several layers share, and so can only lose together."""

import math
from dataclasses import dataclass, field

from torch import nn

from .branches import Structure
from .graph import Op, ancestors
from .layers import Layer

MOST_CHANNELS = 8192  # Choosing among them takes a matrix of this side.
_ATTENTION = {"scaled_dot_product_attention", "softmax"}
_PRODUCTS = {"scaled_dot_product_attention", "matmul", "__matmul__", "bmm", "einsum"}
_MIXING_NORMS = {"layer_norm", "rms_norm"}


@dataclass(eq=False)
class Group:
    """Channels from the layers that write them to the layers that read them.

    They go in equal slices: single channels, the groups of a convolution or a norm, or attention heads.
    """

    writers: list[Op] = field(default_factory=list)
    between: list[Op] = field(default_factory=list)
    readers: list[Op] = field(default_factory=list)  # The largest first.
    sizes: set[int] = field(default_factory=set)  # The channel counts that its layers have for them.
    width: int = 0  # As they are read. A fused layer writes a multiple.
    slices: int = 0
    is_attention: bool = False
    is_fused: bool = False  # One layer writes several parts, such as queries, keys and values.
    reason: str | None = None  # Why it cannot be narrowed.

    @property
    def name(self) -> str:
        return self.writers[0].module

    def channels(self, kept: list[int], size: int) -> list[int]:
        """The positions of these slices along an axis of this size."""
        parts = size // self.width if self.is_fused and size % self.width == 0 else 1
        each = size // parts // self.slices
        starts = ((part * self.slices + index) * each for part in range(parts) for index in kept)
        return [start + offset for start in starts for offset in range(each)]


def find_groups(model: nn.Module, structure: Structure, layers: dict[Op, Layer]) -> dict[str, Group]:
    """By name, in forward order. The stream that skip connections carry is no group."""
    graph, live = structure.graph, ancestors(structure.graph.output)
    dense = {op for op, layer in layers.items() if layer.groups == 1 and op in live}
    stream = {branch.merge for branch in structure.branches.values()} | {graph.output}
    groups, seen = {}, set[Op]()
    for op in graph.ops:
        if op.name == "multi_head_attention_forward":
            heads = getattr(model.get_submodule(op.module), "num_heads", 0)
            groups[op.module] = Group(
                [op], slices=heads, reason="nn.MultiheadAttention ties its heads to the stream's width"
            )
        if op not in dense or op in seen:
            continue
        group = _spread(op, dense, live)
        members = {*group.writers, *group.between}
        seen |= members
        if group.readers and not members & stream and not any(each.name == "input" for each in members):
            _measure(model, group, layers)
            group.reason = _obstacle(group, layers, graph.head)
            groups[group.name] = group
    return groups


def _spread(start: Op, dense: set[Op], live: set[Op]) -> Group:
    members, readers, pending = {start}, set[Op](), [start]
    while pending:
        op = pending.pop()
        readers |= dense.intersection(op.consumers)
        onward = [each for each in op.consumers if each in live and each not in dense]
        for other in onward + [each for each in op.inputs if each.from_input and op not in dense]:
            if other not in members:
                members.add(other)
                pending.append(other)
    ordered = sorted(members, key=lambda op: op.index)
    return Group(
        writers=[op for op in ordered if op in dense],
        between=[op for op in ordered if op not in dense],
        readers=sorted(readers, key=lambda op: (-op.macs, op.index)),
    )


def _measure(model: nn.Module, group: Group, layers: dict[Op, Layer]) -> None:
    grouped = [layers[op] for op in group.between if op in layers]
    heads = [op.shape[1] for op in group.between if op.name in _ATTENTION and len(op.shape) == 4]
    norms = [model.get_submodule(op.module) for op in group.between if op.name == "group_norm"]
    group.is_attention = bool(heads) and any(op.name in _PRODUCTS for op in group.between)
    group.is_fused = group.is_attention or any(op.splits for op in group.between)
    group.width = min(layers[op].inputs for op in group.readers)
    group.sizes = {layers[op].outputs for op in group.writers} | {layers[op].inputs for op in group.readers}
    group.sizes |= {layer.outputs for layer in grouped}
    group.slices = math.gcd(
        *group.sizes,
        *(layer.groups for layer in grouped),
        *(getattr(norm, "num_groups", 1) for norm in norms),
        *(heads if group.is_attention else ()),
    )


def _obstacle(group: Group, layers: dict[Op, Layer], head: str | None) -> str | None:
    if any(op.module == head for op in group.readers):
        return "the head reads these channels"
    for op in group.between:
        place = op.module or "forward"
        if op.is_concatenation and not group.is_attention:
            return f"they are concatenated with others in {place}"
        if op.name in _MIXING_NORMS and op.shape[-1] in group.sizes:
            return f"{place} normalises them together"
        if op.macs and op not in layers and not (group.is_attention and op.name in _PRODUCTS):
            return f"{op.name} in {place} mixes them"
    if group.slices == 1:
        return "they form a single head" if group.is_attention else "they are split or normalised as one"
    if max(layers[op].inputs for op in group.readers) > MOST_CHANNELS:
        return f"a layer reads more than {MOST_CHANNELS:,} of them"
    return None
