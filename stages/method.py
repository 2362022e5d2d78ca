"""The method: stage by stage, score, select, apply and retrain."""

from dataclasses import dataclass, field, replace

from torch import nn

from infoprune.forward.copying import copied
from infoprune.forward.inputs import Inputs
from infoprune.moves.plans import replay
from infoprune.saved.records import Cut, Result, Status, last_held

from .steps.cutting import Cutter
from .steps.measurement import Measurement
from .steps.recovery import Recovery, Training
from .steps.scoring import Scoring
from .steps.search import Search
from .steps.selection import Selection
from .steps.target import Target
from .store.stage import Stage


@dataclass(frozen=True)
class Method:
    """Each step takes from the stage whatever of its work is saved there, so this also resumes."""

    original: nn.Module
    example: Inputs
    target: Target
    score: Scoring
    select: Selection | Search
    cut: Cutter
    recovery: Recovery
    measure: Measurement
    kept_files: dict[str, bytes] = field(default_factory=dict)  # What else it takes to use the model.

    def start(self, stage: Stage) -> Result:
        """Stage 0 gives the original its starting weights."""
        if not (result := stage.manifest().result):
            stage.is_at("training")
        if self.kept_files and not result:
            stage.add(self.kept_files)
        result = result or self.measure(stage, self.original, [], self.recovery.train_start(stage), [])
        stage.load_weights(self.original)
        return result

    def prune(self, stage: Stage, results: list[Result], stop_after: str | None) -> Status:
        """Go on from `stage`, the last one finished."""
        while not results[-1].shift and not self.target.ends_with(results):
            (model, plan), stage = self._best_so_far(stage, results), stage.next()
            cuts = []
            if self.target.cuts_after(results):
                scores = self.score(stage, model)
                if stop_after == "score":
                    return "paused"
                cuts = self.select(stage, model, scores, results)
                if stop_after == "select":
                    return "paused"
            model, plan = self.cut(stage, model, cuts), [*plan, *cuts]
            training = self.recovery.retrain(stage, model, plan, results) if cuts else Training(0, [])
            results = [*results, self.measure(stage, model, plan, training, results)]
        if self.measure.ends_in_shifts and not results[-1].shift:
            (model, plan), stage = self._best_so_far(stage, results), stage.next()
            self.measure(stage, model, plan, self.recovery.train_shifts(stage, model), results)
        return "finished"

    def _best_so_far(self, stage: Stage, results: list[Result]) -> tuple[nn.Module, list[Cut]]:
        """Starting from the saved weights makes a resumed run take the very same path."""
        best = last_held(results)
        plan = stage.plan_of(best)
        model = replay(copied(self.original), plan, self.example)
        replace(stage, number=best.stage).load_weights(model)
        return model, plan
