"""From a float ONNX file to an int8 one, in which a sample's answer does not depend on its batch.

Convolutions get fixed ranges, so that one passes integers to the next. Matrix products find a range for
each token as they run, which suits a transformer's outliers.
"""

import tempfile
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnxruntime import GraphOptimizationLevel
from onnxscript.optimizer import remove_unused_nodes

from ...forward.inputs import Inputs
from ...quantise.rounding import balanced, has_knees, with_knees
from ..backend import Ranges
from ..torch.pt2 import exporting
from .float_graph import NORM, FloatGraph, attributes
from .ranges import calibrate
from .session import session_of
from .stem import can_regroup, regrouped
from .writer import GraphWriter

_WEIGHT_INPUT = {"QLinearConv": 3, "MatMulIntegerToFloat": 1}  # Of each integer kernel.


class OnnxQuantiser:
    """A `Quantiser` that names each layer by its weight, so that layers which share one count as one."""

    def __init__(self, content: bytes) -> None:
        self.graph = graph = FloatGraph(content)
        self.layers = {weight: _module_path(node, weight) for node, weight in graph.weights.items()}
        self._balanced = cache(lambda name: balanced(graph.array(name)))

    def calibrate(
        self, batches: Sequence[Inputs], gathered: Callable[[np.ndarray], np.ndarray]
    ) -> list[Ranges]:
        return calibrate(self.graph, batches, gathered)

    @staticmethod
    def integer_layers(content: bytes) -> int:
        with tempfile.TemporaryDirectory() as folder:
            path, level = str(Path(folder, "fused.onnx")), GraphOptimizationLevel.ORT_ENABLE_EXTENDED
            session_of(content, 1, optimized_model_filepath=path, graph_optimization_level=level)
            kernels = [node for node in onnx.load(path).graph.node if node.op_type in _WEIGHT_INPUT]
        return len({node.input[_WEIGHT_INPUT[node.op_type]] for node in kernels})

    def layer_ranges(self, ranges: Ranges, in_float: Collection[str]) -> dict[str, tuple[Any, Any]]:
        found = {path: (None, None) for name, path in self.layers.items() if name not in in_float}
        ends = self._ends(ranges)
        for node in self.graph.static(in_float).values():
            if node.op_type == "Conv":
                writes: Any = None if self.graph.is_clipped(node.output[0]) else ends[node.output[0]]
                found[self.layers[self.graph.weights[node.name]]] = ends[node.input[0]], writes
        return found

    @exporting("int8")
    def quantised(self, ranges: Ranges, in_float: Collection[str] = ()) -> bytes:
        graph, writer, static = self.graph, GraphWriter(), self.graph.static(in_float)
        ends = self._ends(ranges)
        ready = {"", *graph.constants, *(node.output[0] for node in static.values())}  # To be read as is.
        normed = {node.input[0] for node in graph.nodes if node.op_type == NORM}

        @cache
        def read(name: str) -> str:
            return name if name in ready else writer.rounded(name, ends[name])

        for node in graph.nodes:
            to, weight = node.output[0], graph.weights.get(node.name)
            writer.prefix = weight or "int8"
            if node.name in static and node.op_type == "HardSwish" and has_knees(ends[node.input[0]]):
                values = read(node.input[0])
                writer.rounded(
                    writer.add("Mul", values, writer.gate(values, ends[node.input[0]])), ends[to], to
                )
            elif node.name in static:
                inputs, options = (
                    self._convolution(writer, node, read, ends[node.input[0]], bool(ranges))
                    if weight
                    else (list(map(read, node.input)), attributes(node))
                )
                if node.op_type == "MaxPool":  # Its integer kernel cannot change the range.
                    ends[to] = ends[node.input[0]]
                if graph.is_clipped(to):
                    writer.add(node.op_type, *inputs, to=to, **options)
                else:
                    writer.rounded(writer.add(node.op_type, *inputs, **options), ends[to], to)
            elif weight and weight not in in_float:
                matrix, bias = graph.array(node.input[1]), node.input[2:]
                matrix = matrix if attributes(node).get("transB") else matrix.T
                product = writer.product(node.input[0], matrix, "" if bias else to)
                if bias:
                    writer.add("Add", product, *bias, to=to)
            elif node.op_type == "Add" and to in normed and graph.constants.keys().isdisjoint(node.input):
                # ONNX Runtime would fuse an Add with the norm, which on a CPU is slower.
                writer.add("Sum", *node.input, to=to)
            else:
                writer.nodes.append(node)
        writer.constants |= graph.constants
        model = writer.model(graph.model.graph.input, graph.model.graph.output, graph.model.opset_import)
        model.metadata_props.extend(graph.model.metadata_props)
        model.functions.extend(graph.model.functions)
        remove_unused_nodes(model)
        return model.SerializeToString()

    def _ends(self, ranges: Ranges) -> dict[str, Any]:
        """With no ranges at all, the file is only to be timed, and any will do."""
        gated = [name for name, readers in self.graph.readers.items() if readers == ["HardSwish"]]
        ends = dict(ranges) or defaultdict(lambda: (0.0, 1.0), dict.fromkeys(gated, (0.0, 1.0)))
        return ends | {name: with_knees(ends[name]) for name in gated if name in ends}

    def _convolution(
        self, writer: GraphWriter, node: Any, read: Callable[[str], str], ends: Any, is_final: bool
    ) -> tuple[list[str], dict[str, Any]]:
        """Write what a convolution reads, and return that with its attributes."""
        values, options = node.input[0], attributes(node)
        weight = (self._balanced if is_final else self.graph.array)(node.input[1])
        bias = self.graph.array(node.input[2]) if node.input[2:] else np.zeros(len(weight), np.float32)
        if values in self.graph.shapes and can_regroup(self.graph.shapes[values], options):
            weight, options = regrouped(weight, options)
            values = writer.rounded(writer.add("SpaceToDepth", values, blocksize=2), ends)
        else:
            values = read(values)
        return [values, *writer.parameters(weight, bias, ends)], options


def _module_path(node: str, weight: str) -> str:
    path = weight.removesuffix(".weight") if weight.endswith(".weight") else node.rpartition(":")[0] or node
    return path.removeprefix("model.")
