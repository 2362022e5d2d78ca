"""Model files that run without infoprune, each compared with the PyTorch model before it is kept."""

import json
from dataclasses import asdict

import torch
from torch import nn

from infoprune.backends.backend import Backend
from infoprune.errors import RunError, first_line, raise_if_out_of_memory
from infoprune.forward.inputs import (
    Inputs,
    cloned,
    example_of,
    first_tensor,
    fitted_to,
    formed,
    map_tensors,
    named,
    rows,
    varied_pair,
)
from infoprune.forward.modes import measuring
from infoprune.forward.outputs import agree, joined, output_for, relative_error
from infoprune.forward.padding import MASK, Padded
from infoprune.runs.records import Output, Preprocessing, Run, Signature

from ..data.images.preprocessing import taken_by
from ..tasks import TASKS


def metadata(classes: list[str], taken: Preprocessing | Signature, output: Output | None) -> dict[str, str]:
    fields = {"classes": classes, "preprocessing": asdict(taken), "output": output or "classes"}
    return {name: json.dumps(value) for name, value in fields.items()}


def trial_batches(taken: Preprocessing | Signature) -> list[Inputs]:
    """To compare an export on. Neither their sizes nor their lengths are those that it was traced with."""
    rng, pair = torch.Generator().manual_seed(0), varied_pair(example_of(taken))
    three = map_tensors(lambda each: each[[1, 0, 1]], pair)
    three = map_tensors(lambda each: each.normal_(generator=rng) if each.is_floating_point() else each, three)
    if isinstance(three, Padded) and isinstance(taken, Signature) and taken.max_length:
        three = Padded({name: each[:, :-1].contiguous() for name, each in three.items()})
        three["input_ids"] = torch.randint(5, 20, three[MASK].shape, generator=rng)
    elif isinstance(taken, Signature):
        tensors = zip(named(three).values(), taken.tensors, strict=True)
        three = formed(
            {each.name: fitted_to(tensor, each.other_shape or each.shape) for tensor, each in tensors}, taken
        )
    return [rows(three, 0, 1), three]


def checked_export(model: nn.Module, run: Run, backend: Backend, fold: bool = True) -> tuple[bytes, float]:
    """Return the file and its relative error. Without `fold`, no norm is folded into the weights."""
    taken, device = (
        taken_by(model, run.preprocessing),
        first_tensor([*model.parameters(), torch.empty(0)]).device,
    )
    batches = trial_batches(taken)
    output = TASKS[run.task].gives(taken) if run.task in TASKS else run.matches
    with measuring(model):
        content = backend.export(model, example_of(taken, device), metadata(run.classes, taken, output), fold)
        runner = backend.open(content, None)
        try:
            served = [joined(runner(cloned(each))) for each in batches]
        except Exception as error:  # Each runtime has its own family of errors.
            raise_if_out_of_memory(error)
            raise RunError(
                f"The {backend.suffix} export fails on other sizes than its example's ({first_line(error)})."
            ) from error
        wanted = [output_for(model, map_tensors(lambda tensor: tensor.to(device), each)) for each in batches]
    pairs = [(own.to(device), other) for own, other in zip(served, wanted, strict=True)]
    worst = max(relative_error(*pair) for pair in pairs)
    if not all(agree(*pair) for pair in pairs):
        raise RunError(
            f"The {backend.suffix} export differs from the PyTorch model by {worst:.1e}, so it is not kept."
        )
    return content, worst
