"""One pair of models timed again and again, alone and beside processes that keep every core busy."""

import os
import subprocess
import sys
import time
import warnings

import numpy as np
import torch
from common import print_hardware

from infoprune import find_units, remove_units
from infoprune.backends.clock import Clock
from infoprune.errors import NoisyTiming
from infoprune.sources.cifar import ResNet

REPEATS = 8


@torch.no_grad()
def by_medians(models: list[torch.nn.Module], example: torch.Tensor, seconds: float) -> float:
    turns, end = [], time.perf_counter() + seconds
    while len(turns) < 7 or time.perf_counter() < end:
        marks = [time.perf_counter(), *((model(example), time.perf_counter())[1] for model in models)]
        turns.append(np.diff(marks))
    before, after = np.median(turns[2:], 0)
    return before / after


def main() -> None:
    model, example = ResNet(9, 10, 3).eval(), torch.zeros(1, 3, 32, 32)
    pair = [model, remove_units(model, [unit.name for unit in find_units(model, example)[1::2]], example)]
    cores = os.cpu_count() or 1
    for busy, threads in ((0, 1), (cores, 1), (0, cores), (1, cores)):
        torch.set_num_threads(threads)
        others = [subprocess.Popen([sys.executable, "-c", "while True: pass"]) for _ in range(busy)]
        try:
            timings = [(Clock().time(pair, example, 1), by_medians(pair, example, 1)) for _ in range(REPEATS)]
        finally:
            for process in others:
                process.kill()
        ours, plain = [each.speedup for each, _ in timings], [each for _, each in timings]
        print(
            f"{busy} busy, {threads} threads: {min(ours):.2f} to {max(ours):.2f}×, "
            f"{sum(each.is_noisy for each, _ in timings)} of {REPEATS} called noisy; "
            f"plain medians {min(plain):.2f} to {max(plain):.2f}×"
        )


if __name__ == "__main__":
    warnings.simplefilter("ignore", NoisyTiming)
    print_hardware("cpu")
    main()
