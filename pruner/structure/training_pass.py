"""The layers that run only in training, such as an auxiliary head. They read channels too."""

from torch import nn

from ..errors import first_line, raise_if_out_of_memory
from ..forward.inputs import Inputs, call, cloned, rows, tensors_in
from ..forward.modes import measuring
from .blocks import seeded
from .graph import Graph, GraphRecorder
from .layers import Transposed, Weighted
from .recording import UnrecordableError


def training_graph(model: nn.Module, graph: Graph, example: Inputs) -> Graph | None:
    """If `graph` lacks some layers, a pass in which the modules around those are training."""
    return _training_pass(model, graph, example)[0]


def check_training(model: nn.Module, cut: nn.Module, graph: Graph, example: Inputs) -> None:
    """Refuse a cut of `model` that those layers no longer fit."""
    failure = _training_pass(cut, graph, example)[1]
    if failure and failure != _training_pass(model, graph, example)[1]:
        raise UnrecordableError(f"the model then fails in training mode ({failure})")


def _training_pass(model: nn.Module, graph: Graph, example: Inputs) -> tuple[Graph | None, str | None]:
    """Without its targets a model may fail in training. Then what ran until there comes with the message."""
    unused = [
        path.split(".")
        for path, module in model.named_modules()
        if isinstance(module, Weighted | Transposed)
        and path not in graph.calls
        and f"{path}.weight" not in graph.uses
    ]
    if not unused:
        return None, None
    inputs, failure = cloned(rows(example, 0, 1)), None
    recorder = GraphRecorder(model, list(tensors_in(inputs)))
    with measuring(model), seeded(), recorder.recording(model):
        for parent in {".".join(path[:depth]) for path in unused for depth in range(len(path))}:
            model.get_submodule(parent).training = True
        try:
            call(model, inputs)
        except Exception as error:  # The user's own code ran here, and may raise anything.
            raise_if_out_of_memory(error)
            failure = first_line(error)
    return Graph(recorder.ops, recorder.ops[-1], recorder.calls, recorder.sizes), failure
