"""What each operation of a model costs: counted, or from timed layers."""

import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from ..structure.graph import Graph, Op
from ..structure.layers import Layer

_LEAST_BESIDE_LAYERS = 0.1  # The share of a model's time that goes to all but its layers.
_MACS_PER_VALUE = 32  # About as slow as passing once over a value.


class Costs(NamedTuple):
    whole: float  # In milliseconds, MACs or parameters.
    of_ops: np.ndarray  # As shares of the whole.
    of_layer: Callable[[Layer], float]  # On any scale.
    counts_weights: bool = False


def counted_costs(graph: Graph, kind: str) -> Costs:
    """In `macs` or `params`."""
    params = [sum(graph.sizes[name] / graph.uses[name] for name in op.parameters) for op in graph.ops]
    counts, whole = (
        np.array([op.macs for op in graph.ops] if kind == "macs" else params),
        getattr(graph, kind),
    )
    return Costs(whole, counts / max(1, whole), lambda layer: getattr(layer, kind), kind == "params")


def timed_costs(
    graph: Graph, layers: Mapping[Op, Layer], ms: Mapping[Layer, float], whole_ms: float
) -> Costs:
    """The time that the layers leave unexplained is spread over the other operations by their size."""
    own = np.array([ms[layers[op]] if op in layers else 0.0 for op in graph.ops])
    sizes = np.array([math.prod(op.shape) + op.macs / _MACS_PER_VALUE for op in graph.ops])
    sizes *= [op.from_input and op not in layers for op in graph.ops]
    beside = max(whole_ms - own.sum(), _LEAST_BESIDE_LAYERS * own.sum())
    costs = own + beside * sizes / sizes.sum()
    return Costs(whole_ms, costs / costs.sum(), lambda layer: max(ms[layer], 1e-4))
