"""A small pretrained model with a large teacher, against the same model fine-tuned alone.

The peer trains until validation stops improving, and is then quantised. The teacher is the stage 0 of
a run, such as one of `start.py`.
"""

import argparse
from pathlib import Path
from typing import Any

from common import finish, flags_of
from results import record

from infoprune.backends.clock import Clock, Served
from infoprune.forward.inputs import example_of
from infoprune.forward.resizing import as_taken
from infoprune.runs.loading import load_unwrapped
from infoprune.runs.reader import RunFiles
from infoprune.runs.records import Result


def served(files: RunFiles, result: Result) -> Served:
    model, example = load_unwrapped(files, result, None), example_of(files.run().preprocessing)
    if result.file:
        return Served(files.served(result), as_taken(model, example))
    return Clock(model, example, "onnx").start


def main(options: argparse.Namespace) -> None:
    teacher = RunFiles(options.teacher)
    shared: dict[str, Any] = {
        name: teacher.run().config[name] for name in ("data", "val", "test", "label_column")
    }
    shared |= {
        "model": options.model,
        "image_size": options.image_size,
        "device": "cpu",
        "latency_threads": 1,
    }
    flags = {"preset": "deploy", "speedup": options.speedup, "minutes": options.minutes}
    ours = finish(options.out / "taught", teacher=options.teacher, **shared | flags)
    peer = finish(options.out / "alone", remove=0, quantize="int8", **shared)
    name = options.model.rpartition(":")[2]
    rows = {
        "The teacher": (teacher, teacher.results()[0], None),
        f"`{name}`, fine-tuned alone": (peer.files, peer.start, None),
        "The same, in int8 where that is faster": (peer.files, peer.result, peer.minutes),
        "Taught, and uncut": (ours.files, ours.start, None),
        f"Taught, with {flags_of(flags)}": (ours.files, ours.result, ours.minutes),
    }
    first = served(teacher, teacher.results()[0])
    clock = Clock(*first, "onnx", threads=1)
    for title, (files, result, minutes) in rows.items():
        speedup = (
            clock.time_served([first, served(files, result)], 5).speedup if files is not teacher else 1.0
        )
        row = {"Model": title, "Minutes": minutes, "Speed-up": speedup}
        record("teacher", row | {"Validation top-1": result.val, "Test top-1": result.test})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--teacher", type=Path, required=True)
    parser.add_argument("--model", required=True)
    parser.add_argument("--image-size", type=int)
    parser.add_argument("--speedup", type=float, required=True)
    parser.add_argument("--minutes", type=float, required=True)
    parser.add_argument("--out", type=Path, required=True)
    main(parser.parse_args())
