"""Scoring and greedy selection on ResNet-56, against what one would write by hand."""

import copy
import cProfile
import itertools
from argparse import Namespace
from functools import partial

import dcor
import numpy as np
import torch
from common import cifar_method, medians, parser, print_hardware, top1
from torch import Tensor, nn

from infoprune import find_units, remove_units, score_units
from infoprune.forward.frozen import Frozen
from infoprune.forward.modes import batch_statistics
from infoprune.search import ESTIMATORS
from infoprune.search.unit_scores import Scorer
from infoprune.sources.cifar import ResNet
from infoprune.stages.data.rounds import draw_round
from infoprune.stages.method import Method
from infoprune.stages.workers.seeds import Draw, generator
from infoprune.structure.taps import masked

Round = tuple[Tensor, Tensor]


def rounds_of(method: Method, count: int) -> list[Round]:
    feed, chance = method.score.feed, np.random.default_rng(0)
    return [
        feed.batch(draw_round(feed.labels, method.score.settings.round_size, chance)) for _ in range(count)
    ]


@torch.inference_mode()
def forward(model: nn.Module, rounds: list[Round], chunk: int, layout: torch.memory_format) -> None:
    for images, _ in rounds:
        for part in images.split(chunk):
            model(part.contiguous(memory_format=layout))


def cost(arguments: Namespace) -> None:
    """`score_units` as called, set-up included, against the fastest of 8 ways to run the model."""
    method, _ = cifar_method(arguments)
    rounds = rounds_of(method, method.score.settings.rounds)
    layouts = {
        layout: copy.deepcopy(method.original).to(memory_format=layout)
        for layout in (torch.contiguous_format, torch.channels_last)
    }
    ways = {
        f"{layout}, {chunk} at once": partial(forward, model, chunk=chunk, layout=layout)
        for (layout, model), chunk in itertools.product(layouts.items(), (16, 32, 64, 200))
    }
    trial = medians({name: partial(way, rounds[:1]) for name, way in ways.items()}, 3)
    fastest = ways[min(trial, key=trial.__getitem__)]
    folded = Frozen(fastest.args[0], method.recovery.structure.graph, method.example).model
    tasks = {
        "plain": partial(fastest, rounds),
        "folded": partial(forward, folded, rounds, **fastest.keywords),
    }
    scores = ("energy", "fisher", "shannon")
    times = medians(
        tasks | {score: partial(score_units, method.original, rounds, score) for score in scores}, 5
    )
    for score in scores:
        print(
            f"{score}: {times[score] / times['plain']:.2f}× a plain forward pass, "
            f"{times[score] / times['folded']:.2f}× one with BatchNorm folded; "
            f"{shares(method, rounds, score)}"
        )


def shares(method: Method, rounds: list[Round], score: str) -> str:
    with cProfile.Profile() as profile:
        score_units(method.original, rounds, score)
    spent = {entry.code: entry.totaltime for entry in profile.getstats()}
    whole, estimator, set_up = (
        spent[function.__code__] for function in (score_units, ESTIMATORS[score], Scorer.__init__)
    )
    return f"{estimator / whole:.0%} in the estimator, {set_up / whole:.0%} in the set-up"


def against_dcor(arguments: Namespace) -> None:
    method, _ = cifar_method(arguments)
    rounds, results = rounds_of(method, 2), {}

    @torch.no_grad()
    def one_unit(name: str, images: Tensor, labels: Tensor) -> float:
        seen: list[Tensor] = []
        branch_end = method.original.get_submodule(f"{name}.bn2")
        with branch_end.register_forward_hook(lambda _module, _args, output: seen.append(output.clone())):
            method.original(images)
        features = seen[0].flatten(1).double().cpu()
        groups = [features[labels == label].numpy() for label in labels.unique()]
        pairs = [
            dcor.energy_distance(a, b, estimation_stat="u_statistic")
            for a, b in itertools.combinations(groups, 2)
        ]
        return float(np.mean(pairs)) / features.shape[1] ** 0.5

    times = medians(
        {
            "ours": lambda: results.update(ours=score_units(method.original, rounds)),
            "dcor": lambda: results.update(
                dcor=[[one_unit(name, *each) for name in method.score.units] for each in rounds]
            ),
        },
        1,
    )
    error = np.abs(results["ours"] / results["dcor"] - 1).max()
    print(f"energy: {times['dcor'] / times['ours']:.1f}× as fast; largest relative difference {error:.1e}")


def growth(arguments: Namespace) -> None:
    method, stage = cifar_method(arguments)
    rounds = rounds_of(method, 20)
    shallow, deep = (ResNet(blocks, 10, 3).to(stage.workers.device) for blocks in (3, 30))
    cases = {
        "2 rounds": (method.original, 2),
        "20 rounds": (method.original, 20),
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
    (method, stage), chosen = cifar_method(arguments, remove=15), {}
    feed, config = method.score.feed, method.score.settings
    images, labels = feed.batch(
        draw_round(feed.labels, config.round_size, generator(method.score.seed, Draw.GREEDY, 1))
    )
    images = images.contiguous(memory_format=torch.channels_last)
    model, seen = copy.deepcopy(method.original).to(memory_format=torch.channels_last), []
    model.linear.register_forward_pre_hook(lambda _, args: seen.append(args[0]))

    def information(without: list[str]) -> float:
        with (
            torch.no_grad(),
            batch_statistics(model),
            masked(model, map(method.recovery.structure.branches.get, without)),
        ):
            model(images)
        return ESTIMATORS[config.score](seen.pop(), labels)

    units = find_units(method.original, method.example)

    def exhaustive() -> None:
        gone = chosen["exhaustive"] = []
        for _ in range(15):
            whole, left = information(gone), [unit for unit in units if unit.name not in gone]
            gone.append(
                min(left, key=lambda unit: (whole - information([*gone, unit.name])) / unit.macs).name
            )

    def ours() -> None:
        chosen["ours"] = method.select.units_to_remove(stage, method.original, np.empty(0), [])

    times = medians({"ours": ours, "exhaustive": exhaustive}, 1)
    shared = len(set(chosen["ours"]) & set(chosen["exhaustive"]))
    print(
        f"greedy: {times['exhaustive'] / times['ours']:.1f}× as fast; {shared} of 15 units the same",
        flush=True,
    )
    for name, names in chosen.items():
        pruned = remove_units(method.original, names, method.example)
        method.recovery.recover(stage, pruned, epochs=0)
        accuracy = top1(method, stage, pruned)
        print(f"  {name}: test top-1 {accuracy:.2f} after the refit")


PARTS = {"cost": cost, "dcor": against_dcor, "growth": growth, "greedy": greedy}

if __name__ == "__main__":
    options = parser(__doc__, list(PARTS)).parse_args()
    print_hardware(options.device)
    for part in options.parts:
        PARTS[part](options)
