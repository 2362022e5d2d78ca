"""Trying options on a causal model: how far its next token's distribution then diverges, in nats."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch
from torch import Tensor

from ..forward.inputs import Inputs
from ..forward.kernels import FastLinear
from ..moves.move import Move
from ..search.options import Option
from .depth import CausalMove, Removal
from .head import LABELS, UNCOUNTED, Head
from .layerwise import Layerwise, Stream
from .vocabulary import Vocabulary

_LIKELIEST = 256  # Tokens that are kept of the model's own distribution. The rest count as one.
_WORST = 20.0


class CausalTrials:
    """As `Trials`. `surveyed` is the last that `EvenWidth.survey` gave for these batches.

    Once some options are taken, the next loses what it adds to the divergence from the `uncut` model. Errors
    of neighbouring layers point the same way, so that is far more than its divergence from the present one.
    """

    def __init__(
        self,
        moves: Mapping[str, Move],
        batches: Sequence[Inputs],
        rounds: int,
        surveyed: Mapping[tuple[str, int], Stream],
        uncut: "CausalTrials | None" = None,
    ) -> None:
        first = next(iter(moves.values()))
        assert isinstance(first, CausalMove)
        self.moves, self.rounds, self.surveyed = moves, rounds, surveyed
        self.layers, self.head = list(first.layout.layers), Head.of(first.model)
        self.counted = [each[LABELS] != UNCOUNTED for each in batches]
        self.walk = Layerwise(first.model, first.layout, batches)
        self.stream, self.reached = self.walk.start(), 0
        self.whole = self._rows(self.walk.finish(self.walk.through(self.layers, self.stream)))
        self.tokens: Tensor = uncut.tokens if uncut else self._likeliest()
        self.wanted: Tensor = uncut.wanted if uncut else self._shares(self.whole)
        self.lost = self._divergences(self.whole)

    def position(self, option: Option) -> int:
        move = self.moves[option.place.move]
        return self.layers.index(move.layer_of(option.place.name)) if isinstance(move, Removal) else 0

    def __call__(self, option: Option) -> np.ndarray:
        """`[2, 1 + rounds]`: twice the divergence, on all tokens and less each round."""
        lost = self._losses(option).nan_to_num(_WORST, _WORST).double().cpu().numpy()
        dealt = np.arange(len(lost)) * self.rounds // len(lost)  # Neighbours are alike, so they go together.
        others = (lost[dealt != number] for number in range(self.rounds))
        means = [lost.mean(), *(each.mean() if len(each) else lost.mean() for each in others)]
        return np.array([means, means])

    def _losses(self, option: Option) -> Tensor:
        (kind, name), level = option
        if isinstance(move := self.moves[kind], Vocabulary):
            rows = move.rows(move.change(name, level))
            return -torch.cat([self._logs(self.whole[part])[:, rows].logsumexp(1) for part in self._parts])
        if isinstance(move, Removal):
            if (start := self.position(option)) < self.reached:
                self.stream, self.reached = self.walk.start(), 0
            self.stream, self.reached = (
                self.walk.through(self.layers[self.reached : start], self.stream),
                start,
            )
            with move.tried(name, level):
                stream = self.walk.through(self.layers[start:], self.stream)
            states = self._rows(self.walk.finish(stream))
        else:
            states = self._rows(self.walk.finish(self.surveyed[name, level]))
        return self._divergences(states) - self.lost

    def _likeliest(self) -> Tensor:
        count = min(_LIKELIEST, len(self.head.weight) - 1)
        return torch.cat([self._logs(self.whole[part]).topk(count).indices for part in self._parts])

    def _shares(self, states: Tensor) -> Tensor:
        """The log-probabilities of the uncut model's likeliest tokens, and then that of all others."""
        logs = torch.cat([self._logs(states[part]).gather(1, self.tokens[part]) for part in self._parts])
        return torch.cat([logs, (1 - logs.exp().sum(1, keepdim=True)).clamp(min=1e-6).log()], 1)

    def _divergences(self, states: Tensor) -> Tensor:
        return (self.wanted.exp() * (self.wanted - self._shares(states))).sum(1)

    @property
    def _parts(self) -> list[slice]:
        return list(self.head.parts(len(self.whole)))

    def _rows(self, stream: Stream) -> Tensor:
        return torch.cat([each[counted] for each, counted in zip(stream, self.counted, strict=True)])

    @torch.no_grad()
    def _logs(self, states: Tensor) -> Tensor:
        with FastLinear():
            return self.head(states).log_softmax(1)
