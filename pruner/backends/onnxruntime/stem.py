"""A first convolution, rewritten to give the same sums in ONNX Runtime's fast integer kernel.

That kernel reads channels in fours, and a photo has three. With a stride of 2, each 2×2 block of pixels
can count as one pixel with four times the channels.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import helper, numpy_helper


def can_regroup(shape: Sequence[int], strides: Sequence[int], groups: int) -> bool:
    """`shape` is the input's, with 0 for a size that may vary."""
    even = all(side and side % 2 == 0 for side in shape[2:])
    return list(strides) == [2, 2] and groups == 1 and shape[1] % 4 != 0 and even


def regrouped(weight: np.ndarray, pads: Sequence[int]) -> tuple[np.ndarray, list[int]]:
    """The weight and the pads, for blocks of pixels and a stride of 1."""
    sides, before, after = np.array(weight.shape[2:]), np.array(pads[:2]), np.array(pads[2:])
    # Zeros around the kernel make it start and end with a block.
    first = before % 2
    blocks, blocks_before = (sides + first + 1) // 2, (before + first) // 2
    weight = np.pad(weight, [(0, 0), (0, 0), *zip(first, 2 * blocks - sides - first, strict=True)])
    weight = weight.reshape(*weight.shape[:2], blocks[0], 2, blocks[1], 2).transpose(0, 3, 5, 1, 2, 4)
    blocks_after = (before + after - sides) // 2 + blocks - blocks_before
    return weight.reshape(len(weight), -1, *blocks), [*blocks_before.tolist(), *blocks_after.tolist()]


def regroup(graph: Any, node: Any, shape: Sequence[int]) -> None:
    """Rewrite this convolution in place, if its form allows."""
    given = {each.name: helper.get_attribute_value(each) for each in node.attribute}
    is_plain = max(given.get("dilations", [1])) == 1 and given.get("auto_pad", b"NOTSET") == b"NOTSET"
    is_shared = sum(node.input[1] in each.input for each in graph.node) > 1
    if is_shared or not is_plain or not can_regroup(shape, given.get("strides", ()), given.get("group", 1)):
        return
    stored = next(each for each in graph.initializer if each.name == node.input[1])
    weight, pads = regrouped(numpy_helper.to_array(stored), given.get("pads", [0] * 4))
    stored.CopyFrom(numpy_helper.from_array(weight, stored.name))
    blocks = helper.make_node("SpaceToDepth", node.input[:1], [f"{node.name}_blocks"], blocksize=2)
    node.input[0] = blocks.output[0]
    del node.attribute[:]
    node.attribute.append(helper.make_attribute("pads", pads))
    graph.node.insert(list(graph.node).index(node), blocks)
