"""Whole runs on texts, with and without labels, checked against the libraries that serve them."""

import json
import shutil

import numpy as np
import onnxruntime
import pytest
import tokenizers
import torch
import transformers
from encoders import batch, samples, save_encoder, write_csv, write_topics
from harness import summary
from sklearn.metrics import f1_score
from sklearn.neighbors import NearestNeighbors

import infoprune
from infoprune.sources.hugging_face import without_hub_kernels
from infoprune.stages import run
from infoprune.stages.training.distill import Teacher

pytestmark = pytest.mark.filterwarnings("ignore:The model's accuracy")
QUICK = {"rounds": 2, "round_size": 45, "batch_size": 32, "device": "cpu", "lr": 0.003, "precision": "fp32"}
MIX = QUICK | {
    "shrink": "all",
    "cut_macs": 0.6,
    "epochs": 3,
    "keep_copies": True,
}  # So that every test text counts.
TEST_TEXTS, TEST_LABELS = map(list, zip(*samples(60, 2), strict=True))


@pytest.fixture(scope="module")
def topics(tmp_path_factory):
    return write_topics(tmp_path_factory.mktemp("topics"))


@pytest.fixture(scope="module")
def classified(tmp_path_factory, topics):
    """A base encoder that gets a head, every move and int8. Its hub folder is gone afterwards."""
    root = tmp_path_factory.mktemp("classified")
    model = save_encoder(root / "hub", "distilbert", "encoder")
    settings = MIX | {"quantize": "int8", "train_epochs": 12, "train_lr": 0.003}
    folder = run(model, topics, out=root / "run", **settings)
    shutil.rmtree(root / "hub")
    return folder


def encoded(folder, texts, **options):
    own = transformers.AutoTokenizer.from_pretrained(folder / "stage_00")
    return dict(own(texts, **{"padding": True, "return_tensors": "pt"} | options))


def test_a_base_encoder_learns_and_keeps_the_topics(classified, cli):
    start, result = summary(classified)["stages"]
    assert start["test_top1"] > 90 and result["test_top1"] > 85 and result["macs"] <= 0.4 * start["macs"]
    record = json.loads((classified / "run.json").read_text())
    lengths = [len(text.split()) + 2 for text, _ in samples(45, 1)]
    assert record["preprocessing"]["tensors"][0]["shape"] == [round(np.mean(lengths))]
    chosen = infoprune.load(classified)(**encoded(classified, TEST_TEXTS)).argmax(1)
    top1 = 100 * np.mean(np.array(record["classes"])[chosen] == TEST_LABELS)
    assert top1 == pytest.approx(result["int8"]["float_test_top1"] if result["int8"] else result["test_top1"])
    assert json.loads(cli("evaluate", classified, "--json").out)["top1"] == result["test_top1"]
    assert "60 test texts" in cli("inspect", classified).out
    assert "images" not in (classified / "report.html").read_text()


def test_the_served_file_gives_the_runs_accuracy(classified):
    session = onnxruntime.InferenceSession(classified / "stage_01/model.onnx")
    assert [each.shape for each in session.get_inputs()] == [["batch", "length"]] * 2
    classes = json.loads(session.get_modelmeta().custom_metadata_map["classes"])
    answers = [session.run(None, encoded(classified, [text], return_tensors="np"))[0] for text in TEST_TEXTS]
    right = [classes[each.argmax()] == label for each, label in zip(answers, TEST_LABELS, strict=True)]
    assert 100 * np.mean(right) == pytest.approx(summary(classified)["stages"][1]["test_top1"])


@pytest.mark.parametrize("form", ["onnx", "pt2"])
@pytest.mark.parametrize("family", ["bert", pytest.param("roberta", marks=pytest.mark.sweep)])
def test_exports_take_any_batch_and_length_and_honour_the_mask(tmp_path, topics, cli, family, form):
    folder = run(save_encoder(tmp_path / "hub", family), topics, out=tmp_path / "run", **MIX | {"epochs": 0})
    result = cli("export", folder, "--to", path := tmp_path / f"model.{form}")
    assert result.code == 0, result.err
    if form == "onnx":
        session = onnxruntime.InferenceSession(path)

        def served(**inputs):
            return torch.from_numpy(session.run(None, {key: each.numpy() for key, each in inputs.items()})[0])
    else:
        served = torch.export.load(path).module()
    expected = infoprune.load(folder)(**batch(5, family))
    torch.testing.assert_close(served(**batch(5, family, padding="max_length")), expected, atol=1e-4, rtol=0)
    torch.testing.assert_close(served(**batch(1, family)), expected[:1], atol=1e-4, rtol=0)
    assert served(**encoded(folder, [""])).shape == (1, 3)
    texts = ["my pin", "", "card " * 99]
    alone = tokenizers.Tokenizer.from_file(str(tmp_path / "model.tokenizer.json")).encode_batch(texts)
    wanted = encoded(folder, texts, truncation=True)
    assert [each.ids for each in alone] == wanted["input_ids"].tolist()
    assert [each.attention_mask for each in alone] == wanted["attention_mask"].tolist()


def test_labels_are_matched_to_the_models_names_and_stay_text(tmp_path, topics):
    folder = run(save_encoder(tmp_path / "hub"), topics, out=tmp_path / "a", remove=1, **QUICK, epochs=0)
    assert json.loads((folder / "run.json").read_text())["classes"] == ["cards", "money", "login"]
    numbers = [(text, ["cards", "money", "login"].index(label)) for text, label in samples(30)]
    table = write_csv(tmp_path / "numbers.csv", numbers)
    folder = run(f"hf:{tmp_path / 'hub'}", table, out=tmp_path / "n", remove=1, **QUICK, epochs=0)
    assert json.loads((folder / "run.json").read_text())["classes"] == ["cards", "money", "login"]
    names = {"cards": "<b>", "money": "=1+1", "login": "NA"}
    table = write_csv(tmp_path / "odd.csv", [(text, names[label]) for text, label in samples(60)])
    model = save_encoder(tmp_path / "base", head="encoder")
    folder = run(model, table, out=tmp_path / "b", remove=5, **QUICK, epochs=0, train_epochs=0)
    assert json.loads((folder / "run.json").read_text())["classes"] == ["<b>", "=1+1", "NA"]
    assert "<td><b>" not in (folder / "report.html").read_text()


def test_the_teacher_sees_each_batch_once_and_its_cache_changes_nothing(tmp_path, topics, monkeypatch):
    seen, computed = [], Teacher._computed
    monkeypatch.setattr(
        Teacher, "_computed", lambda self, inputs: seen.append(inputs) or computed(self, inputs)
    )
    model, settings = save_encoder(tmp_path / "hub"), QUICK | {"remove": 2, "stages": 2, "epochs": 4}
    cached = run(model, topics, out=tmp_path / "cached", **settings)
    assert len(seen) == 192 / 32
    assert np.mean([each["attention_mask"].float().mean() for each in seen]) > 0.9
    monkeypatch.setattr("infoprune.stages.training.distill._CACHED_BYTES", 0)
    plain = run(model, topics, out=tmp_path / "plain", **settings)
    assert len(seen) == 5 * 192 / 32
    assert len({(each / "stage_02/model.safetensors").read_bytes() for each in (cached, plain)}) == 1


@pytest.mark.parametrize("head", ["classifier", "tagger"])
@torch.no_grad()
def test_agreement_is_on_classes_or_on_entities(tmp_path, topics, cli, head):
    model = save_encoder(tmp_path / "hub", head=head)
    with torch.enable_grad():
        folder = run(model, topics, out=tmp_path / "run", task="match", **MIX)
    inputs = encoded(folder, TEST_TEXTS)
    before, after = (infoprune.load(folder, stage)(**inputs).argmax(-1) for stage in (0, 1))
    wanted = (before == after).double().mean().item()
    if head == "tagger":  # Most tokens have one tag, and each of the others is an entity.
        before, after = (each[inputs["attention_mask"] == 1] for each in (before, after))
        wanted = f1_score(before, after, labels=[*{0, 1, 2} - {int(before.mode().values)}], average="micro")
    start, result = summary(folder)["stages"]
    assert (start["test_top1"], result["test_top1"]) == pytest.approx((100, 100 * wanted))
    assert json.loads(cli("evaluate", folder, "--json").out)["agreement"] == pytest.approx(
        result["test_top1"]
    )
    shown = cli("inspect", folder).out + (folder / "report.html").read_text()
    assert summary(folder)["metric"] == "agreement" and "Agreement: 100.00 to" in shown
    assert "accuracy" not in shown.lower() and "top-1" not in shown.lower()


@pytest.mark.parametrize("pooling", ["mean_tokens", "cls_token", "max_tokens", "mean_sqrt_len_tokens"])
def test_an_embedding_model_is_that_of_sentence_transformers(tmp_path, cli, pooling):
    from sentence_transformers import SentenceTransformer

    model = save_encoder(tmp_path / "hub", head="encoder", pooling=pooling)
    for name, texts in {"train": [text for text, _ in samples(220)], "test": TEST_TEXTS}.items():
        (tmp_path / f"{name}.txt").write_text("\n".join(texts))
    folder = run(model, tmp_path, out=tmp_path / "run", **MIX | {"epochs": 1})
    before, after = (infoprune.load(folder, n)(**encoded(folder, TEST_TEXTS)).detach() for n in (0, 1))
    np.testing.assert_allclose(SentenceTransformer(model[3:]).encode(TEST_TEXTS), before, atol=1e-5)
    near = [NearestNeighbors(n_neighbors=10).fit(each.double()).kneighbors()[1] for each in (before, after)]
    kept = np.mean([len(set(old) & set(new)) for old, new in zip(*near, strict=True)])
    assert summary(folder)["stages"][1]["test_top1"] == pytest.approx(10 * kept, abs=0.4)

    assert cli("export", folder, "--format", "hf", "--to", tmp_path / "out").code == 0
    exported = SentenceTransformer(str(tmp_path / "out"), trust_remote_code=True)
    np.testing.assert_allclose(exported.encode(TEST_TEXTS), after, atol=1e-5)


def test_a_run_goes_on_from_another_runs_folder(classified, tmp_path, topics):
    folder = run(classified, topics, out=tmp_path / "again", **MIX | {"cut_macs": 0.2, "epochs": 0})
    assert summary(folder)["stages"][0]["macs"] == summary(classified)["stages"][1]["macs"]
    assert infoprune.load(folder)(**encoded(folder, ["my pin"])).shape == (1, 3)


def test_units_needs_no_data(tmp_path, cli):
    assert "at 24 tokens" in cli("units", "--model", save_encoder(tmp_path)).out


@pytest.mark.parametrize(
    "config",
    [transformers.T5Config, transformers.BartConfig, transformers.WhisperConfig],
)
def test_models_with_an_encoder_and_a_decoder_are_refused(tmp_path, topics, refused, config):
    config().save_pretrained(tmp_path)
    assert "is a generative model" in refused("run", "--model", f"hf:{tmp_path}", "--data", topics)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--image-size", 32], "--image-size is for images"),
        (["--augment", "flip"], "--augment is for images"),
        (["--max-length", 99], "over the model's 24 tokens"),
        (["--data", "digits"], "The model reads text"),
        (["--task", "match", "--no-distill"], "Leave out --no-distill"),
        (["--task", "match", "--train-epochs", 1], "Leave out --train-epochs"),
    ],
)
def test_settings_that_do_not_suit_are_refused(tmp_path, topics, refused, words, message):
    given = ["--model", save_encoder(tmp_path / "hub"), "--data", topics, "--out", tmp_path / "run"]
    assert message in refused("run", *given, *words)
    assert not (tmp_path / "run").exists()


def test_transformers_swaps_in_no_kernels_of_its_own(tmp_path):
    save_encoder(tmp_path)
    model = transformers.AutoModel.from_pretrained(tmp_path)
    assert not getattr(without_hub_kernels(model).train(), "use_kernels", False)
