"""What retraining on photos and texts gains from its frozen teacher, its cache and bf16.

Weights do not change a step's time, so no model is fine-tuned first.
"""

import argparse
import itertools
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from common import medians
from results import record
from workbench import Workbench

from infoprune import remove_units
from infoprune.stages.training.distill import Teacher
from infoprune.stages.training.optimizers import Schedule


class Comparisons:
    def __init__(self, options: argparse.Namespace, stack: ExitStack) -> None:
        self.options, self.stack = options, stack

    def jpeg(self) -> None:
        bench, steps = self._on_photos("resnet18"), [0, 1, 2]
        ours, bare = self._steps(bench, None, steps), self._steps(bench, None, steps, resident=True)
        self._compare(
            "ResNet-18, with random views and mixup", ours, "Bare steps on one resident batch", bare
        )

    def photo_teacher(self) -> None:
        bench = self._on_photos("resnet50")
        ours, plain = (self._steps(bench, each, [0]) for each in (bench.teacher(), bench.plain_teacher()))
        self._compare("Distilling ResNet-50", ours, "A channels-last teacher in every step", plain)

    def text_teacher(self) -> None:
        """Train on one batch of typical length, as often as a default run would see it."""
        bench = Workbench({"model": "hf:distilbert/distilbert-base-uncased", "data": self.options.texts})
        steps = bench.trainer.batches(1).usual_steps()[:1] * round(bench.method.recover.epochs)
        uncached = bench.teacher()
        uncached.room = 0
        ours, plain = (self._steps(bench, each, steps) for each in (bench.teacher(), uncached))
        self._compare(
            f"Distilling DistilBERT for {len(steps)} epochs", ours, "A teacher pass in every step", plain
        )

    def bf16(self) -> None:
        benches = (self._on_photos("resnet18", precision=each) for each in ("auto", "fp32"))
        auto, full = (self._steps(each, each.teacher(), [0]) for each in benches)
        self._compare(
            "Distilling ResNet-18 with `--precision auto`", auto, "`--precision fp32`", full, "bf16"
        )

    def _on_photos(self, model: str, **settings: Any) -> Workbench:
        data = {
            "data": self.options.photos / "train.txt",
            "val": self.options.photos / "val.txt",
            "label_column": 2,
        }
        return Workbench({"model": f"timm:{model}.a1_in1k", "image_size": 160} | data | settings)

    def _steps(
        self, bench: Workbench, teacher: Teacher | None, steps: list[int], resident: bool = False
    ) -> Callable[[], None]:
        """Make a task of these steps, for a third of the units. `resident` repeats one ready batch."""
        trainer, units = bench.trainer, bench.method.score.units
        student = remove_units(bench.original, set(units) - set(units[::3]), bench.example)
        schedule = Schedule(1, trainer.task.recipe.optimizer, 1e-5)
        stepper, layout = self.stack.enter_context(
            trainer.stepping(student, schedule, teacher, bench.workers)
        )
        stream = trainer.stream(replace(trainer.batches(1), blends=True), bench.workers, layout)
        ready = itertools.repeat(next(stream.of(range(1))))

        def take() -> None:
            if teacher:
                teacher.cache.clear()
            for step in steps:
                stepper(ready if resident else stream.of(range(step, step + 1)), stream.shares, 1)

        return take

    def _compare(
        self,
        work: str,
        ours: Callable[[], None],
        against: str,
        theirs: Callable[[], None],
        table: str = "recovery",
    ) -> None:
        turns = self.options.turns
        times = medians({"ours": ours, "theirs": theirs}, turns)
        record(
            table,
            {"Work": work, "Against": against, "Turns": turns, "Speed-up": times["theirs"] / times["ours"]},
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="+", choices=["jpeg", "photo-teacher", "text-teacher", "bf16"])
    parser.add_argument("--photos", type=Path, required=True, help="holds train.txt and val.txt")
    parser.add_argument("--texts", type=Path, required=True, help="a labelled table, or a folder of them")
    parser.add_argument("--turns", type=int, default=5)
    options = parser.parse_args()
    for row in options.rows:
        with ExitStack() as stack:
            getattr(Comparisons(options, stack), row.replace("-", "_"))()
