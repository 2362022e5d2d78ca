import gzip
import io
import pickle
import shutil
import struct
import tarfile
import urllib.error
import zipfile
import zlib
from pathlib import Path

import numpy as np
import pytest
import scipy.io
import torch
import torchvision
from harness import QUICK, differences, fill, flags, truncate
from PIL import Image

from infoprune.runs.records import Preprocessing
from infoprune.stages import run
from infoprune.stages.config.parsing import make_config
from infoprune.stages.data.feed import Order, open_feeds
from infoprune.stages.data.formats import npz, published
from infoprune.stages.data.holding_out import held_out
from infoprune.stages.data.images import files
from infoprune.stages.data.images.views import draw_views, shifted, zoomed
from infoprune.stages.data.reading import read_data
from infoprune.stages.data.rounds import draw_round

RAW = Preprocessing((8, 8), (0.0,) * 3, (1 / 255,) * 3)


def read(data, seed=0, **settings):
    return held_out(read_data(make_config({"data": data, **settings}).dataset, {}), None, 0.1, seed)[0]


def pixels(data, split, cache, preprocessing=RAW):
    feed = open_feeds({split: data.splits[split]}, preprocessing, cache, torch.device("cpu"), 1)[split]
    return next(feed.batches([Order(np.arange(len(feed)))]))[0]


def test_clutter_is_ignored(tmp_path):
    fill(tmp_path, ["cat", "dog", ".ipynb_checkpoints", "__MACOSX"])
    fill(tmp_path / "cat", [".ipynb_checkpoints"])
    for name in ("cat/._0.jpg", "cat/.DS_Store", "dog/Thumbs.db", "dog/notes.txt", ".DS_Store"):
        (tmp_path / name).write_text("clutter")
    data = read(tmp_path)
    assert (data.classes, sum(map(len, data.splits.values()))) == (["cat", "dog"], 8)


@pytest.mark.parametrize(("train", "val"), [("train", "val"), ("Train", "valid"), ("training", "Validation")])
def test_split_names_and_a_class_missing_from_val(tmp_path, train, val):
    fill(tmp_path / train, "abc")
    fill(tmp_path / val, "ac", 2)
    data = read(tmp_path)
    assert (data.splits["val"].labels.tolist(), data.val_is_cut) == ([0, 0, 2, 2], False)


def test_without_split_folders_the_split_is_seeded_and_stratified(tmp_path):
    fill(tmp_path, "abc", 20)
    first, again, other = (read(tmp_path, seed=seed).splits for seed in (0, 0, 1))
    assert np.bincount(first["val"].labels).tolist() == [2, 2, 2]
    assert sorted([*first["train"].rows, *first["val"].rows]) == list(range(60))
    assert first["val"].rows.tolist() == again["val"].rows.tolist() != other["val"].rows.tolist()


def test_a_class_may_be_called_train(tmp_path):
    assert read(fill(tmp_path, ["bus", "train"])).classes == ["bus", "train"]


def test_pixels_and_normalised_floats_do_not_mix(tmp_path):
    ready = torch.utils.data.TensorDataset(torch.randn(4, 3, 8, 8), torch.arange(4) % 2)
    with pytest.raises(ValueError, match="in one form"):
        run("resnet20", fill(tmp_path, "ab"), val=ready)


def test_a_dataset_with_random_transforms_gives_the_same_run_on_any_loader(tmp_path):
    steps = [torchvision.transforms.RandomCrop(8, 2), torchvision.transforms.ToTensor()]
    data = torchvision.datasets.ImageFolder(
        fill(tmp_path / "images", "abc", 14), torchvision.transforms.Compose(steps)
    )
    runs = [
        run("resnet20", data, out=tmp_path / str(count), loader_workers=count, remove=1, **QUICK)
        for count in (0, 2)
    ]
    assert differences(*runs) == []


def test_explicit_val_and_test_folders(tmp_path):
    train, val = fill(tmp_path / "a", "xyz"), fill(tmp_path / "b", "z", 2)
    data = read(train, val=val, test=fill(tmp_path / "c", "yz", 1))
    assert [data.splits[name].labels.tolist() for name in ("val", "test")] == [[2, 2], [1, 2]]
    with pytest.raises(ValueError, match="unknown classes: w"):
        read(train, val=fill(val, "w"))


def test_class_order_is_image_folders_and_can_be_overridden(tmp_path):
    root = fill(tmp_path / "images", ["1", "2", "10"])
    assert read(root).classes == torchvision.datasets.ImageFolder(root).classes == ["1", "10", "2"]
    (tmp_path / "order.txt").write_bytes(b"\xef\xbb\xbf1\r\n2\r\n10\r\n")
    for classes in ("1,2,10", tmp_path / "order.txt"):
        data = read(root, classes=classes)
        brightness = pixels(data, "train", tmp_path).mean((1, 2, 3))
        assert (brightness // 60).tolist() == data.splits["train"].labels.tolist()


def test_images_are_read_as_a_person_sees_them(tmp_path):
    upright = np.zeros((16, 16, 3), np.uint8)
    upright[:8] = 255
    exif = Image.Exif()
    exif[0x0112] = 6
    folder = tmp_path / "images" / "test" / "a"
    folder.mkdir(parents=True)
    Image.fromarray(upright).rotate(90).save(folder / "0.JPG", exif=exif, quality=100)
    red = Image.new("RGB", (30, 20), (200, 0, 0))
    red.convert("CMYK").save(folder / "1.jfif", "JPEG", quality=100)
    red.quantize(2).save(folder / "2.gif")
    red.resize((9, 50)).save(folder / "3.webp", lossless=True)
    Image.new("RGBA", (8, 8), (0, 0, 0, 0)).save(folder / "4.png")
    Image.new("L", (8, 8), 77).save(folder / "5.bmp")
    Image.fromarray(np.full((8, 8), 100 * 257, np.uint16)).save(folder / "6.png")
    images = pixels(read(tmp_path / "images"), "test", tmp_path)
    assert images[0, :, :3].min() > 240 and images[0, :, 5:].max() < 15
    expected = torch.tensor([[200.0, 0, 0]] * 3 + [[255] * 3, [77] * 3, [100] * 3])
    torch.testing.assert_close(images[1:].mean((2, 3)), expected, atol=2, rtol=0)


@pytest.mark.parametrize("cached_bytes", [files.CACHED_BYTES, 0], ids=["cached", "streamed"])
def test_unreadable_files_are_named_before_any_work(tmp_path, refused, monkeypatch, cached_bytes):
    monkeypatch.setattr(files, "CACHED_BYTES", cached_bytes)
    root = fill(tmp_path / "images", "ab", 70)
    Image.effect_noise((64, 64), 50).save(root / "a" / "cut.jpg")
    truncate(root / "a" / "cut.jpg")
    Image.open(root / "a" / "cut.jpg").verify()
    (root / "b" / "photo.heic").write_bytes(b"\0\0\0\x18ftypheic")
    message = refused("run", "--data", root, "--image-size", 8, "--out", tmp_path / "run")
    assert "cut.jpg" in message and "photo.heic" in message
    assert not (tmp_path / "run").exists()


def test_streaming_gives_the_same_run_as_the_cache(tmp_path, monkeypatch):
    root = fill(tmp_path / "images", "abc", 14)
    cached = run("resnet20", root, out=tmp_path / "cached", remove=1, **QUICK)
    monkeypatch.setattr(files, "CACHED_BYTES", 0)
    streamed = run("resnet20", root, out=tmp_path / "streamed", remove=1, loader_workers=2, **QUICK)
    assert differences(streamed, cached) == []


def test_the_cache_follows_content_and_survives_damage(tmp_path):
    root = fill(tmp_path / "images" / "test", "a", 1, "{}.bmp")
    first = pixels(read(root.parent), "test", tmp_path)
    (cached,) = (tmp_path / "decoded").glob("*.npy")
    cached.write_bytes(cached.read_bytes()[:-1] + b"\xff")
    assert torch.equal(pixels(read(root.parent), "test", tmp_path), first)
    Image.new("RGB", (8, 8), "white").save(root / "a" / "0.bmp")
    assert pixels(read(root.parent), "test", tmp_path).min() == pytest.approx(255)


def test_size_limits(tmp_path, refused, monkeypatch):
    root = fill(tmp_path / "images", "ab")
    header = b"IHDR" + struct.pack(">IIBBBBB", 20_000, 20_000, 8, 2, 0, 0, 0)
    small = (root / "a" / "0.png").read_bytes()
    (root / "a" / "0.png").write_bytes(
        small[:12] + header + struct.pack(">I", zlib.crc32(header)) + small[33:]
    )
    assert "limit of 250 megapixels" in refused("run", "--data", root)
    assert "limit of 4096" in refused("run", "--image-size", 50_000)
    with zipfile.ZipFile(tmp_path / "big.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("x.npy", bytes(2000))
    monkeypatch.setattr(npz, "MAX_ARCHIVE_BYTES", 1000)
    assert "over the limit" in refused("run", "--data", tmp_path / "big.npz")


def test_tiny_imagenet_and_imagenet_layouts(tmp_path):
    tiny = fill(tmp_path / "tiny" / "train", ["n01/images", "n02/images"], name="{}.JPEG").parent
    (tiny / "train/n01/n01_boxes.txt").write_text("0 0 1 1")
    fill(tiny, ["val/images", "test/images"], 2, "val_{}.JPEG")
    (tiny / "val/val_annotations.txt").write_text("val_0.JPEG\tn02\t0\t0\nval_1.JPEG\tn01\t0\t0\n")
    kaggle = fill(
        tmp_path / "big/ILSVRC/Data/CLS-LOC", ["train/n01", "train/n02", "val", "test"], 2, "val_{}.JPEG"
    )
    (tmp_path / "big/LOC_val_solution.csv").write_text(
        "ImageId,PredictionString\nval_0,n02 1 2\nval_1,n01 1 2\n"
    )
    for root in (tiny, kaggle.parents[2]):
        with pytest.warns(UserWarning, match="no labels"):
            data = read(root)
        val = data.splits["val"]
        assert (data.classes, set(data.splits)) == (["n01", "n02"], {"train", "val"})
        assert dict(zip((path.stem for path in val.samples.paths), val.labels, strict=True)) == {
            "val_0": 1,
            "val_1": 0,
        }


IMAGES = np.random.default_rng(0).integers(256, size=(30, 3, 32, 32), dtype=np.uint8)
LABELS = np.arange(30) % 10


def write_cifar(root, hundred=False, batch=None):
    key, names = ("fine_labels", "fine_label_names") if hundred else ("labels", "label_names")
    batch = batch or {"data": IMAGES.reshape(30, -1), key: LABELS.tolist(), "batch_label": "caf\xe9"}
    members = ["train", "test"] if hundred else [*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"]
    contents = dict.fromkeys(members, batch) | {
        "meta" if hundred else "batches.meta": {names: list("abcdefghij")}
    }
    with tarfile.open(root / f"cifar-{100 if hundred else 10}-python.tar.gz", "w:gz") as archive:
        for name, value in contents.items():
            # Python 2 wrote raw bytes where this writes UTF-8.
            content = pickle.dumps(value, 2).replace(b"X\x05\0\0\0caf\xc3\xa9", b"U\x04caf\xe9")
            member = tarfile.TarInfo(f"{'cifar-100-python' if hundred else 'cifar-10-batches-py'}/{name}")
            member.size = len(content)
            archive.addfile(member, io.BytesIO(content))


def write_idx(root):
    root.mkdir(parents=True)
    for part in ("train", "t10k"):
        images = struct.pack(">4I", 0x803, 30, 32, 32) + IMAGES[:, 0].tobytes()
        (root / f"{part}-images-idx3-ubyte.gz").write_bytes(gzip.compress(images))
        (root / f"{part}-labels-idx1-ubyte.gz").write_bytes(
            gzip.compress(struct.pack(">2I", 0x801, 30) + bytes(LABELS.tolist()))
        )


@pytest.mark.parametrize("name", published.PUBLISHED)
def test_official_files(tmp_path, name):
    write_cifar(tmp_path)
    write_cifar(tmp_path, hundred=True)
    write_idx(tmp_path / "MNIST" / "raw")
    write_idx(tmp_path / "fashion-mnist")
    for part in ("train", "test"):
        labels = np.where(LABELS == 0, 10, LABELS)[:, None]
        scipy.io.savemat(tmp_path / f"{part}_32x32.mat", {"X": IMAGES.transpose(2, 3, 1, 0), "y": labels})
    data = read(name, data_dir=tmp_path)
    assert data.splits["test"].labels.tolist() == LABELS.tolist()
    assert np.array_equal(data.splits["test"].samples.pixels, IMAGES[:, :1] if "mnist" in name else IMAGES)


def test_unpacked_cifar_and_restricted_unpickling(tmp_path):
    write_cifar(tmp_path)
    shutil.unpack_archive(tmp_path / "cifar-10-python.tar.gz", tmp_path / "unpacked", filter="data")
    assert read(tmp_path / "unpacked").splits["test"].labels.tolist() == LABELS.tolist()
    write_cifar(tmp_path, batch={"data": print})
    with pytest.raises(ValueError, match=r"asks for __builtin__\.print"):
        read(tmp_path)


def test_download_and_offline(tmp_path, refused, monkeypatch):
    def offline(_dataset):
        raise urllib.error.URLError("no route")

    def online(dataset):
        if not (folder := Path(dataset.raw_folder)).exists():
            write_idx(folder)
            for path in list(folder.iterdir()):
                torchvision.datasets.utils.extract_archive(path)

    monkeypatch.setattr(published, "_OTHER_HOMES", ())
    monkeypatch.setattr(torchvision.datasets.MNIST, "download", offline)
    message = refused("run", "--data", "mnist", "--data-dir", tmp_path)
    assert "offline" in message and "train-images-idx3-ubyte.gz" in message
    for download in (online, offline):
        monkeypatch.setattr(torchvision.datasets.MNIST, "download", download)
        assert len(read("mnist", data_dir=tmp_path).splits["test"]) == 30


@pytest.mark.parametrize("x", [IMAGES, IMAGES.transpose(0, 2, 3, 1), IMAGES / 255, IMAGES.astype(np.int64)])
def test_npz_layouts_and_scales(tmp_path, x):
    np.savez(tmp_path / "d.npz", images=x, labels=np.array(["dog", "cat"])[LABELS % 2])
    data = read(tmp_path / "d.npz")
    train = data.splits["train"]
    assert data.classes == ["cat", "dog"] and np.array_equal(train.labels, 1 - train.rows % 2)
    assert np.array_equal(train.samples.pixels, IMAGES)


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        ({"pictures": IMAGES}, "It has: pictures"),
        ({"x": IMAGES, "y": LABELS[:5]}, "one label each"),
        ({"x": IMAGES, "y": LABELS - 2}, "whole numbers from 0"),
        ({"x": IMAGES * np.nan, "y": LABELS}, "finite"),
        ({"x": IMAGES, "y": LABELS * 0}, "two classes"),
    ],
)
def test_bad_npz(tmp_path, refused, contents, message):
    np.savez(tmp_path / "d.npz", **contents)
    assert message in refused("run", "--data", tmp_path / "d.npz", "--out", tmp_path / "run")


def test_scarce_classes_are_left_out_of_scoring_with_a_warning(tmp_path, cli):
    root = fill(fill(fill(tmp_path / "images", "ab", 8), "c", 1), "d", 0)
    result = cli("run", *flags(data=root, out=tmp_path / "run", stop_after="score", **QUICK))
    assert result.code == 0 and "left out of scoring: c, d" in result.err


def test_rounds_are_stratified_and_take_a_subset_of_many_classes():
    for classes, expected in ((10, [20] * 10), (1000, [8] * 25)):
        labels = np.arange(classes).repeat(30)
        chosen = draw_round(labels, 200, np.random.default_rng(0))
        assert len(set(chosen)) == 200
        assert np.unique(labels[chosen], return_counts=True)[1].tolist() == expected


def test_shifts_fill_with_zeros_and_mirror():
    moved = shifted(torch.from_numpy(IMAGES[:2]), np.array([[3, -4, 0], [-1, 2, 1]]))
    padded = np.pad(IMAGES[:2], ((0, 0), (0, 0), (4, 4), (4, 4)))
    assert np.array_equal(moved[0], padded[0, :, 1:33, 8:40])
    assert np.array_equal(moved[1], padded[1, :, 5:37, 2:34][..., ::-1])


def test_views_show_the_windows_that_were_drawn():
    """Each pixel holds its own place, across in one channel and down in the other."""
    down, across = np.meshgrid(np.linspace(0, 0.5, 200), np.linspace(0, 0.5, 300), indexing="ij")
    images = torch.tensor(np.stack([across, down]), dtype=torch.float32).expand(50, -1, -1, -1)
    views = draw_views(50, True, np.random.default_rng(0), 0.35)
    seen = zoomed(images, views, (40, 60), are_pixels=True).numpy() / views[:, 4, None, None, None] * 4 - 1
    np.testing.assert_allclose(seen.mean((2, 3)), views[:, 2:4], atol=0.01)
    np.testing.assert_allclose((seen[:, 0, 0, -1] - seen[:, 0, 0, 0]) / 2, views[:, 0], atol=0.03)
    np.testing.assert_allclose((seen[:, 1, -1, 0] - seen[:, 1, 0, 0]) / 2, views[:, 1], atol=0.03)
