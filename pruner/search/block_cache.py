"""Blocks' outputs, kept so that a trial runs only the blocks from its change onwards.

It serves models that cannot be split into segments, as those of transformers, which branch on their masks.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import nn

from ..forward.inputs import cloned, tensors_in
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
        ends = {call.path: op.index for op in graph.ops for call in op.stack if call.path in blocks}
        self.ends = {model.get_submodule(path): end for path, end in ends.items()}
        self.outputs: dict[tuple[nn.Module, int], Any] = {}
        self.room = _ROOM

    @contextmanager
    def before(self, op: int, chunk: int) -> Iterator[None]:
        """Blocks that end before this operation give what they first gave for this chunk of the sample."""
        with ExitStack() as stack:
            for block in (each for each, end in self.ends.items() if end < op):
                own = vars(block)
                if "forward" in own:
                    stack.callback(own.update, forward=own["forward"])
                else:
                    stack.callback(own.pop, "forward")
                own["forward"] = partial(self._output, (block, chunk), block.forward)
            yield

    def _output(
        self, key: tuple[nn.Module, int], forward: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        if key in self.outputs:
            return cloned(self.outputs[key])  # The next layer may work in place.
        output = forward(*args, **kwargs)
        self.room -= sum(each.nbytes for each in tensors_in(output))
        if self.room >= 0:
            self.outputs[key] = cloned(output)
        return output
