"""From a float ONNX file to an int8 one, with ONNX Runtime's quantiser.

Convolutions get fixed ranges, so that one passes integers to the next. Matrix products find theirs in
each pass, which suits a transformer's outliers. Weights have 7 bits: with more, the sum of two products
can overflow the 16 bits that x86 without VNNI holds it in.
"""

import tempfile
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from functools import cached_property
from itertools import permutations
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper
from onnxruntime import GraphOptimizationLevel
from onnxruntime.quantization import CalibrationDataReader, QuantType, quantize_dynamic, quantize_static

from ...forward.inputs import Inputs
from ...quantise.rounding import balanced
from ..backend import Ranges
from ..torch.pt2 import exporting
from .ranges import calibrate
from .session import session_of
from .stem import regroup

_BETWEEN = {"Add", "Mul", "Relu", "Clip", "Sigmoid", "MaxPool", "AveragePool", "Concat"}  # With int8 kernels.
_PASSING = {"HardSwish", "HardSigmoid", "Gelu", "LeakyRelu", "PRelu", "BatchNormalization", "ReduceMean"}
_PASSING |= {"Slice", "Split", "Pad"}
_INTEGER_KERNELS = {"QLinearConv", "DynamicQuantizeMatMul", "MatMulIntegerToFloat", "MatMulInteger"}
_ANY_LENGTH = 8
_WEIGHTS = {"per_channel": True, "reduce_range": True, "weight_type": QuantType.QInt8}


class OnnxQuantiser:
    def __init__(self, content: bytes) -> None:
        self.model = onnx.load_from_string(content)
        graph = self.model.graph
        self.constants = {each.name for each in graph.initializer}
        weighted = [
            node
            for node in graph.node
            if node.op_type in ("Conv", "MatMul", "Gemm") and node.input[1] in self.constants
        ]
        # A last layer that writes the answer stays float. One that a norm follows is part of a block.
        ending = next(
            (each for each in reversed(graph.node) if each in weighted[-1:] or _is_norm(each)), None
        )
        inner = weighted if ending is not None and _is_norm(ending) else weighted[:-1]
        self.layers = {node.name: _title(node) for node in inner}
        self.convolutions = {node.name for node in inner if node.op_type == "Conv"}

    def calibrate(self, batches: Sequence[Inputs], gathered: Callable[[np.ndarray], np.ndarray]) -> Ranges:
        return calibrate(self, batches, gathered)

    @staticmethod
    def integer_layers(content: bytes) -> int:
        """A layer that ONNX Runtime does not fuse is slower than in float."""
        with tempfile.TemporaryDirectory() as folder:
            path, level = str(Path(folder, "fused.onnx")), GraphOptimizationLevel.ORT_ENABLE_EXTENDED
            session_of(content, 1, optimized_model_filepath=path, graph_optimization_level=level)
            return sum(node.op_type in _INTEGER_KERNELS for node in onnx.load(path).graph.node)

    def tensors(self) -> dict[str, set[str]]:
        """Those that may need a range, each with the operators that read it."""
        nodes, static = self.model.graph.node, self._static(())
        names = [name for node in nodes if node.name in static for name in (*node.input, *node.output)]
        readers: dict[str, set[str]] = {name: set() for name in names if name and name not in self.constants}
        for node in nodes:
            for name in readers.keys() & node.input:
                readers[name].add(node.op_type)
        return readers

    def rectified_terms(self) -> dict[str, str]:
        """Each tensor that only goes into a sum that only a ReLU reads, with the sum's other term."""
        nodes, readers = self.model.graph.node, self.tensors()
        uses = Counter(name for node in nodes for name in node.input)
        sums = [node for node in nodes if node.op_type == "Add" and readers.get(node.output[0]) == {"Relu"}]
        pairs = (pair for node in sums for pair in permutations(node.input))
        return {term: other for term, other in pairs if uses[term] == 1 and {term, other} <= readers.keys()}

    def layer_ranges(self, ranges: Ranges, in_float: Collection[str]) -> dict[str, tuple[Any, Any]]:
        """As `FakeQuantize` takes them. A layer that is fused with its ReLU has no output range."""
        readers, found = self.tensors(), {}
        for node in self.model.graph.node:
            if node.name in self.layers and node.name not in in_float:
                fixed = node.name in self.convolutions
                own = fixed and not readers[node.output[0]] <= {"Relu", "Clip"}
                found[self.layers[node.name]] = (
                    ranges.get(node.input[0]) if fixed else None,
                    ranges[node.output[0]] if own else None,
                )
        return found

    def showing(self, tensors: Collection[str]) -> bytes:
        """The float model, with these tensors as further outputs."""
        model = self._copy()
        model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in tensors)
        return model.SerializeToString()

    @exporting("int8")
    def quantised(self, ranges: Ranges, in_float: Collection[str] = ()) -> bytes:
        """`in_float` names layers to leave as they are. Without `ranges`, the file serves only for timing."""
        model, static = self._copy(), self._static(in_float)
        products = [name for name in self.layers if name not in self.convolutions and name not in in_float]
        weights = {node.input[1] for node in model.graph.node if node.name in self.convolutions & set(static)}
        for tensor in (each for each in model.graph.initializer if ranges and each.name in weights):
            tensor.CopyFrom(self._rounded[tensor.name])
        fixed = self._with_fast_stems(model.graph, static, ranges)
        _keep_sums_from_norms(model.graph, static)
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "model.onnx")
            onnx.save(model, path)
            if static:
                quantize_static(
                    path,
                    path,
                    _Noise(model.graph.input),
                    op_types_to_quantize=["Conv", *sorted(_BETWEEN)],
                    nodes_to_quantize=static,
                    activation_type=QuantType.QUInt8,
                    extra_options={"TensorQuantOverrides": fixed},
                    **_WEIGHTS,
                )
            if products:
                # The quantiser first turns each Gemm into a MatMul, and renames it.
                names = [*products, *(f"{name}_MatMul" for name in products)]
                quantize_dynamic(path, path, ["MatMul"], nodes_to_quantize=names, **_WEIGHTS)
            return path.read_bytes()

    def _with_fast_stems(self, graph: Any, static: Collection[str], ranges: Ranges) -> dict[str, Any]:
        """Regroups the layers that read pixels, and gives the ranges as the quantiser takes them."""
        described = *self.model.graph.input, *self.model.graph.value_info
        shapes = {
            each.name: [axis.dim_value for axis in each.type.tensor_type.shape.dim] for each in described
        }
        ranges = dict(ranges)
        for node in [each for each in graph.node if each.op_type == "Conv" and each.name in static]:
            if shapes.get(read := node.input[0]):
                regroup(graph, node, shapes[read])
            if read in ranges:
                ranges[node.input[0]] = ranges[read]
        return {
            name: [{"rmin": np.float32(low), "rmax": np.float32(high)}]
            for name, (low, high) in ranges.items()
        }

    @cached_property
    def _rounded(self) -> dict[str, Any]:
        """The convolutions' weights on the quantiser's grid, where its own rounding leaves them alone."""
        names = {node.input[1] for node in self.model.graph.node if node.name in self.convolutions}
        return {
            each.name: numpy_helper.from_array(balanced(numpy_helper.to_array(each)), each.name)
            for each in self.model.graph.initializer
            if each.name in names
        }

    def _static(self, in_float: Collection[str]) -> list[str]:
        """The convolutions, and what only joins or squashes their outputs. Other streams stay in float."""
        maps: set[str] = set()
        names = []
        for node in self.model.graph.node:
            computed = [name for name in node.input if name and name not in self.constants]
            follows = bool(computed) and maps.issuperset(computed)
            plain = node.op_type == "Clip" or len(computed) == len(node.input)
            if node.name in self.convolutions.difference(in_float) or (
                follows and plain and node.op_type in _BETWEEN
            ):
                names.append(node.name)
                maps.update(node.output)
            elif follows and node.op_type in _PASSING:
                maps.update(node.output)
        return names

    def _copy(self) -> Any:
        model = onnx.ModelProto()
        model.CopyFrom(self.model)
        del model.graph.value_info[:]  # The quantiser transposes weights, and trips over their old shapes.
        return model


def _keep_sums_from_norms(graph: Any, static: Collection[str]) -> None:
    """ONNX Runtime fuses an Add into the norm after it, which on a CPU is slower. It leaves a Sum alone."""
    normed = {node.input[0] for node in graph.node if _is_norm(node)}
    constants = {each.name for each in graph.initializer}
    for node in graph.node:
        is_residual = node.op_type == "Add" and constants.isdisjoint(node.input)
        if is_residual and node.output[0] in normed and node.name not in static:
            node.op_type = "Sum"


def _is_norm(node: Any) -> bool:
    return node.op_type == "LayerNormalization"


def _title(node: Any) -> str:
    """The path of the module that a node came from."""
    if node.input[1].endswith(".weight"):
        return node.input[1].removeprefix("model.").removesuffix(".weight")
    scopes = {each.key: each.value for each in node.metadata_props}.get("pkg.torch.onnx.name_scopes", "")
    paths = [each for each in scopes.split("'")[1::2] if each.startswith("model.")]
    return paths[-1].removeprefix("model.") if paths else node.name


class _Noise(CalibrationDataReader):
    """The quantiser insists on calibrating, also where every range is given."""

    def __init__(self, described: Any) -> None:
        self.left = [{each.name: _noise(each.type.tensor_type) for each in described}]

    def get_next(self) -> dict[str, np.ndarray] | None:
        return self.left.pop() if self.left else None


def _noise(described: Any) -> np.ndarray:
    shape = [1, *(axis.dim_value or _ANY_LENGTH for axis in described.shape.dim[1:])]
    kind = onnx.helper.tensor_dtype_to_np_dtype(described.elem_type)
    if kind.kind != "f":
        return np.zeros(shape, kind)
    return np.random.default_rng(0).standard_normal(shape, np.float32).astype(kind)
