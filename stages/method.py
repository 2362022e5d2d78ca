"""The method: stage by stage, score, select, apply and retrain."""

from dataclasses import dataclass, field

from torch import nn

from infoprune.backends.clock import Clock
from infoprune.forward.copying import copied
from infoprune.moves.attribution import plan_in_words
from infoprune.moves.plans import replay
from infoprune.runs.records import Cut, Result, Status, last_held

from .console import say
from .steps.cut import Cutter
from .steps.measure import Measurement
from .steps.recover import Recovery
from .steps.score import Scoring
from .steps.select import Selection
from .steps.start import FirstTraining, Training
from .steps.target import Target
from .store.stage import Stage


@dataclass(frozen=True)
class Method:
    """Each step takes from the stage whatever of its work is saved there, so this also resumes."""

    original: nn.Module
    clock: Clock
    target: Target
    train: FirstTraining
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
            result = self.measure(stage, self.original, [], self.train(stage, self.original), [])
        stage.load_weights(self.original)
        return result

    def prune(self, stage: Stage, results: list[Result], stop_after: str | None) -> Status:
        """Go on from `stage`, the last one finished."""
        while not stage.manifest().is_last and not self.target.ends_with(results):
            (model, plan), stage = self._best_so_far(stage, results), stage.next()
            training = Training(0, [])
            if self.target.cuts_after(results):
                scores = self.score(stage, model)
                if stop_after == "score":
                    return "paused"
                cuts = self.select(stage, model, scores, results)
                if stop_after == "select":
                    return "paused"
                model, plan = self.cut(stage, model, cuts), [*plan, *cuts]
                say(f"Stage {stage.number}: {plan_in_words(plan, len(self.score.units))}")
                training = self.recover(stage, model, results) if cuts else training
            results = [*results, self.measure(stage, model, plan, training, results)]
        if self.measure.ends_in_shifts and not results[-1].shift:
            (model, plan), stage = self._best_so_far(stage, results), stage.next()
            self.measure(stage, model, plan, self.recover.train_shifts(stage, model), results)
        return "finished"

    def _best_so_far(self, stage: Stage, results: list[Result]) -> tuple[nn.Module, list[Cut]]:
        """Starting from the saved weights makes a resumed run take the very same path."""
        best = stage.numbered(last_held(results).stage)
        model = replay(copied(self.original), best.plan(), self.clock.example)
        best.load_weights(model)
        return model, best.plan()
