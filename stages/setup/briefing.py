"""A look before the work: what a run has understood, and what seems wrong with it."""

import math

from infoprune.errors import counted, some
from infoprune.forward.whole import dense_part
from infoprune.runs.records import Preprocessing, Result, Run, Signature

from ..config.fields import IN_MEMORY
from ..console import say, warn
from ..model.config import ModelConfig
from ..tasks.own import OwnTask
from ..tasks.task import Task


def describe_input(run: Run, config: ModelConfig, task: Task) -> None:
    model = "your nn.Module" if config.model == IN_MEMORY else config.model or "resnet20"
    weights = {
        "trained": config.weights or "its own",
        "new head": f"{config.weights or 'its own'}, with a new head for these classes",
        "scratch": "as it is built (no --weights)",
    }[run.origin]
    sizes = ", ".join(
        f"{run.images[name]:,} {name}" for name in ("train", "val", "test") if name in run.images
    )
    say(f"  Model:   {model}, with {counted(len(run.units), 'unit')}")
    say(f"  Weights: {weights}")
    if config.teacher:
        say(f"  Teacher: stage 0 of {config.teacher}, which speed and quality count against")
    say(f"  {run.noun.title() + ':':9}{sizes}")
    if any(run.copies.values()):
        say(f"  Copies:  {', '.join(f'{n:,} {name}' for name, n in run.copies.items())}, which are left out")
    if isinstance(task, OwnTask) and (part := dense_part(task.original)):
        say(f"  Pruned:  the model's dense part ({some(part.calls, 5)}), which is timed and exported alone")
    if task.goal:
        say(f"  Task:    {'with no labels, ' * (task.reads == 'none')}{task.goal}")
    if run.classes:
        say(f"  Classes: {len(run.classes):,} ({some(run.classes, 5)})")
    say(f"  Input:   {_input_in_words(run.preprocessing)}")
    if run.val_flatters:
        decides = (
            ""
            if run.config["max_drop"] is None
            else " --max-drop rests on it, so it may stop too early or too late."
        )
        whose = "the teacher's or the starting" if config.teacher else "the starting"
        warn(
            f"The validation {run.noun} are cut from the training {run.noun}, which {whose} weights "
            f"have probably seen, so validation accuracy flatters.{decides} Each stage keeps its final "
            "weights. Pass --val for an honest figure."
        )


def _input_in_words(given: Preprocessing | Signature) -> str:
    if isinstance(given, Signature) and (request := given.generation):
        forms = {"texts": "plain text, in passages", "prompts": "prompts that the starting model answers,"}
        return (
            f"{forms.get(request.data, f'prompts with {request.data},')} of up to {given.max_length} tokens; "
            f"timed on a prompt of {request.prompt_tokens} and {request.new_tokens} new ones"
        )
    if isinstance(given, Signature) and given.max_length:
        form = "pairs of texts" if given.pairs else "texts"
        return (
            f"{form} of up to {given.max_length} tokens, timed at their mean of {given.tensors[0].shape[0]}"
        )
    if isinstance(given, Signature):
        return ", ".join(f"{each.name} {each.dtype} {list(each.shape)}" for each in given.tensors)
    mean, std = (" ".join(f"{value:.4g}" for value in each) for each in (given.mean, given.std))
    resize = given.resize
    cut = f", cut from a resize to {'×'.join(map(str, resize.to))} ({resize.mode})" if resize else ""
    cut += f"; white is {given.white:g}" if given.white else ""
    return f"{'×'.join(map(str, given.shape))}{' BGR' if given.bgr else ''}{cut}; mean {mean}, std {std}"


def warn_if_seen(start: Result, run: Run) -> None:
    """Validation accuracy far above the test's. This only informs: no choice rests on it."""
    if start.test is None or run.val_flatters or run.task != "classify" or run.origin != "trained":
        return
    share = start.test / 100
    error = 100 * math.sqrt(share * (1 - share) * (1 / run.images["val"] + 1 / run.images["test"]))
    if start.val - start.test > max(3, 4 * error):
        warn(
            f"The starting model scores {start.val:.1f}% on validation but {start.test:.1f}% on "
            f"test. Its weights have probably seen the validation {run.noun}, or the test {run.noun} are of "
            "another kind."
        )
