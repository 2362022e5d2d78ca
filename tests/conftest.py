import gc
import os
import shutil
from types import SimpleNamespace

import pytest
import torch
from harness import QUICK, write_digits
from hypothesis import settings
from shortcuts import take_shortcuts
from toys import macs_of

from infoprune.backends.clock import Clock
from infoprune.backends.timing import Timing
from infoprune.stages import run
from infoprune.stages.cli import main
from infoprune.stages.workers.process import keep_freed_memory

settings.register_profile("seeded", derandomize=True, max_examples=20, deadline=None, database=None)
settings.load_profile("seeded")
torch.set_num_threads(1)
keep_freed_memory()
take_shortcuts()


def pytest_collection_finish():
    gc.freeze()  # Sweeping the libraries' objects for garbage would take much of the time.


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))


@pytest.fixture
def cli(capsys):
    """Runs the command line in this process."""

    def call(*words):
        capsys.readouterr()
        code = main([str(word) for word in words])
        out, err = capsys.readouterr()
        return SimpleNamespace(code=code, out=out, err=err)

    return call


@pytest.fixture
def refused(cli):
    """Checks that a command exits 2 with one message, and returns that message."""

    def call(*words):
        result = cli(*words)
        assert (result.code, result.out) == (2, ""), result.err
        assert result.err.count("error: ") == 1
        return result.err

    return call


@pytest.fixture(scope="session")
def digits(tmp_path_factory):
    return write_digits(tmp_path_factory.mktemp("data") / "digits.npz")


@pytest.fixture(scope="session")
def finished(tmp_path_factory, digits, private_cache):
    """A finished two-stage run of ResNet-20. Tests that change it take `run_copy`."""
    out = tmp_path_factory.mktemp("runs") / "finished"
    return run(
        "resnet20", digits, out=out, **QUICK | {"train_epochs": 6, "remove": 4, "stages": 2, "epochs": 4}
    )


@pytest.fixture
def run_copy(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "copy")


@pytest.fixture(scope="session")
def trained(finished, digits):
    """Settings that start from trained weights."""
    weights = finished / "stage_00" / "model.safetensors"
    return QUICK | {"model": "resnet20", "weights": weights, "data": digits, "train_epochs": None}


@pytest.fixture
def counted_clock(monkeypatch):
    """A runtime in which a model's time is its MACs and a fixed part, which the table of layers overlooks."""

    def time_served(_clock, served, _seconds):
        return Timing([macs_of(*each) / 1e6 + 0.4 for each in served], (1, 1))

    monkeypatch.setattr(Clock, "time_served", time_served)
    monkeypatch.setattr(Clock, "time_layers", lambda _, layers, *rest: [each.macs / 5e5 for each in layers])
