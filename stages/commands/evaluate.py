"""`infoprune evaluate`."""

import json
import sys
from argparse import Namespace
from contextlib import redirect_stdout
from dataclasses import fields

from infoprune.errors import InputError
from infoprune.latency import latencies_ms
from infoprune.runfiles import Record, RunFiles
from infoprune.structure.discovery import analyse

from ..config import DataSettings
from ..console import count, is_first_worker, table, warn
from ..data import data_home, read_data
from ..data.feed import open_feeds
from ..evaluation import predict
from ..loop import warn_if_near_chance
from ..preparation import check_outputs, matched_classes
from ..running import keep_freed_memory
from ..settings import IN_MEMORY, make_config
from ..starting import from_run, starting_model
from ..workers import joined


def main(arguments: Namespace) -> None:
    with redirect_stdout(sys.stderr):  # The user's model may print.
        result = _measure(arguments)
    if not is_first_worker():
        return
    if arguments.json:
        print(json.dumps(result))
        return
    rows = [
        ("top-1", f"{result['top1']:.2f}"),
        ("top-5", f"{result['top5']:.2f}"),
        ("MACs", count(result["macs"])),
        ("parameters", count(result["params"])),
        (f"latency, batch {result['latency_batch']}", f"{result['latency_ms']:.2f} ms"),
    ]
    print(table((f"{result['split']} images", f"{result['samples']:,}"), rows))


def _settings(arguments: Namespace) -> Record:
    """For a run, its own data and split unless others are given."""
    given = dict(arguments.settings)
    if arguments.folder:
        if "weights" in given:
            raise InputError("A run folder brings its own weights. Leave out --weights.")
        stored = RunFiles(arguments.folder).run()["config"]
        names = ["seed", "val_share", "latency_batch", "data_dir"]
        names += [] if "data" in given else [field.name for field in fields(DataSettings)]
        given = {name: stored[name] for name in names} | {"architecture": given.pop("model", None)} | given
        if IN_MEMORY in (given.get("data"), given.get("val"), given.get("test")):
            raise InputError("This run's data was passed from Python. Give the images with --data.")
    elif "model" not in given or "data" not in given or arguments.stage is not None:
        raise InputError("Give a run folder, or --model and --data. Only a run folder has stages.")
    return given


def _measure(arguments: Namespace) -> Record:
    config = make_config(_settings(arguments))
    keep_freed_memory()
    with joined(config.device, config.timeout) as workers:
        data = read_data(config, {})
        if arguments.folder:
            start = from_run(RunFiles(arguments.folder), arguments.stage, config, None)
        else:
            start = starting_model(config, data)
        if start.origin == "new head":
            raise InputError(
                f"{config.model} was trained for other classes than the data's {len(data.classes)}. "
                "`infoprune run` fits a new head; then evaluate that run."
            )
        if start.origin == "scratch":
            warn("No --weights are given, so the model is measured as its source builds it.")
        data = matched_classes(start, data, config)
        model, example = start.model.to(workers.device), start.example(workers.device)
        structure = analyse(model, example)
        check_outputs(structure, data)
        split = "test" if "test" in data.splits else "val"
        feeds = open_feeds(
            data, [split], start.preprocessing, data_home(config), workers.device, config.loader_workers
        )
        predictions = predict(model, feeds[split], workers, "Evaluating")
        warn_if_near_chance(predictions.top1, len(data.classes))
        return {
            "top1": predictions.top1,
            "top5": predictions.top5,
            "split": "test" if split == "test" else "validation",
            "samples": len(feeds[split]),
            "macs": structure.graph.macs,
            "params": structure.graph.params,
            "latency_ms": workers.on_first(lambda: latencies_ms([model], example, config.latency_batch)[0]),
            "latency_batch": config.latency_batch,
        }
