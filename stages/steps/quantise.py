"""A stage's model as an int8 file: calibrated, with sensitive layers in float, and perhaps fine-tuned."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn
from torch.utils import _pytree as pytree

from infoprune.backends.backend import Backend, Quantiser, Ranges
from infoprune.errors import counted
from infoprune.forward.copying import copied
from infoprune.forward.inputs import Inputs, chunks, map_tensors, rows
from infoprune.forward.logits import Logits
from infoprune.forward.padding import mask_of, real_rows
from infoprune.forward.resizing import as_taken
from infoprune.quantise.fake import FakeQuantize
from infoprune.structure.graph import record_graph

from ..console import progress, say, warn
from ..data.feed import Feed
from ..export.model_file import metadata
from ..store.stage import Stage
from ..tasks.evaluation import Forward, evaluate
from ..tasks.task import Task
from ..workers.seeds import Draw, generator
from .climb import Step
from .recover import Recovery

_SAMPLES = 256  # To calibrate on, and as many to check on.
_RANKING_SAMPLES = 64
_BATCH = 8
_MOST_IN_FLOAT = 0.2  # Of the layers.
_WORTH_SPARING = 0.5  # The most that layers in float may leave of the divergence.
TOLERANCE = 0.02  # In nats: the divergence of the int8 file's answers from the float one's.
_BEARABLE = 4.0  # Times the tolerance. Past that, sparing a layer is worth missing the speed-up.


class Int8File(NamedTuple):
    content: Any
    layers: int  # That run in integers.
    in_float: dict[str, float]  # The layers left so, each with what quantising it alone would lose.
    divergence: float | None
    fine_tuned: bool


class SpeedLimits(NamedTuple):
    """What layers in float may cost a file. Each is a speed-up, or 0 for none."""

    speedup_of: Callable[[bytes], float]
    target: float  # Given up only to mend a file that is far off.
    least: float  # Never given up: the stage would be for nothing.

    def allow(self, content: bytes, slower: bytes, is_bearable: bool) -> bool:
        if self.least and self.speedup_of(slower) < self.least:
            return False
        return not (
            is_bearable and self.target and self.speedup_of(content) >= self.target > self.speedup_of(slower)
        )


@dataclass(frozen=True)
class Quantisation:
    seed: int
    task: Task
    train: Feed
    backend: Backend
    recovery: Recovery

    def forward(self, content: bytes) -> Forward:
        source = Logits(self.recovery.original, self.task.graph.squashed)
        return Forward.of_file(self.backend, content, source)

    @property
    def tolerance(self) -> float:
        """Among many classes there is more information, and most of it moves without changing the answer."""
        return TOLERANCE * max(1, math.log(max(1, len(self.task.classes))) / 2)

    def __call__(
        self, stage: Stage, model: nn.Module, val: Feed, limits: SpeedLimits, step: Step
    ) -> tuple[bytes, Int8File]:
        """Return the model's float file and its int8 file. `val` is at the size that those take."""
        say(f"Stage {stage.number}: quantising")
        stage.is_at("calibrating")
        exact, quantiser, candidates = self._calibrated(stage, model, val)
        inputs = val.batch(self._drawn(stage, val))[0]
        divergence = partial(self._divergence, inputs, self._rows(exact, inputs))
        ranges, plain = stage.workers.on_first(lambda: self._closest(quantiser, candidates, divergence))
        # Mending a file takes as long as a brief training. A stage on the way gets that if it is picked.
        tolerance = self.tolerance * (_BEARABLE if step.work == "cut" and step.later else 1)
        content, error, worst = self._sparing_the_most_sensitive(
            stage, quantiser, ranges, plain, divergence, limits, tolerance
        )
        in_float = {quantiser.layers[name]: loss for name, loss in worst.items()}

        is_tuned = False
        if error > tolerance and self.recovery.epochs:
            tuned, faked = copied(model), quantiser.layer_ranges(ranges, worst)
            with FakeQuantize(tuned, record_graph(tuned, val.example()), faked):
                self.recovery.train_fake_quantized(stage, tuned, step)
            # It has learnt to rely on the clipping of these ranges, and may be far off without.
            again = self.backend.quantiser(self._exported(stage, tuned, val))
            spared = [name for name, path in again.layers.items() if path in in_float]
            other = again.quantised(ranges, spared)
            content = max((content, other), key=partial(self._steady_metric, stage, val))
            if is_tuned := content is other:
                error = stage.workers.on_first(lambda: divergence(other))
        kernels = quantiser.integer_layers(content)
        if (unfused := len(quantiser.layers) - len(worst) - kernels) > 0:
            warn(f"{counted(unfused, 'layer')} will run in float: {self.backend.title} has no int8 kernel.")
        return exact, Int8File(content, kernels, in_float, error, is_tuned)

    def _drawn(self, stage: Stage, feed: Feed) -> np.ndarray:
        return generator(self.seed, Draw.CALIBRATION, stage.number).permutation(len(feed))[:_SAMPLES]

    def _exported(self, stage: Stage, model: nn.Module, val: Feed) -> bytes:
        described = metadata(self.task.classes, val.preprocessing, self.task.gives(val.preprocessing))
        return stage.workers.on_first(lambda: self.backend.export(model.eval(), val.example(), described))

    def _calibrated(self, stage: Stage, model: nn.Module, val: Feed) -> tuple[bytes, Quantiser, list[Ranges]]:
        workers, content = stage.workers, self._exported(stage, model, val)
        quantiser, chosen = self.backend.quantiser(content), self._drawn(stage, self.train)
        parts = np.array_split(chosen, math.ceil(len(chosen) / _BATCH))[workers.rank :: workers.count]
        batches = [as_taken(model, self.train.batch(part)[0]) for part in parts]
        candidates = quantiser.calibrate(batches, workers.gathered)
        workers.stop_if_asked()
        return content, quantiser, candidates

    def _closest(
        self, quantiser: Quantiser, candidates: list[Ranges], divergence: Callable[..., float]
    ) -> tuple[Ranges, tuple[bytes, float]]:
        """The ranges that do best, with their file and its divergence. Tighter ones cost no speed."""
        chosen, best = 0, (b"", math.inf)
        for index, ranges in enumerate(candidates):
            error = divergence(content := quantiser.quantised(ranges))
            if error < best[1]:
                chosen, best = index, (content, error)
            if error <= self.tolerance or chosen < index:
                break
        return candidates[chosen], best

    def _sparing_the_most_sensitive(
        self,
        stage: Stage,
        quantiser: Quantiser,
        ranges: Ranges,
        plain: tuple[bytes, float],
        divergence: Callable[..., float],
        limits: SpeedLimits,
        tolerance: float,
    ) -> tuple[bytes, float, dict[str, float]]:
        """From the `plain` file and its divergence to another, with the loss of each layer left in float."""
        workers, names = stage.workers, list(quantiser.layers)
        most = min(len(names) - 1, max(2, int(_MOST_IN_FLOAT * len(names))))

        def attempt(spared: list[str]) -> tuple[bytes, float]:
            content = quantiser.quantised(ranges, spared)
            return content, divergence(content)

        content, error = plain
        if error <= tolerance or most < 1:
            return content, error, {}
        own = math.ceil(len(names) / workers.count)
        with progress(f"Stage {stage.number}: ranking layers", own, "layer") as bar:

            def alone(name: str) -> np.ndarray:
                bar.update()
                file = quantiser.quantised(ranges, set(names) - {name})
                return np.array([divergence(file, _RANKING_SAMPLES)])

            losses = dict(zip(names, workers.share(names, alone)[:, 0].tolist(), strict=True))
        ranked, count = sorted(names, key=losses.__getitem__, reverse=True), 0
        while error > tolerance and count < most:
            more = min(most, count + 1 + count // 2)
            slower, left = workers.on_first(partial(attempt, ranked[:more]))
            if not limits.allow(content, slower, error <= _BEARABLE * self.tolerance):
                break
            content, error, count = slower, left, more
        if self.recovery.epochs and error > max(tolerance, _WORTH_SPARING * plain[1]):
            # The loss is spread over many layers. Fine-tuning mends that, and costs no speed.
            return *plain, {}
        return content, error, {name: losses[name] for name in ranked[:count]}

    def _rows(self, content: bytes, inputs: Inputs) -> Any:
        forward = self.forward(content)
        parts = (
            map_tensors(partial(real_rows, mask=mask_of(each)), forward.output(each))
            for each in chunks(inputs, forward.chunk)
        )
        return pytree.tree_map(lambda *each: torch.cat(each), *parts)

    def _divergence(self, inputs: Inputs, wanted: Any, content: bytes, count: int = _SAMPLES) -> float:
        output = self._rows(content, rows(inputs, 0, count))
        wanted = pytree.tree_map(lambda own, other: other[: len(own)], output, wanted)
        return float(self.task.distillation_loss(output, wanted, 1).nan_to_num(1e9, 1e9))

    def _steady_metric(self, stage: Stage, val: Feed, content: bytes) -> float:
        found = evaluate(self.forward(content), self.task, val, stage.workers, "Validating")
        return found.metrics.get("steady", found.metric)
