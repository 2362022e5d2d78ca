"""A model that runs out of memory on more than five samples, as it would on a small card."""

import numpy as np
import pytest
import torch
import toys
from harness import summary

import infoprune


def crowded(model):
    def refuse(_module, args):
        if len(args[0]) > 5:
            raise torch.OutOfMemoryError("CUDA out of memory")

    model.blocks[1].first.register_forward_pre_hook(refuse)
    return model


def seeded():
    torch.manual_seed(0)
    return toys.Net()


def test_scores_are_those_of_a_larger_card():
    rounds = [toys.dataset(60, seed=seed).tensors for seed in (0, 1)]
    expected = infoprune.score_units(seeded(), rounds)
    np.testing.assert_allclose(infoprune.score_units(crowded(seeded()), rounds), expected, rtol=1e-4)


@pytest.mark.filterwarnings("ignore:The model's accuracy")
def test_so_is_the_accuracy(tmp_path):
    model, (images, labels) = seeded().eval(), toys.dataset(60, seed=1).tensors
    expected = 100 * (model(images).argmax(1) == labels).double().mean().item()
    folder = toys.prune(crowded(model), tmp_path / "run", train_epochs=None, stop_after="score")
    assert summary(folder)["stages"][0]["val_top1"] == pytest.approx(expected)
