"""Smaller images: the whole view with fewer pixels, or its middle with the pixels that it has."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cached_property, partial

import torch
from torch import Tensor, nn

from ..forward.copying import copied
from ..forward.inputs import first_tensor, free_axes, tensors_in, varied_pair
from ..forward.modes import measuring
from ..forward.outputs import output_for
from ..forward.resizing import WHOLE, as_taken, middle, resized, set_input_size
from ..forward.whole import dense_part
from ..structure.graph import Op, ancestors, record_graph
from ..structure.layers import Layer, by_module, find_layers
from ..structure.recording import UnrecordableError
from ..structure.surgery import mark_as_cut
from .move import Effect, Move, Trial, Work, failures

SMALLEST_PHOTO = 64  # An image with a shorter side is a thumbnail.
_SMALLEST_SHARE = 0.5  # Of the side.
_SIZE_SETTINGS = ("image_size", "img_size")  # Models check their input against these.
_SMALLEST_PATCH = 7


class Size(Move):
    """Shrinks the whole view. A level is the height. A plan holds the height and the width."""

    changes_weights = False
    rivalry = "resolution"
    place, trims = "input", False

    @classmethod
    def work(cls, units: int, layers: Sequence[Layer]) -> Work:
        return Work(5)

    @property
    def lasting_loss(self) -> float:
        """In a photo, things mostly just look different, which is soon learnt. A thumbnail loses content."""
        return 0.75 if min(self.size) >= SMALLEST_PHOTO else 2.0

    @cached_property
    def size(self) -> tuple[int, int]:
        height, width = first_tensor(self.example).shape[-2:]
        return height, width

    @cached_property
    def _stride(self) -> int:
        """Of the first layer."""
        return max(next((layer.stride for layer in self.layers.values()), ()), default=1)

    @cached_property
    def _step(self) -> int:
        """Whole patches; else about an eighth of the side, in a power of two that the strides divide."""
        if self._stride >= _SMALLEST_PATCH:
            return self._stride
        return max(2, 2 ** int(math.log2(max(1, min(self.size) / 8))))

    @cached_property
    def _heights(self) -> dict[int, str | None]:
        """Each smaller height, with the reason why the model cannot take it, or None."""
        below = range((self.size[0] - 1) // self._step * self._step, 0, -self._step)
        heights = [height for height in below if height >= _SMALLEST_SHARE * self.size[0]]
        return {each: failures([self.place], partial(self._check, each)).get(self.place) for each in heights}

    def candidates(self) -> dict[str, str | None]:
        if [each.ndim for each in tensors_in(self.example)] != [4]:
            return {self.place: "it is no single image"}
        if free_axes(self.model) or dense_part(self.model):
            return {self.place: "its size is up to your own code"}
        reason = None if self.levels(self.place) else next(iter(self._heights.values()), "it is too small")
        return {self.place: reason}

    def levels(self, name: str) -> list[int]:
        return [height for height, reason in self._heights.items() if not reason]

    def change(self, name: str, level: int) -> list[int]:
        steps = max(1, round(self.size[1] * level / self.size[0] / self._step))
        return [level, min(self.size[1], self._step * steps)]

    def full_level(self, name: str) -> int:
        return self.size[0]

    def effect(self, name: str, level: int) -> Effect:
        height, width = self.change(self.place, level)
        model, ops = self.apply({self.place: [height, width]}), self.structure.graph.ops
        graph = record_graph(model, as_taken(model, self.example))
        smaller, calls = find_layers(model, graph), by_module(self.layers)
        effect: Effect = dict.fromkeys(ops, height * width / math.prod(self.size))
        for path, later in by_module(smaller).items():
            effect |= {op: (smaller[each],) for op, each in zip(calls.get(path, ()), later, strict=False)}
        return effect

    def touched(self, name: str) -> list[Op]:
        return self.structure.graph.ops

    @contextmanager
    def tried(self, name: str, level: int) -> Iterator[Trial]:
        yield Trial(self.apply({name: self.change(name, level)}))

    def apply(self, changes: Mapping[str, Sequence[int]]) -> nn.Module:
        (height, width), model, trims = changes[self.place], copied(self.model), self.trims
        for name, grid in self._position_tables().items():
            table = model.get_parameter(name)
            wanted = grid[0] * height // self.size[0], grid[1] * width // self.size[1]
            table.data = _smaller_table(table.detach(), grid, wanted, trims)
        for module in model.modules():
            for name in _SIZE_SETTINGS:
                value = vars(module).get(name)
                if isinstance(value, (tuple, list)) and tuple(value) == self.size:
                    setattr(module, name, (height, width))
                elif type(value) is int and (value, value) == self.size:
                    setattr(module, name, height)
        shares = (height / self.size[0], width / self.size[1]) if trims else WHOLE
        set_input_size(model, (height, width), shares)
        mark_as_cut(model, self.structure.branches.values())
        return model

    def _position_tables(self) -> dict[str, tuple[int, int]]:
        """The parameters that are added to the patches and have a row for each, with the patches' grid."""
        patches = next((layer.extent for layer in self.layers.values() if len(layer.kernel) == 2), None)
        if patches is None:
            return {}
        sums = [
            op for op in self.structure.graph.ops if op.from_input and op.name.strip("_") in ("add", "iadd")
        ]
        constants = (
            each for op in sums for part in op.inputs if not part.from_input for each in ancestors(part)
        )
        # A model that resamples its table by itself is left to do so.
        names = {name for op in (*sums, *constants) for name in op.parameters}
        names -= {
            name
            for op in self.structure.graph.ops
            if op.name == "interpolate" and not op.from_input
            for each in ancestors(op)
            for name in each.parameters
        }
        grid = patches[0], patches[1]
        return {
            name: grid
            for name in sorted(names)
            if _extra_tokens(self.model.get_parameter(name), grid) is not None
        }

    def _check(self, height: int, _names: Sequence[str]) -> None:
        model, pair = self.apply({self.place: self.change(self.place, height)}), varied_pair(self.example)
        with measuring(model):
            if output_for(model, pair).shape != (2, *self.structure.graph.output.shape[1:]):
                raise UnrecordableError("the shape of the model's output follows that of its input")


class Margins(Size):
    """Keeps the middle at its own resolution, so the model no longer sees the rest."""

    place, trims = "margins", True


def _extra_tokens(table: Tensor, grid: tuple[int, int]) -> int | None:
    """How many rows come before the patches', such as a class token's; None if it is no such table."""
    extra = table.shape[-2] - math.prod(grid) if table.ndim in (2, 3) else -1
    return extra if 0 <= extra <= 8 else None


def _smaller_table(table: Tensor, grid: tuple[int, int], wanted: tuple[int, int], trims: bool) -> Tensor:
    rows = table.reshape(-1, *table.shape[-2:])
    extra, patches = rows.tensor_split([rows.shape[1] - math.prod(grid)], 1)
    patches = patches.mT.unflatten(2, grid)
    patches = (
        middle(patches, (wanted[0] / grid[0], wanted[1] / grid[1])) if trims else resized(patches, wanted)
    )
    return torch.cat([extra, patches.flatten(2).mT], 1).reshape(*table.shape[:-2], -1, table.shape[-1])
