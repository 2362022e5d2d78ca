"""A stage's model as an int8 file: calibrated on training images, with its frailest layers left in float."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from infoprune.forward.logits import as_logits
from infoprune.forward.resizing import as_taken
from infoprune.runtimes import RUNTIMES

from ..console import counted, progress, say, warn
from ..data.feed import Feed
from ..store.stage import Stage
from ..tasks import Task
from ..workers.seeds import Draw, generator

if TYPE_CHECKING:
    from infoprune.quantise.int8 import Quantiser, Ranges

_CALIBRATION_IMAGES = 256
_CHECKED_IMAGES = 256
_RANKING_IMAGES = 64
_BATCH = 8
TOLERANCE = 0.02  # In nats: the divergence of the int8 file's answers from the float one's.


class Int8File(NamedTuple):
    content: bytes
    layers: int  # That run in integers.
    in_float: dict[str, float]  # The layers left so, each with what quantising it alone would lose.
    divergence: float


@dataclass(frozen=True)
class Quantisation:
    seed: int
    task: Task
    train: Feed
    squashed: bool

    def __call__(self, stage: Stage, model: nn.Module, content: bytes, val: Feed) -> Int8File:
        """`content` is the model's float file, and `val` is at that file's size."""
        from infoprune.quantise.int8 import Quantiser, integer_kernels  # ONNX is optional.
        from infoprune.quantise.ranges import calibrate

        say(f"Stage {stage.number}: quantising")
        workers, quantiser = stage.workers, Quantiser(content)
        chance = generator(self.seed, Draw.CALIBRATION, stage.number)
        chosen = chance.permutation(len(self.train))[:_CALIBRATION_IMAGES]
        parts = np.array_split(chosen, math.ceil(len(chosen) / _BATCH))[workers.rank :: workers.count]
        ranges = calibrate(
            quantiser, [as_taken(model, self.train.batch(part)[0]) for part in parts], workers.gathered
        )
        workers.stop_if_asked()

        images = val.batch(chance.permutation(len(val))[:_CHECKED_IMAGES])[0]
        wanted, losses, worst = self._logits(content, images), dict[str, float](), list[str]()
        while True:
            quantised = workers.on_first(lambda: quantiser.quantised(ranges, worst))  # noqa: B023
            divergence = workers.on_first(lambda: self._divergence(quantised, images, wanted))  # noqa: B023
            count = len(worst) + 1 + len(worst) // 2
            if divergence <= TOLERANCE or count > len(quantiser.layers) / 2:
                break
            losses = losses or self._layer_losses(stage, quantiser, ranges, images[:_RANKING_IMAGES], wanted)
            worst = sorted(losses, key=losses.__getitem__, reverse=True)[:count]
        kernels = integer_kernels(quantised)
        if (unfused := len(quantiser.layers) - len(worst) - kernels) > 0:
            warn(f"ONNX Runtime has no int8 kernel for {counted(unfused, 'layer')}, which it runs in float.")
        return Int8File(
            quantised, kernels, {quantiser.layers[name]: losses[name] for name in worst}, divergence
        )

    def _layer_losses(
        self, stage: Stage, quantiser: "Quantiser", ranges: "Ranges", images: Tensor, wanted: Tensor
    ) -> dict[str, float]:
        names = list(quantiser.layers)
        with progress(
            f"Stage {stage.number}: ranking layers", math.ceil(len(names) / stage.workers.count), "layer"
        ) as bar:

            def alone(name: str) -> np.ndarray:
                content = quantiser.quantised(ranges, set(names) - {name})
                bar.update()
                return np.array([self._divergence(content, images, wanted[: len(images)])])

            return dict(zip(names, stage.workers.share(names, alone)[:, 0].tolist(), strict=True))

    def _divergence(self, content: bytes, images: Tensor, wanted: Tensor) -> float:
        return float(
            self.task.distillation_loss(self._logits(content, images), wanted, 1).nan_to_num(1e9, 1e9)
        )

    def _logits(self, content: bytes, images: Tensor) -> Tensor:
        """One image at a time, since a matrix product's range follows all that it is given."""
        runner = RUNTIMES["onnx"].open(content, torch.get_num_threads())
        return as_logits(torch.cat([runner(each) for each in images.split(1)]), self.squashed)
