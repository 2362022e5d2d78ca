"""Files that are written and read in parts."""

import pickle
from functools import partial

import pytest
import safetensors.torch
import torch
from torch import nn

from infoprune.errors import RunError
from infoprune.runs.weights_file import write_weights
from infoprune.stages.store import shards
from infoprune.stages.store.atomic import write_atomically
from infoprune.stages.workers.group import Workers


def test_the_library_reads_what_we_write(tmp_path):
    model = nn.Sequential(nn.Conv2d(3, 5, 3), nn.BatchNorm2d(5), nn.Linear(3, 3), nn.Linear(3, 3))
    model.to(memory_format=torch.channels_last)[3].weight = model[2].weight
    for kind in (torch.bool, torch.bfloat16, torch.uint8, torch.float64):
        model.register_buffer(str(kind)[6:] + "_values", torch.arange(3).to(kind))
    model.register_buffer("empty", torch.zeros(0, 2))
    write_atomically(tmp_path / "weights", partial(write_weights, model))
    torch.testing.assert_close(
        safetensors.torch.load_file(tmp_path / "weights"), dict(model.state_dict()), rtol=0, atol=0
    )


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


def test_the_index_of_a_strangers_shards_runs_no_code(tmp_path):
    (tmp_path / ".metadata").write_bytes(pickle.dumps(Payload(tmp_path / "ran")))
    with pytest.raises(RunError, match="index names"):
        shards.load(tmp_path, Workers(torch.device("cpu")))
    assert not (tmp_path / "ran").exists()
