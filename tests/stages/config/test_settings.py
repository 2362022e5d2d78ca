import re
import shlex
import subprocess
import sys

import pytest

from infoprune import __version__
from infoprune.search import ESTIMATORS
from infoprune.search.rules import RULES
from infoprune.stages.cli.parser import parse
from infoprune.stages.config.forms import FIELDS, as_flags, default_folder, flag
from infoprune.stages.config.parsing import make_config, overridden, read_toml
from infoprune.stages.training.optimizers import OPTIMIZERS

TOML = 'model = "resnet56"\ncut-macs = 0.4\nkeep = ["layer1.*"]\nmean = [0.5, 0.5, 0.5]\ndistill = false\n'


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_toml_saved_on_windows_reads_the_same(tmp_path, encoding):
    (tmp_path / "c.toml").write_bytes(TOML.replace("\n", "\r\n").encode(encoding))
    expected = {
        "model": "resnet56",
        "cut_macs": 0.4,
        "keep": ["layer1.*"],
        "mean": [0.5] * 3,
        "distill": False,
    }
    assert read_toml(tmp_path / "c.toml") == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("epoch = 3", "Did you mean epochs"),
        ("epochs = 'many'", "--epochs must be a number"),
        ("remove = 1.5", "whole number"),
        ("distill = 'no'", "true or false"),
        ("[training]\nepochs = 3", "top level"),
        ('data = "C:\\Users\\me"', "single quotes"),
        ("", "holds no settings"),
        pytest.param("#" * 2**21, "limit of 1 MiB", id="huge"),
    ],
)
def test_bad_toml(tmp_path, refused, text, message):
    (tmp_path / "c.toml").write_text(text)
    assert message in refused("run", "--config", tmp_path / "c.toml")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("run --epoch 3", "Did you mean --epochs"),
        ("inspct x", "Did you mean inspect"),
        ("run --score fischer", "Did you mean fisher"),
        ("run --cut-macs 50", "above 0 and below 1"),
        ("run --epochs nan", "must be a number"),
        ("run --remove 3 --speedup 2", "one target"),
        ("run --device gpu", "cpu, cuda"),
        ("run --data cifar-10", "Did you mean cifar10"),
        ("run --mean 0.1 0.2", "2 values"),
        ("run --data https://me:word@127.0.0.1/d.npz", "--data takes no URL"),
        ("resume nowhere", "not a run folder"),
    ],
)
def test_bad_flags(refused, words, message):
    assert message in refused(*words.split())


def test_flags_round_trip():
    config = make_config(
        {"preset": "ped", "distill": True, "keep": ["a*", "b"], "image_size": "32x24", "mean": -1}
    )
    assert (config.search.select, config.training.distill) == ("ckmeans", True)
    assert config.source.image_size == (32, 24)
    assert make_config(parse(["run", *as_flags(config)]).settings) == config


def test_help_opens_with_three_examples_and_a_dozen_flags(capsys):
    with pytest.raises(SystemExit):
        parse(["run", "--help"])
    page = capsys.readouterr().out
    _, _, examples, _, main, *_ = page.split("\n\n")
    commands = examples.replace("\\\n", "").splitlines()[1:]
    assert len([make_config(parse(shlex.split(each)[1:]).settings) for each in commands]) == 3
    assert len(re.findall("^  --", main, re.M)) == 12
    assert sorted(re.findall(r"^  (--[\w-]+)", page, re.M)) == sorted(map(flag, [*FIELDS, "config"]))


def test_a_later_target_replaces_an_earlier_one():
    assert overridden({"cut_macs": 0.4, "seed": 1}, {"remove": 3}) == {"seed": 1, "remove": 3}


def test_the_default_folder_follows_only_what_shapes_the_result():
    same, other = make_config({"nproc": 2, "stop_after": "score"}), make_config({"seed": 1})
    assert default_folder(make_config({})) == default_folder(same) != default_folder(other)


def test_choices_match_the_tables_behind_them():
    tables = {"score": set(ESTIMATORS), "select": {"greedy", *RULES}, "optimizer": set(OPTIMIZERS)}
    assert {name: set(FIELDS[name]["enum"]) for name in tables} == tables


@pytest.mark.parametrize("words", [["--version"], ["run", "--help"], ["inspect"]])
def test_quick_commands_never_import_torch(finished, words):
    words = [*words, str(finished)] if words == ["inspect"] else words
    command = [sys.executable, "-X", "importtime", "-m", "infoprune", *words]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    assert any(text in result.stdout for text in (__version__, "--cut-macs", "layer3.2"))
    assert "argparse" in result.stderr and "torch" not in result.stderr
