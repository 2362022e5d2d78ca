"""Each file of a finished run, lost or cut short."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import toys
from harness import QUICK, differences, summary, truncate

import infoprune

SOURCE = f"{toys.__file__}:Net"
IMAGES = torch.randn(2, 3, 12, 12, generator=torch.Generator().manual_seed(0))
OF_EVERY_STAGE = [
    "stage.json",
    "model.safetensors",
    "train_log.csv",
    "predictions.npy",
    "quality.npy",
    "plan.json",
]
OF_EVERY_STAGE += ["layers.json", "evidence.npz"]
FILES = [
    "run.json",
    "units.json",
    "summary.json",
    "report.html",
    *(f"stage_00/{name}" for name in OF_EVERY_STAGE),
]
FILES += [
    f"stage_0{n}/{name}"
    for n in (1, 2)
    for name in (
        *OF_EVERY_STAGE,
        "scores.npy",
        "losses.npy",
        "costs.npz",
        "prices.json",
        "channels.npz",
        "policy.npy",
    )
]


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    folder = tmp_path_factory.mktemp("loss")
    np.savez(folder / "d.npz", **dict(zip("xy", toys.stripes(90), strict=True)))
    return infoprune.stages.run(SOURCE, folder / "d.npz", out=folder / "run", remove=2, stages=2, **QUICK)


def test_these_are_all_the_files(whole):
    assert {str(path.relative_to(whole)) for path in whole.rglob("[!.]*") if path.is_file()} == set(FILES)


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        *((name, each) for name in FILES for each in (Path.unlink, truncate)),
        *((f"stage_0{n}", shutil.rmtree) for n in range(3)),
    ],
)
def test_each_command_gives_the_right_model_or_names_the_file(
    whole, tmp_path, cli, monkeypatch, name, damage
):
    folder, exported = shutil.copytree(whole, tmp_path / "run"), []
    damage(folder / name)
    expected = infoprune.load(whole, model=toys.Net())(IMAGES)

    def worked(result):
        assert result.code == 0 or (result.code == 2 and name in result.err), result.err
        return result.code == 0

    try:
        assert torch.equal(infoprune.load(folder, model=toys.Net())(IMAGES), expected)
    except ValueError as error:
        assert name in str(error)
    # Which model reaches the exporter is what is in doubt here, and exporting each would take minutes.
    monkeypatch.setattr(
        "infoprune.stages.cli.export.checked_export", lambda model, *_, **__: (exported.append(model), 1 / 0)
    )
    try:
        assert not worked(cli("export", folder, "--architecture", SOURCE, "--to", tmp_path / "model.pt2"))
    except ZeroDivisionError:
        assert torch.equal(exported[0](IMAGES), expected)
    if worked(result := cli("evaluate", folder, "--architecture", SOURCE, "--json")):
        assert json.loads(result.out)["params"] == summary(whole)["stages"][2]["params"]
    if worked(cli("resume", folder)):
        assert differences(folder, whole) == [] and "</html>" in (folder / "report.html").read_text()
    else:
        assert name not in ("units.json", "summary.json", "report.html", "stage_02")


def test_an_unfinished_run_says_which_stage_it_gives(whole, tmp_path):
    folder = shutil.copytree(whole, tmp_path / "run")
    shutil.rmtree(folder / "stage_02")
    assert infoprune.load(folder, 1, model=toys.Net())
    (folder / "summary.json").unlink()
    with pytest.warns(UserWarning, match="lacks stage_02, so this is stage 1"):
        infoprune.load(folder, model=toys.Net())
