"""The method: stage by stage, score, select, apply and retrain."""

from dataclasses import dataclass

from torch import nn

from infoprune.forward.inputs import Inputs
from infoprune.saved.records import Result, Status
from infoprune.units import remove_units

from .steps.measurement import Measurement
from .steps.recovery import Recovery
from .steps.scoring import Scoring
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
    select: Selection
    recovery: Recovery
    measure: Measurement

    def start(self, stage: Stage) -> Result:
        """Stage 0 gives the original its starting weights."""
        result = stage.manifest().result
        result = result or self.measure(stage, self.original, [], self.recovery.train_start(stage), [])
        stage.load_weights(self.original)
        return result

    def prune(self, stage: Stage, results: list[Result], stop_after: str | None) -> Status:
        """Go on from `stage`, the last one finished."""
        while not self.target.ends_with(results[-1]):
            # Starting from the saved weights makes a resumed run take the very same path.
            removed = results[-1].removed
            model = remove_units(self.original, removed, self.example)
            stage.load_weights(model)
            stage = stage.next()

            scores = self.score(stage, model)
            if stop_after == "score":
                return "paused"
            chosen = self.select(stage, model, scores, removed)
            if stop_after == "select":
                return "paused"
            model = remove_units(model, chosen, self.example)
            training = self.recovery.retrain(stage, model, removed + chosen, results)
            results = [*results, self.measure(stage, model, removed + chosen, training, results)]
        return "finished"
