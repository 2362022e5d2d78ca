"""What a user might do in place of pruning with infoprune. Each way returns its row's figures."""

import copy
import time
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any

import numpy as np
import onnx
from torch import nn
from workbench import Workbench, plain_int8

from infoprune.moves.size import Margins, Size
from infoprune.stages.training.distill import Teacher
from infoprune.stages.training.optimizers import Schedule, default_rate
from infoprune.stages.training.step_timing import step_seconds

FINE_TUNING_RATE = 0.5  # Of retraining's, as in stage 0.


class Peers:
    """For one row: the minutes run from when this is made. Testing is on top of them."""

    def __init__(self, settings: dict[str, Any], minutes: float) -> None:
        self.deadline = time.monotonic() + 60 * minutes
        self.bench = Workbench(settings)

    def plain_int8(self) -> dict[str, Any]:
        """Use ONNX Runtime's quantiser, with the calibration that does best on validation."""
        from onnxruntime.quantization import CalibrationMethod, QuantType, quantize_dynamic, quantize_static

        content, feed = self.bench.clock.start.content, self.bench.trainer.feed
        if sum(node.op_type == "Conv" for node in onnx.load_from_string(content).graph.node) <= 1:
            return self._figures(plain_int8(content, quantize_dynamic, op_types_to_quantize=["MatMul"]))
        chosen = np.random.default_rng(0).permutation(len(feed))[: min(128, len(feed) // 8 * 8)]

        def calibrated(method: CalibrationMethod) -> bytes:
            batches = ({"images": feed.batch(part)[0].numpy()} for part in chosen.reshape(-1, 8))
            return plain_int8(
                content,
                quantize_static,
                calibration_data_reader=SimpleNamespace(get_next=partial(next, batches, None)),
                activation_type=QuantType.QUInt8,
                calibrate_method=method,
            )

        files = map(calibrated, [CalibrationMethod.MinMax, CalibrationMethod.Percentile])
        return self._figures(max(files, key=partial(self.bench.metric, split="val")))

    def torch_pruning(self, speedup: float) -> dict[str, Any]:
        """Drop as few of every block's inner channels by magnitude as will do, and distil as we do."""
        import torch_pruning

        original = self.bench.original
        layers = [
            sorted((op for op in each.ops if op.macs), key=lambda op: op.index)
            for each in self.bench.trainer.structure.branches.values()
        ]
        inner = {op.module for each in layers for op in each[:-1]}
        pinned = [
            each
            for path, each in original.named_modules()
            if isinstance(each, (nn.Conv2d, nn.Linear)) and path not in inner
        ]

        def narrowed(ratio: float) -> nn.Module:
            model, fixed = copy.deepcopy((original, pinned))
            importance, example = torch_pruning.importance.GroupMagnitudeImportance(p=2), self.bench.example
            # It would leave a layer whole, rather than round it down to nothing.
            ratios = {each: min(ratio, 1 - 16 / len(each.weight)) for each in map(model.get_submodule, inner)}
            torch_pruning.pruner.BasePruner(
                model, example, importance, pruning_ratio_dict=ratios, ignored_layers=fixed, round_to=16
            ).step()
            return model

        low, high = 0.0, 0.95
        for _ in range(7):
            middle = (low + high) / 2
            low, high = (low, middle) if self.bench.speedup(narrowed(middle)) >= speedup else (middle, high)
        return self._trained(narrowed(high), self.bench.teacher(), 1)

    def smaller_input(self, speedup: float) -> dict[str, Any]:
        """Keep the whole view with as many pixels as are fast enough, and fine-tune on the labels."""
        return self._trained(self._fast_enough(self.bench.original, Size, speedup), None, FINE_TUNING_RATE)

    def distilled(self, speedup: float, student_settings: dict[str, Any]) -> dict[str, Any]:
        """Teach a smaller, fine-tuned model, whose input is shrunk or trimmed as does best on validation."""
        student = Workbench(student_settings).original
        models = (self._fast_enough(student, way, speedup) for way in (Size, Margins))
        teacher = self.bench.teacher()
        teacher.places, teacher.weights, teacher.head = [], {}, None  # The two share only their logits.
        return self._trained(
            max(models, key=partial(self.bench.metric, split="val")), teacher, FINE_TUNING_RATE
        )

    def _fast_enough(self, model: nn.Module, way: type[Size], speedup: float) -> nn.Module:
        move = way(model, self.bench.example)
        models = (move.apply({move.place: [side, side]}) for side in range(move.size[0], 0, -8))
        return next(each for each in models if self.bench.speedup(each) >= speedup)

    def _trained(self, model: nn.Module, teacher: Teacher | None, rate_share: float) -> dict[str, Any]:
        trainer, stage = self.bench.trainer, self.bench.stage
        # Our own rows mirror the photos only where that is harmless, and so do these.
        trainer = replace(trainer, mirrors=self.bench.method.recover.probes.mirroring_is_harmless)
        rate = rate_share * default_rate("muon", self.bench.original, None)
        step = step_seconds(trainer, stage, model, Schedule(1, "muon", rate), teacher)[0]
        epochs = max(0, self.deadline - time.monotonic()) / (step * trainer.steps_per_epoch)
        trainer.train(stage, model, Schedule(epochs, "muon", rate), teacher)
        return {"Epochs": epochs} | self._figures(model)

    def _figures(self, model: nn.Module | bytes) -> dict[str, Any]:
        return {
            "Speed-up": self.bench.speedup(model, 2),
            "Validation top-1": self.bench.metric(model, "val"),
            "Test top-1": self.bench.metric(model, "test"),
        }
