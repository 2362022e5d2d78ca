"""What programs written against version 0.1 rely on."""

import dataclasses
import inspect
import json
import pkgutil
from pathlib import Path

import pytest

import infoprune
from infoprune.stages.cli.parser import make_parser
from infoprune.stages.config.forms import as_record, default_folder
from infoprune.stages.config.parsing import make_config

RELEASED = Path(__file__).with_name("format_1")
SIGNATURES = {
    "infoprune:find_units": "model, example",
    "infoprune:score_units": "model, rounds, score='energy'",
    "infoprune:remove_units": "model, names, example",
    "infoprune:load": "run_dir, stage=None, *, model=None",
    "infoprune.stages:run": "model=None, data=None, *, val=None, test=None, **settings",
    "infoprune.metrics:energy_distance": "features, labels, *, biased=False, pairs='mean'",
    "infoprune.metrics:fisher_divergence": "features, labels, *, noise_variance=None",
    "infoprune.metrics:mutual_information": "features, labels, *, noise_variance=None",
    "infoprune.stages.cli:main": "words=None",
}


@pytest.mark.parametrize("name", SIGNATURES)
def test_functions(name):
    parameters = inspect.signature(pkgutil.resolve_name(name)).parameters.values()
    plain = inspect.Signature([each.replace(annotation=each.empty) for each in parameters])
    assert str(plain) == f"({SIGNATURES[name]})"


def test_a_units_fields():
    names = [field.name for field in dataclasses.fields(infoprune.Unit)]
    assert names[:5] == ["name", "macs", "params", "removable", "reason"]


@pytest.mark.parametrize("release", ["format_1", "format_2"])
def test_flags(release):
    for command, *flags in map(
        str.split, (RELEASED.with_name(release) / "flags.txt").read_text().splitlines()
    ):
        assert set(flags) <= set(make_parser()[1][command]._option_string_actions)


def test_defaults_and_the_folder_that_a_command_finds_again():
    stored, defaults = (
        json.loads((RELEASED / "hub/run.json").read_text())["config"],
        as_record(make_config({})),
    )
    given = {"model", "data", "remove", "rounds", "train_epochs", "epochs", "batch_size"}
    given |= {"optimizer"}  # Left unset, it is still Muon for images.
    assert {name for name in stored if stored[name] != defaults[name]} == given
    assert default_folder(make_config({})).name == "resnet20-digits-44136fa3"
    assert default_folder(make_config({"epochs": "3", "remove": 2})).name == "resnet20-digits-9d2bda1a"


def keys(value, path=""):
    if isinstance(value, dict):
        return {found for key in value for found in (f"{path}.{key}", *keys(value[key], f"{path}.{key}"))}
    return {found for item in value for found in keys(item, path)} if isinstance(value, list) else set()


@pytest.mark.parametrize("name", ["run.json", "units.json", "summary.json", "stage_01/stage.json"])
def test_keys_of_files(finished, name):
    old, new = (keys(json.loads((each / name).read_text())) for each in (RELEASED / "finished", finished))
    assert old - {".architecture.removed_before", ".files.greedy.npy"} <= new  # See the changelog.


def test_keys_of_commands(finished, cli):
    def printed(*words):
        return json.loads(cli(*words, "--json").out)

    view, units = printed("inspect", finished), printed("units")
    expected = [
        (printed("evaluate", finished), "top1 top5 split samples macs params latency_ms latency_batch"),
        (units, "macs params deepest_cut units"),
        (units["deepest_cut"], "units macs params"),
        (view, "folder status message next result_stage latency_batch unit_count stages change scores"),
        (view["change"], "split images top1 standard_error speedup macs_cut params_cut"),
        (
            view["scores"][0]["units"][0],
            "name score standard_error macs params state greedy_step greedy_loss",
        ),
    ]
    assert [names for found, names in expected if not set(names.split()) <= set(found)] == []
