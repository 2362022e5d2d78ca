"""Model files that run without infoprune, each compared with the PyTorch model before it is kept."""

import json
from dataclasses import asdict
from pathlib import Path

import torch
from torch import nn

from infoprune.errors import RunError
from infoprune.forward.outputs import agree, output_for, relative_error
from infoprune.forward.resizing import input_size
from infoprune.runtimes import RUNTIMES
from infoprune.saved.records import Preprocessing, Run

from .data.images.preprocessing import shrunk
from .store.atomic import write_atomically

FORMATS = [name for name in RUNTIMES if name != "torch"]


def metadata(classes: list[str], preprocessing: Preprocessing) -> dict[str, str]:
    return {"classes": json.dumps(classes), "preprocessing": json.dumps(asdict(preprocessing))}


@torch.no_grad()
def export(model: nn.Module, run: Run, form: str, path: Path, exact: bool = False) -> tuple[float, bytes]:
    """The file's relative error, and its content. With `exact`, no norm is folded into the weights."""
    preprocessing = shrunk(run.preprocessing, input_size(model))
    images = torch.randn(3, *preprocessing.shape, generator=torch.Generator().manual_seed(0))
    options = {"optimize": False} if exact and form == "onnx" else {}
    content = RUNTIMES[form].write(model, images, metadata(run.classes, preprocessing), **options)
    runner = RUNTIMES[form].open(content, None)
    pairs = [(runner(images[:size].clone()), output_for(model, images[:size])) for size in (1, 3)]
    error = max(relative_error(*pair) for pair in pairs)
    if not all(agree(*pair) for pair in pairs):
        raise RunError(
            f"The {form} export differs from the PyTorch model by {error:.1e}, so it was not kept."
        )
    write_atomically(path, content)
    return error, content
