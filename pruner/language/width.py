"""Narrowing a causal model: as many neurons or groups of heads go from each layer, as a config says it."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..forward.copying import copied
from ..forward.intercepting import watching
from ..forward.modes import measuring
from ..forward.outputs import agree
from ..moves.elimination import Reading, elimination_errors, regularised
from ..moves.move import Effect, failures
from ..structure.recording import UnrecordableError
from .building import rebuilt
from .depth import CausalMove
from .head import states_of, trial_ids
from .layerwise import Layerwise, Stream, channel_weights, product, token_weights
from .layout import Part, as_weight, matrix

NEURONS, HEADS = "neurons", "heads"
_SHARES = (7 / 8, 3 / 4, 5 / 8, 1 / 2, 3 / 8, 1 / 4)
_WIDTH_SETTINGS = ("intermediate_size", "n_inner", "ffn_dim")

Changes = Mapping[str, Mapping[str, list[int]]]


class EvenWidth(CausalMove):
    """A level is the neurons, or groups of heads that share keys, that a layer keeps. A plan lists them."""

    multiple = 32  # Of neurons: a block of quantised weights.

    @cached_property
    def places(self) -> dict[str, dict[str, Part]]:
        return {NEURONS: self.layout.mlps, HEADS: self.layout.attentions}

    @cached_property
    def ranks(self) -> dict[tuple[str, str], np.ndarray]:
        """By place and layer, once surveyed: its slices, from the first to go to the last."""
        return {}

    def candidates(self) -> dict[str, str | None]:
        names = [name for name, parts in self.places.items() if parts]
        return {name: None if self.levels(name) else self._obstacle(name) for name in names}

    def levels(self, name: str) -> list[int]:
        return [level for level, reason in self._levels[name].items() if not reason]

    def full_level(self, name: str) -> int:
        config: Any = self.model.config
        if name == HEADS:
            return getattr(config, "num_key_value_heads", None) or config.num_attention_heads
        return self.layers[next(iter(self.layout.mlps.values())).reader].inputs

    def effect(self, name: str, level: int) -> Effect:
        effect, whole = Effect(), self.full_level(name)
        for part in self.places[name].values():
            for op in part.writers:
                effect[op] = (replace(own := self.layers[op], outputs=own.outputs * level // whole),)
            effect[part.reader] = (
                replace(own := self.layers[part.reader], inputs=own.inputs * level // whole),
            )
        return effect

    def change(self, name: str, level: int) -> dict[str, list[int]]:
        unranked = np.arange(self.full_level(name))
        return {
            layer: sorted(self.ranks.get((name, layer), unranked)[-level:].tolist())
            for layer in self.places[name]
        }

    def apply(self, changes: Changes) -> nn.Module:
        settings, weights, state = dict[str, int](), {}, self.model.state_dict()
        for name, kept in changes.items():
            settings |= self._settings(name, len(next(iter(kept.values()))))
            for layer, part in self.places[name].items():
                path, columns = part.reader.module, self._columns(name, part, kept[layer])
                weights[f"{path}.weight"] = as_weight(self.model, path, matrix(self.model, path)[:, columns])
                for path in (op.module for op in part.writers):
                    rows = self._rows(name, part, path, kept[layer])
                    weights[f"{path}.weight"] = as_weight(self.model, path, matrix(self.model, path)[rows])
                    weights |= {key: state[key][rows] for key in [f"{path}.bias"] if key in state}
        return rebuilt(self.model, settings, weights)

    def survey(
        self, sample: Layerwise, trial: Layerwise, levels: Mapping[str, Sequence[int]]
    ) -> Iterator[dict[tuple[str, int], Stream]]:
        """Rank each layer's slices on `sample`, and yield `trial`'s stream after that layer at each level.

        In a trial, the slices that stay stand in for the others by ridge regression.
        """
        stream, start = sample.start(), trial.start()
        tried = {(name, level): start for name in levels for level in levels[name]}
        for layer in self.layout.layers:
            parts = {name: self.places[name][layer] for name in levels if layer in self.places[name]}
            covariances, scales = self._observe(sample, layer, parts, stream)
            for name, part in parts.items():
                weight = matrix(self.model, part.reader.module).double() * scales[:, None]
                reading = Reading(weight, torch.cholesky_inverse(torch.linalg.cholesky(covariances[name])))
                errors = elimination_errors([reading], self.full_level(name))
                self.ranks[name, layer] = np.argsort(errors, kind="stable")
            folds = {name: self._folder(name, layer, covariances[name]) for name in parts}
            for (name, level), states in tried.items():
                if name not in parts:
                    tried[name, level] = trial.through([layer], states)
                    continue
                weight = self.model.get_parameter(f"{parts[name].reader.module}.weight")
                whole, weight.data = weight.data, folds[name](level)
                tried[name, level], weight.data = trial.through([layer], states), whole
            yield tried

    def _observe(
        self, sample: Layerwise, layer: str, parts: dict[str, Part], stream: Stream
    ) -> tuple[dict[str, Tensor], Tensor]:
        """Advance the stream. Returns the readers' second moments, and how much each output counts."""
        sums: dict[str, Any] = dict.fromkeys(parts, 0)
        squares: Any = 0
        with watching(self.model, [part.reader.module for part in parts.values()]) as seen:
            for number, (before, mask) in enumerate(zip(stream, sample.masks, strict=True)):
                stream[number] = after = sample.step(layer, number, before)
                weights = token_weights(before, after)[mask]
                squares = squares + (after[mask] * weights).square().sum(0)
                for name, part in parts.items():
                    rows = seen[part.reader.module][0][mask] * weights
                    sums[name] = sums[name] + product(rows, rows)
        count = int(sum(mask.sum() for mask in sample.masks))
        covariances = {name: regularised(each.double() / count, count) for name, each in sums.items()}
        return covariances, channel_weights(squares).double()

    def _folder(self, name: str, layer: str, covariance: Tensor) -> Any:
        """A function from a level to the reader's weight. The levels are nested, so one factor serves all."""
        part = self.places[name][layer]
        order, path = self._columns(name, part, self.ranks[name, layer][::-1].tolist()), part.reader.module
        factor = torch.linalg.cholesky(covariance[order][:, order]).float()
        spread = matrix(self.model, path)[:, order] @ factor

        def folded(level: int) -> Tensor:
            count, weight = len(order) * level // self.full_level(name), torch.zeros_like(spread)
            weight[:, order[:count]] = torch.linalg.solve_triangular(
                factor[:count, :count], spread[:, :count], upper=False, left=False
            )
            return as_weight(self.model, path, weight)

        return folded

    def _columns(self, name: str, part: Part, slices: Sequence[int]) -> list[int]:
        width = self.layers[part.reader].inputs // self.full_level(name)
        return [each * width + n for each in slices for n in range(width)]

    def _rows(self, name: str, part: Part, writer: str, slices: Sequence[int]) -> list[int]:
        """A fused layer writes several sections: gates and values, or queries, keys and values."""
        total, read = len(matrix(self.model, writer)), self.layers[part.reader].inputs
        sections = [total]
        if name == NEURONS:
            sections = [read] * (total // read)
        elif len(part.writers) == 1:
            sections = [read, (total - read) // 2, (total - read) // 2]
        starts, widths = np.cumsum([0, *sections]).tolist(), [n // self.full_level(name) for n in sections]
        return [
            start + each * width + n
            for start, width in zip(starts, widths, strict=False)
            for each in slices
            for n in range(width)
        ]

    def _settings(self, name: str, level: int) -> dict[str, int]:
        config: Any = self.model.config
        if name == NEURONS:
            return {key: level for key in _WIDTH_SETTINGS if hasattr(config, key)}
        heads, read = config.num_attention_heads, next(iter(self.layout.attentions.values())).reader
        return {
            "num_attention_heads": heads * level // self.full_level(name),
            "num_key_value_heads": level,
            "head_dim": self.layers[read].inputs // heads,
        }

    @cached_property
    def _levels(self) -> dict[str, dict[int, str | None]]:
        """Each with the reason why the model cannot take it, or None."""
        found = {}
        for name in (name for name, parts in self.places.items() if parts):
            whole = self.full_level(name)
            step = next((n for n in (self.multiple, 32, 8) if whole >= 3 * n and name == NEURONS), 1)
            levels = sorted(
                {step * round(each * whole / step) for each in _SHARES} - {0, whole}, reverse=True
            )
            levels = [level for level in levels if level < whole]
            # A config may refuse some counts of heads. Widths are all alike to it.
            checked = levels if name == HEADS else levels[-1:]
            reasons = {n: failures([name], partial(self._check, n)).get(name) for n in checked}
            found[name] = {level: reasons.get(level, reasons[checked[-1]]) for level in levels}
        return found

    def _obstacle(self, name: str) -> str:
        return next((each for each in self._levels[name].values() if each), "there are too few of them")

    def _check(self, level: int, names: Sequence[str]) -> None:
        """The narrower model must compute what this one does with the other slices ignored."""
        (name,), ignoring, ids = names, copied(self.model), trial_ids(self.model)
        kept = sorted(np.random.default_rng(0).permutation(self.full_level(name))[:level].tolist())
        narrowed = self.apply({name: dict.fromkeys(self.places[name], kept)})
        for part in self.places[name].values():
            mask = torch.zeros(self.layers[part.reader].inputs, device=ids.device)
            mask[self._columns(name, part, kept)] = 1
            reader = ignoring.get_submodule(part.reader.module)
            reader.register_forward_pre_hook(lambda _, args, mask=mask: (args[0] * mask,))
        with measuring(ignoring):
            if not agree(states_of(narrowed, ids), states_of(ignoring, ids)):
                raise UnrecordableError("the model's code mixes or reorders them")
