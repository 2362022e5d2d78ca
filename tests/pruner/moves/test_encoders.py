"""Every move on text encoders, whose blocks normalise after the sum and whose batches are padded."""

import copy

import numpy as np
import pytest
import torch
from encoders import FAMILIES, batch, encoder

import infoprune
from infoprune.forward.padding import Padded
from infoprune.moves import MOVES
from infoprune.moves.moments import Probe, gather
from infoprune.search import ESTIMATORS
from infoprune.search.options import moves_on
from infoprune.search.trials import Trials


def one_by_one(model, inputs):
    lengths = inputs["attention_mask"].sum(1)
    alone = (
        {name: each[n : n + 1, :length] for name, each in inputs.items()} for n, length in enumerate(lengths)
    )
    return torch.cat([model(**each).logits for each in alone])


def cut_every_way(model, example):
    for name in ("width", "rank", "depth"):
        move = MOVES[name](model, example)
        places = [place for place, reason in move.candidates().items() if not reason]
        chosen = places[1:3] if name != "depth" else places[-2:-1]
        assert chosen
        model = move.apply({place: move.change(place, move.levels(place)[-1]) for place in chosen})
    return model


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_a_removed_unit_leaves_its_norm(family):
    model, inputs = encoder(family), batch(family=family)
    unpadded = {name: each[:1, :4] for name, each in inputs.items()}
    units = infoprune.find_units(model, unpadded)
    assert [unit.removable for unit in units] == [True] * 6
    pruned, silenced = (
        infoprune.remove_units(model, [units[0].name, units[3].name], unpadded),
        copy.deepcopy(model),
    )
    ends = ("0.attention.output.dense", "1.output.dense", "0.attention.out_lin", "1.ffn.lin2")
    for path, layer in silenced.named_modules():
        if path.endswith(ends):
            layer.weight.zero_(), layer.bias.zero_()
    torch.testing.assert_close(pruned(**inputs).logits, silenced(**inputs).logits)
    norms = [sum(isinstance(each, torch.nn.LayerNorm) for each in net.modules()) for net in (model, pruned)]
    assert norms == [7, 7]


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_heads_and_neurons_can_go_and_padding_changes_no_output(family):
    model, inputs = encoder(family), batch(family=family)
    width = MOVES["width"](model, inputs)
    assert [width.full_level(name) for name, why in width.candidates().items() if not why] == [4, 64] * 3
    assert MOVES["size"](model, inputs).candidates() == {"input": "it is no single image"}
    cut = cut_every_way(model, {name: each[:1, :4] for name, each in inputs.items()})
    torch.testing.assert_close(cut(**inputs).logits, one_by_one(cut, inputs))


@pytest.mark.parametrize("score", ESTIMATORS)
@pytest.mark.parametrize("is_cut", [False, True])
def test_padding_changes_no_score(score, is_cut):
    tight, wide, labels = batch(30), batch(30, padding="max_length"), torch.arange(30) % 3
    model = cut_every_way(encoder(), tight) if is_cut else encoder()
    expected = infoprune.score_units(model, [(tight, labels)], score)
    assert np.isfinite(expected).all() and len(np.unique(expected)) == expected.size
    for other in (wide, Padded(wide)):
        np.testing.assert_allclose(
            infoprune.score_units(model, [(other, labels)], score), expected, 1e-3, 1e-5
        )


@torch.no_grad()
def test_a_score_is_that_of_the_mean_over_real_tokens():
    model, inputs, labels, means = encoder(), batch(30), torch.arange(30) % 3, []
    layer = model.bert.encoder.layer[1].output.dense
    with layer.register_forward_hook(lambda _layer, _args, output: means.append(output[0].mean(0))):
        one_by_one(model, inputs)
    expected = infoprune.metrics.energy_distance(torch.stack(means), labels)
    assert infoprune.score_units(model, [(inputs, labels)])[0, 3] == pytest.approx(expected, 1e-4)


def test_padding_changes_no_moment_and_no_price():
    from infoprune.search.options import Option, Place

    model, labels = encoder(head="tagger"), torch.arange(30) % 3
    tight, wide = batch(30), batch(30, padding="max_length")
    probe = Probe("bert.encoder.layer.0.output.dense", "input")
    first, second = (gather(model, [probe], [each])[probe] for each in (tight, wide))
    assert first.rows == tight["attention_mask"].sum()
    torch.testing.assert_close(first.sums, second.sums, atol=1e-3, rtol=1e-4)
    moves = moves_on(model, tight, ["depth"])
    option = Option(Place("depth", next(iter(moves["depth"].candidates()))), 0)
    prices = [Trials(moves, (each, labels), ESTIMATORS["energy"], 1)(option) for each in (tight, wide)]
    np.testing.assert_allclose(*prices, rtol=1e-3)
