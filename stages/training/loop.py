"""The training loop of one stage, which can be stopped and resumed at any step."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field, replace
from itertools import cycle

import numpy as np
import torch
from torch import Tensor, nn

from infoprune.errors import RunError
from infoprune.forward.copying import copied
from infoprune.forward.frozen import to_default_layout, to_fastest_layout
from infoprune.forward.inputs import Inputs
from infoprune.saved.records import LogRow
from infoprune.sources.weights import State, plain_state
from infoprune.structure.graph import Graph

from ..config.settings import TrainingSettings
from ..console import progress, say
from ..data.feed import Blended, Feed
from ..store.stage import Stage
from ..tasks import Task
from ..tasks.evaluation import evaluate
from ..workers.group import Workers
from ..workers.seeds import Draw, globals_restored, seed_globals
from ..workers.signals import Interrupted
from .batches import Batches, TextBatches, resolve_augment
from .distill import Teacher
from .recipe import Recipe
from .step import Stepper

_BLENDED_SHARE = 0.8  # Of the steps. The last ones see images like those that will be served.
_MOST_TIMED_STEPS, _STEP_TIMING_SECONDS = 12, 5.0
_STEPS_PER_LOSS_READ = 20  # Reading a loss makes a GPU wait.


@dataclass
class _History:
    losses: list[float] = field(default_factory=list)  # One per step taken.
    accuracies: dict[int, float] = field(default_factory=dict)  # By the number of steps taken.
    best: State | None = None


@dataclass(frozen=True)
class Trainer:
    settings: TrainingSettings
    seed: int
    task: Task
    feed: Feed
    val: Feed
    keeps_best: bool  # The best epoch on `val`, rather than the last.
    graph: Graph  # Of the starting model.
    photos: bool  # Whether the images get the recipe for photos.

    @property
    def reads_texts(self) -> bool:
        return self.feed.lengths is not None

    @property
    def steps_per_epoch(self) -> int:
        return self._batches(0).per_epoch

    def step_seconds(
        self, stage: Stage, model: nn.Module, recipe: Recipe, teacher: Teacher | None
    ) -> tuple[float, float]:
        """In the first epoch and in later ones, as timed on a copy by this worker alone."""
        model, batches, workers = copied(model), self._batches(stage.number), stage.workers
        parts, shares = zip(
            *batches.parts(workers.rank, workers.count, self.settings.accumulate), strict=True
        )
        batches = replace(
            batches, blended_steps=batches.per_epoch if teacher and "zoom" in batches.augment else 0
        )
        with _without_word_tables(model if self.reads_texts else nn.Module()), globals_restored():
            stepper, layout = self._stepper(model, recipe, teacher, Workers(workers.device))

            def timed(step: int) -> float:
                stream, began = (
                    self._stream(batches, range(step, step + 1), parts, layout),
                    time.perf_counter(),
                )
                float(stepper(stream, list(shares), 0))
                return time.perf_counter() - began

            steps = cycle(batches.usual_steps())
            timed(next(steps))
            pairs: list[tuple[float, float]] = []
            while not pairs or (len(pairs) < _MOST_TIMED_STEPS and np.sum(pairs) < _STEP_TIMING_SECONDS):
                first = timed(step := next(steps))
                pairs.append((first, timed(step) if teacher and self.reads_texts else first))
        first, later = np.median(pairs, 0).tolist()
        return first, later

    def train(
        self,
        stage: Stage,
        model: nn.Module,
        recipe: Recipe,
        teacher: Teacher | None = None,
        prepare: Callable[[], None] | None = None,
        kind: str = "training",
    ) -> list[LogRow]:
        """Train `model` in place. `prepare` runs first, unless a checkpoint of this `kind` follows it."""
        with _without_word_tables(model if self.reads_texts else nn.Module()):
            return self._train(stage, model, recipe, teacher, prepare, kind)

    def _train(
        self,
        stage: Stage,
        model: nn.Module,
        recipe: Recipe,
        teacher: Teacher | None,
        prepare: Callable[[], None] | None,
        kind: str,
    ) -> list[LogRow]:
        settings, workers, batches = self.settings, stage.workers, self._batches(stage.number)
        steps = max(1, round(recipe.epochs * batches.per_epoch))
        if teacher and "zoom" in batches.augment:
            batches = replace(batches, blended_steps=round(_BLENDED_SHARE * steps))
        checkpoints = stage.checkpoints(kind)
        saved = checkpoints.latest()
        if prepare and not saved:
            prepare()
        stepper, layout = self._stepper(model, recipe, teacher, workers)
        history = _History(**saved["history"]) if saved else _History()
        if saved:
            stepper.restore(saved)
            say(f"Stage {stage.number}: resuming at step {len(history.losses)} of {steps}")

        parts, shares = zip(*batches.parts(workers.rank, workers.count, settings.accumulate), strict=True)
        remaining = range(len(history.losses), steps)
        stream = self._stream(batches, remaining, parts, layout)
        unread: list[Tensor] = []
        saved_at = time.monotonic()

        def save() -> None:
            nonlocal saved_at
            # A buffer may hold infinities on purpose, as an attention mask does.
            finite = all(weight.isfinite().all() for weight in model.parameters())
            if not finite or any(buffer.isnan().any() for buffer in model.buffers()):
                raise _diverged(stage.number, len(history.losses), "weights became")
            checkpoints.save(len(history.losses), stepper.state() | {"history": vars(history)})
            saved_at = time.monotonic()

        bar = progress(f"Stage {stage.number}: training", steps, "step", remaining.start)
        with closing(stepper.parallel), bar:
            for step in remaining:
                if step and step % batches.per_epoch == 0 and step not in history.accuracies:
                    try:
                        self._validate(stage, model, history)
                    except Interrupted:
                        save()
                        raise
                seed_globals(self.seed, Draw.STEP, stage.number, step, workers.rank)
                unread.append(stepper(stream, list(shares), recipe.rate_factor(step, steps)))
                bar.update()
                stage.is_at("training", (step + 1) / steps)
                stop, due = workers.agree(time.monotonic() - saved_at >= settings.checkpoint_seconds)
                due |= (
                    bool(stop) or step + 1 == steps or (step + 1) % (settings.checkpoint_steps or steps) == 0
                )
                if due or len(unread) == _STEPS_PER_LOSS_READ or (step + 1) % batches.per_epoch == 0:
                    history.losses += _read_losses(stage, unread, len(history.losses))
                    bar.set_postfix(loss=f"{history.losses[-1]:.3f}", refresh=False)
                if due:
                    save()
                if stop:
                    raise Interrupted(stop)
        workers.copy_from_first(model)
        if history.best is not None:
            self._validate(stage, model, history)
            model.load_state_dict(history.best)
        to_default_layout(model.eval())
        rates = [recipe.lr * recipe.rate_factor(step, steps) for step in range(steps)]
        return [
            LogRow(step, step / batches.per_epoch, rates[step - 1], loss, history.accuracies.get(step))
            for step, loss in enumerate(history.losses, 1)
        ]

    def _stepper(
        self, model: nn.Module, recipe: Recipe, teacher: Teacher | None, workers: Workers
    ) -> tuple[Stepper, torch.memory_format]:
        layout = to_fastest_layout(model, self.feed.example())
        optimizers, precision = recipe.optimizers(model, self.graph.head), self.settings.precision
        model.train(not (teacher and self.reads_texts))  # Dropout would only blur a match to the teacher.
        return Stepper(model, optimizers, self.task, teacher, workers, precision, self.graph.squashed), layout

    def _stream(
        self, batches: Batches, steps: range, parts: Sequence[np.ndarray], layout: torch.memory_format
    ) -> Iterator[tuple[Inputs, Tensor | Blended]]:
        reader = self.feed.roomy if "zoom" in batches.augment else None
        return self.feed.batches(batches.orders(steps, list(parts)), layout, reader)

    def _batches(self, stage: int) -> Batches:
        feed, size = self.feed, min(self.settings.batch_size, len(self.feed))
        if self.reads_texts:
            return TextBatches(len(feed), size, "none", None, self.seed, stage, lengths=feed.lengths)
        ready = feed.split.samples.normalised
        augment = resolve_augment(self.settings.augment, self.task.classes, ready, self.photos)
        return Batches(len(feed), size, augment, feed.image_size, self.seed, stage)

    def _validate(self, stage: Stage, model: nn.Module, history: _History) -> None:
        stage.workers.copy_from_first(model)
        accuracy = evaluate(model, self.task, self.val, stage.workers, "Validating").metric
        if self.keeps_best and accuracy >= max(history.accuracies.values(), default=0):
            history.best = plain_state(model)
        history.accuracies[len(history.losses)] = accuracy


@contextmanager
def _without_word_tables(model: nn.Module) -> Iterator[None]:
    """Words that the training texts lack would be left behind by the others."""
    tables = [each for each in model.modules() if isinstance(each, nn.Embedding)]
    for table in tables:
        table.requires_grad_(False)
    try:
        yield
    finally:
        for table in tables:
            table.requires_grad_(True)


def _read_losses(stage: Stage, unread: list[Tensor], taken: int) -> list[float]:
    """Summed over workers in a fixed order, so that it does not matter when they are read."""
    losses = sum(stage.workers.gathered(torch.stack(unread).cpu().numpy()))
    unread.clear()
    if not (finite := np.isfinite(losses)).all():
        raise _diverged(stage.number, taken + 1 + int(finite.argmin()), "loss was")
    return np.asarray(losses).tolist()


def _diverged(stage: int, step: int, what: str) -> RunError:
    return RunError(
        f"Stage {stage}: the {what} NaN or infinite at step {step}, and nothing after that was saved. "
        f"Try a lower {'--lr' if stage else '--train-lr'}; "
        f"if stage_{stage:02d}/progress exists, delete it first."
    )
