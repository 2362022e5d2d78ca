"""Model files that run without infoprune, each compared with the PyTorch model before it is kept."""

import io
import json
import logging
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from infoprune.errors import RunError, first_line, import_extra
from infoprune.latency import interleaved_ms
from infoprune.modules import agree, logits_of, relative_error
from infoprune.runfiles import RunFiles
from infoprune.saved import example_for, load_unwrapped

from .folder import write_atomically

Run = Callable[[Tensor], Tensor]


class _Classifier(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, images: Tensor) -> Tensor:
        return logits_of(self.model(images))


def _traced(model: nn.Module, images: Tensor) -> torch.export.ExportedProgram:
    program = torch.export.export(model, (images,), dynamic_shapes=({0: torch.export.Dim.DYNAMIC},))
    for node in program.graph.nodes:
        node.meta.pop("stack_trace", None)  # It holds this machine's paths.
    return program


def _onnx_bytes(model: nn.Module, images: Tensor, metadata: dict[str, str]) -> bytes:
    for module in ("onnx", "onnxscript", "onnxruntime"):
        import_extra(module, "onnx")
    program = torch.onnx.export(
        _traced(model, images), input_names=["images"], output_names=["logits"], dynamo=True, verbose=False
    )
    assert program is not None
    proto = program.model_proto
    for value in (proto.graph.input[0], proto.graph.output[0]):
        value.type.tensor_type.shape.dim[0].dim_param = "batch"
    for key, text in metadata.items():
        proto.metadata_props.add(key=key, value=text)
    return proto.SerializeToString()


def _open_onnx(content: bytes) -> Run:
    runtime = import_extra("onnxruntime", "onnx")
    options = runtime.SessionOptions()
    # An idle session's spinning threads would slow the one that is being timed.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = runtime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
    return lambda images: torch.from_numpy(session.run(None, {"images": images.numpy()})[0])


def _pt2_bytes(model: nn.Module, images: Tensor, metadata: dict[str, str]) -> bytes:
    buffer = io.BytesIO()
    torch.export.save(_traced(model, images), buffer, extra_files=metadata)
    return buffer.getvalue()


def _open_pt2(content: bytes) -> Run:
    return torch.export.load(io.BytesIO(content)).module()


class Format(NamedTuple):
    runtime: str
    write: Callable[[nn.Module, Tensor, dict[str, str]], bytes]
    open: Callable[[bytes], Run]


FORMATS = {
    "onnx": Format("ONNX Runtime", _onnx_bytes, _open_onnx),
    "pt2": Format("torch.export", _pt2_bytes, _open_pt2),
}


class Outcome(NamedTuple):
    error: float
    batch: int
    before_ms: float
    after_ms: float


def export(
    files: RunFiles, stage: int | None, architecture: nn.Module | None, form: str, path: Path
) -> Outcome:
    run, chosen = files.run(), FORMATS[form]
    pruned, original = (_Classifier(load_unwrapped(files, each, architecture)).eval() for each in (stage, 0))
    metadata = {name: json.dumps(run[name]) for name in ("classes", "preprocessing")}
    batch = run["config"]["latency_batch"]
    images = torch.randn(
        max(3, batch), *example_for(files).shape[1:], generator=torch.Generator().manual_seed(0)
    )
    with _quietly(form), torch.no_grad():
        # An example batch of one would fix the batch size at one.
        content, unpruned = (
            chosen.write(model, images[:2].clone(), metadata) for model in (pruned, original)
        )
        after, before = chosen.open(content), chosen.open(unpruned)
        pairs = [(after(images[:size].clone()), pruned(images[:size].clone())) for size in (1, 3)]
        times = interleaved_ms([partial(each, images[:batch]) for each in (before, after)], seconds=1)
    error = max(relative_error(*pair) for pair in pairs)
    if not all(agree(*pair) for pair in pairs):
        raise RunError(
            f"The {form} export differs from the PyTorch model by {error:.1e}, so it was not kept."
        )
    write_atomically(path, content)
    return Outcome(error, batch, *times)


@contextmanager
def _quietly(form: str) -> Iterator[None]:
    """The exporters warn of much that a user cannot act on; the comparison is what counts."""
    disabled: Any = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(), redirect_stdout(sys.stderr):
            warnings.simplefilter("ignore")
            yield
    except Exception as error:
        if isinstance(error.__cause__, ImportError):
            raise
        raise RunError(f"This model cannot be exported as {form} ({first_line(error)}).") from error
    finally:
        logging.disable(disabled)
