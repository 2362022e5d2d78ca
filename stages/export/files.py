"""Model files that run without infoprune, each compared with the PyTorch model before it is kept."""

import json
from dataclasses import asdict
from pathlib import Path

import torch
from torch import nn

from infoprune.errors import RunError
from infoprune.forward.inputs import Inputs, cloned, example_of, map_tensors, rows, varied_pair
from infoprune.forward.outputs import agree, output_for, relative_error
from infoprune.forward.tokens import MASK, Padded
from infoprune.runtimes import RUNTIMES
from infoprune.saved.records import Output, Preprocessing, Run, Signature

from ..data.images.preprocessing import taken_by
from ..store.atomic import write_atomically


def metadata(classes: list[str], taken: Preprocessing | Signature, output: Output | None) -> dict[str, str]:
    fields = {"classes": classes, "preprocessing": asdict(taken), "output": output or "classes"}
    return {name: json.dumps(value) for name, value in fields.items()}


def trial_batches(taken: Preprocessing | Signature) -> list[Inputs]:
    """To compare an export on. Neither their sizes nor their lengths are those that it was traced with."""
    chance, pair = torch.Generator().manual_seed(0), varied_pair(example_of(taken))
    three = map_tensors(lambda each: each[[1, 0, 1]], pair)
    three = map_tensors(
        lambda each: each.normal_(generator=chance) if each.is_floating_point() else each, three
    )
    if isinstance(three, Padded):
        three = Padded({name: each[:, :-1].contiguous() for name, each in three.items()})
        three["input_ids"] = torch.randint(5, 20, three[MASK].shape, generator=chance)
    return [rows(three, 0, 1), three]


@torch.no_grad()
def export(model: nn.Module, run: Run, form: str, path: Path, exact: bool = False) -> tuple[float, bytes]:
    """The file's relative error, and its content. With `exact`, no norm is folded into the weights."""
    preprocessing = taken_by(model, run.preprocessing)
    described = metadata(run.classes, preprocessing, run.matches)
    options = {"optimize": False} if exact and form == "onnx" else {}
    content = RUNTIMES[form].write(model, example_of(preprocessing), described, **options)
    runner = RUNTIMES[form].open(content, None)
    pairs = [(runner(cloned(each)), output_for(model, each)) for each in trial_batches(preprocessing)]
    error = max(relative_error(*pair) for pair in pairs)
    if not all(agree(*pair) for pair in pairs):
        raise RunError(
            f"The {form} export differs from the PyTorch model by {error:.1e}, so it was not kept."
        )
    write_atomically(path, content)
    return error, content
