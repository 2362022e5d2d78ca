"""The starting model. Every command that takes a model gets it here."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from infoprune import sources
from infoprune.errors import InputError
from infoprune.forward.inputs import Inputs, example_of
from infoprune.forward.outputs import select_output
from infoprune.forward.padding import MASK
from infoprune.forward.resizing import WHOLE, input_size, shares_seen
from infoprune.language.notes import notes_of
from infoprune.runs.loading import chosen_result, load_unwrapped, workable
from infoprune.runs.reader import RunFiles
from infoprune.runs.records import (
    Architecture,
    Generation,
    InputTensor,
    Origin,
    Output,
    Preprocessing,
    Run,
    Signature,
)
from infoprune.runs.tokenizers import for_model, load_tokenizer, tokenizer_files
from infoprune.sources import Built, Request
from infoprune.sources.form import Form
from infoprune.sources.hubs import from_torchvision, torchvision_weights
from infoprune.sources.hugging_face import generates, reads_text, saved_as
from infoprune.sources.request import OUTPUTS, check_takes_labels
from infoprune.sources.sentence_files import ranking_prompts
from infoprune.structure.graph import record_graph

from ..config.forms import flag
from ..config.urls import STORED, Url
from ..data.classes import check_no_strays, places_by_name
from ..data.formats.tensors import DatasetTensors
from ..data.images.preprocessing import taken_by
from ..data.splits import RANKING, Data
from ..data.texts.tokens import signature_of, tokenised
from ..tasks import TASKS
from .checkpoint import fill, with_checkpoint
from .config import ModelConfig
from .download import read_state
from .image_input import preprocessing_for

_MOST_HUB_CLASSES = 30_000
_RESCALE_IF_PRETRAINED = ("googlenet", "inception_v3")


@dataclass
class Start:
    model: nn.Module
    origin: Origin
    architecture: Architecture
    preprocessing: Preprocessing | Signature
    classes: list[str] | None = None  # The model's own names for its outputs.
    output: Output | None = None  # If its source knows.
    tokenizer: Any = None

    def kept_files(self) -> dict[str, bytes]:
        """What stage 0 keeps beside the weights, so that a run needs no hub later."""
        return tokenizer_files(self.tokenizer) if self.tokenizer else {}

    def example(self, device: torch.device | None = None) -> Inputs:
        return example_of(self.preprocessing, device)

    def with_tokens(self, data: Data) -> tuple["Start", Data]:
        """Texts become tokens, and tell at which length the model is timed. Other data stays as it is."""
        if not (self.tokenizer and isinstance(self.preprocessing, Signature)):
            return self, data
        self.tokenizer.model_max_length = self.preprocessing.max_length  # For those who serve with it.
        taken = self.preprocessing
        if data.task in RANKING and self.output == "embedding":
            taken = replace(
                taken, prompt="", prompts=ranking_prompts(Form.stored_in(self.architecture.config))
            )
        data, signature = tokenised(data, self.tokenizer, taken)
        return replace(self, preprocessing=signature), data


def takes_texts(source: str | None) -> bool:
    if source and RunFiles(source).exists():
        return RunFiles(source).run().noun == "texts"
    return source is not None and source.startswith("hf:") and reads_text(source[3:])


def writes_text(source: str | None, stored: Run | None = None) -> bool:
    """Whether it is a causal language model."""
    if stored or (source and RunFiles(source).exists()):
        return bool((stored or RunFiles(str(source)).run()).generation)
    return source is not None and source.startswith("hf:") and generates(source[3:])


def causal_signature(tokenizer: Any, config: dict[str, Any] | None, max_length: int | None) -> Signature:
    """Its example is short, since recording a pass holds every activation."""
    if not tokenizer.is_fast:
        raise InputError("A language model needs a fast tokenizer. Save it with a tokenizer.json.")
    longest = next(filter(None, map((config or {}).get, ("max_position_embeddings", "n_positions"))), 2048)
    if max_length and max_length > longest:
        raise InputError(f"--max-length {max_length} is over the model's {longest} tokens.")
    tensors = tuple(InputTensor(name, (8,), "int64") for name in ("input_ids", MASK))
    return Signature(tensors, by_name=True, max_length=max_length or longest, generation=Generation())


def model_gives(source: str | None, stored: Run | None = None) -> str | None:
    """What `--task auto` knows of a model before it reads the data. A run that has begun is `stored`."""
    if stored and stored.task not in (*RANKING, "multilabel", "regress", "tag"):
        return "classes"  # Then the labels are read as they were, or as none.
    if stored or (source and RunFiles(source).exists()):
        output = _output_of(run := stored or RunFiles(str(source)).run())
        return "one" if output == run.matches == "scores" else output
    return saved_as(source[3:]) if source and source.startswith("hf:") else None


def _output_of(run: Run) -> Output | None:
    is_own = not run.architecture.source or sources.is_own_code(run.architecture.source)
    if run.matches == "classes" and (is_own or run.classes == ["0", "1"]):
        return None  # Neither labels nor names said so, and the model's ending tells again.
    if run.matches or run.classes or run.task in ("regress", "rank"):
        return TASKS[run.task].gives(run.preprocessing) if run.task in TASKS else run.matches
    return None


def _head_for(data: Data, source: str) -> tuple[int | None, Output]:
    """How many outputs the labels ask for, if any, and of which kind."""
    targets = data.any_targets
    if data.task in RANKING:
        can_learn = not np.isnan(targets["relevance"]).any() and model_gives(source) != "embedding"
        return 1 if can_learn and data.task == "rank" else None, "scores"
    count = targets.shape[1] if data.task == "regress" else len(data.classes)
    return count or None, TASKS[data.task or "classify"].output


def starting_model(
    config: ModelConfig,
    data: Data | None,
    home: Path,
    module: nn.Module | None = None,
    stored: Run | None = None,
) -> Start:
    """Without `data`, the model keeps its own number of classes. Downloads are kept in `home`.

    `stored` is the run that is going on, whose preprocessing stays, unless a flag says otherwise.
    """
    if module is not None or not RunFiles(config.model or "resnet20").exists():
        start = _from_source(config, data, home, module, stored)
    elif config.weights:
        raise InputError("A run folder brings its own weights. Leave out --weights.")
    else:
        start = from_run(RunFiles(str(config.model)), None, config, data, None)
    if stored and isinstance(own := stored.preprocessing, Preprocessing):
        return replace(start, preprocessing=preprocessing_for(config, vars(own), None, len(own.mean)))
    if stored and start.tokenizer and not config.max_length:
        return replace(start, preprocessing=stored.preprocessing)
    return start


def _from_source(
    config: ModelConfig, data: Data | None, home: Path, module: nn.Module | None, run: Run | None
) -> Start:
    source, stored = config.model or "resnet20", run.architecture if run else None
    images = data.any_samples if data else None
    shape = images.shape() if images else None
    classes, output = _head_for(data, source) if data else (None, "classes")
    classes = stored.classes if stored else classes
    request = Request(classes, shape[0] if shape else 3, pretrained=":" in source and data is not None)
    request = replace(request, begun=stored.config if stored else None, output=output)
    module = None if module is None else workable(module, stored, copy=True)
    built, request = _built(config, request, module, home, is_known=bool(run))
    if built.new_head and data and not stored:
        built, request = _with_the_hubs_head(config, request, data, home, built) or (built, request)
        if built.new_head and built.hub_classes and data.classes:
            check_no_strays(data, built.hub_classes)
    model = workable(built.model, stored)

    tokenizer = built.tokenizer and for_model(built.tokenizer, built.config)
    taken: Preprocessing | Signature | None = _signature(config, tokenizer, built.config, data)
    if built.unknown_input and images and not (run or images.normalised or (config.mean and config.std)):
        raise InputError(
            f"{built.unknown_input}. Give the --mean, --std and --image-size that it was trained with, or "
            "from Python a Dataset of ready tensors."
        )
    known = built.preprocessing or ({"size": (32, 32)} if source in sources.BUILT_IN and not data else {})
    channels = 0 if taken else _channels(model, request.channels, known.get("size"), config, data is not None)
    architecture = Architecture(
        source=source if module is None else None,
        classes=request.classes,
        channels=channels,
        config=built.config,
        main_output=config.main_output,
        minimal_units=bool(stored and stored.minimal_units),
        relu_head=bool(stored and stored.relu_head),
        keeps_wrapper=bool(stored and stored.keeps_wrapper),
    )
    select_output(model, config.main_output)
    origin: Origin = "new head" if built.new_head else "trained" if built.pretrained else "scratch"
    taken = taken or preprocessing_for(config, known, images, channels)
    return Start(model, origin, architecture, taken, built.classes, built.output, tokenizer)


def _signature(
    config: ModelConfig, tokenizer: Any, stored: dict[str, Any] | None, data: Data | None
) -> Signature | None:
    """None for images. Refuses the settings that are for another kind of input."""
    tensors = data.any_samples if data and isinstance(data.any_samples, DatasetTensors) else None
    found = tensors.signature if tensors else None
    if tokenizer and Form.stored_in(stored).gives == "text":
        found = causal_signature(tokenizer, stored, config.max_length)
    elif tokenizer:
        form = Form.stored_in(stored)
        found = replace(signature_of(tokenizer, config.max_length, form.prompt), similarity=form.similarity)
    for name in ("image_size", "mean", "std") if found else ():
        if getattr(config, name) is not None:
            raise InputError(f"{flag(name)} is for images, and this model takes none. Leave it out.")
    if config.max_length and not tokenizer:
        raise InputError("--max-length is for a model with a tokenizer. Leave it out.")
    return found


def _built(
    config: ModelConfig, request: Request, module: nn.Module | None, home: Path, is_known: bool = False
) -> tuple[Built, Request]:
    source, weights = config.model or "resnet20", config.weights
    if not weights:
        return sources.build(source, request) if module is None else Built(module, pretrained=True), request
    if module is None and _is_tag(weights):
        if torchvision_weights(source, weights) is None:
            raise InputError(f"{weights} is neither a file nor a torchvision weights tag of {source}.")
        return from_torchvision(source, replace(request, pretrained=True), weights), request
    if module is None and source in _RESCALE_IF_PRETRAINED and not is_known:
        raise InputError(
            f"{source} rescales its input only if it began from the published weights (transform_input), "
            f"which {weights} does not tell. Give your own function that builds it: file.py:factory."
        )
    state = read_state(weights, config.allow_pickle, home)
    if module is None:
        return with_checkpoint(source, replace(request, pretrained=False), state, weights, is_known)
    fill(module, state, weights, is_known)
    return Built(module, pretrained=True), request


def _is_tag(weights: str) -> bool:
    return weights.isupper() and Path(weights).name == weights


def _with_the_hubs_head(
    config: ModelConfig, request: Request, data: Data, home: Path, first: Built
) -> tuple[Built, Request] | None:
    """Numbers, tags and several labels may be among the hub's own classes, of which some do not occur."""
    whole, names = int(data.classes[-1]) + 1 if data.numbered else 0, first.hub_classes or []
    if data.task in ("multilabel", "tag") and None not in places_by_name(data.classes, names):
        whole = len(names)
    if not len(data.classes) < whole <= _MOST_HUB_CLASSES:
        return None
    built, request = _built(config, replace(request, classes=whole), None, home)
    return None if built.new_head else (built, request)


def _channels(
    model: nn.Module, usual: int, size: tuple[int, int] | None, config: ModelConfig, has_data: bool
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
    files: RunFiles, stage: int | None, config: ModelConfig, data: Data | None, module: nn.Module | None
) -> Start:
    run, result = files.run(), chosen_result(files, stage)
    if module is None and config.architecture:
        module = own_architecture(config.architecture, run.architecture)
    model, architecture = load_unwrapped(files, result, module), run.architecture
    cuts, is_resized = [*architecture.cuts_before, *files.plan(result.stage)], input_size(model) is not None
    first_size = architecture.first_size or (getattr(run.preprocessing, "size", None) if is_resized else None)
    architecture, output = replace(architecture, cuts_before=cuts, first_size=first_size), _output_of(run)
    if data and data.task:
        wanted = ("scores", "embedding") if data.task in RANKING else (TASKS[data.task].output,)
        if output and output not in wanted and run.matches != "classes":
            raise InputError(
                f"The model of {files.path} gives {OUTPUTS[output]}, which does not suit --task {data.task}. "
                "For a new head, start from the model that it came from."
            )
    elif data and data.classes and (output, len(data.classes)) != ("scores", 2):
        check_takes_labels(f"The model of {files.path}", output)
    if run.generation:
        return Start(
            model, "trained", architecture, run.preprocessing, None, "text", notes_of(model).tokenizer
        )
    tokenizer = load_tokenizer(files) if run.noun == "texts" else None
    signature = _signature(config, tokenizer, architecture.config, data)
    if isinstance(run.preprocessing, Signature):
        taken = signature if signature and (data or config.max_length) else run.preprocessing
        return Start(model, "trained", architecture, taken, run.classes, output, tokenizer)
    ready = data.any_samples if data and data.any_samples.normalised else None
    served = taken_by(model, run.preprocessing)
    if (
        input_size(model)
        and config.image_size
        and (config.image_size[0], config.image_size[-1]) != served.size
    ):
        raise InputError(
            f"This model was shrunk to {'×'.join(map(str, served.size))} pixels. Leave out --image-size."
        )
    sized = config.model_copy(update={"image_size": config.image_size or served.size})
    preprocessing = preprocessing_for(sized, vars(served), ready, architecture.channels)
    if shares_seen(model) != WHOLE:  # Whatever the new images are like, it was trained on their middle.
        preprocessing = replace(preprocessing, crop=served.crop, resize=served.resize)
    return Start(model, "trained", architecture, preprocessing, run.classes, output)


def source_is_gone(config: ModelConfig) -> bool:
    """Whether the starting weights are out of reach, or on a hub, where they may have changed."""
    if isinstance(config.weights, Url):
        return config.weights.whole.endswith(STORED)
    hub, _, name = (config.model or "").partition(":")
    place = name.removeprefix("local-dir:") if hub in sources.HUBS else config.model
    paths = [Path(each) for each in (config.weights, place) if each and ".py:" not in each]
    if any(path.is_absolute() and not path.exists() for path in paths):
        return True
    return _is_tag(config.weights) if config.weights else hub in sources.HUBS and not paths[0].exists()


def kept_start(files: RunFiles, config: ModelConfig, module: nn.Module | None) -> Start:
    """Stage 0 holds the starting weights, so a run outlives the file that they came from."""
    before = files.run().config["weights"]
    if config.weights != (before and Url(before)) and not Path(config.weights or "").is_absolute():
        raise InputError(f"{files.path} holds a run with other --weights. Choose another --out.")
    own = config.model if config.model and sources.is_own_code(config.model) else None
    config = config.model_copy(update={"architecture": config.architecture or own})
    return from_run(files, 0, config, None, module)


def own_architecture(source: str, stored: Architecture) -> nn.Module:
    return sources.build(source, Request(stored.classes, stored.channels)).model
