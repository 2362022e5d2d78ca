"""Can a stage be shipped? What was gained and lost, how sure that is, and what to do next."""

import math

from infoprune.runs.records import GENERAL, OWN_TASK, Accuracy, Verdict, metric_key

from ..config.forms import flag
from .cautions import cautions_for, flattery, int8_alone
from .change import Change, Loss, change_of, loss_of
from .choice import Choice
from .collapse import collapse_of, guessing_of
from .curve import GENERAL_ALLOWANCE
from .scale import Scale
from .shipping import next_step

_MOST_SAMPLES = 1_000_000  # That are worth asking for.
_SETTLES = "would settle it."


def verdict_of(choice: Choice) -> Verdict:
    folder, start, end = choice.folder, choice.reference, choice.end
    change = change_of(folder, choice.curve.stages, end.stage)
    collapse = collapse_of(folder, start, end, choice.limit) or guessing_of(folder, start, end)
    accuracy, reason = _accuracy(choice, change, collapse)
    shortfall = _shortfall(choice)
    is_faster = (end.speedup_interval or (end.speedup,))[0] > 1
    has_gained = bool(
        choice.is_changed and (is_faster or end.shift or max(change.macs_cut, change.params_cut) > 0)
    )
    is_past_limit = accuracy == "fails" and choice.goal.max_drop is not None
    is_met, gain = (
        has_gained and not (shortfall or collapse or is_past_limit),
        _gain(choice, change, is_faster),
    )
    if collapse:
        headline = "Do not ship this."
    elif not has_gained:
        headline = f"Nothing was gained: the result is {gain if choice.is_changed else 'the starting model'}."
    else:
        met = "not met" if not is_met else "met, but at a clear loss" if accuracy == "fails" else "met"
        headline = f"The target is {met}. Stage {end.stage} is {gain}."
    facts = _facts(choice, change) | {"Target": shortfall or _target(choice)} if choice.is_changed else {}
    cautions, (command, ship) = cautions_for(choice), next_step(choice, accuracy, bool(collapse))
    rows = [*facts.items(), ("Why", reason), *(("Note", each) for each in cautions)]
    rows += [("Next", command), ("Ship", ship)]
    width = max(len(name) for name, _ in rows) + 2
    lines = [f"Verdict: {accuracy}. {headline}", *(f"  {name + ':':{width}}{text}" for name, text in rows)]
    return Verdict(accuracy, headline, reason, is_met, facts, cautions, command, ship, lines)


def _gain(choice: Choice, change: Change, is_faster: bool) -> str:
    scale, speedup = choice.scale, f"{choice.end.speedup:.2f}×"
    speed = f"{speedup} as fast" if is_faster else f"no faster ({speedup})"
    part = " in its dense part" if choice.run.architecture.whole_inputs else ""
    macs = f", with {change.macs_cut:.0%} fewer MACs" if change.macs_cut > 0 else ""
    metric = "" if scale.in_points else f" in {scale.name}"
    part += " as the teacher" * bool(choice.curve.teacher and is_faster)
    return f"{speed}{part}{macs}, at {scale.with_unit(scale.change(change.top1))}{metric}"


def _accuracy(choice: Choice, change: Change, collapse: str | None) -> tuple[Accuracy, str]:
    run, later = choice.run, choice.curve.candidates
    if collapse:
        return "fails", collapse
    if not later:
        return "holds", "Nothing was changed."
    if not choice.is_changed:
        failures = "".join(f" Stage {each.stage}: {each.failure}" for each in later if each.failure)
        cure = "More training or a higher --max-drop may find one."
        return "holds", f"No stage kept within --max-drop.{failures} {cure}"
    loss = loss_of(choice.folder, choice.curve.stages, choice.stage)
    word, reason = standing(loss, choice.limit, choice.scale, change.images, change.split, run.noun)
    if word != "fails" and (forgotten := forgetting(choice, _general_rise(choice))):
        return "fails", forgotten
    if run.val_flatters and change.split == "validation":
        word, reason = "unproven", f"{flattery(choice)}. Fresh {run.noun} {_SETTLES}"
    if not reason.endswith(_SETTLES):
        return word, reason
    if run.task == OWN_TASK:
        return word, f"{reason} Call your metric on them, for this stage and for stage 0."
    return word, f"{reason} Give them to `infoprune evaluate` as --data."


def forgetting(choice: Choice, rise: float | None) -> str | None:
    """Say so if this rise of the perplexity on general text is past what the limit allows."""
    if not rise or rise <= GENERAL_ALLOWANCE * choice.limit:
        return None
    allowed = f"{GENERAL_ALLOWANCE} times the limit of {choice.scale.amount(choice.limit)}"
    return f"On general text its perplexity rises by {rise:.3g}%, which is past {allowed}."


def _general_rise(choice: Choice) -> float | None:
    return choice.end.general_rise("val" if choice.start.test is None else "test")


def standing(
    loss: Loss, limit: float, scale: Scale, count: int, split: str, noun: str
) -> tuple[Accuracy, str]:
    """The word for a loss that was measured on so many samples, and the reason for it."""
    word, allowed = loss.against(limit), f"the limit of {scale.amount(limit)}"
    if word == "holds":
        most = f"at most {scale.amount(loss.high)}" if loss.high > 0 else "nothing"
        return word, f"With 95% confidence it loses {most}, which is within {allowed}."
    if word == "fails":
        return word, f"With 95% confidence it loses at least {scale.amount(loss.low)}, past {allowed}."
    needed = count * ((loss.high - loss.mean) / max(abs(limit - loss.mean), 1e-30)) ** 2
    doubt = (
        f"{count:,} {split} {noun} are too few to tell whether the loss is within {allowed}; "
        f"it holds for --max-drop {_rounded_up(loss.high):g}."
    )
    if needed > _MOST_SAMPLES:
        return word, f"{doubt} The measured loss is too near the limit for more {noun} to settle it."
    doubt += " It is more likely past the limit than within it." * (loss.mean > limit)
    return word, f"{doubt} About {_rounded_up(needed):,.0f} unseen {noun} {_SETTLES}"


def _rounded_up(value: float) -> float:
    """To two significant digits."""
    unit = 10.0 ** (math.floor(math.log10(value)) - 1)
    return math.ceil(value / unit) * unit


def _facts(choice: Choice, change: Change) -> dict[str, str]:
    end, scale = choice.end, choice.scale
    ends, noisy = end.speedup_interval, ", and noisy" if end.timing_noisy else ""
    spread = f" ({ends[0]:.2f} to {ends[1]:.2f}{noisy})" if ends else ""
    part = "; only the model's dense part is timed" if choice.run.architecture.whole_inputs else ""
    direction = "; lower is better" if choice.run.lower_is_better else ""
    where = f", on {choice.timings.machine}" if choice.timings else ""
    changed = f"{scale.with_unit(scale.change(change.top1))} (95% interval {scale.span(change.interval)})"
    before, after = scale.value(choice.reference.reported), scale.value(end.reported)
    timed, general = f"at a batch of {choice.latency_batch}", {}
    if (request := choice.run.generation) and end.phases:
        timed = (
            f"on a prompt of {request.prompt_tokens} tokens ({end.phases.prompt_speedup:.2f}×) and "
            f"{request.new_tokens} new ones ({end.phases.generation_speedup:.2f}×)"
        )
    if (rise := _general_rise(choice)) is not None:
        general["General text"] = f"perplexity {rise:+.2f}%, on held-out text that the starting model wrote"
    return {
        "Speed": f"{end.speedup:.2f}× as fast{spread} in {choice.clock}, {timed}{where}{part}",
        scale.title: f"{before} to {after} on {change.images:,} {change.split} {choice.run.noun}: "
        f"{changed}{direction}",
        **general,
        **_against_teacher(choice),
        **_quantised_alone(choice),
        **({"Also": others} if (others := _other_metrics(choice)) else {}),
        "Size": f"{change.bytes_before / 1e6:.3g} MB to {change.bytes_after / 1e6:.3g} MB, with "
        f"{change.macs_cut:.0%} fewer MACs",
    }


def _against_teacher(choice: Choice) -> dict[str, str]:
    start, change = choice.start, choice.scale.between(choice.reference.reported, choice.start.reported)
    uncut = f"the figures count against it. Uncut, this model is {start.speedup:.2f}× as fast, at {change}"
    return {"Teacher": uncut} if choice.curve.teacher else {}


def _quantised_alone(choice: Choice) -> dict[str, str]:
    """For a language model, that is the rival which a cut has to beat."""
    (stage, speedup), run = int8_alone(choice), choice.run
    if not (run.generation and speedup) or stage == choice.end:
        return {}
    lost = f", at {choice.scale.between(choice.start.reported, stage.reported)}" if stage else ""
    return {f"{run.quantisation} alone": f"{speedup:.2f}× as fast{lost}, with no cut"}


def _other_metrics(choice: Choice) -> str:
    """Such as a regressor's correlation and error. A classifier's top-5 would add little."""
    prefix = "val_" if choice.start.test is None else "test_"
    before, after = (each.model_extra or {} for each in (choice.reference, choice.end))
    keys = [key for key in before if key.startswith(prefix) and after.get(key) is not None][1:]
    keys = [key for key in keys if key != metric_key(prefix[:-1], GENERAL)]
    figures = (f"{key.removeprefix(prefix)} {before[key]:.4g} to {after[key]:.4g}" for key in keys)
    return "" if choice.run.task == "classify" else "; ".join(figures)


def _asked(choice: Choice) -> str | None:
    """The target as the user gave it."""
    goal, config = choice.goal, choice.run.config
    if goal.kind == "speedup":
        return f"--speedup {goal.amount:g}" if goal.amount else None
    if choice.run.policy:
        return "--policy"
    name = "remove" if goal.kind == "units" else f"cut_{goal.kind}"
    return None if config[name] is None else f"{flag(name)} {config[name]:g}"


def _target(choice: Choice) -> str:
    given, limit = [_asked(choice)], choice.goal.max_drop
    if limit is not None:
        loss = choice.curve.losses[choice.stage]
        estimate = choice.scale.amount(loss) if loss > 0 else "nothing"
        given.append(f"--max-drop {limit:g}; by the curve on validation, it loses {estimate}")
    return "; ".join(filter(None, given)) or "half the MACs, or the most possible"


def _shortfall(choice: Choice) -> str | None:
    goal, end = choice.goal, choice.end
    if choice.curve.teacher and not choice.is_allowed:
        return f"No stage kept within --max-drop {goal.max_drop:g} of the teacher. This one comes nearest."
    if _asked(choice) and not goal.is_met_by(end, choice.start):
        reached = goal.reached(end, choice.start)
        reached = 1 - 1 / reached if goal.kind in ("macs", "params") else reached
        return f"The result falls short of {_asked(choice)}, at {math.floor(1000 * reached) / 1000:g}."
    if goal.shift and not end.shift:
        return "The result's weights are not powers of two: no such stage kept within --max-drop."
    return None
