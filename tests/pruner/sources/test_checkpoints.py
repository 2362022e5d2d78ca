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
from infoprune.sources.matching import load_weights
from infoprune.sources.weights import read_weights
from infoprune.stages.config.parsing import make_config
from infoprune.stages.model.starting import starting_model

STATE = randomise(net()).state_dict()
words = st.sampled_from(["module", "model", "net", "_orig_mod", "backbone", "student", "state_dict", "0"])
company = st.dictionaries(
    st.sampled_from(["loss.weight", "criterion.t", "step", "probe.bias"]), st.just(torch.ones(2))
)


class Config(dict):
    pass


def loaded(state, model=None):
    model = model or net()
    load_weights(model, state, "the file")
    return model.state_dict()


def same(one, other):
    return one.keys() == other.keys() and all(torch.equal(one[key], other[key]) for key in one)


@settings(max_examples=100)
@given(st.lists(words, max_size=3), st.booleans(), company, st.randoms(), st.sampled_from([None, *STATE]))
def test_any_prefix_order_and_company_loads_and_any_gap_is_named(prefix, inner, others, chance, lost):
    keys = [key for key in STATE if key != lost]
    chance.shuffle(keys)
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


@pytest.mark.parametrize("extra", ["blocks.3.first.weight", "fc2.weight", "stem.scale"])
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


HEADS = {
    "one logit": ("resnet18", "fc", lambda: nn.Linear(512, 1)),
    "with dropout": ("resnet18", "fc", lambda: nn.Sequential(nn.Dropout(), nn.Linear(512, 2))),
    "two layers": (
        "resnet18",
        "fc",
        lambda: nn.Sequential(nn.Linear(512, 9), nn.ReLU(), nn.Dropout(), nn.Linear(9, 2)),
    ),
    "named layers": (
        "resnet18",
        "fc",
        lambda: nn.Sequential(collections.OrderedDict(z=nn.Linear(512, 9), r=nn.ReLU(), a=nn.Linear(9, 2))),
    ),
    "for a sequence": ("mobilenet_v3_small", "classifier", lambda: nn.Linear(576, 2)),
    "in a factory's": ("torchvision.models:resnet18", "fc", lambda: nn.Linear(512, 2)),
}


@pytest.mark.parametrize("name", HEADS)
def test_a_replaced_head(name, tmp_path):
    source, path, head = HEADS[name]
    model, images = torchvision.models.get_model(source.rpartition(":")[2]), torch.randn(2, 3, 12, 12)
    model.set_submodule(path, head())
    torch.save(randomise(model).state_dict(), tmp_path / "w.pt")
    np.savez(tmp_path / "d.npz", **dict(zip("xy", stripes(12, 2), strict=True)))
    options = QUICK | {
        "train_epochs": 0,
        "rounds": 1,
        "image_size": 12,
        "remove": 1,
        "select": "rank",
        "epochs": 0.1,
    }
    out = infoprune.stages.run(
        source, tmp_path / "d.npz", weights=tmp_path / "w.pt", out=tmp_path / "run", **options
    )
    own = torchvision.models.resnet18() if ":" in source else None
    torch.testing.assert_close(infoprune.load(out, 0, model=own)(images), model(images))
    assert infoprune.load(out, model=own)(images).shape == model(images).shape


def test_a_hugging_face_models_own_file_as_weights(tmp_path):
    model, images = randomise(ZOO["hf-vit"][0]()), torch.randn(2, 3, 32, 32)
    model.save_pretrained(tmp_path)
    start = starting_model(
        make_config({"model": f"hf:{tmp_path}", "weights": tmp_path / "model.safetensors"}), None
    )
    torch.testing.assert_close(start.model(images).logits, model(images).logits)


def test_a_first_layer_for_one_channel(tmp_path):
    model, images = torchvision.models.resnet18(), torch.randn(2, 1, 12, 12)
    model.conv1 = nn.Conv2d(1, 64, 7, 2, 3, bias=False)
    torch.save(randomise(model).state_dict(), tmp_path / "w.pt")
    start = starting_model(make_config({"model": "resnet18", "weights": tmp_path / "w.pt"}), None)
    assert start.preprocessing.shape[0] == 1 and torch.equal(start.model(images), model(images))
