import copy

import ckwrap
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from zoo import randomise

from infoprune import find_units, remove_units
from infoprune.search import ESTIMATORS
from infoprune.search.options import Option, Place, moves_on
from infoprune.search.rules import RULES, optimal_clusters
from infoprune.search.trials import Trials
from infoprune.sources import Request, build


@given(seed=st.integers(0, 10**6), count=st.integers(1, 20))
def test_clusters_match_ckwrap(seed, count):
    values = np.random.default_rng(seed).lognormal(size=27)
    labels = ckwrap.ckmeans(values, count).labels
    expected = [np.flatnonzero(labels == label).tolist() for label in range(count)]
    assert [sorted(cluster) for cluster in optimal_clusters(values, count)] == expected


def test_rules_by_hand():
    scores = np.array([5.1, 1.0, 5.0, 0.9, 9.0, 1.1])
    assert RULES["ckmeans"](scores, 3, None) == [2, 3, 5]
    assert RULES["rank"](scores, 3, None) == [3, 1, 5]


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("scores", [np.ones(16), np.repeat([1.0, 2.0, 2.0, 3.0], [3, 4, 6, 3])])
def test_ties_and_unequal_groups_give_exactly_the_count(rule, scores):
    for count in range(1, 17):
        chosen = RULES[rule](scores, count, np.random.default_rng(0))
        assert len(set(chosen)) == len(chosen) == count


@pytest.mark.parametrize(("name", "score"), [("resnet20", "energy-ped"), ("densenet40", "energy")])
def test_a_trial_loses_what_really_removing_the_unit_does(name, score):
    model = randomise(build(name, Request()).model)
    labels = torch.arange(4).repeat(6)
    images = (
        torch.randn(24, 3, 8, 8, generator=torch.Generator().manual_seed(0)) + labels[:, None, None, None]
    )

    def information(without):
        pruned, seen = copy.deepcopy(remove_units(model, without, images)).train(), []
        pruned.linear.register_forward_pre_hook(lambda _, args: seen.append(args[0]))
        pruned(images)
        return ESTIMATORS[score](seen[0], labels)

    names = [unit.name for unit in find_units(model, images)]
    moves = moves_on(remove_units(model, names[2], images).eval(), images[:1], ["depth"])
    trials = Trials(moves, (images, labels), ESTIMATORS[score], 1)
    for each in names[3 :: len(names) // 4]:
        expected = information([names[2]]) - information([names[2], each])
        assert trials(Option(Place("depth", each), 0))[0, 0] == pytest.approx(expected, abs=1e-4)
