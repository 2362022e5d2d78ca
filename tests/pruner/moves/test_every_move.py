"""One contract for width, rank and size, alone and together with depth, on many topologies."""

import copy
import json
import subprocess
import sys
from dataclasses import asdict

import numpy as np
import pytest
import safetensors.torch
import torch
from harness import ROOT
from zoo import ZOO, randomise

from infoprune.forward.outputs import main_output, relative_error
from infoprune.forward.resizing import as_taken, input_size
from infoprune.moves import MOVES
from infoprune.moves.plans import replay
from infoprune.runs.records import Cut
from infoprune.search.costs import counted_costs
from infoprune.search.knapsack import choose_cut
from infoprune.search.options import Menu, Option, moves_on, open_effects
from infoprune.sources.weights import plain_state
from infoprune.structure.graph import record_graph

# How many sets of inner channels each has, from its architecture.
NARROWED = {
    "resnet18": 8,
    "regnet_y": 33,  # The stem's, each block's, and each excitation's.
    "mobilenet_v2": 19,  # Each block's, and two outputs that no skip connection carries.
    "timm-deit3": 8,
    "timm-mixer": 16,
    "hf-resnet": 9,  # The stem's, and two in each block.
    "hf-vit": 6,
    "hf-dinov2": 6,
    "hf-convnext": 5,
}
NAMES = [name if name in NARROWED else pytest.param(name, marks=pytest.mark.sweep) for name in ZOO]


@torch.no_grad()
def output_of(model, images):
    return main_output(model(images))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("plans")
    yield folder
    checked = subprocess.run(
        [sys.executable, ROOT / "tests/support/zoo.py", folder], capture_output=True, text=True
    )
    assert checked.returncode == 0, checked.stderr
    assert sorted(checked.stdout.split()) == sorted(path.stem for path in folder.glob("*.safetensors"))


@pytest.mark.parametrize("name", NAMES)
def test_contract(name, saved):
    factory, side, _ = ZOO[name]
    model = randomise(factory())
    images = torch.randn(4, 3, side, side, generator=torch.Generator().manual_seed(1))
    moves = moves_on(model, images[:1], MOVES)
    effects, graph = open_effects(moves, ()), moves["width"].structure.graph
    menu = Menu(moves, effects, counted_costs(graph, "macs"))
    widths = {option.place.name for option in effects if option.place.move == "width"}
    assert len(widths) == NARROWED.get(name, len(widths))

    def middle_options(move):
        return [
            Option(place, each[len(each) // 2]) for place, each in menu.places.items() if place.move == move
        ]

    def check_macs(cut_model, options):
        left = menu.share_left(map(menu.options.index, options))
        assert record_graph(cut_model, images).macs / graph.macs == pytest.approx(left)

    # Narrowed, it equals the original in which the next layer ignores those channels.
    zeroed, changes, options = copy.deepcopy(model), {}, middle_options("width")
    for place, level in options:
        group = moves["width"].groups[place.name]
        kept, gone = np.split(np.random.default_rng(level).permutation(group.slices), [level])
        changes[place.name] = sorted(kept.tolist())
        for reader in group.readers:
            weight = zeroed.get_submodule(reader.module).weight.data
            for run in group.runs(weight.shape[1], reader):
                weight[:, run.start : run.stop].unflatten(1, (group.slices, -1))[:, gone] = 0
    narrowed = moves["width"].apply(changes)
    assert relative_error(output_of(narrowed, images), output_of(zeroed, images)) < 1e-4
    assert not options or relative_error(output_of(narrowed, images), output_of(model, images)) > 1e-3
    # What the sides of a concatenation save adds up, and a product of their shares promises less.
    side_by_side = any(moves["width"].groups[place].spans for place in changes)
    if not side_by_side:
        check_macs(narrowed, options)

    # Factored, it equals the original that has the factors' product for weights.
    multiplied, options = copy.deepcopy(model), middle_options("rank")
    factored = moves["rank"].apply({place.name: level for place, level in options})
    for place, level in options:
        (first, second), layer = factored.get_submodule(place.name), multiplied.get_submodule(place.name)
        assert len(first.weight) == level
        layer.weight.data, layer.bias = (
            torch.tensordot(second.weight.flatten(1), first.weight, 1),
            second.bias,
        )
    assert relative_error(output_of(factored, images), output_of(multiplied, images)) < 1e-3
    check_macs(factored, options)

    # All four together, twice over.
    chance, plan, cut_model = np.random.default_rng(0), [], model
    for _ in range(2):
        losses = [[chance.uniform(1, 3) * menu.saving(each) ** 1.2 for each in menu.options]]
        chosen = choose_cut(np.array(losses), menu.arrays | {"budget": [0.55, 0]})
        plan += (cuts := menu.cuts(chosen))
        before, cut_model = graph.macs, replay(cut_model, cuts, images)
        if len(plan) == len(cuts):
            moves = moves_on(cut_model, as_taken(cut_model, images[:1]), MOVES)
            graph = moves["width"].structure.graph
            assert graph.macs / before == pytest.approx(
                menu.share_left(chosen), rel=0.1 if side_by_side else 0.05
            )
            menu = Menu(moves, open_effects(moves, ()), counted_costs(graph, "macs"))
    assert record_graph(cut_model, images).params == sum(each.numel() for each in cut_model.parameters())
    state = plain_state(cut_model) | {"images": images, "logits": output_of(cut_model, images)}
    safetensors.torch.save_file(
        state, saved / f"{name}.safetensors", {"plan": json.dumps([asdict(cut) for cut in plan])}
    )

    main_output(cut_model.train()(images)).square().sum().backward()
    unused = {key for key, _ in model.named_parameters()} - record_graph(model, images).uses.keys()
    assert {key for key, parameter in cut_model.named_parameters() if parameter.grad is None} == unused


def test_a_shrunk_convolutional_net_is_the_original_on_smaller_images():
    model, images = randomise(ZOO["resnet18"][0]()), torch.randn(2, 3, 64, 64)
    shrunk = replay(model, [Cut("size", {"input": [48, 48]})], images)
    small = torch.nn.functional.interpolate(images, 48, mode="bicubic", antialias=True)
    assert (input_size(shrunk), input_size(model)) == ((48, 48), None)
    for given in (images, small):
        assert torch.equal(output_of(shrunk, given), output_of(model, small))


def test_a_shrunk_transformer_equals_its_own_librarys_resampling():
    model, images = randomise(ZOO["timm-deit3"][0]()), torch.randn(2, 3, 64, 64)
    model.set_input_size(64)
    move = MOVES["size"](model, images[:1])
    assert move.levels("input") == [48, 32]
    shrunk, small = move.apply({"input": [48, 48]}), torch.randn(2, 3, 48, 48)
    model.set_input_size(48)
    assert relative_error(output_of(shrunk, small), output_of(model, small)) < 1e-5
