"""Formats 1 and 2, brought up to date in memory on every read. No other file knows of them.

A run that is resumed has stages of several formats, so each record is migrated by its own version.
"""

import io
import json
import re
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from ..errors import counted, import_extra
from .records import Manifest

if TYPE_CHECKING:
    from .reader import RunFiles

Fields = dict[str, Any]

_WRAPPER = re.compile(r"(module|_orig_mod)\.")


def migrated_run(run: Fields) -> Fields:
    if run["format_version"] >= 3:
        return run
    config, architecture, matches = dict(run["config"]), run["architecture"], run.get("matches")
    # `size` used to trim as well, and copies across splits used to count.
    if "size" in config.get("shrink", ()) and "margins" not in (config["keep"] or ()):
        config["shrink"] = ["size", "margins", *config["shrink"][1:]]
    config["keep_copies"] = True
    removed = [_removing(architecture["removed_before"])] if architecture["removed_before"] else []
    is_first = architecture.get("first_format", 1) == 1
    architecture = architecture | {
        "cuts_before": [*removed, *_with_margins_apart(architecture.get("cuts_before", []))],
        "minimal_units": is_first,
        "relu_head": True,  # Such heads used to be rebuilt from checkpoints.
        "keeps_wrapper": is_first
        and bool(run["units"])
        and all(_WRAPPER.match(each["name"]) for each in run["units"]),
    }
    return run | {
        "config": config,
        "architecture": architecture,
        "task": f"match-{matches}" if matches else "classify",
        "metric": "token agreement" if matches == "tokens" else "agreement" if matches else "top-1",
        "matches": matches,
        "clock": _clock(config, run["environment"]["device"]),
    }


def migrated_manifest(manifest: Fields) -> Fields:
    """Its version stays, since its files are still as they were written."""
    manifest = {"format_version": 2} | manifest
    if manifest.get("result") and manifest["format_version"] < 3 and "model.onnx" in manifest["files"]:
        manifest["result"] = manifest["result"] | {"file": "model.onnx"}
    return manifest


def migrated_files(folder: "RunFiles", stage: int, manifest: Manifest) -> dict[str, Callable[[], bytes]]:
    """The files that a stage lacks or spells otherwise, each with a way to make it from those that it has."""
    if manifest.format_version >= 3:
        return {}
    files, made = manifest.files, dict[str, Callable[[], bytes]]()
    read, chosen = partial(folder.stored, stage), manifest.chosen or []
    if "plan.json" in files:
        made["plan.json"] = lambda: _json(_with_margins_apart(json.loads(read("plan.json"))))
    elif chosen:  # Runs of whole units ended at the first stage that failed, so each built on the last.
        made["plan.json"] = lambda: _json([*map(vars, folder.plan(stage - 1)), _removing(chosen)])
    if "prices.json" in files:
        made["prices.json"] = lambda: _json(_with_margins_apart(json.loads(read("prices.json"))))
    elif "greedy.npy" in files:
        made["prices.json"] = lambda: _json(_greedy_prices(_array(read("greedy.npy")), chosen, folder, stage))
    if "model.onnx" in files:
        made["model.onnx"] = lambda: _with_json_metadata(read("model.onnx"))
    if "agreement.npy" in files:
        made["quality.npy"] = lambda: _npy(100 * _array(read("agreement.npy")))
    elif "predictions.npy" in files:
        made["quality.npy"] = lambda: _npy(100.0 * np.equal(*_array(read("predictions.npy")).T))
    return made


def _greedy_prices(steps: np.ndarray, chosen: list[str], folder: "RunFiles", stage: int) -> list[Fields]:
    """A unit that went has the loss of its step; the others have the latest."""
    run, prices = folder.run(), []
    kind = "params" if run.config["cut_params"] else "macs"
    whole = max(1, getattr(folder.manifest(stage - 1).result, kind))
    for unit, losses in zip(run.units, steps.T, strict=True):
        loss, saved = losses[chosen.index(unit.name) if unit.name in chosen else -1], getattr(unit, kind)
        if np.isfinite(loss):
            option = {"move": "depth", "name": unit.name, "level": 0, "full_level": 1, "loss": float(loss)}
            prices.append(option | {"share": saved / whole, "saved": saved, "chosen": unit.name in chosen})
    return prices


def _with_margins_apart(entries: list[Fields]) -> list[Fields]:
    """In cuts and prices, trimming was a place of the move `size`."""
    return [
        each | {"move": "margins"}
        if each["move"] == "size" and "margins" in each.get("changes", [each.get("name")])
        else each
        for each in entries
    ]


def _with_json_metadata(content: bytes) -> bytes:
    """The quantiser left a note of its own, which is no JSON."""
    model = import_extra("onnx", "onnx").load_from_string(content)
    for note in [each for each in model.metadata_props if each.key.startswith("onnx.")]:
        model.metadata_props.remove(note)
    return model.SerializeToString()


def _removing(units: list[str]) -> Fields:
    return {"move": "depth", "changes": dict.fromkeys(units, 0)}


def _clock(config: Fields, device: str) -> str:
    runtime, threads = config.get("runtime", "torch"), config.get("latency_threads")
    title = "PyTorch" if runtime == "torch" else "ONNX Runtime"
    if runtime == "onnx-cuda" or (runtime == "torch" and device != "cpu"):
        return f"{title} on a GPU"
    return f"{title} on {counted(threads, 'thread') if threads else 'its default threads'}"


def _json(value: object) -> bytes:
    return json.dumps(value).encode()


def _array(content: bytes) -> np.ndarray:
    return np.load(io.BytesIO(content))


def _npy(array: np.ndarray) -> bytes:
    buffer = io.BytesIO()
    np.save(buffer, array)
    return buffer.getvalue()
