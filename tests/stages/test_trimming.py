"""Trimmed images: the model, its teacher and its preprocessing must all mean the same part of a view."""

import json

import numpy as np
import pytest
import torch
from harness import QUICK, summary
from PIL import Image
from torch import nn
from toys import classify
from zoo import ZOO, randomise

import infoprune
from infoprune.forward.resizing import as_taken, set_input_size
from infoprune.moves.plans import replay
from infoprune.runs.records import Cut, Preprocessing, Resize
from infoprune.stages import run
from infoprune.stages.config.parsing import make_config
from infoprune.stages.data.images.preprocessing import fitted, taken_by
from infoprune.stages.tasks.classify import Classify
from infoprune.stages.training.distill import Teacher
from infoprune.stages.training.recipes import Recipe
from infoprune.structure.discovery import analyse


def sized(model, images, **steps):
    return replay(
        model,
        [Cut("size" if name == "input" else name, {name: size}) for name, size in steps.items()],
        images,
    )


@torch.no_grad()
def test_a_trimmed_net_is_the_original_on_the_middle_of_its_images():
    model, images = randomise(ZOO["resnet18"][0]()), torch.randn(2, 3, 64, 80)
    trimmed, middle = sized(model, images, margins=[48, 64]), images[..., 8:56, 8:72].contiguous()
    for given in (images, middle):
        assert torch.equal(trimmed(given), model(middle))
    again = sized(trimmed, images, margins=[32, 48])
    for given in (images, middle):
        assert torch.equal(as_taken(again, given), images[..., 16:48, 16:64])
    shrunk = nn.functional.interpolate(middle, (24, 32), mode="bicubic", antialias=True)
    assert torch.equal(as_taken(sized(trimmed, images, input=[24, 32]), images), shrunk)


def test_a_trimmed_transformer_keeps_the_positions_of_the_patches_that_stay():
    model, images = randomise(ZOO["timm-deit3"][0]()), torch.randn(1, 3, 64, 64)
    model.set_input_size(64)
    assert torch.equal(sized(model, images, margins=[32, 32]).pos_embed, model.pos_embed[:, [5, 6, 9, 10]])


@pytest.mark.parametrize("floats", [False, True])
@pytest.mark.parametrize("steps", [[(48, 0.75)], [(48, 1), (32, 2 / 3)], [(48, 0.75), (32, 1)]])
@pytest.mark.parametrize(
    "way",
    [
        {},
        {"crop": 0.875},
        {"crop": None},
        {"crop": 0.8, "resize": Resize((80, 80), "shortest")},
        {"crop": None, "resize": Resize((64, 64), "exact")},
    ],
)
def test_the_served_preprocessing_shows_what_training_showed(way, steps, floats):
    model, whole = nn.Identity(), Preprocessing((64, 64), (0.0, 0.0), (1.0, 1.0), **way)
    for side, share in steps:
        set_input_size(model, (side, side), (share, share))
    by_chance = [] if floats else [(48, 48)]  # A ready tensor of its size is left alone.
    for sides in [(200, 300), (64, 64), *by_chance]:
        if sides == whole.size and way.get("crop") and (floats or "resize" not in way):
            continue  # The starting model takes these uncropped.
        ramps = torch.stack(torch.meshgrid(*(torch.linspace(0, 255, each) for each in sides), indexing="ij"))
        image = ramps[None] if floats else ramps[None].round().byte()
        trained, served = as_taken(model, fitted(image, whole).float()), fitted(image, taken_by(model, whole))
        assert (trained - served).abs().max() < 6  # About a pixel of 48. The whole view is off by 30.


class Pointwise(nn.Module):
    """Its maps at a place depend on that place alone, so trimming commutes with it."""

    def __init__(self):
        super().__init__()
        self.block, self.head = Block(), nn.Linear(3, 2)

    def forward(self, images):
        return self.head(self.block(images).mean((2, 3)))


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv2d(3, 8, 1), nn.ReLU(), nn.Conv2d(8, 3, 1))

    def forward(self, stream):
        return stream + self.layers(stream)


def test_a_trimmed_student_is_held_to_the_middle_of_the_teachers_maps():
    model, images = Pointwise().eval(), torch.randn(4, 3, 32, 48)
    nn.init.zeros_(model.head.weight)

    class OnMaps(Classify):
        recipe = Recipe(labels=0, temperature=1, last_map=1, early_maps=0, head_input=0)

    teacher = Teacher(model, analyse(model, images[:1]), images[:1], classify("ab", OnMaps))
    losses = {}
    for way in ("margins", "input"):
        student = sized(model, images, **{way: [16, 32]})
        with teacher.watching(student), torch.no_grad():
            losses[way] = teacher.loss(student(images), teacher.targets(images))
    assert losses["margins"] < 1e-8 and losses["input"] > 1e-4


def write_marks(root, count, at_the_edge):
    """The label is the direction of stripes: of fine ones in the middle, or of coarse ones in a frame."""
    chance, places = np.random.default_rng(count), np.indices((32, 32))
    is_middle = (abs(places - 15.5) < 12).all(0)
    for number in range(count):
        label = number % 2
        stripes = (places[label] + chance.integers(8)) // (4 if at_the_edge else 1) % 2
        pixels = 128 + (60 * stripes - 30) * (is_middle != at_the_edge) + chance.normal(0, 20, (32, 32))
        (root / str(label)).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels.clip(0, 255).astype(np.uint8)).save(root / f"{label}/{number}.png")


def marked_run(folder, at_the_edge, **more):
    for name, count in (("train", 200), ("test", 60)):
        write_marks(folder / "data" / name, count, at_the_edge)
    settings = QUICK | {"train_epochs": 5, "epochs": 0, "augment": "none", "cut_macs": 0.6}
    settings |= {"shrink": ["size", "margins"]}
    out = run("resnet20", folder / "data", out=folder / "run", **settings | more)
    return out, json.loads((out / "stage_01/plan.json").read_text())[0]["changes"]


@pytest.mark.parametrize(
    ("at_the_edge", "more"),
    [
        (True, {}),
        (False, {"keep": "margins", "train_epochs": 0}),
        (False, {"shrink": "size", "train_epochs": 0}),
    ],
)
def test_margins_stay_if_they_tell_the_label_or_are_not_asked_for(tmp_path, at_the_edge, more):
    assert marked_run(tmp_path, at_the_edge, **more)[1] == {"input": [20, 20]}


def test_idle_margins_go_and_every_user_of_the_run_knows(tmp_path, cli):
    out, changes = marked_run(tmp_path, at_the_edge=False)
    top1 = summary(out)["stages"][1]["test_top1"]
    assert changes == {"margins": [20, 20]} and top1 > 90
    assert "images trimmed to 20×20" in (out / "report.html").read_text()
    assert json.loads(cli("evaluate", out, "--json").out)["top1"] == top1
    assert "only the middle 62% of" in cli("export", out, "--to", tmp_path / "model.onnx").out
    images, model = torch.randn(2, 3, 32, 32), infoprune.load(out)
    assert torch.equal(model(images), model(images[..., 6:26, 6:26].contiguous()))

    settings = QUICK | {"train_epochs": 0, "epochs": 0, "shrink": "margins", "cut_macs": 0.6}
    later = run(out, tmp_path / "data", out=tmp_path / "later", **settings)
    assert summary(later)["stages"][0]["test_top1"] == top1
    assert torch.equal(as_taken(infoprune.load(later), images), images[..., 10:22, 10:22])


def test_no_preset_trims():
    for given in ({"preset": "deploy"}, {"shrink": "all"}):
        assert "margins" not in make_config(given).search.shrink


def test_by_default_a_mark_is_still_found_where_no_training_image_had_it(tmp_path):
    """The label is the direction of fine lines, which trimming would miss and shrinking would blur."""

    def marked(count, place):
        rng, labels = np.random.default_rng(count), np.arange(count) % 2
        pixels = rng.normal(128, 8, (count, 1, 24, 24))
        pixels[:, 0, place : place + 4, place : place + 4] += 120 * (np.indices((4, 4))[labels] % 2) - 60
        return pixels.astype(np.uint8), labels

    def right(model, pixels, labels):
        return model(torch.from_numpy(pixels) / 127.5 - 1)[np.arange(len(labels)), labels]

    torch.manual_seed(0)
    layers = nn.Conv2d(1, 8, 3), nn.ReLU(), nn.Conv2d(8, 8, 3), nn.AdaptiveMaxPool2d(1), nn.Flatten()
    model, (pixels, labels) = nn.Sequential(*layers, nn.Linear(8, 2), nn.LogSoftmax(1)), marked(96, 10)
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(30):
        optimizer.zero_grad()
        right(model, pixels, labels).mean().neg().backward()
        optimizer.step()
    np.savez(tmp_path / "data.npz", x=pixels, y=labels)
    settings = QUICK | {"train_epochs": 0, "shrink": "all", "cut_macs": 0.6, "out": tmp_path / "run"}
    pruned = infoprune.load(run(model, tmp_path / "data.npz", **settings), model=model)
    assert (right(pruned, *marked(60, 0)).exp() > 0.5).float().mean() > 0.9
