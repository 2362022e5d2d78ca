"""`infoprune evaluate`."""

import json
import sys
from argparse import Namespace
from contextlib import redirect_stdout
from dataclasses import replace
from typing import Any

from infoprune.backends.clock import Served
from infoprune.errors import InputError
from infoprune.forward.logits import Logits
from infoprune.runs.loading import chosen_result
from infoprune.runs.reader import RunFiles
from infoprune.runs.records import GENERAL, noun_for
from infoprune.structure.graph import check_main_output, record_graph

from ..config.grants import granted_dir
from ..config.parsing import make_config
from ..config.settings import Config
from ..console import count, is_first_worker, say, table, warn
from ..data.config import DataConfig
from ..data.feed import Feed, open_feeds
from ..data.reading import data_home, read_data
from ..judge.change import as_change, paired_loss, step_of
from ..judge.choice import choice_of
from ..judge.scale import metric_figure
from ..judge.verdict import forgetting, standing
from ..language.comparison import InFile
from ..language.serving import to_evaluate
from ..model.starting import Start, from_run, model_gives, starting_model, takes_texts, writes_text
from ..setup.reach import check_serving, clock_for
from ..setup.reopening import reopened
from ..setup.task import task_for, with_reference
from ..setup.teacher import open_teacher
from ..tasks import TASKS
from ..tasks.evaluation import Evaluation, Forward, evaluate
from ..tasks.generate import Generate
from ..tasks.task import Task
from ..workers.group import Workers, joined
from ..workers.seeds import Draw, seed_globals
from .choosing import asked_for, chosen_stage, refuse_own_task


def main(arguments: Namespace) -> None:
    files = RunFiles(arguments.folder) if arguments.folder else None
    config = make_config(_settings(arguments, files))
    if files:
        refuse_own_task(files)
        arguments.stage = chosen_result(files, chosen_stage(arguments, files, say)).stage
    # The user's model may print.
    with redirect_stdout(sys.stderr), joined(config.workers.device, config.workers.timeout) as workers:
        metrics, facts = _measure(arguments, config, files, workers)
    if not is_first_worker():
        return
    if arguments.json:
        print(json.dumps({name.replace("-", ""): value for name, value in metrics.items()} | facts))
        return
    rows = [
        *((name, _figure(value)) for name, value in metrics.items()),
        ("MACs", count(facts["macs"])),
        ("parameters", count(facts["params"])),
        (f"latency in {facts['runtime']}, batch {facts['latency_batch']}", f"{facts['latency_ms']:.2f} ms"),
    ]
    if facts["int8"]:
        name, kind = next(iter(metrics)), files and files.run().quantisation
        rows.append((f"{name} before {kind}", _figure(facts["float_" + name.replace("-", "")])))
        rows.append((f"latency before {kind}", f"{facts['float_latency_ms']:.2f} ms"))
    print(table((f"{facts['split']} {facts['inputs']}", f"{facts['samples']:,}"), rows))
    if "accuracy" in facts:
        print(f"\nVerdict on these {facts['inputs']}: {facts['accuracy']}. {facts['reason']}")


def _figure(value: float) -> str:
    return metric_figure(value, 1 <= abs(value) <= 100)


def _settings(arguments: Namespace, files: RunFiles | None) -> dict[str, Any]:
    given = dict(arguments.settings)
    if not files:
        if (
            "model" not in given
            or "data" not in given
            or (arguments.stage, *asked_for(arguments)) != (None,) * 3
        ):
            raise InputError("Give a run folder, or --model and --data. Only a run folder has stages.")
        return given
    if "weights" in given:
        raise InputError("A run folder brings its own weights. Leave out --weights.")
    stored = {
        name: files.run().config.get(name)
        for name in ("seed", "latency_batch", "runtime", "latency_threads", "data_dir", "white")
    }
    stored["data_dir"] = granted_dir(stored["data_dir"])
    return stored | {"architecture": given.pop("model", None)} | given


def _on_own_data(
    arguments: Namespace, config: Config, files: RunFiles, workers: Workers
) -> tuple[Start, Task, dict[str, Feed]]:
    places = {
        name: value
        for name, value in config.flat().items()
        if name in arguments.settings and name in (*DataConfig.model_fields, "seed")
    }
    feeds, start = (
        reopened(files, places, workers.device),
        from_run(files, arguments.stage, config.source, None, None),
    )
    task = TASKS[files.run().task](
        files.run().classes, start.preprocessing, record_graph(start.model, start.example())
    )
    return start, task, feeds


def _on_other_data(
    arguments: Namespace, config: Config, files: RunFiles | None, workers: Workers
) -> tuple[Start, Task, dict[str, Feed]]:
    given, name, run = config.dataset, config.run.task, files.run() if files else None
    if run and name == "auto" and run.matches != "classes" and run.task != "classify":
        name = "rank" if run.task == "match-order" else run.task  # Which uses judgements if there are any.
    role, texts = (
        "train" if given.val or given.test else "test",
        takes_texts(arguments.folder or config.source.model),
    )
    gives = model_gives(arguments.folder or config.source.model) if name == "auto" else None
    data = read_data(given, {}, role, task=name, texts=texts, gives=gives)
    seed_globals(config.run.seed, Draw.WEIGHTS)
    if files:
        start = from_run(files, arguments.stage, config.source, data, None)
    elif data.has_labels:
        start = starting_model(config.source, data, data_home(given))
    else:
        raise InputError("The data has no labels. Only a run can be measured without, against its stage 0.")
    if start.origin == "new head":
        raise InputError(
            f"{config.source.model} was trained for other classes than the data's {len(data.classes)}. "
            "`infoprune run` fits a new head; then evaluate that run."
        )
    if start.origin == "scratch":
        warn("No --weights are given, so the model is measured as its source builds it.")
    start, data = start.with_tokens(data)
    _, task, start, data = task_for(name, start, data, None, bool(given.classes), start.example())
    if not files:
        check_main_output(task.graph)
    split = _reported(data.splits)
    feeds = open_feeds(
        {split: data.splits[split]},
        start.preprocessing,
        data_home(given),
        workers.device,
        given.loader_workers,
    )
    return start, task, feeds


def _reported(splits: dict[str, Any]) -> str:
    return next(name for name in ("test", "val", "train") if name in splits)


def _measure(
    arguments: Namespace, config: Config, files: RunFiles | None, workers: Workers
) -> tuple[dict[str, float], dict[str, Any]]:
    """The task's metrics, and all other facts."""
    task: Task
    check_serving(config.serving, bool(files and files.run().generation))
    if files and files.run().generation:
        start, task, feeds = to_evaluate(files, arguments.stage, config, arguments.settings, workers)
    elif writes_text(config.source.model):
        raise InputError("A language model is measured against a run's stage 0. Give the run's folder.")
    elif files and "data" not in arguments.settings:
        start, task, feeds = _on_own_data(arguments, config, files, workers)
    else:
        start, task, feeds = _on_other_data(arguments, config, files, workers)
    task.check()
    model, split = start.model.to(workers.device), _reported(feeds)
    feed = feeds[split].at(start.preprocessing) if feeds[split].image_size else feeds[split]
    teacher = files.teacher() if files else None
    is_judged = bool(
        files and (arguments.stage or teacher) and {"data", "val", "test"} & arguments.settings.keys()
    )
    if isinstance(task, Generate):
        whole, original = feed, task.comparison.original
    elif files and (is_judged or task.reads == "none"):
        first = from_run(files, 0, config.source, None, None)
        whole, original = (
            feed.at(first.preprocessing) if feed.image_size else feed,
            first.model.to(workers.device),
        )
        whole = with_reference(whole, original, task, workers)
        feed = replace(feed, split=whole.split)
    measured, clock = (
        evaluate(model, task, feed, workers, "Evaluating"),
        clock_for(config.serving, model, feed.example(), start.preprocessing),
    )
    task.warn_of_start(measured.metric)
    facts = {
        "split": "validation" if split == "val" else split,
        "samples": len(feed),
        "inputs": noun_for(start.preprocessing),
        "macs": task.graph.macs,
        "params": task.graph.params,
        "latency_ms": workers.on_first(lambda: clock.time_served([clock.start], 0.5).ms[0]),
        "latency_batch": clock.batch,
        "runtime": clock.runtime,
        "int8": False,
    }
    # Another runtime than the one that made the int8 file is a wish for the float model.
    if (
        files
        and (result := chosen_result(files, arguments.stage)).int8
        and clock.runtime == files.run().config["runtime"]
    ):
        served = Served(files.served(result), clock.batch_like(clock.example))
        facts |= {
            f"float_{task.metric.replace('-', '')}": measured.metric,
            "float_latency_ms": facts["latency_ms"],
        }
        facts |= {
            "int8": True,
            "latency_ms": workers.on_first(lambda: clock.time_served([served], 0.5).ms[0]),
        }
        forward: Any = (
            InFile(clock.backend.open(served.content, None), model)  # type: ignore[arg-type]
            if isinstance(task, Generate)
            else Forward.of_file(clock.backend, served.content, Logits(model, task.graph.squashed))
        )
        measured = evaluate(forward, task, feed, workers, "Quantised")
    if files:
        facts["stage"] = arguments.stage
    if files and is_judged:
        first_model: Any = original
        if teacher:
            opened = open_teacher(teacher, teacher.run(), task, feed.split.samples, workers.device)
            first_model, whole = opened.forward, opened.feed_for(feed)
        before = evaluate(
            first_model, task, whole, workers, "The teacher" if teacher else "The starting model"
        )
        facts |= _judged(files, arguments.pick_max_drop, task, feed, before, measured)
    return {name: value for name, value in measured.metrics.items() if name != "steady"}, facts


def _judged(
    files: RunFiles, max_drop: float | None, task: Task, feed: Feed, before: Evaluation, after: Evaluation
) -> dict[str, Any]:
    """How the stage stands against stage 0, on data that the user has given now."""
    choice = choice_of(files, None).again(max_drop=max_drop)
    run, scale, fingerprint = choice.run, choice.scale, feed.split.fingerprint()
    loss = paired_loss(before.quality, after.quality, step_of(run, before.quality, len(feed)))
    word, reason = standing(loss, choice.limit, scale, len(feed), "such", run.noun)
    if fingerprint in (run.fingerprints.get("train"), run.fingerprints.get("val")):
        word, reason = "unproven", "The run has trained or picked on them. Fresh ones would settle it."
    if word != "fails" and (forgotten := forgetting(choice, after.metrics.get(GENERAL))):
        word, reason = "fails", forgotten
    if failure := task.failure(after.answers, before.answers, feed.targets):
        word, reason = "fails", failure
    change, interval = as_change(loss, run)
    rival = "the teacher" if choice.curve.teacher else "stage 0"
    measured = (
        f"Against {rival}: {scale.with_unit(scale.change(change))} (95% interval {scale.span(interval)})."
    )
    return {"change": change, "interval": interval, "accuracy": word, "reason": f"{measured} {reason}"}
