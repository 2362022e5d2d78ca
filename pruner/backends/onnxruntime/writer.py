"""Writing a graph whose layers run in ONNX Runtime's integer kernels."""

import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from ...quantise.rounding import KNEE, ROW_LEVELS, Range, grid, weight_steps

_DOMAIN = "com.microsoft"
_LARGEST_BIAS = 2**30


class GraphWriter:
    """Collects nodes and constants. Methods return the names of the tensors that they add."""

    def __init__(self) -> None:
        self.nodes: list[Any] = []
        self.constants: dict[str, Any] = {}
        self.prefix = "int8"  # Of the names that it makes up.
        self._levels: dict[str, str] = {}  # The integers behind each rounded tensor.
        self._rows: dict[str, tuple[str, str]] = {}

    def add(self, operator: str, *inputs: Any, to: str = "", **attributes: Any) -> str:
        """Append a node that writes `to`. An input is a tensor's name, or the value of a constant."""
        name = f"{self.prefix}:{operator}{len(self.nodes)}"
        names = [each if isinstance(each, str) else self._constant(np.asarray(each)) for each in inputs]
        self.nodes.append(helper.make_node(operator, names, [to or name], name, **attributes))
        return to or name

    def rounded(self, values: str, ends: Range, to: str = "") -> str:
        """Round to a fixed range. ONNX Runtime runs a node between two such roundings in integers."""
        step, zero = grid(ends)
        scale = np.float32(step), np.uint8(zero)
        levels = self.add("QuantizeLinear", values, *scale)
        self._levels[name := self.add("DequantizeLinear", levels, *scale, to=to)] = levels
        return name

    def gate(self, values: str, ends: Range) -> str:
        """The hard sigmoid of rounded values whose range `has_knees`: their own levels, up to the second."""
        step, zero = grid(ends)
        levels = self.add("Clip", self._levels[values], np.uint8(0), np.uint8(min(255, 2 * zero)))
        return self.add("DequantizeLinear", levels, np.float32(step / (2 * KNEE)), np.uint8(0))

    def parameters(self, weight: np.ndarray, bias: np.ndarray, ends: Range) -> list[str]:
        """Store a convolution's weight and bias as integers, for an input with this range."""
        step = grid(ends)[0]
        # In a channel with next to no weights, the bias would overflow.
        steps = np.maximum(weight_steps(weight), np.abs(bias) / np.float32(step * _LARGEST_BIAS))
        weights, zeros = (weight.T / steps).T.round().astype(np.int8), np.zeros(len(steps), np.int8)
        biases = (bias / steps / step).round().astype(np.int32)
        stored = (weights, steps, zeros), (biases, steps * step)
        return [self.add("DequantizeLinear", *each, axis=0) for each in stored]

    def product(self, values: str, weight: np.ndarray, to: str = "") -> str:
        """Multiply by a linear layer's weight in int8.

        Each row of `values` is scaled by its own largest value, so no token or sample affects another.
        A row of zeros gives arbitrary integers, which its scale of zero then cancels.
        """
        steps, zero = weight_steps(weight), np.uint8(ROW_LEVELS + 1)
        if values not in self._rows:
            largest = self.add("ReduceMax", self.add("Abs", values), np.array([-1], np.int64))
            scaled = self.add("Mul", values, self.add("Reciprocal", largest))  # Quicker than Div.
            self._rows[values] = self.add("QuantizeLinear", scaled, np.float32(1 / ROW_LEVELS), zero), largest
        rows, largest = self._rows[values]
        # The kernel also takes a bias, but would add it before it applies the rows' scales.
        inputs = rows, (weight.T / steps).round().astype(np.int8), largest, steps / ROW_LEVELS, zero
        return self.add("MatMulIntegerToFloat", *inputs, to=to, domain=_DOMAIN)

    def model(self, inputs: Sequence[Any], outputs: Sequence[Any], opsets: Sequence[Any]) -> onnx.ModelProto:
        graph = helper.make_graph(self.nodes, "main", inputs, outputs, list(self.constants.values()))
        opsets = [*opsets, helper.make_opsetid(_DOMAIN, 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)

    def _constant(self, value: np.ndarray) -> str:
        """Named by its content, so that a weight is stored once however often it is used."""
        tensor = numpy_helper.from_array(value)
        tensor.name = f"{self.prefix}:{hashlib.sha256(tensor.SerializeToString()).hexdigest()[:16]}"
        return self.constants.setdefault(tensor.name, tensor).name
