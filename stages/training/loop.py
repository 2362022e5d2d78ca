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
from ..workers.parallel import local
from ..workers.seeds import Draw, seed_globals
from ..workers.signals import Interrupted
from .config import TrainingConfig
from .deadline import Deadline, Leg
from .optimizers import Schedule
from .plateau import Plateau
from .step import Stepper

_STEPS_PER_LOSS_READ = 20  # Reading a loss makes a GPU wait.
_SETTLES_AFTER = 0.8  # Of the schedule.
_FINE_GRID = 10**9  # In place of the number of steps, where the clock or validation decides that.


class Stream(NamedTuple):
    of: Callable[[range], Iterator[tuple[Inputs, Any]]]  # This worker's passes for these steps.
    shares: list[float]  # Of a step's loss, for each of its passes.


@dataclass
class _History:
    losses: list[float] = field(default_factory=list)  # One per step taken.
    accuracies: dict[int, float] = field(default_factory=dict)  # By the number of steps taken.
    best: State | None = None
    unfit: list[int] = field(default_factory=list)  # Those of `accuracies` that may not be kept.
    # Where the steps are not known beforehand, for each: AdaScale's gain, its share of the peak rate, and
    # how far the schedule then is.
    scaled: list[tuple[float | None, float, float]] = field(default_factory=list)
    leg: list[Any] | None = None  # With a deadline: the present `Leg`.
    plateau_at: int | None = None  # The step from which a held rate falls.
    seconds: float = 0  # Spent in steps.
    saved_at: float = 0  # On the run's clock.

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
        settled: Stream | None,
        saved: dict[str, Any] | None,
    ) -> list[LogRow]:
        """Under AdaScale or until a plateau, `steps` is the fewest. With a deadline it is a guess.

        The last part of the schedule takes its batches from `settled`, if there is one.
        """
        stage, settings, gain, deadline = self.stage, self.settings, self.stepper.gain, schedule.deadline
        if saved:
            self.history = _History(**saved["history"])
            self.stepper.restore(saved)
            saved.clear()  # It is as large as all that trains.
            stage.overall.set_elapsed(self.history.saved_at or stage.overall.elapsed)
            total = "" if deadline or schedule.until_plateau else f" of {steps}"
            say(f"Stage {stage.number}: resuming at step {len(self.history.losses)}{total}")
        history, unread = self.history, list[Tensor]()
        step = len(history.losses)
        # A training that began with a fixed length ends with it.
        plateau = (
            Plateau(steps, per_epoch) if schedule.until_plateau and len(history.scaled) == step else None
        )
        is_open, most = bool(deadline or plateau), plateau.most if plateau else steps
        length = _FINE_GRID if is_open else steps * (gain.passes if gain else 1)
        done = history.scaled[-1][2] if history.scaled else step / length  # The share of the schedule.
        stage.is_at("training", done * schedule.epochs)
        end = step + length if gain or is_open else steps
        batches = stream.of(range(step, end))
        with progress(f"Stage {stage.number}: training", None if gain else steps, "step", step) as bar:
            while done < 1:
                if step and step % per_epoch == 0 and step not in history.accuracies:
                    self._validate_or_save(model)
                began = stage.overall.elapsed
                if settled and done >= _SETTLES_AFTER:
                    batches, settled = settled.of(range(step, end)), None
                leg = self._leg(deadline, step, most) if deadline else None
                last, holds = leg.last if leg else most, False
                if plateau:
                    holds = done >= schedule.warmup and self._is_improving(plateau, step, last)
                    last = min(last, plateau.last_step(step if holds else history.plateau_at))
                bar.total = last if is_open else bar.total
                seed_globals(self.seed, Draw.STEP, stage.number, step, stage.workers.rank)
                factor = schedule.rate_factor(int(done * length + 1e-6), length)
                if teacher := self.stepper.teacher:
                    teacher.map_share = teacher.recipe.map_share(step)
                unread.append(self.stepper(batches, stream.shares, factor))
                step += 1
                if gain:
                    done += gain.value / length + 1e-12
                    history.scaled.append((gain.value, factor * gain.value, done))
                elif is_open:
                    done = done if holds else 1 - (1 - done) * (last - step) / (last - step + 1)
                    history.scaled.append((None, factor, done))
                else:
                    done = step / length
                bar.update()
                stage.is_at("training", step / per_epoch if plateau else done * schedule.epochs)
                stop, due = stage.workers.agree(
                    time.monotonic() - self.saved_at >= settings.checkpoint_seconds
                )
                due |= bool(stop) or done >= 1 or step % (settings.checkpoint_steps or length) == 0
                ends_leg = leg and step == leg.end  # A GPU must catch up before the clock is read.
                if due or ends_leg or len(unread) == _STEPS_PER_LOSS_READ or step % per_epoch == 0:
                    self._read_losses(unread)
                    bar.set_postfix(loss=f"{history.losses[-1]:.3f}", refresh=False)
                history.seconds += stage.overall.elapsed - began
                if due:
                    self._save()
                if stop:
                    raise Interrupted(stop)
        self._end(model)
        stage.timing(f"seconds of {self.checkpoints.kind}", lambda: history.seconds)
        return self._log(schedule, steps, per_epoch)

    def _is_improving(self, plateau: Plateau, step: int, room: int) -> bool:
        history = self.history
        if history.plateau_at is None and plateau.is_reached(step, history.accuracies, room):
            history.plateau_at = step
        return history.plateau_at is None

    def _leg(self, deadline: Deadline, step: int, planned: int) -> Leg:
        """The first worker's clock decides, and the checkpoints keep what it decided."""
        leg = Leg(*self.history.leg) if self.history.leg else None
        if not leg or step == leg.end:
            now = self.stage.workers.on_first(lambda: self.stage.overall.elapsed)
            leg = deadline.next_leg(leg, step, now, planned)
            self.history.leg = list(leg)
        return leg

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
        # A buffer may hold infinities on purpose, as an attention mask does.
        is_broken = any(
            not local(each).isfinite().all() if name in trained else local(each).isnan().any()
            for name, each in state["model"].items()
        )
        if self.stage.workers.agree(is_broken)[1]:
            raise self._diverged(taken, "weights became")
        self.history.saved_at = self.stage.overall.elapsed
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
