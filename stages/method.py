"""The method: stage by stage, score, select, apply and retrain."""

from dataclasses import dataclass, field, replace

from torch import nn

from infoprune.backends.clock import Clock
from infoprune.forward.copying import copied
from infoprune.moves.attribution import plan_in_words
from infoprune.moves.plans import replay
from infoprune.runs.records import Cut, Result, Status

from .console import say
from .steps.climb import Climb
from .steps.cut import Cutter
from .steps.measure import Measurement
from .steps.recover import Recovery
from .steps.reference import measure_teacher
from .steps.score import Scoring
from .steps.select import Selection
from .steps.start import FirstTraining
from .store.stage import Stage


@dataclass(frozen=True)
class Method:
    """Each step takes from the stage whatever of its work is saved there, so this also resumes."""

    original: nn.Module
    clock: Clock
    train: FirstTraining
    climb: Climb
    score: Scoring
    select: Selection
    cut: Cutter
    recover: Recovery
    measure: Measurement
    kept_files: dict[str, bytes] = field(default_factory=dict)  # What else it takes to use the model.

    def start(self, stage: Stage) -> Result:
        """Stage 0 gives the original its starting weights."""
        if not (result := stage.manifest().result):
            stage.is_at("training")
            stage.add(self.kept_files)
            if teacher := self.train.trainer.outside:
                measure_teacher(stage, teacher, self.measure)
            training = self.train(stage, self.original, self.climb.budget)
            result = self.measure(stage, self.original, [], training, None)
        stage.load_weights(self.original)
        return result

    def prune(self, stage: Stage, stop_after: str | None) -> Status:
        """Go on from `stage`, the last one finished."""
        while step := self.climb(stage.next()):
            stage = stage.next()
            model, plan = self._saved(stage.numbered(step.base.stage))
            if step.work == "cut":
                scores = self.score(stage, model)
                if stop_after == "score":
                    return "paused"
                cuts = self.select(stage, model, scores, step)
                if stop_after == "select":
                    return "paused"
                model, plan = self.cut(stage, model, cuts), [*plan, *cuts]
                say(f"Stage {stage.number}: {plan_in_words(plan, len(self.score.units))}")
                step = self.climb.once_cut(stage, step, cuts)
            self.measure(stage, model, plan, self.recover(stage, model, step), step)
        stage.end_run()
        return "finished"

    def with_effort(self, effort: float) -> "Method":
        """Return the method with a search on this share of the usual samples."""
        score = replace(self.score, settings=self.score.settings.with_effort(effort))
        cutter = replace(self.cut, images=max(64, round(effort * self.cut.images)))
        # Pricing's rounds only divide its sample.
        settings = self.select.price.settings.model_copy(update={"round_size": score.settings.round_size})
        price = replace(self.select.price, settings=settings, cutter=cutter)
        return replace(self, score=score, select=replace(self.select, price=price))

    def _saved(self, stage: Stage) -> tuple[nn.Module, list[Cut]]:
        """Starting from the saved weights makes a resumed run take the very same path."""
        model = replay(copied(self.original), stage.plan(), self.clock.example)
        stage.load_weights(model)
        return model, stage.plan()
