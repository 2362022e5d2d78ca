"""What a model's output is."""

import dataclasses
from collections import namedtuple

import pytest
import torch
from harness import differences, summary
from toys import dataset, net, prune

import infoprune
from infoprune.forward.logits import Logits
from infoprune.structure.graph import record_graph

IMAGES = dataset(6).tensors[0]
Pair = namedtuple("Pair", "aux out")
Heads = dataclasses.make_dataclass("Heads", ["aux", "logits"])
SQUASHES = {
    "softmax": lambda main, _: main.softmax(1),
    "log_softmax": lambda main, _: torch.nn.functional.log_softmax(main, dim=1),
    "exp of log_softmax": lambda main, _: main.log_softmax(1).exp(),
    "sigmoid in place": lambda main, _: main.clone().sigmoid_(),
    "clamped": lambda main, _: torch.sigmoid(input=main).clamp(1e-6, 1 - 1e-6).type_as(main),
    "expit": lambda main, _: torch.special.expit(main),
    "logsigmoid": lambda main, _: torch.nn.functional.logsigmoid(main),
    "reshaped": lambda main, _: main[:, :, None].softmax(1).squeeze(2),
    "before another": lambda main, side: {"out": main.softmax(1), "aux": side.softmax(1)},
}


def logits_by(model):
    return Logits(model, record_graph(model, IMAGES).squashed)(IMAGES)


@pytest.mark.parametrize("name", SQUASHES)
def test_a_squash_is_passed_by_even_where_it_saturates(name):
    plain, squashed = net(), net(ending=SQUASHES[name])
    for model in (plain, squashed):
        model.fc.weight.data *= 3000
    assert torch.equal(logits_by(squashed), plain(IMAGES))


@pytest.mark.parametrize(
    ("outputs", "ending"),
    [
        (3, lambda main, _: main.exp() / main.exp().sum(1, keepdim=True)),
        (3, lambda main, _: 100 * main.softmax(1)),
        (1, lambda main, _: 1 / (1 + torch.exp(-main))),
        (1, lambda main, _: (main.sigmoid() + main.sigmoid()) / 2),
    ],
)
def test_a_squash_written_by_hand(outputs, ending):
    found, expected = (logits_by(net(outputs, ending=each)).log_softmax(1) for each in (ending, None))
    torch.testing.assert_close(found, expected)


@pytest.mark.parametrize("epochs", [0, 1])
def test_a_final_softmax_gives_the_same_run_and_keeps_its_form(tmp_path, epochs):
    models = [net(ending=lambda main, _: main), net(ending=SQUASHES["softmax"])]
    runs = [prune(model, tmp_path / str(n), epochs=epochs) for n, model in enumerate(models)]
    assert differences(*runs) == ["stage_01/costs.npz"]  # Which lists one more operation.
    plain, squashed = (
        infoprune.load(out, model=model)(IMAGES) for out, model in zip(runs, models, strict=True)
    )
    torch.testing.assert_close(squashed, plain.softmax(1))


@pytest.mark.parametrize(
    "ending", [None, lambda main, _: main.squeeze(1).sigmoid()], ids=["logit", "probability"]
)
def test_one_output_is_a_binary_classifier(tmp_path, ending):
    model = net(1, ending=ending)
    out = prune(model, tmp_path / "run", classes=2)
    images, labels = dataset(60, 2, 1).tensors
    output = infoprune.load(out, model=model)(images)
    assert output.shape == model(images).shape
    right = (output.flatten() > (0.5 if ending else 0)) == labels
    assert 90 < 100 * right.double().mean() == pytest.approx(summary(out)["stages"][1]["val_top1"])


@pytest.mark.parametrize(
    "ending",
    [
        lambda main, side: {"aux": side, "out": main},
        lambda main, side: {"features": side, "prediction": main, "epoch": 3},
        lambda main, side: {"side": side, "main": {"logits": main}},
        lambda main, side: Pair(side, main),
        lambda main, side: Heads(side, main),
        lambda main, side: (main, side),
        lambda main, side: (main.argmax(1), main),
    ],
)
def test_the_main_output_is_found(ending):
    assert len(infoprune.find_units(net(ending=ending), IMAGES)) == 3
    assert torch.equal(logits_by(net(ending=ending)), net()(IMAGES))


def test_an_unclear_output_is_refused():
    with pytest.raises(ValueError, match="returns early, late, and it is not clear"):
        infoprune.find_units(net(ending=lambda main, side: {"early": side, "late": main}), IMAGES)
    with pytest.raises(ValueError, match="may not be its main output"):
        infoprune.find_units(net(ending=lambda main, side: (side, main)), IMAGES)


def test_the_refit_leaves_a_head_whose_output_is_scaled(tmp_path):
    model = net(ending=lambda main, _: 20 * main)
    out = prune(model, tmp_path / "run", epochs=0)
    assert torch.equal(*(infoprune.load(out, stage, model=model).fc.weight for stage in (0, 1)))
