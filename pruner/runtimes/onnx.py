"""ONNX files, run by ONNX Runtime."""

from typing import Any

import torch
from torch import Tensor, nn

from ..errors import import_extra
from ..forward.copying import copied
from ..forward.inputs import Inputs, first_tensor, map_tensors, named
from ..forward.tokens import Padded
from . import Runner, Runtime
from .pt2 import exporting, traced

OPSET = 20
_ERRORS_ONLY = 3


def _write(model: nn.Module, inputs: Inputs, metadata: dict[str, str], optimize: bool = True) -> bytes:
    for module in ("onnx", "onnxscript", "onnxruntime"):
        import_extra(module, "onnx")
    if first_tensor(inputs).device.type != "cpu":
        model, inputs = copied(model).cpu(), map_tensors(Tensor.cpu, inputs)
    with exporting("onnx"):
        from .onnx_attention import lean_attention  # ONNX is optional.

        program = torch.onnx.export(
            captured := traced(model, inputs),
            input_names=list(named(inputs)),
            output_names=["embeddings" if metadata.get("output") == '"embedding"' else "logits"],
            opset_version=OPSET,
            dynamo=True,
            optimize=optimize,
            custom_translation_table=lean_attention(captured),
            verbose=False,
        )
        assert program is not None
        proto = program.model_proto
        for value in (*proto.graph.input, proto.graph.output[0]):
            batch, *others = value.type.tensor_type.shape.dim
            batch.dim_param = "batch"
            if isinstance(inputs, Padded) and others and others[0].dim_param:
                others[0].dim_param = "length"
        for key, text in metadata.items():
            proto.metadata_props.add(key=key, value=text)
        return proto.SerializeToString()


def session_of(
    content: bytes, threads: int | None, provider: Any = "CPUExecutionProvider", **settings: Any
) -> Any:
    runtime = import_extra("onnxruntime", "onnx")
    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads or 0, _ERRORS_ONLY
    # An idle session's spinning threads would slow the one that is being timed.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    for name, value in settings.items():
        setattr(options, name, value)
    return runtime.InferenceSession(content, options, providers=[provider])


@exporting("onnx")
def _open(content: bytes, threads: int | None) -> Runner:
    return runner_of(session_of(content, threads))


def runner_of(session: Any) -> Runner:
    return lambda inputs: torch.from_numpy(session.run(None, arrays_of(inputs))[0])


def arrays_of(inputs: Inputs) -> dict[str, Any]:
    return {name: each.cpu().numpy() for name, each in named(inputs).items()}


def _time_layers(*arguments: Any) -> list[float]:
    from .onnx_layers import time_layers  # ONNX is optional.

    return time_layers(*arguments)


ONNX = Runtime("ONNX Runtime", _write, _open, _time_layers)
