"""A model as a sequence of steps, so that a forward pass can be paused, forked and resumed."""

from collections import Counter
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import raise_if_out_of_memory
from ..forward.inputs import Inputs, arguments, in_layout, rows, varied_pair
from ..forward.modes import measuring
from ..forward.outputs import Outputs, agree, joined, output_for, selected_output
from .branches import Branch, Structure
from .program import (
    ARGS,
    KWARGS,
    MODULE,
    Child,
    Guard,
    Program,
    Ref,
    Step,
    Values,
    fill,
    map_nested,
    slots_in,
)
from .recording import record_program


@dataclass
class Segments:
    model: nn.Module
    program: Program
    branches: list[list[Branch]]  # Those that each step runs.
    spent: list[set[int]]  # The slots that nothing needs after each step.

    def __len__(self) -> int:
        return len(self.program.steps)

    def start(self, inputs: Inputs, layout: torch.memory_format = torch.preserve_format) -> Values:
        args, kwargs = arguments(in_layout(inputs, layout))
        return {MODULE: self.model, ARGS: args, KWARGS: kwargs}

    def step_of(self, module: str) -> int:
        """The first step that runs this module; 0 if that is not known."""
        paths = (
            step.function.path if isinstance(step.function, Child) else None for step in self.program.steps
        )
        return next((index for index, path in enumerate(paths) if f"{module}.".startswith(f"{path}.")), 0)

    def advance(self, state: Values, index: int) -> None:
        self.program.steps[index].run(state)
        for slot in self.spent[index]:
            del state[slot]

    def finish(self, state: Values, index: int) -> Tensor | Outputs:
        """The output, from running steps `index` onwards on a copy of `state`."""
        state = map_nested(lambda leaf: leaf.clone() if isinstance(leaf, Tensor) else leaf, state)
        for later in range(index, len(self)):
            self.advance(state, later)
        return selected_output(self.model, fill(self.program.output, state))


def split_into_segments(model: nn.Module, structure: Structure, example: Inputs) -> Segments:
    """One step per block where the model's outer code can be replayed; else the model as one step."""
    branches = list(structure.branches.values())
    owners = {branch.owner.path for branch in branches}
    outer = {level.path for each in branches for level in each.features.stack if _contains(level.path, each)}
    outer = {path for path in outer if not any(f"{path}.".startswith(f"{owner}.") for owner in owners)}
    if "" not in owners:
        with measuring(model):
            try:
                program = record_program(model, arguments(rows(example, 0, 1)), outer)
                # Guards on the batch size would only rule out what the comparison below can allow.
                program.steps = [step for step in program.steps if not isinstance(step.function, Guard)]
                segments = _segments(model, program.without_unused_steps(), branches)
                pair = varied_pair(example)
                found = Counter(branch for step in segments.branches for branch in step)
                if found == Counter(branches) and agree(
                    joined(segments.finish(segments.start(pair), 0)), output_for(model, pair)
                ):
                    return segments
            except Exception as error:  # Splitting only saves time, so a model that resists it runs whole.
                raise_if_out_of_memory(error)
    whole = Step(KWARGS + 1, _whole, (Ref(MODULE), Ref(ARGS), Ref(KWARGS)))
    return _segments(model, Program([whole], Ref(whole.slot)), branches)


def _whole(model: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return model(*args, **kwargs)


def _contains(path: str, branch: Branch) -> bool:
    return not path or f"{branch.owner.path}.".startswith(f"{path}.")


def _segments(model: nn.Module, program: Program, branches: list[Branch]) -> Segments:
    inside = [
        [
            each
            for each in branches
            if step.function is _whole
            or (isinstance(step.function, Child) and _contains(step.function.path, each))
        ]
        for step in program.steps
    ]
    needed, spent = slots_in(program.output), []
    for step in reversed(program.steps):
        spent.append(step.needs - needed)
        needed |= step.needs
    return Segments(model, program, inside, spent[::-1])
