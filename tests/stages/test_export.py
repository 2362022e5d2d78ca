import subprocess
import sys

import numpy as np
import pytest
import torch
import torchvision
import toys
from harness import QUICK, flags
from torch.utils.data import TensorDataset
from zoo import ZOO, randomise

import infoprune
from infoprune.backends import BACKENDS
from infoprune.backends.clock import Clock
from infoprune.backends.timing import Timing
from infoprune.runs.reader import RunFiles
from infoprune.stages import run
from infoprune.stages.export.model_file import checked_export
from infoprune.stages.setup.reach import can_export

CONSUMER = """
import json, sys
sys.modules["infoprune"] = None
import numpy, onnxruntime, torch
images, expected = numpy.load("images.npy"), numpy.load("logits.npy")
session = onnxruntime.InferenceSession("model.onnx")
extras = {"classes": "", "preprocessing": ""}
module = torch.export.load("model.pt2", extra_files=extras).module()
for size in (1, 5):
    batch = images[:size]
    for logits in session.run(None, {"images": batch})[0], module(torch.tensor(batch)).detach():
        numpy.testing.assert_allclose(logits, expected[:size], rtol=1e-3, atol=1e-4)
for metadata in session.get_modelmeta().custom_metadata_map, extras:
    assert json.loads(metadata["classes"]) == list("0123456")
    assert json.loads(metadata["preprocessing"])["size"] == [32, 32]
"""
SMALL = {
    "resnet": lambda: torchvision.models.ResNet(torchvision.models.resnet.BasicBlock, [2, 1, 1, 1], 7),
    "densenet": lambda: torchvision.models.DenseNet(4, (3, 2), 8, num_classes=7),
    "convnext": ZOO["hf-convnext"][0],
    "vit": lambda: torchvision.models.VisionTransformer(32, 8, 2, 2, 16, 32, num_classes=7),
}


@pytest.mark.parametrize(
    "name",
    ["vit", *(pytest.param(each, marks=pytest.mark.sweep) for each in ("resnet", "densenet", "convnext"))],
)
def test_exports_run_without_infoprune(name, tmp_path):
    model, images = randomise(SMALL[name]()), torch.randn(28, 3, 32, 32)
    data = TensorDataset(images, torch.arange(28) % 7)
    out = run(
        model,
        data,
        out=tmp_path / "run",
        remove=3,
        select="random",
        **QUICK | {"train_epochs": 0, "epochs": 0},
    )
    for form in ("onnx", "pt2"):
        content, _ = checked_export(infoprune.load(out, model=model), RunFiles(out).run(), BACKENDS[form]())
        (tmp_path / f"model.{form}").write_bytes(content)
    assert len(list(tmp_path.glob("model.*"))) == 2
    np.save(tmp_path / "images.npy", images)
    np.save(tmp_path / "logits.npy", infoprune.load(out, model=model)(images).detach())
    consumer = subprocess.run([sys.executable, "-c", CONSUMER], cwd=tmp_path, capture_output=True, text=True)
    assert consumer.returncode == 0, consumer.stderr


def test_the_export_command_keeps_only_a_file_that_matches(finished, tmp_path, cli, refused, monkeypatch):
    path = tmp_path / "model.pt2"
    assert "× as fast" in cli("export", finished, *flags(format="pt2", to=path)).out
    before, honest = path.read_bytes(), BACKENDS["pt2"].open
    monkeypatch.setattr(BACKENDS["pt2"], "open", lambda *given: lambda images: 1.01 * honest(*given)(images))
    result = cli("export", finished, "--stage", 1, "--to", path)
    assert result.code == 1 and "is not kept" in result.err and path.read_bytes() == before
    assert "not overwritten" in refused("export", finished, "--format", "onnx", "--to", finished / "run.json")
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    assert 'pip install ".[onnx]"' in refused("export", finished, "--to", tmp_path / "model.onnx")


@pytest.mark.filterwarnings("ignore:The validation images")
def test_an_export_warns_if_its_timing_differs_from_the_runs(tmp_path, cli, monkeypatch):
    def time_at(speedup):
        timing = Timing([speedup, 1.0], (speedup, speedup))
        monkeypatch.setattr(Clock, "time_served", lambda *_, **__: timing)

    time_at(2.0)
    folder = toys.prune(toys.net(), tmp_path / "run", runtime="pt2", latency_threads=1, train_epochs=0)
    warned = []
    for speedup, threads in (2.2, 1), (1.5, 1), (2.5, 1), (1.5, 2):
        time_at(speedup)
        result = cli(
            "export",
            folder,
            *flags(to=tmp_path / "a.pt2", latency_threads=threads, architecture=f"{toys.__file__}:Net"),
        )
        warned.append("The run timed it at 2.00×" in result.err)
    assert warned == [False, True, True, False]


def test_an_operator_that_onnx_lacks_is_named():
    class Special(torch.nn.Module):
        def forward(self, x):
            return torch.special.bessel_j0(x).flatten(1)

    with pytest.raises(RuntimeError, match=r"no operator for \w+\.\w*bessel_j0") as caught:
        BACKENDS["onnx"]().export(Special(), torch.zeros(2, 3, 4, 4), {})
    assert "\x1b" not in str(caught.value)


class Branching(toys.Net):
    """Its path depends on its values, which no export can follow."""

    def forward(self, x):
        return super().forward(x if x.mean() > 0 else x + 0)


@pytest.mark.parametrize("runtime", ["torch", "onnx"])
def test_a_model_that_cannot_be_exported_is_found_before_any_training(tmp_path, monkeypatch, cli, runtime):
    monkeypatch.setattr("infoprune.stages.session.can_export", can_export)
    if runtime == "onnx":
        with pytest.raises(ValueError, match=r"cannot be exported as onnx.*--runtime torch"):
            toys.prune(Branching(), tmp_path / "run", runtime=runtime)
        assert not (tmp_path / "run").exists()
        return
    with pytest.warns(UserWarning, match="served only in PyTorch"):
        toys.prune(model := Branching(), tmp_path / "run", stop_after="score")
    shown = cli("inspect", toys.prune(model, tmp_path / "run")).out
    assert "infoprune.load(" in shown and "infoprune export" not in shown
