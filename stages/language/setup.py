"""Setting up a run on a causal language model."""

import math
from dataclasses import replace
from typing import Any

import numpy as np

from infoprune import sources
from infoprune.errors import InputError
from infoprune.language.head import check_head
from infoprune.language.layout import layout_of
from infoprune.language.notes import notes_of
from infoprune.runs.reader import RunFiles
from infoprune.runs.records import GENERATE, Architecture, Run
from infoprune.sources.hugging_face import causal_size, without_hub_kernels
from infoprune.structure.graph import record_graph

from ..config.forms import flag
from ..config.settings import Config
from ..data.feed import Feed
from ..model.starting import Start, causal_signature, kept_start
from ..setup.own import Setup
from ..tasks.generate import Generate
from ..workers.group import Workers
from ..workers.seeds import Draw, generator
from .comparison import Comparison
from .documents import read_documents
from .memory import check_memory
from .samples import drawn, passages_of, prepared_passages
from .writing import Writer

_UNUSED = ("weights", "main_output", "image_size", "mean", "std", "classes", "white")
_GENERAL_TEXTS, _WITHOUT_TRAINING, _MOST = 256, 64, 4096
_PER_MINUTE, _WEIGHTS_PER_MINUTE = (8, 30), 4e9  # Texts, and those times the model's weights.
_HARDLY_ANY = 0.05  # Of the answers.


def language_setup(config: Config, stored: Run | None, kept: RunFiles | None, workers: Workers) -> Setup:
    _check_settings(config)
    documents, source, training = read_documents(config.dataset), str(config.source.model), config.training
    size = (
        (kept.results()[0].params, kept.run().architecture.config or {}) if kept else causal_size(source[3:])
    )
    check_memory(*size, training, workers)
    if kept:
        start = kept_start(kept, config.source, None)
    else:
        built = sources.build(
            source, sources.Request(pretrained=True, begun=stored.architecture.config if stored else None)
        )
        architecture = Architecture(source, None, 0, built.config)
        signature = causal_signature(built.tokenizer, built.config, config.source.max_length)
        start = Start(built.model.eval(), "trained", architecture, signature, None, "text", built.tokenizer)
    model = without_hub_kernels(start.model).to(workers.device)
    check_head(model)
    taken: Any = start.preprocessing
    taken = replace(taken, max_length=config.source.max_length or taken.max_length)
    is_fixed = bool(config.source.max_length or kept)
    samples = prepared_passages(
        config.dataset, documents, start.tokenizer, taken, is_fixed, config.run.seed, workers.device
    )
    graph, taken = record_graph(model, start.example(workers.device)), samples.feeds["train"].preprocessing
    before = getattr(stored and stored.preprocessing, "generation", None)
    weight_size = before.weight_size if before else _weight_size(model, graph)
    assert taken.generation
    taken = replace(taken, generation=replace(taken.generation, weight_size=weight_size))
    feeds = {name: replace(feed, preprocessing=taken) for name, feed in samples.feeds.items()}
    task = Generate([], taken, graph, Comparison(model))
    _check_tokens(feeds, model)
    if task.generation.is_narrow and not (stored or training.train_epochs):
        _check_answers(task, feeds["train"], config.run.seed, workers)
    return Setup(GENERATE, task, replace(start, preprocessing=taken), samples._replace(feeds=feeds), {})


def with_written_text(
    config: Config, run: Run, model: Any, feeds: dict[str, Feed], workers: Workers
) -> dict[str, Feed]:
    """A longer training gets more of it, and so does a small model, which writes and learns faster."""
    count = _WITHOUT_TRAINING if config.training.epochs == 0 else _GENERAL_TEXTS
    if config.run.minutes:
        per_minute = np.clip(_WEIGHTS_PER_MINUTE / model.num_parameters(), *_PER_MINUTE)
        count = round(np.clip(per_minute * config.run.minutes, _WITHOUT_TRAINING, _MOST))
    return Writer(model, run.fingerprints["weights"], config.run.seed, workers).completed(feeds, count)


def _check_settings(config: Config) -> None:
    settings, source = config.flat(), str(config.source.model)
    if RunFiles(source).exists():
        raise InputError(
            f"To cut this language model further, run `infoprune resume {source}` with another target. For "
            "other data, export it with --format hf, and give that folder as --model hf:FOLDER."
        )
    if not source.startswith("hf:"):
        raise InputError("--task generate needs a causal model of transformers, as --model hf:NAME.")
    if config.run.task not in ("auto", GENERATE):
        raise InputError(f"{source} is a causal language model. Its task is generate: leave out --task.")
    for name in (each for each in _UNUSED if settings[each] is not None):
        raise InputError(f"{flag(name)} has no use with a language model. Leave it out.")
    if config.training.augment not in ("auto", "none"):
        raise InputError("--augment is for images, and this model takes none. Leave it out.")


def _weight_size(model: Any, graph: Any) -> float:
    """To two digits. Families differ tenfold in it, and a learning rate has to follow."""
    ops = [op for each in layout_of(model, graph).layers.values() for op in each if op.macs and op.parameters]
    weights = (model.get_parameter(op.parameters[0]).detach() for op in ops)
    return float(f"{np.median([float(each.norm()) / math.sqrt(each.numel()) for each in weights]):.2g}")


def _check_tokens(feeds: dict[str, Feed], model: Any) -> None:
    highest = max(int(each.ids.max()) for feed in feeds.values() for each in passages_of(feed))
    if highest >= len(model.get_input_embeddings().weight):
        raise InputError(
            f"The model has no embedding for the token {notes_of(model).tokenizer.decode([highest])!r}. "
            "Its tokenizer does not fit it: save the model's own, or resize its embeddings."
        )


def _check_answers(task: Generate, feed: Feed, seed: int, workers: Workers) -> None:
    """A model that gives none of the answers would lose none, and any cut would seem to hold."""
    passages = drawn(feed, 2048, generator(seed, Draw.PROBES))
    right = task.comparison(task.comparison.original, passages, workers, "Trying the model")["wrong"] == 0
    if right.mean() < _HARDLY_ANY:
        raise InputError(
            f"The model gives {right.sum()} of {len(right)} of these answers exactly. "
            "Teach it them first, with --train-epochs 2. To keep its own answers, give the prompts alone."
        )
