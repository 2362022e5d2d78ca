"""Opening a run's model: its source, with the removals replayed and the stage's weights put in."""

import copy
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor, nn

from ..errors import InputError
from ..moves import replay
from ..sources import Request, build, is_own_code
from ..sources.weights import load_weights
from . import _return_logits
from .files import RunFiles


def load(run_dir: str | Path, stage: int | None = None, *, model: nn.Module | None = None) -> nn.Module:
    """A run's model, on the CPU and in eval mode. It takes normalised images and returns logits.

    Args:
        run_dir: The run folder. Its `run.json` has the class names and the preprocessing.
        stage: Which stage's model; by default the run's result. Stage 0 is the starting model.
        model: The unpruned architecture, needed if it is your own: opening a folder never runs
            code that the folder names. Its weights do not matter, and it is left unchanged.
    """
    files = RunFiles(run_dir)
    pruned = load_unwrapped(files, stage, model)
    with torch.no_grad():
        if not isinstance(pruned(example_for(files)), Tensor):
            pruned.register_forward_hook(_return_logits)
    return pruned


def load_unwrapped(files: RunFiles, stage: int | None, model: nn.Module | None) -> nn.Module:
    """As `load`, but the model returns whatever its own code returns."""
    architecture = files.run().architecture
    results = files.results()
    if not results:
        raise InputError(f"{files.path} has no finished stage yet. Run: infoprune resume {files.path}")
    stage = files.result_stage() if stage is None else stage
    if stage is None or stage not in range(len(results)):
        raise InputError(f"{files.path} has no finished stage {stage}; it has 0 to {len(results) - 1}.")
    source = architecture.source
    with torch.random.fork_rng(devices=[]):
        if model is not None:
            model = copy.deepcopy(model).to("cpu", torch.float32)
        elif source is None or is_own_code(source):
            raise InputError(
                f"{files.path} was made from your own model code ({source or 'an nn.Module'}), which "
                "opening a folder never runs. Pass the unpruned model: model= in Python, or "
                "--architecture file.py:factory on the command line."
            )
        else:
            request = Request(architecture.classes, architecture.channels, config=architecture.config)
            model = build(source, request).model
    plan = {"depth": architecture.removed_before + results[stage].removed}
    model = replay(model, plan, example_for(files))
    weights = safetensors.torch.load(files.read(stage, "model.safetensors"))
    load_weights(model, weights, files.stage_path(stage))
    return model.eval()


def example_for(files: RunFiles) -> Tensor:
    return torch.zeros(1, *files.run().preprocessing.shape)
