"""A run's final artefact, and its output in words."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from infoprune.errors import InputError
from infoprune.forward.inputs import Inputs, example_of
from infoprune.forward.logits import Logits
from infoprune.saved.files import RunFiles
from infoprune.saved.loading import chosen_result, load_unwrapped
from infoprune.saved.records import Preprocessing
from infoprune.saved.tokenizers import load_tokenizer
from infoprune.structure.graph import record_graph

from ..data.images.preprocessing import taken_by
from ..tasks.evaluation import file_logits
from .inputs import Sample, images_in, texts_in


class Predictor:
    def __init__(self, files: RunFiles, stage: int | None, architecture: nn.Module | None) -> None:
        self.run, result = files.run(), chosen_result(files, stage)
        if self.run.noun == "samples":
            raise InputError("This run's model takes tensors from Python. Call infoprune.load for it.")
        model = load_unwrapped(files, result, architecture)
        self.taken = taken_by(model, self.run.preprocessing)
        self.tokenizer: Any = load_tokenizer(files) if self.run.noun == "texts" else None
        squashed = record_graph(model, example_of(self.taken)).squashed
        is_served = files.has(result.stage, "model.onnx")
        self.logits = (
            file_logits(files.read(result.stage, "model.onnx"), squashed)
            if is_served
            else Logits(model, squashed)
        )

    @property
    def columns(self) -> list[str]:
        own = {"embedding": ["embedding"], "tokens": ["token", "label", "probability"]}
        return ["input", *own.get(self.run.matches or "", ["label", "probability"])]

    def samples_in(self, given: str, column: str | None) -> Iterator[Sample]:
        """`column` is the run's own unless it is given."""
        column = column or self.run.config.get("input_column")
        if isinstance(self.taken, Preprocessing):
            return images_in(given, self.taken, column)
        return texts_in(given, self.taken, column, self.tokenizer)

    @torch.no_grad()
    def rows(self, name: str, inputs: Inputs) -> list[list[Any]]:
        """One for a sample, or for each of its tokens."""
        output = self.logits(inputs)[0]
        if not output.isfinite().all():
            raise InputError(f"The model puts out NaN or infinite values for {name}.")
        if self.run.matches == "embedding":
            return [[name, output.tolist()]]
        chances, classes = output.reshape(-1, output.shape[-1]).softmax(1).max(1)
        answers = [
            [self.run.classes[number], round(chance, 6)]
            for number, chance in zip(classes.tolist(), chances.tolist(), strict=True)
        ]
        if self.run.matches != "tokens":
            return [[name, *answers[0]]]
        ids, ends = (
            inputs["input_ids"][0].tolist(),
            {*self.tokenizer.all_special_ids} - {self.tokenizer.unk_token_id},
        )
        tokens = self.tokenizer.convert_ids_to_tokens(ids)
        return [[name, tokens[place], *each] for place, each in enumerate(answers) if ids[place] not in ends]
