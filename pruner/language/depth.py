"""Removing a causal model's layers: whole, or their attention or MLP alone."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import cached_property
from typing import Any

from torch import Tensor, nn

from ..errors import InputError
from ..forward.intercepting import standing_in
from ..forward.modes import measuring
from ..forward.outputs import agree
from ..moves.move import Effect, Move, Trial, failures
from ..sources.modeling_pruned import Skipped
from ..structure.branches import Cost
from ..structure.graph import Op
from ..structure.layers import Layer
from ..structure.recording import UnrecordableError
from .building import rebuilt, skipping
from .head import states_of, trial_ids
from .layout import Layout, layout_of, matrix
from .notes import notes_of


class CausalMove(Move):
    @cached_property
    def layout(self) -> Layout:
        return layout_of(self.model, self.structure.graph)

    @cached_property
    def layers(self) -> dict[Op, Layer]:
        parts = (*self.layout.attentions.values(), *self.layout.mlps.values())
        ops = (*(op for part in parts for op in (*part.writers, part.reader)), self.layout.head)
        shapes = {op: matrix(self.model, op.module).shape for op in ops}
        return {op: Layer(inputs, outputs, (1,)) for op, (outputs, inputs) in shapes.items()}

    @contextmanager
    def tried(self, name: str, level: int) -> Iterator[Trial]:
        yield Trial(self.apply({name: self.change(name, level)}))


class Removal(CausalMove):
    """The only level is 0: nothing of the module is left."""

    interacts = True

    @property
    def lasting_loss(self) -> float:
        """The refit wins back about half. A trial of the other moves has had its own."""
        return 0.5

    def levels(self, name: str) -> list[int]:
        return [0]

    def full_level(self, name: str) -> int:
        return 1

    def effect(self, name: str, level: int) -> Effect:
        return dict.fromkeys(self._ops(name), 0.0)

    def saving(self, names: Sequence[str]) -> Cost:
        ops, sizes = [op for name in names for op in self._ops(name)], self.structure.graph.sizes
        return Cost(
            sum(op.macs for op in ops), sum(sizes[n] for n in {n for op in ops for n in op.parameters})
        )

    def layer_of(self, name: str) -> str:
        return next(each for each in self.layout.layers if f"{name}.".startswith(f"{each}."))

    @contextmanager
    def tried(self, name: str, level: int = 0) -> Iterator[Trial]:
        with self._silenced(name):
            yield Trial(self.model)

    def apply_checked(self, changes: Iterable[str]) -> nn.Module:
        try:
            return self._checked(list(changes))
        except UnrecordableError as error:
            raise InputError(f"This set of layers cannot be removed: {error}.") from error

    def _with_failures(self, reasons: dict[str, str | None]) -> dict[str, str | None]:
        """Every other one goes at once, so that the rest have to bear their new places."""
        names = [name for name, reason in reasons.items() if not reason]
        return reasons | failures(names[::2], self._checked) | failures(names[1::2], self._checked)

    def _checked(self, names: Sequence[str]) -> nn.Module:
        cut, ids = self.apply(dict.fromkeys(names, 0)), trial_ids(self.model)
        with ExitStack() as stack, measuring(self.model):
            for name in names:
                stack.enter_context(self._silenced(name))
            if not agree(states_of(cut, ids), states_of(self.model, ids)):
                raise UnrecordableError("the other layers compute something else once it is gone")
        return cut

    def _silenced(self, name: str) -> AbstractContextManager[None]:
        raise NotImplementedError

    def _ops(self, name: str) -> list[Op]:
        return [op for op in self.layout.layers[self.layer_of(name)] if any(c.path == name for c in op.stack)]


class Layers(Removal):
    def candidates(self) -> dict[str, str | None]:
        first, *others = self.layout.layers
        return self._with_failures({first: "one layer has to stay"} | dict.fromkeys(others))

    def apply(self, changes: Iterable[str]) -> nn.Module:
        if unknown := [name for name in changes if name not in self.layout.layers]:
            raise InputError(f"The model has no layer {unknown[0]}.")
        return rebuilt(self.model, without=list(changes))

    def _silenced(self, name: str) -> AbstractContextManager[None]:
        def passing(states: Tensor, *_args: Any, **_kwargs: Any) -> Any:
            return (states, None) if self.layout.gives_tuples else states

        return standing_in(self.model, {name: passing})


class Sublayers(Removal):
    """No stock architecture describes the result. The first layer stays whole, as llama.cpp needs."""

    def candidates(self) -> dict[str, str | None]:
        kinds = self.layout.attentions, self.layout.mlps
        parts = (kind[layer] for layer in list(self.layout.layers)[1:] for kind in kinds if layer in kind)
        return self._with_failures({part.module: None for part in parts if part.module})

    def apply(self, changes: Iterable[str]) -> nn.Module:
        present = [name for name in changes if name in self.structure.graph.calls]  # Its layer may have gone.
        return rebuilt(self.model, skipped=(*notes_of(self.model).skipped, *present))

    def _silenced(self, name: str) -> AbstractContextManager[None]:
        stand_in = Skipped(self.model.get_submodule(name), **skipping(self.model, [name])["skipped"][name])
        return standing_in(self.model, {name: stand_in.forward})
