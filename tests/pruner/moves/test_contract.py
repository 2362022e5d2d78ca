"""One contract for every architecture."""

import copy
import subprocess
import sys

import pytest
import safetensors.torch
import torch
import torchvision
from harness import ROOT
from torch import nn
from zoo import ZOO, randomise

from infoprune import find_units, remove_units, score_units
from infoprune.forward.outputs import main_output, relative_error
from infoprune.sources.weights import plain_state
from infoprune.structure.discovery import analyse
from infoprune.structure.graph import record_graph


@torch.no_grad()
def silenced(model, names, example):
    """The original with weights set to zero, which involves none of the code that removes or masks."""
    model, branches = copy.deepcopy(model), analyse(model, example).branches
    for branch in (branches[name] for name in names):
        for reader in (reader for reader in branch.readers if not reader.is_norm):
            model.get_submodule(reader.op.module).weight[:, list(reader.channels)] = 0
        for name in () if branch.is_dense else branch.parameters:
            model.get_parameter(name).zero_()
    return model


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """Whatever the tests save here must load in a new process; one process checks it all."""
    folder = tmp_path_factory.mktemp("contract")
    yield folder
    checked = subprocess.run(
        [sys.executable, ROOT / "tests/support/zoo.py", folder], capture_output=True, text=True
    )
    assert checked.returncode == 0, checked.stderr
    assert sorted(checked.stdout.split()) == sorted(path.stem for path in folder.glob("*.safetensors"))


@pytest.mark.parametrize("name", ZOO)
def test_contract(name, saved):
    factory, side, expected_count = ZOO[name]
    model = randomise(factory())
    images = torch.randn(4, 3, side, side, generator=torch.Generator().manual_seed(1))
    names = [unit.name for unit in find_units(model, images) if unit.removable]
    assert len(names) == expected_count

    # Pruned twice, so the second removal meets blocks that have already lost a unit.
    first, second = names[::3], names[1::5]
    second = [each for each in second if each not in first]
    pruned = remove_units(remove_units(model, first, images), second, images)
    with torch.no_grad():
        output = main_output(pruned(images))
        assert relative_error(output, main_output(silenced(model, first + second, images)(images))) < 1e-4
        assert relative_error(output, main_output(model(images))) > 1e-3
    before, after = analyse(model, images), analyse(pruned, images)
    assert [each for each in after.branches if each in names] == [
        each for each in names if each not in first + second
    ]
    saving = before.saving(first + second)
    assert min(saving) > 0
    assert (before.graph.macs - after.graph.macs, before.graph.params - after.graph.params) == saving
    assert torch.tensor(score_units(pruned, [(images, torch.tensor([0, 0, 1, 1]))])).isfinite().all()

    state = plain_state(pruned) | {"images": images, "logits": output}
    safetensors.torch.save_file(state, saved / f"{name}.safetensors", {"removed": " ".join(first + second)})

    for module in pruned.train().modules():
        if isinstance(module, nn.Dropout):
            module.p = 0
    main_output(pruned(images)).square().sum().backward()
    unused = {key for key, _ in model.named_parameters()} - before.graph.uses.keys()
    assert {key for key, parameter in pruned.named_parameters() if parameter.grad is None} == unused
    assert not unused or name == "hf-dinov2"  # Its mask token serves pre-training only.


def test_fused_attention_is_counted():
    model = torchvision.models.vit_b_16()
    assert record_graph(model, torch.zeros(1, 3, 224, 224)).macs == pytest.approx(17.56e9, rel=0.002)
