"""One pair of models timed again and again, alone and beside processes that keep cores busy."""

import argparse
import os
import subprocess
import sys
import time
import warnings

import common  # noqa: F401  It sets the allocator as the command line does.
import numpy as np
import torch
from results import record

from infoprune import find_units, remove_units
from infoprune.backends.clock import Clock
from infoprune.errors import NoisyTiming
from infoprune.sources.cifar import ResNet


@torch.no_grad()
def by_medians(models: list[torch.nn.Module], example: torch.Tensor, seconds: float) -> float:
    turns, end = [], time.perf_counter() + seconds
    while len(turns) < 7 or time.perf_counter() < end:
        marks = [time.perf_counter(), *((model(example), time.perf_counter())[1] for model in models)]
        turns.append(np.diff(marks))
    before, after = np.median(turns[2:], 0)
    return before / after


def span(speedups: list[float]) -> str:
    return f"{min(speedups):.2f} to {max(speedups):.2f}×"


def main(repeats: int) -> None:
    model, example = ResNet(9, 10, 3).eval(), torch.zeros(1, 3, 32, 32)
    cut = remove_units(model, [unit.name for unit in find_units(model, example)[1::2]], example).eval()
    clock, cores = Clock(model, example), os.cpu_count() or 1
    for busy, threads in ((0, 1), (cores, 1), (0, cores), (1, cores)):
        torch.set_num_threads(threads)
        others = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(busy)]
        ours, plain = [], []
        try:
            for _ in range(repeats):
                ours.append(clock.against_reference(clock.serve(cut), 1))
                plain.append(by_medians([model, cut], example, 1))
        finally:
            for process in others:
                process.kill()
        row = {
            "Busy processes": busy,
            "Threads": threads,
            "Speed-up": span([each.speedup for each in ours]),
            "Warned of noise": f"{sum(each.is_noisy for each in ours)} of {repeats}",
            "By plain medians": span(plain),
        }
        record("noise", row, keys=2)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=8)
    warnings.simplefilter("ignore", NoisyTiming)
    main(parser.parse_args().repeats)
