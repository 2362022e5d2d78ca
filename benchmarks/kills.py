"""SIGKILL runs at random moments, start them again, and compare each with an unbroken run."""

import argparse
import os
import random
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests" / "support"))

from forks import Fork
from harness import differences, finish, start, victim_run, write_digits
from results import record

from infoprune.stages.report.overview import overview
from infoprune.stages.store.folder import RunFolder

PHASES = ("stage 0", "scoring", "selection", "retraining", "report")


def start_working(words: list[str]) -> Fork:
    """Return once the run holds its folder: a kill during the imports would test nothing."""
    process = start(words)
    for line in process.stdout:
        if "the run in" in line:
            break
    return process


def kill_runs(workers: int, kills: int, rng: random.Random, data: Path) -> None:
    """Kill one process at a time, the launcher or a worker, over as many runs as that takes."""
    unbroken, folder = data.with_name(f"unbroken-{workers}"), RunFolder(data.with_name("run"))
    process = start_working(victim_run(data, unbroken, nproc=workers))
    began = time.monotonic()
    process.communicate()
    seconds, words = time.monotonic() - began, victim_run(data, folder.path, nproc=workers)
    places, runs, identical = Counter(), 0, 0
    while places.total() < kills:
        place = None
        # The report has no checkpoints, so it could take every remaining kill.
        while places.total() < kills and place != "the report":
            process = start_working(words)
            time.sleep(rng.uniform(0, seconds / 4))
            with suppress(FileNotFoundError, ProcessLookupError):  # It has just finished.
                children = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
                os.kill(int(rng.choice([process.pid, *children])), signal.SIGKILL)
            process.communicate()
            if not (place := overview(folder).next if folder.exists() else "stage 0"):
                break
            places[next((each for each in PHASES if each in place), "other")] += 1
        finish(words)
        if changed := differences(folder.path, unbroken):
            print(f"On {workers} workers, these differ from the unbroken run: {changed}")
        runs, identical = runs + 1, identical + (not changed)
        shutil.rmtree(folder.path)
    row = {"Workers": workers, "Kills": places.total(), "Runs": runs, "Bit-identical": identical}
    record("kills", row | {f"In {phase}": places[phase] for phase in PHASES})
    if identical < runs:
        sys.exit(1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=34, help="for each number of workers")
    parser.add_argument("--workers", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        digits, rng = write_digits(Path(scratch, "digits.npz")), random.Random(options.seed)
        for count in options.workers:
            kill_runs(count, options.kills, rng, digits)
