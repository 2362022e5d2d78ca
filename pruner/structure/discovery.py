"""Finding the branches that a skip connection goes around."""

from collections import Counter
from collections.abc import Collection, Iterable

from torch import nn

from ..forward.inputs import Inputs
from ..forward.whole import dense_part
from ..language.notes import is_causal
from .branches import Branch, Site, Spill, Structure
from .channels import UnsliceableError, readers_of
from .graph import Call, Graph, Op, ancestors, common_call, record_graph
from .naming import has_minimal_units, named_afresh, recalled
from .placeholders import NoChannels


def analyse(model: nn.Module, example: Inputs) -> Structure:
    graph = record_graph(model, example)
    if is_causal(model):  # Its units are its layers, which its own moves find.
        return Structure(graph, {}, drops_jointly_dead=False)
    live = ancestors(graph.output)
    spilling = not has_minimal_units(model)
    found: dict[Op, Branch] = {}
    for op in graph.ops:
        if op in live and op.is_addition and (branch := _residual_branch(graph, op, live, spilling)):
            found[op] = branch
        elif op in live and op.is_concatenation:
            found |= {each.features: each for each in _dense_branches(model, graph, op, live, found)}
    branches = sorted(found.values(), key=lambda branch: branch.features.index)
    for branch in branches:
        branch.reason = _sharing(graph, branch) or _outside_dense_part(model, branch) or branch.reason
    named = recalled(model, graph, branches)
    if named is None:
        named = named_afresh(graph, _without_nested(branches))
        _mark_dependent(graph, [branch for branch in named.values() if not branch.is_dense])
    return Structure(graph, named, drops_jointly_dead=not has_minimal_units(model))


def _residual_branch(graph: Graph, addition: Op, live: set[Op], spilling: bool) -> Branch | None:
    left, right = (ancestors(operand) for operand in addition.inputs)
    if not any(op.from_input for op in left & right):
        return None  # A position embedding, bias or mask, or another input.
    sides = [left - right, right - left]
    if any(op.name == "embedding" for side in sides for op in side):
        return None  # Words and their positions, which RoBERTa works out from the words.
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
    spills = _spills(addition, sides[operand], live) if spilling else []
    cuts = {(addition, features), *((each.merge, each.part) for each in spills)}
    ops = live - ancestors(graph.output, lambda op, source: (op, source) in cuts)
    assert addition.merge is not None
    owner = common_call([addition, *(op for op in ops if op.parameters)])
    return Branch(
        addition, features, ops, owner, Site(addition.module, addition.merge, operand), spills=spills
    )


def _spills(addition: Op, side: set[Op], live: set[Op]) -> list[Spill]:
    """What else a concatenation of the sum takes from the branch's layers."""
    layers = {op for op in side if op.macs}
    return [
        Spill(merge, operand)
        for merge in addition.consumers
        if merge in live and merge.is_concatenation and merge.stack[-1] is addition.stack[-1]
        for operand, part in enumerate(merge.inputs)
        if merge.shape[1] == sum(each.shape[1] for each in merge.inputs)
        and addition not in (sources := ancestors(part))
        and layers & sources
    ]


def _dense_branches(
    model: nn.Module, graph: Graph, merge: Op, live: set[Op], known: Collection[Op]
) -> Iterable[Branch]:
    """The operands that are new channels, computed from all the other operands."""
    is_maps = all(len(part.shape) == 4 for part in merge.inputs)
    if not is_maps or merge.shape[1] != sum(part.shape[1] for part in merge.inputs):
        return
    for operand, features in enumerate(merge.inputs):
        if features in known or not features.shape[1]:
            continue
        others = [part for part in merge.inputs if part is not features and part.shape[1]]
        sources = ancestors(features)
        if not others or not all(part.from_input and not part.splits and part in sources for part in others):
            continue
        ops = live - ancestors(graph.output, lambda _, source, cut=features: source is cut)  # type: ignore[misc]
        weighted = [op for op in ops if op.parameters]
        if not _macs(weighted):
            continue
        # A dense layer either concatenates by itself, or returns its new channels to a container.
        layer, block = common_call(weighted), common_call([merge, *weighted])
        emptied = any(isinstance(each, NoChannels) for each in model.get_submodule(block.path).modules())
        own_merge = _holds_only(graph, block, ops) and not emptied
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
    for op in sorted((op for op in side if op.from_input), key=lambda op: op.index):
        before = min((layers.get(source, 0) for source in op.inputs if source.from_input), default=0)
        layers[op] = before + (op.macs > 0)
    return layers.get(end, 0)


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


def _mark_dependent(graph: Graph, branches: list[Branch]) -> None:
    """A unit that feeds only other branches would vanish with them, unasked."""
    cuts = {cut for branch in branches if branch.reason is None for cut in branch.cuts}
    lasting = ancestors(graph.output, lambda op, source: (op, source) in cuts)
    for branch in branches:
        if branch.merge not in lasting:
            branch.reason = branch.reason or "it feeds only other units"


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


def _outside_dense_part(model: nn.Module, branch: Branch) -> str | None:
    """The code between a dense part's modules is the whole model's own, which is never rewritten."""
    if (part := dense_part(model)) and not any(
        f"{branch.owner.path}.".startswith(f"{p}.") for p in part.calls
    ):
        return "its skip connection is in the code around the dense part"
    return None


def _used_apart(graph: Graph, branch: Branch, parameter: str) -> bool:
    return graph.uses[parameter] > 1 and any(
        parameter in op.parameters and op.from_input and op not in branch.ops for op in graph.ops
    )
