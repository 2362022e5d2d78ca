"""The starting model. Every command that takes a model gets it here."""

from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import nn

from infoprune import sources
from infoprune.errors import InputError
from infoprune.saved.files import RunFiles
from infoprune.saved.loading import chosen_result, load_unwrapped, workable
from infoprune.saved.migrations import FORMAT_VERSION
from infoprune.saved.records import Architecture, Origin, Preprocessing, Run
from infoprune.sources import Built, Request
from infoprune.sources.hubs import from_torchvision, torchvision_weights
from infoprune.structure.graph import record_graph

from ..config.settings import Config, ModelSettings
from ..data.reading import data_home
from ..data.splits import Data
from ..workers.seeds import Draw, seed_globals
from .preprocessing import preprocessing_for
from .weights import fill, read_state, with_checkpoint

_MOST_HUB_CLASSES = 30_000


@dataclass
class Start:
    model: nn.Module
    origin: Origin
    architecture: Architecture
    preprocessing: Preprocessing
    classes: list[str] | None = None  # The model's own names for its outputs.

    def example(self, device: torch.device | None = None) -> torch.Tensor:
        return torch.zeros(1, *self.preprocessing.shape, device=device)


def starting_model(
    config: Config, data: Data | None, module: nn.Module | None = None, stored: Run | None = None
) -> Start:
    """Without `data`, the model keeps its own number of classes. `stored` is the run that is going on."""
    source = config.model or "resnet20"
    if module is None and RunFiles(source).exists():
        if config.weights:
            raise InputError("A run folder brings its own weights. Leave out --weights.")
        return from_run(RunFiles(source), None, config, data, None)
    seed_globals(config.seed, Draw.WEIGHTS)
    images = data.any_images if data else None
    shape = images.shape() if images else None
    classes = stored.architecture.classes if stored else len(data.classes) if data else None
    built, request = _built(
        config, Request(classes, shape[0] if shape else 3), module, stored, data is not None
    )
    if (
        built.new_head
        and data
        and data.numbered
        and len(data.classes) < (whole := int(data.classes[-1]) + 1) <= _MOST_HUB_CLASSES
        and not stored
    ):
        # The numbers may count in the hub's own classes, of which some do not occur.
        other = _built(config, replace(request, classes=whole), module, stored, True)
        built, request = (built, request) if other[0].new_head else other
    model = workable(built.model, stored)
    known = built.preprocessing or ({"size": (32, 32)} if source in sources.BUILT_IN and not data else {})
    if stored and stored.first_format == 1:
        known, images = vars(stored.preprocessing), None
    channels = _channels(model, request.channels, known.get("size"), config, data is not None)
    first_format = stored.architecture.first_format if stored else FORMAT_VERSION
    architecture = Architecture(
        source if module is None else None, request.classes, channels, built.config, [], first_format
    )
    origin: Origin = "new head" if built.new_head else "trained" if built.pretrained else "scratch"
    return Start(
        model, origin, architecture, preprocessing_for(config, known, images, channels), built.classes
    )


def _built(
    config: Config, request: Request, module: nn.Module | None, stored: Run | None, has_data: bool
) -> tuple[Built, Request]:
    source, weights = config.model or "resnet20", config.weights
    if module is not None:
        model = workable(module, stored, copy=True)
        if weights:
            fill(model, read_state(weights, config.allow_pickle, data_home(config)), weights)
        return Built(model, pretrained=True), request
    if not weights:
        return sources.build(source, replace(request, pretrained=":" in source and has_data)), request
    if not (weights.isupper() and Path(weights).name == weights):
        return with_checkpoint(
            source, request, read_state(weights, config.allow_pickle, data_home(config)), weights
        )
    if torchvision_weights(source, weights) is None:
        raise InputError(f"{weights} is neither a file nor a torchvision weights tag of {source}.")
    return from_torchvision(source, replace(request, pretrained=True), weights), request


def _channels(
    model: nn.Module, usual: int, size: tuple[int, int] | None, config: ModelSettings, has_data: bool
) -> int:
    first = next((each.in_channels for each in model.modules() if isinstance(each, nn.Conv2d)), usual)
    if first in (1, 3) or has_data:
        return first if first in (1, 3) else usual
    # The model may fold pixels into channels before its first convolution, so only running it tells.
    sides = config.image_size or size or (224,)
    try:
        record_graph(model, torch.zeros(1, usual, sides[0], sides[-1]))
    except InputError:
        return first
    return usual


def from_run(
    files: RunFiles, stage: int | None, config: ModelSettings, data: Data | None, module: nn.Module | None
) -> Start:
    run, result = files.run(), chosen_result(files, stage)
    if module is None and config.architecture:
        module = own_architecture(config.architecture, run.architecture)
    architecture = replace(run.architecture, removed_before=run.architecture.removed_before + result.removed)
    ready = data.any_images if data and data.any_images.normalised else None
    known = vars(run.preprocessing)
    preprocessing = preprocessing_for(
        config.model_copy(update={"image_size": config.image_size or known["size"]}),
        known,
        ready,
        architecture.channels,
    )
    return Start(load_unwrapped(files, result, module), "trained", architecture, preprocessing, run.classes)


def source_is_gone(config: ModelSettings) -> bool:
    paths = [Path(each) for each in (config.weights, config.model) if each and ".py:" not in each]
    return any(path.is_absolute() and not path.exists() for path in paths)


def kept_start(files: RunFiles, config: ModelSettings, module: nn.Module | None) -> Start:
    """Stage 0 holds the starting weights, so a run outlives the file that they came from."""
    own = config.model if config.model and sources.is_own_code(config.model) else None
    config = config.model_copy(update={"architecture": config.architecture or own})
    return from_run(files, 0, config, None, module)


def own_architecture(source: str, stored: Architecture) -> nn.Module:
    return sources.build(source, Request(stored.classes, stored.channels)).model
