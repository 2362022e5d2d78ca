"""Two costlier searches that try to beat the greedy policy, each retrained as the `short` row is."""

import warnings
from collections.abc import Callable, Sequence

import numpy as np
from accuracy import SHORT
from common import cifar_job, cifar_settings, options_with_out, print_hardware
from torch import Tensor, nn

from infoprune import remove_units
from infoprune.greedy import Greedy
from infoprune.modules import batch_statistics, measuring
from infoprune.refit import reestimate_batch_norm, refit
from infoprune.runfiles import RunFiles
from infoprune.scoring import ESTIMATORS
from infoprune.stages import run
from infoprune.stages.chance import Draw, generator
from infoprune.stages.data.rounds import draw_round
from infoprune.stages.job import Job
from infoprune.structure.discovery import analyse

FINALISTS, REFIT_IMAGES = 3, 128


class Search:
    """Judges removals on the images that `--select greedy` uses."""

    def __init__(self, job: Job) -> None:
        config, feed = job.config, job.feeds["train"]
        self.job = job
        sample = draw_round(feed.labels, config.round_size, generator(config.seed, Draw.GREEDY, 1))
        self.images, self.labels = feed.batch(sample)
        others = generator(config.seed, Draw.REFIT, 1).permutation(np.setdiff1d(range(len(feed)), sample))
        self.refit_batches = feed.batch(others[:REFIT_IMAGES])[0].split(32)

    def losses(self, removed: Sequence[str], earlier: dict[str, float]) -> dict[str, float]:
        """What each next removal loses. ResNet-56's removable units all cost the same."""
        job = self.job
        greedy = Greedy(job.original, self.images, self.labels, job.config.score, job.workers.share)
        greedy.remove(removed)
        left = [name for name in job.target.candidates if name not in removed]
        return greedy.step(left, earlier, "macs")[1]

    def score_after_refit(self, removed: Sequence[str]) -> float:
        job = self.job
        model = remove_units(job.original, removed, job.example)
        reestimate_batch_norm(model, self.refit_batches)
        list(refit(model, analyse(model, job.example), job.original, job.structure, self.refit_batches))
        return ESTIMATORS[job.config.score](self._head_input(model), self.labels)

    def _head_input(self, model: nn.Module) -> Tensor:
        seen: list[Tensor] = []
        head = model.get_submodule(self.job.structure.graph.head)
        hook = head.register_forward_pre_hook(lambda _, args: seen.append(args[0]))
        with measuring(model), batch_statistics(model), hook:
            model(self.images)
        return seen[0]


def with_swaps(search: Search) -> list[str]:
    """After the greedy pass, put each unit back in turn and remove the best of all again."""
    removed, losses = [], {}
    for _ in range(SHORT["remove"]):
        losses = search.losses(removed, losses)
        removed.append(min(losses, key=losses.get))
    for name in list(removed):
        removed.remove(name)
        losses = search.losses(removed, {})
        removed.append(min(losses, key=losses.get))
    return removed


def after_refit(search: Search) -> list[str]:
    """At each step, refit without each of greedy's best few, and remove the one that then scores best."""
    removed, losses = [], {}
    for _ in range(SHORT["remove"]):
        losses = search.losses(removed, losses)
        finalists = sorted(losses, key=losses.get)[:FINALISTS]
        removed.append(max(finalists, key=lambda name: search.score_after_refit([*removed, name])))
    return removed


PARTS: dict[str, Callable[[Search], list[str]]] = {"swaps": with_swaps, "after-refit": after_refit}

if __name__ == "__main__":
    options = options_with_out(__doc__, list(PARTS), "output/policies")
    print_hardware(options.device)
    warnings.filterwarnings("ignore", "The validation images")
    options.out.mkdir(parents=True, exist_ok=True)
    for part in options.parts:
        policy = options.out / f"{part}.npy"
        if not policy.exists():
            job = cifar_job(options)
            removed = PARTS[part](Search(job))
            np.save(policy, np.array([name not in removed for name in job.names], np.uint8))
        folder = run(out=options.out / part, policy=policy, epochs=SHORT["epochs"], **cifar_settings(options))
        last = RunFiles(folder).results()[-1]
        print(f"{part}: test {last['test_top1']:.2f}, validation {last['val_top1']:.2f}, {np.load(policy)}")
