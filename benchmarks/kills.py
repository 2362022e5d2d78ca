"""SIGKILL runs at random moments, start them again, and compare each with an unbroken run."""

import argparse
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests" / "support"))

from forks import Fork
from harness import differences, finish, start, victim_run, write_digits

from infoprune.stages.report.overview import overview
from infoprune.stages.store.folder import RunFolder


def start_working(words: list[str]) -> Fork:
    """Return once the run holds its folder: a kill during the imports would test nothing."""
    process = start(words)
    for line in process.stdout:
        if "the run in" in line:
            break
    return process


def main(kills: int, seed: int, scratch: Path) -> None:
    chance, data = random.Random(seed), write_digits(scratch / "digits.npz")
    durations, places, runs = {}, Counter(), Counter()
    for workers in (1, 2, 3):
        process = start_working(victim_run(data, scratch / f"unbroken-{workers}", nproc=workers))
        began = time.monotonic()
        process.communicate()
        durations[workers] = time.monotonic() - began
    while places.total() < kills:
        workers, folder = 1 + runs.total() % 3, RunFolder(scratch / "run")
        words = victim_run(data, folder.path, nproc=workers)
        while places.total() < kills:
            process = start_working(words)
            time.sleep(chance.uniform(0, durations[workers] / 4))
            children = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
            subprocess.run(["kill", "-KILL", chance.choice([str(process.pid), *children])], check=False)
            process.communicate()
            if not (place := overview(folder).next if folder.exists() else "stage 0 training"):
                break
            places[place] += 1
            if place == "the report":  # It has no checkpoints, so it could take every remaining kill.
                break
        finish(words)
        if changed := differences(folder.path, scratch / f"unbroken-{workers}"):
            sys.exit(f"On {workers} workers, these differ from the unbroken run: {changed}")
        shutil.rmtree(folder.path)
        runs[workers] += 1
        print(f"{places.total()} kills; identical runs by worker count: {dict(runs)}", flush=True)
    print(dict(sorted(places.items())))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        main(options.kills, options.seed, Path(directory))
