"""Whole runs on signals, volumes, several inputs, and images with no labels."""

import json
import shutil

import numpy as np
import onnxruntime
import pytest
import torch
import transformers
from harness import QUICK, fill, summary, write_stripes
from torch import nn
from torch.utils.data import TensorDataset
from toys import Signals

import infoprune
from infoprune.backends import BACKENDS
from infoprune.forward.inputs import call, named
from infoprune.runs.reader import RunFiles
from infoprune.stages import run
from infoprune.stages.config.parsing import make_config
from infoprune.stages.data.formats.datasets import read_dataset
from infoprune.stages.data.reading import read_data
from infoprune.stages.export.model_file import checked_export

pytestmark = pytest.mark.filterwarnings("ignore:The model's accuracy")
MIX = QUICK | {"train_epochs": None, "shrink": "all", "cut_macs": 0.5}


@pytest.mark.parametrize("form", ["signal", "volume", "tuple", "dict", "unlabelled"])
def test_a_users_own_inputs(tmp_path, form):
    torch.manual_seed(0)
    model = Signals(nn.Conv3d if form == "volume" else nn.Conv1d)
    labels, facts = torch.arange(60) % 3, torch.randn(60, 3)
    x = torch.randn(60, 2, *((4, 4, 4) if form == "volume" else (20,)))
    inputs, data = {
        "tuple": ((x, facts), TensorDataset(x, facts, labels)),
        "dict": (
            {"signal": x, "facts": facts},
            [{"signal": a, "facts": b, "label": c} for a, b, c in zip(x, facts, labels, strict=True)],
        ),
        "unlabelled": ((x, facts), TensorDataset(x, facts)),
    }.get(form, (x, TensorDataset(x, labels)))
    folder = run(model, data, test=data, keep_copies=True, out=tmp_path / "run", **MIX)
    pruned, result = infoprune.load(folder, model=model), summary(folder)["stages"][1]
    output = call(pruned, inputs).detach()
    labels = call(model, inputs).argmax(1) if form == "unlabelled" else labels
    assert result["test_top1"] == pytest.approx(100 * (output.argmax(1) == labels).double().mean().item())
    assert result["params"] == sum(each.numel() for each in pruned.parameters())
    (tmp_path / "model.onnx").write_bytes(
        checked_export(pruned, RunFiles(folder).run(), BACKENDS["onnx"]())[0]
    )
    arrays = {name: each.numpy() for name, each in named(inputs).items()}
    served = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, arrays)[0]
    np.testing.assert_allclose(served, output, atol=1e-4)


def test_what_an_item_holds():
    class Two(nn.Module):
        def forward(self, image, age):
            return image

    def read(item, model):
        data = read_dataset([item(n) for n in range(6)], "train", model)
        return type(data.any_samples).__name__, data.classes

    signal, image, plain = torch.zeros(2, 20), torch.zeros(3, 8, 8), nn.Conv2d(3, 3, 1)
    tensors, images = ("DatasetTensors", ["0", "1"]), ("DatasetImages", ["0", "1"])
    assert read(lambda n: (signal, 10 + n, n % 2), Signals(nn.Conv1d)) == tensors
    assert read(lambda n: (image, torch.ones(1), n % 2), Two()) == tensors
    assert read(lambda n: {"image": image, "age": n, "label": n % 2}, Two()) == tensors
    assert read(lambda n: (image, n % 2, f"{n}.png"), plain) == images
    assert read(lambda n: (image.tolist(), n % 2), plain) == images
    assert read(lambda n: {"image": image, "id": n, "target": n % 2}, plain) == images
    assert read(lambda n: image, plain) == ("DatasetImages", [])


def test_folders_that_only_look_flat(tmp_path):
    vehicles = fill(tmp_path / "vehicles", ["car", "train"])
    assert read_data(make_config({"data": vehicles}).dataset, {}).classes == ["car", "train"]
    assert len(read_data(make_config({"data": vehicles}).dataset, {}, task="match").splits["train"]) == 8
    for name, numbers in {"train": (0, 1, 2), "test": (3,)}.items():
        rows = (f"{each}/{n}.png,{each}\n" for each in ("car", "train") for n in numbers)
        (fill(tmp_path / "listed/all", ["car", "train"]).parent / f"{name}.csv").write_text("".join(rows))
    splits = read_data(make_config({"data": tmp_path / "listed"}).dataset, {}, task="match").splits
    assert {name: len(each) for name, each in splits.items()} == {"train": 6, "test": 2}


def test_a_sample_of_another_shape_is_named(tmp_path):
    data = [(torch.zeros(2, 20 + (n == 7)), n % 3) for n in range(30)]
    with pytest.raises(ValueError, match=r"Item 7 of the Dataset has input float32 \[2, 21\]"):
        run(Signals(nn.Conv1d), data, out=tmp_path / "run", **MIX)


def flat_folder(root):
    (root / "flat").mkdir()
    for path in write_stripes(root / "stripes", 60).glob("*/*.png"):
        shutil.copy(path, root / "flat")
    return root / "flat"


def test_a_flat_folder_of_images_is_matched(tmp_path, trained, cli, refused):
    folder = run(out=tmp_path / "run", **trained | {"data": flat_folder(tmp_path), "remove": 2})
    assert summary(folder)["metric"] == "agreement" and summary(folder)["stages"][0]["val_top1"] == 100
    assert "agreement" in cli("evaluate", folder).out
    assert "must be trained already" in refused("run", "--data", tmp_path / "flat", "--out", tmp_path / "b")


def test_labels_have_no_say_in_a_match(tmp_path, trained):
    arrays = dict(np.load(trained["data"]))
    np.savez(tmp_path / "shuffled.npz", **arrays | {"y_train": arrays["y_train"][::-1]})
    first, second = (
        run(out=tmp_path / str(n), **trained | {"data": data, "task": "match", "remove": 2, "epochs": 2})
        for n, data in enumerate((trained["data"], tmp_path / "shuffled.npz"))
    )
    assert summary(first)["stages"][1]["test_top1"] > 80
    assert len({(each / "stage_01/model.safetensors").read_bytes() for each in (first, second)}) == 1


@pytest.mark.sweep
def test_an_image_encoder_keeps_its_neighbours(tmp_path, cli):
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "mlp_ratio": 2}
    torch.manual_seed(0)
    model = transformers.Dinov2Model(transformers.Dinov2Config(image_size=32, patch_size=8, **sizes)).eval()
    model.save_pretrained(tmp_path / "hub")
    transformers.ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained(tmp_path / "hub")
    settings = MIX | {"val_share": 0.4, "cut_macs": 0.3}
    folder = run(f"hf:{tmp_path / 'hub'}", flat_folder(tmp_path), out=tmp_path / "run", **settings)
    images = torch.randn(2, 3, 32, 32)
    torch.testing.assert_close(infoprune.load(folder, 0)(images), model(images).pooler_output)
    assert (
        json.loads(cli("evaluate", folder, "--json").out)["agreement"]
        == summary(folder)["stages"][1]["val_top1"]
    )
    for words in (["--to", tmp_path / "m.onnx"], ["--format", "hf", "--to", tmp_path / "out"]):
        assert cli("export", folder, *words).code == 0
    assert onnxruntime.InferenceSession(tmp_path / "m.onnx").get_outputs()[0].name == "embeddings"
