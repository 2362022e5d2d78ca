import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist
from harness import ENVIRONMENT, QUICK, ROOT, VICTIM, free_port, start, wait

from infoprune.errors import RunError
from infoprune.stages.workers.group import Workers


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


def on_two_ranks(words, program=(sys.executable,), **environment):
    environment |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "2"}
    ranks = [start(words, program, RANK=rank, **environment) for rank in "01"]
    return [wait(rank) for rank in ranks]


def test_every_error_that_follows_a_time_out_is_explained(pair):
    waiting, late = pair
    # The time-out, the next operation and the late worker's operation each fail in other words.
    for error in (failure(waiting), failure(waiting), failure(late)):
        cause = Workers(torch.device("cpu"), timeout_seconds=8).root_cause(error)
        assert isinstance(cause, RunError) and "--timeout (8 s)" in str(cause), error


def test_a_models_own_time_out_is_not_blamed_on_a_worker():
    error = RuntimeError("Read timeout while fetching an image")
    assert Workers(torch.device("cpu")).root_cause(error) is error


@pytest.mark.skipif(sys.platform != "linux", reason="sets the priority of single threads")
@pytest.mark.parametrize(
    ("ending", "starter", "status"),
    [
        ("finished", "infoprune", 0),
        ("failed", "infoprune", 1),
        ("finished", "caller", 0),
    ],
)
@pytest.mark.sweep
def test_lagging_gloo_threads_do_not_abort_the_exit(ending, starter, status):
    for code, output in on_two_ranks([ROOT / "tests/support/leaver.py", ending, starter]):
        assert code == status and ("cannot be multiplied" in output) == (ending == "failed"), output


def test_the_error_from_a_failed_checkpoint_does_not_keep_ddp_alive(digits, tmp_path):
    settings = QUICK | {"model": VICTIM, "data": str(digits), "out": str(tmp_path / "run")}
    script = f"""
import gc, torch, infoprune
try:
    infoprune.stages.run(**{settings!r})
except Exception as error:
    kinds = [type(each) for each in gc.get_objects()]
    print(error, "Alive:", kinds.count(torch.nn.parallel.DistributedDataParallel))
"""
    (_, first), (_, second) = on_two_ranks([script], ["forks:script"], HARM="fill-disk 0:training 8 0")
    assert "Could not write" in first and "Alive: 0" in first and "Alive: 0" in second, (first, second)
