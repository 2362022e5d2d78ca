"""What a user might do in place of pruning: keep the first layers, or quantise with ONNX Runtime alone."""

import copy
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import onnx
from common import scratch
from onnxruntime.quantization import CalibrationMethod, QuantType, quantize_dynamic, quantize_static
from torch import Tensor, nn
from workbench import Workbench


class Skipped(nn.Module):
    def forward(self, states: Tensor, *_args: Any, **_kwargs: Any) -> Tensor:
        return states


def layers_of(encoder: nn.Module) -> nn.ModuleList:
    return next(each for each in encoder.modules() if isinstance(each, nn.ModuleList))


def first_layers(encoder: nn.Module, count: int) -> nn.Module:
    """Copy a transformer with only its first layers."""
    model = copy.deepcopy(encoder)
    blocks = layers_of(model)
    for index in range(count, len(blocks)):
        blocks[index] = Skipped()
    return model


def plain_int8(bench: Workbench, content: bytes) -> bytes:
    """Quantise dynamically for texts. For images, take the calibration that does best on validation."""
    feed = bench.trainer.feed
    if bench.trainer.reads_texts:
        return _quantised(content, quantize_dynamic, op_types_to_quantize=["MatMul"])
    chosen = np.random.default_rng(0).permutation(len(feed))[: min(128, len(feed) // 8 * 8)]

    def calibrated(method: CalibrationMethod) -> bytes:
        batches = ({"images": feed.batch(part)[0].numpy()} for part in chosen.reshape(-1, 8))
        return _quantised(
            content,
            quantize_static,
            calibration_data_reader=SimpleNamespace(get_next=partial(next, batches, None)),
            activation_type=QuantType.QUInt8,
            calibrate_method=method,
        )

    files = map(calibrated, [CalibrationMethod.MinMax, CalibrationMethod.Percentile])
    return max(files, key=partial(bench.metric, split="val"))


def _quantised(content: bytes, quantize: Callable[..., None], **settings: Any) -> bytes:
    model, folder = onnx.load_from_string(content), scratch()
    del model.graph.value_info[:]  # The quantiser trips over the exporter's shapes.
    onnx.save(model, folder / "float.onnx")
    quantize(folder / "float.onnx", folder / "int8.onnx", per_channel=True, **settings)
    return (folder / "int8.onnx").read_bytes()
