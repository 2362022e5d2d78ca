"""What in a float ONNX file can run in integers."""

from collections.abc import Collection
from functools import partial
from itertools import permutations
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

_BETWEEN = {"Add", "Mul", "Relu", "Clip", "Sigmoid", "MaxPool", "AveragePool", "Concat"}  # With int8 kernels.
_BETWEEN |= {"GlobalAveragePool", "HardSwish"}
_PASSING = {"HardSwish", "HardSigmoid", "Gelu", "LeakyRelu", "PRelu", "BatchNormalization", "ReduceMean"}
_PASSING |= {"Slice", "Split", "Pad"}
NORM = "LayerNormalization"


class FloatGraph:
    def __init__(self, content: bytes) -> None:
        self.model = onnx.load_from_string(content)
        graph = self.model.graph
        self.nodes = graph.node
        self.constants = {each.name: each for each in graph.initializer}
        self.shapes = {
            each.name: [axis.dim_value for axis in each.type.tensor_type.shape.dim]
            for each in (*graph.input, *graph.value_info)
        }
        for node in filter(partial(self._pools_for_convolutions, _readers(graph)), self.nodes):
            node.CopyFrom(helper.make_node("GlobalAveragePool", node.input[:1], node.output, node.name))
        self.readers = _readers(graph)
        # The exporter stores a weight transposed only if one layer reads it.
        self.transposed = {
            node.output[0]: node.input[0]
            for node in self.nodes
            if node.op_type == "Transpose" and attributes(node).get("perm") == [1, 0]
        }
        self.weights = self._inner_layers()  # From each layer's node to its stored weight.

    def array(self, name: str) -> np.ndarray:
        if name in self.transposed:
            return self.array(self.transposed[name]).T
        return numpy_helper.to_array(self.constants[name])

    def static(self, in_float: Collection[str] = ()) -> dict[str, Any]:
        """Find the convolutions, and what only joins or squashes their outputs. These get fixed ranges."""
        maps: set[str] = set()
        found = {}
        for node in self.nodes:
            computed = [name for name in node.input if name and name not in self.constants]
            follows = bool(computed) and maps.issuperset(computed)
            plain = len(node.output) == 1 and (node.op_type == "Clip" or len(computed) == len(node.input))
            # A hard swish is not worth a rounding that its readers do not need.
            plain &= node.op_type != "HardSwish" or {*self.readers[node.output[0]]} <= {"Conv", *_BETWEEN}
            is_layer = node.name in self.weights and self.weights[node.name] not in in_float
            if (is_layer and node.op_type == "Conv") or (follows and plain and node.op_type in _BETWEEN):
                found[node.name] = node
                maps.update(node.output)
            elif follows and node.op_type in _PASSING:
                maps.update(node.output)
        return found

    def is_clipped(self, name: str) -> bool:
        """Whether only a ReLU reads this tensor, so that rounding to the ReLU's range does its work."""
        return self.readers.get(name) in (["Relu"], ["Clip"])

    def rectified_terms(self) -> dict[str, str]:
        """Find each tensor that only goes into a sum that only a ReLU reads, with the sum's other term."""
        sums = [node for node in self.static().values() if node.op_type == "Add"]
        pairs = [permutations(node.input) for node in sums if self.readers.get(node.output[0]) == ["Relu"]]
        return {term: other for each in pairs for term, other in each if self.readers[term] == ["Add"]}

    def _pools_for_convolutions(self, readers: dict[str, list[str]], node: Any) -> bool:
        """As in squeeze-and-excitation. The exporter writes a mean, which has no integer kernel."""
        if node.op_type != "ReduceMean" or {*readers.get(node.output[0], ())} != {"Conv"}:
            return False
        axes = self.constants.get(node.input[-1])
        is_spatial = axes is not None and {*numpy_helper.to_array(axes) % 4} == {2, 3}
        return is_spatial and len(self.shapes.get(node.input[0], ())) == 4

    def _inner_layers(self) -> dict[str, str]:
        """Each output's last layer stays float. One that a norm follows is part of a block."""
        weights = {node.name: weight for node in self.nodes if (weight := self._weight(node))}
        latest: dict[str, tuple[int, str]] = {}  # The last layer or norm on the way to each tensor.
        for index, node in enumerate(self.nodes):
            before = max((latest[name] for name in node.input if name in latest), default=(-1, ""))
            counts = node.name in weights or node.op_type == NORM
            latest |= dict.fromkeys(node.output, (index, node.name) if counts else before)
        heads = {latest[each.name][1] for each in self.model.graph.output if each.name in latest}
        return {name: weight for name, weight in weights.items() if name not in heads}

    def _weight(self, node: Any) -> str | None:
        if node.op_type not in ("Conv", "MatMul", "Gemm"):
            return None
        stored = self.constants.get(self.transposed.get(node.input[1], node.input[1]))
        if stored is None or stored.data_type != onnx.TensorProto.FLOAT:
            return None
        if node.op_type == "Conv":
            return stored.name if self.constants.keys() >= set(node.input[2:]) else None
        given = attributes(node)
        is_plain = given.get("alpha", 1) == given.get("beta", 1) == 1 and not given.get("transA")
        return stored.name if is_plain and len(stored.dims) == 2 else None


def _readers(graph: Any) -> dict[str, list[str]]:
    """The operators that read each tensor."""
    found = {each.name: ["output"] for each in graph.output}
    for node in graph.node:
        for name in node.input:
            found.setdefault(name, []).append(node.op_type)
    return found


def attributes(node: Any) -> dict[str, Any]:
    return {each.name: helper.get_attribute_value(each) for each in node.attribute}
