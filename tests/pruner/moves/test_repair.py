"""What is dropped is made up from what stays, and what cannot be dropped has a reason."""

import itertools

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from infoprune.forward.outputs import relative_error
from infoprune.moves.elimination import Reading, elimination_errors
from infoprune.moves.moments import gather
from infoprune.moves.rank import Rank
from infoprune.moves.width import Width


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def observed(kind, model, inputs):
    move = kind(model.eval(), inputs[:1])
    names = [name for name, reason in move.candidates().items() if not reason]
    move.moments = gather(model, [probe for name in names for probe in move.probes(name)], inputs.split(100))
    return move


@pytest.mark.parametrize("with_norm", [False, True])
def test_channels_that_others_repeat_go_first_and_cost_nothing(with_norm):
    after = nn.BatchNorm2d(12) if with_norm else nn.Identity()
    first, second = nn.Conv2d(3, 16, 3), nn.Conv2d(16, 12, 3, bias=not with_norm)
    model = nn.Sequential(first, nn.ReLU(), second, after, nn.Flatten(), nn.Linear(12 * 16, 3))
    first.weight[8:], first.bias[8:] = 2 * first.weight[:8], 2 * first.bias[:8]
    first.weight[[7, 15]], first.bias[[7, 15]] = 0, 1.5  # Constants, which only a shift can stand in for.
    images = torch.randn(400, 3, 8, 8)
    move = observed(Width, model, images)
    kept = move.change("0", 8)
    assert {channel % 8 for channel in kept} >= set(range(7))
    expected = model(images)
    repaired = move.apply({"0": kept})(images)
    with move.tried("0", 8) as trial:
        assert relative_error(trial.model(images), repaired) < 1e-5
    assert torch.equal(model(images), expected)
    unrepaired = Width(model, images[:1]).apply({"0": kept})(images)
    assert relative_error(repaired, expected) < 0.02 and relative_error(unrepaired, expected) > 0.3


def test_elimination_equals_least_squares_on_each_subset():
    inputs, weight = (
        torch.randn(500, 6, dtype=torch.float64) @ torch.randn(6, 6, dtype=torch.float64),
        torch.randn(4, 6).double(),
    )
    errors = elimination_errors([Reading(weight, (inputs.T @ inputs / 500).inverse())], 6)

    def error_with(kept):
        kept = list(kept)
        return np.linalg.lstsq(inputs[:, kept], inputs @ weight.T, rcond=None)[1].sum().item() / 500

    order = np.argsort(errors)
    assert np.sort(errors)[:5] == pytest.approx([error_with(order[count:]) for count in range(1, 6)])
    assert errors.min() == pytest.approx(min(map(error_with, itertools.combinations(range(6), 5))))


def test_a_channel_that_nothing_reads_goes_first_in_float32_too():
    errors = elimination_errors([Reading(torch.tensor([[1.0, 0, 2]]), torch.eye(3))], 3)
    assert errors.tolist() == [1, 0, 5]


@pytest.mark.parametrize("width", [64, 160])
def test_factors_follow_the_activations_and_not_the_weights(width):
    model = nn.Sequential(nn.Linear(64, width), nn.Tanh(), nn.Linear(width, 3))
    inputs = torch.randn(600, 8) @ torch.randn(8, 64) / 3 + 1  # The weights have full rank, the data has not.
    move = observed(Rank, model, inputs)
    assert relative_error(move.apply({"0": 8})(inputs), model(inputs)) < 1e-3

    inputs = torch.randn(600, 64)
    move, outputs = observed(Rank, model, inputs), model[0](inputs)
    least = (np.linalg.svd(outputs - outputs.mean(0), compute_uv=False)[16:] ** 2).sum() / 600
    assert (move.apply({"0": 16})[0](inputs) - outputs).square().sum(1).mean() == pytest.approx(
        least, rel=1e-3
    )
    assert move.errors("0")[move.levels("0").index(16)] == pytest.approx(least, rel=1e-3)


class Block(nn.Module):
    def __init__(self, middle, inner=32, read=32):
        super().__init__()
        self.up, self.gate, self.down = nn.Linear(8, inner), nn.Linear(8, 32), nn.Linear(read, 8)
        self.middle, self.head = middle, nn.Linear(8, 3)

    def forward(self, x):
        return self.head(x + self.down(self.middle(self, x)))


def gated_in_one(block, x):
    values, gates = block.up(x).chunk(2, -1)
    return values * functional.silu(gates)


@pytest.mark.parametrize(
    ("middle", "inner"),
    [(lambda block, x: block.up(x) * functional.silu(block.gate(x)), 32), (gated_in_one, 64)],
)
def test_gated_layers_lose_the_same_neurons(middle, inner):
    model, inputs = Block(middle, inner), torch.randn(5, 8)
    move = Width(model, inputs)
    assert move.candidates() == {"up": None}
    narrowed = move.apply({"up": list(range(1, 32, 2))})
    model.down.weight[:, ::2] = 0
    assert (
        narrowed.up.weight.shape == (inner // 2, 8) and relative_error(narrowed(inputs), model(inputs)) < 1e-5
    )


@pytest.mark.parametrize(
    ("middle", "reason"),
    [
        (lambda block, x: block.up(x).softmax(-1), "mixes or reorders"),
        (lambda block, x: block.up(x).roll(1, -1), "mixes or reorders"),
        (lambda block, x: functional.layer_norm(block.up(x), (32,)), "normalises them together"),
        (lambda block, x: block.up(x).view(len(x), 32), "code fails"),
    ],
)
def test_what_cannot_be_narrowed_has_a_reason(middle, reason):
    assert reason in Width(Block(middle), torch.randn(1, 8)).candidates()["up"]
