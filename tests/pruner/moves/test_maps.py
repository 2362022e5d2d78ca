"""The moves on detectors and segmenters: concatenations, splits, pyramids, shared and auxiliary heads."""

import copy

import numpy as np
import pytest
import torch
from mappers import MAPPERS
from torch import nn
from yolo import conv
from zoo import randomise

from infoprune.backends import BACKENDS
from infoprune.forward.inputs import tensors_in
from infoprune.forward.outputs import joined, output_for, relative_error, select_output
from infoprune.moves import MOVES
from infoprune.moves.moments import gather
from infoprune.moves.plans import replay
from infoprune.moves.width import Width
from infoprune.runs.records import EVERY_OUTPUT
from infoprune.search.costs import counted_costs
from infoprune.search.knapsack import choose_cut
from infoprune.search.options import Menu, moves_on, open_effects
from infoprune.structure.graph import record_graph

LAYERS = nn.Conv2d, nn.ConvTranspose2d
# Those whose outputs are the model's, or a gate, or serve only an auxiliary head.
ENDS = {"yolo": 6, "unet": 4, "retinanet": 2, "fcos": 3, "lraspp": 2, "deeplab": 3, "dense_blocks": 1}
ENDS["ssdlite"] = 12
UNITS = {"yolo": 4, "unet": 0, "retinanet": 6, "fcos": 6, "ssdlite": 10, "lraspp": 3, "deeplab": 6}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def names_with_sweep_for(*slow):
    return [pytest.param(name, marks=[pytest.mark.sweep] * (name in slow)) for name in MAPPERS]


def built(name):
    model = randomise(MAPPERS[name]())
    for key, buffer in model.named_buffers():  # Frozen norms hold their weights as buffers.
        if buffer.is_floating_point() and "running" not in key:
            buffer.add_(0.2 * torch.randn_like(buffer))
    select_output(model, None if name == "deeplab" else EVERY_OUTPUT)
    return model, torch.randn(2, 3, 64, 64)


def layers_of(model):
    return {path: each for path, each in model.named_modules() if isinstance(each, LAYERS)}


def masked_like(model, narrowed):
    """The whole model, less each weight whose random value is no longer in its layer of the narrowed one."""
    model = copy.deepcopy(model)
    for path, layer in layers_of(model).items():
        if layer.groups == 1:
            axis = int(isinstance(layer, nn.Conv2d))
            columns = layer.weight.transpose(0, axis)
            found = torch.isin(columns, narrowed.get_submodule(path).weight).flatten(1)
            columns[found.float().mean(1) < 0.1] = 0  # A stray value may occur twice.
    return model


@pytest.mark.parametrize("name", names_with_sweep_for("ssdlite"))
def test_every_layer_but_the_ends_is_narrowed_and_equals_the_masked_model(name):
    model, images = built(name)
    move, changes = Width(model, images[:1]), {}
    for place, reason in move.candidates().items():
        assert reason is None, place
        level = move.levels(place)[len(move.levels(place)) // 2]
        changes[place] = sorted(torch.randperm(move.full_level(place))[:level].tolist())
    narrowed = move.apply(changes)
    before, after = layers_of(model), layers_of(narrowed)
    whole = [path for path, layer in before.items() if after[path].out_channels == layer.out_channels]
    assert len(whole) == ENDS[name], whole
    expected = masked_like(model, narrowed)
    assert relative_error(output_for(narrowed, images), output_for(expected, images)) < 1e-4
    assert relative_error(output_for(narrowed, images), output_for(model, images)) > 1e-2
    if name in ("unet", "deeplab"):  # Their auxiliary heads read narrowed channels.
        narrowed.training = expected.training = True
        own, wanted = (list(tensors_in(each(images)))[1] for each in (narrowed, expected))
        assert relative_error(own, wanted) < 1e-4


@pytest.mark.parametrize("name", names_with_sweep_for("ssdlite", "yolo", "retinanet", "lraspp", "deeplab"))
def test_all_moves_together_cost_what_they_say_and_train_and_replay(name):
    model, images = built(name)
    rng, plan, cut = np.random.default_rng(0), [], model
    for turn in range(2):
        moves = moves_on(cut, images[:1], ["width", "rank", "depth"])
        graph = moves["width"].structure.graph
        menu = Menu(moves, open_effects(moves, ()), counted_costs(graph, "macs"))
        if not turn:
            assert sum(place.move == "depth" for place in menu.places) == UNITS.get(name, 4)
        for move in moves if not turn else ():
            rows = [row for row, each in enumerate(menu.options) if each.place.move == move]
            for row in sorted(rows, key=lambda row: menu.share_left([row]))[:1]:
                left = record_graph(replay(cut, menu.cuts([row]), images), images).macs / graph.macs
                assert left == pytest.approx(menu.share_left([row])), menu.options[row]
        losses = [[rng.uniform(1, 3) * menu.saving(each) ** 1.2 for each in menu.options]]
        plan += (cuts := menu.cuts(choose_cut(np.array(losses), menu.arrays | {"budget": [0.6, 0]})))
        cut = replay(cut, cuts, images)
        assert record_graph(cut, images).macs < 0.7 * graph.macs
    loaded = replay(built(name)[0], plan, images)
    loaded.load_state_dict(randomise(cut, 1).state_dict())
    assert torch.equal(output_for(loaded, images), output_for(cut, images))
    if name in ("unet", "yolo", "ssdlite"):
        runtime = BACKENDS["onnx"]()
        served = runtime.open(runtime.export(loaded, images, {}), 1)(images)
        assert relative_error(joined(served), output_for(cut, images)) < 1e-3
    with torch.enable_grad():
        sum(each.square().sum() for each in tensors_in(cut.train()(images))).backward()
    assert all(each.grad is not None for each in cut.parameters())


def test_a_shared_head_is_factored_and_shrunk_at_every_level():
    model, images = built("fcos")
    path, rank = "head.classification_head.conv.0", MOVES["rank"](model, images[:1])
    factored = rank.apply({path: 16})
    (first, second), layer = factored.get_submodule(path), model.get_submodule(path)
    layer.weight.data, layer.bias = torch.tensordot(second.weight.flatten(1), first.weight, 1), second.bias
    assert relative_error(output_for(factored, images), output_for(model, images)) < 1e-4
    effect = MOVES["size"](model, images[:1]).effect("input", 32)
    assert [left[0].extent for op, left in effect.items() if op.module == path] == [(4, 4), (2, 2), (1, 1)]


class Joined(nn.Module):
    """Two sets of channels, which two heads read side by side."""

    def __init__(self, join=lambda left, right: torch.cat([left, right], 1)):
        super().__init__()
        self.left, self.right, self.join = nn.Conv2d(3, 16, 3), nn.Conv2d(3, 16, 3), join
        self.large, self.small = conv(32, 24), nn.Conv2d(32, 2, 1)
        select_output(self, EVERY_OUTPUT)

    def forward(self, images):
        both = self.join(self.left(images).relu(), self.right(images).relu())
        return self.large(both), self.small(both)


def observed(model, images):
    move = Width(model, images[:1])
    move.moments = gather(model, [probe for name in move.groups for probe in move.probes(name)], [images])
    return move


def test_channels_are_made_up_from_the_other_side_of_a_concatenation():
    model, images = Joined().eval(), torch.randn(100, 3, 10, 10)
    model.right.weight.copy_(2 * model.left.weight), model.right.bias.copy_(2 * model.left.bias)
    changes, expected = {"left": list(range(8)), "right": list(range(8, 16))}, output_for(model, images)
    repaired, cut = (
        output_for(move.apply(changes), images)
        for move in (observed(model, images), Width(model, images[:1]))
    )
    assert relative_error(repaired, expected) < 0.03 and relative_error(cut, expected) > 0.3


def test_channels_that_only_a_small_head_reads_stay():
    model, images = Joined().eval(), torch.randn(100, 3, 10, 10)
    model.large[0].weight[:, 20:], model.small.weight[:, :28] = 0, 0
    model.small.weight *= 1e-3
    assert observed(model, images).change("right", 8) == [0, 1, 2, 3, 12, 13, 14, 15]


@pytest.mark.parametrize(
    ("join", "reason"),
    [
        (lambda *parts: torch.cat(torch.cat(parts, 1).chunk(4, 1)[::-1], 1), "crosses the seams"),
        (
            lambda *parts: nn.functional.channel_shuffle(torch.cat(parts, 1), 2),
            "mixes or reorders|code fails",
        ),
        (lambda left, right: torch.cat([*left.split([4, 12], 1), right], 1), "code fails"),
    ],
)
def test_what_cannot_be_followed_has_a_reason(join, reason):
    found = Width(Joined(join).eval(), torch.randn(1, 3, 8, 8)).candidates()["left"]
    assert any(each in found for each in reason.split("|"))


class Supervised(nn.Module):
    """In training, a second head reads a dense layer's channels, with their count in its code."""

    def __init__(self):
        super().__init__()
        self.first, self.second, self.third = conv(3, 16), conv(16, 16), conv(32, 16)
        self.last, self.aux = nn.Conv2d(48, 2, 1), nn.Linear(32, 2)

    def forward(self, images):
        stream = self.first(images)
        stream = torch.cat([stream, self.second(stream)], 1)
        aux = self.aux(stream.mean((2, 3)).view(len(images), 32)) if self.training else None
        return {"out": self.last(torch.cat([stream, self.third(stream)], 1)), "aux": aux}


@pytest.mark.parametrize("move", ["depth", "width"])
def test_no_cut_breaks_a_head_that_runs_only_in_training(move):
    *_, read, unread = MOVES[move](Supervised().eval(), torch.randn(1, 3, 8, 8)).candidates().values()
    assert "fails in training mode" in read and unread is None
