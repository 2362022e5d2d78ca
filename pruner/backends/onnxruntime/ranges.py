"""The range of each activation: the one whose 256 levels leave the least error."""

import copy
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import onnx
import torch

from ...forward.inputs import Inputs, chunks
from ...forward.padding import Padded
from ...quantise.rounding import KNEE
from ..backend import Ranges
from .float_graph import FloatGraph
from .session import arrays_of, session_of

_BINS = 1024
_LEVELS = 255
_SHARES = np.geomspace(0.04, 1, 40)  # Of each extreme, tried as the end of the range.
# Of the error. Rare spikes can rule its square, and leave few levels for all else, as in MobileNetV3.
_POWERS = (2.0, 1.5, 1.0)
# Below these values an activation is flat, so levels spent there are wasted. The second is SiLU.
_FLAT_BELOW = {("HardSwish",): -KNEE, ("Mul", "Sigmoid"): -8.0, ("Gelu",): -4.0, ("HardSigmoid",): -KNEE}


def calibrate(
    graph: FloatGraph, batches: Sequence[Inputs], gathered: Callable[[np.ndarray], np.ndarray]
) -> list[Ranges]:
    """Find sets of fixed ranges, each tighter than the last.

    `gathered` stacks every worker's exact counts, so all get the same.
    """
    touched = {name for node in graph.static().values() for name in (*node.input, *node.output) if name}
    if not (names := sorted(touched - graph.constants.keys())):
        return [{}]
    model = copy.deepcopy(graph.model)
    inner = sorted(set(names) - {each.name for each in model.graph.input})
    del model.graph.output[:]
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in inner)
    session = session_of(model.SerializeToString(), torch.get_num_threads())
    floors = {name: _FLAT_BELOW.get(tuple(sorted({*graph.readers[name]})), -np.inf) for name in names}
    beside = graph.rectified_terms()
    # Texts go one at a time, since padding must not count.
    batches = [part for each in batches for part in (chunks(each, 1) if isinstance(each, Padded) else [each])]

    def clipped(name: str, found: dict[str, np.ndarray]) -> np.ndarray:
        """A term that has taken its sum below zero could as well be clipped there."""
        if name in beside and found[name].shape == found[beside[name]].shape:
            return np.maximum(found[name], -found[beside[name]].clip(min=0))
        return found[name].clip(min=floors[name])

    def activations() -> Iterator[tuple[int, Any]]:
        for batch in batches:
            found = arrays_of(batch)
            found |= zip(inner, session.run(inner, found), strict=True)
            yield from enumerate(clipped(name, found) for name in names)

    extremes = np.zeros((len(names), 2))  # Zero must be a level, for padding.
    for index, values in activations():
        extremes[index] = np.maximum(extremes[index], (-values.min(), values.max()))
    ends = gathered(extremes).max(0).clip(min=(0, 1e-6)) * (-1, 1)
    counts = np.zeros((len(names), _BINS))
    for index, values in activations():
        counts[index] += torch.histc(torch.from_numpy(values), _BINS, *ends[index]).numpy()
    histograms = list(zip(names, gathered(counts).sum(0), ends, strict=True))
    return [
        {name: best_range(each, low, high, power) for name, each, (low, high) in histograms}
        for power in _POWERS
    ]


def best_range(counts: np.ndarray, lowest: float, highest: float, power: float = 2) -> tuple[float, float]:
    """The range with the least error to this power, for a histogram from `lowest` to `highest`."""
    values = lowest + (np.arange(len(counts)) + 0.5) * (highest - lowest) / len(counts)
    lows, highs = lowest * _SHARES, highest * _SHARES
    below = (lows[:, None] - values).clip(min=0) ** power @ counts
    above = (values - highs[:, None]).clip(min=0) ** power @ counts
    rounding = counts.sum() * ((highs - lows[:, None]) / _LEVELS / 2) ** power / (power + 1)
    low, high = np.unravel_index((below[:, None] + above + rounding).argmin(), rounding.shape)
    return float(lows[low]), float(highs[high])
