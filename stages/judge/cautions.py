"""What else the user should know of a result."""

from infoprune.moves.attribution import blind_spot
from infoprune.runs.records import INT8_ALONE, SLOWED, Result

from .choice import Choice
from .pick import SAME_SPEED


def cautions_for(choice: Choice) -> list[str]:
    run, end = choice.run, choice.end
    notes = [blind_spot(choice.folder.plan(end.stage))]
    if run.generation and run.generation.is_narrow and choice.folder.plan(end.stage):
        notes.append(
            "It was cut and trained for these answers alone. Expect it to have lost its other skills."
        )
    was_slowed = end.reference_ms > SLOWED * min(each.reference_ms for each in choice.curve.stages)
    if (end.timing_noisy or was_slowed) and choice.goal.kind == "speedup":
        notes.append("Other work disturbed the timing. `infoprune time` times the stages again.")
    notes += [
        f"{count:,} {split} {run.noun} are copies of others that it trained or chose on, and are left out."
        for split, count in run.copies.items()
        if count
    ]
    if run.config.get("keep_copies"):
        notes.append(f"Held-out {run.noun} that are copies of training ones, if any, count in these figures.")
    if run.val_flatters and choice.goal.max_drop is not None and end.test is not None:
        notes.append(f"{flattery(choice)}, so the pick may be too careful. Give fresh ones with --val.")
    return [each for each in [*notes, _against_int8_alone(choice)] if each]


def flattery(choice: Choice) -> str:
    who = "the teacher or the starting model" if choice.curve.teacher else "the starting model"
    return f"The validation {choice.run.noun} are cut from data that {who} was probably trained on"


def int8_alone(choice: Choice) -> tuple[Result | None, float]:
    """The stage that only quantises, if there is one; and the speed-up of int8 with no cut, or 0."""
    for stage in choice.curve.stages:
        if stage.int8 and not choice.folder.plan(stage.stage):
            return stage, stage.speedup
    return None, 0 if choice.timings else choice.folder.manifest(0).timings.get(INT8_ALONE, 0)


def _against_int8_alone(choice: Choice) -> str | None:
    (stage, speedup), end, stages = int8_alone(choice), choice.end, choice.curve.stages
    kind = choice.run.quantisation
    if not choice.folder.plan(end.stage):
        is_forced = (
            end.int8
            and choice.goal.max_drop is not None
            and choice.is_allowed
            and not choice.goal.is_met_by(end, stages[0])
        )
        return f"No cut did better within --max-drop, so this is {kind} alone." if is_forced else None
    is_allowed = not stage or choice.goal.allows(choice.curve, stage)
    if end.shift or speedup * SAME_SPEED < end.speedup or not is_allowed:
        return None
    how = f"it is stage {stage.stage}" if stage else f"--remove 0 --quantize {kind}"
    return f"{kind} alone is about as fast, at {speedup:.2f}× with no cut: {how}."
