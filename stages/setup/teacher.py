"""Opening `--teacher`: another run's stage 0, which must do the same job on the same kind of samples."""

import shlex
from dataclasses import replace

import torch
from torch import nn

from infoprune.errors import InputError, some
from infoprune.runs.loading import chosen_result, load_unwrapped
from infoprune.runs.reader import RunFiles
from infoprune.runs.records import FORMAT_VERSION, TEACHER, Preprocessing, Run, Signature, noun_for
from infoprune.runs.tokenizers import load_tokenizer
from infoprune.sources import is_own_code
from infoprune.sources.hugging_face import without_hub_kernels
from infoprune.sources.weights import fingerprint
from infoprune.structure.graph import record_graph

from ..config.forms import DEFAULTS
from ..config.grants import granted
from ..data.classes import places_among
from ..data.config import DataConfig
from ..data.splits import Samples
from ..model.starting import own_architecture
from ..tasks.task import Task
from ..training.outside import OutsideTeacher
from .own import Setup
from .samples import as_prepared_by, prepared_like
from .task import Chosen

_TASKS = ("classify", "multilabel", "regress")
NEEDS_LABELS = "--teacher needs data with labels, for --task classify, multilabel or regress."


def teacher_files(given: str, folder: RunFiles | None, stored: Run | None) -> RunFiles:
    """A run keeps a copy of its teacher, and so outlives the folder that was given."""
    files = RunFiles(given)
    is_as_before = stored and (stored.config.get("teacher") == given or not files.exists())
    if is_as_before and folder and (kept := RunFiles(folder.path / TEACHER)).manifest(0).result:
        return kept
    if not files.exists():
        raise InputError(
            f"--teacher {given} is not a run folder. Make one with: infoprune run --model LARGE --data ... "
            "--stop-after score --out FOLDER"
        )
    chosen_result(files, 0)
    return files


def taught_setup(files: RunFiles, config: DataConfig, chosen: Chosen, device: torch.device) -> Setup:
    (name, task, start, data), run = chosen, files.run()
    _check_job(run, name, data.classes, start.preprocessing)
    theirs = as_prepared_by(files, config.model_copy(update={"classes": None}), data, device)
    samples, train = prepared_like(theirs, config, data, start.preprocessing, device), theirs.feeds["train"]
    # From other data than its own, the teacher may have learnt what is held out here.
    is_alike = train.split.fingerprint() == run.fingerprints["train"] and not run.val_flatters
    run = replace(
        run, preprocessing=train.preprocessing, val_flatters=theirs.data.val_is_cut and not is_alike
    )
    run = replace(run, format_version=FORMAT_VERSION, config=run.config | {"teacher": None})  # As it is kept.
    teacher = open_teacher(files, run, task, train.split.samples, device)
    return Setup(name, task, start, samples, {"teacher": fingerprint(teacher.model.state_dict())}, teacher)


def _check_job(teacher: Run, task: str, classes: list[str], taken: Preprocessing | Signature) -> None:
    if task not in _TASKS:
        raise InputError(NEEDS_LABELS)
    if (teacher.task, teacher.noun) != (task, noun_for(taken)):
        raise InputError(
            f"The teacher's run has --task {teacher.task} on {teacher.noun}, and this one {task} on "
            f"{noun_for(taken)}. Give a teacher that does the same job."
        )
    columns = _columns(teacher, classes)
    if lacking := [name for place, name in enumerate(teacher.classes) if place not in columns]:
        raise InputError(
            f"The teacher has classes that this run lacks: {some(lacking)}. Both must have the same classes."
        )


def open_teacher(
    files: RunFiles, run: Run, task: Task, samples: Samples, device: torch.device
) -> OutsideTeacher:
    """`run` is the teacher's record, with the preprocessing for these samples."""
    if samples.normalised and run.noun != "texts" and run.preprocessing != task.taken:
        raise InputError(
            "The teacher takes its input in another form, which ready tensors cannot be given. "
            "Pass image files or pixels, or give both runs the same --image-size, --mean and --std."
        )
    model = without_hub_kernels(teacher_model(files)).to(device).requires_grad_(False)
    tokenizer = load_tokenizer(files) if run.noun == "texts" else None
    teacher = OutsideTeacher(run, model, tokenizer, _columns(run, task.classes) or slice(None), device)
    theirs = replace(task, graph=record_graph(model, teacher.example))
    if theirs.graph.logits_shape[1:] != task.graph.logits_shape[1:] or _sigmoids(theirs) != _sigmoids(task):
        raise InputError("The teacher's outputs differ from this model's, in number or in kind.")
    return teacher


def teacher_model(files: RunFiles) -> nn.Module:
    architecture, own = files.run().architecture, None
    if not (source := architecture.source):
        raise InputError(
            "The teacher was passed from Python as an nn.Module, which its folder cannot build. Make its run "
            "with model='file.py:factory'."
        )
    if is_own_code(source):
        try:
            granted(DEFAULTS.changed(model=source), ())
        except InputError:
            raise InputError(
                "The teacher's folder names code that you have not named yourself, and a folder may be "
                f"anyone's. If you trust it, name it once: infoprune units --model {shlex.quote(source)}"
            ) from None
        own = own_architecture(source, architecture)
    return load_unwrapped(files, chosen_result(files, 0), own)


def _columns(teacher: Run, classes: list[str]) -> list[int]:
    if not (classes and teacher.classes):
        return []
    return places_among(classes, teacher.classes, range(len(classes)), "Compared with the teacher, the data")


def _sigmoids(task: Task) -> bool:
    return getattr(task, "has_sigmoids", False)
