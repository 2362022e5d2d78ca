"""Blocks whose code depends on the size of their input."""

import math
import pickle

import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional

from infoprune import find_units, remove_units
from infoprune.backends.torch.pt2 import traced


class Sized(nn.Module):
    """`code` gets the stream, and the output of the unit that is removed."""

    def __init__(self, code):
        super().__init__()
        self.code, self.first, self.last = code, nn.Conv2d(3, 3, 1), nn.Conv2d(3, 3, 1)
        nn.init.zeros_(self.first.weight), nn.init.zeros_(self.first.bias)

    def forward(self, x):
        inner = self.first(x)
        branch = inner.tanh()
        x = self.code(x + branch, branch, inner)
        return (x + self.last(x)).mean((2, 3))


def halved(x, condition):
    return functional.max_pool2d(x, 2) if condition else x


def checked(x, *_):
    assert x.shape[1] == 3 and x.shape[2] > 0
    return x


FOLLOWED = {
    "whole numbers": lambda x, *_: x / (x.shape[2] * x.size(3)) + -x.shape[2] % 5,
    "an assertion": checked,
    "a fraction of the channels": lambda x, *_: 1.0 / x.shape[1] * x * x.shape[1] ** -0.5,
    "a branch with the same outcome": lambda x, *_: halved(x, x.shape[-1] > 2),
    "the same on the removed output": lambda x, branch, _: halved(x, branch.size(-1) > 2),
    "an equality on its inner layer": lambda x, _, inner: x if inner.shape == x.shape else -x,
}
NOT_FOLLOWED = {
    "a branch": lambda x, *_: halved(x, x.shape[-1] > 8),
    "a branch on the removed output": lambda x, branch, _: halved(x, branch.shape[-1] > 8),
    "a branch on its inner layer": lambda x, _, inner: halved(x, inner.shape[-1] > 8),
    "a branch on a fraction": lambda x, *_: halved(x, x.shape[-1] / 2 > 4),
    "a branch on a tensor": lambda x, *_: halved(x, torch.tensor(x.shape[-1]) > 8),
    "a branch on the shape": lambda x, *_: halved(x, x.shape[2:] != (8, 8)),
    "parity": lambda x, *_: -x if x.shape[-1] % 8 else x,
    "a fraction": lambda x, *_: x * (1 / (x.shape[2] * x.shape[3])),
    "a float first": lambda x, *_: 0.5 * x.shape[2] * x,
    "a fraction of the removed output": lambda x, branch, _: 1.0 / branch.shape[2] * x,
    "a root": lambda x, *_: x / math.sqrt(x.shape[2]),
    "the least": lambda x, *_: x * min(x.shape[2], 10),
    "a loop": lambda x, *_: x * sum(range(x.shape[2])),
    "a table": lambda x, *_: x * {8: 1, 12: 2}[x.shape[2]],
    "a count": lambda x, *_: x / x.shape[2:].numel(),
    "a length": lambda x, *_: x / len(x[0, 0]),
}


@pytest.mark.parametrize("name", FOLLOWED | NOT_FOLLOWED)
def test_at_another_size_it_is_right_or_refused(name):
    model, own, larger = (
        Sized((FOLLOWED | NOT_FOLLOWED)[name]),
        torch.randn(5, 3, 8, 8),
        torch.randn(5, 3, 12, 12),
    )
    pruned = remove_units(model, ["first"], own[:1])
    assert not list(pruned.first.parameters())
    torch.testing.assert_close(pruned(own), model(own))
    if name in FOLLOWED:
        torch.testing.assert_close(pruned(larger), model(larger))
    else:
        with pytest.raises(ValueError, match="depends on the size of its input"):
            pruned(larger)


def test_a_guarded_block_is_pickled_and_exported_for_any_batch():
    model, images = Sized(checked), torch.randn(5, 3, 8, 8)
    pruned = pickle.loads(pickle.dumps(remove_units(model, ["first"], images)))
    torch.testing.assert_close(traced(pruned.eval(), images).module()(images), model(images))


def test_swin_at_another_size():
    config = transformers.SwinConfig(image_size=32, embed_dim=8, depths=[2], num_heads=[2], window_size=4)
    model, larger = transformers.SwinForImageClassification(config).eval(), torch.randn(3, 3, 48, 48)
    units = find_units(model, torch.zeros(1, 3, 32, 32))
    assert [unit.removable for unit in units] == [True] * 4
    names = [units[0].name, units[3].name]
    pruned, at_that_size = (remove_units(model, names, torch.zeros(1, 3, side, side)) for side in (32, 48))
    torch.testing.assert_close(pruned(larger).logits, at_that_size(larger).logits)
