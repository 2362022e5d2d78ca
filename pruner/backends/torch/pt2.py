"""`torch.export` programs."""

import io
import logging
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from inspect import Parameter, Signature
from itertools import zip_longest

import torch
from torch import Tensor, nn

from ...errors import RunError, causes, first_line, raise_if_out_of_memory
from ...forward.copying import copied
from ...forward.inputs import (
    Inputs,
    arguments,
    call,
    first_tensor,
    free_axes,
    map_tensors,
    named,
    tensors_in,
    varied_pair,
)
from ...forward.outputs import Outputs, selected_output
from ...forward.padding import Padded
from ..backend import Backend, Runner


def _giving_main_output(model: nn.Module, names: list[str]) -> nn.Module:
    class MainOutput(nn.Module):
        def forward(self, *args: Tensor, **kwargs: Tensor) -> Tensor | dict[str, Tensor]:
            output = selected_output(model, self.get_submodule("model")(*args, **kwargs))
            return dict(output) if isinstance(output, Outputs) else output

    # The program takes its inputs' names from here, and its guards fail on a bare **kwargs.
    parameters = [Parameter(name, Parameter.POSITIONAL_OR_KEYWORD) for name in ("self", *names)]
    vars(MainOutput.forward)["__signature__"] = Signature(parameters)
    entry = MainOutput()
    entry.add_module("model", model)
    return entry.eval()


def traced(model: nn.Module, inputs: Inputs) -> torch.export.ExportedProgram:
    if first_tensor(inputs).device.type != "cpu":  # A file must open where there is no GPU.
        model, inputs = copied(model).cpu(), map_tensors(Tensor.cpu, inputs)
    # A batch of one would fix the size at one.
    pair = map_tensors(Tensor.contiguous, varied_pair(inputs))
    shapes = torch.export.ShapesCollection()
    for tensor, free in zip_longest(tensors_in(pair), free_axes(model), fillvalue=()):
        needed = dict.fromkeys(range(1 + isinstance(pair, Padded)), torch.export.Dim.DYNAMIC)
        shapes[tensor] = dict.fromkeys(free, torch.export.Dim.AUTO) | needed
    entry = _giving_main_output(model, list(named(pair)))
    program = torch.export.export(entry, *arguments(pair), dynamic_shapes=shapes)
    for module in program.graph_module.modules():  # Branches and blocks under autocast have their own graphs.
        for node in module.graph.nodes if isinstance(module, torch.fx.GraphModule) else ():
            node.meta.pop("stack_trace", None)  # It holds this machine's paths.
    return program


@contextmanager
def exporting(form: str) -> Iterator[None]:
    """The exporters warn of much that a user cannot act on; comparing the result is what counts."""
    disabled = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(), redirect_stdout(sys.stderr), torch.no_grad():
            warnings.simplefilter("ignore")
            yield
    except Exception as error:
        raise_if_out_of_memory(error)
        *_, root = causes(error)
        lacking = re.search(r"No ONNX function found for <OpOverload\(op='([\w.]+)'", str(root))
        why = f"ONNX has no operator for {lacking[1]}; --format pt2 may work" if lacking else first_line(root)
        raise RunError(f"This model cannot be exported as {form} ({why}).") from error
    finally:
        logging.disable(disabled)


class Exported(Backend):
    title, suffix = "torch.export", "pt2"

    @exporting("pt2")
    def export(self, model: nn.Module, inputs: Inputs, metadata: dict[str, str], fold: bool = True) -> bytes:
        buffer = io.BytesIO()
        torch.export.save(traced(model, inputs), buffer, extra_files=metadata)
        return buffer.getvalue()

    @exporting("pt2")
    def open(self, content: bytes, threads: int | None) -> Runner:
        module = torch.export.load(io.BytesIO(content)).module()
        return lambda inputs: Outputs(output) if isinstance(output := call(module, inputs), dict) else output
