"""What a user might do in place of pruning with infoprune. Each gets the same minutes, choosing included."""

import copy
import tempfile
import time
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import onnx
import torch
from common import method_of, top1
from onnxruntime.quantization import CalibrationMethod, QuantType, quantize_dynamic, quantize_static
from torch import nn

from infoprune.moves.size import CANDIDATES, INPUT, Size
from infoprune.stages.tasks.evaluation import evaluate_file
from infoprune.stages.training.distill import PHOTOS, Teacher
from infoprune.stages.training.optimizers import Schedule, default_rate
from infoprune.stages.training.step_timing import step_seconds
from infoprune.stages.workers.group import Workers

FINE_TUNING_PACE = 0.5  # Of retraining's rate, as in stage 0.


class Peers:
    """For one row: the clock starts when this is made. Testing is not on the clock, as it is in our rows."""

    def __init__(self, settings: dict[str, Any], minutes: float) -> None:
        self.deadline = time.monotonic() + 60 * minutes
        self.method, self.stage = method_of(settings, Workers(torch.device("cpu")))
        self.original, self.structure = self.method.original, self.method.recovery.structure
        self.stopwatch, self.measure = self.method.target.stopwatch, self.method.measure

    def plain_int8(self) -> str:
        """ONNX Runtime's quantiser, per channel and in 8 bits, as it does best on validation."""
        folder, feed, start = Path(tempfile.mkdtemp()), self.method.score.feed, self.stopwatch.start
        source, target = folder / "float.onnx", folder / "int8.onnx"
        proto = onnx.load_from_string(start.content)
        del proto.graph.value_info[:]
        onnx.save(proto, source)
        chosen = np.random.default_rng(0).permutation(len(feed))[:128]

        def quantised(calibration: CalibrationMethod | None) -> bytes:
            batches = ({"images": feed.batch(part)[0].numpy()} for part in np.split(chosen, 16))
            if calibration is None:
                quantize_dynamic(source, target, ["MatMul"], per_channel=True)
            else:
                reader = SimpleNamespace(get_next=lambda: next(batches, None))
                quantize_static(
                    source,
                    target,
                    reader,
                    per_channel=True,
                    activation_type=QuantType.QUInt8,
                    calibrate_method=calibration,
                )
            return target.read_bytes()

        def accuracy(split: str, content: bytes) -> float:
            task, feeds = self.measure.task, self.measure.feeds
            return evaluate_file(content, False, task, feeds[split], self.stage.workers, split).metric

        is_convolutional = sum(node.op_type == "Conv" for node in proto.graph.node) > 1
        kinds = [CalibrationMethod.MinMax, CalibrationMethod.Percentile] if is_convolutional else [None]
        best = max(map(quantised, kinds), key=partial(accuracy, "val"))
        speedup = self.stopwatch.against_start(start._replace(content=best), 2).speedup
        return f"{speedup:.2f}×, test {accuracy('test', best):.2f}"

    def torch_pruning(self, speedup: float) -> str:
        """Every block's inner channels by magnitude, as few as are fast enough, and then our distillation."""
        import torch_pruning

        layers = [
            sorted((op for op in each.ops if op.macs), key=lambda op: op.index)
            for each in self.structure.branches.values()
        ]
        inner = {op.module for each in layers for op in each[:-1]}
        pinned = [
            each
            for path, each in self.original.named_modules()
            if isinstance(each, (nn.Conv2d, nn.Linear)) and path not in inner
        ]

        def narrowed(ratio: float) -> nn.Module:
            model, fixed = copy.deepcopy((self.original, pinned))
            importance, example = torch_pruning.importance.GroupMagnitudeImportance(p=2), self.method.example
            # It would leave a layer whole, rather than round it down to nothing.
            ratios = {each: min(ratio, 1 - 16 / len(each.weight)) for each in map(model.get_submodule, inner)}
            torch_pruning.pruner.BasePruner(
                model, example, importance, pruning_ratio_dict=ratios, ignored_layers=fixed, round_to=16
            ).step()
            return model

        low, high = 0.0, 0.95
        for _ in range(7):
            middle = (low + high) / 2
            is_enough = self.stopwatch.speedup(narrowed(middle)) >= speedup
            low, high = (low, middle) if is_enough else (middle, high)
        return self._trained(narrowed(high), self._teacher(), pace=1)

    def smaller_input(self, speedup: float) -> str:
        """The whole view with as many pixels as are fast enough, fine-tuned on the labels."""
        return self._trained(self._fast_enough(self.original, INPUT, speedup), None, FINE_TUNING_PACE)

    def distilled(self, student_settings: dict[str, Any], speedup: float) -> str:
        """A smaller model that is already fine-tuned, shrunk or trimmed as does best on validation."""
        student = method_of(student_settings, self.stage.workers)[0].original
        model = max((self._fast_enough(student, way, speedup) for way in CANDIDATES), key=self._validated)
        teacher = self._teacher()
        teacher.places, teacher.weights, teacher.head = [], {}, None  # The two share only their logits.
        return self._trained(model, teacher, FINE_TUNING_PACE)

    def _fast_enough(self, model: nn.Module, way: str, speedup: float) -> nn.Module:
        size = Size(model, self.method.example)
        models = (size.apply({way: [side, side]}) for side in range(size.size[0], 0, -8))
        return next(each for each in models if self.stopwatch.speedup(each) >= speedup)

    def _teacher(self) -> Teacher:
        return Teacher(self.original, self.structure, self.method.example, self.measure.task, PHOTOS)

    def _validated(self, model: nn.Module) -> float:
        return top1(self.method, self.stage, model, "val")

    def _trained(self, model: nn.Module, teacher: Teacher | None, pace: float) -> str:
        trainer, rate = self.method.recovery.trainer, pace * default_rate("muon", self.original)
        step = step_seconds(trainer, self.stage, model, Schedule(1, "muon", rate), teacher)[0]
        epochs = (self.deadline - time.monotonic()) / (step * trainer.steps_per_epoch)
        trainer.train(self.stage, model, Schedule(epochs, "muon", rate), teacher)
        return (
            f"{self.stopwatch.speedup(model):.2f}×, validation {self._validated(model):.2f}, "
            f"test {top1(self.method, self.stage, model):.2f}, after {epochs:.1f} epochs"
        )
