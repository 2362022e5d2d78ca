"""The starting model: its source, its weights, and the preprocessing that it expects."""

import copy
import hashlib
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import filelock
import torch
from torch import nn

from infoprune import sources
from infoprune.errors import InputError, first_line
from infoprune.saved.files import RunFiles
from infoprune.saved.loading import load_unwrapped
from infoprune.saved.records import Architecture, Origin, Preprocessing
from infoprune.sources import Built, Request
from infoprune.sources.hubs import from_torchvision, torchvision_weights
from infoprune.sources.weights import State, load_weights, other_class_count, read_weights, without_wrappers

from ..config.settings import Config, ModelSettings
from ..data.images.preprocessing import MAX_SIDE
from ..data.reading import data_home, in_class_order
from ..data.splits import Data
from ..tasks.classify import class_count_error
from ..workers.seeds import Draw, seed_globals

_COLOUR = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}
_LARGEST_NATIVE_SIDE = 256


@dataclass
class Start:
    model: nn.Module
    origin: Origin
    architecture: Architecture
    preprocessing: Preprocessing
    classes: list[str] | None = None  # Known only for a model from an earlier run.

    def example(self, device: torch.device | None = None) -> torch.Tensor:
        return torch.zeros(1, *self.preprocessing.shape, device=device)


def starting_model(config: Config, data: Data | None, module: nn.Module | None = None) -> Start:
    """Without `data`, the model keeps its own number of classes."""
    source = config.model or "resnet20"
    if module is None and RunFiles(source).exists():
        if config.weights:
            raise InputError("A run folder brings its own weights. Leave out --weights.")
        return from_run(RunFiles(source), None, config, None)
    seed_globals(config.seed, Draw.WEIGHTS)
    shape = data.any_images.shape() if data else None
    request = Request(len(data.classes) if data else None, shape[0] if shape else 3)
    if module is not None:
        built = Built(copy.deepcopy(bare(module)), pretrained=True)
        if config.weights:
            load_weights(built.model, _read_state(config), config.weights)
    elif config.weights and config.weights.isupper() and Path(config.weights).name == config.weights:
        if torchvision_weights(source, config.weights) is None:
            raise InputError(f"{config.weights} is neither a file nor a torchvision weights tag of {source}.")
        built = from_torchvision(source, replace(request, pretrained=True), config.weights)
    elif config.weights:
        built, request = _with_checkpoint(source, request, _read_state(config), config.weights)
    else:
        built = sources.build(source, replace(request, pretrained=":" in source and data is not None))
    model = built.model.to("cpu", torch.float32).eval().requires_grad_()
    first = next((each for each in model.modules() if isinstance(each, nn.Conv2d)), None)
    channels = first.in_channels if first and first.in_channels in (1, 3) else request.channels
    architecture = Architecture(
        None if module is not None else source, request.classes, channels, built.config, []
    )
    origin: Origin = "new head" if built.new_head else "trained" if built.pretrained else "scratch"
    known = built.preprocessing or ({"size": (32, 32)} if source in sources.BUILT_IN and not data else {})
    return Start(model, origin, architecture, _preprocessing(config, known, data, channels))


def from_run(files: RunFiles, stage: int | None, config: ModelSettings, module: nn.Module | None) -> Start:
    run = files.run()
    if module is None and config.architecture:
        module = own_architecture(config.architecture, run.architecture)
    model = load_unwrapped(files, stage, module)
    removed = files.results()[(files.result_stage() or 0) if stage is None else stage].removed
    architecture = replace(run.architecture, removed_before=run.architecture.removed_before + removed)
    preprocessing = _preprocessing(config, asdict(run.preprocessing), None, architecture.channels)
    return Start(model, "trained", architecture, preprocessing, run.classes)


def source_is_gone(config: ModelSettings) -> bool:
    paths = [Path(each) for each in (config.weights, config.model) if each and ".py:" not in each]
    return any(path.is_absolute() and not path.exists() for path in paths)


def kept_start(files: RunFiles, config: ModelSettings, module: nn.Module | None) -> Start:
    """Stage 0 holds the starting weights, so a run outlives the file that they came from."""
    own = config.model if config.model and sources.is_own_code(config.model) else None
    config = config.model_copy(update={"architecture": config.architecture or own})
    return from_run(files, 0, config, None if module is None else bare(module))


def own_architecture(source: str, stored: Architecture) -> nn.Module:
    return sources.build(source, Request(stored.classes, stored.channels)).model


def matched_classes(data: Data, classes: list[str] | None) -> Data:
    """Number the data's classes as an earlier run's model does."""
    if classes is None or classes == data.classes:
        return data
    if len(classes) == len(data.classes) and not set(classes) & set(data.classes):
        return data  # Other names for as many classes, such as `airplane` and `0`.
    return in_class_order(data, classes, "the earlier run")


def bare(model: nn.Module) -> nn.Module:
    """The model inside torch.compile's and DataParallel's wrappers."""
    while True:
        if isinstance(model, (nn.DataParallel, nn.parallel.DistributedDataParallel)):
            model = model.module
        elif "_orig_mod" in model._modules:
            model = model.get_submodule("_orig_mod")
        else:
            return model


def _with_checkpoint(source: str, request: Request, state: State, origin: str) -> tuple[Built, Request]:
    built = sources.build(source, request)
    stem = without_wrappers(state, built.model).get("conv1.weight")
    if source in sources.BUILT_IN and stem is not None and stem.ndim == 4:
        request = replace(request, channels=stem.shape[1])
        built = sources.build(source, request)
    if (count := other_class_count(state, built.model)) is not None and count != request.classes:
        if request.classes:
            raise class_count_error(count, request.classes)
        request = replace(request, classes=count)
        built = sources.build(source, request)
    load_weights(built.model, state, origin)
    return replace(built, pretrained=True), request


def _read_state(config: Config) -> State:
    assert config.weights
    path = Path(config.weights)
    if "://" in config.weights:
        path = data_home(config) / "weights" / hashlib.sha256(config.weights.encode()).hexdigest()[:16]
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            with filelock.FileLock(path.with_suffix(".lock")):
                if not path.exists():
                    torch.hub.download_url_to_file(config.weights, str(path), progress=False)
        except (OSError, ValueError) as error:
            raise InputError(f"Could not download {config.weights} ({first_line(error)}).") from error
    try:
        return read_weights(path, config.allow_pickle)
    except InputError:
        if "://" in config.weights:
            path.unlink()  # Perhaps an error page or half a file: fetch it again next time.
        raise


def _preprocessing(
    config: ModelSettings, known: dict[str, Any], data: Data | None, channels: int
) -> Preprocessing:
    """Flags first, then what the model's source knows, then what suits the data."""
    shape = data.any_images.shape() if data else None
    ready = data is not None and data.any_images.normalised
    native = shape[1:] if shape and (ready or max(shape[1:]) <= _LARGEST_NATIVE_SIDE) else None
    size = config.image_size or (native if ready else None) or known.get("size") or native or (224, 224)
    if max(size) > MAX_SIDE:
        raise InputError(f"An image size of {max(size)} is over the limit of {MAX_SIDE}. Lower --image-size.")
    defaults = _COLOUR if channels == 3 else {"mean": (0.5,), "std": (0.5,)}
    defaults = {"mean": (0.0,), "std": (1.0,)} if ready else defaults | known
    per_channel = {}
    for name in ("mean", "std"):
        values = tuple(float(value) for value in getattr(config, name) or defaults[name])
        if len(values) not in (1, channels):
            raise InputError(f"--{name} has {len(values)} values, but the model takes {channels} channels.")
        per_channel[name] = values * (channels // len(values))
    # Small images have no margin to crop away: they are framed as tightly as they should be seen.
    tight = shape is not None and max(shape[1:]) <= min(size)
    crop = known.get("crop", 1.0)
    return Preprocessing(
        (size[0], size[-1]),
        per_channel["mean"],
        per_channel["std"],
        1.0 if crop and tight else crop,
        known.get("interpolation", "bilinear"),
    )
