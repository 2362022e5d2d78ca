"""A stage that is chosen from a run's curve, by whose clock and for what, and why not another."""

from dataclasses import dataclass, replace

from infoprune.runs.reader import RunFiles
from infoprune.runs.records import Result, Run, Timings

from .curve import Curve, curve_of
from .evidence import EVIDENCE
from .pick import Goal, pick
from .scale import Scale


@dataclass(frozen=True)
class Choice:
    folder: RunFiles
    run: Run
    curve: Curve  # With the speeds of `timings`, if there are any.
    goal: Goal
    stage: int
    timings: Timings | None

    @property
    def start(self) -> Result:
        return self.curve.stages[0]

    @property
    def reference(self) -> Result:
        return self.curve.reference

    @property
    def is_changed(self) -> bool:
        """Whether the chosen stage is another model than the reference."""
        return self.end is not self.reference

    @property
    def is_allowed(self) -> bool:
        """Whether the curve puts it within the limit. With a teacher, there may be no such stage."""
        return self.goal.allows(self.curve, self.end)

    @property
    def end(self) -> Result:
        return self.curve.stages[self.stage]

    @property
    def scale(self) -> Scale:
        return Scale.of(self.run, self.reference)

    @property
    def limit(self) -> float:
        """The loss that the verdict allows."""
        limits = self.goal.max_drop, self.run.config["max_drop"], self.scale.default_limit
        return next(each for each in limits if each is not None)

    @property
    def clock(self) -> str:
        return self.timings.clock if self.timings else self.run.clock

    @property
    def latency_batch(self) -> int:
        return self.timings.latency_batch if self.timings else self.run.config["latency_batch"]

    def again(self, speedup: float | None = None, max_drop: float | None = None) -> "Choice":
        """Picked anew: for that target and limit, or if neither is given for the present goal."""
        goal = self.goal if speedup is None and max_drop is None else Goal("speedup", speedup, max_drop)
        return replace(self, goal=goal, stage=pick(self.curve, goal))

    def why_not(self, stage: Result) -> str:
        """Why another stage is not the chosen one."""
        goal, loss, start = self.goal, self.curve.losses[stage.stage], self.start
        if not (stage.stage or self.curve.teacher):
            return "the starting model"
        if stage.failure:
            return "collapsed"
        if not goal.allows(self.curve, stage) or not (stage.held or self.folder.has(stage.stage, EVIDENCE)):
            is_past = loss > self.limit
            return f"{'past' if is_past else 'too near'} --max-drop: loses about {self.scale.amount(loss)}"
        if self.end.shift and not stage.shift:
            return "not in powers of two"
        if goal.is_met_by(self.end, start) and not goal.is_met_by(stage, start):
            return "short of the target"
        if goal.is_met_by(stage, start) or goal.is_level_with(stage, self.end, start):
            is_worse = loss > self.curve.losses[self.stage]
            return f"{'loses more than' if is_worse else 'replaced by'} stage {self.stage}"
        return f"{'slower' if goal.kind == 'speedup' else 'cuts less'} than stage {self.stage}"


def choice_of(folder: RunFiles, timings: Timings | None) -> Choice:
    """The stored pick: the run's own, or that of the machine that these timings are from."""
    run, curve = folder.run(), curve_of(folder)
    if not timings:
        return Choice(folder, run, curve, Goal.of(run), folder.own_result_stage() or 0, None)
    stages = [
        stage.model_copy(update=vars(timing))
        for stage, timing in zip(curve.stages, timings.stages, strict=True)
    ]
    choice = Choice(folder, run, replace(curve, stages=stages), Goal.of(run), 0, timings)
    return replace(choice.again(timings.speedup, timings.max_drop), stage=timings.result_stage)
