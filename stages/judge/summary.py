"""What `summary.json` says. It is the run's own account, whichever machine has timed it since."""

from infoprune.runs.reader import RunFiles
from infoprune.runs.records import Result, Status, Summary

from .choice import Choice, choice_of
from .evidence import EVIDENCE
from .verdict import verdict_of


def summary_of(folder: RunFiles, status: Status, message: str | None) -> Summary:
    if not folder.results():
        return Summary(status, message, metric=folder.run().metric)
    choice = choice_of(folder, None)
    verdict = verdict_of(choice) if status == "finished" or choice.curve.candidates else None
    return Summary(status, message, choice.stage, as_judged(choice), choice.run.metric, verdict)


def as_judged(choice: Choice) -> list[Result]:
    """The stages, with `held` as the whole curve has it, which later stages have added to."""
    if not choice.folder.has(choice.curve.stages[-1].stage, EVIDENCE):
        return choice.curve.stages
    curve, goal = choice.curve, choice.goal
    return [each.model_copy(update={"held": goal.allows(curve, each)}) for each in curve.stages]
