"""Two torchrun nodes on 127.0.0.1, which lose a worker or a whole node."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch.distributed as dist
from harness import differences, free_port, start, torchrun, victim_run, wait, wait_until

from infoprune.stages.workers.meeting import fresh_store

OWN_STORE = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}


def test_workers_never_meet_what_dead_ones_left():
    store = dist.HashStore()
    store.set("asking/1", "of a worker that died before it had an answer")

    def meet(rank, attempt):
        time.sleep(0.1 * ((rank + attempt) % 3))
        own = fresh_store(store, rank, 3, 60)
        own.set(f"address/{rank}", str(attempt))
        return [own.get(f"address/{other}").decode() for other in range(3)]

    with ThreadPoolExecutor(3) as pool:
        for attempt in range(3):
            assert list(pool.map(meet, range(3), [attempt] * 3)) == [[str(attempt)] * 3] * 3


@pytest.fixture
def node(digits, tmp_path):
    """Starts node 0, which hosts the rendezvous, or node 1."""
    port, started = free_port(), []

    def start_node(number, **environment):
        meeting = ["--rdzv-backend", "c10d", "--rdzv-endpoint", f"127.0.0.1:{port}", "--rdzv-id", "job"]
        launcher = torchrun(
            "--nnodes", 2, "--max-restarts", 1, *meeting, "--rdzv-conf", f"is_host={1 - number}"
        )
        started.append(start(victim_run(digits, tmp_path / "run"), launcher, **environment))
        return started[-1]

    yield start_node
    for each in started:
        each.kill()


def ended_alike(nodes, folder, reference):
    with ThreadPoolExecutor(2) as pool:
        outcomes = list(pool.map(wait, nodes))
    assert [code for code, _ in outcomes] == [0, 0], outcomes
    assert differences(folder, reference) == []


@pytest.mark.parametrize("killed", [pytest.param(0, marks=pytest.mark.sweep), 1])
def test_a_worker_is_killed_while_the_other_is_paused(node, tmp_path, unbroken, killed):
    """The paused one's node restarts without counting it, so the nodes' counts differ."""
    markers = [tmp_path / f"rank{rank}" for rank in (0, 1)]
    harm = {"HARM": "SIGSTOP recover 120 any", "HARM_ONCE": str(tmp_path / "rank{}")}
    nodes = [node(number, **harm) for number in (0, 1)]
    wait_until(lambda: all(each.exists() and each.read_text() for each in markers))
    os.kill(int(markers[killed].read_text()), signal.SIGKILL)
    time.sleep(3)
    os.kill(int(markers[1 - killed].read_text()), signal.SIGCONT)
    ended_alike(nodes, tmp_path / "run", unbroken(2))


def test_a_node_that_is_stopped_and_started_again(node, tmp_path, unbroken):
    first, second = (node(number, **OWN_STORE) for number in (0, 1))
    wait_until(lambda: list(tmp_path.glob("run/stage_00/progress/training-*")))
    second.terminate()
    assert wait(second)[0] != 0
    ended_alike([first, node(1, **OWN_STORE)], tmp_path / "run", unbroken(2))
