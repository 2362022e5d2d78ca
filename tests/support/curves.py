"""Simulated curves, whose true losses are known, and run folders that hold them."""

import shutil
from dataclasses import replace

import numpy as np
from scipy.special import ndtr, ndtri

from infoprune.stages.judge.evidence import EVIDENCE
from infoprune.stages.judge.pick import pick_to_store
from infoprune.stages.store.encoding import encoded
from infoprune.stages.store.folder import RunFolder


def simulated(losses, count, seed=0, accuracy=0.9, own_noise=0.3):
    """Each stage's points and smoothed points. A sample is right if its margin is above 0.

    The margin is the sample's own difficulty plus the model's noise, most of which the next stage inherits.
    """
    rng = np.random.default_rng(seed)
    difficulty, noise = np.sqrt(1 - own_noise**2) * rng.normal(size=count), rng.normal(size=count)
    margins = [ndtri(accuracy) + difficulty + own_noise * noise]
    for loss in losses:
        noise = 0.85 * noise + np.sqrt(1 - 0.85**2) * rng.normal(size=count)
        margins.append(ndtri(accuracy - loss / 100) + difficulty + own_noise * noise)
    margins = np.array(margins)
    return 100.0 * (margins > 0), 100 * ndtr(margins / (0.2 * np.median(abs(margins), 1, keepdims=True)))


def write_curve(source, path, speedups, losses, val=20_000, test=20_000, record=None, on_test=None, **config):
    """A copy of a run with two cuts, in which every later stage has the second one's model."""
    folder = RunFolder(shutil.copytree(source, path, ignore=shutil.ignore_patterns("summary.json")))
    manifests = [folder.manifest(each) for each in range(3)]
    run, sizes = folder.run(), {"val": val} | ({"test": test} if test else {})
    run = replace(run, config=run.config | {"remove": None} | config, images=sizes, val_flatters=False)
    folder.write_run(run := replace(run, **record or {}))
    splits = {
        split: simulated((split == "test" and on_test) or losses, size, seed)
        for seed, (split, size) in enumerate(sizes.items())
    }
    for stale in sorted(path.glob("stage_*"))[1:]:
        shutil.rmtree(stale)
    for stage, speedup in enumerate([1, *speedups]):
        own, like = folder.stage_path(stage), manifests[min(stage, 2)]
        shutil.copytree(source / f"stage_0{min(stage, 2)}", own, dirs_exist_ok=True)
        quality = {split: arrays[0][stage] for split, arrays in splits.items()}
        evidence = {"val_quality": quality["val"], "val_steady": splits["val"][1][stage]}
        figures = {
            f"{split}_top1": quality[split].mean() if split in quality else None for split in ("val", "test")
        }
        timing = {
            "speedup": speedup,
            "speedup_interval": (0.99 * speedup, 1.01 * speedup),
            "timing_noisy": False,
        }
        shape = {"macs": round(manifests[0].result.macs / speedup), "failure": None}
        result = like.result.model_copy(update={"stage": stage} | figures | timing | shape)
        files = encoded({"quality.npy": quality.get("test", quality["val"]), EVIDENCE: evidence})
        kept = {name: each for name, each in like.files.items() if name != "predictions.npy"}
        folder.add(stage, files, result=result, picked=None, is_last=stage == len(speedups))
        manifest = folder.manifest(stage)
        listed = {name: manifest.files[name] for name in [*kept, *files]}
        folder.write_sealed(own / "stage.json", replace(manifest, files=listed))
    folder.add(len(speedups), {}, picked=pick_to_store(folder))
    folder.write_summary("finished")
    return folder
