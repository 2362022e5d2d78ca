"""`score_units` on ResNet-56, against a forward pass, against `dcor`, and with ten times the work."""

import copy
import itertools
from argparse import Namespace
from functools import partial

import numpy as np
import torch
from common import cifar_parser, cifar_settings, medians
from results import record
from torch import Tensor, nn
from torchvision import datasets, transforms

from infoprune import find_units, score_units
from infoprune.sources.cifar import ResNet

ROUND_SIZE = 200
Round = tuple[Tensor, Tensor]


def resnet56(options: Namespace) -> nn.Module:
    model, saved = ResNet(9, 10, 3), torch.load(cifar_settings(options)["weights"], "cpu")
    model.load_state_dict({key.removeprefix("module."): each for key, each in saved["state_dict"].items()})
    return model.eval()


def draw_rounds(options: Namespace, count: int) -> list[Round]:
    """Draw rounds with as many images of each class."""
    normalise = transforms.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
    images = datasets.ImageFolder(
        options.data / "train", transforms.Compose([transforms.ToTensor(), normalise])
    )
    rng, classes = np.random.default_rng(0), [np.flatnonzero(np.equal(images.targets, n)) for n in range(10)]
    drawn = (
        np.concatenate([rng.permutation(each)[: ROUND_SIZE // 10] for each in classes]) for _ in range(count)
    )
    return [tuple(torch.utils.data.default_collate([images[index] for index in each])) for each in drawn]


def report(
    work: str, against: str, turns: int, ratio: float | None = None, speedup: float | None = None
) -> None:
    record(
        "scoring",
        {"Work": work, "Against": against, "Turns": turns, "Time ratio": ratio, "Speed-up": speedup},
    )


@torch.inference_mode()
def forward(model: nn.Module, rounds: list[Round], chunk: int, layout: torch.memory_format) -> None:
    for images, _ in rounds:
        for part in images.split(chunk):
            model(part.contiguous(memory_format=layout))


def cost(options: Namespace) -> None:
    """Time `score_units` with its set-up, against the fastest of 8 ways to run the model."""
    model, rounds = resnet56(options), draw_rounds(options, 8)
    ways = {
        f"{layout}, {chunk}": partial(
            forward, copy.deepcopy(model).to(memory_format=layout), chunk=chunk, layout=layout
        )
        for layout in (torch.contiguous_format, torch.channels_last)
        for chunk in (16, 32, 64, ROUND_SIZE)
    }
    trial = medians({name: partial(way, rounds[:1]) for name, way in ways.items()}, min(3, options.turns))
    scores = {score: partial(score_units, model, rounds, score) for score in ("shannon", "energy", "fisher")}
    times = medians(
        {"plain": partial(ways[min(trial, key=trial.__getitem__)], rounds)} | scores, options.turns
    )
    for score in scores:
        report(f"`{score}`, 8 rounds", "A forward pass", options.turns, ratio=times[score] / times["plain"])


def against_dcor(options: Namespace) -> None:
    import dcor

    model, rounds, found = resnet56(options), draw_rounds(options, 2), {}
    units = [unit.name for unit in find_units(model, rounds[0][0][:1])]

    @torch.no_grad()
    def one_unit(name: str, images: Tensor, labels: Tensor) -> float:
        seen: list[Tensor] = []
        branch_end = model.get_submodule(f"{name}.bn2")
        with branch_end.register_forward_hook(lambda _module, _args, output: seen.append(output.clone())):
            model(images)
        features = seen[0].flatten(1).double()
        groups = [features[labels == label].numpy() for label in labels.unique()]
        pairs = itertools.combinations(groups, 2)
        distances = [dcor.energy_distance(a, b, estimation_stat="u_statistic") for a, b in pairs]
        return float(np.mean(distances)) / features.shape[1] ** 0.5

    tasks = {
        "ours": lambda: found.update(ours=score_units(model, rounds, "energy")),
        "dcor": lambda: found.update(dcor=[[one_unit(name, *each) for name in units] for each in rounds]),
    }
    times = medians(tasks, 1)
    against = (
        f"A pass for each unit, and `dcor`; equal to {np.abs(found['ours'] / found['dcor'] - 1).max():.1e}"
    )
    report("`energy`, 2 rounds", against, 1, speedup=times["dcor"] / times["ours"])


def growth(options: Namespace) -> None:
    model, rounds = resnet56(options), draw_rounds(options, 20)
    tasks = {
        "2 rounds": partial(score_units, model, rounds[:2]),
        "20 rounds": partial(score_units, model, rounds),
        "9 units": partial(score_units, ResNet(3, 10, 3), rounds[:2]),
        "90 units": partial(score_units, ResNet(30, 10, 3), rounds[:2]),
    }
    times = medians(tasks, options.turns)
    for more, fewer in (("20 rounds", "2 rounds"), ("90 units", "9 units")):
        report(more, fewer, options.turns, ratio=times[more] / times[fewer])


ROWS = {"cost": cost, "dcor": against_dcor, "growth": growth}

if __name__ == "__main__":
    parser = cifar_parser(__doc__, ROWS)
    parser.add_argument("--turns", type=int, default=5)
    options = parser.parse_args()
    for row in options.rows:
        ROWS[row](options)
