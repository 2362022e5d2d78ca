"""Opening and running an ONNX file."""

import os
from typing import Any

import torch

from ...errors import import_extra
from ...forward.inputs import Inputs, named
from ...forward.outputs import Outputs
from ..backend import Runner

OPSET = 20
_ERRORS_ONLY = 3


def session_of(
    content: bytes, threads: int | None, provider: Any = "CPUExecutionProvider", **settings: Any
) -> Any:
    runtime = import_extra("onnxruntime", "onnx")
    if os.environ.get("ORT_DISABLE_TELEMETRY", "1") == "1":  # Unread if the user imported it before us.
        runtime.disable_telemetry_events()
    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads or _allowed_cores(), _ERRORS_ONLY
    # An idle session's spinning threads would slow the one that is being timed.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    for name, value in settings.items():
        setattr(options, name, value)
    return runtime.InferenceSession(content, options, providers=[provider])


def _allowed_cores() -> int:
    """0 where the process may use every core. ONNX Runtime's own choice would overstep a smaller set."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 0
    return 0 if cores == os.cpu_count() else cores


def runner_of(session: Any) -> Runner:
    names = [each.name for each in session.get_outputs()]

    def run(inputs: Inputs) -> torch.Tensor | Outputs:
        outputs = [torch.from_numpy(each) for each in session.run(None, arrays_of(inputs))]
        return Outputs(zip(names, outputs, strict=True)) if len(outputs) > 1 else outputs[0]

    return run


def arrays_of(inputs: Inputs) -> dict[str, Any]:
    return {name: each.cpu().numpy() for name, each in named(inputs).items()}
