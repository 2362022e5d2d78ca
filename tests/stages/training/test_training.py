"""The parts of retraining, against independent answers."""

import copy
from dataclasses import replace

import numpy as np
import pytest
import torch
import toys
from harness import summary
from torch import nn
from toys import classify
from zoo import ZOO, randomise

import infoprune
from infoprune import remove_units
from infoprune.forward.logits import Logits
from infoprune.forward.outputs import main_output
from infoprune.moves.ridge import refit
from infoprune.sources.cifar import DenseLayer
from infoprune.stages import run
from infoprune.stages.store.folder import RunFolder
from infoprune.stages.store.stage import Stage
from infoprune.stages.tasks.evaluation import Evaluation
from infoprune.stages.training.batches import Batches
from infoprune.stages.training.config import TrainingConfig
from infoprune.stages.training.distill import Teacher
from infoprune.stages.training.loop import Loop, Stream
from infoprune.stages.training.muon import Muon
from infoprune.stages.training.optimizers import OPTIMIZERS, Schedule
from infoprune.stages.training.step import Stepper
from infoprune.stages.workers.group import Workers
from infoprune.stages.workers.parallel import Parallel
from infoprune.structure.discovery import analyse

TASK = classify(list("abcdefg"))
FAMILIES = ["resnet56", "densenet40", "hf-vit", "hf-convnext", "hf-swin"]


def family(name):
    factory, side, _ = ZOO[name]
    model, images = (
        randomise(factory()),
        torch.randn(64, 3, side, side, generator=torch.Generator().manual_seed(0)),
    )
    structure = analyse(model, images)
    return model, structure, remove_units(model, list(structure.branches)[1::2], images), images


@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_every_optimizer_lowers_the_loss(optimizer):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 2))
    images = torch.randn(64, 16)
    optimizers = Schedule(1, optimizer, OPTIMIZERS[optimizer].lr).optimizers(model, "2")
    step = Stepper(
        Parallel(Logits(model, False)), optimizers, TASK, None, Workers(torch.device("cpu")), "fp32"
    )
    losses = [float(step(iter([(images, (images[:, 0] > 0).long())]), [1.0], 1.0)) for _ in range(150)]
    assert losses[-1] < 0.9 * losses[0]


@pytest.mark.parametrize(
    ("schedule", "make"),
    [
        ("linear", lambda each: torch.optim.lr_scheduler.LinearLR(each, 1, 0, 12)),
        ("cosine", lambda each: torch.optim.lr_scheduler.CosineAnnealingLR(each, 12)),
        ("step", lambda each: torch.optim.lr_scheduler.StepLR(each, 4)),
        ("multistep", lambda each: torch.optim.lr_scheduler.MultiStepLR(each, [6, 9])),
    ],
)
def test_schedules_match_torch(schedule, make):
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1)
    scheduler, recipe = make(optimizer), Schedule(1, "sgd", 1, None, schedule, 0, (0.5, 0.75))
    for step in range(12):
        assert recipe.rate_factor(step, 12) == pytest.approx(scheduler.get_last_lr()[0])
        optimizer.step()
        scheduler.step()
    warm = Schedule(1, "sgd", 1, None, schedule, 0.25)
    assert [warm.rate_factor(step, 12) for step in range(4)] == [0.25, 0.5, 0.75, 1]


@pytest.mark.parametrize("shape", [(16, 8, 3, 3), (64, 16)])
def test_muon_steps_along_the_polar_factor_by_a_share_of_the_norm(shape):
    weight = torch.randn(shape, requires_grad=True)
    before, weight.grad = weight.detach().clone(), torch.randn(shape)
    Muon([weight], lr=0.1, weight_decay=0).step()
    moved = (before - weight.detach()).flatten(1)
    left, _, right = torch.linalg.svd(weight.grad.flatten(1), full_matrices=False)
    assert float(moved.norm()) == pytest.approx(0.1 * float(before.norm()), rel=1e-4)
    assert torch.cosine_similarity(moved.flatten(), (left @ right).flatten(), dim=0) > 0.97


@pytest.mark.parametrize("shape", [(256, 64, 3, 3), (700, 131)])
def test_muon_takes_the_polar_factor_of_each_band_of_a_large_matrix(shape):
    weight = torch.randn(shape, requires_grad=True)
    # Rows that are much alike have a polar factor that is far from them.
    before, weight.grad = weight.detach().clone(), torch.randn(shape) + torch.randn(shape[1:])
    Muon([weight], lr=0.1, weight_decay=0.5).step()
    moved, grad = (0.95 * before - weight.detach()).flatten(1), weight.grad.flatten(1)
    assert float(moved.norm()) == pytest.approx(0.1 * float(before.norm()), rel=1e-3)
    for band, wanted in zip(*(each.chunk(2, int(len(shape) == 2)) for each in (moved, grad)), strict=True):
        left, _, right = torch.linalg.svd(wanted, full_matrices=False)
        assert torch.cosine_similarity(band.flatten(), (left @ right).flatten(), dim=0) > 0.97


def test_accumulation_equals_one_large_batch():
    images, labels, models = torch.randn(10, 4), torch.arange(10) % 3, [nn.Linear(4, 3)]
    models.append(copy.deepcopy(models[0]))
    for model, accumulate in zip(models, (1, 3), strict=True):
        parts, shares = zip(*Batches(10, 10, "none", (8, 8), 0, 0).parts(0, 1, accumulate), strict=True)
        step = Stepper(
            Parallel(Logits(model, False)),
            [torch.optim.SGD(model.parameters(), 1)],
            TASK,
            None,
            Workers(torch.device("cpu")),
            "fp32",
        )
        step(((images[part], labels[part]) for part in parts), list(shares), 1.0)
    torch.testing.assert_close(models[0].weight, models[1].weight)


def test_the_last_steps_see_nearly_whole_photos_and_no_mixup():
    batches = Batches(400, 100, "zoom", (64, 64), seed=0, stage=1, blends=True, settles_at=6)
    orders = list(batches.orders(range(8), [np.arange(100)]))
    least_areas = [order.views[:, :2].prod(1).min() for order in orders]
    assert max(least_areas[:6]) < 0.45 and min(least_areas[6:]) > 0.7
    assert [order.blend > 0 for order in orders] == [True] * 6 + [False] * 2
    (resumed,) = batches.orders(range(7, 8), [np.arange(100)])
    assert np.array_equal(resumed.views, orders[7].views)


@pytest.mark.parametrize("size", [3, 32])
def test_a_steps_images_do_not_depend_on_the_workers(size):
    batches = Batches(100, size, "crop-flip", (32, 32), seed=1, stage=2)

    def seen(workers, steps):
        found = []
        for rank in range(workers):
            parts = [part for part, share in batches.parts(rank, workers, 1) if share]
            found += [
                (row, *move)
                for each in batches.orders(steps, parts)
                for row, move in zip(*each[:2], strict=True)
            ]
        return sorted(found)

    for step in (0, 2, 40):
        steps = range(step, step + 1)
        assert len(seen(1, steps)) == size and seen(1, steps) == seen(2, steps) == seen(3, steps)
    assert len({each[0] for each in seen(2, range(batches.per_epoch))}) == size * batches.per_epoch


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_mixed_precision_runs(trained, tmp_path, precision):
    out = run(out=tmp_path / "run", remove=1, precision=precision, accumulate=2, **trained | {"epochs": 0.2})
    assert summary(out)["stages"][1]["test_top1"] > 60


@pytest.mark.parametrize("name", FAMILIES)
def test_distillation_finds_places_and_is_zero_only_for_the_original(name):
    model, structure, pruned, images = family(name)
    teacher = Teacher(model, structure, images[:1], TASK)
    expected = {
        "resnet56": ["layer1.8", "layer2.8", "layer3.8"],
        "densenet40": ["trans1.conv", "trans2.conv"],
    }
    assert teacher.places and teacher.places == expected.get(name, teacher.places)
    losses = []
    for student in (model, pruned):
        with teacher.watching(student), torch.no_grad():
            losses.append(teacher.loss(main_output(student(images)), teacher.targets(images)))
    assert losses[0] < 1e-4 * losses[1]


@pytest.mark.parametrize("name", FAMILIES)
def test_the_refit_brings_unseen_images_closer_to_the_original(name):
    model, structure, pruned, images = family(name)
    images, unseen = torch.randn(272, *images.shape[1:], generator=torch.Generator().manual_seed(1)).split(
        256
    )

    def error():
        return (main_output(pruned(unseen)) - main_output(model(unseen))).square().mean()

    before, weights = error(), copy.deepcopy(pruned.state_dict())
    list(refit(pruned, analyse(pruned, images), model, structure, images.split(32)))
    changed = [key for key, value in pruned.state_dict().items() if not torch.equal(value, weights[key])]
    assert error() < before
    assert (changed == ["linear.weight", "linear.bias"]) == (name == "densenet40")  # Dense layers stay.


@pytest.mark.parametrize(
    ("name", "layer"),
    [
        ("resnet56", "layer1.3.conv2"),  # Through BatchNorm.
        (
            "hf-convnext",
            "convnext.encoder.stages.0.layers.0.pwconv2",
        ),  # Scaled and transposed.
    ],
)
def test_the_refit_restores_a_layer_that_was_scrambled(name, layer):
    model, structure, _, images = family(name)
    damaged, seen = copy.deepcopy(model), []
    true, scrambled = model.get_submodule(layer), damaged.get_submodule(layer)
    scrambled.weight.data.copy_(true.weight.detach().flip(0))
    with true.register_forward_pre_hook(lambda _, args: seen.append(args[0])):
        model(torch.randn_like(images))
    before = (scrambled(seen[0]) - true(seen[0])).var()
    list(refit(damaged, analyse(damaged, images), model, structure, images.split(32)))
    assert (scrambled(seen[0]) - true(seen[0])).var() < 0.05 * before


def test_an_overflow_in_one_optimizers_gradients_skips_the_step_for_all():
    model = nn.Sequential(nn.Linear(16, 32), nn.Linear(32, 2))
    optimizers = [
        *Schedule(1, "muon", 0.1).optimizers(model[0], None),
        *Schedule(1, "sgd", 0.1).optimizers(model[1], None),
    ]
    step = Stepper(
        Parallel(Logits(model, False)), optimizers, TASK, None, Workers(torch.device("cpu")), "fp16"
    )
    before, batch = copy.deepcopy(model.state_dict()), (torch.randn(8, 16) / 100, torch.arange(8) % 2)
    with model[0].bias.register_hook(lambda gradient: gradient * torch.inf):
        step(iter([batch]), [1.0], 1.0)
    assert all(torch.equal(value, before[key]) for key, value in model.state_dict().items())
    step(iter([batch]), [1.0], 1.0)
    assert not any(torch.equal(value, before[key]) for key, value in model.state_dict().items())


def test_a_dense_block_that_feeds_a_convolution_and_batch_norm():
    layers = [
        nn.Conv2d(3, 8, 1),
        DenseLayer(8, 4, False),
        nn.Conv2d(12, 8, 1),
        nn.BatchNorm2d(8),
        nn.Flatten(),
    ]
    model, images = randomise(nn.Sequential(*layers, nn.Linear(128, 7))), torch.randn(4, 3, 4, 4)
    teacher = Teacher(model, analyse(model, images), images[:1], TASK)
    with teacher.watching(model):
        assert teacher.places == ["2"] and teacher.loss(model(images), teacher.targets(images)) < 1e-5


def test_statistics_that_lag_after_a_few_steps_are_estimated_anew(tmp_path):
    model = toys.net()
    model = infoprune.load(toys.prune(model, tmp_path / "start", stop_after="score"), 0, model=model)
    for block in model.blocks:  # Statistics far from what the layers now see, as after a deep cut.
        block.norm.running_mean += 5
    out = toys.prune(model, tmp_path / "run", train_epochs=0, epochs=0.2, distill=False)
    before, after = (stage["val_top1"] for stage in summary(out)["stages"])
    assert before < 50 and after > 80


@pytest.mark.parametrize(("noise", "broken", "kept"), [(0, None, 1), (4, None, 3), (0, 73, 3), (4, 70, 1)])
def test_an_earlier_epoch_is_kept_only_if_it_leads_by_more_than_the_noise(tmp_path, noise, broken, kept):
    model, workers, weights = nn.Linear(2, 2), Workers(torch.device("cpu")), []
    stage = Stage(1, RunFolder(tmp_path), workers)
    step = Stepper(
        Parallel(Logits(model, False)), [torch.optim.SGD(model.parameters(), 1)], TASK, None, workers, "fp32"
    )
    stream = Stream(lambda steps: ((torch.ones(1, 2), torch.tensor([0])) for _ in steps), [1.0])

    def validate():
        weights.append(model.weight.clone())
        return Evaluation({"top-1": [73, 68, 70][len(weights) - 1]}, np.zeros(2), np.array([-1, 1]) * 2**0.5)

    loop = Loop(
        TrainingConfig(),
        0,
        stage,
        stage.checkpoints("training"),
        step,
        validate,
        lambda found: found.metric != broken,
        noise,
    )
    loop.run(model, Schedule(3, "sgd", 1), 3, 1, stream, None, None)
    assert [torch.equal(model.weight, each) for each in weights] == [epoch == kept for epoch in (1, 2, 3)]


def test_the_maps_of_a_classifier_of_small_images_fade_as_a_training_goes_on(tmp_path, monkeypatch):
    monkeypatch.setattr("infoprune.stages.tasks.classify.SMALL_CLASSIFIED", replace(TASK.recipe, map_steps=2))
    model, structure, pruned, images = family("resnet56")
    images, labels, workers = images[:2], torch.tensor([0, 1]), Workers(torch.device("cpu"))
    teacher, stage = Teacher(model, structure, images, TASK), Stage(1, RunFolder(tmp_path), workers)
    frozen = [torch.optim.SGD(pruned.parameters(), 0)]
    step = Stepper(Parallel(Logits(pruned.eval(), False)), frozen, TASK, teacher, workers, "fp32")
    loop = Loop(TrainingConfig(), 0, stage, stage.checkpoints("training"), step, None, None, 0)
    stream = Stream(lambda steps: ((images, labels) for _ in steps), [1.0])
    losses = np.array(
        [row.loss for row in loop.run(pruned, Schedule(1, "sgd", 0), 25, 25, stream, None, None)]
    )
    with torch.no_grad():
        own = pruned(images)
        outputs = float(TASK.loss(own, labels) + TASK.distillation_loss(own, model(images), 4))
    shares = (losses - outputs) / (losses[0] - outputs)
    assert shares[[1, 2, 4, 10, 20, 24]] == pytest.approx([1, 1, 1 / 4, 1 / 25, 0.01, 0.01], rel=0.01)
