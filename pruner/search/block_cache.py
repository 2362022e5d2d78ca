"""Blocks' outputs, kept so that a trial runs only the blocks from its change onwards.

It serves models that cannot be split into segments, as those of transformers, which branch on their masks.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from torch import nn

from ..forward.inputs import cloned, tensors_in
from ..forward.intercepting import standing_in
from ..structure.branches import Structure

_ROOM = 2**29  # Bytes. Blocks that find no room run each time.


class BlockCache:
    def __init__(self, model: nn.Module, structure: Structure) -> None:
        graph, owners = structure.graph, {each.owner.path for each in structure.branches.values()}
        blocks = {
            path
            for path in owners
            if path and graph.calls[path] == 1 and not any(path.startswith(f"{each}.") for each in owners)
        }
        self.ends = {call.path: op.index for op in graph.ops for call in op.stack if call.path in blocks}
        self.outputs: dict[tuple[str, int], Any] = {}
        self.model, self.room = model, _ROOM

    def before(self, op: int, chunk: int) -> AbstractContextManager[None]:
        """Blocks that end before this operation give what they first gave for this chunk of the sample."""
        blocks = {path: self.model.get_submodule(path) for path, end in self.ends.items() if end < op}
        cached = {path: partial(self._output, (path, chunk), each.forward) for path, each in blocks.items()}
        return standing_in(self.model, cached)

    def _output(self, key: tuple[str, int], forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if key in self.outputs:
            return cloned(self.outputs[key])  # The next layer may work in place.
        output = forward(*args, **kwargs)
        self.room -= sum(each.nbytes for each in tensors_in(output))
        if self.room >= 0:
            self.outputs[key] = cloned(output)
        return output
