"""`torch.export` programs."""

import io
import logging
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from functools import partial
from inspect import Parameter, Signature

import torch
from torch import Tensor, nn

from ..errors import RunError, causes, first_line, raise_if_out_of_memory
from ..forward.inputs import Inputs, arguments, call, map_tensors, named, tensors_in, varied_pair
from ..forward.outputs import main_output
from ..forward.tokens import Padded
from . import Runner, Runtime


def _giving_main_output(model: nn.Module, names: list[str]) -> nn.Module:
    class MainOutput(nn.Module):
        def forward(self, *args: Tensor, **kwargs: Tensor) -> Tensor:
            return main_output(self.get_submodule("model")(*args, **kwargs))

    # The program takes its inputs' names from here, and its guards fail on a bare **kwargs.
    parameters = [Parameter(name, Parameter.POSITIONAL_OR_KEYWORD) for name in ("self", *names)]
    vars(MainOutput.forward)["__signature__"] = Signature(parameters)
    entry = MainOutput()
    entry.add_module("model", model)
    return entry.eval()


def traced(model: nn.Module, inputs: Inputs) -> torch.export.ExportedProgram:
    # A batch of one would fix the size at one.
    pair = map_tensors(Tensor.contiguous, varied_pair(inputs))
    shapes = torch.export.ShapesCollection()
    for tensor in tensors_in(pair):
        shapes[tensor] = dict.fromkeys(range(1 + isinstance(pair, Padded)), torch.export.Dim.DYNAMIC)
    entry = _giving_main_output(model, list(named(pair)))
    program = torch.export.export(entry, *arguments(pair), dynamic_shapes=shapes)
    for node in program.graph.nodes:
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


@exporting("pt2")
def _write(model: nn.Module, inputs: Inputs, metadata: dict[str, str]) -> bytes:
    buffer = io.BytesIO()
    torch.export.save(traced(model, inputs), buffer, extra_files=metadata)
    return buffer.getvalue()


@exporting("pt2")
def _open(content: bytes, _threads: int | None) -> Runner:
    return partial(call, torch.export.load(io.BytesIO(content)).module())


PT2 = Runtime("torch.export", _write, _open)
