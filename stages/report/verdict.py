"""Can the result be shipped? What was gained and lost, how sure that is, and what to do next."""

import math
import shlex
from dataclasses import dataclass

import numpy as np

from infoprune.saved.files import RunFiles
from infoprune.saved.records import INT8_ALONE, NEIGHBOURS, Result, Run, last_held

from ..config.forms import flag
from ..console import counted

_Z = 1.96
_NOTICEABLE = 1.0  # Points, where no --max-drop says what matters.
_SAME_SPEED = 1.05
_COLLAPSED_SHARE = 0.25  # Of the starting model's lead over chance.
_COLLAPSED_SHARE_OF_NEIGHBOURS = 0.5  # They are close calls, so many change with little harm.


@dataclass(frozen=True)
class Change:
    """From stage 0 to the result."""

    split: str
    images: int  # Or other samples.
    top1: float  # Or agreement.
    standard_error: float  # Of paired differences: both models saw the same samples.
    interval: tuple[float, float]  # 95%.
    speedup: float
    macs_cut: float
    params_cut: float
    bytes_before: int
    bytes_after: int


@dataclass(frozen=True)
class Verdict:
    headline: str
    target_met: bool
    facts: dict[str, str]
    cautions: list[str]
    next_command: str

    def in_words(self) -> str:
        rows = [*self.facts.items(), *(("Note", each) for each in self.cautions), ("Next", self.next_command)]
        return "\n".join([f"Verdict: {self.headline}", *(f"  {name + ':':11}{text}" for name, text in rows)])


def change_of(folder: RunFiles, start: Result, end: Result) -> Change:
    gained = right(folder, end.stage) - right(folder, start.stage)
    served = folder.stage_path(end.stage) / "model.onnx"
    low, high = paired_interval(gained)
    return Change(
        split="validation" if start.test_top1 is None else "test",
        images=len(gained),
        top1=100 * float(gained.mean()),
        standard_error=100 * float(gained.std()) / math.sqrt(max(1, len(gained) - 1)),
        interval=(low, min(high, 0) if folder.run().matches else high),
        speedup=end.speedup,
        macs_cut=1 - end.macs / max(1, start.macs),
        params_cut=1 - end.params / start.params,
        bytes_before=4 * start.params,
        bytes_after=served.stat().st_size if served.is_file() else 4 * end.params,
    )


def right(folder: RunFiles, stage: int) -> np.ndarray:
    """How far each sample counts as right."""
    if folder.has(stage, "agreement.npy"):
        return folder.array(stage, "agreement.npy")
    return np.equal(*folder.array(stage, "predictions.npy").T).astype(float)


def paired_interval(gained: np.ndarray) -> tuple[float, float]:
    """In points. Half a sample of each outcome is added (Agresti and Min, 2005), so it is never empty."""
    count = len(gained) + 2
    mean = float(gained.sum()) / count
    half = _Z * math.sqrt(((float(np.square(gained).sum()) + 1) / count - mean**2) / count)
    return 100 * max(-1, mean - half), 100 * min(1, mean + half)


def clock_of(run: Run) -> str:
    threads, name = run.config.get("latency_threads"), run.config.get("runtime", "torch")
    runtime = "PyTorch" if name == "torch" else "ONNX Runtime"
    if name == "onnx-cuda" or (name == "torch" and run.environment.get("device", "cpu") != "cpu"):
        return f"{runtime} on a GPU"
    return f"{runtime} on {counted(threads, 'thread') if threads else 'its default threads'}"


def _chance(run: Run) -> float:
    return 100 / len(run.classes) if run.classes else 100 * NEIGHBOURS / (run.images["val"] - 1)


def collapse_of(run: Run, start: Result, end: Result) -> str | None:
    share = _COLLAPSED_SHARE if run.classes else _COLLAPSED_SHARE_OF_NEIGHBOURS
    if start.val_top1 - end.val_top1 <= max(5, share * (start.val_top1 - _chance(run))):
        return None
    if not end.epochs:
        cause = "A refit alone cannot repair this cut: raise --epochs, or cut less"
    elif run.config["lr"]:
        cause = f"The likely cause is --lr {run.config['lr']:g}: leave it out"
    else:
        cause = (
            "The cut is probably too deep for this much retraining: raise --epochs, cut less, or lower --lr"
        )
    return (
        f"{'Agreement' if run.matches else 'Accuracy'} collapsed from {start.val_top1:.1f}% to "
        f"{end.val_top1:.1f}% on validation, so do not ship stage {end.stage}. {cause}. --max-drop keeps the "
        "last stage that holds."
    )


def verdict_of(folder: RunFiles, results: list[Result], change: Change | None) -> Verdict:
    """For a finished run."""
    run, start, end = folder.run(), results[0], last_held(results)
    look = f"infoprune inspect {shlex.quote(str(folder.path))}"
    if not change:
        headline = "No stage kept within --max-drop, so the result is the starting model."
        return Verdict(headline, False, {}, ["More --epochs or a higher --max-drop may find one."], look)
    shortfalls, collapse = _shortfalls(run, start, end), collapse_of(run, start, end)
    guesses = start.val_top1 < _chance(run) + 0.1 * (100 - _chance(run))
    at_chance = "The starting model is hardly better than chance. Check its classes and its input."
    retime = "Other work disturbed the timing. `infoprune export` times the result again."
    noise = retime if end.timing_noisy and run.config["speedup"] else None
    cautions = [collapse, at_chance if guesses else None, noise, _doubt(run, change)]
    cautions.append(_int8_alone(folder, results))
    limit = run.config["max_drop"]
    is_sure = not noise and (limit is None or change.interval[0] >= -limit)
    met = "The target is met." if is_sure else "The target is met as measured, but see the notes."
    headline = "Do not ship this." if collapse else "The target is not met." if shortfalls else met
    target = " ".join(shortfalls) or _met(run, start, end)
    facts = _facts(run, start, end, change) | {"Target": target}
    command = look if collapse else _next_command(folder, run)
    return Verdict(
        headline, not shortfalls and not collapse, facts, [each for each in cautions if each], command
    )


def _facts(run: Run, start: Result, end: Result, change: Change) -> dict[str, str]:
    ends, noisy = end.speedup_interval, ", and noisy" if end.timing_noisy else ""
    spread = f" ({ends[0]:.2f} to {ends[1]:.2f}{noisy})" if ends else ""
    before, after = (each.val_top1 if each.test_top1 is None else each.test_top1 for each in (start, end))
    batch, samples = run.config["latency_batch"], f"{change.images:,} {change.split} {run.noun}"
    return {
        "Speed": f"{end.speedup:.2f}× as fast{spread} in {clock_of(run)}, at a batch of {batch}",
        run.metric.capitalize(): f"{before:.2f} to {after:.2f} on {samples}: "
        f"{change.top1:+.2f} points (95% interval {change.interval[0]:+.2f} to {change.interval[1]:+.2f})",
        "Size": f"{change.bytes_before / 1e6:.3g} MB to {change.bytes_after / 1e6:.3g} MB, with "
        f"{change.macs_cut:.0%} fewer MACs",
    }


def _shortfalls(run: Run, start: Result, end: Result) -> list[str]:
    reached = {
        "speedup": end.speedup,
        "cut_macs": 1 - end.macs / max(1, start.macs),
        "cut_params": 1 - end.params / start.params,
        "remove": len(end.removed),
    }
    found = [
        f"The result falls short of {flag(name)} {run.config[name]:g}, at {value:.3g}."
        for name, value in reached.items()
        if run.config[name] and value < run.config[name] - 1e-9
    ]
    if run.policy and len(end.removed) < run.policy.count(0):
        found.append(f"The result falls short of --policy, at {counted(len(end.removed), 'unit')}.")
    if run.config.get("quantize") == "shift" and not end.shift:
        found.append(
            "Rounding to powers of two went past --max-drop, so the result's weights are not rounded."
        )
    return found


def _met(run: Run, start: Result, end: Result) -> str:
    names = ("speedup", "cut_macs", "cut_params", "remove")
    given = [f"{flag(name)} {run.config[name]:g}" for name in names if run.config[name] is not None]
    if run.config["max_drop"] is not None:
        given.append(
            f"--max-drop {run.config['max_drop']:g}, at {end.val_top1 - start.val_top1:+.2f} on validation"
        )
    return "; ".join(given) or ("--policy" if run.policy else "half the MACs, or the most possible")


def _doubt(run: Run, change: Change) -> str | None:
    (low, high), limit = change.interval, run.config["max_drop"]
    samples = f"{change.images:,} {change.split} {run.noun}"
    matters = _NOTICEABLE if limit is None else limit
    if high < -matters and limit is not None:
        return f"On the {samples}, the loss is clearly more than --max-drop."
    if high < -matters and not run.matches and change.split == "test":
        return "The loss is clearly more than 1 point. --max-drop would bound it."
    unsure = low < -matters <= high
    few = f"{samples} are too few to tell whether the loss is within {counted(matters, 'point')}."
    if change.split == "validation":
        guided = f"The validation {run.noun} guided the run: pass --test for a figure that did not."
        return f"{few} {guided}" if unsure else guided
    return few if unsure else None


def _int8_alone(folder: RunFiles, results: list[Result]) -> str | None:
    end = last_held(results)
    uncut = [each for each in results[1:] if each.int8 and not any(cut.changes for cut in folder.plan(each))]
    if end in uncut:
        return "No cut kept within --max-drop, so this is int8 alone." if len(results) > 2 else None
    speedup = uncut[0].speedup if uncut else folder.manifest(0).timings.get(INT8_ALONE, 0)
    if end.shift or speedup * _SAME_SPEED < end.speedup or not any(cut.changes for cut in folder.plan(end)):
        return None
    return f"int8 alone would have done as well, at {speedup:.2f}× with no cut: --remove 0 --quantize int8."


def _next_command(folder: RunFiles, run: Run) -> str:
    source = run.architecture.source or "FILE.py:FACTORY"
    is_own = ":" in source and not source.startswith(("hf:", "timm:"))
    words = ["infoprune", "export", str(folder.path), "--to", "model.onnx"]
    return shlex.join([*words, *(["--architecture", source] if is_own else [])])
