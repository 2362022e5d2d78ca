"""No held-out sample is a copy of one that is trained or chosen on."""

import numpy as np
import pytest
import torch
from harness import fill
from torchvision import datasets, transforms

from infoprune.runs.records import Preprocessing
from infoprune.stages.data.config import DataConfig
from infoprune.stages.data.reading import read_data
from infoprune.stages.setup.samples import prepared

PLAIN = Preprocessing((8, 8), (0.0,) * 3, (1 / 255,) * 3)


def ready(objects, **settings):
    config = DataConfig(loader_workers=0, **settings)
    return prepared(config, read_data(config, objects), PLAIN, 0, torch.device("cpu"))


def levels(splits, **settings):
    """Each image is one grey level, which names it."""
    objects = {
        name: [(torch.full((3, 8, 8), level, dtype=torch.uint8), level % 2) for level in own]
        for name, own in splits.items()
    }
    found = ready(objects, **settings)
    batches = {name: feed.batch(np.arange(len(feed)))[0] for name, feed in found.feeds.items()}
    return {name: each[:, 0, 0, 0].round().int().tolist() for name, each in batches.items()}, found


def test_a_cut_keeps_copies_on_one_side():
    seen, found = levels({"data": [*range(40)] * 3})
    assert len(seen["val"]) == len({*seen["val"]}) == 4 and found.copies == {"val": 8}
    assert seen["train"] == [level for level in range(40) if level not in seen["val"]] * 3


def test_without_copies_the_cut_is_the_plain_one():
    assert levels({"data": range(40)})[0] == levels({"data": range(40)}, keep_copies=True)[0]


def test_given_splits_lose_their_copies():
    splits = {"data": range(20), "val": range(18, 24), "test": [0, 22, 30, 31]}
    seen, found = levels(splits)
    assert (seen["val"], seen["test"], found.copies) == ([20, 21, 22, 23], [30, 31], {"val": 2, "test": 2})
    seen, found = levels(splits, keep_copies=True)
    assert (seen["val"], seen["test"], found.copies) == ([*splits["val"]], splits["test"], {})


def test_splits_that_are_all_copies():
    seen, found = levels({"data": range(20), "val": range(6), "test": range(4)})
    assert sorted(seen["train"] + seen["val"]) == [*range(20)] and "test" not in seen
    assert found.data.val_is_cut and found.copies == {"val": 6, "test": 4}


@pytest.mark.parametrize("is_folder", [True, False])
def test_random_transforms_do_not_hide_copies(tmp_path, is_folder):
    steps = transforms.Compose([transforms.RandomCrop(8, 4), transforms.PILToTensor()])

    class Own(datasets.ImageFolder):
        def __getitem__(self, index):
            return super().__getitem__(index)

    kind = datasets.ImageFolder if is_folder else Own
    train = kind(fill(tmp_path / "train", "ab", 3), steps)
    val = kind(fill(tmp_path / "val", "ab", 5), None if is_folder else steps)
    val.transform = val.transform or transforms.PILToTensor()
    assert ready({"data": train, "val": val}).feeds["val"].split.rows.tolist() == [3, 4, 8, 9]
