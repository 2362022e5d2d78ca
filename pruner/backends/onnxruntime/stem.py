"""A first convolution, rewritten to give the same sums in ONNX Runtime's fast integer kernel.

That kernel reads channels in fours, and a photo has three. With a stride of 2, each 2×2 block of pixels
can count as one pixel with four times the channels.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np


def can_regroup(shape: Sequence[int], options: dict[str, Any]) -> bool:
    """`shape` is the input's, with 0 for a size that may vary. `options` are the node's attributes."""
    is_plain = max(options.get("dilations", [1])) == 1 and options.get("auto_pad", b"NOTSET") == b"NOTSET"
    is_dense = list(options.get("strides", ())) == [2, 2] and options.get("group", 1) == 1
    is_even = len(shape) == 4 and all(side and side % 2 == 0 for side in shape[2:])
    return is_plain and is_dense and is_even and shape[1] % 4 != 0


def regrouped(weight: np.ndarray, options: dict[str, Any]) -> tuple[np.ndarray, dict[str, Any]]:
    """Give the weight and the attributes for blocks of pixels, as `SpaceToDepth` makes them."""
    sides, (before, after) = np.array(weight.shape[2:]), np.reshape(options.get("pads", [0] * 4), (2, 2))
    # Zeros around the kernel make it start and end with a block.
    first = before % 2
    blocks, blocks_before = (sides + first + 1) // 2, (before + first) // 2
    weight = np.pad(weight, [(0, 0), (0, 0), *zip(first, 2 * blocks - sides - first, strict=True)])
    weight = weight.reshape(*weight.shape[:2], blocks[0], 2, blocks[1], 2).transpose(0, 3, 5, 1, 2, 4)
    blocks_after = (before + after - sides) // 2 + blocks - blocks_before
    pads = [*blocks_before.tolist(), *blocks_after.tolist()]
    return weight.reshape(len(weight), -1, *blocks), {"pads": pads}
