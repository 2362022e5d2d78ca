"""How the search's time grows with the units, and its peak memory. Each case has a process of its own."""

import argparse
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from common import print_hardware
from photos import lists_in

from infoprune.stages import run

# The model, and the images' side. The weights do not matter to the time.
CASES = {"resnet20": 32, "resnet56": 32, "resnet110": 32, "timm:resnet50.a1_in1k": 224}


def peak() -> str:
    return f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9:.2f} GB"


def measure(model: str, data: Path) -> None:
    """From the scores to the confirmed plan, for `--shrink all --runtime onnx --speedup 2`."""
    lists = lists_in(data)
    del lists["test"]
    settings = lists | {"image_size": CASES[model], "train_epochs": 0, "out": tempfile.mkdtemp()}
    settings |= {"shrink": "all", "runtime": "onnx", "latency_threads": 1, "speedup": 2}
    run(model, stop_after="score", **settings)
    print(f"{model}, until it is scored: {peak()}", flush=True)
    began = time.monotonic()
    run(model, stop_after="select", **settings)
    print(f"{model}: {time.monotonic() - began:.0f} s, {peak()}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=list(CASES), metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--data", type=Path, required=True, help="the Grocery Store photos")
    options = parser.parse_args()
    if len(options.cases) == 1:
        print_hardware("cpu")
        measure(options.cases[0], options.data)
    else:
        for case in options.cases:
            subprocess.run([sys.executable, __file__, case, "--data", options.data], check=True)
