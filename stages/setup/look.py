"""A look before the work: what a run has understood, and what seems wrong with it."""

import math

from infoprune.errors import some
from infoprune.saved.records import Result, Run

from ..config.settings import IN_MEMORY, Config
from ..console import counted, say, warn
from ..data.feed import Feed

_EFFECTS = {
    ("train", "val"): "so validation accuracy flatters",
    ("train", "test"): "so test accuracy flatters",
    ("val", "test"): "so the test images have a say in the result",
}


def describe_input(run: Run, config: Config) -> None:
    model = "your nn.Module" if config.model == IN_MEMORY else config.model or "resnet20"
    weights = {
        "trained": config.weights or "its own",
        "new head": f"{config.weights or 'its own'}, with a new head for these classes",
        "scratch": "as it is built (no --weights)",
    }[run.origin]
    sizes = ", ".join(
        f"{run.images[name]:,} {name}" for name in ("train", "val", "test") if name in run.images
    )
    given = run.preprocessing
    mean, std = (" ".join(f"{value:.4g}" for value in each) for each in (given.mean, given.std))
    resize = (
        f", cut from a resize to {'×'.join(map(str, given.resize.to))} ({given.resize.mode})"
        if given.resize
        else ""
    )
    say(f"  Model:   {model}, with {counted(len(run.units), 'unit')}")
    say(f"  Weights: {weights}")
    say(f"  Images:  {sizes}")
    say(f"  Classes: {len(run.classes):,} ({some(run.classes, 5)})")
    say(
        f"  Input:   {'×'.join(map(str, given.shape))}{' BGR' if given.bgr else ''}{resize}; mean {mean}, "
        f"std {std}"
    )
    if run.val_flatters:
        decides = (
            ""
            if config.max_drop is None
            else " --max-drop rests on it, so it may stop too early or too late."
        )
        warn(
            "The validation images are cut from the training images, which the starting weights have "
            f"probably seen, so validation accuracy flatters.{decides} Each stage keeps its final "
            "weights. Pass --val for an honest figure."
        )


def warn_of_overlap(feeds: dict[str, Feed]) -> None:
    digests = {name: feed.digests() for name, feed in feeds.items()}
    for (first, second), effect in _EFFECTS.items():
        known = set(digests.get(first, ()))
        if shared := sum(each in known for each in digests.get(second, ())):
            warn(
                f"{shared:,} of the {len(feeds[second]):,} {second} images are also among the {first} "
                f"images, {effect}. Look for files that were copied or listed twice."
            )


def warn_if_seen(start: Result, run: Run) -> None:
    """Validation accuracy far above the test's. This only informs: no choice rests on it."""
    if start.test_top1 is None or run.val_flatters or run.origin != "trained":
        return
    share = start.test_top1 / 100
    error = 100 * math.sqrt(share * (1 - share) * (1 / run.images["val"] + 1 / run.images["test"]))
    if start.val_top1 - start.test_top1 > max(3, 4 * error):
        warn(
            f"The starting model scores {start.val_top1:.1f}% on validation but {start.test_top1:.1f}% on "
            "test. Its weights have probably seen the validation images, or the test images are of another "
            "kind."
        )
