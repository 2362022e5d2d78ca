"""Blocks whose code depends on their arguments, the batch size or the mode."""

import pytest
import torch
import toys
from torch import nn
from torch.nn.utils import parametrizations, prune
from toys import Block, net
from zoo import ZOO, randomise

import infoprune
from infoprune import find_units, remove_units

IMAGES = torch.randn(64, 3, 4, 4, generator=torch.Generator().manual_seed(0))


class Two(nn.Module):
    """Two units. The second passes through `after`, with the block's argument."""

    def __init__(self, after):
        super().__init__()
        self.a, self.b, self.after = nn.Conv2d(3, 3, 1), nn.Conv2d(3, 3, 1), after

    def forward(self, x, option=None):
        x = x + self.a(x)
        return x + self.after(self, self.b(x), option)


class Outer(nn.Module):
    def __init__(self, after, passes_mode=False):
        super().__init__()
        self.block, self.passes_mode = Two(after), passes_mode

    def forward(self, x, option=None):
        return self.block(x, self.training if self.passes_mode else option).flatten(1)


def masking(_block, x, mask):
    return x if mask is None else x * mask


def test_an_argument_that_was_absent_is_refused_and_one_that_was_given_is_honoured():
    model, mask = Outer(masking), torch.rand(64, 1, 4, 4)
    with pytest.raises(ValueError, match="would ignore it"):
        remove_units(model, ["block.a"], IMAGES)(IMAGES, mask)
    pruned = remove_units(model, ["block.a"], (IMAGES, torch.ones(64, 1, 4, 4)))
    torch.testing.assert_close(pruned(IMAGES, mask), (IMAGES + model.block.b(IMAGES) * mask).flatten(1))


def test_an_absent_argument_that_is_only_handed_on_is_honoured():
    class Masking(nn.Module):
        def forward(self, _block, x, mask):
            return masking(None, x, mask)

    model, mask = Outer(Masking()), torch.rand(64, 1, 4, 4)
    pruned, branch = remove_units(model, ["block.a"], IMAGES), model.block.b(IMAGES)
    torch.testing.assert_close(pruned(IMAGES, mask), (IMAGES + branch * mask).flatten(1))
    torch.testing.assert_close(pruned.block(IMAGES), IMAGES + branch)


def test_a_flag_with_another_value_is_refused():
    pruned = remove_units(Outer(lambda _, x, negate: -x if negate else x), ["block.a"], IMAGES)
    assert torch.equal(pruned(IMAGES, False), pruned(IMAGES))
    with pytest.raises(ValueError, match="would ignore it"):
        pruned(IMAGES, True)


def test_a_mode_that_the_parent_passes_is_honoured():
    model = Outer(lambda _, x, training: 2 * x if training else x, passes_mode=True)
    pruned, branch = remove_units(model, ["block.a"], IMAGES), model.block.b(IMAGES)
    torch.testing.assert_close(pruned.train()(IMAGES), (IMAGES + 2 * branch).flatten(1))
    torch.testing.assert_close(pruned.eval()(IMAGES), (IMAGES + branch).flatten(1))


def drop_path(count):
    return lambda block, x, _: x * (torch.rand(count(x), 1, 1, 1) < 0.5) if block.training else x


@pytest.mark.parametrize("count", [len, lambda x: x.shape[0], lambda x: x.size(0)])
def test_drop_path_draws_for_each_sample(count):
    pruned = remove_units(Outer(drop_path(count)), ["block.a"], IMAGES[:1]).train()
    assert 10 < (pruned(IMAGES) == IMAGES.flatten(1)).all(1).sum() < 54


def test_a_batch_size_that_cannot_be_followed_is_the_reason_given():
    units = find_units(Outer(drop_path(lambda x: round(x.shape[0] / 1.0))), IMAGES)
    assert units[0].reason == "in training mode, its steps depend on the batch size"


HOOKS = [
    nn.utils.weight_norm,
    pytest.param(parametrizations.weight_norm, marks=pytest.mark.sweep),
    pytest.param(lambda layer: nn.utils.spectral_norm(layer, n_power_iterations=20), marks=pytest.mark.sweep),
    lambda layer: prune.l1_unstructured(layer, "weight", 0.3),
]


@pytest.mark.filterwarnings("ignore:.*deprecated")
@pytest.mark.parametrize("hook", HOOKS)
def test_weights_that_a_hook_computes(hook, tmp_path):
    model = net()
    for block in model.blocks:
        hook(block.first), hook(block.last)
    model.train()(IMAGES)
    for epochs in (0, 1):
        out = toys.prune(model, tmp_path / str(epochs), epochs=epochs)
        images, labels = toys.dataset(60, seed=1).tensors
        pruned = infoprune.load(out, model=model)
        assert sum(any(True for _ in block.parameters()) for block in pruned.blocks) == 2
        assert (pruned(images).argmax(1) == labels).double().mean() > 0.7


def test_running_out_of_memory_is_not_blamed_on_a_unit(monkeypatch):
    def exhausted(*_):
        return torch.empty(2**60)

    monkeypatch.setattr("infoprune.structure.blocks.record_program", exhausted)
    with pytest.raises(RuntimeError, match=r"Memory ran out.*--image-size"):
        find_units(nn.Sequential(nn.Conv2d(3, 8, 1), Block(), nn.Flatten()), IMAGES)


def test_a_pruned_hugging_face_model_is_not_saved_at_full_depth(tmp_path):
    model, images = ZOO["hf-vit"][0](), torch.randn(1, 3, 32, 32)
    with pytest.raises(ValueError, match="infoprune export"):
        remove_units(model, [find_units(model, images)[0].name], images).save_pretrained(tmp_path / "pruned")
    model.save_pretrained(tmp_path / "whole")
    assert [path.name for path in tmp_path.iterdir()] == ["whole"]


def test_layers_that_only_several_removals_leave_dead():
    class Forked(nn.Module):
        def __init__(self):
            super().__init__()
            self.side, self.first, self.second = nn.Conv2d(3, 3, 1), Fed(), Fed()

        def forward(self, x):
            side = self.side(x)
            return self.second(self.first(x, side), side).flatten(1)

    class Fed(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv = nn.Conv2d(3, 3, 1)

        def forward(self, x, side):
            return x + self.conv(x * side)

    model = randomise(Forked())
    assert "side.weight" in remove_units(model, ["first"], IMAGES).state_dict()
    pruned = remove_units(model, ["first", "second"], IMAGES)
    assert not list(pruned.parameters()) and torch.equal(pruned(IMAGES), IMAGES.flatten(1))


def test_a_number_that_picks_a_path_is_refused():
    class Counting(Two):
        def forward(self, x, times=1):
            return super().forward(x if times == 1 else -x)

    pruned = remove_units(Counting(masking), ["a"], IMAGES)
    assert torch.equal(pruned(IMAGES, times=1), pruned(IMAGES))
    with pytest.raises(ValueError, match="argument times"):
        pruned(IMAGES, times=2)
