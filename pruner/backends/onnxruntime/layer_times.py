"""What single layers take in ONNX Runtime, from its profiler."""

import json
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper

from ...structure.layers import Layer
from .session import OPSET, session_of
from .stem import can_regroup, regrouped
from .writer import GraphWriter

_RUNS = 9
# A layer alone pays for changing its data's layout. Inside a model, its neighbours share that layout.
_CONVERSIONS = {"ReorderInput", "ReorderOutput", "Transpose"}


def time_layers(layers: Sequence[Layer], batch: int, threads: int | None, int8: bool) -> list[float]:
    """Side by side in one graph, the layers push each other out of the cache as a model's do."""
    writer, feeds, inputs, outputs = GraphWriter(), {}, [], []
    for number, layer in enumerate(layers):
        writer.prefix = name = str(number)
        feeds[name] = values = (_convolution if layer.kernel else _product)(writer, layer, batch, int8)
        kind = helper.np_dtype_to_tensor_dtype(values.dtype)
        inputs.append(helper.make_tensor_value_info(name, kind, values.shape))
        outputs.append(onnx.ValueInfoProto(name=writer.nodes[-1].output[0]))
    model = writer.model(inputs, outputs, [helper.make_opsetid("", OPSET)])
    with tempfile.TemporaryDirectory() as folder:
        options = {"enable_profiling": True, "profile_file_prefix": str(Path(folder, "profile"))}
        session = session_of(model.SerializeToString(), threads, **options)
        for _ in range(_RUNS):
            session.run(None, feeds)
        events = json.loads(Path(session.end_profiling()).read_bytes())
    microseconds, times = defaultdict(list), [0.0] * len(layers)
    for event in events:
        if event["name"].endswith("_kernel_time") and event["args"]["op_name"] not in _CONVERSIONS:
            microseconds[event["name"]].append(event["dur"])
    for node, each in microseconds.items():  # Other work only ever adds time.
        times[int(node.partition(":")[0])] += float(np.quantile(each, 0.25)) / 1000
    return times


def _convolution(writer: GraphWriter, layer: Layer, batch: int, int8: bool) -> np.ndarray:
    """Write the layer, and return an input for it."""
    shape, kernel = layer.input_shape(batch), (layer.outputs, layer.inputs // layer.groups, *layer.kernel)
    options: dict[str, Any] = {"strides": layer.stride, "pads": layer.padding * 2, "group": layer.groups}
    if not int8:
        writer.add("Conv", writer.prefix, np.ones(kernel, np.float32), **options)
        return np.ones(shape, np.float32)
    weight = np.ones(kernel, np.int8)
    # The layer does not keep its input's size. Images mostly have an even one.
    if can_regroup([*shape[:2], *(2 * side for side in layer.extent)], options):
        weight, options = regrouped(weight, options)
        shape = batch, weight.shape[1], *layer.extent
    scale, steps = (np.float32(1), np.uint8(0)), np.ones(layer.outputs, np.float32)
    writer.add("QLinearConv", writer.prefix, *scale, weight, steps, np.int8(0 * steps), *scale, **options)
    return np.ones(shape, np.uint8)


def _product(writer: GraphWriter, layer: Layer, batch: int, int8: bool) -> np.ndarray:
    """Write the layer, and return an input for it."""
    weight = np.ones((layer.outputs, layer.inputs), np.float32)
    if int8:
        writer.product(writer.prefix, weight)
    else:
        writer.add("MatMul", writer.prefix, weight.T)
    return np.ones(layer.input_shape(batch), np.float32)
