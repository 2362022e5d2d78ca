"""Model sources and checkpoints."""

import argparse
import functools
import http.server
import json
import sys
import threading
import zipfile

import pytest
import safetensors.torch
import torch
import transformers
from harness import QUICK, finish, flags, summary
from torch import nn
from torch.utils.data import TensorDataset
from zoo import ZOO, randomise

import infoprune
from infoprune.sources import Request, build
from infoprune.sources.matching import load_weights
from infoprune.sources.weights import plain_state, read_weights
from infoprune.stages import run


def resnet20(classes=10):
    return randomise(build("resnet20", Request(classes, 1)).model)


def loads(path, state, **options):
    model = build("resnet20", Request(10, 1)).model
    load_weights(model, read_weights(path, **options), path)
    return all(torch.equal(value, state[key]) for key, value in model.state_dict().items())


@pytest.mark.parametrize("container", [None, "state_dict", "model", "net"])
@pytest.mark.parametrize("prefix", ["", "module.", "_orig_mod.", "module._orig_mod."])
def test_checkpoints_as_people_save_them(tmp_path, container, prefix):
    state = resnet20().state_dict()
    saved = {prefix + key: value for key, value in state.items() if "num_batches" not in key}
    saved = {container: saved, "args": argparse.Namespace(lr=0.1), "epoch": 3} if container else saved
    torch.save(saved, tmp_path / "w.pt", _use_new_zipfile_serialization=bool(prefix))
    assert loads(tmp_path / "w.pt", state)


def test_cuda_tensors_load_without_a_gpu(tmp_path, monkeypatch):
    state = resnet20().state_dict()
    monkeypatch.setattr(torch.serialization, "location_tag", lambda _storage: "cuda:0")
    torch.save(state, tmp_path / "w.pt")
    with zipfile.ZipFile(tmp_path / "w.pt") as archive:
        assert b"cuda:0" in archive.read("w/data.pkl")
    assert loads(tmp_path / "w.pt", state)


def test_channels_last_and_shared_tensors_are_saved(tmp_path):
    model = resnet20().to(memory_format=torch.channels_last)
    model.layer1[1].conv1.weight = model.layer1[0].conv1.weight
    safetensors.torch.save_file(plain_state(model), tmp_path / "w.bin")
    assert loads(tmp_path / "w.bin", model.state_dict())


def test_a_pickled_module_needs_consent(tmp_path, refused):
    model = resnet20()
    torch.save(model, tmp_path / "w.pt")
    assert "--allow-pickle" in refused("units", "--model", "resnet20", "--weights", tmp_path / "w.pt")
    assert loads(tmp_path / "w.pt", model.state_dict(), allow_pickle=True)


def test_unfit_weights_are_refused(tmp_path, refused, digits):
    path = tmp_path / "w.pt"
    given = ["--weights", path, "--data", digits, "--out", tmp_path / "run"]
    assert "does not exist" in refused("run", *given)
    path.write_text("<html>Not found</html>")
    assert "no checkpoint" in refused("run", *given)
    torch.save(resnet20(100).state_dict(), path)
    assert "has 100 classes, but the data has 10" in refused("run", *given)
    assert "missing: layer1.3.conv1.weight" in refused("run", "--model", "resnet32", *given)
    assert not (tmp_path / "run").exists()


def test_weights_from_a_url(tmp_path, trained, cli, refused, finished):
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=finished / "stage_00")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        words = ["evaluate", "--model", "resnet20", "--data", trained["data"], "--json", "--weights"]
        result, message = cli(*words, f"{url}/model.safetensors"), refused(*words, f"{url}/absent")
        server.shutdown()
    assert json.loads(result.out)["top1"] == summary(finished)["stages"][0]["test_top1"]
    assert "Could not download" in message


def test_names_get_suggestions_and_extras_their_command(refused, monkeypatch):
    assert "Did you mean resnet56" in refused("units", "--model", "resnt56")
    assert "Did you mean convnext_tiny" in refused("units", "--model", "timm:convnxt_tiny")
    monkeypatch.setitem(sys.modules, "timm", None)
    assert 'pip install ".[timm]"' in refused("units", "--model", "timm:resnet18")


def test_units_command(cli, refused, tmp_path):
    listed = json.loads(cli("units", "--model", "resnet56", "--json").out)
    # Two 3×3 convolutions of 16 channels at 32×32, and two BatchNorms.
    first = {"name": "layer1.0", "macs": 2 * 9 * 16 * 16 * 1024, "params": 2 * (9 * 256 + 32)}
    assert listed["units"][0] == first | {"removable": True, "reason": None}
    assert listed["macs"] - listed["deepest_cut"]["macs"] == 27 * 16 * 1024 + 640
    assert "The most that can go is 8 units" in cli("units", "--model", "timm:resnet18.a1_in1k").out
    plain = ["--model", "squeezenet1_1", "--image-size", "32"]
    first_line, _, moves = cli("units", *plain).out.partition("\n")
    assert first_line == "This model has no skip connections, so it has no units to remove."
    assert "With --shrink:" in moves
    assert "no skip connections" in refused("run", *plain, "--out", tmp_path / "run")


def test_own_file_with_its_own_metrics_module(tmp_path, digits, cli, refused):
    (tmp_path / "metrics.py").write_text("WIDTH = 10\n")
    (tmp_path / "net.py").write_text(
        "import metrics, torchvision\n"
        "def make():\n"
        "    return torchvision.models.DenseNet(4, (3,), 8, num_classes=metrics.WIDTH)\n"
    )
    source, out = f"{tmp_path}/net.py:make", tmp_path / "run"
    finish(["run", *flags(model=source, data=digits, out=out, remove=1, **QUICK)])
    (tmp_path / "net.py").rename(tmp_path / "moved.py")
    (tmp_path / "net.py").write_text("raise SystemExit('opening a folder ran its code')")
    with pytest.raises(ValueError, match="never runs"):
        infoprune.load(out)
    assert "--architecture" in refused("evaluate", out)
    output = finish(["evaluate", out, "--architecture", f"{tmp_path}/moved.py:make"])
    assert f"{summary(out)['stages'][1]['test_top1']:.2f}" in output


def test_a_hub_model_gets_a_new_head_and_its_own_preprocessing(tmp_path, digits, cli):
    hub, out = tmp_path / "hub", tmp_path / "run"
    ZOO["hf-vit"][0]().save_pretrained(hub)
    transformers.ViTImageProcessor(size={"height": 32, "width": 32}, image_std=[0.25] * 3).save_pretrained(
        hub
    )
    result = cli("run", *flags(model=f"hf:{hub}", data=digits, out=out, remove=2, **QUICK), "--mean", "0.1")
    assert "gets a new head" in result.err
    preprocessing = json.loads((out / "run.json").read_text())["preprocessing"]
    assert [preprocessing[key] for key in ("size", "mean", "std")] == [[32, 32], [0.1] * 3, [0.25] * 3]
    assert summary(out)["stages"][0]["test_top1"] > 30
    hub.rename(tmp_path / "gone")
    assert infoprune.load(out)(torch.zeros(2, 3, 32, 32)).shape == (2, 10)


def test_a_module_and_datasets_from_python(tmp_path):
    model = resnet20(3)
    before = plain_state(model)
    labels = torch.arange(3).repeat(30)
    images = torch.randn(90, 1, 8, 8) + labels[:, None, None, None]
    data, test = TensorDataset(images[:60], labels[:60]), TensorDataset(images[60:], labels[60:])
    chance = torch.get_rng_state()
    out = run(nn.DataParallel(model), data, test=test, out=tmp_path / "run", remove=2, **QUICK)
    assert torch.equal(torch.get_rng_state(), chance)
    assert all(torch.equal(value, before[key]) for key, value in model.state_dict().items())
    right = infoprune.load(out, model=model)(images[60:]).argmax(1) == labels[60:]
    assert 100 * right.double().mean() == pytest.approx(summary(out)["stages"][1]["test_top1"])
    with pytest.raises(ValueError, match="4 classes, but the data has 3"):
        run(resnet20(4), data, out=tmp_path / "other")


def test_an_earlier_run_is_pruned_further(finished, digits, tmp_path):
    out = run(finished, digits, out=tmp_path / "run", remove=2, **QUICK | {"train_epochs": None})
    earlier, later = summary(finished)["stages"][-1], summary(out)["stages"]
    assert later[0]["test_top1"] == earlier["test_top1"]
    example = torch.zeros(1, 1, 8, 8)
    names = [
        {unit.name for unit in infoprune.find_units(infoprune.load(*each), example)}
        for each in ((finished, 0), (out,))
    ]
    assert names[1] == names[0] - {*earlier["removed"], *later[1]["removed"]}
    assert len(names[1]) == 3
