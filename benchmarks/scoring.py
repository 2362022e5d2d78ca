"""Scoring and greedy selection on ResNet-56, against what one would write by hand."""

import copy
import cProfile
import itertools
from argparse import Namespace
from functools import partial

import dcor
import numpy as np
import torch
from common import cifar_job, medians, parser, print_hardware
from torch import Tensor, nn

from infoprune import remove_units, score_units
from infoprune.inference import frozen_copy
from infoprune.modules import batch_statistics
from infoprune.scoring import ESTIMATORS, Scorer
from infoprune.sources.cifar import ResNet
from infoprune.stages.chance import Draw, generator
from infoprune.stages.choosing import select
from infoprune.stages.data.rounds import draw_round
from infoprune.stages.evaluation import predict
from infoprune.stages.job import Job
from infoprune.stages.recovery import recover
from infoprune.structure.taps import masked

Round = tuple[Tensor, Tensor]


def rounds_of(job: Job, count: int) -> list[Round]:
    feed, chance = job.feeds["train"], np.random.default_rng(0)
    return [feed.batch(draw_round(feed.labels, job.config.round_size, chance)) for _ in range(count)]


@torch.inference_mode()
def forward(model: nn.Module, rounds: list[Round], chunk: int, layout: torch.memory_format) -> None:
    for images, _ in rounds:
        for part in images.split(chunk):
            model(part.contiguous(memory_format=layout))


def cost(arguments: Namespace) -> None:
    """`score_units` as called, set-up included, against the fastest of 8 ways to run the model."""
    job = cifar_job(arguments)
    rounds = rounds_of(job, job.config.rounds)
    layouts = {
        layout: copy.deepcopy(job.original).to(memory_format=layout)
        for layout in (torch.contiguous_format, torch.channels_last)
    }
    ways = {
        f"{layout}, {chunk} at once": partial(forward, model, chunk=chunk, layout=layout)
        for (layout, model), chunk in itertools.product(layouts.items(), (16, 32, 64, 200))
    }
    trial = medians({name: partial(way, rounds[:1]) for name, way in ways.items()}, 3)
    fastest = ways[min(trial, key=trial.__getitem__)]
    folded = frozen_copy(fastest.args[0], job.structure.graph, job.example)
    tasks = {
        "plain": partial(fastest, rounds),
        "folded": partial(forward, folded, rounds, **fastest.keywords),
    }
    scores = ("energy", "fisher", "shannon")
    times = medians(tasks | {score: partial(score_units, job.original, rounds, score) for score in scores}, 5)
    for score in scores:
        print(
            f"{score}: {times[score] / times['plain']:.2f}× a plain forward pass, "
            f"{times[score] / times['folded']:.2f}× one with BatchNorm folded; {shares(job, rounds, score)}"
        )


def shares(job: Job, rounds: list[Round], score: str) -> str:
    with cProfile.Profile() as profile:
        score_units(job.original, rounds, score)
    spent = {entry.code: entry.totaltime for entry in profile.getstats()}
    whole, estimator, set_up = (
        spent[function.__code__] for function in (score_units, ESTIMATORS[score], Scorer.__init__)
    )
    return f"{estimator / whole:.0%} in the estimator, {set_up / whole:.0%} in the set-up"


def against_dcor(arguments: Namespace) -> None:
    job = cifar_job(arguments)
    rounds, results = rounds_of(job, 2), {}

    @torch.no_grad()
    def one_unit(name: str, images: Tensor, labels: Tensor) -> float:
        seen: list[Tensor] = []
        branch_end = job.original.get_submodule(f"{name}.bn2")
        with branch_end.register_forward_hook(lambda _module, _args, output: seen.append(output.clone())):
            job.original(images)
        features = seen[0].flatten(1).double().cpu()
        groups = [features[labels == label].numpy() for label in labels.unique()]
        pairs = [
            dcor.energy_distance(a, b, estimation_stat="u_statistic")
            for a, b in itertools.combinations(groups, 2)
        ]
        return float(np.mean(pairs)) / features.shape[1] ** 0.5

    times = medians(
        {
            "ours": lambda: results.update(ours=score_units(job.original, rounds)),
            "dcor": lambda: results.update(
                dcor=[[one_unit(name, *each) for name in job.names] for each in rounds]
            ),
        },
        1,
    )
    error = np.abs(results["ours"] / results["dcor"] - 1).max()
    print(f"energy: {times['dcor'] / times['ours']:.1f}× as fast; largest relative difference {error:.1e}")


def growth(arguments: Namespace) -> None:
    job = cifar_job(arguments)
    rounds = rounds_of(job, 20)
    shallow, deep = (ResNet(blocks, 10, 3).to(job.workers.device) for blocks in (3, 30))
    cases = {
        "2 rounds": (job.original, 2),
        "20 rounds": (job.original, 20),
        "9 units": (shallow, 2),
        "90 units": (deep, 2),
    }
    times = medians(
        {name: partial(score_units, model, rounds[:count]) for name, (model, count) in cases.items()}, 5
    )
    print(f"10× the rounds and images: {times['20 rounds'] / times['2 rounds']:.1f}× the time")
    print(f"10× the units: {times['90 units'] / times['9 units']:.1f}× the time")


def greedy(arguments: Namespace) -> None:
    """Against the whole model for every candidate at every step, on the same images."""
    job, chosen = cifar_job(arguments, remove=15), {}
    feed, config = job.feeds["train"], job.config
    images, labels = feed.batch(
        draw_round(feed.labels, config.round_size, generator(config.seed, Draw.GREEDY, 1))
    )
    images = images.contiguous(memory_format=torch.channels_last)
    model, seen = copy.deepcopy(job.original).to(memory_format=torch.channels_last), []
    model.linear.register_forward_pre_hook(lambda _, args: seen.append(args[0]))

    def information(without: list[str]) -> float:
        with (
            torch.no_grad(),
            batch_statistics(model),
            masked(model, map(job.structure.branches.get, without)),
        ):
            model(images)
        return ESTIMATORS[config.score](seen.pop(), labels)

    def exhaustive() -> None:
        gone = chosen["exhaustive"] = []
        for _ in range(15):
            whole, left = information(gone), [unit for unit in job.units if unit.name not in gone]
            gone.append(
                min(left, key=lambda unit: (whole - information([*gone, unit.name])) / unit.macs).name
            )

    def ours() -> None:
        chosen["ours"] = select(job, 1, job.original, np.empty(0), [])

    times = medians({"ours": ours, "exhaustive": exhaustive}, 1)
    shared = len(set(chosen["ours"]) & set(chosen["exhaustive"]))
    print(
        f"greedy: {times['exhaustive'] / times['ours']:.1f}× as fast; {shared} of 15 units the same",
        flush=True,
    )
    for name, names in chosen.items():
        pruned = remove_units(job.original, names, job.example)
        recover(job, 1, pruned, epochs=0)
        top1 = predict(pruned, job.feeds["test"], job.workers, name).top1
        print(f"  {name}: test top-1 {top1:.2f} after the refit")


PARTS = {"cost": cost, "dcor": against_dcor, "growth": growth, "greedy": greedy}

if __name__ == "__main__":
    options = parser(__doc__, list(PARTS)).parse_args()
    print_hardware(options.device)
    for part in options.parts:
        PARTS[part](options)
