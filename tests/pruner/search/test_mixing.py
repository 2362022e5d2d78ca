"""The search over all moves: costs, prices, the choice among them, and its landing."""

import itertools

import numpy as np
import pytest
import torch
import toys
from torch import nn
from zoo import ZOO, randomise

from infoprune.backends.clock import Clock
from infoprune.forward.modes import batch_statistics, head_inputs
from infoprune.moves import MOVES
from infoprune.moves.moments import gather
from infoprune.search import ESTIMATORS
from infoprune.search.knapsack import Knapsack
from infoprune.search.landing import land
from infoprune.search.options import Menu, counted_costs, moves_on, open_effects
from infoprune.search.pricing import Trials, distortion, prices, trial_options
from infoprune.structure.layers import Layer


def menu_of(model, images, is_kept=lambda _: False):
    moves = moves_on(model, images[:1], MOVES)
    return Menu(moves, open_effects(moves, is_kept), counted_costs(moves["depth"].structure.graph, "macs"))


@pytest.fixture(scope="module")
def resnet():
    images = torch.randn(24, 3, 32, 32, generator=torch.Generator().manual_seed(0))
    return menu_of(randomise(ZOO["hf-resnet"][0]()), images), images


def random_losses(menu, seed):
    chance = np.random.default_rng(seed)
    rates = {place: chance.lognormal() for place in menu.places}
    return {option: rates[option.place] * menu.saving(option) ** 1.5 for option in menu.factors}


def test_the_choice_is_near_the_best_of_all_combinations(resnet):
    whole, ratios = resnet[0], []
    for seed in range(12):
        chance, menu = np.random.default_rng(seed), object.__new__(Menu)
        places = [list(whole.places)[index] for index in sorted(chance.permutation(len(whole.places))[:7])]
        vars(menu).update(vars(whole), places={place: whole.places[place][:2] for place in places})
        menu.factors = {
            key: each for key, each in whole.factors.items() if key.level in menu.places.get(key.place, ())
        }
        losses, choices = (
            random_losses(menu, seed),
            [[None, *(key for key in menu.factors if key.place == place)] for place in places],
        )
        sets = [list(filter(None, each)) for each in itertools.product(*choices)]
        sets = [
            each
            for each in sets
            if not any(menu.clash(a.place, b.place) for a, b in itertools.combinations(each, 2))
        ]
        budget = (1 + min(map(menu.share_left, sets))) / 2
        best = min(sum(map(losses.get, each)) for each in sets if menu.share_left(each) <= budget)
        chosen = Knapsack(menu, losses).cheapest(budget)
        assert menu.share_left(chosen) <= budget and chosen in sets
        ratios.append(sum(map(losses.get, chosen)) / best)
    assert min(ratios) > 1 - 1e-9 and np.mean(ratios) < 1.03 and max(ratios) < 1.2


@pytest.mark.parametrize("budget", [0.7, 0.3, 0])
def test_nothing_is_changed_inside_a_unit_that_goes(resnet, budget):
    menu = resnet[0]
    chosen = Knapsack(menu, random_losses(menu, 0)).cheapest(budget)
    for each in chosen:
        assert menu.share_left(set(chosen) - {each}) > max(budget, menu.share_left(chosen))


@pytest.mark.parametrize(
    "truth", [lambda left: left, lambda left: 0.25 + 0.75 * left, lambda left: left**1.6]
)
def test_a_wrong_table_is_corrected_on_the_whole_model(resnet, truth):
    menu, measured = resnet[0], []

    def gain(options):
        measured.append(options)
        return 1 / truth(menu.share_left(options))

    chosen = land(menu, Knapsack(menu, random_losses(menu, 0)), gain, 1, (2.05, 2.16))
    assert len(measured) <= 4 and 2.05 <= gain(chosen) <= 2.16


def test_out_of_reach_lands_on_the_deepest_cut(resnet):
    menu = resnet[0]
    knapsack = Knapsack(menu, random_losses(menu, 0))
    assert land(menu, knapsack, lambda each: 2 - menu.share_left(each), 1, (3, 3.2)) == knapsack.cheapest(0)


@pytest.mark.parametrize("score", ["energy", "fisher", "shannon"])
@torch.no_grad()
def test_a_trial_equals_running_the_cut_model(resnet, score):
    (menu, images), labels = resnet, torch.arange(24) % 3
    model, head = menu.moves["depth"].model, menu.moves["depth"].structure.graph.head
    moments = gather(
        model, [each for move, name in menu.places for each in menu.moves[move].probes(name)], [images]
    )
    for move in menu.moves.values():
        move.moments = moments

    def features(each):
        with batch_statistics(each), head_inputs(each, head) as seen:
            each(images)
        return seen[-1]

    trials, options = Trials(menu.moves, (images, labels), ESTIMATORS[score]), trial_options(menu)
    rows, whole = np.array([trials(option) for option in options]), features(model)
    assert {option.place.move for option in options[::3]} == set(MOVES)
    for ((move, name), level), row in zip(options[::3], rows[::3], strict=True):
        cut = features(menu.moves[move].apply({name: menu.moves[move].change(name, level)}))
        lost = ESTIMATORS[score](whole, labels) - ESTIMATORS[score](cut, labels)
        assert row == pytest.approx([lost, distortion(cut, whole)], abs=2e-3, rel=2e-3)
    losses = prices(menu, options, rows)
    assert losses.keys() == menu.factors.keys() and min(losses.values()) > 0
    for place, levels in menu.places.items():
        assert place.move == "size" or sorted(levels, key=lambda level: losses[place, level]) == levels


@pytest.mark.parametrize(("side", "factor"), [(32, 2), (64, 0.75)])
def test_for_the_same_trial_a_smaller_input_is_dear_in_a_thumbnail_and_cheap_in_a_photo(side, factor):
    menu = menu_of(toys.net(), torch.zeros(1, 3, side, side))
    options = trial_options(menu)
    losses = prices(menu, options, np.full((len(options), 2), 0.1))
    assert {"size", "depth"} <= {option.place.move for option in options}
    for option in options:
        assert losses[option] == pytest.approx(0.1 * (factor if option.place.move == "size" else 1))


def test_distortions_add_up_and_ignore_shift_and_scale():
    whole, first, second = torch.randn(3, 4000, 20, generator=torch.Generator().manual_seed(0))
    once = (whole + first) / 2**0.5
    assert distortion(3 * whole + 1, whole) == pytest.approx(0, abs=1e-9)
    assert distortion(once, whole) == pytest.approx(np.log(2), rel=0.03)
    assert distortion(once + second, whole) == pytest.approx(2 * np.log(2), rel=0.03)


def test_a_kept_layer_is_neither_narrowed_nor_factored_nor_removed():
    model, images = toys.net(), torch.zeros(1, 3, 16, 16)
    model.blocks[1].first, model.blocks[1].norm, model.blocks[1].last = (
        nn.Conv2d(8, 64, 3, 1, 1),
        nn.BatchNorm2d(64),
        nn.Conv2d(64, 8, 1),
    )
    lost = set(menu_of(model, images).places) - set(
        menu_of(model, images, lambda name: name == "blocks.1.last").places
    )
    assert lost == {("depth", "blocks.1"), ("width", "blocks.1.first")}


@pytest.mark.parametrize(("runtime", "int8"), [("torch", False), ("onnx", False), ("onnx", True)])
def test_every_kind_of_layer_gets_a_time(runtime, int8):
    layers = [
        Layer(3, 16, (8, 8), (7, 7), (2, 2)),
        Layer(3, 24, (2, 2), (8, 8), (8, 8)),
        Layer(32, 32, (8, 8), (3, 3), (1, 1), 32),
        Layer(16, 16, (9,), (3,), (1,)),
        Layer(512, 1024, (17,)),
        Layer(64, 10, (1,)),
    ]
    times = Clock(runtime, 2, 1).time_layers(layers, torch.device("cpu"), 1, int8)
    assert len(times) == len(layers) and min(times) >= 0 and sum(times) > 0
