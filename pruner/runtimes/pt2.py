"""`torch.export` programs."""

import io
import logging
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout

import torch
from torch import Tensor, nn

from ..errors import RunError, causes, first_line, raise_if_out_of_memory
from ..forward.outputs import main_output
from . import Runner, Runtime


class _MainOutput(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> Tensor:
        return main_output(self.model(images))


def traced(model: nn.Module, images: Tensor) -> torch.export.ExportedProgram:
    pair = images[:1].expand(2, *images.shape[1:]).clone()  # A batch of one would fix the size at one.
    program = torch.export.export(
        _MainOutput(model).eval(), (pair,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},)
    )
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
def _write(model: nn.Module, images: Tensor, metadata: dict[str, str]) -> bytes:
    buffer = io.BytesIO()
    torch.export.save(traced(model, images), buffer, extra_files=metadata)
    return buffer.getvalue()


@exporting("pt2")
def _open(content: bytes, _threads: int | None) -> Runner:
    return torch.export.load(io.BytesIO(content)).module()


PT2 = Runtime("torch.export", _write, _open)
