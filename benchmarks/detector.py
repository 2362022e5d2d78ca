"""A detector of blood cells (BCCD), made faster by infoprune and by Torch-Pruning.

`start` trains the detector, `infoprune` and `torch-pruning` prune it, `uncut` only trains it further,
and `table` times and tests them all.
Each step keeps its result in --out. Needs timm, torchmetrics, pycocotools and torch-pruning.
"""

import argparse
import copy
import io
import math
import time
from functools import partial
from pathlib import Path

import blood_cells
import torch
from blood_cells import SIZE, coco_map, detector, loader
from common import Finished, finish, flags_of, medians
from results import record
from torch import Tensor, nn
from torch.nn import functional

import infoprune
from infoprune.moves.attribution import last_size

CRITERIA = ("magnitude, evenly", "magnitude, globally", "Taylor, globally")
TRIAL_SECONDS = 20
RATE = 1e-3


class Dense(nn.Module):
    """The detector less its resizing and its decoding of boxes."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.backbone, self.head = model.backbone, model.head

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        return tuple(self.head(list(self.backbone(images).values())).values())


def served(model: nn.Module, size: tuple[int, ...] = SIZE):
    """One pass of the dense part over one image, in ONNX Runtime at one thread."""
    import onnxruntime

    file, image, options = io.BytesIO(), torch.randn(1, 3, *size), onnxruntime.SessionOptions()
    torch.onnx.export(Dense(model).eval(), (image,), file, input_names=["images"], dynamo=False)
    options.intra_op_num_threads = 1
    return partial(
        onnxruntime.InferenceSession(file.getvalue(), options).run, None, {"images": image.numpy()}
    )


def starting_model(options: argparse.Namespace) -> nn.Module:
    model = detector()
    model.load_state_dict(torch.load(options.out / "start.pt")["weights"])
    return model.eval()


def settings_of(options: argparse.Namespace) -> dict:
    return {"shrink": options.shrink, "speedup": options.speedup, "minutes": options.minutes}


def ours(options: argparse.Namespace) -> Finished:
    return finish(
        options.out / "run",
        model=starting_model(options),
        data=loader(options.data, "train"),
        val=loader(options.data, "val"),
        task=infoprune.Task(coco_map, blood_cells.loss, name="mAP"),
        device="cpu",
        runtime="onnx",
        latency_threads=1,
        **settings_of(options),
    )


def narrowed(start: nn.Module, criterion: str, ratio: float) -> nn.Module:
    import torch_pruning

    model, kinds = copy.deepcopy(start), torch_pruning.importance
    for own, other in zip(model.parameters(), start.parameters(), strict=True):
        own.grad = other.grad.clone()
    boxes = model.head.regression_head
    norms = [each for each in model.modules() if type(each) is nn.GroupNorm]
    # It cuts within each group, so with two channels in one it would leave the head whole.
    for norm in norms:
        norm.num_groups = 1
    torch_pruning.pruner.BasePruner(
        Dense(model),
        torch.randn(1, 3, *SIZE),
        kinds.GroupTaylorImportance() if "Taylor" in criterion else kinds.GroupMagnitudeImportance(p=2),
        global_pruning="globally" in criterion,
        pruning_ratio=ratio,
        max_pruning_ratio=0.9,
        ignored_layers=[model.head.classification_head.cls_logits, boxes.bbox_reg, boxes.bbox_ctrness],
        round_to=16,
    ).step()
    for norm in norms:
        norm.num_groups = norm.num_channels // 2
    model.zero_grad()
    return model


def fast_enough(start: nn.Module, criterion: str, speedup: float) -> nn.Module:
    low, high, whole = 0.2, 0.95, served(start)
    for _ in range(6):
        middle = (low + high) / 2
        times = medians({"whole": whole, "cut": served(narrowed(start, criterion, middle))}, 9)
        low, high = (low, middle) if times["whole"] >= speedup * times["cut"] else (middle, high)
    return narrowed(start, criterion, high)


def tuned(model: nn.Module, teacher: nn.Module | None, batches, seconds: float) -> tuple[nn.Module, float]:
    """A copy, trained for this long as the starting model was, and its epochs. A teacher adds its outputs."""
    model, seen, steps = copy.deepcopy(model).to(memory_format=torch.channels_last).train(), [], 0
    optimizer = torch.optim.AdamW(model.parameters(), RATE, weight_decay=0.05, fused=True)
    hooks = [
        model.backbone.register_forward_pre_hook(lambda _, args: seen.append(args[0])),
        model.head.register_forward_hook(lambda _, args, output: seen.append(output)),
    ]
    began = time.monotonic()
    while time.monotonic() < began + seconds:
        for batch in batches:
            if (done := (time.monotonic() - began) / seconds) >= 1:
                break
            optimizer.param_groups[0]["lr"] = RATE * min(done / 0.08, (1 + math.cos(math.pi * done)) / 2)
            loss = blood_cells.loss(model, batch)
            if teacher:
                with torch.no_grad():
                    pairs = zip(seen[1].values(), teacher(seen[0]), strict=True)
                loss = loss + sum(functional.mse_loss(own, wanted) / wanted.var() for own, wanted in pairs)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            seen.clear()
            steps += 1
    for hook in hooks:
        hook.remove()
    return model.eval(), steps / len(batches)


def peer(options: argparse.Namespace) -> None:
    """It trains as long as our run did. Free trials on validation choose the criterion, and if to distil."""
    minutes = ours(options).training_minutes
    torch.manual_seed(0)
    start, train, val = starting_model(options), loader(options.data, "train"), loader(options.data, "val")
    teacher = Dense(copy.deepcopy(start)).eval().to(memory_format=torch.channels_last)
    start.training = True  # It then gives its losses, for Taylor's gradients, and keeps its statistics.
    for _, batch in zip(range(8), train, strict=False):
        blood_cells.loss(start, batch).backward()
    cuts = {each: fast_enough(start.eval(), each, options.speedup) for each in CRITERIA}

    def trial(criterion: str, distils: bool) -> float:
        found = coco_map(tuned(cuts[criterion], teacher if distils else None, train, TRIAL_SECONDS)[0], val)
        print(f"{criterion}{', distilled' * distils}: {found:.1f} mAP on validation", flush=True)
        return found

    plain = {each: trial(each, False) for each in CRITERIA}
    criterion = max(plain, key=plain.__getitem__)
    distils = trial(criterion, True) > plain[criterion]
    model, epochs = tuned(cuts[criterion], teacher if distils else None, train, 60 * minutes)
    cut = f"channels by {criterion}{'; distilled' * distils}"
    torch.save({"model": model, "epochs": epochs, "cut": cut}, options.out / "torch_pruning.pt")


def control(options: argparse.Namespace) -> None:
    """The uncut model trains as long too, which shows what a cut model owes to more training alone."""
    torch.manual_seed(0)
    seconds = 60 * ours(options).training_minutes
    model, epochs = tuned(starting_model(options), None, loader(options.data, "train"), seconds)
    torch.save({"model": model, "epochs": epochs}, options.out / "uncut.pt")


def table(options: argparse.Namespace) -> None:
    start, run = starting_model(options), ours(options)
    other, uncut = (
        torch.load(options.out / f"{name}.pt", weights_only=False) for name in ("torch_pruning", "uncut")
    )
    pruned, size = infoprune.load(run.files.path, model=start), last_size(run.files.plan(run.result.stage))
    rows = {
        "The starting model": (start, SIZE, None, None, None),
        "The same, trained for longer": (uncut["model"], SIZE, None, None, uncut["epochs"]),
        flags_of(settings_of(options)): (pruned, size or SIZE, run.cut, run.minutes, run.epochs),
        "Torch-Pruning": (other["model"], SIZE, other["cut"], None, other["epochs"]),
    }
    times = medians({name: served(*row[:2]) for name, row in rows.items()}, 100)
    val, test = loader(options.data, "val"), loader(options.data, "test")
    for name, (model, _, cut, minutes, epochs) in rows.items():
        figures = {"ms": 1000 * times[name], "Speed-up": times["The starting model"] / times[name]}
        figures |= {
            "Validation mAP": coco_map(model, val),
            "Test mAP": coco_map(model, test),
            "Epochs": epochs,
        }
        figures |= {"Minutes of training": epochs and run.training_minutes, "Minutes": minutes}
        record("detector", {"Method": name, "Cut": cut} | figures)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("steps", nargs="+", choices=["start", "infoprune", "torch-pruning", "uncut", "table"])
    parser.add_argument("--data", type=Path, required=True, help="holds Annotations, ImageSets, JPEGImages")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--shrink", nargs="+", default=["all"])
    parser.add_argument("--start-epochs", type=int, default=40)
    parser.add_argument("--speedup", type=float, default=3)
    parser.add_argument("--minutes", type=float, default=12)
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    for step in options.steps:
        if step == "start":
            torch.save(blood_cells.train_start(options.data, options.start_epochs), options.out / "start.pt")
        else:
            {"infoprune": ours, "torch-pruning": peer, "uncut": control, "table": table}[step](options)


if __name__ == "__main__":
    main()
