"""Whether a command may continue the run that a folder holds."""

import os
from typing import Any

from infoprune.errors import InputError
from infoprune.runs.loading import version_hint
from infoprune.runs.records import TEACHER, Run

from ..config.forms import DEFAULTS, FIELDS, as_record, flag, shown
from ..config.settings import Config
from ..console import warn
from ..steps.config import TARGETS
from ..training.config import USUAL_BATCH_SIZE
from ..training.recipes import recipe_for
from .folder import RunFolder

# These name a place. What counts is the content found there, which has a fingerprint.
_PLACES = {"data", "val", "test", "weights", "policy", "classes", "image_size", "mean", "std", "task"}
_PLACES |= {"teacher"}
_KEPT = {"epochs", "keep_copies"}
# With another of the first, a finished run goes further. The second may then change too.
_FURTHER, _WITH_FURTHER = ("speedup", "max_drop", "minutes"), (*TARGETS, "stages", "epochs", "shrink")
_CONTENTS = {"train": "training data", "val": "validation data", "test": "test data", "weights": "weights"}
_CONTENTS |= {"teacher": "teacher"}


def work_begun(folder: RunFolder) -> set[str]:
    def begun(stage: int, kind: str, name: str) -> bool:
        return folder.has(stage, name) or any(folder.progress_path(stage).glob(f"{kind}-*.pt"))

    results = folder.results()
    first = begun(0, "training", "model.safetensors")
    later = begun(1, "training", "model.safetensors")
    scored = any(begun(stage, "scoring", "scores.npy") for stage in (1, 2))  # Stage 1 may only quantise.
    selected = begun(1, "pricing", "policy.npy") or later
    work = {
        "start": True,
        "stage 0 training": first,
        "training": later or (first and (not results or results[0].epochs > 0)),
        "scoring": scored or selected,
        "selection": selected,
        "retraining": later,
    }
    return {name for name, has_begun in work.items() if has_begun}


def as_begun(config: Config, stored: Run) -> Config:
    """What a setting is when it is not given may differ between versions, so it stays what the run has."""
    settings, replaced = config.flat(), {"epochs"} if config.run.minutes else set()
    return config.changed(
        **{name: stored.config.get(name) for name in _KEPT - replaced if settings[name] is None}
    )


def goes_further(folder: RunFolder, config: Config) -> bool:
    """Whether the folder holds a run that has ended, of which these settings ask more."""
    if not folder.exists() or not folder.has_ended():
        return False
    stored, now = folder.run().config, config.flat()
    return any(now[name] not in (None, stored.get(name)) for name in _FURTHER)


def budget_from(folder: RunFolder, record: Run, further: bool) -> int:
    """The first stage under the present target and budget."""
    if not folder.exists():
        return 0
    if further:
        _check_metric(folder, record)
    return len(folder.results()) if further else min(folder.run().budget_from, len(folder.results()))


def stored_run(folder: RunFolder, config: Config) -> Run | None:
    """The folder's run, if it has one. This check needs neither model nor data, and so comes first."""
    folder.check_usable()
    if not folder.exists():
        return None
    for pattern in (".lock", "stage_*", "stage_*/progress", TEACHER, f"{TEACHER}/stage_*"):
        if link := next(filter(os.path.islink, folder.path.glob(pattern)), None):
            raise InputError(f"{link} is a link, and a run writes only in its own folder. Replace the link.")
    run, begun = folder.run(), work_begun(folder)
    free = {*_PLACES, *_FURTHER, *_WITH_FURTHER} if goes_further(folder, config) else _PLACES
    stored, now = as_record(DEFAULTS) | run.config, as_record(as_begun(config, run))
    for settings in (stored, now):
        settings["optimizer"] = settings["optimizer"] or recipe_for(run.preprocessing).optimizer
        settings["batch_size"] = settings["batch_size"] or (None if run.generation else USUAL_BATCH_SIZE)
    _refuse(
        folder,
        [
            f"{flag(name)} was {shown(stored[name])}, now {shown(now[name])}"
            for name, field in FIELDS.items()
            if field["used_by"] in begun
            and name not in free
            and _comparable(name, stored[name]) != _comparable(name, now[name])
        ],
    )
    return run


def check_contents(folder: RunFolder, config: Config, record: Run) -> None:
    if not (stored := stored_run(folder, config)):
        return
    differences = [
        f"the {what} changed"
        for name, what in _CONTENTS.items()
        if stored.fingerprints.get(name) != record.fingerprints.get(name)
    ]
    differences += [
        f"{flag('image_size' if name == 'size' else name) if name in ('size', 'mean', 'std') else name} "
        f"was {shown(value)}, now {shown(getattr(record.preprocessing, name, None))}"
        for name, value in vars(stored.preprocessing).items()
        if name not in ("tensors", "white")  # Those follow the data.
        and value != getattr(record.preprocessing, name, None)
    ]
    if stored.task != record.task and (
        stored.config.get("task", "auto") != record.config["task"] or not stored.matches
    ):
        differences.append("--task changed")
    elif len(folder.results()) > 1 and not folder.is_finished():
        _check_metric(folder, record)
    if stored.classes != record.classes and not record.matches:
        differences.append("the classes or their order changed")
    if stored.units != record.units:
        differences.append("the model's units changed")
    is_given_up = not record.policy and goes_further(folder, config)
    if stored.policy != record.policy and "selection" in work_begun(folder) and not is_given_up:
        differences.append("--policy changed")
    _refuse(folder, differences, version_hint(stored))
    folder.verify()


def warn_if_inexact(stored: Run, record: Run) -> None:
    before, now = (each.environment | each.versions for each in (stored, record))
    if changes := [
        f"{name} was {before.get(name)}, now {now[name]}"
        for name in now
        if before.get(name, now[name]) != now[name]
    ]:
        warn(f"The run goes on, but no longer bit-identical to an unbroken one: {'; '.join(changes)}.")


def _check_metric(folder: RunFolder, record: Run) -> None:
    if ((stored := folder.run()).metric, stored.matches) != (record.metric, record.matches):
        raise InputError(
            f"The stages in {folder.path} were judged by a metric that does not suit the model, so they "
            f"cannot be compared with new ones. Go on from its result: infoprune run --model {folder.path}"
        )


def _comparable(name: str, value: Any) -> Any:
    if name == "model" and value and os.path.isabs(value.removeprefix("hf:")):  # noqa: PTH117
        return value.rpartition(".py:")[2] if ".py:" in value else "a folder"  # Files may move.
    return value or "resnet20" if name == "model" else value


def _refuse(folder: RunFolder, differences: list[str], hint: str = "") -> None:
    if differences:
        raise InputError(
            f"{folder.path} holds a run whose work rests on other input: {'; '.join(differences)}.{hint} "
            f"Choose another --out, or continue it as it was with: infoprune resume {folder.path}"
        )
