import csv
import io
import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from encoders import samples, save_encoder, write_csv, write_topics
from harness import QUICK, summary, write_stripes

import infoprune
from infoprune.stages import run

pytestmark = pytest.mark.filterwarnings("ignore:The model's accuracy")
TEXT = QUICK | {"train_epochs": None, "remove": 1, "epochs": 0}


def rows_of(result):
    return list(csv.DictReader(io.StringIO(result.out)))


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    root = tmp_path_factory.mktemp("photos")
    write_stripes(root / "train", 60), write_stripes(root / "test", 30, seed=1)
    settings = QUICK | {"image_size": 24, "train_epochs": 3, "shrink": "size", "cut_macs": 0.3}
    return root / "test", run("resnet20", root, out=tmp_path_factory.mktemp("runs") / "run", **settings)


def test_a_folder_a_table_and_files_give_the_runs_own_answers(photos, cli, tmp_path):
    test, folder = photos
    rows = rows_of(cli("predict", folder, test))
    expected = np.load(folder / "stage_01/predictions.npy")[:, 1]
    assert [row["label"] for row in rows] == [["ant", "bee", "cat"][each] for each in expected]
    right = [f"/{row['label']}/" in row["input"] for row in rows]
    assert 100 * np.mean(right) == pytest.approx(summary(folder)["stages"][1]["test_top1"])
    some = rows[::-7]
    table = write_csv(tmp_path / "list.csv", [(row["input"], "") for row in some], ("image", "note"))
    assert rows_of(cli("predict", folder, table)) == some
    listed = json.loads(cli("predict", folder, *(row["input"] for row in some), "--json").out)
    assert listed == [row | {"probability": float(row["probability"])} for row in some]


def test_an_unreadable_input_is_named_and_the_rest_go_on(photos, cli, tmp_path):
    test, folder = photos
    shutil.copy(test / "ant/0.png", tmp_path / "b.png")
    (tmp_path / "a.jpg").write_text("no image")
    table = write_csv(tmp_path / "list.csv", [("gone.png", 1), ("b.png", 2)], ("image", "n"))
    result = cli("predict", folder, "nowhere.png", tmp_path, table)
    assert result.code == 2 and [row["input"] for row in rows_of(result)] == [
        str(tmp_path / "b.png"),
        "b.png",
    ]
    assert result.err.count("error: ") == 3
    assert all(name in result.err for name in ("nowhere.png", "a.jpg", "gone.png"))


def test_texts_stay_text_and_the_served_file_answers(tmp_path, cli, monkeypatch):
    monkeypatch.setattr("infoprune.stages.steps.speed._LEAST_INT8_GAIN", 0)
    topics = write_topics(tmp_path / "topics", 30)
    folder = run(save_encoder(tmp_path / "hub"), topics, out=tmp_path / "run", quantize="int8", **TEXT)
    rows, result = rows_of(cli("predict", folder, topics / "test.csv")), summary(folder)["stages"][1]
    right = [(row["input"], row["label"]) == each for row, each in zip(rows, samples(60, 2), strict=True)]
    assert result["int8"] and 100 * np.mean(right) == pytest.approx(result["test_top1"])
    tokens = transformers.AutoTokenizer.from_pretrained(folder / "stage_00")(
        rows[0]["input"], return_tensors="pt"
    )
    in_float = infoprune.load(folder)(**tokens).softmax(1).max().item()
    assert 1e-6 < abs(float(rows[0]["probability"]) - in_float) < 0.1

    texts = ["=1+1", "NA", "<b>", "two\nlines", "pay " * 300]
    result = cli("predict", folder, *texts, "typo.csv")
    assert [row["input"] for row in rows_of(result)] == ["'=1+1", *texts[1:]]
    assert result.code == 2 and "typo.csv does not exist" in result.err and "cut off" in result.err


def test_a_table_is_read_as_the_runs_was(tmp_path, cli):
    rows = [("a subject", text, label) for text, label in samples(30)]
    table = write_csv(tmp_path / "a.csv", rows, ("text", "body", "label"))
    folder = run(save_encoder(tmp_path / "hub"), table, out=tmp_path / "run", input_column="body", **TEXT)
    assert [row["input"] for row in rows_of(cli("predict", folder, table))] == [row[1] for row in rows]
    assert "takes single texts" in cli("predict", folder, table, "--input-column", "1,2").err


def test_tags_and_embeddings(tmp_path, cli):
    topics = write_topics(tmp_path / "topics", 30)
    tagger, encoder = (
        run(
            save_encoder(tmp_path / head, head=head),
            topics,
            out=tmp_path / f"{head}-run",
            task="match",
            **TEXT,
        )
        for head in ("tagger", "encoder")
    )
    tokens = transformers.AutoTokenizer.from_pretrained(tagger / "stage_00")(
        "my odd pin", return_tensors="pt"
    )
    tags = [["cards", "money", "login"][each] for each in infoprune.load(tagger)(**tokens)[0, 1:-1].argmax(1)]
    rows = rows_of(cli("predict", tagger, "my odd pin"))
    assert [(row["token"], row["label"]) for row in rows] == list(
        zip(["my", "[UNK]", "pin"], tags, strict=True)
    )
    (row,) = json.loads(cli("predict", encoder, "my odd pin", "--json").out)
    torch.testing.assert_close(torch.tensor([row["embedding"]]), infoprune.load(encoder)(**tokens))
