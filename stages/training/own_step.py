"""Training on a user's own batches, where their loss calls the model and the teacher sees what it did."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from infoprune.forward.inputs import Inputs, call, example_of, first_tensor, tensors_in
from infoprune.forward.outputs import selected_output
from infoprune.forward.padding import mask_of, real_rows
from infoprune.forward.resizing import shares_seen
from infoprune.forward.whole import dense_inputs, receiving, whole
from infoprune.search.positions import at_positions
from infoprune.structure.branches import Structure
from infoprune.structure.graph import ancestors

from ..loaders.loader import Walk
from ..tasks.own import OwnTask, output_error
from ..workers.group import Workers
from ..workers.seeds import Draw
from .batches import Batches
from .distill import map_error
from .loop import Stream
from .step import Stepper

_OUTPUT = ""  # Among the places, the model itself.


@dataclass(frozen=True)
class LoaderBatches(Batches):
    """A step takes `size` of the loader's batches: one for each pass of each worker."""

    @property
    def per_epoch(self) -> int:
        return max(1, self.images // self.size)

    def passes(self, workers: int, accumulate: int) -> int:
        return self.size

    def stream(self, walk: Walk, workers: Workers) -> Stream:
        own = range(workers.rank, self.size, workers.count)

        def of(steps: range) -> Iterator[tuple[Any, None]]:
            step = steps.start
            while step < steps.stop:
                epoch, first = divmod(step, self.per_epoch)
                turns = range(first, min(self.per_epoch, first + steps.stop - step))
                positions = [turn * self.size + each for turn in turns for each in own]
                key = self.seed, Draw.LOADER, Draw.EPOCH, self.stage, epoch
                yield from ((batch, None) for batch in walk.epoch(key, positions))
                step += len(turns)

        return Stream(of, [1 / self.size] * len(own))


def last_layers(structure: Structure) -> list[str]:
    """The heads, whose outputs are the same in training and are not yet decoded. With none, the model."""
    graph, inside = structure.graph, {op for each in structure.branches.values() for op in each.ops}
    ends = [
        op
        for op in ancestors(graph.output, lambda op, _: bool(op.parameters))
        if op.parameters and op.from_input
    ]
    is_clear = all(op not in inside and op.stack[-1].output is op for op in ends)
    return sorted({op.module for op in ends}) if is_clear else [_OUTPUT]


class _Seen(NamedTuple):
    loss: Tensor
    inputs: list[Inputs]  # Of each pass that was made.
    outputs: dict[str, list[list[Tensor]]]  # By place, for each of its calls.


class OwnStepper(Stepper):
    task: OwnTask

    def __init__(self, structure: Structure, *others: Any) -> None:
        super().__init__(*others)
        self.heads = last_layers(structure)

    def _loss(self, inputs: Any, labels: None) -> Tensor:
        teacher, recipe = self.teacher, self.task.recipe
        with self._computing():
            own = _Seen(*self.parallel.wrapped(partial(self._student_pass, inputs)))
            if not teacher:
                return own.loss
            with torch.no_grad():
                wanted = teacher.logits(partial(self._teacher_pass, own.inputs))
        loss, heads = recipe.labels * own.loss, self.heads
        sees = shares_seen(self.parallel.model, first_tensor(own.inputs).shape[2:])
        for place, calls in wanted.items():
            masks = [mask_of(own.inputs[n * len(own.inputs) // len(calls)]) for n in range(len(calls))]
            # A model may give more or other outputs in training. Those have no match.
            pairs = [
                (mine.float(), other.float(), mask)
                for made, taught, mask in zip(own.outputs.get(place, ()), calls, masks, strict=False)
                for mine, other in zip(made, taught, strict=False)
            ]
            if place not in heads:
                errors = [map_error(real_rows(a, mask), real_rows(b, mask), sees) for a, b, mask in pairs]
                loss = loss + teacher.weights[place] * sum(errors) / max(1, len(errors))
                continue
            by_width = defaultdict(list)
            for a, b, mask in (each for each in pairs if each[0].shape == each[1].shape):
                rows = at_positions(a, mask), at_positions(b, mask)
                by_width[rows[0].shape[1]].append(rows)
            for group in by_width.values():
                error = output_error(*map(torch.cat, zip(*group, strict=True)))
                loss = loss + recipe.temperature**2 * error / len(heads) / len(by_width)
        return loss

    def _student_pass(self, batch: Any, model: nn.Module) -> tuple[Any, ...]:
        given, inputs = self.task.given, list[Inputs]()
        assert given.inputs
        loss, example = torch.zeros((), device=self.workers.device), example_of(self.task.taken)
        with self._watching(model) as outputs:
            if given.loss:
                (view := whole(model)).training = True  # A detector gives its losses only then.
                with receiving(model, example, inputs.append):
                    loss = self.task.loss(view, batch)
            if not inputs and (self.teacher or not given.loss):
                outputs.clear()
                inputs.append(dense_inputs(model, given.inputs(batch)))
                output = call(model, inputs[0])
                # A step that is timed without a teacher still needs its gradients.
                loss = loss + 0 * sum(each.sum() for each in tensors_in(output) if each.requires_grad)
        return loss, inputs, dict(outputs)

    def _teacher_pass(self, inputs: list[Inputs], model: nn.Module) -> dict[str, list[list[Tensor]]]:
        with self._watching(model) as outputs:
            for each in inputs:
                call(model, each)
        return dict(outputs)

    @contextmanager
    def _watching(self, model: nn.Module) -> Iterator[dict[str, list[list[Tensor]]]]:
        outputs = defaultdict(list)

        def keep(place: str, _module: nn.Module, _args: Any, output: Any) -> None:
            tensors = (
                tensors_in(selected_output(model, output)) if place == _OUTPUT else [first_tensor(output)]
            )
            outputs[place].append([each.clone() for each in tensors])  # The next layer may work in place.

        with ExitStack() as hooks:
            for place in {*self.teacher.places, *self.heads} if self.teacher else ():
                hooks.enter_context(model.get_submodule(place).register_forward_hook(partial(keep, place)))
            yield outputs
