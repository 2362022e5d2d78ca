"""`predict` and `evaluate` for a language model's run."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from infoprune.backends import BACKENDS
from infoprune.errors import InputError
from infoprune.language.running import Generator, InTorch, end_tokens
from infoprune.language.vocabulary import tokenizer_of
from infoprune.runs.loading import chosen_result, load_unwrapped
from infoprune.runs.reader import RunFiles
from infoprune.runs.records import Signature
from infoprune.structure.graph import record_graph

from ..config.settings import Config
from ..data.feed import Feed, open_feeds
from ..data.reading import data_home
from ..data.splits import Split
from ..model.starting import Start, from_run
from ..serving.new_samples import Sample, files_named
from ..tasks.generate import Generate
from ..workers.group import Workers
from .comparison import Comparison
from .documents import KINDS, Chat, kind_of, read_documents, read_file
from .passages import Passages, encoded, from_chat, opening
from .samples import as_passages, check_held_out, prepared_passages
from .writing import Writer

_NEW_TOKENS = 128


class Continuer:
    """As `Predictor`. A text is a user's message to a model with a chat template, and else is continued."""

    columns = ("input", "output")

    def __init__(self, files: RunFiles, stage: int | None, most: int | None) -> None:
        self.run, result, self.most = files.run(), chosen_result(files, stage), most or _NEW_TOKENS
        model: Any = load_unwrapped(files, result, None)
        self.tokenizer, self.room = tokenizer_of(model), model.config.max_position_embeddings
        self.ends = end_tokens(model)
        self.generator: Generator = InTorch(model)
        if result.file:
            backend: Any = BACKENDS[self.run.config["runtime"]]()
            self.generator = backend.open(files.served(result), None)

    def samples_in(self, given: str, column: str | None) -> Iterator[Sample]:
        paths, column = files_named(given), column or self.run.config.get("input_column")
        for each in [n for path in paths for n in read_file(path, column, None)] if paths else [given]:
            turns = Chat.of(each).turns if isinstance(each, str) else each.turns
            turns = turns[:-1] if turns[-1].role == "assistant" and len(turns) > 1 else turns
            yield Sample(turns[-1].content, partial(self._prompt, Chat(turns)))

    def rows(self, name: str, prompt: list[int]) -> list[list[Any]]:
        if not 0 < len(prompt) < self.room:
            raise InputError(
                f"A prompt has {len(prompt):,} tokens, and the model takes 1 to {self.room - 1:,}."
            )
        tokens = self.generator.generate(prompt, min(self.most, self.room - len(prompt)), self.ends)
        whole, start = (
            self.tokenizer.decode(each, skip_special_tokens=True) for each in (prompt + tokens, prompt)
        )
        return [[name, whole[len(start) :]]]

    def _prompt(self, chat: Chat) -> list[int]:
        taken = self.run.preprocessing
        assert isinstance(taken, Signature) and taken.generation
        if taken.generation.data == "texts" and not self.tokenizer.chat_template and len(chat.turns) == 1:
            return opening(self.tokenizer) + encoded(self.tokenizer, chat.turns[0].content)["input_ids"]
        return from_chat(chat, self.tokenizer, asks=True).ids.tolist()


def to_evaluate(
    files: RunFiles, stage: int, config: Config, given: dict[str, Any], workers: Workers
) -> tuple[Start, Generate, dict[str, Feed]]:
    """The run's own held-out passages; or with `data` among the `given` settings, all of those."""
    run, first = files.run(), from_run(files, 0, config.source, None, None)
    start, taken = from_run(files, stage, config.source, None, None) if stage else first, first.preprocessing
    assert isinstance(taken, Signature) and taken.generation and taken.max_length
    columns = {name: run.config[name] for name in ("input_column", "label_column")}
    if "data" in given:
        dataset = Config.of(columns | given).dataset
        found = read_documents(dataset, "train" if dataset.val or dataset.test else "test")
        name = next(each for each in ("test", "val", "train") if each in found)
        if (kind := kind_of(found[name][0])) != (
            wanted := KINDS[taken.generation.data.removeprefix("short ")]
        ):
            raise InputError(f"The run is judged on {wanted}, and {given['data']} holds {kind}.")
        passages = Passages(as_passages(found[name], first.tokenizer, taken.max_length, name))
        split = Split.whole(passages, torch.zeros(len(passages)).numpy())
        feeds = open_feeds({name: split}, taken, data_home(config.dataset), workers.device, 0)
    else:
        dataset = Config.of(run.config | {"data_dir": config.dataset.data_dir} | given).dataset
        found = read_documents(dataset)
        feeds = prepared_passages(
            dataset, found, first.tokenizer, taken, True, config.run.seed, workers.device
        ).feeds
        name = "test" if "test" in feeds else "val"
    check_held_out(feeds)
    original = first.model.to(workers.device)
    writer = Writer(original, run.fingerprints["weights"], config.run.seed, workers)
    role = "test" if name == "train" else name  # Nothing is mixed into it.
    feeds = {name: writer.completed({role: replace(feeds[name], preprocessing=taken)}, 0)[role]}
    return (
        start,
        Generate(
            [],
            taken,
            record_graph(start.model, start.example(next(start.model.parameters()).device)),
            Comparison(original),
        ),
        feeds,
    )
