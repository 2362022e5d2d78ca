"""A small model that is taught by another run's, and judged against it."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from encoders import TOPICS, WORDS, encoder, samples, save_encoder, tokenizer, write_csv, write_topics
from harness import (
    QUICK,
    ROOT,
    VICTIM,
    differences,
    finish,
    flags,
    flip_bit,
    start,
    summary,
    wait,
    write_stripes,
)
from PIL import Image
from toys import macs_of

import infoprune
from infoprune.errors import InputError
from infoprune.runs.reader import RunFiles
from infoprune.runs.records import Int8, Result
from infoprune.stages import run
from infoprune.stages.judge.curve import Curve
from infoprune.stages.judge.pick import Goal, pick
from infoprune.stages.pacing import outlook
from infoprune.stages.training.outside import OutsideTeacher

pytestmark = pytest.mark.filterwarnings("ignore:The model's accuracy", "ignore:.*Do not ship")
NAMES = ["ant", "bee", "cat"]
TEXTS = QUICK | {"train_epochs": 8, "train_lr": 0.003, "lr": 0.003, "precision": "fp32"}


@pytest.fixture(scope="module")
def stripes(tmp_path_factory):
    root = tmp_path_factory.mktemp("stripes")
    for seed, (name, count) in enumerate({"train": 120, "test": 60}.items()):
        write_stripes(root / name, count, (16, 16), NAMES, seed)
    return root


@pytest.fixture(scope="module")
def large(tmp_path_factory, stripes):
    """It takes larger images, numbers its classes backwards, and holds out other samples than seed 0 does."""
    settings = QUICK | {
        "train_epochs": 6,
        "image_size": 16,
        "classes": NAMES[::-1],
        "seed": 5,
        "val_share": 0.2,
    }
    return run("resnet20", stripes, out=tmp_path_factory.mktemp("large"), stop_after="score", **settings)


def student(stripes, teacher, **changes):
    settings = {"model": VICTIM, "data": stripes, "teacher": teacher, "image_size": 8, "remove": 2}
    return QUICK | settings | {"train_epochs": 4, "epochs": 2} | changes


@pytest.fixture(scope="module")
def taught(tmp_path_factory, stripes, large):
    """Its teacher's own folder is no longer of use."""
    root = tmp_path_factory.mktemp("taught")
    folder = run(
        out=root / "run",
        **student(stripes, shutil.copytree(large, root / "large"), train_epochs=20, epochs=6),
    )
    (root / "large/stage_00/model.safetensors").unlink()
    return folder


def right_answers(folder, paths):
    """Of stage 0, which takes the images at their own size."""
    record = json.loads((folder / "run.json").read_text())
    mean, std = (torch.tensor(record["preprocessing"][key])[:, None, None] for key in ("mean", "std"))
    images = torch.tensor(np.stack([Image.open(each) for each in paths])).permute(0, 3, 1, 2) / 255
    answers = infoprune.load(folder, 0)((images - mean) / std).argmax(1)
    return np.array(
        [record["classes"][n] == each.parent.name for n, each in zip(answers, paths, strict=True)]
    )


def test_the_figures_count_against_the_teacher(taught, large, stripes, cli):
    theirs = 100 * right_answers(large, sorted(stripes.glob("test/*/*.png"))).mean()
    view, (first, last) = json.loads(cli("inspect", taught, "--json").out), summary(taught)["stages"]
    assert view["teacher"]["test_top1"] == pytest.approx(theirs) and theirs > 90
    assert view["change"]["top1"] == pytest.approx(last["test_top1"] - theirs)
    assert view["change"]["macs_cut"] == pytest.approx(1 - last["macs"] / summary(large)["stages"][0]["macs"])
    assert f"at {first['test_top1'] - theirs:+z.2f} points" in summary(taught)["verdict"]["facts"]["Teacher"]
    assert "against the teacher" in (taught / "report.html").read_text()


def test_both_models_hold_out_the_same_samples(taught, large):
    own, theirs = (json.loads((each / "run.json").read_text()) for each in (taught, large))
    assert own["images"] == theirs["images"] and own["images"]["val"] == 24 and not own["val_flatters"]
    kept, first = (np.load(each / "stage_00/evidence.npz") for each in (taught / "teacher", large))
    np.testing.assert_allclose(kept["val_steady"], first["val_steady"], atol=1e-3)


def test_a_teacher_from_other_data_may_have_seen_the_validation_samples(tmp_path, stripes, large):
    fewer = shutil.copytree(stripes, tmp_path / "fewer")
    next(fewer.glob("train/ant/*")).unlink()
    with pytest.warns(UserWarning, match="the teacher's or the starting weights have probably seen"):
        run(out=tmp_path / "run", stop_after="score", **student(fewer, large, train_epochs=1))


def test_the_commands_need_only_the_runs_own_folder(taught, stripes, tmp_path, cli, counted_clock, large):
    folder, own = shutil.copytree(taught, tmp_path / "copy"), ["--architecture", VICTIM]
    timed = json.loads(cli("time", folder, "--json", *own).out)["stages"]
    ms = [macs / 1e6 + 0.4 for macs in (each["macs"] for each in summary(taught)["stages"])]
    theirs = macs_of(infoprune.load(large, 0), torch.zeros(1, 3, 16, 16)) / 1e6 + 0.4
    assert [each["speedup"] for each in timed] == pytest.approx([theirs / each for each in ms])
    again = json.loads(cli("evaluate", folder, "--data", stripes / "test", "--json", *own).out)
    assert again["change"] == pytest.approx(
        json.loads(cli("inspect", folder, "--json").out)["change"]["top1"]
    )
    assert again["reason"].startswith("Against the teacher")
    assert cli("report", folder, "--samples").code == 0 == cli("resume", folder).code
    flip_bit(folder / "teacher/stage_00/model.safetensors")
    assert "damaged" in cli("resume", folder).err


def test_a_student_that_is_fast_enough_is_not_cut(tmp_path, stripes, large, counted_clock):
    settings = student(stripes, large, train_epochs=20, remove=None, speedup=2, max_drop=100)
    found = summary(run(out=tmp_path, **settings))
    assert len(found["stages"]) == 1 and found["verdict"]["target_met"]
    assert found["verdict"]["headline"].startswith("The target is met. Stage 0 is")
    assert found["stages"][0]["speedup"] > 2


def test_a_student_that_stays_behind_is_not_approved(tmp_path, stripes, large):
    found = summary(run(out=tmp_path, **student(stripes, large, train_epochs=0, epochs=0, max_drop=1)))
    assert found["verdict"]["accuracy"] == "fails" and not found["verdict"]["target_met"]
    assert not any(each["held"] for each in found["stages"])
    assert found["verdict"]["ship"] == "nothing from this run" and found["stages"][0]["failure"]


def test_a_student_that_is_fast_enough_but_behind_gets_the_budget(tmp_path, stripes, large, counted_clock):
    settings = student(stripes, large, train_epochs=0, epochs=20, remove=None, speedup=2, max_drop=1)
    first, last = summary(run(out=tmp_path, **settings))["stages"]
    assert (last["macs"], last["epochs"]) == (first["macs"], 20) and last["val_top1"] > first["val_top1"] + 30


def test_stage_0_is_not_picked_over_the_int8_that_was_asked_for():
    def stage(number, **more):
        known = {"removed": [], "macs": 9, "params": 9, "latency_ms": 1, "epochs": 0, "held": True}
        return Result(stage=number, speedup=5 + number, **known | more)

    int8 = Int8(layers=3, in_float={}, divergence=0, fine_tuned=False, float_speedup=5)
    curve = Curve([stage(0), stage(1, int8=int8)], [0.2, 0.8], [0, 0], teacher=stage(0))
    assert [pick(curve, Goal("units", 0, limit)) for limit in (None, 1, 0.5, 0.1)] == [1, 1, 0, 0]


@pytest.mark.filterwarnings("ignore:.*probably seen")
def test_a_run_of_an_earlier_release_teaches_a_model_that_is_trained_already(tmp_path):
    teacher, model = ROOT / "tests/releases/format_2/texts", save_encoder(tmp_path / "hub")
    settings = {"teacher": teacher, "stop_after": "score", "minutes": 3, "batch_size": 96, "device": "cpu"}
    folder = RunFiles(run(model, write_topics(tmp_path / "topics"), out=tmp_path / "run", **settings))
    assert folder.teacher().results()[0].params == RunFiles(teacher).results()[0].params
    assert folder.results()[0].epochs >= 3 and folder.manifest(0).timings["head start"] > 0


@pytest.mark.parametrize("workers", [1, pytest.param(2, marks=pytest.mark.sweep)])
def test_a_killed_run_resumes_exactly(tmp_path, stripes, large, workers):
    words = ["run", *flags(**student(stripes, large, nproc=workers, augment="zoom", checkpoint_steps=3))]
    finish([*words, "--out", tmp_path / "whole"])
    assert wait(start([*words, "--out", tmp_path / "run"], HARM="SIGKILL 1:training 5 any"))[0]
    finish(["resume", tmp_path / "run"])
    assert not differences(tmp_path / "run", tmp_path / "whole")


def test_views_come_again_and_the_cache_changes_nothing(tmp_path, stripes, large, monkeypatch):
    teachers, output = [], OutsideTeacher.output

    def noted(self, *args):
        teachers.append(self)
        self.room *= len(list(tmp_path.iterdir())) == 1
        return output(self, *args)

    monkeypatch.setattr(OutsideTeacher, "output", noted)
    monkeypatch.setattr("infoprune.stages.training.trainer._TAUGHT_VIEWS", 1)
    folders = [run(out=tmp_path / name, **student(stripes, large, train_epochs=10)) for name in "ab"]
    assert not differences(*folders) and not teachers[-1].cache
    assert len(teachers[0].cache) == 8 * 3 < len(teachers) / 2


def test_it_is_the_teachers_answers_that_are_learnt_across_tokenizers(tmp_path):
    """The student's labels are mostly wrong, and its tokenizer numbers the words in another way."""
    first = write_topics(tmp_path / "first")
    teacher = run(save_encoder(tmp_path / "hub"), first, out=tmp_path / "large", stop_after="score", **TEXTS)
    second, topics = write_topics(tmp_path / "second"), np.random.default_rng(0).choice(list(TOPICS), 192)
    write_csv(
        second / "train.csv", [(text, each) for (text, _), each in zip(samples(192), topics, strict=True)]
    )
    encoder("distilbert", "encoder", num_hidden_layers=2).save_pretrained(tmp_path / "small")
    tokenizer("distilbert").save_pretrained(tmp_path / "small")
    spelt = json.loads((tmp_path / "small/tokenizer.json").read_text())
    spelt["model"]["vocab"] = {word: n for n, word in enumerate(WORDS[:4] + WORDS[:3:-1])}
    (tmp_path / "small/tokenizer.json").write_text(json.dumps(spelt))
    own = transformers.AutoTokenizer.from_pretrained(tmp_path / "small")
    assert own("my card")["input_ids"] != tokenizer()("my card")["input_ids"]
    settings = TEXTS | {"model": f"hf:{tmp_path / 'small'}", "data": second, "remove": 1, "epochs": 4}
    alone = summary(run(out=tmp_path / "alone", stop_after="score", **settings))
    helped = summary(run(out=tmp_path / "helped", teacher=teacher, **settings))
    assert all(each["test_top1"] > alone["stages"][0]["test_top1"] + 30 for each in helped["stages"])


def test_what_cannot_teach_is_refused_before_any_work(tmp_path, stripes, large, finished, refused):
    def error(data=stripes, teacher=large, *more):
        return refused("run", *flags(**student(data, teacher, out=tmp_path / "out")), *more)

    assert "is not a run folder" in error(stripes, tmp_path)
    assert "--no-distill" in error(stripes, large, "--no-distill")
    assert "unknown classes: dog" in error(write_stripes(tmp_path / "other", names=["ant", "bee", "dog"]))
    assert "that this run lacks: cat" in error(write_stripes(tmp_path / "fewer", names=NAMES[:2]))
    assert "Compared with the teacher" in error(stripes, finished)
    texts = write_topics(tmp_path / "texts")
    with pytest.raises(InputError, match="classify on images, and this one classify on texts"):
        run(save_encoder(tmp_path / "hub"), texts, teacher=large, out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_teachers_code_runs_only_once_the_user_has_named_it(tmp_path, taught, stripes, cli, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    words = [
        "run",
        *flags(**student(stripes, taught, model="resnet20", train_epochs=0, out=tmp_path / "out")),
    ]
    assert f"infoprune units --model {VICTIM}" in cli(*words).err
    assert cli("units", "--model", VICTIM, "--image-size", 8).code == 0
    assert cli(*words, "--stop-after", "score").code == 0


def test_a_plan_aims_past_the_uncut_student(tmp_path, stripes, large, cli, counted_clock, monkeypatch):
    monkeypatch.setattr(outlook, "_int8_alone", lambda *_: None)
    found = json.loads(cli("plan", *flags(**student(stripes, large, out=tmp_path)), "--json").out)
    uncut = (summary(large)["stages"][0]["macs"] / 1e6 + 0.4) / (0.746688 + 0.4)
    assert found["options"] and all(each["speedup"] > 1.1 * uncut for each in found["options"])
