"""The docs' examples, run as written."""

import re
import runpy
import shlex
import shutil

import pytest
import torch
from encoders import samples, save_encoder, write_csv
from harness import ROOT, VICTIM, summary, write_stripes
from torch.distributed.run import get_args_parser
from torch.utils.data import DataLoader
from writers import needs_llama_cpp

import infoprune
from infoprune.stages.cli.parser import make_parser
from infoprune.stages.config.parsing import make_config, read_toml

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text("utf-8"), re.S)


@pytest.mark.filterwarnings("ignore:The model's accuracy")
def test_the_python_page(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for code in blocks("docs/python.md", "python"):
        exec(code, {})
    (folder,) = (tmp_path / "output").iterdir()
    assert len(summary(folder)["stages"][-1]["removed"]) == 3


def test_the_page_on_ones_own_task(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(*blocks("docs/own-task.md", "python"), names := {})
    wanted = names["distance"](names["pruned"], names["val"]).item()
    assert summary(names["folder"])["stages"][-1]["val_distance"] == pytest.approx(wanted, rel=1e-4)


@pytest.mark.sweep
def test_the_readmes_detector(tmp_path, monkeypatch):
    import torchmetrics

    monkeypatch.chdir(tmp_path)
    example = runpy.run_path(str(ROOT / "examples" / "detector.py"))
    train, val = (
        DataLoader(example["Boxes"](seeds), 4, collate_fn=example["collate"])
        for seeds in (range(64), range(100, 132))
    )
    names = {"infoprune": infoprune, "torchmetrics": torchmetrics, "train": train, "val": val}
    names["model"] = example["trained_detector"](train, 3)
    exec(blocks("README.md", "python")[0].replace("minutes=60", "minutes=3"), names)
    assert names["pruned"]([torch.rand(3, 64, 64)])[0].keys() == {"boxes", "scores", "labels"}


def test_the_walk_through_and_what_reads_its_files(tmp_path, monkeypatch, cli):
    monkeypatch.chdir(tmp_path)
    for line in blocks("docs/commands.md", "sh")[0].splitlines():
        result = cli(*shlex.split(line, comments=True)[1:])
        assert result.code == 0, result.err
    for code in blocks("docs/commands.md", "python") + blocks("docs/run-folder.md", "python"):
        exec(code, {})
    (tmp_path / "example.toml").write_text(blocks("docs/commands.md", "toml")[0])
    assert make_config(read_toml(tmp_path / "example.toml")).target.cut_macs == 0.4


@pytest.mark.parametrize(
    "walk",
    [1, *(pytest.param(n, marks=pytest.mark.sweep) for n in (2, 3, 5))],
    ids=["photos", "texts", "embeddings", "teacher"],
)
def test_the_readmes_walk_throughs(tmp_path, monkeypatch, cli, walk):
    """With tiny models in place of the hubs', and no retraining in place of the minutes."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(write_stripes(tmp_path / "photos") / "ant", "new-photos")
    write_csv(tmp_path / "tickets.csv", samples(60))
    (tmp_path / "queries.txt").write_text("\n".join(text for text, _ in samples(220)))
    stand_ins = {
        r"timm:\S+": f"{VICTIM} --image-size 8",
        r"hf:\S+": save_encoder(tmp_path / "hub", head="encoder", pooling="mean_tokens"),
        r"--minutes \d+": "--epochs 0 --train-epochs 0 --rounds 1 --stages 1",
        r"--speedup \S+": "--cut-macs 0.5",
    }
    for line in blocks("README.md", "sh")[walk].replace("\\\n", " ").splitlines():
        for pattern, stand_in in stand_ins.items():
            line = re.sub(pattern, stand_in, line)
        own = ["--architecture", VICTIM] if walk == 1 and "--model" not in line else []
        result = cli(*shlex.split(line, comments=True)[1:], *own)
        assert result.code == 0 and result.out, (line, result.err)


@needs_llama_cpp
@pytest.mark.sweep
def test_the_page_on_language_models(tmp_path, monkeypatch, cli):
    """With the real SmolLM2, a short text, and one untrained cut in place of the minutes."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "my-texts").mkdir()
    (tmp_path / "my-texts/manual.md").write_text((ROOT / "docs/method.md").read_text("utf-8"))
    for line in blocks("docs/language-models.md", "sh")[0].replace("\\\n", " ").splitlines():
        result = cli(*shlex.split(line.replace("--minutes 60", "--epochs 0 --stages 1 --round-size 48"))[1:])
        assert result.code == 0 and result.out, (line, result.err)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_and_flags_exist(page):
    text = page.read_text("utf-8")
    assert [
        link for link in re.findall(r"\]\((?!http)([^)#]+)", text) if not (page.parent / link).exists()
    ] == []
    known = {flag for command in make_parser()[1].values() for flag in command._option_string_actions}
    torchruns = set(get_args_parser()._option_string_actions)
    assert set(re.findall(r"`(--[a-z-]+)", text)) <= known | torchruns
