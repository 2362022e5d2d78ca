"""A run's final artefact, and its output in words."""

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from infoprune.backends import BACKENDS
from infoprune.errors import InputError
from infoprune.forward.inputs import Inputs, example_of
from infoprune.forward.logits import Logits
from infoprune.forward.outputs import joined
from infoprune.runs.loading import chosen_result, load_unwrapped
from infoprune.runs.reader import RunFiles
from infoprune.runs.records import Preprocessing, Signature
from infoprune.runs.tokenizers import load_tokenizer
from infoprune.structure.graph import record_graph

from ..data.images.preprocessing import taken_by
from ..data.splits import RANKING
from ..data.texts.tokens import first_tokens, words_in
from ..tasks import TASKS
from ..tasks.evaluation import Forward
from .new_samples import Sample, images_in, texts_in


class Predictor:
    def __init__(self, files: RunFiles, stage: int | None, architecture: nn.Module | None) -> None:
        self.run, result = files.run(), chosen_result(files, stage)
        if self.run.noun == "samples":
            raise InputError("This run's model takes tensors from Python. Call infoprune.load for it.")
        model = load_unwrapped(files, result, architecture)
        self.taken = taken_by(model, self.run.preprocessing)
        self.tokenizer: Any = load_tokenizer(files) if self.run.noun == "texts" else None
        graph = record_graph(model, example_of(self.taken))
        self.task, logits = (
            TASKS[self.run.task](self.run.classes, self.taken, graph),
            Logits(model, graph.squashed),
        )
        self.output: Callable[[Inputs], Any] = logits
        if result.file:
            backend = BACKENDS[self.run.config["runtime"]]()
            self.output = Forward.of_file(backend, files.read(result.stage, result.file), logits).output

    @property
    def columns(self) -> list[str]:
        return ["input", *self.task.columns]

    def samples_in(self, given: str, column: str | None) -> Iterator[Sample]:
        """`column` is the run's own unless it is given."""
        column = column or self.run.config.get("input_column")
        if isinstance(self.taken, Preprocessing):
            return images_in(given, self.taken, column)
        return texts_in(given, self.taken, column, self.tokenizer, self.run.task in RANKING)

    @torch.no_grad()
    def rows(self, name: str, inputs: Inputs) -> list[list[Any]]:
        """One for a sample, or for each of its tokens or labels."""
        output = self.output(inputs)
        if not joined(output).isfinite().all():
            raise InputError(f"The model puts out NaN or infinite values for {name}.")
        tokens = self._tokens(name, inputs["input_ids"][0].tolist()) if self.tokenizer else []
        return [[name, *row] for row in self.task.predictions(output, tokens)]

    def _tokens(self, text: str, ids: list[int]) -> list[str | None]:
        """Name the tokens that get a row. A tagger is taught on each word's first, which stands for it."""
        if self.run.task != "tag":
            special = {*self.tokenizer.all_special_ids} - {self.tokenizer.unk_token_id}
            return [None if each in special else self.tokenizer.convert_ids_to_tokens(each) for each in ids]
        assert isinstance(self.taken, Signature)
        words = words_in(text, self.tokenizer)
        starts = dict(zip(first_tokens(text, words, self.tokenizer, self.taken).tolist(), words, strict=True))
        return [*map(starts.get, range(len(ids)))]
