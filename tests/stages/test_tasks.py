"""A ruined model is not approved, whatever its outputs mean."""

import json

import numpy as np
import pytest
import torch
import toys
from harness import QUICK, summary
from sklearn.metrics import f1_score, r2_score
from torch import nn
from torch.utils.data import TensorDataset

import infoprune
from infoprune.stages import run
from infoprune.stages.judge.collapse import class_failure

IMAGES, TEST = (toys.dataset(count, seed=seed).tensors[0] for seed, count in enumerate((192, 90)))


def fitted(model, batches, loss=nn.functional.cross_entropy):
    optimizer = torch.optim.Adam(model.train().parameters(), 0.01)
    for inputs, labels in batches:
        optimizer.zero_grad()
        loss(model(inputs), labels).backward()
        optimizer.step()
    return model.eval()


def matched(model, out, **settings):
    given = QUICK | {"train_epochs": 0, "epochs": 0, "remove": 1} | settings
    folder = run(model, TensorDataset(IMAGES), test=TensorDataset(TEST), out=out, **given)
    with torch.no_grad():
        return folder, model(TEST), infoprune.load(folder, model=model)(TEST)


@pytest.mark.parametrize("ending", [lambda score, _: 40 + score[:, 0], lambda score, _: score.sigmoid()])
def test_one_output_is_a_score_and_is_judged_by_its_error(tmp_path, ending):
    folder, before, after = matched(toys.net(1, ending=ending), tmp_path / "run", epochs=2)
    assert summary(folder)["stages"][1]["test_top1"] == pytest.approx(100 * r2_score(before, after), abs=0.1)
    assert json.loads((folder / "run.json").read_text())["task"] == "match-scores"


def test_sigmoids_are_labels_of_their_own(tmp_path):
    model = toys.net(4, ending=lambda logits, _: logits.sigmoid())
    with torch.no_grad():
        model.fc.bias -= model(IMAGES).logit().quantile(0.7, 0)
    folder, before, after = matched(model, tmp_path / "run")
    wanted = 100 * f1_score(before > 0.5, after > 0.5, average="micro")
    assert summary(folder)["stages"][1]["test_top1"] == pytest.approx(wanted) and wanted < 100


def test_several_scores_are_not_taken_for_classes(tmp_path):
    model = toys.net(2)
    model.fc.bias.data = torch.tensor([0.0, 50])
    with pytest.warns(UserWarning, match="--task match-scores.* Do not ship"):
        folder, before, after = matched(model, tmp_path / "unsaid", remove=3)
    assert summary(folder)["stages"][1]["test_top1"] == 100 and r2_score(before, after) < 0.9
    folder, before, after = matched(model, tmp_path / "run", task="match-scores")
    assert summary(folder)["stages"][1]["test_top1"] == pytest.approx(100 * r2_score(before, after), abs=0.1)


@pytest.mark.parametrize(
    ("rare_found", "common_found", "named"),
    [
        (3, 1940, "defect has collapsed"),
        (30, 1940, "defect has collapsed"),
        (47, 1700, None),
        (0, 1940, "same answer"),
    ],
)
def test_a_lost_class_fails_however_the_accuracy_rises(rare_found, common_found, named):
    def answers(rare, common):
        return np.repeat([1, 0, 0, 1], [rare, 60 - rare, common, 1940 - common])

    found = class_failure(
        answers(60, 1940), answers(52, 1700), answers(rare_found, common_found), ["good", "defect"]
    )
    assert named in found if named else found is None


def test_luck_alone_seldom_fails_a_class():
    rng, labels = np.random.default_rng(0), np.arange(2400) % 80
    draws = np.where(rng.random((200, 2, 2400)) < 0.8, labels, (labels + 1) % 80)
    assert (
        np.mean([class_failure(labels, *each, list(map(str, range(80)))) is not None for each in draws])
        < 0.05
    )


def test_retraining_keeps_the_balance_that_the_model_was_trained_with(tmp_path):
    def parts(count, share, seed):
        rng, labels = torch.Generator().manual_seed(seed), (torch.arange(count) < share * count).long()
        return torch.randn(count, 3, 8, 8, generator=rng) + 0.17 * labels[:, None, None, None], labels

    model = fitted(toys.net(2), (parts(64, 0.5, seed) for seed in range(10, 110)))
    train, val = (TensorDataset(*parts(800, 0.04, seed)) for seed in (0, 1))
    folder = run(
        model, train, val=val, out=tmp_path / "run", **QUICK | {"train_epochs": 0, "remove": 1, "epochs": 3}
    )
    defects = parts(400, 1, 2)[0]
    before, after = (
        float(each(defects).argmax(1).float().mean()) for each in (model, infoprune.load(folder, model=model))
    )
    assert before > 0.75 and after > before - 0.1


@pytest.mark.parametrize(("classes", "mirrors"), [(2, 1), (4, 0)])
def test_images_are_mirrored_only_if_the_model_shows_that_to_be_harmless(tmp_path, classes, mirrors):
    """Of four angles, two are each other's mirror image."""
    pixels, labels = toys.stripes(192, classes)
    model = fitted(toys.net(classes), [(torch.from_numpy(pixels) / 127.5 - 1, torch.from_numpy(labels))] * 40)
    np.savez(tmp_path / "data.npz", x=pixels, y=labels)
    settings = QUICK | {"mean": 0.5, "std": 0.5, "train_epochs": 1, "remove": 1, "epochs": 1.5}
    folder = run(model, tmp_path / "data.npz", out=tmp_path / "auto", **settings)
    same = run(
        model, tmp_path / "data.npz", out=tmp_path / "given", augment="crop" + "-flip" * mirrors, **settings
    )
    for stage in ("stage_00", "stage_01"):
        assert (folder / stage / "train_log.csv").read_text() == (same / stage / "train_log.csv").read_text()


def test_a_single_epoch_of_small_images_is_augmented_only_when_asked(tmp_path):
    pixels, labels = toys.stripes(192, 2)
    model = fitted(toys.net(2), [(torch.from_numpy(pixels) / 127.5 - 1, torch.from_numpy(labels))] * 40)
    np.savez(data := tmp_path / "data.npz", x=pixels, y=labels)
    settings, logs = QUICK | {"mean": 0.5, "std": 0.5, "train_epochs": 0, "remove": 1, "epochs": 1}, {}
    for augment in ("auto", "none", "crop"):
        # A rule makes the same cut each time. The search would price it on shifted images too.
        folder = run(model, data, out=tmp_path / augment, augment=augment, select="rank", **settings)
        logs[augment] = (folder / "stage_01/train_log.csv").read_text()
    assert logs["auto"] == logs["none"] != logs["crop"]


@pytest.mark.parametrize(
    "order", [lambda main, side: (side, main), lambda main, side: [side.detach() * 2, main]]
)
def test_a_tuple_whose_main_output_is_in_doubt_is_refused_until_it_is_named(tmp_path, order):
    model = toys.net(ending=order)
    with pytest.raises(ValueError, match="--main-output"):
        toys.prune(model, tmp_path / "run")
    with pytest.raises(ValueError, match="may not be its main output"):
        infoprune.find_units(model, IMAGES)
    folder = toys.prune(model, tmp_path / "run", main_output=2, train_epochs=0)
    assert len(json.loads((folder / "units.json").read_text())) == 3
    assert torch.equal(infoprune.load(folder, 0, model=model)(TEST), model(TEST)[1])


def test_a_run_that_has_lost_its_checkpoint_keeps_its_task(tmp_path):
    torch.save(toys.net().state_dict(), weights := tmp_path / "weights.pt")
    settings = QUICK | {
        "train_epochs": 0,
        "epochs": 0,
        "remove": 1,
        "weights": weights,
        "out": tmp_path / "run",
    }
    run(toys.net(), TensorDataset(IMAGES), stop_after="score", **settings)
    weights.unlink()
    folder = run(toys.net(), TensorDataset(IMAGES), **settings)
    assert json.loads((folder / "run.json").read_text())["task"] == "match-outputs"
