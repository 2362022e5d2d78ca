"""ONNX files, run by ONNX Runtime on a GPU. A pass includes the copies to the card and back."""

from collections.abc import Sequence

import torch

from ...errors import InputError, RunError, import_extra
from ...structure.layers import Layer
from ..backend import Backend, Runner
from .cpu import OnnxRuntime
from .session import runner_of, session_of

PROVIDER = "CUDAExecutionProvider"


class OnnxRuntimeCuda(OnnxRuntime):
    quantises = False

    def check(self) -> None:
        super().check()
        if PROVIDER not in import_extra("onnxruntime", "onnx").get_available_providers():
            raise InputError("--runtime onnx-cuda needs the package onnxruntime-gpu in place of onnxruntime.")
        if not torch.cuda.is_available():
            raise InputError("--runtime onnx-cuda needs a GPU, but torch sees none.")

    def is_on_gpu(self, device: torch.device) -> bool:
        return True

    def open(self, content: bytes, threads: int | None) -> Runner:
        session = session_of(content, threads, (PROVIDER, {"device_id": torch.cuda.current_device()}))
        if session.get_providers()[0] != PROVIDER:  # It would run on the CPU, with only a line in its log.
            raise RunError("ONNX Runtime could not start on the GPU. It may need another CUDA or cuDNN.")
        session.disable_fallback()
        return runner_of(session)

    def time_layers(
        self, layers: Sequence[Layer], batch: int, threads: int | None, device: torch.device, int8: bool
    ) -> list[float]:
        """In PyTorch, which calls the same libraries: ONNX Runtime's profiler does not wait for a kernel."""
        return Backend.time_layers(self, layers, batch, threads, torch.device("cuda"), int8)
