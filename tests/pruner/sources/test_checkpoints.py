"""Which tensors of a file are the weights."""

import collections
import datetime
import os
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
from harness import QUICK
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn
from toys import net, stripes
from zoo import ZOO, randomise

import infoprune
from infoprune.sources.heads import fit_head_to
from infoprune.sources.matching import load_weights
from infoprune.sources.weights import read_weights
from infoprune.stages.config.parsing import make_config
from infoprune.stages.model.starting import starting_model

STATE = randomise(net()).state_dict()
words = st.sampled_from(["module", "model", "net", "_orig_mod", "backbone", "student", "state_dict", "0"])
company = st.dictionaries(
    st.sampled_from(["loss.weight", "criterion.t", "step", "probe.count"]), st.just(torch.ones(2))
)


class Config(dict):
    pass


def started(settings):
    return starting_model(make_config(settings).source, None, Path())


def loaded(state, model=None):
    model = model or net()
    load_weights(model, state, "the file")
    return model.state_dict()


def same(one, other):
    return one.keys() == other.keys() and all(torch.equal(one[key], other[key]) for key in one)


@settings(max_examples=100)
@given(st.lists(words, max_size=3), st.booleans(), company, st.randoms(), st.sampled_from([None, *STATE]))
def test_any_prefix_order_and_company_loads_and_any_gap_is_named(prefix, inner, others, rng, lost):
    keys = [key for key in STATE if key != lost]
    rng.shuffle(keys)
    state = {
        ".".join([*prefix, key.replace("blocks.", "blocks.module.") if inner else key]): STATE[key]
        for key in keys
    }
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if lost and not lost.endswith("tracked"):
            with pytest.raises(ValueError, match=f"missing: {lost}"):
                loaded(others | state)
        else:
            assert same(loaded(others | state), STATE)


def test_what_is_left_is_named():
    state = {f"state_dict.model.{key}": value for key, value in STATE.items()}
    with pytest.warns(UserWarning, match=r"also holds state_dict\.loss\.weight, which"):
        loaded(state | {"state_dict.loss.weight": torch.ones(3), "optimizer.state.0.step": torch.ones(1)})


@pytest.mark.parametrize("extra", ["blocks.3.first.weight", "fc2.weight", "stem.scale", "probe.bias"])
def test_a_larger_models_weights_are_not_taken_for_this_ones(extra):
    with pytest.raises(ValueError, match=f"unexpected: {extra}"):
        loaded(STATE | {extra: torch.ones(3)})


@pytest.mark.parametrize(
    ("taken", "left"), [("model.", "ema."), ("state_dict.", "state_dict_ema."), ("", "ema_")]
)
def test_of_several_sets_it_says_which(taken, left):
    state = {left + key: value * 0 for key, value in STATE.items()} | {
        taken + key: STATE[key] for key in STATE
    }
    with pytest.warns(UserWarning, match=f"Taken: {taken[:-1] or 'the top level'}. Left: {left[:-1]}"):
        assert same(loaded(state), STATE)


@pytest.mark.parametrize("zipped", [True, False])
def test_objects_beside_the_weights_are_passed_over_and_never_run(tmp_path, zipped):
    class Runs:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    others = [
        np.float64(91.7),
        np.arange(3),
        Path("a"),
        datetime.date.max,
        Config(lr=1),
        collections.deque([1]),
        Runs(),
    ]
    torch.save({"net": STATE, "others": others}, tmp_path / "w.pt", _use_new_zipfile_serialization=zipped)
    assert same(loaded(read_weights(tmp_path / "w.pt")), STATE)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("extra", ["head.weight", "normalize.mean", "model.neck.0.weight"])
def test_a_layer_around_the_model_is_not_dropped(extra):
    state = {f"model.{key}": value for key, value in STATE.items()}
    with pytest.raises(ValueError, match=f"unexpected: {extra}"):
        loaded(state | {extra: torch.ones(3, 3)})


def test_two_sets_of_equal_standing_are_refused_unless_they_are_the_same():
    first = {f"day.{key}": value for key, value in STATE.items()}
    assert same(loaded(first | {f"night.{key}": value.clone() for key, value in STATE.items()}), STATE)
    with pytest.raises(ValueError, match="several sets of weights: day, night"):
        loaded(first | {f"night.{key}": value + 1 for key, value in STATE.items()})


@pytest.mark.parametrize(
    ("source", "path", "head"),
    [
        ("mobilenet_v3_small", "classifier", lambda: nn.Linear(576, 2)),
        ("torchvision.models:mobilenet_v3_small", "classifier.3", lambda: nn.Linear(1024, 1)),
    ],
)
def test_a_head_of_one_layer_is_rebuilt(source, path, head, tmp_path):
    model, images = torchvision.models.mobilenet_v3_small(), torch.randn(2, 3, 12, 12)
    model.set_submodule(path, head())
    torch.save(randomise(model).state_dict(), tmp_path / "w.pt")
    assert torch.equal(started({"model": source, "weights": tmp_path / "w.pt"}).model(images), model(images))


def test_a_run_with_a_rebuilt_head_opens(tmp_path):
    model, images = net(), torch.randn(2, 3, 12, 12)
    model.fc = nn.Linear(model.fc.in_features, 1)
    torch.save(randomise(model).state_dict(), tmp_path / "w.pt")
    np.savez(tmp_path / "d.npz", **dict(zip("xy", stripes(12, 2), strict=True)))
    options = QUICK | {"train_epochs": 0, "rounds": 1, "stop_after": "score", "weights": tmp_path / "w.pt"}
    out = infoprune.stages.run(net(), tmp_path / "d.npz", out=tmp_path / "run", **options)
    torch.testing.assert_close(infoprune.load(out, 0, model=net())(images), model(images))


HEADS = {
    "after a layer with no weights": lambda width: nn.Sequential(nn.Dropout(), nn.Linear(width, 2)),
    "perhaps before one": lambda width: nn.Sequential(nn.Linear(width, 2)),
    "two layers": lambda width: nn.Sequential(
        nn.Linear(width, 9), nn.BatchNorm1d(9), nn.ReLU(), nn.Dropout(), nn.Linear(9, 2)
    ),
    "named layers": lambda width: nn.Sequential(
        collections.OrderedDict(z=nn.Linear(width, 9), r=nn.ReLU(), a=nn.Linear(9, 2))
    ),
}


@pytest.mark.parametrize("name", HEADS)
def test_any_other_head_is_refused_unless_the_run_says_that_it_has_relu(name):
    model, rebuilt, images = net(), net(), torch.randn(2, 3, 12, 12)
    model.fc = HEADS[name](model.fc.in_features)
    state = randomise(model).state_dict()
    with pytest.raises(ValueError, match=r"another fc.*file\.py:factory"):
        fit_head_to(net(), state)
    fit_head_to(rebuilt, state, relu_head=True)
    loaded(state, rebuilt)
    assert torch.equal(rebuilt.eval()(images), model(images))


def test_an_option_that_the_weights_do_not_hold_is_asked_for(tmp_path):
    with pytest.raises(ValueError, match="transform_input"):
        started({"model": "googlenet", "weights": tmp_path / "w.pt"})


def test_a_hugging_face_models_own_file_as_weights(tmp_path):
    model, images = randomise(ZOO["hf-vit"][0]()), torch.randn(2, 3, 32, 32)
    model.save_pretrained(tmp_path)
    start = started({"model": f"hf:{tmp_path}", "weights": tmp_path / "model.safetensors"})
    torch.testing.assert_close(start.model(images).logits, model(images).logits)


def test_a_first_layer_for_one_channel(tmp_path):
    model, images = torchvision.models.resnet18(), torch.randn(2, 1, 12, 12)
    model.conv1 = nn.Conv2d(1, 64, 7, 2, 3, bias=False)
    torch.save(randomise(model).state_dict(), tmp_path / "w.pt")
    start = started({"model": "resnet18", "weights": tmp_path / "w.pt"})
    assert start.preprocessing.shape[0] == 1 and torch.equal(start.model(images), model(images))
