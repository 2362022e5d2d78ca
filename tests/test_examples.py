"""The programs in examples/, run as written, and their exports."""

import runpy

import numpy as np
import onnxruntime
import pytest
import torch
from harness import ROOT, summary

import infoprune


def run_example(name):
    found = runpy.run_path(str(ROOT / "examples" / f"{name}.py"), run_name="__main__")
    folder, task = found["folder"], found["task"]
    start, *_, end = summary(folder)["stages"]
    pruned, key = infoprune.load(folder, model=found["model"]), f"val_{task.name.replace(' ', '_')}"
    with torch.no_grad():
        assert start[key] == pytest.approx(float(task.metric(found["model"].eval(), found["val"])), abs=1e-3)
        assert end[key] == pytest.approx(float(task.metric(pruned, found["val"])), abs=1e-3)
    assert end["macs"] <= start["macs"] / 2 and end[key] > 0.8 * start[key] > 30
    return found, pruned


def exported(found, builder, cli, tmp_path):
    (tmp_path / "net.py").write_text(
        f"import runpy\ndef build():\n    return runpy.run_path({found['__file__']!r})[{builder!r}]([], 0)\n"
    )
    result = cli("export", found["folder"], "--to", "m.onnx", "--architecture", "net.py:build")
    assert result.code == 0, result.err
    return onnxruntime.InferenceSession("m.onnx")


@pytest.fixture(autouse=True)
def elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_detector(cli, tmp_path):
    found, pruned = run_example("detector")
    images = pruned.transform([torch.rand(3, 64, 96) for _ in range(3)])[0].tensors
    wanted = pruned.head(list(pruned.backbone(images).values()))
    served = exported(found, "trained_detector", cli, tmp_path).run(list(wanted), {"images": images.numpy()})
    for own, other in zip(served, wanted.values(), strict=True):
        np.testing.assert_allclose(own, other.detach(), atol=1e-3)


def test_the_segmenter():
    _, pruned = run_example("segmenter")
    assert pruned(torch.rand(1, 3, 64, 80))["out"].shape == (1, 3, 64, 80)


def test_question_answering(cli, tmp_path):
    found, pruned = run_example("question_answering")
    batch = found["collate"](found["passages"](5))
    inputs = {name: batch[name][:, :9].numpy() for name in ("input_ids", "attention_mask")}
    wanted = pruned(**{name: torch.from_numpy(each) for name, each in inputs.items()})
    served = exported(found, "trained_reader", cli, tmp_path).run(["start_logits", "end_logits"], inputs)
    np.testing.assert_allclose(
        served, torch.stack([wanted.start_logits, wanted.end_logits]).detach(), atol=1e-3
    )
