"""Opening a run's model: its source, with the moves replayed and the stage's weights put in."""

import warnings
from dataclasses import replace
from importlib.metadata import version
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch import Tensor, nn

from ..errors import InputError
from ..forward.copying import bare, copied
from ..forward.inputs import call, example_of, set_free_axes
from ..forward.outputs import select_output, selected_output
from ..forward.whole import whole
from ..language.building import handed_over
from ..language.notes import notes_of, set_notes
from ..moves.plans import replay
from ..sources import Request, build, is_own_code
from ..sources.heads import fit_head_to
from ..sources.matching import load_weights
from ..structure.dense import keep_dense_part
from ..structure.naming import keep_units_minimal
from .reader import RunFiles
from .records import OWN_TASK, Architecture, Preprocessing, Result, Run
from .tokenizers import load_tokenizer
from .weights_file import stream_weights, take_weights

_HUB_LIBRARIES = {"hf": "transformers", "timm": "timm"}


def load(run_dir: str | Path, stage: int | None = None, *, model: nn.Module | None = None) -> nn.Module:
    """A run's model, on the CPU and in eval mode. Called like the starting one, it returns its main output.

    A run with your own `Task` gives a model that returns all that the starting one does. A language
    model is that of `transformers`, with `generate`.

    Args:
        run_dir: The run folder. Its `run.json` has the class names and the preprocessing.
        stage: Which stage's model; by default the run's result. Stage 0 is the starting model.
        model: The unpruned architecture, needed if it is your own: opening a folder never runs
            code that the folder names. Its weights do not matter, and it is left unchanged.
    """
    files = RunFiles(run_dir)
    pruned = load_unwrapped(files, chosen_result(files, stage), model)
    if files.run().task == OWN_TASK:
        return whole(pruned)
    if files.run().generation:
        return handed_over(pruned)
    with torch.no_grad():
        output = call(pruned, example_of(files.run().preprocessing))
    if not isinstance(output, Tensor) and isinstance(selected_output(pruned, output), Tensor):
        pruned.register_forward_hook(_return_main_output)
    return pruned


def _return_main_output(model: nn.Module, _args: Any, output: Any) -> Any:
    return selected_output(model, output)


def chosen_result(files: RunFiles, stage: int | None) -> Result:
    """That stage's, or by default the run's."""
    files.run()  # Refuses what is no run folder, or is of a newer format.
    if stage is not None and (result := files.manifest(stage).result):
        return result
    if not (results := files.all_results()):
        raise InputError(f"{files.path} has no finished stage yet. Run: infoprune resume {files.path}")
    if stage is not None:
        raise InputError(f"{files.path} has no finished stage {stage}; it has 0 to {len(results) - 1}.")
    result = results[files.result_stage() or 0]
    if not files.has_ended():
        warnings.warn(
            f"{files.path} is not finished: it lacks {files.stage_path(len(results)).name}, so this is stage "
            f"{result.stage}. Continue it with: infoprune resume {files.path}",
            stacklevel=3,
        )
    return result


def load_unwrapped(files: RunFiles, result: Result, model: nn.Module | None) -> nn.Module:
    """As `load`, but the model returns whatever its own code returns."""
    run, origin = files.run(), files.stage_path(result.stage)
    architecture, source = run.architecture, run.architecture.source
    if run.generation:
        return _causal(files, result)
    weights = safetensors.torch.load_file(files.checked(result.stage, "model.safetensors"))
    with torch.random.fork_rng(devices=[]):
        if model is None and (source is None or is_own_code(source)):
            raise InputError(
                f"{files.path} was made from your own model code ({source or 'an nn.Module'}), which "
                "opening a folder never runs. Pass the unpruned model: model= in Python, or "
                "--architecture file.py:factory on the command line."
            )
        request = Request(architecture.classes, architecture.channels, config=architecture.config)
        model = (
            workable(build(str(source), request).model, architecture)
            if model is None
            else workable(model, architecture, copy=True)
        )
        fit_head_to(model, _uncut_weights(files, result, weights), architecture.relu_head)
        set_free_axes(model, run.preprocessing)
        if architecture.whole_inputs:
            keep_dense_part(model, architecture.whole_inputs)
    try:
        plan = [*architecture.cuts_before, *files.plan(result.stage)]
        taken = run.preprocessing
        if architecture.first_size and isinstance(taken, Preprocessing):
            taken = replace(taken, size=architecture.first_size)
        model = replay(model, plan, example_of(taken))
        load_weights(model, weights, origin, strict=True)
    except InputError as error:
        raise InputError(f"{error}{version_hint(run)}") from error
    return model.eval()


def _causal(files: RunFiles, result: Result) -> nn.Module:
    run = files.run()
    model = build("hf:stored", Request(config=run.architecture.config)).model.eval()
    set_notes(model, replace(notes_of(model), tokenizer=load_tokenizer(files)))
    try:
        model = replay(model, files.plan(result.stage), example_of(run.preprocessing))
        take_weights(model, stream_weights(files.checked(result.stage, "model.safetensors")))
    except InputError as error:
        raise InputError(f"{error}{version_hint(run)}") from error
    return model


def _uncut_weights(files: RunFiles, result: Result, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """They tell the head that the starting model had. A reshaped layer must not be taken for a new head."""
    if any(cut.move != "depth" for cut in files.plan(result.stage)):
        weights = safetensors.torch.load_file(files.checked(0, "model.safetensors"))
    earlier = files.run().architecture.cuts_before
    factored = tuple(f"{name}." for cut in earlier if cut.move == "rank" for name in cut.changes)
    return {key: each for key, each in weights.items() if not key.startswith(factored)}


def workable(model: nn.Module, stored: Architecture | None, copy: bool = False) -> nn.Module:
    """The model as every entry point takes it: without wrappers, on the CPU, in float32."""
    model = model if stored and stored.keeps_wrapper else bare(model)
    model = copied(model) if copy else model
    if stored:
        select_output(model, stored.main_output, stored.gives_logits)
    if stored and stored.minimal_units:
        keep_units_minimal(model)
    return model.to("cpu", torch.float32).eval()


def version_hint(run: Run) -> str:
    """A sentence for when a hub's library has changed since the run: it may have renamed modules."""
    library = _HUB_LIBRARIES.get(str(run.architecture.source).partition(":")[0], "torchvision")
    made = run.versions.get(library) or (run.architecture.config or {}).get(f"{library}_version")
    if not made or made == version(library):
        return ""
    return (
        f" The run was made with {library} {made}, and this is {version(library)}. "
        f"Open it after: pip install {library}=={made}"
    )
