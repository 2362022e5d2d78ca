"""What single layers take in ONNX Runtime, from its profiler."""

import json
import tempfile
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from onnx import helper, numpy_helper

from ...structure.layers import Layer
from .session import OPSET, session_of
from .stem import can_regroup, regrouped

_RUNS = 9
_IR_VERSION = 9
# A layer alone pays for changing its data's layout. Inside a model, its neighbours share that layout.
_CONVERSIONS = {"ReorderInput", "ReorderOutput", "Transpose"}


def time_layers(layers: Sequence[Layer], batch: int, threads: int | None, int8: bool) -> list[float]:
    """Side by side in one graph, the layers push each other out of the cache as a model's do."""
    nodes, constants, feeds, outputs = [], [], {}, []
    for number, layer in enumerate(layers):
        name = f"layer{number}:"
        kind, values, parts, options = (_convolution if layer.kernel else _product)(layer, batch, int8)
        feeds[f"{name}in"] = values
        constants += [numpy_helper.from_array(part, f"{name}{index}") for index, part in enumerate(parts)]
        inputs = [f"{name}in", *(each.name for each in constants[-len(parts) :])]
        nodes.append(helper.make_node(kind, inputs, [f"{name}out"], name, **options))
        outputs.append(_described(f"{name}out", values.dtype, None))
    given = [_described(name, values.dtype, values.shape) for name, values in feeds.items()]
    model = helper.make_model(
        helper.make_graph(nodes, "layers", given, outputs, constants),
        opset_imports=[helper.make_opsetid("", OPSET), helper.make_opsetid("com.microsoft", 1)],
        ir_version=_IR_VERSION,
    )
    with tempfile.TemporaryDirectory() as folder:
        options = {"enable_profiling": True, "profile_file_prefix": str(Path(folder, "profile"))}
        session = session_of(model.SerializeToString(), threads, **options)
        for _ in range(_RUNS):
            session.run(None, feeds)
        events = json.loads(Path(session.end_profiling()).read_bytes())
    microseconds = defaultdict(list)
    for event in events:
        if event["name"].endswith("_kernel_time") and event["args"]["op_name"] not in _CONVERSIONS:
            microseconds[event["name"].partition(":")[0]].append(event["dur"])
    # Other work only ever adds time.
    return [float(np.quantile(microseconds[f"layer{number}"], 0.25)) / 1000 for number in range(len(layers))]


_Node = tuple[str, np.ndarray, list[np.ndarray], dict[str, Any]]  # Operator, input, constants, attributes.


def _convolution(layer: Layer, batch: int, int8: bool) -> _Node:
    shape, kernel = layer.input_shape(batch), (layer.outputs, layer.inputs // layer.groups, *layer.kernel)
    options = {"strides": layer.stride, "pads": layer.padding * 2, "group": layer.groups}
    if not int8:
        return "Conv", np.ones(shape, np.float32), [np.ones(kernel, np.float32)], options
    weight = np.ones(kernel, np.int8)
    # The layer does not keep its input's size. Images mostly have an even one.
    if can_regroup([*shape[:2], *(2 * side for side in layer.extent)], layer.stride, layer.groups):
        weight, pads = regrouped(weight, layer.padding * 2)
        shape, options = (batch, weight.shape[1], *layer.extent), {"pads": pads}
    scale: list[np.ndarray] = [np.array(1, np.float32), np.array(0, np.uint8)]
    parts: list[np.ndarray] = [*scale, weight, *_scales(layer), *scale]
    return "QLinearConv", np.ones(shape, np.uint8), parts, options


def _product(layer: Layer, batch: int, int8: bool) -> _Node:
    values, matrix = np.ones(layer.input_shape(batch), np.float32), (layer.inputs, layer.outputs)
    if not int8:
        return "MatMul", values, [np.ones(matrix, np.float32)], {}
    parts = [np.ones(matrix, np.int8), *_scales(layer)]
    return "DynamicQuantizeMatMul", values, parts, {"domain": "com.microsoft"}


def _scales(layer: Layer) -> list[np.ndarray]:
    return [np.ones(layer.outputs, np.float32), np.zeros(layer.outputs, np.int8)]


def _described(name: str, kind: np.dtype, shape: tuple[int, ...] | None) -> Any:
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(kind), shape)
