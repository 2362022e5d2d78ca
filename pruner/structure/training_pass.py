"""The layers that run only in training, such as an auxiliary head. They read channels too."""

from contextlib import suppress

from torch import nn

from ..forward.inputs import Inputs, call, cloned, rows, tensors_in
from ..forward.modes import measuring
from .blocks import seeded
from .graph import Graph, GraphRecorder
from .layers import Transposed, Weighted


def training_graph(model: nn.Module, graph: Graph, example: Inputs) -> Graph | None:
    """If `graph` lacks some layers, a pass in which the modules around those are training."""
    unused = [
        path.split(".")
        for path, module in model.named_modules()
        if isinstance(module, Weighted | Transposed)
        and path not in graph.calls
        and f"{path}.weight" not in graph.uses
    ]
    if not unused:
        return None
    inputs = cloned(rows(example, 0, 1))
    recorder = GraphRecorder(model, list(tensors_in(inputs)))
    # Without its targets a model may fail in training, and then what ran until there counts.
    with measuring(model), seeded(), recorder.recording(model), suppress(Exception):
        for parent in {".".join(path[:depth]) for path in unused for depth in range(len(path))}:
            model.get_submodule(parent).training = True
        call(model, inputs)
    return Graph(recorder.ops, recorder.ops[-1], recorder.calls, recorder.sizes)
