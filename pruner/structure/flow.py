"""Following channels through a forward pass: which layers' outputs each tensor holds, and where."""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from .graph import Op
from .layers import Layer

NORMS = {"batch_norm", "group_norm", "instance_norm"}
_SLICINGS = {"__getitem__", "narrow"}


class Part(NamedTuple):
    source: str | Op  # The layer that wrote these channels, or where they came from if none did.
    width: int


Layout = tuple[Part, ...]  # Side by side. It has several parts after a concatenation.


class Flow:
    """Sources are tied, and can only lose the same channels, once an operation pairs their channels up."""

    def __init__(self, ops: Iterable[Op], layers: Mapping[Op, Layer]) -> None:
        self.layouts: dict[Op, Layout] = {}
        self.splits: set[Op] = set()  # They cut one source's channels into equal parts.
        self.tangles: set[Op] = set()  # They cut or pair up concatenated channels across their seams.
        self._ties: dict[str | Op, str | Op] = {}
        taken: dict[str, Layout] = {}  # By each weight, in its first use.
        for op in ops:
            given = [self.layouts.get(each, ()) for each in op.inputs]
            if op in layers or (op.name in NORMS and op.parameters):
                self._paired(op, [given[0], taken.setdefault(op.parameters[0], given[0])])
            self.layouts[op] = self._layout(op, given, layers.get(op))

    def root(self, source: str | Op) -> str | Op:
        """The same for all that are tied."""
        while source in self._ties:
            source = self._ties[source]
        return source

    def _layout(self, op: Op, given: list[Layout], layer: Layer | None) -> Layout:
        if op.name == "input":
            return (Part(op, 0),)
        if 0 in op.shape:  # What is left of a removed dense layer.
            return ()
        if layer and layer.groups == 1:
            # A single channel, such as a gate for each pixel, is spread over others and ties none.
            return (Part(op.module, layer.outputs),) if layer.outputs > 1 else ()
        if layer:
            return _scaled(given[0], layer.outputs)
        if op.is_concatenation and (axis := _channel_axis(op, given)):
            operands = zip(given, (each.shape[axis] for each in op.inputs), strict=True)
            return tuple(
                part for own, width in operands if width for part in _scaled(own or (Part(op, 0),), width)
            )
        layout = self._paired(op, given)
        if layout and (width := _width_of_a_piece(op, width_of(layout))):
            (self.splits if len(layout) == 1 else self.tangles).add(op)
            return _scaled(layout, width)
        return layout

    def _paired(self, op: Op, layouts: Sequence[Layout]) -> Layout:
        first, *others = [each for each in layouts if each] or [()]
        for other in others:
            if len(first) == len(other) == 1 or [*map(_width, first)] == [*map(_width, other)]:
                pairs = list(zip(first, other, strict=True))
            else:
                self.tangles.add(op)
                pairs = [(first[0], each) for each in (*first, *other)]
            for pair in pairs:
                if (kept := self.root(pair[0].source)) != (tied := self.root(pair[1].source)):
                    self._ties[tied] = kept
        return first


def _width(part: Part) -> int:
    return part.width


def width_of(layout: Layout) -> int:
    return sum(map(_width, layout))


def _scaled(layout: Layout, width: int) -> Layout:
    if len(layout) == 1:
        return (Part(layout[0].source, width),)
    return tuple(Part(source, max(1, own * width // width_of(layout))) for source, own in layout)


def _channel_axis(op: Op, given: list[Layout]) -> int | None:
    """That of a concatenation, unless it joins samples, positions or the halves of an attention head."""
    for axis in (1, -1) if len(op.shape) > 1 else ():
        widths = [each.shape[axis] for each in op.inputs]
        if sum(widths) == op.shape[axis] and any(map(int.__eq__, widths, map(width_of, given))):
            return axis
    return None


def _width_of_a_piece(op: Op, width: int) -> int | None:
    """If the operation takes only some of a tensor's `width` channels."""
    whole = op.inputs[0].shape if op.inputs else ()
    if not (op.splits or op.name in _SLICINGS) or len(whole) != len(op.shape) or len(whole) < 2:
        return None
    axis = 1 if whole[1] == width else -1
    return op.shape[axis] if op.shape[axis] < whole[axis] == width else None
