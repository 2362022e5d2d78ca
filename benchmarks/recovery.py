"""What retraining on photos and texts gains from its frozen teacher, its caches and bf16.

Weights do not change a step's time, so no model is fine-tuned first.
"""

import argparse
import itertools
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from common import medians, method_of, plain_teacher_of, print_hardware, teacher_of

from infoprune import remove_units
from infoprune.stages.config.settings import usual_optimizer
from infoprune.stages.method import Method
from infoprune.stages.training.distill import PHOTOS, TEXTS, Teacher
from infoprune.stages.training.optimizers import Schedule
from infoprune.stages.workers.group import Workers

WORKERS = Workers(torch.device("cpu"))
TURNS = 5


def method_for(**settings: Any) -> Method:
    return method_of(settings, WORKERS)[0]


def on_photos(options: argparse.Namespace, model: str, **settings: Any) -> Method:
    data = {"data": options.photos / "train.txt", "val": options.photos / "val.txt", "label_column": 2}
    return method_for(model=f"timm:{model}.a1_in1k", image_size=160, **data, **settings)


def steps_of(
    stack: ExitStack, method: Method, teacher: Teacher | None, steps: list[int], resident: bool = False
) -> Callable[[], None]:
    """Takes these steps with a student that has a third of the units. `resident` repeats one ready batch."""
    trainer, units = method.recovery.trainer, method.score.units
    student = remove_units(method.original, set(units) - set(units[::3]), method.example)
    recipe = Schedule(1, usual_optimizer(trainer.reads_texts), 1e-5)
    stepper, layout = stack.enter_context(trainer.stepping(student, recipe, teacher, WORKERS))
    batches = trainer.batches(1)
    stream = trainer.stream(replace(batches, blends=True), WORKERS, layout)
    ready = itertools.repeat(next(stream.of(range(1))))

    def take() -> None:
        if teacher:
            teacher.cache.clear()
        for step in steps:
            stepper(ready if resident else stream.of(range(step, step + 1)), stream.shares, 1)

    return take


def compare(stack: ExitStack, **tasks: Callable[[], None]) -> None:
    with stack:
        (name, ours), (other, theirs) = medians(tasks, TURNS).items()
    print(f"{name}: {theirs / ours:.2f}× as fast as {other}", flush=True)


def jpeg(options: argparse.Namespace) -> None:
    method, stack, steps = on_photos(options, "resnet18"), ExitStack(), [0, 1, 2]
    compare(
        stack,
        augmented=steps_of(stack, method, None, steps),
        resident=steps_of(stack, method, None, steps, resident=True),
    )


def bf16(options: argparse.Namespace) -> None:
    stack = ExitStack()
    methods = {each: on_photos(options, "resnet18", precision=each) for each in ("auto", "fp32")}
    print(f"auto means {methods['auto'].recovery.trainer.settings.precision.replace('auto', 'fp32')} here")
    compare(
        stack,
        **{name: steps_of(stack, each, teacher_of(each, PHOTOS), [0]) for name, each in methods.items()},
    )


def photo_teacher(options: argparse.Namespace) -> None:
    method, stack = on_photos(options, "resnet50"), ExitStack()
    ours, plain = teacher_of(method, PHOTOS), plain_teacher_of(method, PHOTOS)
    compare(stack, frozen=steps_of(stack, method, ours, [0]), plain=steps_of(stack, method, plain, [0]))


def text_teacher(options: argparse.Namespace) -> None:
    """One batch of typical length, as often as a default run would see it."""
    method, stack = method_for(model="hf:distilbert/distilbert-base-uncased", data=options.texts), ExitStack()
    steps = method.recovery.trainer.batches(1).usual_steps()[:1] * round(method.recovery.epochs)
    ours, plain = teacher_of(method, TEXTS), teacher_of(method, TEXTS)
    plain.room = 0
    print(f"{len(steps)} epochs")
    compare(stack, cached=steps_of(stack, method, ours, steps), plain=steps_of(stack, method, plain, steps))


PARTS = {"jpeg": jpeg, "bf16": bf16, "photo-teacher": photo_teacher, "text-teacher": text_teacher}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=PARTS, metavar="PART", help=f"of: {', '.join(PARTS)}")
    parser.add_argument("--photos", type=Path, required=True, help="holds train.txt and val.txt")
    parser.add_argument("--texts", type=Path, required=True, help="a labelled table, or a folder of them")
    arguments = parser.parse_args()
    print_hardware("cpu")
    for part in arguments.parts:
        PARTS[part](arguments)
