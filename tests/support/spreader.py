"""Run on every rank: DDP against FSDP for each optimizer, and AdaScale's gain under both."""

import copy
import math

import torch
from torch import nn
from toys import classify

from infoprune.forward.inputs import map_tensors
from infoprune.forward.logits import Logits
from infoprune.stages.tasks.classify import Classify
from infoprune.stages.training.adascale import Gain
from infoprune.stages.training.optimizers import OPTIMIZERS, Schedule
from infoprune.stages.training.step import Stepper
from infoprune.stages.workers.group import joined
from infoprune.stages.workers.parallel import spread, whole
from infoprune.stages.workers.sharding import Sharded


class Summed(Classify):
    """With one linear layer, a pass's gradient is then its input."""

    def loss(self, output, labels):
        return output[:, 0].mean()


def stepper(model, kind, recipe, workers, task, precision="fp32"):
    entry = Logits(model, False)
    parallel = Sharded(entry, ["0", "2"], workers) if kind == "fsdp" else spread(entry, workers)
    return Stepper(parallel, recipe.optimizers(parallel.model, None), task, None, workers, precision)


def gain_of(gradients, kind, workers):
    """`gradients` has a row for each pass of all the workers."""
    own, model = (
        gradients[workers.rank :: workers.count],
        nn.Sequential(nn.Linear(gradients.shape[1], 2, False)),
    )
    step = stepper(model, kind, Schedule(1, "sgd", 0.1), workers, classify("ab", Summed))
    step.gain = Gain(step.parallel.model, len(gradients), workers)
    step(((row[None], None) for row in own), [1 / len(gradients)] * len(own), 1)
    step.parallel.close()
    assert math.isclose(step.optimizers[0].param_groups[0]["lr"], 0.1 * step.gain.value)
    return step.gain.value


def check_gains(kind, workers, accumulate):
    passes = workers.count * accumulate
    assert math.isclose(gain_of(torch.ones(passes, 7), kind, workers), 1, rel_tol=1e-5)
    assert math.isclose(gain_of(3 * torch.eye(passes), kind, workers), passes, rel_tol=1e-5)
    # Each has a squared length of 2, and their mean one of 1 + 1/S.
    mixed = torch.cat([torch.eye(passes), torch.ones(passes, 1)], 1)
    assert math.isclose(gain_of(mixed, kind, workers), 2 / (1 + 1 / passes), rel_tol=1e-5)


def trained(start, kind, name, precision, workers):
    """Half-way, the work goes on from its state."""
    model, state, rng = copy.deepcopy(start), None, torch.Generator().manual_seed(workers.rank)
    for _ in range(2):
        step = stepper(
            model, kind, Schedule(1, name, OPTIMIZERS[name].lr), workers, classify(["a", "b"]), precision
        )
        if state:
            step.restore(state)
        inputs = torch.randn(4, 8, 17, generator=rng)
        batches = ((each, (each[:, 0] > 0).long()) for each in inputs)
        for _ in range(2):
            step(batches, [1 / (2 * workers.count)] * 2, 1)
        state = map_tensors(
            lambda each: whole(each).clone(), step.state()
        )  # As a folder that is not shared has it.
        step.parallel.gather()
        step.parallel.close()
    return model.state_dict()


def main(_words):
    with joined("cpu", 60) as workers:
        for kind in ("ddp", "fsdp"):
            for accumulate in (1, 2):
                check_gains(kind, workers, accumulate)
        torch.manual_seed(0)
        start = nn.Sequential(nn.Linear(17, 19), nn.PReLU(), nn.Linear(19, 2))  # No size divides evenly.
        for name, precision in [*((each, "fp32") for each in OPTIMIZERS), ("sgd", "bf16"), ("sgd", "fp16")]:
            replicated, sharded = (trained(start, kind, name, precision, workers) for kind in ("ddp", "fsdp"))
            assert not torch.equal(replicated["0.weight"], start[0].weight), (name, precision)
            torch.testing.assert_close(sharded, replicated, msg=lambda text, name=name: f"{name}: {text}")
    print("All alike")
