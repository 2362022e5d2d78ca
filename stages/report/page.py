"""`report.html`: one self-contained page about a run. Its text and layout are in `page.html`."""

import os
import re
import shlex
from collections.abc import Sequence
from functools import partial
from itertools import groupby
from pathlib import Path

import jinja2
import numpy as np

from infoprune.errors import counted
from infoprune.moves.attribution import layer_shares
from infoprune.runs.records import Status

from ..config.fields import IN_MEMORY
from ..config.forms import DEFAULTS, as_flags
from ..config.settings import Config
from ..console import count
from ..judge.choice import choice_of
from ..judge.collapse import answers_around
from ..store.atomic import write_atomically
from ..store.folder import RunFolder
from . import charts
from .curve_chart import curve_chart
from .losses import PRICE_COLUMNS, price_cells, priced_stages
from .overview import overview
from .scores import scored_stages

_MOST_CLASSES = 10


def write_report(folder: RunFolder, status: Status | None = None, changed: Sequence[object] = ()) -> Path:
    run, view, scores = folder.run(), overview(folder, status), scored_stages(folder)
    config, names = Config.of(run.config), [unit.name for unit in run.units]
    shared = os.path.commonprefix(names).rpartition(".")[0] if len(names) > 1 else ""  # noqa: RUF071
    labels = [name[len(shared) :].lstrip(".") for name in names]
    stage = view.result_stage
    choice = choice_of(folder, folder.timings_here()) if view.stages else None
    removed_in = {
        name: min(each.stage for each in view.stages if name in each.removed)
        for name in (choice.end.removed if choice else ())
    }
    units = [(name, label, removed_in.get(name, 0)) for name, label in zip(names, labels, strict=True)]
    loader = jinja2.FileSystemLoader(Path(__file__).parent)
    templates = jinja2.Environment(loader=loader, autoescape=True, undefined=jinja2.StrictUndefined)
    templates.globals.update(charts=charts, curve_chart=curve_chart, count=count, counted=counted)
    page = templates.get_template("page.html").render(
        run=run,
        view=view,
        choice=choice,
        own_stages=folder.results(),
        own_result=folder.own_result_stage(),
        without_folders=partial(
            _without_folders,
            [folder.path.resolve(), folder.path, run.architecture.source, *run.config.values()],
        ),
        config=config.flat(),
        model=Path(config.source.model or "resnet20").name.replace(IN_MEMORY, "Your model"),
        data=Path(config.dataset.data or "digits").name.replace(IN_MEMORY, "your data"),
        scores=scores,
        labels=labels,
        prices={stage: price_cells(folder.prices(stage)) for stage in priced_stages(folder)},
        price_columns=PRICE_COLUMNS,
        layers=layer_shares(folder, stage) if stage else [],
        changed=changed,
        groups=groupby(units, lambda unit: unit[1].rpartition(".")[0]),
        logs={each.stage: log for each in view.stages if (log := folder.log(each.stage))},
        class_losses=_class_losses(folder, stage or 0, run.classes) if view.change else None,
        command=_command(config),
    )
    write_atomically(folder.path / "report.html", page.encode("utf-8", "backslashreplace"))
    return folder.path / "report.html"


def _class_losses(folder: RunFolder, stage: int, classes: list[str]) -> list[tuple[object, ...]] | None:
    if not (folder.has(0, "predictions.npy") and folder.has(stage, "predictions.npy")):
        return None
    labels, first, last = answers_around(folder, stage)
    images = np.bincount(labels, minlength=len(classes))
    before, after = (
        100 * np.bincount(labels, labels == each, len(classes)) / images.clip(1) for each in (first, last)
    )
    change = after - before
    return [
        (
            classes[label],
            images[label],
            f"{before[label]:.1f}",
            f"{after[label]:.1f}",
            f"{change[label]:+.1f}",
        )
        for label in np.argsort(change, kind="stable")[:_MOST_CLASSES]
        if change[label] < 0
    ]


def _without_folders(places: Sequence[object], text: str) -> str:
    """A report gets passed around, so a path in it keeps only its last part. `places` may hold spaces."""
    paths = [each for place in places if os.path.isabs(each := str(place).removeprefix("hf:"))]  # noqa: PTH117
    for path in sorted(paths, key=len, reverse=True):
        text = text.replace(path, Path(path).name)
    return re.sub(r"(?<![\w/.:])(?:/[^\s/'\"]+)+/", "", text)


def _command(config: Config) -> str:
    if IN_MEMORY not in config.flat().values():
        return shlex.join(["infoprune", "run", *as_flags(config)])
    changed = {name: value for name, value in config.flat().items() if value != DEFAULTS.flat()[name]}
    arguments = (f"{name}={name if value == IN_MEMORY else repr(value)}" for name, value in changed.items())
    return f"infoprune.stages.run({', '.join(arguments)})"
