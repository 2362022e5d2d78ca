"""ONNX files, run by ONNX Runtime."""

import torch
from torch import Tensor, nn

from ..errors import import_extra
from . import Runner, Runtime
from .pt2 import exporting, traced

OPSET = 20


def _write(model: nn.Module, images: Tensor, metadata: dict[str, str]) -> bytes:
    for module in ("onnx", "onnxscript", "onnxruntime"):
        import_extra(module, "onnx")
    with exporting("onnx"):
        program = torch.onnx.export(
            traced(model, images),
            input_names=["images"],
            output_names=["logits"],
            opset_version=OPSET,
            dynamo=True,
            verbose=False,
        )
        assert program is not None
        proto = program.model_proto
        for value in (proto.graph.input[0], proto.graph.output[0]):
            value.type.tensor_type.shape.dim[0].dim_param = "batch"
        for key, text in metadata.items():
            proto.metadata_props.add(key=key, value=text)
        return proto.SerializeToString()


@exporting("onnx")
def _open(content: bytes) -> Runner:
    runtime = import_extra("onnxruntime", "onnx")
    options = runtime.SessionOptions()
    # An idle session's spinning threads would slow the one that is being timed.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = runtime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
    return lambda images: torch.from_numpy(session.run(None, {"images": images.numpy()})[0])


ONNX = Runtime("ONNX Runtime", _write, _open)
