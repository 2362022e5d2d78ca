"""How well the pick and the verdict do, by resampling the stored answers of finished runs.

Each draw takes a validation set from a run's held-out samples, picks a stage on it, and judges that stage on
the samples that are left. The baseline is the rule of the last release. It needs no model and no data.

    python benchmarks/picking.py --curves FOLDER_OF_RUN_FOLDERS
"""

import argparse
import math
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np
from results import record

from infoprune.runs.reader import RunFiles
from infoprune.runs.records import Result
from infoprune.stages.judge.change import paired_loss
from infoprune.stages.judge.choice import choice_of
from infoprune.stages.judge.curve import Curve
from infoprune.stages.judge.estimate import from_samples
from infoprune.stages.judge.evidence import EVIDENCE
from infoprune.stages.judge.pick import Goal, pick

MARGIN = 0.5  # A miss is a pick that loses so much more than the limit.
OURS, RELEASE, RAW = "The curve", "Release 0.1", "As measured"


class Outcome(NamedTuple):
    is_miss: bool
    speed: float  # As a share of that of the fastest stage that truly holds.
    says_holds: bool
    is_wrong: bool  # It says `holds`, and the loss is past the limit.


def by_tries(stages: list[Result], lost: np.ndarray, steady: np.ndarray, limit: float) -> int:
    """Take the release's five tries: stride on from a stage that holds, and bisect below one that fails.

    A try is the stage whose speed is nearest to its aim. Of stages with one shape, it is the last trained.
    """
    holds = np.maximum(lost, steady) <= limit + 1e-9
    shapes = {(each.macs, each.params): each for each in stages[1:]}
    uncut = shapes.pop((stages[0].macs, stages[0].params), None)  # int8 alone, which was no try.
    best, ceiling = uncut if uncut and holds[uncut.stage] else stages[0], math.inf
    for _ in range(5):
        stride = 2 if best.macs < stages[0].macs and steady[best.stage] <= 0 else 1.5
        aim = math.sqrt(best.speedup * ceiling) if ceiling < math.inf else best.speedup * stride
        if not (left := [each for each in shapes.values() if best.speedup < each.speedup < ceiling]):
            break
        tried = min(left, key=lambda each: abs(math.log(each.speedup / aim)))
        best, ceiling = (tried, ceiling) if holds[tried.stage] else (best, tried.speedup)
    return best.stage


def draw(
    stages: list[Result], quality: np.ndarray, steady: np.ndarray, rows: np.ndarray, limit: float
) -> dict[str, Outcome]:
    """Pick by each rule on these samples, and judge on the others."""
    seen, smoothed, speeds = quality[:, rows], steady[:, rows], np.array([each.speedup for each in stages])
    rest = (quality.sum(1) - seen.sum(1)) / (quality.shape[1] - len(rows))
    true, lost, steadily = (each[0] - each for each in (rest, seen.mean(1), smoothed.mean(1)))
    losses, errors = from_samples(seen, smoothed)
    picks = {
        OURS: pick(Curve(stages, [0, *losses], [0, *errors]), Goal(max_drop=limit)),
        RELEASE: by_tries(stages, lost, steadily, limit),
        RAW: int(np.argmax(speeds * (lost <= limit + 1e-9))),
    }
    outcomes = {}
    for rule, stage in picks.items():
        loss = paired_loss(seen[0], seen[stage], 100 / len(rows), len(stages) - 1)
        holds = stage > 0 and loss.against(limit) == "holds"
        speed = speeds[stage] / speeds[true <= limit].max()
        outcomes[rule] = Outcome(true[stage] > limit + MARGIN, speed, holds, holds and true[stage] > limit)
    return outcomes


def resampled(
    stages: list[Result], quality: np.ndarray, steady: np.ndarray, size: int, draws: int, limit: float = 1
) -> dict[str, Outcome]:
    """Give each rule's mean outcome, from `[stages, samples]` of points."""
    rng = np.random.default_rng(size)
    found = [
        draw(stages, quality, steady, rng.permutation(quality.shape[1])[:size], limit) for _ in range(draws)
    ]
    return {rule: Outcome(*np.mean([each[rule] for each in found], 0).tolist()) for rule in found[0]}


def curves_in(folder: Path) -> Iterator[tuple[str, list[Result], np.ndarray, np.ndarray]]:
    for path in sorted(each.parents[1] for each in folder.glob(f"*/stage_01/{EVIDENCE}")):
        files = RunFiles(path)
        if files.run().config["max_drop"] is None:
            continue
        choice = choice_of(files, files.timings_here())
        # A collapse was found on the run's own validation samples, which a draw must not know of.
        stages = [each.model_copy(update={"failure": None}) for each in choice.curve.stages]
        evidence = [files.arrays(each.stage, EVIDENCE) for each in stages]
        splits = ["test"] if choice.run.val_flatters else ["val", "test"]
        quality, steady = (
            np.array(
                [np.concatenate([each[f"{split}_{name}"] for split in splits]) for each in evidence], float
            )
            for name in ("quality", "steady")
        )
        yield path.name, stages, quality, steady


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--curves", type=Path, required=True)
    parser.add_argument("--draws", type=int, default=2000)
    parser.add_argument("--limits", type=float, nargs="+", default=[1], help="of --max-drop")
    arguments = parser.parse_args()
    for (name, stages, quality, steady), size in product(curves_in(arguments.curves), (250, 1000)):
        for limit in arguments.limits:
            found = resampled(stages, quality, steady, size, arguments.draws, limit)
            row = {"Curve": f"{name}, {len(stages) - 1} stages", "Drawn": size, "Limit": f"{limit:g}"}
            for rule, mean in found.items():
                row[f"{rule}: speed, misses"] = f"{mean.speed:.0%}, {mean.is_miss:.1%}"
            row["`holds`: said, wrongly"] = f"{found[OURS].says_holds:.1%}, {found[OURS].is_wrong:.1%}"
            record("picking", row, keys=3)


if __name__ == "__main__":
    main()
