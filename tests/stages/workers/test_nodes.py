"""Two torchrun nodes on 127.0.0.1, which lose a worker or a whole node."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch.distributed as dist
from harness import differences, free_port, start, torchrun, victim_run, wait, wait_until

from infoprune.stages.workers.meeting import fresh_store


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
    """Starts node 0, which hosts the store, or node 1: as the manual does, or with ranks left to torchrun."""
    port, started = free_port(), []

    def start_node(number, backend="static", **environment):
        meeting = ["--node-rank", number, "--master-addr", "127.0.0.1", "--master-port", port]
        if backend == "c10d":
            meeting = ["--rdzv-backend", "c10d", "--rdzv-endpoint", f"127.0.0.1:{port}", "--rdzv-id", "job"]
            meeting += ["--rdzv-conf", f"is_host={1 - number}"]
        launcher = torchrun("--nnodes", 2, "--max-restarts", 1, *meeting)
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


@pytest.mark.parametrize(
    ("killed", "backend"),
    [(1, "static"), (0, "static"), (0, "c10d"), (1, "c10d")],
)
@pytest.mark.sweep
def test_a_worker_is_killed_while_the_other_is_paused(node, tmp_path, unbroken, killed, backend):
    """The paused one's node may restart without counting it, so that the nodes' counts differ."""
    markers = [tmp_path / f"rank{rank}" for rank in (0, 1)]
    harm = {"HARM": "SIGSTOP 1:training 8 any", "HARM_ONCE": str(tmp_path / "rank{}")}
    nodes = [node(number, backend, **harm) for number in (0, 1)]
    wait_until(lambda: all(each.exists() and each.read_text() for each in markers))
    os.kill(int(markers[killed].read_text()), signal.SIGKILL)
    time.sleep(3)
    os.kill(int(markers[1 - killed].read_text()), signal.SIGCONT)
    ended_alike(nodes, tmp_path / "run", unbroken(2))


@pytest.mark.parametrize("number", [signal.SIGKILL, pytest.param(signal.SIGTERM, marks=pytest.mark.sweep)])
def test_a_lost_node_rejoins(node, tmp_path, unbroken, number):
    marker = tmp_path / "marker"
    first, second = node(0), node(1, HARM="SIGSTOP 0:training 8 1", HARM_ONCE=str(marker))
    wait_until(lambda: marker.exists() and marker.read_text())
    os.kill(second.pid, number)
    os.kill(int(marker.read_text()), number if number == signal.SIGKILL else signal.SIGCONT)
    assert wait(second)[0] != 0
    ended_alike([first, node(1)], tmp_path / "run", unbroken(2))
