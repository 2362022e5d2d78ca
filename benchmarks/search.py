"""How the search's time grows with the model, and its peak memory. Each case has a process of its own.

The images are the built-in digits, enlarged, and the models are not trained: neither changes the work.
"""

import argparse
import resource
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from common import scratch, seconds
from results import record

from infoprune.runs.reader import RunFiles
from infoprune.stages import run

SIDES = {"resnet20": 32, "resnet56": 32, "resnet110": 32, "timm:resnet50.a1_in1k": 224}


def measure(model: str) -> dict[str, Any]:
    """Time the way from the scores to the confirmed plan."""
    settings = {"image_size": SIDES[model], "train_epochs": 0, "out": scratch(), "device": "cpu"}
    settings |= {"shrink": "all", "runtime": "onnx", "latency_threads": 1, "speedup": 2}
    files = RunFiles(run(model, stop_after="score", **settings))
    taken = seconds(lambda: run(model, stop_after="select", **settings))
    return {
        "Model": f"`{model}` at {SIDES[model]}",
        "Units": len(files.run().units),
        "Seconds": round(taken),
        "Peak, GB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9,
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", choices=SIDES)
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:
        for row in pool.map(measure, parser.parse_args().models):
            record("search", row)
