"""ONNX files, run by ONNX Runtime."""

from typing import Any

import torch
from torch import Tensor, nn

from ..errors import import_extra
from ..forward.copying import copied
from . import Runner, Runtime
from .pt2 import exporting, traced

OPSET = 20
_ERRORS_ONLY = 3


def _write(model: nn.Module, images: Tensor, metadata: dict[str, str], optimize: bool = True) -> bytes:
    for module in ("onnx", "onnxscript", "onnxruntime"):
        import_extra(module, "onnx")
    if images.device.type != "cpu":
        model, images = copied(model).cpu(), images.cpu()
    with exporting("onnx"):
        program = torch.onnx.export(
            traced(model, images),
            input_names=["images"],
            output_names=["logits"],
            opset_version=OPSET,
            dynamo=True,
            optimize=optimize,
            verbose=False,
        )
        assert program is not None
        proto = program.model_proto
        for value in (proto.graph.input[0], proto.graph.output[0]):
            value.type.tensor_type.shape.dim[0].dim_param = "batch"
        for key, text in metadata.items():
            proto.metadata_props.add(key=key, value=text)
        return proto.SerializeToString()


def session_of(content: bytes, threads: int | None, **settings: Any) -> Any:
    runtime = import_extra("onnxruntime", "onnx")
    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads or 0, _ERRORS_ONLY
    # An idle session's spinning threads would slow the one that is being timed.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    for name, value in settings.items():
        setattr(options, name, value)
    return runtime.InferenceSession(content, options, providers=["CPUExecutionProvider"])


@exporting("onnx")
def _open(content: bytes, threads: int | None) -> Runner:
    session = session_of(content, threads)
    return lambda images: torch.from_numpy(session.run(None, {"images": images.cpu().numpy()})[0])


def _time_layers(*arguments: Any) -> list[float]:
    from .onnx_layers import time_layers  # ONNX is optional.

    return time_layers(*arguments)


ONNX = Runtime("ONNX Runtime", _write, _open, _time_layers)
