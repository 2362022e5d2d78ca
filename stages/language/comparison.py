"""A causal model against the starting one, token by token, summed over each passage."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from infoprune.errors import RunError
from infoprune.forward.kernels import FastLinear
from infoprune.forward.padding import MASK
from infoprune.language.head import LABELS, UNCOUNTED, Head
from infoprune.language.notes import notes_of
from infoprune.language.running import Generator, InTorch
from infoprune.language.vocabulary import tokenizer_of

from ..console import progress
from ..workers.group import Workers
from .passages import Passage, batch_of, grouped, respelt

# In nats, and counts of tokens: those that are not the likeliest, that have a divergence, and that count.
SUMS = ("loss", "wrong", "loss before", "divergence", "compared", "tokens")


class InFile(NamedTuple):
    """A model as its file computes. Only the first worker has the file."""

    generator: Generator | None
    model: nn.Module


class _Rows(NamedTuple):
    """One for each token that counts."""

    states: Tensor
    labels: Tensor
    owners: Tensor  # The passage of each.

    def only(self, chosen: Tensor | slice) -> "_Rows":
        return _Rows(*(each[chosen] for each in self))


class Comparison:
    def __init__(self, original: nn.Module) -> None:
        self.original = original
        self.known: dict[bytes, _Rows] = {}  # The starting model's, by batch.

    @torch.no_grad()
    def __call__(
        self, model: nn.Module | InFile, passages: Sequence[Passage], workers: Workers, description: str
    ) -> np.ndarray:
        """A record of `SUMS` for each passage."""
        generator, source = model if isinstance(model, InFile) else (InTorch(model), model)
        groups, count = grouped(passages), 1 if isinstance(model, InFile) else workers.count
        sums = np.zeros((len(passages), len(SUMS)))
        with FastLinear(), progress(description, math.ceil(len(groups) / count), "batch") as bar:
            for turn in range(0, len(groups), count):
                workers.stop_if_asked()
                for group in groups[turn : turn + count][workers.rank :][:1]:
                    batch = [passages[each] for each in group]
                    sums[group] = self._sums(generator, source, batch, workers.device, model is self.original)
                bar.update()
        if not np.isfinite(sums := workers.total(sums)).all():
            raise RunError("The model puts out NaN or infinite logits.")
        return sums.view([(name, "f8") for name in SUMS])[:, 0]

    def _sums(
        self,
        generator: Any,
        model: nn.Module,
        passages: list[Passage],
        device: torch.device,
        is_original: bool,
    ) -> np.ndarray:
        key, notes = (
            b"".join(each.ids.tobytes() + each.counted.tobytes() for each in passages),
            notes_of(model),
        )
        if is_original or key not in self.known:  # Stage 0 may have trained it since.
            self.known[key] = _rows(InTorch(self.original), passages, device)
        before, head, own_head = self.known[key], Head.of(self.original).to(device), generator.head.to(device)
        is_alike, sums = (
            torch.ones(len(passages), dtype=torch.bool),
            torch.zeros(len(passages), len(SUMS)).double(),
        )
        if notes.kept is not None:  # A passage that lacks a token is spelt otherwise, and has no divergence.
            is_alike = torch.tensor([bool(np.isin(each.ids, notes.kept).all()) for each in passages])
            passages = [
                respelt(each, notes.tokenizer, tokenizer_of(model), notes.kept.numpy()) for each in passages
            ]
        after = before if is_original else _rows(generator, passages, device)

        def add(rows: _Rows, name: str, values: Tensor) -> None:
            sums[:, SUMS.index(name)].index_add_(0, rows.owners, values.double().cpu())

        def own_logs(rows: _Rows) -> Tensor:
            logs, labels = own_head(rows.states.to(device)).log_softmax(1), rows.labels.to(device)
            add(rows, "loss", -logs.gather(1, labels[:, None])[:, 0])
            add(rows, "wrong", logs.argmax(1) != labels)
            return logs

        def first_logs(rows: _Rows, logs: Tensor | None = None) -> Tensor:
            logs = head(rows.states.to(device)).log_softmax(1) if logs is None else logs
            add(rows, "loss before", -logs.gather(1, rows.labels[:, None].to(device))[:, 0])
            add(rows, "tokens", torch.ones(len(logs)))
            return logs

        for rows, work in ((after, own_logs), (before, first_logs)):
            for part in head.parts(len((others := rows.only(~is_alike[rows.owners])).labels)):
                work(others.only(part))
        after, before = (each.only(is_alike[each.owners]) for each in (after, before))
        for part in head.parts(len(after.labels)):
            logs = own_logs(rows := after.only(part))
            wanted = first_logs(before.only(part), logs if is_original else None)
            wanted = wanted if notes.kept is None else wanted[:, notes.kept.to(device)].log_softmax(1)
            add(rows, "divergence", (wanted.exp() * (wanted - logs)).sum(1))
            add(rows, "compared", torch.ones(len(logs)))
        return sums.numpy()


def _rows(generator: Generator, passages: Sequence[Passage], device: torch.device) -> _Rows:
    batch = batch_of(passages)
    counted = batch[LABELS] != UNCOUNTED
    states = generator.states(batch["input_ids"].to(device), batch[MASK].to(device)).cpu()
    return _Rows(states[counted], batch[LABELS][counted], counted.nonzero()[:, 0])
