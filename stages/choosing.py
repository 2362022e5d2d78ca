"""A stage's scores and policy, shared among workers and saved as they come."""

from collections.abc import Callable, Sequence
from functools import cache

import numpy as np
import torch
from torch import nn

from infoprune.greedy import Greedy
from infoprune.latency import latencies_ms
from infoprune.scoring import Scorer
from infoprune.selection import RULES
from infoprune.units import remove_units

from .chance import Draw, generator
from .console import progress
from .data.rounds import draw_round
from .folder import array_bytes
from .job import Job

_DECISION_SECONDS = 1.0  # Spent timing each cut that a speed-up target considers.


def score(job: Job, stage: int, model: nn.Module) -> np.ndarray:
    """`[rounds, units]`, with NaN for the units that earlier stages removed."""
    config, workers, feed = job.config, job.workers, job.feeds["train"]
    if (scores := workers.on_first(lambda: job.folder.array(stage, "scores.npy"))) is not None:
        return scores
    checkpoints = job.checkpoints(stage, "scoring")
    scorer = Scorer(model, job.example, config.score)
    saved = checkpoints.latest()
    rows = saved["rows"].numpy() if saved else np.zeros((0, len(scorer.names)))

    def draw(number: int) -> np.ndarray:
        return draw_round(feed.labels, config.round_size, generator(config.seed, Draw.ROUND, stage, number))

    first = draw(0)

    @cache
    def score_first() -> np.ndarray:
        return scorer(*feed.batch(first))

    def score_round(number: int) -> np.ndarray:
        # A round can hold a small data set whole, and then there is nothing new to score.
        positions = draw(number)
        return score_first() if set(positions) == set(first) else scorer(*feed.batch(positions))

    with progress(f"Stage {stage}: scoring", config.rounds, "round", len(rows)) as bar:
        while len(rows) < config.rounds:
            workers.stop_if_asked()
            numbers = range(len(rows), config.rounds)[: workers.count]
            rows = np.concatenate([rows, workers.share(numbers, score_round, len(scorer.names))])
            checkpoints.save(len(rows), {"rows": torch.from_numpy(rows)})
            bar.update(len(numbers))
    scores = np.full((config.rounds, len(job.units)), np.nan)
    scores[:, [job.names.index(name) for name in scorer.names]] = rows
    workers.on_first(lambda: job.folder.add(stage, {"scores.npy": array_bytes(scores)}))
    return scores


def select(job: Job, stage: int, model: nn.Module, scores: np.ndarray, before: list[str]) -> list[str]:
    """The units that this stage removes, in the order that the rule chose them."""
    if chosen := job.workers.on_first(lambda: job.folder.manifest(stage).get("chosen")):
        return chosen
    left = [name for name in job.target.candidates if name not in before]
    files = {}

    def is_enough(names: Sequence[str]) -> bool:
        return job.target.is_met(
            [*before, *names], stage, lambda removed: measured_speedup(job, stage, removed)
        )

    rule = "rank" if job.config.policy else job.config.select
    if rule == "greedy":
        chosen, losses = _greedily(job, stage, model, left, is_enough)
        files["greedy.npy"] = array_bytes(losses)
    else:
        means = scores[:, [job.names.index(name) for name in left]].mean(0)
        for count in range(1, len(left) + 1):
            chance = generator(job.config.seed, Draw.POLICY, stage)
            chosen = [left[position] for position in RULES[rule](means, count, chance)]
            if is_enough(chosen):
                break
    assert chosen
    removed = {*before, *chosen}
    files["policy.npy"] = array_bytes(np.array([name not in removed for name in job.names], np.uint8))
    job.workers.on_first(lambda: job.folder.add(stage, files, chosen=chosen))
    return chosen


def _greedily(
    job: Job, stage: int, model: nn.Module, left: list[str], is_enough: Callable[[Sequence[str]], bool]
) -> tuple[list[str], np.ndarray]:
    config, workers, feed = job.config, job.workers, job.feeds["train"]
    checkpoints = job.checkpoints(stage, "selection")
    state = checkpoints.latest() or {"chosen": [], "losses": []}
    chosen, losses = state["chosen"], state["losses"]

    def share(names: Sequence[str], measure: Callable[[str], np.ndarray]) -> np.ndarray:
        rows = []
        for start in range(0, len(names), workers.count):
            workers.stop_if_asked()
            rows.append(workers.share(names[start : start + workers.count], measure))
        return np.concatenate(rows)

    sample = draw_round(feed.labels, config.round_size, generator(config.seed, Draw.GREEDY, stage))
    greedy = Greedy(model, *feed.batch(sample), config.score, share)
    cost = "params" if job.target.kind == "params" else "macs"
    with progress(f"Stage {stage}: selecting", None, "unit", len(chosen)) as bar:
        while not chosen or not is_enough(chosen):
            greedy.remove([name for name in chosen if name in greedy.structure.branches])
            name, loss = greedy.step(
                [name for name in left if name not in chosen], losses[-1] if losses else {}, cost
            )
            chosen.append(name)
            losses.append(loss)
            checkpoints.save(len(chosen), state)
            bar.update()
    return chosen, np.array([[step.get(name, np.nan) for name in job.names] for step in losses])


def time_cut(job: Job, removed: Sequence[str]) -> float:
    pruned = remove_units(job.original, removed, job.example)
    before, after = latencies_ms(
        [job.original, pruned], job.example, job.config.latency_batch, _DECISION_SECONDS
    )
    return before / after


def measured_speedup(job: Job, stage: int, removed: Sequence[str]) -> float:
    """Timed once and stored, so that a resumed run decides as an unbroken one would."""

    def stored_or_timed() -> float:
        timings = job.folder.manifest(stage).get("timings", {})
        key = f"batch {job.config.latency_batch} without {' '.join(sorted(removed))}"
        if key not in timings:
            timings[key] = time_cut(job, removed)
            job.folder.add(stage, {}, timings=timings)
        return timings[key]

    job.workers.stop_if_asked()
    return job.workers.on_first(stored_or_timed)
