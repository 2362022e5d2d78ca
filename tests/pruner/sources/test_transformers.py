"""A Hugging Face model stays what its own library makes of it."""

import functools
import http.server
import json
import shutil
import threading

import huggingface_hub
import numpy as np
import pytest
import tokenizers
import torch
import transformers
from encoders import TOPICS, WORDS, encoder, samples, save_encoder, tokenizer, write_csv, write_topics
from harness import flags, summary
from sentence_transformers import CrossEncoder, SentenceTransformer

import infoprune
from infoprune.runs.reader import RunFiles
from infoprune.runs.tokenizers import standalone_tokenizer
from infoprune.sources import Request, build
from infoprune.sources.hub_folder import HubFolder
from infoprune.stages import run
from infoprune.stages.tasks import TASKS

TEXTS = [text for text, _ in samples(40)]
PAUSED = {"rounds": 1, "round_size": 12, "device": "cpu", "epochs": 0, "remove": 1, "stop_after": "score"}
VIT = {"image_size": 8, "patch_size": 4, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}


def saved(folder, model, own=None):
    model.save_pretrained(folder)
    (own or tokenizer()).save_pretrained(folder)
    return f"hf:{folder}"


def edit(path, **changes):
    path.write_text(json.dumps((json.loads(path.read_text()) if path.exists() else {}) | changes))


def built(source, classes=None):
    return build(source, Request(classes, pretrained=True))


def tiny(kind, factory=transformers.AutoModelForSequenceClassification, **changes):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    sizes |= {"vocab_size": len(WORDS), "max_position_embeddings": 16, "pad_token_id": 1}
    return factory.from_config(transformers.AutoConfig.for_model(kind, **sizes | changes)).eval()


@pytest.mark.parametrize("is_text", [True, False])
@pytest.mark.parametrize(
    ("outputs", "problem", "output", "takes"),
    [
        (1, None, "scores", [2]),
        (1, "regression", "scores", []),
        (3, "regression", "scores", []),
        (3, "multi_label_classification", "labels", []),
        (3, "single_label_classification", "classes", [2, 3]),
    ],
)
def test_only_a_classifier_takes_labels(tmp_path, is_text, outputs, problem, output, takes):
    options = {"num_labels": outputs, "problem_type": problem}
    image_model = transformers.ViTForImageClassification(transformers.ViTConfig(**VIT, **options))
    source = saved(tmp_path, tiny("bert", **options) if is_text else image_model)
    assert built(source).output == output
    for classes in (2, 3):
        if classes in takes:
            assert built(source, classes).new_head == (outputs == 3 and classes == 2)
        else:
            with pytest.raises(ValueError, match="--task match"):
                built(source, classes)


def test_a_tagger_takes_no_labels_and_a_new_head_forgets_the_old_problem(tmp_path):
    with pytest.raises(ValueError, match=r"each token.*--task match"):
        built(save_encoder(tmp_path / "tagger", head="tagger"), 3)
    base = saved(tmp_path / "base", encoder(head="encoder", problem_type="regression"))
    assert built(base, 2).config["problem_type"] is None


def test_an_architecture_with_for_in_its_name(tmp_path):
    assert built(saved(tmp_path / "a", tiny("roformer"))).output == "classes"
    assert built(saved(tmp_path / "b", tiny("roformer", transformers.AutoModel))).output == "embedding"


@pytest.mark.parametrize(
    ("file", "changes"),
    [
        ("config.json", {"auto_map": {"AutoModel": "own.Model"}}),
        ("config.json", {"architectures": ["BertWithMyHead"]}),
        ("tokenizer_config.json", {"auto_map": {"AutoTokenizer": ["own.Tokenizer", None]}}),
    ],
)
def test_own_code_is_refused(tmp_path, file, changes):
    source = save_encoder(tmp_path)
    edit(tmp_path / file, **changes)
    with pytest.raises(ValueError, match="runs no code from a hub"):
        built(source)


@pytest.mark.parametrize("classes", [None, 3, 5])
@pytest.mark.parametrize("lost", ["layer.1.output.dense.weight", "classifier.bias", "pooler.dense.bias"])
def test_weights_that_are_missing_are_refused(tmp_path, lost, classes):
    model, source = encoder(), save_encoder(tmp_path)
    model.save_pretrained(tmp_path, state_dict={k: v for k, v in model.state_dict().items() if lost not in k})
    with pytest.raises(ValueError, match=f"no weights.*{lost}"):
        built(source, classes)


def test_only_a_missing_head_is_a_new_one(tmp_path):
    source = saved(tmp_path, tiny("bert", transformers.AutoModelForMaskedLM))
    assert built(source, 2).new_head and not built(source).new_head
    edit(tmp_path / "config.json", vocab_size=99)
    with pytest.raises(ValueError, match="word_embeddings"):
        built(source, 5)


@pytest.mark.parametrize("with_prompt", [True, False])
def test_every_pooling(tmp_path, with_prompt):
    source = save_encoder(tmp_path, head="encoder", pooling="cls_token")
    modes = ["lasttoken", "cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean"]
    edit(tmp_path / "1_Pooling/config.json", pooling_mode=modes, include_prompt=with_prompt)
    edit(tmp_path / "config_sentence_transformers.json", prompts={"q": "how can "}, default_prompt_name="q")
    inputs = tokenizer()([f"how can {text}" for text in TEXTS], padding=True, return_tensors="pt")
    wanted = SentenceTransformer(str(tmp_path)).encode(TEXTS, convert_to_tensor=True)
    torch.testing.assert_close(built(source).model(**inputs), wanted)
    (tmp_path / "1_Pooling/config.json").unlink()
    with pytest.raises(ValueError, match="says how it pools"):
        built(source)


@pytest.mark.parametrize("kind", [SentenceTransformer, CrossEncoder])
def test_predict_and_the_export_give_the_librarys_answers(tmp_path, cli, kind):
    options = {"prompts": {"q": "how can ", "d": "it is "}, "default_prompt_name": "q"}
    if kind is CrossEncoder:
        saved(tmp_path / "base", encoder(id2label={0: "fit"}))
        options, rows = (
            options | {"activation_fn": torch.nn.Tanh()},
            list(zip(TEXTS, TEXTS[::-1], strict=True)),
        )
        data = write_csv(tmp_path / "texts.csv", rows, ("sentence1", "sentence2"))
    else:
        save_encoder(tmp_path / "base", head="encoder", pooling="max_tokens")
        options, rows = options | {"truncate_dim": 12, "similarity_fn_name": "dot"}, TEXTS
        data = write_csv(tmp_path / "texts.csv", [[text] for text in rows], ["text"])
    kind(str(tmp_path / "base"), **options).save(str(tmp_path / "model"), create_model_card=False)
    out = run(f"hf:{tmp_path / 'model'}", data, val_share=0.5, out=tmp_path / "run", **PAUSED)
    assert cli("export", out, "--stage", 0, "--format", "hf", "--to", tmp_path / "out").code == 0
    before, after = kind(str(tmp_path / "model")), kind(str(tmp_path / "out"))
    wanted, exported = (
        (each.predict if kind is CrossEncoder else each.encode)(rows) for each in (before, after)
    )
    predicted = [
        [*row.values()][1] for row in json.loads(cli("predict", out, data, "--stage", 0, "--json").out)
    ]
    np.testing.assert_allclose(exported, wanted, atol=1e-5)
    np.testing.assert_allclose(predicted, wanted, atol=1e-4)
    assert after.prompts == before.prompts
    if kind is SentenceTransformer:
        assert after.similarity_fn_name == "dot"
        task = TASKS["match-embedding"]([], RunFiles(out).run().preprocessing, None)
        nearest = before.similarity(wanted, wanted).fill_diagonal_(-torch.inf).topk(10).indices
        assert np.array_equal(task.reference(wanted), nearest)
        alone = tokenizers.Tokenizer.from_buffer(standalone_tokenizer(RunFiles(out), 24))
        assert alone.encode(TEXTS[0]).ids == tokenizer()(f"how can {TEXTS[0]}").input_ids


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """Offline, with a cache that holds a folder as the main branch of own/model."""
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    repository = tmp_path / "hub/models--own--model"

    def put(digit, **options):
        save_encoder(repository / "snapshots" / (digit * 40), **options)
        (repository / "refs").mkdir(exist_ok=True)
        (repository / "refs/main").write_text(digit * 40)
        return repository / "snapshots" / (digit * 40)

    return put


@pytest.mark.parametrize("file", ["modules.json", "1_Pooling/config.json"])
def test_offline_the_pooling_is_not_guessed(publish, file):
    folder = publish("1", head="encoder", pooling="cls_token")
    edit(folder / "sentence_bert_config.json"), edit(folder / "config_sentence_transformers.json")
    assert built("hf:own/model").model.form.pooling == "cls"
    (folder / file).unlink()
    with pytest.raises(ValueError, match=f"{file} of hf:own/model is not in the cache"):
        built("hf:own/model")


def test_a_mirror_that_says_not_found_is_believed(publish, monkeypatch, tmp_path):
    publish("1", head="encoder")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}" + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(huggingface_hub.constants, "HUGGINGFACE_CO_URL_TEMPLATE", address)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        assert huggingface_hub.hf_hub_url("own/model", "x").startswith("http://127.0.0.1:")
        found = HubFolder("own/model", "1" * 40).read("modules.json")
        server.shutdown()
    assert found is None


def test_a_run_keeps_its_revision_and_after_stage_0_needs_no_hub(tmp_path, publish, cli):
    publish("1")
    out = run("hf:own/model", write_topics(tmp_path / "topics", 30), out=tmp_path / "run", **PAUSED)
    publish("2", family="distilbert")
    begun = RunFiles(out).run().architecture.config
    again = build("hf:own/model", Request(3, pretrained=True, begun=begun))
    assert again.config["model_type"] == "bert" and built("hf:own/model").config["model_type"] == "distilbert"
    shutil.rmtree(tmp_path / "hub")
    assert cli("resume", out).code == 0 and summary(out)["status"] == "finished"


@pytest.mark.parametrize(("kind", "longest"), [("bert", 16), ("xlm-roberta", 14), ("mpnet", 14)])
def test_texts_are_cut_at_the_true_positions(tmp_path, kind, longest):
    found = built(saved(tmp_path, tiny(kind)))
    assert found.tokenizer.model_max_length == longest
    found.model(torch.full((1, longest), 5))
    with pytest.raises((IndexError, RuntimeError)):
        found.model(torch.full((1, longest + 1), 5))


def test_a_token_with_no_embedding_is_named_and_a_folder_may_go(tmp_path, cli, refused):
    own, topics = tokenizer(), write_topics(tmp_path / "topics", 30)
    own.add_special_tokens({"pad_token": "[NEW]"}), own.add_tokens(["zebra"])
    source, out = saved(tmp_path / "model", encoder(), own), tmp_path / "run"
    run(source, topics, out=out, **PAUSED)
    done = cli("predict", out, "my card", "a zebra", "the fee", "--stage", 0, "--json")
    assert [row["input"] for row in json.loads(done.out)] == ["my card", "the fee"]
    assert done.code == 2 and "no embedding for the token 'zebra'" in done.err
    bad = write_csv(tmp_path / "bad.csv", [*samples(30), ("a zebra", "cards")])
    assert "'a zebra'" in refused("run", *flags(model=source, data=bad, out=tmp_path / "other"))
    shutil.rmtree(tmp_path / "model")
    assert cli("resume", out).code == 0
    assert infoprune.load(out)(**tokenizer()(TEXTS[:1], return_tensors="pt")).shape == (1, len(TOPICS))
