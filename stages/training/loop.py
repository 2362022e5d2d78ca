"""The training loop of one stage, which can be stopped and resumed at any step."""

import math
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from infoprune.errors import RunError
from infoprune.forward.inputs import Inputs
from infoprune.runs.records import LogRow
from infoprune.sources.weights import State, plain_state

from ..console import progress, say
from ..store.checkpoints import Checkpoints
from ..store.stage import Stage
from ..tasks.evaluation import Evaluation
from ..workers.seeds import Draw, seed_globals
from ..workers.signals import Interrupted
from .config import TrainingConfig
from .optimizers import Schedule
from .step import Stepper

_STEPS_PER_LOSS_READ = 20  # Reading a loss makes a GPU wait.


class Stream(NamedTuple):
    of: Callable[[range], Iterator[tuple[Inputs, Any]]]  # This worker's passes for these steps.
    shares: list[float]  # Of a step's loss, for each of its passes.


@dataclass
class _History:
    losses: list[float] = field(default_factory=list)  # One per step taken.
    accuracies: dict[int, float] = field(default_factory=dict)  # By the number of steps taken.
    best: State | None = None
    unfit: list[int] = field(default_factory=list)  # Those of `accuracies` that may not be kept.
    # Under AdaScale, for each step: its gain, its share of the peak rate, and how far the schedule then is.
    scaled: list[tuple[float, float, float]] = field(default_factory=list)

    @property
    def best_metric(self) -> float:
        return max(
            (each for step, each in self.accuracies.items() if step not in self.unfit), default=-math.inf
        )


@dataclass
class Loop:
    settings: TrainingConfig
    seed: int
    stage: Stage
    checkpoints: Checkpoints
    stepper: Stepper
    validate: Callable[[], Evaluation]  # The whole model.
    may_keep: Callable[[Evaluation], bool]  # Whether an epoch that gave this can be the stage's result.
    lead_of_best: float  # The standard errors by which an earlier epoch must lead the last.
    history: _History = field(default_factory=_History)
    saved_at: float = field(default_factory=time.monotonic)

    def run(
        self,
        model: nn.Module,
        schedule: Schedule,
        steps: int,
        per_epoch: int,
        stream: Stream,
        saved: dict[str, Any] | None,
    ) -> list[LogRow]:
        """Under AdaScale, `steps` is the fewest that it can take."""
        stage, settings, gain = self.stage, self.settings, self.stepper.gain
        if saved:
            self.history = _History(**saved["history"])
            self.stepper.restore(saved)
            say(f"Stage {stage.number}: resuming at step {len(self.history.losses)} of {steps}")
        history, unread = self.history, list[Tensor]()
        step, length = len(history.losses), steps * (gain.passes if gain else 1)
        done = history.scaled[-1][2] if history.scaled else step / length  # The share of the schedule.
        stage.is_at("training", min(1, done), is_resumed=bool(saved))
        batches = stream.of(range(step, step + length if gain else steps))
        with progress(f"Stage {stage.number}: training", None if gain else steps, "step", step) as bar:
            while done < 1:
                if step and step % per_epoch == 0 and step not in history.accuracies:
                    self._validate_or_save(model)
                seed_globals(self.seed, Draw.STEP, stage.number, step, stage.workers.rank)
                factor = schedule.rate_factor(int(done * length + 1e-6), length)
                unread.append(self.stepper(batches, stream.shares, factor))
                step += 1
                done = done + gain.value / length + 1e-12 if gain else step / length
                history.scaled += [(gain.value, factor * gain.value, done)] if gain else []
                bar.update()
                stage.is_at("training", min(1, done))
                stop, due = stage.workers.agree(
                    time.monotonic() - self.saved_at >= settings.checkpoint_seconds
                )
                due |= bool(stop) or done >= 1 or step % (settings.checkpoint_steps or length) == 0
                if due or len(unread) == _STEPS_PER_LOSS_READ or step % per_epoch == 0:
                    self._read_losses(unread)
                    bar.set_postfix(loss=f"{history.losses[-1]:.3f}", refresh=False)
                if due:
                    self._save()
                if stop:
                    raise Interrupted(stop)
        self._end(model)
        return self._log(schedule, steps, per_epoch)

    def _end(self, model: nn.Module) -> None:
        self.stepper.parallel.gather()
        self.stage.workers.copy_from_first(model)
        if self.history.best is not None:
            last = self._validate(model)
            has_lost = self.history.best_metric > last.metric + self.lead_of_best * last.standard_error
            if has_lost or not self.may_keep(last):
                model.load_state_dict(self.history.best)

    def _log(self, schedule: Schedule, steps: int, per_epoch: int) -> list[LogRow]:
        history, rows = self.history, []
        for index, loss in enumerate(history.losses):
            gain, factor = (
                history.scaled[index][:2] if history.scaled else (None, schedule.rate_factor(index, steps))
            )
            step = index + 1
            rows.append(
                LogRow(step, step / per_epoch, schedule.lr * factor, loss, history.accuracies.get(step), gain)
            )
        return rows

    def _save(self) -> None:
        state, taken = self.stepper.state(), len(self.history.losses)
        trained = {name for name, _ in self.stepper.parallel.model.named_parameters()}
        for name, tensor in state["model"].items():
            # A buffer may hold infinities on purpose, as an attention mask does.
            if not tensor.isfinite().all() if name in trained else tensor.isnan().any():
                raise self._diverged(taken, "weights became")
        self.checkpoints.save(taken, state | {"history": vars(self.history)})
        self.saved_at = time.monotonic()

    def _validate_or_save(self, model: nn.Module) -> None:
        try:
            with self.stepper.parallel.gathered():
                self._validate(model)
        except Interrupted:
            self._save()
            raise

    def _validate(self, model: nn.Module) -> Evaluation:
        found, history = self.validate(), self.history
        if not self.may_keep(found):
            history.unfit.append(len(history.losses))
        elif found.metric >= history.best_metric:
            history.best = plain_state(model)
        history.accuracies[len(history.losses)] = found.metric
        return found

    def _read_losses(self, unread: list[Tensor]) -> None:
        """Summed over workers in a fixed order, so that it does not matter when they are read."""
        losses = sum(self.stage.workers.gathered(torch.stack(unread).cpu().numpy()))
        unread.clear()
        if not (finite := np.isfinite(losses)).all():
            raise self._diverged(len(self.history.losses) + 1 + int(finite.argmin()), "loss was")
        self.history.losses += np.asarray(losses).tolist()

    def _diverged(self, step: int, what: str) -> RunError:
        stage = self.stage.number
        return RunError(
            f"Stage {stage}: the {what} NaN or infinite at step {step}, and nothing after that was saved. "
            f"Try a lower {'--lr' if stage else '--train-lr'}; "
            f"if stage_{stage:02d}/progress exists, delete it first."
        )
