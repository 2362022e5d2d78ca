"""Scoring, pricing and cutting a causal model. Each passes its sample through one layer at a time."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from infoprune.forward.inputs import Inputs
from infoprune.language.head import LABELS, UNCOUNTED, Head, States
from infoprune.language.layerwise import Layerwise
from infoprune.language.layout import Layout, layout_of, matrix
from infoprune.language.notes import notes_of
from infoprune.language.repair import repair
from infoprune.language.trials import CausalTrials
from infoprune.language.vocabulary import Vocabulary, by_need, description
from infoprune.language.width import EvenWidth
from infoprune.moves import moves_for
from infoprune.moves.move import Effect, Move
from infoprune.moves.plans import replay
from infoprune.runs.records import Cut
from infoprune.search import ESTIMATORS
from infoprune.search.costs import Costs
from infoprune.search.options import Menu, Option, moves_on
from infoprune.structure.graph import Graph, record_graph

from ..console import progress
from ..data.feed import Feed
from ..data.rounds import draw_round
from ..steps.control import Control
from ..steps.cut import Cutter
from ..steps.price import Pricing
from ..steps.score import Scoring
from ..steps.select import Selection
from ..store.stage import Stage
from ..workers.process import return_freed_memory
from ..workers.seeds import Draw, generator
from .passages import Passage, batch_of, grouped
from .samples import drawn, passages_of

_TOKENS_PER_SAMPLE, _FEWEST_TOKENS = 8, 768  # For `--round-size`.
_ROWS_PER_UNKNOWN = (4, 6)  # Of a refit: with the least effort, and with the usual.
_REFIT_PER_MINUTE, _MOST_REFIT = 6e10, 4  # Tokens times the model's weights; and in times the usual sample.
_LAYER_OVERHEAD = 0.1  # Of a layer's products: the time of its other work, which narrowing leaves.


def _batches(passages: list[Passage], device: torch.device) -> list[Inputs]:
    return [batch_of([passages[each] for each in group], device) for group in grouped(passages)]


def _layout(model: nn.Module, feed: Feed) -> Layout:
    return layout_of(model, record_graph(model, feed.example()))


def _mean_length(feed: Feed) -> float:
    assert feed.lengths is not None
    return float(feed.lengths.mean())


@dataclass(frozen=True)
class LayerScoring(Scoring):
    """A layer's score is what its addition to the stream tells about the next token."""

    def passes(self) -> float:
        return self._tokens / _mean_length(self.feed)

    def forward_pass(self, model: nn.Module, graph: Graph) -> tuple[Callable[[], object], float]:
        batch = batch_of(drawn(self.feed, 256, generator(self.seed)), self.feed.device)

        def work() -> object:
            return Head.of(model)(States(model, False)(batch))

        return work, batch["input_ids"].numel() / _mean_length(self.feed)

    @property
    def _tokens(self) -> int:
        return max(_FEWEST_TOKENS, self.settings.round_size * _TOKENS_PER_SAMPLE)

    def _scored(self, stage: Stage, model: nn.Module) -> tuple[list[str], np.ndarray]:
        layout, rng = _layout(model, self.feed), generator(self.seed, Draw.ROUND, stage.number)
        batches = _batches(drawn(self.feed, self._tokens, rng), self.feed.device)
        counted = [each[LABELS] != UNCOUNTED for each in batches]
        tokens = torch.cat([each[LABELS][own] for each, own in zip(batches, counted, strict=True)]).cpu()
        labels = np.unique(tokens, return_inverse=True)[1]
        if (np.bincount(labels) >= 2).sum() < 2:  # No two tokens come twice.
            labels = np.arange(len(labels)) % 2
        rounds = [draw_round(labels, self.settings.round_size, rng) for _ in range(self.settings.rounds)]
        walk, estimator = Layerwise(model, layout, batches), ESTIMATORS[self.settings.score]
        stream, scores = walk.start(), []
        with progress(f"Stage {stage.number}: scoring", len(layout.layers), "layer") as bar:
            for layer in layout.layers:
                before, stream = stream, walk.through([layer], stream)
                added = torch.cat(
                    [
                        (new - old)[own] / new[own].norm(dim=1, keepdim=True)
                        for old, new, own in zip(before, stream, counted, strict=True)
                    ]
                )
                scores.append([estimator(added[rows], torch.from_numpy(labels[rows])) for rows in rounds])
                stage.workers.stop_if_asked()
                bar.update()
        return list(layout.layers), np.array(scores).T


@dataclass(frozen=True)
class Refitting(Cutter):
    """The cut is refitted at once, while the model that it came from is at hand."""

    minutes: float = 0  # Of the whole run. A long one can afford a larger sample.

    def __call__(self, stage: Stage, model: nn.Module, cuts: list[Cut]) -> nn.Module:
        uncut = model
        for cut in cuts:
            model = moves_for(model)[cut.move](model, self.feed.example()).apply_checked(cut.changes)
        if all(cut.move == "vocabulary" for cut in cuts):
            return model
        layout, whole = (_layout(each, self.feed) for each in (model, uncut))
        return_freed_memory()
        with progress(f"Stage {stage.number}: refitting", len(layout.layers), "layer") as bar:
            sample = self.sample(stage, self.refit_tokens(model, layout))
            for _ in repair(model, layout, uncut, whole, sample):
                stage.is_at("refitting")
                stage.workers.stop_if_asked()
                return_freed_memory()
                bar.update()
        stage.workers.copy_from_first(model)
        return model

    def sample(self, stage: Stage, tokens: int) -> list[Inputs]:
        rng = generator(self.seed, Draw.MOMENTS, stage.number)
        return _batches(drawn(self.feed, tokens, rng), self.feed.device)

    def tokens(self, model: nn.Module, layout: Layout) -> int:
        widest = max((matrix(model, each.reader.module).shape[1] for each in layout.mlps.values()), default=0)
        return max(_FEWEST_TOKENS, round(widest * np.interp(self.images, (64, 256), _ROWS_PER_UNKNOWN)))

    def refit_tokens(self, model: nn.Module, layout: Layout) -> int:
        usual = self.tokens(model, layout)
        affordable = self.minutes * _REFIT_PER_MINUTE / sum(map(torch.numel, model.parameters()))
        return round(np.clip(affordable, usual, _MOST_REFIT * usual))


@dataclass(frozen=True)
class DivergencePricing(Pricing):
    multiple: int = 32  # Of neurons.

    def moves_on(self, model: nn.Module) -> dict[str, Move]:
        moves, tokenizer = super().moves_on(model), notes_of(model).tokenizer
        for move in moves.values():
            if isinstance(move, EvenWidth):
                move.multiple = self.multiple
            if isinstance(move, Vocabulary) and description(tokenizer):
                used = np.unique(np.concatenate([each.ids for each in passages_of(self.cutter.feed)]))
                move.order, move.needed = by_need(tokenizer, used.tolist())
        return moves

    def passes(self, model: nn.Module, graph: Graph, units: int) -> float:
        assert isinstance(self.cutter, Refitting)
        moves, layout = self.settings.shrink, layout_of(model, graph)
        trials = 1.4 * units * (("depth" in moves) + 2 * ("sublayers" in moves)) + 8 * ("width" in moves)
        surveyed = self.cutter.tokens(model, layout) if "width" in moves else 0
        tokens = trials * self._tokens + 2.5 * (surveyed + self.cutter.refit_tokens(model, layout))
        return tokens / _mean_length(self.cutter.feed)

    @property
    def _tokens(self) -> int:
        return max(_FEWEST_TOKENS, self.settings.round_size * _TOKENS_PER_SAMPLE * 2 // 3)

    def _trials(self, stage: Stage, menu: Menu) -> Callable[[tuple[Option, ...]], Any]:
        assert isinstance(self.cutter, Refitting)
        first, feed, surveyed = next(iter(menu.moves.values())), self.cutter.feed, {}
        rng = generator(self.cutter.seed, Draw.TRIALS, stage.number)
        batches = _batches(drawn(feed, self._tokens, rng), feed.device)
        levels = {name: each for (move, name), each in menu.places.items() if move == "width"}
        if levels and isinstance(width := menu.moves["width"], EvenWidth):
            observed = self.cutter.sample(stage, self.cutter.tokens(width.model, width.layout))
            sample, trial = (Layerwise(width.model, width.layout, each) for each in (observed, batches))
            with progress(f"Stage {stage.number}: ranking neurons", len(width.layout.layers), "layer") as bar:
                for surveyed in width.survey(sample, trial, levels):  # noqa: B007
                    stage.workers.stop_if_asked()
                    return_freed_memory()
                    bar.update()

        uncut = CausalTrials(menu.moves, batches, self.settings.rounds, surveyed)

        def after(taken: tuple[Option, ...]) -> CausalTrials:
            if not taken:
                return uncut
            model = replay(first.model, menu.cuts(map(menu.options.index, taken)), first.example)
            moves = moves_on(
                model, first.example, [name for name, move in menu.moves.items() if move.interacts]
            )
            return CausalTrials(moves, batches, self.settings.rounds, {}, uncut)

        return after


@dataclass(frozen=True)
class RequestSelection(Selection):
    def _timed_costs(
        self, stage: Stage, control: Control, model: nn.Module, move: Any, effects: dict[Option, Effect]
    ) -> tuple[Costs, float]:
        """A product's time follows its weights. The head has no part in reading the prompt."""

        def measure() -> list[float]:
            timing = control.time(self.clock.forms(model))
            assert timing.phases
            return [timing.ms[-1], timing.speedup, timing.phases.prompt_share]

        base = control.base
        if base and base.phases and (base.stage or not self.clock.int8):
            whole, speedup, prompt = base.latency_ms, base.speedup, base.phases.prompt_share
        else:
            keys = [f"{self.clock.conditions}: {each}" for each in ("ms", "speed-up", "prompt")]
            whole, speedup, prompt = stage.timings(keys, measure)
        graph, layout = move.structure.graph, move.layout
        costs = np.zeros(len(graph.ops))
        for ops in layout.layers.values():
            costs[[op.index for op in ops]] = [op.macs for op in ops]
            costs[ops[-1].index] += _LAYER_OVERHEAD * math.fsum(op.macs for op in ops)
        head = (1 - prompt) * layout.head.macs / (layout.head.macs + costs.sum())
        costs *= (1 - head) / costs.sum()
        costs[layout.head.index] = head
        return Costs(whole, costs, lambda layer: layer.params), speedup
