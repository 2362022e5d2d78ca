"""Everything that needs a GPU. Each result is checked on the CPU."""

import json

import numpy as np
import onnxruntime
import pytest
import torch
from encoders import save_encoder, write_topics
from harness import QUICK, VICTIM, differences, finish, flags, start, summary, victim_run, wait, write_stripes
from torch.utils.data import TensorDataset
from toys import Signals

import infoprune
from infoprune.stages import run

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
    pytest.mark.filterwarnings("ignore:The model's accuracy", "ignore:.* are also among"),
]
ON_GPU = QUICK | {"device": "cuda"}


def needs(workers):
    if torch.cuda.device_count() < workers:
        pytest.skip(f"needs {workers} GPUs")


def held_on_the_cpu(folder, cli):
    """The run's test metric, once the CPU has given the same but for a few close calls."""
    result = summary(folder)["stages"][-1]
    again = json.loads(cli("evaluate", folder, "--device", "cpu", "--json").out)
    assert again.get("top1", again.get("agreement")) == pytest.approx(result["test_top1"], abs=3.5)
    return result["test_top1"]


@pytest.mark.parametrize("score", ["energy", "fisher", "shannon"])
def test_scores_match_the_cpus(finished, score):
    labels = torch.arange(4).repeat(20)
    rounds, model = (
        [(torch.randn(80, 1, 8, 8) + labels[:, None, None, None], labels)],
        infoprune.load(finished, 0),
    )
    expected = infoprune.score_units(model, rounds, score)
    np.testing.assert_allclose(infoprune.score_units(model.cuda(), rounds, score), expected, rtol=0.01)


@pytest.mark.parametrize(
    "settings",
    [
        {"remove": 2, "epochs": 0},
        {"remove": 2, "select": "ckmeans", "score": "fisher"},
        {"remove": 2, "optimizer": "sgd", "lr": 0.002, "adascale": True, "accumulate": 2},
        {"shrink": "width", "cut_macs": 0.3, "score": "energy"},
        {"shrink": "rank", "cut_macs": 0.3, "epochs": 0},
        {"remove": 0, "quantize": "shift", "epochs": 2},
        {"remove": 1, "quantize": "int8"},
    ],
    ids=str,
)
def test_a_light_cut_keeps_the_digits(trained, tmp_path, cli, settings):
    assert held_on_the_cpu(run(out=tmp_path / "run", **trained | {"device": "cuda"} | settings), cli) > 60


def test_photos_through_every_move_and_quantised_training(tmp_path):
    write_stripes(tmp_path / "data/train", 96, (90, 90))
    write_stripes(tmp_path / "data/test", 60, (90, 90), seed=1)
    settings = ON_GPU | {"image_size": 64, "train_epochs": 6, "epochs": 4, "augment": "zoom"}
    settings |= {"shrink": "all", "cut_macs": 0.9, "quantize": "int8", "out": tmp_path / "run"}
    finish(
        [
            "run",
            *flags(
                model=VICTIM.replace("build", "wide"), mean=0.5, std=0.25, data=tmp_path / "data", **settings
            ),
        ]
    )
    assert summary(tmp_path / "run")["stages"][1]["int8"]["fine_tuned"]
    assert '"size"' in (tmp_path / "run/stage_01/plan.json").read_text()


@pytest.mark.parametrize(("head", "task"), [("encoder", "auto"), ("encoder", "match"), ("tagger", "match")])
def test_texts(tmp_path, cli, head, task):
    settings = ON_GPU | {"task": task, "shrink": "all", "cut_macs": 0.4, "quantize": "int8", "lr": 0.003}
    settings |= {"epochs": 3, "train_epochs": 12 if task == "auto" else None, "train_lr": 0.003}
    model = save_encoder(tmp_path / "hub", head=head)
    folder = run(model, write_topics(tmp_path / "topics"), out=tmp_path / "run", **settings)
    assert held_on_the_cpu(folder, cli) > 60


@pytest.mark.parametrize("runtime", ["torch", "onnx", "onnx-cuda"])
def test_a_plan_and_its_run_on_each_clock(trained, tmp_path, cli, runtime):
    if runtime == "onnx-cuda" and "CUDAExecutionProvider" not in onnxruntime.get_available_providers():
        pytest.skip("needs onnxruntime-gpu")
    settings = {"device": "cuda", "runtime": runtime, "shrink": "depth,width", "speedup": 1.3, "epochs": 1}
    assert cli("plan", *flags(out=tmp_path / "run", **trained | settings)).code == 0
    result = cli("resume", tmp_path / "run")
    assert result.code == 0 and ("on a GPU" in result.out) == (runtime != "onnx")


@pytest.mark.parametrize("shape", [(2, 8, 8), (2, 8)])
def test_a_model_and_its_data_may_be_on_the_gpu_already(tmp_path, shape):
    conv = torch.nn.Conv2d if len(shape) == 3 else torch.nn.Conv1d
    model = Signals(conv).cuda()
    data = TensorDataset(torch.randn(60, *shape).cuda(), (torch.arange(60) % 3).cuda())
    folder = run(model, data, test=data, out=tmp_path / "run", remove=1, **ON_GPU | {"train_epochs": None})
    inputs, labels = (each.cpu() for each in data.tensors)
    right = infoprune.load(folder, model=model).cpu()(inputs).argmax(1) == labels
    assert 100 * right.double().mean() == pytest.approx(summary(folder)["stages"][1]["test_top1"], abs=3.5)


@pytest.mark.parametrize(
    ("workers", "settings"),
    [(1, {}), (1, {"precision": "fp16"}), (2, {}), (2, {"parallel": "fsdp"})],
    ids=str,
)
def test_a_killed_run_resumes_exactly(digits, tmp_path, workers, settings):
    needs(workers)
    broken, unbroken = (
        victim_run(digits, tmp_path / name, device="cuda", nproc=workers, **settings) for name in "ab"
    )
    assert wait(start(broken, HARM="SIGKILL 1:training 8 0"))[0] != 0
    finish(broken)
    finish(unbroken)
    assert differences(tmp_path / "a", tmp_path / "b") == []


def test_attention_trains_to_the_same_bits_twice(tmp_path):
    model, topics = save_encoder(tmp_path / "hub"), write_topics(tmp_path / "topics")
    for name in "ab":
        run(model, topics, out=tmp_path / name, remove=1, **ON_GPU)
    assert differences(tmp_path / "a", tmp_path / "b") == []


def test_an_error_on_one_gpu_ends_all(digits, tmp_path):
    needs(2)
    words = victim_run(digits, tmp_path / "run", device="cuda", nproc=2)
    code, output = wait(start(words, HARM="raise 0:training 8 1"))
    assert code == 1 and "the model's own fault" in output
