"""Whole runs of each task, checked against the libraries that serve their models."""

import csv
import json
import shutil

import numpy as np
import onnxruntime
import pytest
import torch
import toys
import transformers
from encoders import TOPICS, encoder, samples, save_encoder, tokenizer, write_csv
from harness import summary
from PIL import Image
from seqscore.scoring import score_label_sequences
from sklearn.metrics import average_precision_score, ndcg_score, r2_score
from torch.utils.data import TensorDataset

import infoprune
from infoprune.runs.reader import RunFiles
from infoprune.stages import run
from infoprune.stages.steps import speed

pytestmark = pytest.mark.filterwarnings("ignore:The model's (accuracy|F1)", "ignore:The validation .* cut")
QUICK = {"rounds": 2, "round_size": 40, "batch_size": 32, "device": "cpu", "precision": "fp32"}
QUICK |= {"lr": 0.003, "epochs": 1, "remove": 1, "keep_copies": True}
TAUGHT = QUICK | {"train_epochs": 8, "train_lr": 0.003}
TOPIC_OF = {word: topic for topic, words in TOPICS.items() for word in words.split()}
SIZES = {"train": 192, "val": 36, "test": 48}
sweep = pytest.mark.sweep


def texts_of(split):
    """Each has one topic or two."""
    own, others = (samples(SIZES[split], seed + 2 * len(split)) for seed in (0, 1))
    extra = [next(filter(TOPIC_OF.get, text.split())) for text, _ in others[::-1]]
    return [
        f"{text} {word}" if n % 4 else text
        for n, ((text, _), word) in enumerate(zip(own, extra, strict=True))
    ]


def topics_in(text):
    return sorted({TOPIC_OF[word] for word in text.split() if word in TOPIC_OF})


def tags_in(text):
    return [f"B-{TOPIC_OF[word]}" if word in TOPIC_OF else "O" for word in text.split()]


def price_of(text):
    return 500.5 + 100 * ("cards" in topics_in(text)) - 40 * ("login" in topics_in(text))


def lists_of(split):
    """A query is about one topic, and so is each of its three passages."""
    queries, passages = samples(SIZES[split] // 2, len(split)), samples(3 * SIZES[split], 9 + len(split))
    return [
        {"query": query, "passages": [text for text, _ in own], "labels": [int(t == topic) for _, t in own]}
        for n, (query, topic) in enumerate(dict(queries).items())
        for own in [passages[3 * n : 3 * n + 3]]
    ]


def written(folder, kind):
    folder.mkdir()
    for split in SIZES:
        texts = texts_of(split)
        if kind == "tag":
            lines = ("".join(map("{} {}\n".format, text.split(), tags_in(text))) for text in texts)
            (folder / f"{split}.conll").write_text("\n".join(lines))
        elif kind in ("rank", "unjudged"):
            rows = [each | ({"labels": None} if kind == "unjudged" else {}) for each in lists_of(split)]
            (folder / f"{split}.jsonl").write_text("\n".join(map(json.dumps, rows)))
        else:
            label = price_of if kind == "regress" else lambda text: ",".join(topics_in(text))
            write_csv(folder / f"{split}.csv", [(text, label(text)) for text in texts])
    return folder


def saved(folder, head="classifier", **changes):
    encoder(head=head, **changes).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return f"hf:{folder}"


def served(cli, folder, factory, *texts):
    """The config of the hf export, and its logits."""
    assert cli("export", folder, "--format", "hf", "--to", folder.with_name("hf")).code == 0
    model = factory.from_pretrained(folder.with_name("hf"), trust_remote_code=True)
    with torch.no_grad():
        inputs = tokenizer()(*texts, padding=True, truncation=True, return_tensors="pt")
        return model.config, model(**inputs).logits.numpy()


def predicted(cli, folder, given):
    result = cli("predict", folder, given, "--json")
    assert result.code == 0, result.err
    return json.loads(result.out)


def measured(cli, *words):
    result = cli("evaluate", *words, "--json")
    assert result.code == 0, result.err
    return json.loads(result.out)


def mean_ndcg(scores):
    return 100 * ndcg_score([each["labels"] for each in lists_of("test")], np.reshape(scores, (-1, 3)), k=10)


def pairs():
    return [(each["query"], passage) for each in lists_of("test") for passage in each["passages"]]


def test_several_labels(tmp_path, cli):
    data, texts = written(tmp_path / "data", "multilabel"), texts_of("test")
    folder = run(saved(tmp_path / "hub", "encoder"), data, out=tmp_path / "run", **TAUGHT)
    config, logits = served(cli, folder, transformers.AutoModelForSequenceClassification, texts)
    names = [*config.id2label.values()]
    assert (config.problem_type, names) == ("multi_label_classification", sorted(TOPICS))
    wanted = 100 * average_precision_score([[n in topics_in(text) for n in names] for text in texts], logits)
    assert summary(folder)["stages"][1]["test_mAP"] == pytest.approx(wanted) and wanted > 85
    rows = [row["label"] for row in predicted(cli, folder, data / "test.csv") if row["input"] == texts[1]]
    assert rows == [names[n] for n in np.argsort(-logits[1]) if logits[1, n] > 0]
    columns = [[text, *(int(name in topics_in(text)) for name in names[::-1])] for text in texts]
    wide = write_csv(tmp_path / "wide.csv", columns, ["text", *names[::-1]])
    assert measured(cli, folder, "--data", wide)["mAP"] == pytest.approx(wanted)


def test_scores_on_any_scale(tmp_path, cli):
    data, texts = written(tmp_path / "data", "regress"), texts_of("test")
    settings = TAUGHT | {"train_epochs": 12, "train_lr": 0.002, "lr": 0.001}
    folder = run(saved(tmp_path / "hub", "encoder"), data, out=tmp_path / "run", **settings)
    config, scores = served(cli, folder, transformers.AutoModelForSequenceClassification, texts)
    stage, wanted = summary(folder)["stages"][1], np.array([*map(price_of, texts)])
    assert config.problem_type == "regression"
    assert (
        stage["test_R2"] == pytest.approx(100 * r2_score(wanted, scores), abs=0.01) and stage["test_R2"] > 60
    )
    assert stage["test_pearson"] == pytest.approx(np.corrcoef(wanted, scores[:, 0])[0, 1], abs=1e-4)
    assert stage["test_rmse"] == pytest.approx(np.sqrt(np.mean((wanted - scores[:, 0]) ** 2)), abs=0.01)
    assert predicted(cli, folder, texts[0]) == [{"input": texts[0], "score": pytest.approx(scores[0, 0])}]
    cents = write_csv(tmp_path / "cents.csv", [(text, int(100 * price_of(text))) for text in texts])
    with pytest.raises(ValueError, match=r"scores run from .* and the labels from"):
        run(folder, cents, out=tmp_path / "again", **QUICK)


def test_tags(tmp_path, cli):
    data, texts = written(tmp_path / "data", "tag"), texts_of("test")
    folder = run(
        saved(tmp_path / "hub", "encoder"), data, out=tmp_path / "run", **TAUGHT | {"train_epochs": 3}
    )
    config, logits = served(cli, folder, transformers.AutoModelForTokenClassification, texts)
    found = [
        [config.id2label[n] for n in row[1 : 1 + len(text.split())]]
        for row, text in zip(logits.argmax(2), texts, strict=True)
    ]
    wanted = 100 * score_label_sequences(found, [*map(tags_in, texts)], "BIO", repair=None)[0].f1
    assert summary(folder)["stages"][1]["test_F1"] == pytest.approx(wanted) and wanted > 80
    rows = predicted(cli, folder, data / "test.conll")
    assert [row["label"] for row in rows] == [tag for each in found for tag in each]
    assert [row["token"] for row in predicted(cli, folder, "My PIN, Zoë?")] == ["My", "PIN", ",", "Zoë", "?"]
    (tmp_path / "a.jsonl").write_text(
        "\n".join(json.dumps({"tokens": t.split(), "tags": tags_in(t)}) for t in texts)
    )
    assert measured(cli, "--model", folder, "--data", tmp_path / "a.jsonl")["F1"] == pytest.approx(wanted)


def test_a_taggers_fitted_head_is_scaled_down_before_a_long_fine_tuning(tmp_path):
    model, data = saved(tmp_path / "hub", "encoder"), written(tmp_path / "data", "tag")

    def head(epochs):
        settings = QUICK | {"train_epochs": epochs, "train_lr": 1e-12, "stop_after": "score"}
        state = infoprune.load(run(model, data, out=tmp_path / str(epochs), **settings), 0).state_dict()
        return [each for name, each in state.items() if "classifier" in name]

    fitted, for_96_steps, for_102_steps = head(0), head(16), head(17)
    torch.testing.assert_close(for_96_steps, fitted)
    scale = 0.6 / fitted[0].norm(dim=1).mean()
    assert scale < 0.9
    torch.testing.assert_close(for_102_steps, [scale * each for each in fitted])


def test_a_cross_encoder_with_and_without_judgements(tmp_path, cli):
    model, judged = saved(tmp_path / "hub", id2label={0: "LABEL_0"}), written(tmp_path / "judged", "rank")
    folder = run(model, written(tmp_path / "data", "unjudged"), out=tmp_path / "run", **QUICK)
    start, end = summary(folder)["stages"]
    assert start["test_NDCG@10"] == pytest.approx(100) and 85 < end["test_NDCG@10"] < 99.9
    assert len(RunFiles(folder).array(1, "quality.npy")) == len(lists_of("test"))
    _, scores = served(
        cli, folder, transformers.AutoModelForSequenceClassification, *zip(*pairs(), strict=True)
    )
    rows = predicted(cli, folder, judged / "test.jsonl")
    assert [row["score"] for row in rows] == pytest.approx(scores[:, 0], abs=1e-4)
    assert measured(cli, folder, "--data", judged)["NDCG@10"] == pytest.approx(mean_ndcg(scores))


def test_an_embedder_ranks_with_its_stored_prompts(tmp_path, cli):
    from sentence_transformers import SentenceTransformer

    model, data = (
        save_encoder(tmp_path / "hub", head="encoder", pooling="mean_tokens"),
        written(tmp_path / "data", "rank"),
    )
    prompts = {"prompts": {"query": "why ", "document": "it is "}}
    (tmp_path / "hub/config_sentence_transformers.json").write_text(json.dumps(prompts))
    with pytest.raises(ValueError, match=r"For an embedder.*--no-distill"):
        run(model, data, out=tmp_path / "run", distill=False, **QUICK)
    folder = run(model, data, out=tmp_path / "run", **QUICK)
    assert cli("export", folder, "--format", "hf", "--to", tmp_path / "hf").code == 0
    opened, (queries, passages) = (
        SentenceTransformer(str(tmp_path / "hf"), trust_remote_code=True),
        zip(*pairs(), strict=True),
    )
    scores = opened.similarity_pairwise(
        opened.encode_query(list(queries)), opened.encode_document(list(passages))
    ).numpy()
    assert [row["score"] for row in predicted(cli, folder, data / "test.jsonl")] == pytest.approx(
        scores, abs=1e-4
    )
    assert summary(folder)["stages"][1]["test_NDCG@10"] == pytest.approx(mean_ndcg(scores))


@pytest.mark.parametrize(
    ("changes", "kind", "message"),
    [
        ({}, "multilabel", "one class for each sample, and the data is for --task multilabel"),
        ({}, "tag", "the data is for --task tag"),
        ({"problem_type": "multi_label_classification"}, "regress", "the data is for --task regress"),
        ({"problem_type": "regression"}, "classes", "line 2: 'cards' is no number"),
        ({"head": "tagger"}, "classes", r"line 2: \d+ words have 1 tags"),
        ({"problem_type": "multi_label_classification", "id2label": {0: "a", 1: "b"}}, "classes", "one each"),
    ],
)
def test_auto_refuses_where_the_model_and_the_labels_disagree(tmp_path, changes, kind, message):
    data = (
        write_csv(tmp_path / "a.csv", samples(30)) if kind == "classes" else written(tmp_path / "data", kind)
    )
    with pytest.raises(ValueError, match=message):
        run(saved(tmp_path / "hub", **changes), data, out=tmp_path / "run", **QUICK)
    assert not (tmp_path / "run").exists()


def test_images_with_several_labels_or_scores(tmp_path):
    rng = torch.Generator().manual_seed(0)
    levels = torch.rand(240, 3, generator=rng)
    images = levels[..., None, None] + 0.1 * torch.randn(240, 3, 8, 8, generator=rng)
    for key, labels, task, metric in [
        ("test_mAP", (levels > 0.5).float(), "auto", average_precision_score),
        ("test_R2", levels, "regress", r2_score),
    ]:
        train, test = (TensorDataset(images[part], labels[part]) for part in (slice(192), slice(192, None)))
        model = toys.net(3)
        folder = run(
            model, train, test=test, task=task, out=tmp_path / key, **TAUGHT | {"train_lr": 0.03, "lr": None}
        )
        with torch.no_grad():
            wanted = 100 * metric(labels[192:], infoprune.load(folder, model=model)(images[192:]))
        assert summary(folder)["stages"][1][key] == pytest.approx(wanted, abs=0.01) and wanted > 60


@sweep
@pytest.mark.parametrize("scale", [1e-4, 1e4])
def test_the_units_of_the_scores_do_not_matter(tmp_path, scale):
    def r2_in(units):
        rows = [(text, units * (price_of(text) - 500) / 50) for text in texts_of("train")]
        table, settings = write_csv(tmp_path / "a.csv", rows), TAUGHT | {"train_lr": 0.001, "train_epochs": 3}
        model = saved(tmp_path / "hub", "encoder")
        folder = run(model, table, task="regress", out=tmp_path / str(units), stop_after="score", **settings)
        return RunFiles(folder).results()[0].val

    assert r2_in(scale) == pytest.approx(r2_in(1), abs=3)


@sweep
@pytest.mark.parametrize(
    ("kind", "key", "output"),
    [
        ("multilabel", "mAP", "labels"),
        ("regress", "R2", "scores"),
        ("rank", "NDCG@10", "scores"),
        ("tag", "F1", "tokens"),
    ],
)
def test_a_new_head_every_move_a_pause_int8_and_each_export(tmp_path, cli, monkeypatch, kind, key, output):
    monkeypatch.setattr(speed, "_LEAST_INT8_GAIN", 0)  # So small a model is no faster in int8.
    data, head = written(tmp_path / "data", kind), "tagger" if kind != "tag" else "classifier"
    settings = TAUGHT | {
        "remove": None,
        "cut_macs": 0.3,
        "shrink": "all",
        "runtime": "onnx",
        "quantize": "int8",
    }
    folder = run(
        saved(tmp_path / "hub", head), data, task=kind, out=tmp_path / "run", stop_after="score", **settings
    )
    shutil.rmtree(tmp_path / "hub")
    assert (result := cli("resume", folder)).code == 0, result.err
    assert RunFiles(folder).run().origin == "new head" and summary(folder)["stages"][-1]["int8"]
    assert measured(cli, folder)[key] == pytest.approx(summary(folder)["stages"][-1][f"test_{key}"])
    assert predicted(cli, folder, next(data.glob("test.*")))
    for name, form in {"model.onnx": "onnx", "model.pt2": "pt2", "hf": "hf"}.items():
        assert (result := cli("export", folder, "--to", tmp_path / name, "--format", form)).code == 0, (
            result.err
        )
    about = onnxruntime.InferenceSession(tmp_path / "model.onnx").get_modelmeta().custom_metadata_map
    assert json.loads(about["output"]) == output


@sweep
@pytest.mark.parametrize("task", ["multilabel", "regress"])
def test_a_hub_model_for_images_gets_a_head_from_a_table(tmp_path, cli, task):
    config = transformers.ResNetConfig(
        embedding_size=8, hidden_sizes=[8], depths=[3], layer_type="basic", num_labels=5
    )
    transformers.ResNetForImageClassification(config).save_pretrained(tmp_path / "hub")
    colours, rows = np.random.default_rng(0).integers(256, size=(120, 3)), []
    for number, colour in enumerate(colours):
        Image.new("RGB", (16, 16), tuple(colour)).save(tmp_path / f"{number}.png")
        names = " ".join(np.array(["red", "green", "blue"])[colour > 128])
        rows.append((f"{number}.png", names if task == "multilabel" else colour[0]))
    table = write_csv(tmp_path / "all.csv", rows, ("image", "tags" if task == "multilabel" else "redness"))
    settings = QUICK | {
        "mean": 0.5,
        "std": 0.5,
        "image_size": 16,
        "val_share": 0.25,
        "lr": None,
        "train_epochs": 16,
    }
    folder = run(f"hf:{tmp_path / 'hub'}", table, task=task, out=tmp_path / "run", **settings)
    assert RunFiles(folder).results()[0].val > 70
    header = next(csv.reader(cli("predict", folder, tmp_path / "0.png").out.splitlines()))
    assert header == (["input", "score"] if task == "regress" else ["input", "label", "probability"])


@pytest.mark.parametrize("task", ["regress", pytest.param("multilabel", marks=sweep)])
def test_a_teacher_for_scores_and_for_several_labels(tmp_path, task):
    data, model = written(tmp_path / "data", task), save_encoder(tmp_path / "hub", head="encoder")
    large = run(model, data, task=task, out=tmp_path / "large", stop_after="score", **TAUGHT)
    small = save_encoder(tmp_path / "small", "distilbert", "encoder")
    folder = RunFiles(run(small, data, task=task, teacher=large, out=tmp_path / "run", **TAUGHT))
    theirs = RunFiles(large).results()[0].test
    assert folder.teacher().results()[0].test == pytest.approx(theirs, abs=1e-3)
    assert f"{theirs:.2f} to {folder.results()[1].test:.2f}" in "".join(folder.summary().verdict.lines)
    assert folder.results()[1].test > theirs / 2 > 25
