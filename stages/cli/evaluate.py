"""`infoprune evaluate`."""

import json
import sys
from argparse import Namespace
from contextlib import redirect_stdout
from dataclasses import replace
from typing import Any

from infoprune.errors import InputError
from infoprune.runtimes.timing import Served
from infoprune.saved.files import RunFiles
from infoprune.saved.loading import chosen_result
from infoprune.saved.records import noun_for
from infoprune.structure.graph import record_graph

from ..config.parsing import make_config
from ..config.settings import IN_MEMORY, Config, DataSettings
from ..console import count, is_first_worker, table, warn
from ..data.classes import matched_to_model
from ..data.feed import Feed, open_feeds
from ..data.reading import data_home, read_data, with_validation
from ..data.splits import Data
from ..setup.model import Start, from_run, starting_model, takes_texts
from ..setup.target import clock_for
from ..setup.task import make_task, with_reference
from ..tasks import Task
from ..tasks.evaluation import evaluate, evaluate_file
from ..workers.group import Workers, joined


def main(arguments: Namespace) -> None:
    with redirect_stdout(sys.stderr):  # The user's model may print.
        result = _measure(arguments)
    if not is_first_worker():
        return
    if arguments.json:
        print(json.dumps(result))
        return
    keys = {name: key for name in ("top-1", "top-5", "agreement") if (key := name.replace("-", "")) in result}
    metric = next(iter(keys))
    rows = [
        *((name, f"{result[key]:.2f}") for name, key in keys.items()),
        ("MACs", count(result["macs"])),
        ("parameters", count(result["params"])),
        (
            f"latency in {result['runtime']}, batch {result['latency_batch']}",
            f"{result['latency_ms']:.2f} ms",
        ),
    ]
    if result["int8"]:
        rows += [
            (f"{metric} before int8", f"{result[f'float_{keys[metric]}']:.2f}"),
            ("latency before int8", f"{result['float_latency_ms']:.2f} ms"),
        ]
    print(table((f"{result['split']} {result['inputs']}", f"{result['samples']:,}"), rows))


def _settings(arguments: Namespace) -> dict[str, Any]:
    """For a run, its own data and split unless others are given."""
    given = dict(arguments.settings)
    if arguments.folder:
        if "weights" in given:
            raise InputError("A run folder brings its own weights. Leave out --weights.")
        stored = RunFiles(arguments.folder).run().config
        names = ["seed", "val_share", "latency_batch", "runtime", "latency_threads", "data_dir"]
        names += [] if "data" in given else DataSettings.model_fields
        given = (
            {name: stored.get(name) for name in names} | {"architecture": given.pop("model", None)} | given
        )
        if IN_MEMORY in (given.get("data"), given.get("val"), given.get("test")):
            raise InputError("This run's data was passed from Python. Give the samples with --data.")
    elif "model" not in given or "data" not in given or arguments.stage is not None:
        raise InputError("Give a run folder, or --model and --data. Only a run folder has stages.")
    return given


def _model_and_data(arguments: Namespace, config: Config, files: RunFiles | None) -> tuple[Start, Data]:
    is_runs_own = files is not None and "data" not in arguments.settings
    texts = takes_texts(arguments.folder or config.model)
    if files and is_runs_own:
        data = read_data(config, {}, first_format=files.run().first_format, texts=texts)
    else:
        data = read_data(config, {}, "train" if config.val or config.test else "test", texts=texts)
    if files:
        start = from_run(files, arguments.stage, config, None if is_runs_own else data, None)
    elif data.classes:
        start = starting_model(config, data)
    else:
        raise InputError("The data has no labels. Only a run can be measured without, against its stage 0.")
    if start.origin == "new head":
        raise InputError(
            f"{config.model} was trained for other classes than the data's {len(data.classes)}. "
            "`infoprune run` fits a new head; then evaluate that run."
        )
    if start.origin == "scratch":
        warn("No --weights are given, so the model is measured as its source builds it.")
    start, data = start.with_tokens(data.without_labels() if start.output == "embedding" else data)
    if data.classes and not config.classes:
        outputs = record_graph(start.model, start.example()).logits_shape[-1]
        data = matched_to_model(data, outputs, start.classes)
    return start, with_validation(data, config.val_share, config.seed) if is_runs_own else data


def _as_stage_0_answers(feed: Feed, files: RunFiles, config: Config, task: Task, workers: Workers) -> Feed:
    first = from_run(files, 0, config, None, None)
    whole = feed.at(first.preprocessing) if feed.image_size else feed
    return replace(feed, split=with_reference(whole, first.model.to(workers.device), task, workers).split)


def _measure(arguments: Namespace) -> dict[str, Any]:
    config, files = (
        make_config(_settings(arguments)),
        RunFiles(arguments.folder) if arguments.folder else None,
    )
    with joined(config.device, config.timeout) as workers:
        start, data = _model_and_data(arguments, config, files)
        model, example = start.model.to(workers.device), start.example(workers.device)
        graph = record_graph(model, example)
        task = make_task(None if data.classes else start.output, data.classes, start.preprocessing)
        task.check(graph.logits_shape)
        split: str = next(name for name in ("test", "val", "train") if name in data.splits)
        place = data_home(config), workers.device, config.loader_workers
        feed = open_feeds({split: data.splits[split]}, start.preprocessing, *place)[split]
        if files and not data.classes:
            feed = _as_stage_0_answers(feed, files, config, task, workers)
        measured = in_float = evaluate(model, task, feed, workers, "Evaluating")
        task.warn_of_start(measured.metric)
        clock = clock_for(config)
        served, extra = None, dict[str, Any]()
        # Only ONNX Runtime runs the int8 file, so another runtime is a wish for the float model.
        if files and (result := chosen_result(files, arguments.stage)).int8 and config.runtime == "onnx":
            served = Served(files.read(result.stage, "model.onnx"), clock.batch_like(example))
            measured = evaluate_file(served.content, graph.squashed, task, feed, workers, "In int8")
            float_ms = workers.on_first(lambda: clock.time([model], example).ms[0])
            extra = {
                f"float_{task.metric_name.replace('-', '')}": in_float.metric,
                "float_latency_ms": float_ms,
            }
        timing = workers.on_first(lambda: clock.time_served([served or clock.serve(model, example)], 0.5))
        return {name.replace("-", ""): value for name, value in measured.metrics.items()} | {
            "split": "validation" if split == "val" else split,
            "samples": len(feed),
            "inputs": noun_for(start.preprocessing),
            "macs": graph.macs,
            "params": graph.params,
            "latency_ms": timing.ms[0],
            "latency_batch": config.latency_batch,
            "runtime": config.runtime,
            "int8": served is not None,
            **extra,
        }
