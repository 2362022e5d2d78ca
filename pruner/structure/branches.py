"""Branches that a skip connection goes around, found in a graph."""

from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor, nn

from .channels import Reader, UnsliceableError, channels_by_op, readers_of, sliced_cost
from .graph import Call, Graph, Op, ancestors, record_graph
from .placeholders import has_lost_units


class Cost(NamedTuple):
    macs: int
    params: int


class Site(NamedTuple):
    """Where a branch's output can be met in any later forward pass."""

    module: str
    merge: int | None  # The module's n-th merge, or None for the module's own output.
    operand: int = 0


@dataclass(eq=False)
class Branch:
    merge: Op  # The addition, or the first concatenation, that takes the branch in.
    features: Op  # The branch's output.
    ops: set[Op]  # What nothing else needs.
    owner: Call  # The innermost module call that holds the branch and its site.
    site: Site
    readers: list[Reader] = field(default_factory=list)  # Of a dense layer's channels.
    name: str = ""
    reason: str | None = None  # Why it cannot be removed.

    @property
    def is_dense(self) -> bool:
        return self.merge.is_concatenation

    @property
    def parameters(self) -> set[str]:
        return {name for op in self.ops for name in op.parameters}

    @property
    def shortcut(self) -> Op:
        return self.merge.inputs[1 - self.site.operand]


@dataclass
class Structure:
    """A model's graph and its branches, by name and in forward order."""

    graph: Graph
    branches: dict[str, Branch]

    def saving(self, names: Iterable[str]) -> Cost:
        """What removing these units together saves; for dense layers, less than the sum."""
        branches = [self.branches[name] for name in names]
        ops = {op for branch in branches for op in branch.ops}
        macs = sum(op.macs for op in ops)
        params = sum(self.graph.sizes[name] for name in {name for op in ops for name in op.parameters})
        for op, channels in channels_by_op([each for branch in branches for each in branch.readers]).items():
            if op not in ops:
                sliced = sliced_cost(self.graph, op, len(channels))
                macs, params = macs + sliced[0], params + sliced[1]
        return Cost(macs, params)


def analyse(model: nn.Module, example: Tensor) -> Structure:
    graph = record_graph(model, example)
    live = ancestors(graph.output)
    found: dict[Op, Branch] = {}
    for op in graph.ops:
        if op in live and op.is_addition and (branch := _residual_branch(graph, op, live)):
            found[op] = branch
        elif op in live and op.is_concatenation:
            found |= {each.features: each for each in _dense_branches(model, graph, op, live, found)}
    branches = _without_nested(sorted(found.values(), key=lambda branch: branch.features.index))
    for branch in branches:
        branch.reason = _sharing(graph, branch) or branch.reason
    return Structure(graph, _named(model, graph, branches))


def _residual_branch(graph: Graph, addition: Op, live: set[Op]) -> Branch | None:
    if not all(operand.from_images for operand in addition.inputs):
        return None  # A position embedding, bias or mask.
    left, right = (ancestors(operand) for operand in addition.inputs)
    sides = [left - right, right - left]
    weights = [
        (_fewest_layers(side, end), _macs(side), sum(len(op.parameters) for op in side))
        for side, end in zip(sides, addition.inputs, strict=True)
    ]
    operand = int(weights[1] > weights[0])
    features, shortcut = addition.inputs[operand], addition.inputs[1 - operand]
    layers, macs, _ = weights[1 - operand]
    projection = layers <= 1 or (layers == 2 and (weights[operand][0] > 2 or weights[operand][1] > macs))
    if (
        not projection
        or weights[0] == weights[1]
        or not weights[operand][2]
        or shortcut.shape != addition.shape
    ):
        return None
    ops = live - ancestors(graph.output, lambda op, source: op is addition and source is features)
    assert addition.merge is not None
    owner = _common_call([addition, *(op for op in ops if op.parameters)])
    return Branch(addition, features, ops, owner, Site(addition.module, addition.merge, operand))


def _dense_branches(
    model: nn.Module, graph: Graph, merge: Op, live: set[Op], known: Collection[Op]
) -> Iterable[Branch]:
    """The operands that are new channels, computed from all the other operands."""
    if len(merge.shape) != 4 or merge.shape[1] != sum(part.shape[1] for part in merge.inputs):
        return
    for operand, features in enumerate(merge.inputs):
        if features in known or not features.shape[1]:
            continue
        others = [part for part in merge.inputs if part is not features and part.shape[1]]
        sources = ancestors(features)
        if not others or not all(part.from_images and part in sources for part in others):
            continue
        ops = live - ancestors(graph.output, lambda _, source, cut=features: source is cut)  # type: ignore[misc]
        weighted = [op for op in ops if op.parameters]
        if not _macs(weighted):
            continue
        # A dense layer either concatenates by itself, or returns its new channels to a container.
        layer, block = _common_call(weighted), _common_call([merge, *weighted])
        own_merge = _holds_only(graph, block, ops) and not has_lost_units(model.get_submodule(block.path))
        if not own_merge and layer.output is features and _holds_only(graph, layer, ops):
            branch = Branch(merge, features, ops, layer, Site(layer.path, None))
        else:
            branch = Branch(merge, features, ops, block, Site(merge.module, merge.merge, operand))
        try:
            branch.readers = readers_of(model, graph, features)
        except UnsliceableError as error:
            branch.reason = str(error)
        yield branch


def _macs(ops: Iterable[Op]) -> int:
    return sum(op.macs for op in ops)


def _fewest_layers(side: set[Op], end: Op) -> int:
    """The fewest convolutions or matrix products on a path through `side` to `end`."""
    layers: dict[Op, int] = {}
    for op in sorted((op for op in side if op.from_images), key=lambda op: op.index):
        before = min((layers.get(source, 0) for source in op.inputs if source.from_images), default=0)
        layers[op] = before + (op.macs > 0)
    return layers.get(end, 0)


def _common_call(ops: list[Op]) -> Call:
    levels = zip(*(op.stack for op in ops), strict=False)
    return [calls[0] for calls in levels if all(call is calls[0] for call in calls)][-1]


def _holds_only(graph: Graph, call: Call, ops: set[Op]) -> bool:
    return all(op in ops for op in graph.ops if op.parameters and call in op.stack)


def _without_nested(branches: list[Branch]) -> list[Branch]:
    """Drop merges that are a detail of a larger branch; mark skips that go around whole blocks."""
    details: set[Branch] = set()
    for outer in branches:
        inner = [branch for branch in branches if branch is not outer and branch.merge in outer.ops]
        inner = [branch for branch in inner if branch.features in outer.ops]
        blocks = [branch for branch in inner if not branch.is_dense]
        if len(blocks) > 1 and 2 * _macs({op for block in blocks for op in block.ops}) > _macs(outer.ops):
            outer.reason = "its skip connection goes around other units"
        else:
            details.update(inner)
    return [branch for branch in branches if branch not in details]


def _sharing(graph: Graph, branch: Branch) -> str | None:
    if graph.calls[branch.owner.path] > 1 or graph.calls[branch.site.module] > 1:
        return "its module is used more than once"
    if not branch.parameters:
        return "its output is also used elsewhere"
    inside = Counter(name for op in graph.ops if branch.owner in op.stack for name in op.parameters)
    own = Counter(name for op in branch.ops for name in op.parameters)
    shared = [
        name for name in sorted(own) if graph.uses[name] > inside[name] or _used_apart(graph, branch, name)
    ]
    return f"{shared[0]} is used more than once" if shared else None


def _used_apart(graph: Graph, branch: Branch, parameter: str) -> bool:
    return graph.uses[parameter] > 1 and any(
        parameter in op.parameters and op.from_images and op not in branch.ops for op in graph.ops
    )


def _named(model: nn.Module, graph: Graph, branches: list[Branch]) -> dict[str, Branch]:
    per_owner = Counter(branch.owner for branch in branches)
    named: dict[str, Branch] = {}
    for branch in branches:
        block = branch.owner
        alone = per_owner[branch.owner] == 1 and not has_lost_units(model.get_submodule(block.path))
        name = block.path if alone and block.path else _heaviest_part(graph, branch)
        if name in named and graph.calls[branch.site.module] > 1:
            continue  # A block that runs twice is listed once.
        branch.name = name if name not in named else f"{name}#{len(named)}"
        named[branch.name] = branch
    return named


def _heaviest_part(graph: Graph, branch: Branch) -> str:
    """The child of the owner, or the owner's own parameter, with most of the branch's weights."""
    sizes: Counter[str] = Counter()
    for op in sorted(branch.ops, key=lambda op: op.index):
        below = op.stack[op.stack.index(branch.owner) + 1 :] if branch.owner in op.stack else ()
        for name in op.parameters:
            sizes[below[0].path if below else name] += graph.sizes[name]
    return sizes.most_common(1)[0][0] if sizes else f"{branch.owner.path}.add{branch.site.merge}".lstrip(".")
