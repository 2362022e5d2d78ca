"""Refitting a cut causal model in closed form, layer by layer, so that its stream meets the uncut one's."""

from collections.abc import Iterator, Sequence

import torch
from torch import nn

from ..forward.inputs import Inputs
from ..forward.intercepting import watching
from .layerwise import Layerwise, Stream, product, ridge_factor, token_weights
from .layout import Layout, Part, as_weight, matrix
from .merging import Donors, merge


def repair(
    model: nn.Module, layout: Layout, uncut: nn.Module, whole: Layout, batches: Sequence[Inputs]
) -> Iterator[str]:
    """Refit the last product of each MLP, and of each narrowed attention. Yields each layer when done.

    An MLP whose output is only added takes over from all that is gone, up to the next layer that stays,
    and takes their best neurons too. Any other product is fitted to its own old output.
    `uncut` keeps its weights, though it shares them.
    """
    own, wanted = Layerwise(model, layout, batches), Layerwise(uncut, whole, batches)
    stream, goal, names = own.start(), wanted.start(), list(whole.layers)
    starts = [names.index(each) for each in layout.layers]
    for layer, start, stop in zip(layout.layers, starts, [*starts[1:], len(names)], strict=True):
        attention, mlp = layout.attentions.get(layer), layout.mlps.get(layer)
        parts = [each for each in (attention, mlp) if each and _is_narrower(model, uncut, each)]
        outputs: dict[str, Stream] = {each.reader.module: [] for each in parts if not each.is_direct}
        gone, weights = names[start + 1 : stop], []
        host = whole.mlps.get(layer) if mlp else None
        donors = Donors(uncut, host, [whole.mlps[each] for each in gone if each in whole.mlps])
        with watching(uncut, {*outputs, *donors.writers, *donors.readers}) as seen:
            for number, before in enumerate(goal):
                after = wanted.step(layer, number, before)
                for path, found in outputs.items():
                    found.append(seen[path][1])
                for later in gone:
                    after = wanted.step(later, number, after)
                goal[number] = after
                weights.append(token_weights(before, after))
                donors.observe(seen, own.masks[number], weights[-1])
        for path, found in outputs.items():
            _refit(own, layer, path, stream, found, weights, is_stream=False)
        if donors.parts:
            merge(own, layer, donors, stream, goal, weights)
        if mlp and mlp.is_direct:
            stream = _refit(own, layer, mlp.reader.module, stream, goal, weights, is_stream=True)
        else:
            stream = own.through([layer], stream)
        yield layer


def _is_narrower(model: nn.Module, uncut: nn.Module, part: Part) -> bool:
    return matrix(model, part.reader.module).shape != matrix(uncut, part.reader.module).shape


def _refit(
    walk: Layerwise, layer: str, path: str, stream: Stream, goal: Stream, weights: Stream, is_stream: bool
) -> Stream:
    """Ridge regression towards the present weights. If the goal `is_stream`, returns the new one."""
    reads, outputs, count = [], [], 0
    gram = cross = torch.zeros((), device=stream[0].device)
    with watching(walk.model, [path]) as seen:
        for number, (mask, weight) in enumerate(zip(walk.masks, weights, strict=True)):
            outputs.append(walk.step(layer, number, stream[number]))
            read, written = seen[path]
            reads.append(read.bfloat16())  # Only the change is applied to these.
            errors = ((goal[number] - (outputs[-1] if is_stream else written)) * weight)[mask]
            if errors.any():
                rows, count = (read * weight)[mask], count + len(errors)
                gram, cross = gram + product(rows, rows), cross + product(rows, errors)
    if not count:
        return outputs
    change = torch.cholesky_solve(cross.double(), ridge_factor(gram.double(), count / len(gram))).float()
    walk.model.get_parameter(f"{path}.weight").data = as_weight(
        walk.model, path, matrix(walk.model, path) + change.T
    )
    for output, read in zip(outputs, reads, strict=True) if is_stream else ():
        output += product(read.flatten(0, 1).float().T, change).view_as(output)
    return outputs
