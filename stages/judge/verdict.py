"""Can the result be shipped? What was gained and lost, how sure that is, and what to do next."""

import shlex
from dataclasses import dataclass

from infoprune.backends import DEPLOYED
from infoprune.errors import counted
from infoprune.moves.attribution import blind_spot
from infoprune.runs.reader import RunFiles
from infoprune.runs.records import EXPORTS, INT8_ALONE, NEIGHBOURS, Result, Run, last_held

from ..config.forms import flag
from .change import Change
from .collapse import class_failure

_NOTICEABLE = 1.0  # Points, where no --max-drop says what matters.
_SAME_SPEED = 1.05
_COLLAPSED_SHARE = 0.25  # Of the starting model's lead over chance.
_COLLAPSED_SHARE_OF_NEIGHBOURS = 0.5  # They are close calls, so many change with little harm.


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


def _chance(run: Run) -> float:
    """What guessing scores."""
    if run.matches == "embedding":
        return 100 * NEIGHBOURS / (run.images["val"] - 1)
    return 100 / len(run.classes) if run.classes and run.matches in (None, "classes") else 0


def collapse_of(folder: RunFiles, start: Result, end: Result) -> str | None:
    """Say so if the stage has lost much of what the model knew, overall or in a class."""
    run, damage = folder.run(), end.failure
    share = _COLLAPSED_SHARE_OF_NEIGHBOURS if run.matches == "embedding" else _COLLAPSED_SHARE
    if start.val - end.val > max(5, share * (start.val - _chance(run))):
        name = "Accuracy" if run.task == "classify" else run.metric.capitalize()
        damage = f"{name} collapsed from {start.val:.1f}% to {end.val:.1f}% on validation."
    elif not damage and folder.has(0, "predictions.npy") and folder.has(end.stage, "predictions.npy"):
        (labels, before), (_, after) = (folder.array(each, "predictions.npy").T for each in (0, end.stage))
        damage = class_failure(labels, before, after, run.classes)
    if not damage:
        return None
    if not end.epochs:
        cause = "A refit alone cannot repair this cut: raise --epochs, or cut less"
    elif run.config["lr"]:
        cause = f"The likely cause is --lr {run.config['lr']:g}: leave it out"
    else:
        cause = (
            "The cut is probably too deep for this much retraining: raise --epochs, cut less, or lower --lr"
        )
    return f"{damage} Do not ship stage {end.stage}. {cause}. --max-drop keeps the last stage that holds."


def verdict_of(folder: RunFiles, results: list[Result], change: Change | None) -> Verdict:
    """For a finished run."""
    run, start, end = folder.run(), results[0], last_held(results)
    look = f"infoprune inspect {shlex.quote(str(folder.path))}"
    if not change:
        headline = "No stage kept within --max-drop, so the result is the starting model."
        failures = [f"Stage {each.stage}: {each.failure}" for each in results if each.failure]
        return Verdict(
            headline, False, {}, [*failures, "More --epochs or a higher --max-drop may find one."], look
        )
    shortfalls, collapse = _shortfalls(run, start, end, change), collapse_of(folder, start, end)
    if start.val < _chance(run) + 0.1 * (100 - _chance(run)) and _chance(run):
        collapse = (
            collapse or "The starting model is hardly better than chance. Check its classes and its input."
        )
    retime = "Other work disturbed the timing. `infoprune export` times the result again."
    noise = retime if end.timing_noisy and run.config["speedup"] else None
    cautions = [collapse, blind_spot(folder.plan(end.stage)), noise, *_seen(run, change), _doubt(run, change)]
    cautions.append(_int8_alone(folder, results))
    limit = run.config["max_drop"]
    is_faster = (end.speedup_interval or (end.speedup,))[0] > 1
    has_gained = is_faster or bool(end.shift) or change.macs_cut > 0 or change.params_cut > 0
    is_sure = not noise and (
        limit is None or (change.interval[0] >= -limit and not _is_flattered(run, change))
    )
    gained = f"{end.speedup:.2f}× as fast" if is_faster else f"no faster ({end.speedup:.2f}×)"
    gained += (
        f", with {change.macs_cut:.0%} fewer MACs" * (change.macs_cut > 0) + f", at {change.top1:+.2f} points"
    )
    if collapse or not has_gained:
        headline = "Do not ship this." if collapse else f"Nothing was gained: the result is {gained}."
    elif shortfalls:
        headline = f"The target is not met. The result is {gained}."
    else:
        doubt = "" if is_sure else " as measured, but see the notes"
        headline = f"The target is met{doubt}. The result is {gained}."
    facts = _facts(run, start, end, change) | {"Target": " ".join(shortfalls) or _met(run, start, end)}
    command = look if collapse else _next_command(folder, run, end)
    is_met = has_gained and not shortfalls and not collapse
    return Verdict(headline, is_met, facts, [each for each in cautions if each], command)


def _is_flattered(run: Run, change: Change) -> bool:
    return run.val_flatters and change.split == "validation"


def _seen(run: Run, change: Change) -> list[str]:
    """What the figures may have been trained on, and what was left out for that reason."""
    notes = [
        f"{count:,} {split} {run.noun} are copies of others that it trained or chose on, and are left out."
        for split, count in run.copies.items()
        if count
    ]
    if run.config.get("keep_copies"):
        notes.append(
            f"Held-out {run.noun} that are copies of training {run.noun}, if any, count in these figures."
        )
    if run.val_flatters and (change.split == "validation" or run.config["max_drop"] is not None):
        notes.append(
            f"The validation {run.noun} are cut from data that the starting model was probably trained on."
        )
    return notes


def _facts(run: Run, start: Result, end: Result, change: Change) -> dict[str, str]:
    ends, noisy = end.speedup_interval, ", and noisy" if end.timing_noisy else ""
    spread = f" ({ends[0]:.2f} to {ends[1]:.2f}{noisy})" if ends else ""
    before, after = start.reported, end.reported
    batch, samples = run.config["latency_batch"], f"{change.images:,} {change.split} {run.noun}"
    return {
        "Speed": f"{end.speedup:.2f}× as fast{spread} in {run.clock}, at a batch of {batch}",
        run.metric.capitalize(): f"{before:.2f} to {after:.2f} on {samples}: "
        f"{change.top1:+.2f} points (95% interval {change.interval[0]:+.2f} to {change.interval[1]:+.2f})",
        "Size": f"{change.bytes_before / 1e6:.3g} MB to {change.bytes_after / 1e6:.3g} MB, with "
        f"{change.macs_cut:.0%} fewer MACs",
    }


def _shortfalls(run: Run, start: Result, end: Result, change: Change) -> list[str]:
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
    if (limit := run.config["max_drop"]) is not None and change.interval[1] < -limit:
        found.append(f"On the {change.split} {run.noun}, the loss is clearly more than --max-drop.")
    if run.config.get("quantize") == "shift" and not end.shift:
        found.append(
            "Rounding to powers of two went past --max-drop, so the result's weights are not rounded."
        )
    return found


def _met(run: Run, start: Result, end: Result) -> str:
    names = ("speedup", "cut_macs", "cut_params", "remove")
    given = [f"{flag(name)} {run.config[name]:g}" for name in names if run.config[name] is not None]
    if run.config["max_drop"] is not None:
        given.append(f"--max-drop {run.config['max_drop']:g}, at {end.val - start.val:+.2f} on validation")
    return "; ".join(given) or ("--policy" if run.policy else "half the MACs, or the most possible")


def _doubt(run: Run, change: Change) -> str | None:
    (low, high), limit = change.interval, run.config["max_drop"]
    samples = f"{change.images:,} {change.split} {run.noun}"
    matters = _NOTICEABLE if limit is None else limit
    if high < -matters and limit is None and not run.matches and change.split == "test":
        return "The loss is clearly more than 1 point. --max-drop would bound it."
    unsure = low < -matters <= high
    few = f"{samples} are too few to tell whether the loss is within {counted(matters, 'point')}."
    if change.split == "validation":
        guided = f"The validation {run.noun} guided the run: pass --test for a figure that did not."
        return f"{few} {guided}" if unsure else guided
    return few if unsure else None


def _int8_alone(folder: RunFiles, results: list[Result]) -> str | None:
    end = last_held(results)
    uncut = [each for each in results[1:] if each.int8 and not folder.plan(each.stage)]
    if end in uncut:
        return "No cut kept within --max-drop, so this is int8 alone." if len(results) > 2 else None
    speedup = uncut[0].speedup if uncut else folder.manifest(0).timings.get(INT8_ALONE, 0)
    if end.shift or speedup * _SAME_SPEED < end.speedup or not folder.plan(end.stage):
        return None
    return f"int8 alone would have done as well, at {speedup:.2f}× with no cut: --remove 0 --quantize int8."


def _next_command(folder: RunFiles, run: Run, end: Result) -> str:
    if folder.manifest(0).timings.get(EXPORTS) == 0:
        return f"infoprune.load({str(folder.path)!r}), in Python"
    source = run.architecture.source or "FILE.py:FACTORY"
    is_own = ":" in source and not source.startswith(("hf:", "timm:"))
    words = ["infoprune", "export", str(folder.path), "--to", end.file or f"model.{DEPLOYED}"]
    return shlex.join([*words, *(["--architecture", source] if is_own else [])])
