"""The training loop of one stage, which can be stopped and resumed at any step."""

import time
from collections.abc import Callable
from contextlib import closing, nullcontext
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor, nn

from infoprune.errors import RunError
from infoprune.inference import to_default_layout, to_fastest_layout
from infoprune.sources.weights import State, plain_state

from ..chance import Draw, seed_globals
from ..console import progress, say
from ..evaluation import predict
from ..job import Job
from ..signals import Interrupted
from .batches import Batches, resolve_augment
from .distill import Teacher
from .recipe import Recipe
from .step import Stepper

LOG_HEADER = "step,epoch,lr,loss,val_top1\n"
_STEPS_PER_LOSS_READ = 20  # Reading a loss makes a GPU wait.


@dataclass
class _History:
    losses: list[float] = field(default_factory=list)  # One per step taken.
    accuracies: dict[int, float] = field(default_factory=dict)  # By the number of steps taken.
    best: State | None = None


def train(
    job: Job,
    stage: int,
    model: nn.Module,
    recipe: Recipe,
    teacher: Teacher | None = None,
    prepare: Callable[[], None] | None = None,
) -> str:
    """Train `model` in place, and return the log as CSV. `prepare` runs unless a checkpoint follows it."""
    config, workers, feed = job.config, job.workers, job.feeds["train"]
    augment = resolve_augment(config.augment, job.data)
    batches = Batches(
        len(feed), min(config.batch_size, len(feed)), augment, feed.preprocessing.size, config.seed, stage
    )
    steps = max(1, round(recipe.epochs * batches.per_epoch))
    checkpoints = job.checkpoints(stage, "training")
    saved = checkpoints.latest()
    if prepare and not saved:
        prepare()
    layout = to_fastest_layout(model, job.example)
    stepper = Stepper(
        model, recipe.optimizers(model, job.structure.graph.head), teacher, workers, config.precision
    )
    history = _History(**saved["history"]) if saved else _History()
    if saved:
        stepper.restore(saved)
        say(f"Stage {stage}: resuming at step {len(history.losses)} of {steps}")

    parts, shares = zip(*batches.parts(workers.rank, workers.count, config.accumulate), strict=True)
    remaining = range(len(history.losses), steps)
    stream = feed.batches(batches.orders(remaining, list(parts)), layout)
    unread: list[Tensor] = []
    saved_at = time.monotonic()

    def save() -> None:
        nonlocal saved_at
        # A buffer may hold infinities on purpose, as an attention mask does.
        finite = all(weight.isfinite().all() for weight in model.parameters())
        if not finite or any(buffer.isnan().any() for buffer in model.buffers()):
            raise _diverged(stage, len(history.losses), "weights became")
        checkpoints.save(len(history.losses), stepper.state() | {"history": vars(history)})
        saved_at = time.monotonic()

    def validate() -> None:
        workers.copy_from_first(model)
        accuracy = predict(model, job.feeds["val"], workers, "Validating").top1
        if not job.val_flatters and accuracy >= max(history.accuracies.values(), default=0):
            history.best = plain_state(model)
        history.accuracies[len(history.losses)] = accuracy

    model.train()
    with closing(stepper), progress(f"Stage {stage}: training", steps, "step", remaining.start) as bar:
        for step in remaining:
            if step and step % batches.per_epoch == 0 and step not in history.accuracies:
                try:
                    validate()
                except Interrupted:
                    save()
                    raise
            seed_globals(config.seed, Draw.STEP, stage, step, workers.rank)
            with teacher.watching(model) if teacher else nullcontext():
                unread.append(stepper(stream, list(shares), recipe.rate_factor(step, steps)))
            bar.update()
            stop, due = workers.agree(time.monotonic() - saved_at >= config.checkpoint_seconds)
            due |= bool(stop) or step + 1 == steps or (step + 1) % (config.checkpoint_steps or steps) == 0
            if due or len(unread) == _STEPS_PER_LOSS_READ or (step + 1) % batches.per_epoch == 0:
                history.losses += _read_losses(job, unread, stage, len(history.losses))
                bar.set_postfix(loss=f"{history.losses[-1]:.3f}", refresh=False)
            if due:
                save()
            if stop:
                raise Interrupted(stop)
    workers.copy_from_first(model)
    if history.best is not None:
        validate()
        model.load_state_dict(history.best)
    to_default_layout(model.eval())
    return LOG_HEADER + "".join(
        f"{step},{step / batches.per_epoch:.4f},{recipe.lr * recipe.rate_factor(step - 1, steps):.6g},"
        f"{loss!r},{history.accuracies.get(step, '')}\n"
        for step, loss in enumerate(history.losses, 1)
    )


def _read_losses(job: Job, unread: list[Tensor], stage: int, taken: int) -> list[float]:
    """Summed over workers in a fixed order, so that it does not matter when they are read."""
    by_worker = np.zeros((job.workers.count, len(unread)))
    by_worker[job.workers.rank] = torch.stack(unread).cpu().numpy()
    unread.clear()
    losses = sum(job.workers.total(by_worker))
    if not (finite := np.isfinite(losses)).all():
        raise _diverged(stage, taken + 1 + int(finite.argmin()), "loss was")
    return np.asarray(losses).tolist()


def _diverged(stage: int, step: int, what: str) -> RunError:
    return RunError(
        f"Stage {stage}: the {what} NaN or infinite at step {step}, and nothing after that was saved. "
        f"Try a lower {'--lr' if stage else '--train-lr'}; "
        f"if stage_{stage:02d}/progress exists, delete it first."
    )
