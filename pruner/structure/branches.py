"""A branch, and what removing some branches saves."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from .channels import Reader, channels_by_op, sliced_cost
from .graph import Call, Graph, Op, ancestors


class Cost(NamedTuple):
    macs: int
    params: int


class Site(NamedTuple):
    """Where a branch's output can be met in any later forward pass."""

    module: str
    merge: int | None  # The module's n-th merge, or None for the module's own output.
    operand: int = 0


class Spill(NamedTuple):
    """Channels that a branch puts beside its sum, as in ReXNet and DPN. Without it, they are zeros."""

    merge: Op  # The concatenation.
    operand: int

    @property
    def part(self) -> Op:
        return self.merge.inputs[self.operand]


@dataclass(eq=False)
class Branch:
    merge: Op  # The addition, or the first concatenation, that takes the branch in.
    features: Op  # The branch's output.
    ops: set[Op]  # What nothing else needs.
    owner: Call  # The innermost module call that holds the branch and its site.
    site: Site
    readers: list[Reader] = field(default_factory=list)  # Of a dense layer's channels.
    spills: list[Spill] = field(default_factory=list)
    name: str = ""
    reason: str | None = None  # Why it cannot be removed.

    @property
    def is_dense(self) -> bool:
        return self.merge.is_concatenation

    @property
    def parameters(self) -> set[str]:
        return {name for op in self.ops for name in op.parameters}

    @property
    def cuts(self) -> set[tuple[Op, Op]]:
        """The (consumer, input) edges that removal cuts."""
        return {(self.merge, self.features), *((each.merge, each.part) for each in self.spills)}

    @property
    def shortcut(self) -> Op:
        return self.merge.inputs[1 - self.site.operand]


@dataclass
class Structure:
    """A model's graph and its branches, by name and in forward order."""

    graph: Graph
    branches: dict[str, Branch]
    drops_jointly_dead: bool

    def saving(self, names: Iterable[str]) -> Cost:
        """What removing these units together saves, which need not be the sum."""
        branches = [self.branches[name] for name in names]
        ops = {op for branch in branches for op in branch.ops}
        if len(branches) > 1 and self.drops_jointly_dead:
            cuts = {cut for branch in branches if not branch.is_dense for cut in branch.cuts}
            output = self.graph.output
            ops |= ancestors(output) - ancestors(output, lambda op, source: (op, source) in cuts)
        macs = sum(op.macs for op in ops)
        params = sum(self.graph.sizes[name] for name in {name for op in ops for name in op.parameters})
        for op, channels in channels_by_op([each for branch in branches for each in branch.readers]).items():
            if op not in ops:
                sliced = sliced_cost(self.graph, op, len(channels))
                macs, params = macs + sliced[0], params + sliced[1]
        return Cost(macs, params)
