"""Unit names, which stay the same however often a model is pruned."""

from collections import Counter
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from torch import nn

from .branches import Branch, Site
from .graph import Graph

_MEMORY = "_infoprune_units"
_MINIMAL = "_infoprune_minimal_units"


class _Remembered(NamedTuple):
    name: str
    parameters: frozenset[str]
    site: Site
    reason: str | None


def keep_units_minimal(model: nn.Module) -> None:
    """In this model and its copies, a unit is only what its own sum alone reads.

    So it has no spills, and layers that several removed units shared stay.
    """
    setattr(model, _MINIMAL, True)


def has_minimal_units(model: nn.Module) -> bool:
    return hasattr(model, _MINIMAL)


def remember(model: nn.Module, survivors: Iterable[Branch], renamed: Mapping[str, set[str]]) -> None:
    """Note on a pruned model which units it has left. `renamed` gives the parameters that replace one.

    Removal changes what discovery would make of the rest: a block's second unit becomes its only
    one, and a long skip may no longer go around other units.
    """

    def parameters(branch: Branch) -> frozenset[str]:
        return frozenset(new for old in branch.parameters for new in renamed.get(old, {old}))

    units = [_Remembered(each.name, parameters(each), each.site, each.reason) for each in survivors]
    setattr(model, _MEMORY, (frozenset(dict(model.named_parameters())), units))


def recalled(model: nn.Module, graph: Graph, branches: list[Branch]) -> dict[str, Branch] | None:
    """The branches that a pruned model remembers; None for any other model, or one that has grown."""
    known, units = getattr(model, _MEMORY, (frozenset(), []))
    if not known or not graph.sizes.keys() <= known:
        return None
    free = {branch: branch.parameters for branch in branches}
    named = {}
    for unit in units:
        wanted = unit.parameters & graph.sizes.keys()
        misfit = {
            branch: (len(own ^ wanted), branch.site != unit.site)
            for branch, own in free.items()
            if own & wanted or (branch.site == unit.site and not unit.parameters)
        }
        if misfit:
            branch = named[unit.name] = min(misfit, key=misfit.__getitem__)
            branch.name, branch.reason = unit.name, unit.reason or branch.reason
            del free[branch]
    return named


def named_afresh(graph: Graph, branches: list[Branch]) -> dict[str, Branch]:
    per_owner = Counter(branch.owner for branch in branches)
    named: dict[str, Branch] = {}
    for branch in branches:
        block = branch.owner
        alone = per_owner[block] == 1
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
