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
from infoprune.search.costs import counted_costs
from infoprune.search.knapsack import choose_cut
from infoprune.search.landing import Window, land, with_budget
from infoprune.search.options import Menu, moves_on, open_effects
from infoprune.search.pricing import price, trial_options
from infoprune.search.trials import Trials, distortion
from infoprune.structure.layers import Layer


def menu_of(model, images, keep=(), names=MOVES):
    moves = moves_on(model, images[:1], names)
    return Menu(moves, open_effects(moves, keep), counted_costs(moves["depth"].structure.graph, "macs"))


@pytest.fixture(scope="module")
def resnet():
    images = torch.randn(24, 3, 32, 32, generator=torch.Generator().manual_seed(0))
    return menu_of(randomise(ZOO["hf-resnet"][0]()), images), images


def random_losses(menu, seed):
    rng = np.random.default_rng(seed)
    rates = {place: rng.lognormal() for place in menu.places}
    return np.array([[rates[option.place] * menu.saving(option) ** 1.5 for option in menu.options]])


def cheapest(menu, losses, budget):
    return choose_cut(losses, menu.arrays | {"budget": np.array([budget, 0])})


def test_the_choice_is_near_the_best_of_all_combinations(resnet):
    menu, ratios = resnet[0], []
    places, clashes = menu.arrays["places"], menu.arrays["clashes"]
    for seed in range(12):
        some = sorted(np.random.default_rng(seed).permutation(len(clashes))[:7])
        choices = [np.flatnonzero(places == place)[:2].tolist() for place in some]
        rows, losses = [row for each in choices for row in each], random_losses(menu, seed)
        sets = [{*each} - {None} for each in itertools.product(*([None, *each] for each in choices))]
        sets = [each for each in sets if not clashes[np.ix_(places[[*each]], places[[*each]])].any()]
        budget = (1 + min(map(menu.share_left, sets))) / 2
        best = min(losses[0, [*each]].sum() for each in sets if menu.share_left(each) <= budget)
        costs = menu.arrays | {name: menu.arrays[name][rows] for name in ("factors", "places")}
        chosen = [rows[each] for each in choose_cut(losses[:, rows], costs | {"budget": [budget, 0]})]
        assert menu.share_left(chosen) <= budget and {*chosen} in sets
        ratios.append(losses[0, chosen].sum() / best)
    assert min(ratios) > 1 - 1e-9 and np.mean(ratios) < 1.03 and max(ratios) < 1.2


@pytest.mark.parametrize("budget", [0.7, 0.3, 0])
def test_nothing_is_changed_inside_a_unit_that_goes(resnet, budget):
    menu = resnet[0]
    chosen = cheapest(menu, random_losses(menu, 0), budget)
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

    losses = random_losses(menu, 0)
    chosen = choose_cut(losses, with_budget(menu, land(menu, losses, gain, 1, Window(2.05, 2.1, 2.16))))
    assert len(measured) <= 4 and 2.05 <= gain(chosen) <= 2.16


def test_out_of_reach_lands_on_the_deepest_cut(resnet):
    menu = resnet[0]
    losses = random_losses(menu, 0)
    budget = land(menu, losses, lambda each: 2 - menu.share_left(each), 1, Window(3, 3.1, 3.2))
    assert choose_cut(losses, with_budget(menu, budget)) == cheapest(menu, losses, 0)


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

    trials, options = Trials(menu.moves, (images, labels), ESTIMATORS[score], 2), trial_options(menu)
    rows, whole = np.array([trials(option) for option in options]), features(model)
    assert {option.place.move for option in options[::3]} == set(MOVES)
    for ((move, name), level), row in zip(options[::3], rows[::3], strict=True):
        cut = features(menu.moves[move].apply({name: menu.moves[move].change(name, level)}))
        lost = ESTIMATORS[score](whole, labels) - ESTIMATORS[score](cut, labels)
        assert row[:, 0] == pytest.approx([lost, distortion(cut, whole)], abs=2e-3, rel=2e-3)
    losses = dict(zip(menu.options, price(menu, lambda *_: rows, lambda _: []).mean(0), strict=True))
    assert min(losses.values()) > 0
    for place, levels in menu.places.items():
        assert (
            place.move in ("size", "margins")
            or sorted(levels, key=lambda level: losses[place, level]) == levels
        )


@pytest.mark.parametrize(("side", "factor"), [(32, 2), (64, 0.75)])
def test_for_the_same_trial_a_smaller_input_is_dear_in_a_thumbnail_and_cheap_in_a_photo(side, factor):
    menu = menu_of(toys.net(), torch.zeros(1, 3, side, side), names=["depth", "size", "margins"])
    options = trial_options(menu)
    rounds = price(menu, lambda *_: np.full((len(options), 2, 2), 0.1), lambda _: [])
    losses = dict(zip(menu.options, rounds[0], strict=True))
    assert {"size", "depth"} <= {option.place.move for option in options}
    for option in options:
        assert losses[option] == pytest.approx(
            0.1 * (factor if option.place.move in ("size", "margins") else 1)
        )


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
    lost = set(menu_of(model, images).places) - set(menu_of(model, images, ["blocks.1.last"]).places)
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
    times = Clock(nn.Identity(), torch.zeros(1), runtime, 2, 1).time_layers(layers, 1, int8)
    assert len(times) == len(layers) and min(times) >= 0 and sum(times) > 0


def test_a_unit_is_priced_with_the_cheaper_ones_gone():
    """Either of two twins can go at no loss, but not both."""
    menu = Menu(
        moves := moves_on(toys.net(), torch.zeros(1, 3, 8, 8), ["depth"]),
        open_effects(moves, ()),
        counted_costs(moves["depth"].structure.graph, "macs"),
    )
    twin, other, third = menu.options

    def measure(taken, options):
        lost = {twin: 0.01, other: 0.9 if twin in taken else 0.02, third: 0.3}
        return np.array([np.full((2, 3), lost[each]) for each in options])

    costs = menu.arrays | {"count": 2}
    losses = price(menu, measure, lambda losses: choose_cut(losses, costs))
    assert losses[0] == pytest.approx([0.01, 0.9, 0.3]) and choose_cut(losses, costs) == [0, 2]


@torch.no_grad()
def test_the_rounds_give_the_spread_of_a_loss_between_samples():
    model, found = toys.net(), []
    moves = moves_on(model, torch.zeros(1, 3, 12, 12), ["depth"])
    menu = Menu(moves, open_effects(moves, ()), counted_costs(moves["depth"].structure.graph, "macs"))
    for seed in range(30):
        trials = Trials(moves, toys.dataset(48, seed=seed).tensors, ESTIMATORS["energy"], 8)
        found.append(
            price(menu, lambda _, options, trials=trials: np.array([*map(trials, options)]), lambda _: [])
        )
    stated, real = np.sqrt(np.var(found, 1, ddof=1).mean(0) / 8), np.mean(found, 1).std(0, ddof=1)
    assert (stated / real > 0.6).all() and (stated / real < 1.7).all()


@pytest.mark.parametrize(("snug_loss", "chosen"), [(1.5, 0), (50, 1)])
def test_a_snug_fit_is_not_bought_at_any_loss(snug_loss, chosen):
    costs = {"operations": np.ones(1), "factors": np.array([[0.39], [0.3]]), "places": np.arange(2)}
    costs |= {"clashes": ~np.eye(2, dtype=bool), "budget": np.array([0.4, 0.384])}
    assert choose_cut(np.array([[snug_loss, 1.0]]), costs) == [chosen]
