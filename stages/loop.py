"""The method: stage by stage, score, select, remove and retrain."""

import math

import numpy as np
import safetensors.torch
from torch import nn

from infoprune.latency import latencies_ms
from infoprune.runfiles import Record
from infoprune.sources.weights import plain_state
from infoprune.structure.graph import record_graph
from infoprune.units import remove_units

from .choosing import measured_speedup, score, select
from .console import count, say, warn
from .evaluation import predict
from .folder import array_bytes
from .job import Job
from .recovery import recover, starting_epochs, train_start

_EXTRA_STAGE_SHARE = 0.1  # Of --epochs, for a stage added because the final timing fell short.


def run_stages(job: Job) -> str:
    """Do whatever the folder lacks. Returns the run's status."""
    results = job.workers.on_first(job.folder.results)
    if not results:
        log = train_start(job)
        results.append(_finish_stage(job, results, job.original, [], starting_epochs(job), log))
    _load_weights(job, 0, job.original)
    _warn_of_start(job, results[0])

    while not _ends_run(job, results[-1]):
        stage, before = len(results), results[-1]["removed"]
        # Each stage starts from the saved weights, so that a resumed run takes the very same path.
        model = remove_units(job.original, before, job.example)
        _load_weights(job, stage - 1, model)
        scores = score(job, stage, model)
        if job.config.stop_after == "score":
            return "paused"
        chosen = select(job, stage, model, scores, before)
        if job.config.stop_after == "select":
            return "paused"
        model = remove_units(model, chosen, job.example)
        epochs = _epochs_for(job, results, before + chosen)
        say(f"Stage {stage}: removed {len(chosen)} more of {len(job.units)} units")
        log = recover(job, stage, model, epochs)
        results.append(_finish_stage(job, results, model, before + chosen, epochs, log))
    return "finished"


def _ends_run(job: Job, result: Record) -> bool:
    return not result["held"] or job.target.is_reached(result)


def _epochs_for(job: Job, results: list[Record], removed: list[str]) -> float:
    """An equal part of the total; a stage that meets the whole target early gets all that is left."""
    stage, total = len(results), job.config.epochs
    left = total - sum(result["epochs"] for result in results[1:])
    if total and left < 1e-9:
        say(f"Stage {stage} is extra: the final weights were timed short of the speed-up")
        return total * _EXTRA_STAGE_SHARE
    last = stage >= job.target.stages or job.target.is_met(
        removed, job.target.stages, lambda names: measured_speedup(job, stage, names)
    )
    return left if last else total / job.target.stages


def _load_weights(job: Job, stage: int, model: nn.Module) -> None:
    content = job.workers.on_first(lambda: job.folder.read(stage, "model.safetensors"))
    model.load_state_dict(safetensors.torch.load(content))


def _finish_stage(
    job: Job, results: list[Record], model: nn.Module, removed: list[str], epochs: float, log: str
) -> Record:
    stage, config = len(results), job.config
    predictions = {
        name: predict(model, job.feeds[name], job.workers, f"Stage {stage}: {name} accuracy")
        for name in ("val", "test")
        if name in job.feeds
    }
    reported, accuracy = predictions.get("test", predictions["val"]), predictions["val"].top1
    allowed = math.inf if config.max_drop is None or not results else config.max_drop

    def measure_and_save() -> Record:
        graph = record_graph(model, job.example)
        seconds = 2.0 if config.speedup else 0.5
        times = latencies_ms(
            [job.original, model] if stage else [model], job.example, config.latency_batch, seconds
        )
        result = {
            "stage": stage,
            "removed": removed,
            "macs": graph.macs,
            "params": graph.params,
            "val_top1": accuracy,
            "test_top1": reported.top1 if "test" in predictions else None,
            "latency_ms": times[-1],
            "speedup": times[0] / times[-1],
            "epochs": epochs,
            "held": not results or accuracy >= results[0]["val_top1"] - allowed - 1e-9,
        }
        files = {
            "model.safetensors": safetensors.torch.save(plain_state(model)),
            "train_log.csv": log.encode(),
            "predictions.npy": array_bytes(
                np.stack([reported.labels, reported.ranked[:, 0]], 1).astype(np.int32)
            ),
        }
        job.folder.add(stage, files, result=result, is_last=_ends_run(job, result))
        job.folder.drop_progress(stage)
        job.folder.write_summary("running")
        return result

    result = job.workers.on_first(measure_and_save)
    say(f"Stage {stage}: validation top-1 {accuracy:.2f}, {count(result['macs'])} MACs")
    return result


def _warn_of_start(job: Job, start: Record) -> None:
    warn_if_near_chance(start["val_top1"], len(job.data.classes))
    if job.val_flatters:
        decides = " --max-drop rests on it, so it may stop too early or too late." * (
            job.config.max_drop is not None
        )
        warn(
            "The validation images are cut from the training images, which the starting weights have "
            f"probably seen, so validation accuracy flatters.{decides} Each stage keeps its final "
            "weights. Pass --val for an honest figure."
        )


def warn_if_near_chance(top1: float, classes: int) -> None:
    chance = 100 / classes
    if top1 < chance + 0.1 * (100 - chance):
        warn(
            f"The model's accuracy, {top1:.1f}%, is near chance ({chance:.1f}%). Likely causes are the class "
            "order (--classes) and the normalisation (--mean, --std, --image-size)."
        )
