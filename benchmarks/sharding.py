"""What each worker holds while ViT-B is retrained with AdamW, and how long a step takes.

Start it under torchrun, once for each kind. The weights and images are random.
"""

import argparse
import resource
import time
from collections.abc import Iterable

import torch
from results import record
from torch import Tensor
from torch.utils.data import TensorDataset
from workbench import Workbench

from infoprune.forward.copying import copied
from infoprune.forward.inputs import tensors_in
from infoprune.stages.config.fields import IN_MEMORY
from infoprune.stages.training.optimizers import Schedule
from infoprune.stages.workers.group import joined
from infoprune.stages.workers.parallel import is_shard


def megabytes(tensors: Iterable[Tensor]) -> float:
    return sum((each.to_local() if is_shard(each) else each).nbytes for each in tensors) / 1e6


def main(options: argparse.Namespace) -> None:
    torch.manual_seed(0)
    data = TensorDataset(torch.randn(40, 3, 224, 224), torch.arange(40) % 2)
    settings = {"model": options.model, "data": IN_MEMORY, "remove": 0, "quantize": "shift"}  # No search.
    settings |= {"parallel": options.kind, "batch_size": options.batch_size}
    with joined(options.device, 600) as workers:
        bench = Workbench(settings, workers, {"data": data})
        trainer, student, teacher = bench.trainer, copied(bench.original), bench.teacher()
        with trainer.stepping(student, Schedule(1, "adamw", 1e-4), teacher, workers) as (stepper, layout):
            held, stream = {}, trainer.stream(trainer.batches(1), workers, layout)
            (optimizer,) = stepper.optimizers
            optimizer.register_step_post_hook(
                lambda *_: held.update(gradients=megabytes(each.grad for each in stepper.parameters))
            )
            for step in range(2):
                began = time.perf_counter()
                float(stepper(stream.of(range(step, step + 1)), stream.shares, 1))
            seconds = time.perf_counter() - began
            held["parameters"] = megabytes({*stepper.parameters, *student.parameters()})
            held["optimizer"] = megabytes(tensors_in(list(optimizer.state.values())))
            held["teacher"] = megabytes(teacher.model.parameters())
        on_gpu = workers.device.type == "cuda"
        peak = torch.cuda.max_memory_allocated() if on_gpu else 1024 * resource.getrusage(0).ru_maxrss
        row = {"Kind": f"`{options.kind}`", "A worker's state, MB": round(sum(held.values()))}
        row |= {"Its peak, GB": peak / 1e9, "Seconds a step": f"{seconds:.1f}"}
        if workers.is_first and on_gpu:
            print(row)  # The table names only the CPU.
        elif workers.is_first:
            record("sharding", row)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kind", choices=["ddp", "fsdp"])
    parser.add_argument("--model", default="vit_b_16")
    parser.add_argument("--batch-size", type=int, default=8)
    parser.add_argument("--device", default="cpu")
    main(parser.parse_args())
