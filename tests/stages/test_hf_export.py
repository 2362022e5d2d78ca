"""Exported folders, opened by transformers in a process that cannot import infoprune."""

import json
import os
import random
import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers
from encoders import batch, save_encoder, tokenizer, write_topics
from harness import write_stripes
from PIL import Image

import infoprune
from infoprune.forward.inputs import example_of
from infoprune.forward.resizing import as_taken
from infoprune.moves import MOVES
from infoprune.runs.loading import chosen_result, load_unwrapped
from infoprune.runs.reader import RunFiles
from infoprune.stages import run
from infoprune.stages.export.hf_folder import export_folder

pytestmark = pytest.mark.filterwarnings("ignore:The model's accuracy", "ignore:.* are also among")
QUICK = {"rounds": 1, "round_size": 12, "device": "cpu", "epochs": 0, "remove": 1, "select": "rank"}
OPENER = """
import json, sys
sys.modules["infoprune"] = None
import torch, transformers
for folder, factory, has_code in json.loads(sys.argv[1]):
    model, loaded = getattr(transformers, factory).from_pretrained(
        folder, output_loading_info=True, trust_remote_code=has_code
    )
    assert not any(loaded.values()), loaded
    inputs, expected = torch.load(folder + ".pt")
    torch.testing.assert_close(model(**inputs).logits, expected, atol=1e-5, rtol=1e-4)
    if has_code:
        try:
            getattr(transformers, factory).from_pretrained(folder, trust_remote_code=False)
        except ValueError:
            continue
        sys.exit("It opened as the whole model.")
"""


def save_vision(folder, config):
    torch.manual_seed(0)
    transformers.AutoModelForImageClassification.from_config(config).save_pretrained(folder)
    transformers.ViTImageProcessor(size={"height": 32, "width": 32}).save_pretrained(folder)
    return f"hf:{folder}"


def vit_config():
    sizes = {"hidden_size": 32, "num_hidden_layers": 3, "num_attention_heads": 4, "intermediate_size": 64}
    return transformers.ViTConfig(image_size=32, patch_size=8, num_labels=3, initializer_range=0.1, **sizes)


def changed(model, inputs, **plan):
    """For each move, the level to leave at each place, by its position among the candidates."""
    for name, levels in plan.items():
        move = MOVES[name](model, inputs.get("pixel_values", inputs))
        places = [place for place, reason in move.candidates().items() if not reason]
        model = move.apply({places[n]: move.change(places[n], level) for n, level in levels.items()})
    return model


def test_every_shape_of_result_opens_and_gives_our_outputs(tmp_path):
    topics, stripes = write_topics(tmp_path / "topics", 30), write_stripes(tmp_path / "stripes")
    resnet = transformers.ResNetConfig(embedding_size=16, hidden_sizes=[16, 32], depths=[1, 2], num_labels=3)
    sources = {
        "SequenceClassification": (save_encoder(tmp_path / "a", "distilbert"), topics, "auto"),
        "TokenClassification": (save_encoder(tmp_path / "b", "bert", "tagger"), topics, "match"),
        "ImageClassification": (save_vision(tmp_path / "c", vit_config()), stripes, "auto"),
        "ImageClassification ": (save_vision(tmp_path / "d", resnet), stripes, "auto"),
    }
    uneven = {"width": {0: 2, 1: 16, 3: 40}, "rank": {-2: 8}, "depth": {2: 0, 5: 0}}
    even = {"width": {1: 16, 3: 16, 5: 16}}
    plans = [
        [(uneven, True), (even, False)],
        [(uneven, True)],
        [({"size": {0: 24}} | uneven, True), ({"size": {0: 24}} | even | {"depth": {2: 0, 3: 0}}, False)],
        [({"rank": {0: 8}, "depth": {1: 0, 2: 0}}, True)],
    ]
    exports = []
    for (head, (source, data, task)), cases in zip(sources.items(), plans, strict=True):
        files = RunFiles(run(source, data, out=f"{source[3:]}-run", task=task, **QUICK))
        whole = getattr(transformers, factory := f"AutoModelFor{head.strip()}").from_pretrained(source[3:])
        for plan, needs_code in cases:
            inputs = batch(family=whole.config.model_type) if data is topics else {}
            model = changed(whole, inputs or {"pixel_values": torch.zeros(1, 3, 32, 32)}, **plan)
            inputs = inputs or {"pixel_values": torch.randn(2, 3, *[24 if "size" in plan else 32] * 2)}
            folder = tmp_path / f"export{len(exports)}"
            assert export_folder(model, files, folder)[1] == needs_code, (head, plan)
            torch.save((inputs, model(**inputs).logits.detach()), f"{folder}.pt")
            exports.append((str(folder), factory, needs_code))
    environment = os.environ | {"HF_MODULES_CACHE": str(tmp_path / "modules")}
    opened = subprocess.run(
        [sys.executable, "-c", OPENER, json.dumps(exports)], env=environment, capture_output=True, text=True
    )
    assert opened.returncode == 0, opened.stderr


def random_plan(model, inputs, rng, is_even):
    """Two stages of cuts. Even ones leave one width everywhere, as a stock config could describe it."""
    for name in ("size", "width", "rank", "depth") * 2:
        if rng.random() < 0.4 or (is_even and name == "rank"):
            continue
        move, share = MOVES[name](model, as_taken(model, inputs)), rng.random()
        places = [place for place, reason in move.candidates().items() if not reason and move.levels(place)]
        changes = {}
        for place in places if is_even and name != "depth" else rng.sample(places, len(places) // 2):
            levels = move.levels(place)
            changes[place] = move.change(
                place, levels[int(len(levels) * (share if is_even else rng.random()))]
            )
        model = move.apply(changes) if changes else model
    return model


SMALL = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 32}
PATCHES = SMALL | {"image_size": 32, "patch_size": 8}
STAGES = {"image_size": 32, "depths": [1, 2], "num_labels": 3}
KINDS = {
    "bert": SMALL | {"hidden_size": 48, "num_attention_heads": 6},
    "vit": PATCHES,
    **dict.fromkeys(["roberta", "electra", "mpnet", "deberta-v2", "roformer", "modernbert"], SMALL),
    "distilbert": SMALL | {"hidden_dim": 32},
    "resnet": STAGES | {"embedding_size": 16, "hidden_sizes": [64, 128]},
    "regnet": STAGES | {"embedding_size": 16, "hidden_sizes": [32, 64], "groups_width": 8},
    "convnext": STAGES | {"hidden_sizes": [16, 32], "num_stages": 2},
    "swin": STAGES | {"embed_dim": 16, "num_heads": [2, 4], "window_size": 2},
    **dict.fromkeys(["beit", "dinov2"], PATCHES),
    "deit": PATCHES | {"architectures": ["DeiTForImageClassification"]},
}


@pytest.mark.parametrize(
    "kind",
    [kind if kind in ("bert", "vit") else pytest.param(kind, marks=pytest.mark.sweep) for kind in KINDS],
)
def test_any_plan_exports(tmp_path, kind):
    """`export_folder` opens what it has written, and raises unless that gives the model's outputs."""
    if is_text := "image_size" not in KINDS[kind]:
        config = transformers.AutoConfig.for_model(kind, vocab_size=64, pad_token_id=1, **KINDS[kind])
        data, factory = write_topics(tmp_path / "data", 30), transformers.AutoModelForSequenceClassification
        config.num_labels = 3
        factory.from_config(config).save_pretrained(tmp_path / "hub")
        tokenizer("distilbert").save_pretrained(tmp_path / "hub")
    else:
        data = write_stripes(tmp_path / "data")
        save_vision(
            tmp_path / "hub", transformers.AutoConfig.for_model(kind, **KINDS[kind] | {"num_labels": 3})
        )
    options = QUICK | {"stop_after": "score", "train_epochs": 0}
    files = RunFiles(run(f"hf:{tmp_path / 'hub'}", data, out=tmp_path / "run", **options))
    whole, inputs = (
        load_unwrapped(files, chosen_result(files, 0), None),
        example_of(files.run().preprocessing),
    )
    assert is_text == (files.run().noun == "texts")
    for seed in range(4):
        model = random_plan(whole, inputs, random.Random(f"{kind}{seed}"), is_even=seed % 2 == 0)
        assert export_folder(model, files, tmp_path / "out")[0] < 1e-3


def test_the_command_and_the_processor(tmp_path, cli, refused):
    stripes, out = write_stripes(tmp_path / "stripes"), tmp_path / "out"
    settings = QUICK | {"remove": None, "select": None, "shrink": "size", "cut_macs": 0.3}
    folder = run(save_vision(tmp_path / "hub", vit_config()), stripes, out=tmp_path / "run", **settings)
    for _ in range(2):  # An earlier export may be replaced.
        assert "stock architecture" in cli("export", folder, "--format", "hf", "--to", out).out
    assert "not overwritten" in refused("export", folder, "--format", "hf", "--to", tmp_path / "hub")
    image = Image.open(stripes / "ant/0.png")
    pixels = transformers.AutoImageProcessor.from_pretrained(out)(image, return_tensors="pt").pixel_values
    expected = torch.tensor(np.array(image.resize((24, 24), Image.BILINEAR))).permute(2, 0, 1) / 127.5 - 1
    torch.testing.assert_close(pixels[0], expected, atol=0.01, rtol=0)
    (best, *_) = transformers.pipeline("image-classification", str(out))(image)
    assert best["label"] == ["ant", "bee", "cat"][infoprune.load(folder)(pixels).argmax()]


def test_an_export_over_another_leaves_none_of_its_files(tmp_path):
    files = RunFiles(
        run(
            save_vision(tmp_path / "hub", vit_config()),
            write_stripes(tmp_path / "s"),
            out=tmp_path / "r",
            **QUICK,
        )
    )
    whole = transformers.AutoModelForImageClassification.from_pretrained(tmp_path / "hub")
    factored = changed(whole, {"pixel_values": torch.zeros(1, 3, 32, 32)}, rank={0: 8})
    export_folder(factored, files, out := tmp_path / "out")
    assert (out / "modeling_pruned.py").exists()
    (out / "README.md").write_text("Mine.")
    export_folder(whole, files, out)
    export_folder(whole, files, fresh := tmp_path / "fresh")
    assert {each.name for each in out.iterdir()} == {"README.md", *(each.name for each in fresh.iterdir())}


def test_only_a_hugging_face_model_can_go_back(finished, tmp_path, refused):
    assert "began from an hf: model" in refused("export", finished, "--format", "hf", "--to", tmp_path / "x")
