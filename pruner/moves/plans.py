"""A plan is a list of cuts, each made on the model that those before it leave."""

from collections import ChainMap
from collections.abc import Sequence
from itertools import groupby
from operator import attrgetter

from torch import nn

from ..forward.inputs import Inputs
from ..forward.resizing import as_taken
from ..runs.records import Cut
from . import moves_for


def replay(model: nn.Module, plan: Sequence[Cut], example: Inputs) -> nn.Module:
    """The architecture that a plan leads to."""
    for name, cuts in groupby(plan, attrgetter("move")):
        steps = [cut.changes for cut in cuts]
        for changes in [dict(ChainMap(*steps))] if name == "depth" else steps:  # Units can all go at once.
            if changes:
                model = moves_for(model)[name](model, as_taken(model, example)).apply(changes)
    return model
