from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from harness import ENVIRONMENT

from infoprune.errors import RunError
from infoprune.stages.workers import Workers


@pytest.fixture
def pair(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", ENVIRONMENT["GLOO_SOCKET_IFNAME"])
    store = dist.HashStore()
    with ThreadPoolExecutor(2) as pool:
        return list(pool.map(lambda rank: dist.ProcessGroupGloo(store, rank, 2), (0, 1)))


def failure(group):
    options = dist.AllreduceOptions()
    options.timeout = timedelta(seconds=0.2)
    with pytest.raises(RuntimeError) as caught:
        group.allreduce([torch.ones(1)], options).wait()
    return caught.value


def test_every_error_that_follows_a_time_out_is_explained(pair):
    waiting, late = pair
    # The time-out, the next operation and the late worker's operation each fail in other words.
    for error in (failure(waiting), failure(waiting), failure(late)):
        cause = Workers(torch.device("cpu"), timeout_seconds=8).root_cause(error)
        assert isinstance(cause, RunError) and "--timeout (8 s)" in str(cause), error


def test_a_models_own_time_out_is_not_blamed_on_a_worker():
    error = RuntimeError("Read timeout while fetching an image")
    assert Workers(torch.device("cpu")).root_cause(error) is error
