"""A worker whose gloo threads lag behind it as it exits, as they do on a busy machine.

Arguments: how the work ends (finished or failed), and who starts the group (infoprune or caller).
"""

import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from toys import classify

from infoprune.forward.logits import Logits
from infoprune.stages.training.step import Stepper
from infoprune.stages.workers.group import joined
from infoprune.stages.workers.parallel import spread


def starve_gloo_threads():
    cores = sorted(os.sched_getaffinity(0))
    core = {cores[dist.get_rank() % len(cores)]}
    os.sched_setaffinity(0, core)
    names = [path for path in Path("/proc/self/task").glob("*/comm") if "gloo_runloop" in path.read_text()]
    assert names
    for thread in (int(path.parent.name) for path in names):
        os.sched_setaffinity(thread, core)
        os.sched_setscheduler(thread, os.SCHED_IDLE, os.sched_param(0))


def work(workers, ending):
    model = torch.nn.Linear(2, 2)
    step = Stepper(
        spread(Logits(model, False), workers),
        [torch.optim.SGD(model.parameters())],
        classify(["a", "b"]),
        None,
        workers,
        "fp32",
    )

    def batches():
        yield torch.ones(1, 2), torch.tensor([0])
        starve_gloo_threads()
        workers.agree()
        yield torch.ones(1, 3 if ending == "failed" else 2), torch.tensor([0])

    stream = batches()
    step(stream, [1.0], 1.0)
    step(stream, [1.0], 1.0)
    workers.on_first(lambda: None)


if __name__ == "__main__":
    ending, starter = sys.argv[1:]
    if starter == "caller":
        dist.init_process_group("gloo")
    with joined("cpu", 120) as workers:
        work(workers, ending)
