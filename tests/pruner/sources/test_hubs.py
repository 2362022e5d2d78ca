"""Hub models: their own pixels, class names, types and versions."""

import dataclasses
import json
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import timm
import torch
import torchvision
import transformers
from harness import QUICK, flags, write_stripes
from PIL import Image
from zoo import ZOO, randomise

import infoprune
from infoprune.runs.reader import seal_of
from infoprune.sources import Request, build
from infoprune.sources.processors import preprocessing_of
from infoprune.stages.config.parsing import make_config
from infoprune.stages.data.feed import open_feeds
from infoprune.stages.data.reading import read_data
from infoprune.stages.model.image_input import preprocessing_for
from infoprune.stages.model.starting import starting_model

SIZES = [(224, 224), (301, 457), (500, 333), (40, 31), (900, 1203)]


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("photos") / "test" / "a"
    folder.mkdir(parents=True)
    for number, size in enumerate(SIZES):
        noise = np.random.default_rng(number).integers(256, size=(*size, 3), dtype=np.uint8)
        Image.fromarray(noise).save(folder / f"{number}.jpg")
    return folder


def started(settings):
    return starting_model(make_config(settings).source, None, Path())


def assert_same_pixels(photos, preprocessing, transform):
    data = read_data(make_config({"data": photos.parent.parent}).dataset, {})
    feed = open_feeds(data.splits, preprocessing, photos.parent.parent / ".cache", torch.device("cpu"), 0)[
        "test"
    ]
    expected = torch.stack([transform(Image.open(path)) for path in sorted(photos.iterdir())])
    torch.testing.assert_close(feed.batch(np.arange(len(SIZES)))[0], expected, atol=2e-5, rtol=1e-5)


@pytest.mark.parametrize(
    ("overlay", "size"),
    [
        ({}, None),
        ({}, 167),
        ({"crop_mode": "squash", "crop_pct": 0.9}, None),
        ({"crop_mode": "border", "interpolation": "lanczos"}, None),
        ({"input_size": (3, 128, 96)}, None),
    ],
)
def test_timm(photos, monkeypatch, overlay, size):
    model = timm.create_model("test_resnet", pretrained_cfg_overlay={"crop_pct": 0.875} | overlay)
    monkeypatch.setattr(timm, "create_model", lambda *_, **__: model)
    start = started({"model": "timm:test_resnet", "image_size": size})
    recipe = timm.data.resolve_model_data_config(model) | ({"input_size": (3, size, size)} if size else {})
    assert_same_pixels(photos, start.preprocessing, timm.data.create_transform(**recipe))


@pytest.mark.parametrize("name", ["resnet18", "mobilenet_v2", "efficientnet_b1"])
def test_torchvision(photos, name):
    start = started({"model": name})
    assert_same_pixels(
        photos, start.preprocessing, torchvision.models.get_model_weights(name).DEFAULT.transforms()
    )


def test_torchvisions_arguments_for_its_weights(monkeypatch, tmp_path):
    def small(_patch_size=None, *, weights, **options):
        size = weights.meta["min_size"][0] if weights else options.get("image_size", 224)
        classes = options.get("num_classes", 1000)
        return torchvision.models.VisionTransformer(size, 32, 1, 2, 8, 8, num_classes=classes)

    monkeypatch.setattr(torchvision.models.vision_transformer, "_vision_transformer", small)
    photos, settings = (
        write_stripes(tmp_path / "photos", 9),
        QUICK | {"train_epochs": 0, "stop_after": "score"},
    )
    out = infoprune.stages.run(
        "vit_b_16", photos, weights="IMAGENET1K_SWAG_E2E_V1", out=tmp_path / "run", **settings
    )
    assert infoprune.load(out, 0)(torch.zeros(1, 3, 384, 384)).shape == (1, 3)


PROCESSORS = [
    ("ViT", {}),
    ("DeiT", {}),
    ("Bit", {}),
    ("ConvNext", {"size": {"shortest_edge": 224}}),
    ("ConvNext", {}),
    ("EfficientNet", {"resample": 0, "image_std": [0.47, 0.48, 0.49]}),
    ("EfficientNet", {"rescale_offset": True, "rescale_factor": 1 / 127.5, "do_center_crop": True}),
    ("MobileViT", {"size": {"shortest_edge": 288}}),
    ("MobileViT", {}),
    ("MobileNetV2", {}),
    ("PoolFormer", {}),
    ("Levit", {}),
]


@pytest.mark.parametrize("backend", ["", "Pil"])
@pytest.mark.parametrize(("family", "options"), PROCESSORS)
def test_hugging_face(photos, family, options, backend):
    kind = getattr(transformers, f"{family}ImageProcessor{backend}", None) or pytest.skip(
        "an older transformers"
    )
    processor = kind(**options)
    preprocessing = preprocessing_for(make_config({}).source, preprocessing_of(processor), None, 3)
    assert_same_pixels(
        photos, preprocessing, lambda image: processor(image, return_tensors="pt").pixel_values[0].float()
    )


def test_a_timm_model_that_transformers_wraps(photos, tmp_path):
    model = timm.create_model("test_resnet")
    config = {"architecture": "test_resnet", "num_classes": 1000, "pretrained_cfg": model.pretrained_cfg}
    (tmp_path / "config.json").write_text(json.dumps(config))
    start = started({"model": f"hf:{tmp_path}"})
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    assert_same_pixels(photos, start.preprocessing, transform)
    safetensors.torch.save_file(model.state_dict(), tmp_path / "model.safetensors")
    assert build(f"hf:{tmp_path}", Request(pretrained=True)).output == "classes"
    assert build(f"hf:{tmp_path}", Request(3, pretrained=True)).new_head


def test_a_processor_that_cannot_be_followed_is_not_approximated():
    class Mirroring(transformers.ViTImageProcessor):
        def __call__(self, image, **options):
            return super().__call__(image.transpose(Image.Transpose.FLIP_LEFT_RIGHT), **options)

    assert preprocessing_of(Mirroring()) is None
    assert preprocessing_of(transformers.BitImageProcessor(do_center_crop=False)) is None


def test_with_no_processor_the_normalisation_is_asked_for(tmp_path, cli, refused):
    np.savez(tmp_path / "d.npz", x=np.zeros((4, 8, 8, 3), np.uint8), y=[0, 1, 2, 2])
    words = flags(model=hub_folder(tmp_path / "hub", ["x", "y", "z"]), data=tmp_path / "d.npz")
    (tmp_path / "hub/preprocessor_config.json").unlink()
    assert "no image processor. Give the --mean, --std" in refused("evaluate", *words)
    assert cli("evaluate", *words, "--mean", 0.5, "--std", 0.5).code == 0


def test_a_timm_folder_is_not_needed_to_build_its_model_again(tmp_path):
    model = timm.create_model("test_resnet", num_classes=1, act_layer="gelu").eval()
    timm.models._hub.save_for_hf(
        model, tmp_path / "hub", model_args={"act_layer": "gelu"}, safe_serialization=True
    )
    source, images = f"timm:local-dir:{tmp_path / 'hub'}", torch.randn(2, 3, 32, 32)
    with pytest.raises(ValueError, match="--task match"):
        build(source, Request(3, pretrained=True))
    built = build(source, Request(2, pretrained=True))
    (tmp_path / "hub").rename(tmp_path / "gone")
    again = build(source, Request(1, config=json.loads(json.dumps(built.config)))).model
    again.load_state_dict(built.model.state_dict())
    assert not built.new_head and torch.equal(again.eval()(images), model(images))


def hub_folder(path, names, dtype=torch.float32):
    """A model that always answers its first class."""
    model = randomise(ZOO["hf-vit"][0]())
    model.config.id2label, model.classifier = dict(enumerate(names)), torch.nn.Linear(48, len(names))
    model.config.label2id = {name: number for number, name in enumerate(names)}
    model.classifier.bias.data[0] = 100
    model.to(dtype).save_pretrained(path)
    transformers.ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained(path)
    return f"hf:{path}"


def test_classes_follow_the_models_names(tmp_path, cli, refused):
    write_stripes(write_stripes(tmp_path / "photos", 6, names=("ant", "bee")), 4, names=("sea_cat",))

    def words(*names):
        return [
            "evaluate",
            *flags(model=hub_folder(tmp_path / names[0], names), data=tmp_path / "photos"),
            "--json",
        ]

    assert json.loads(cli(*words("Sea cat, Felis marina", "Ant", "Bee")).out)["top1"] == 40
    assert "sea_cat" in refused(*words("cat", "ant", "bee"))


def test_numbers_with_a_gap_keep_the_hubs_head(tmp_path, cli):
    np.savez(tmp_path / "d.npz", x=np.zeros((4, 8, 8, 3), np.uint8), y=[0, 2, 2, 2])
    words = flags(model=hub_folder(tmp_path / "hub", ["x", "y", "z"]), data=tmp_path / "d.npz")
    assert json.loads(cli("evaluate", *words, "--json").out)["top1"] == 25


@pytest.mark.parametrize("dtype", [pytest.param(torch.float16, marks=pytest.mark.sweep), torch.bfloat16])
def test_half_precision_opens_and_another_version_is_named(tmp_path, cli, dtype):
    model, photos = (
        hub_folder(tmp_path / "hub", ["ant", "bee", "cat"], dtype),
        write_stripes(tmp_path / "photos"),
    )
    out = infoprune.stages.run(model, photos, out=tmp_path / "run", remove=1, **QUICK | {"train_epochs": 0})
    assert infoprune.load(out)(torch.zeros(1, 3, 32, 32)).dtype == torch.float32
    assert cli("export", out, "--to", tmp_path / "model.pt2").code == 0

    record = json.loads((out / "run.json").read_text())
    assert record["versions"]["transformers"] == transformers.__version__
    record["versions"]["transformers"] = "4.0.0"
    record["architecture"]["cuts_before"] = [{"move": "depth", "changes": {"vit.an.older.name": 0}}]
    del record["checksum"]
    (out / "run.json").write_text(json.dumps(record | {"checksum": seal_of(record)}))
    with pytest.raises(ValueError, match=r"pip install transformers==4\.0\.0"):
        infoprune.load(out)


def test_another_kind_of_model_is_named(tmp_path, refused):
    transformers.YolosConfig().save_pretrained(tmp_path)
    assert "of the kind yolos" in refused("units", "--model", f"hf:{tmp_path}")


@pytest.mark.parametrize("name", ["resnet18", "timm:test_resnet"])
def test_the_metadata_rebuilds_the_input_with_pillow_alone(photos, name):
    preprocessing = started({"model": name}).preprocessing
    stored = json.loads(json.dumps(dataclasses.asdict(preprocessing)))
    assert [stored["resize"][key] for key in ("mode", "library", "offset")] == [
        "shortest",
        "pillow",
        "nearest",
    ]

    def rebuilt(image):
        size = [int(stored["resize"]["to"][0] * side / min(image.size)) for side in image.size]
        image = image.resize(size, Image.Resampling[stored["interpolation"].upper()])
        left, top = (round((have - want) / 2) for have, want in zip(size, stored["size"][::-1], strict=True))
        pixels = np.asarray(image)[top : top + stored["size"][0], left : left + stored["size"][1]]
        return torch.tensor((pixels / 255 - stored["mean"]) / stored["std"]).permute(2, 0, 1).float()

    assert_same_pixels(photos, preprocessing, rebuilt)
