"""The statistic, on a simulated clock, and the runtimes that it times."""

import hashlib
import itertools
import json
import os
import subprocess
import sys
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import count

import numpy as np
import onnxruntime
import pytest
import torch
import toys
from harness import flags

from infoprune.backends import timing
from infoprune.backends.clock import Clock
from infoprune.backends.generation_clock import in_pairs
from infoprune.errors import NoisyTiming
from infoprune.language.running import Request


@pytest.fixture
def simulated(monkeypatch):
    """Times tasks of 4 and 2 ms. `delay` gives what other work adds to a pass."""
    now = [0.0]
    monkeypatch.setattr(timing, "_now", lambda: now[0])
    monkeypatch.setattr(timing, "queued_seconds", lambda: 0)

    def timed(delay):
        def task(seconds):
            now[0] += seconds + delay(seconds, now[0])

        return timing.in_turns([lambda: task(0.004), lambda: task(0.002)], 1)

    return timed


@pytest.mark.filterwarnings("error")
def test_stalls_in_most_passes_do_not_move_it(simulated):
    chance = np.random.default_rng(0)
    result = simulated(lambda seconds, _: 0.01 * chance.poisson(250 * seconds) + chance.uniform(0, 1e-5))
    assert result.ms == pytest.approx([4, 2], rel=0.01)
    assert result.interval[0] <= result.speedup <= result.interval[1] < 2.02


def test_a_model_is_not_charged_for_the_cache_that_its_rival_emptied(simulated):
    latest = []

    def refilling(seconds, _):
        latest.append(seconds)
        return 0.0003 * sum(each != seconds for each in latest[-4:])

    assert simulated(refilling).ms == pytest.approx([4, 2])


def test_noise_that_does_move_it_is_said(simulated):
    with pytest.warns(UserWarning, match="noisy.*could be 1.17× to 2.00×"):
        assert simulated(lambda _, now: 0.01 * (now > 0.1)).is_noisy


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux tells how long threads queue")
def test_threads_that_queue_for_one_core_are_noticed_and_a_lone_one_is_not():
    def timed(threads):
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})  # Of this thread, and those that it starts.
        with ThreadPoolExecutor(threads) as pool:
            blocks = [bytes(2**23)] * threads
            return timing.in_turns([lambda: list(pool.map(hashlib.sha256, blocks))], 0.2)

    with ThreadPoolExecutor(1) as pinned:
        assert not pinned.submit(timed, 1).result().crowded
        with pytest.warns(NoisyTiming, match="queue for cores"):
            assert pinned.submit(timed, 3).result().is_noisy


@pytest.mark.skipif(sys.platform != "linux", reason="Only Linux tells how long threads queue")
@pytest.mark.filterwarnings("ignore:Timing was noisy")
def test_a_busy_process_on_the_same_core_does_not_favour_the_shorter_task():
    def work(seconds):
        end = time.thread_time() + seconds
        while time.thread_time() < end:
            pass

    def timed():
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
        with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
            try:
                return timing.in_turns([lambda: work(0.02), lambda: work(0.001)], 0.5)
            finally:
                busy.kill()

    with ThreadPoolExecutor(1) as pinned:
        assert pinned.submit(timed).result().speedup == pytest.approx(20, 0.2)  # Waits would double it.


def test_noise_is_said_once_and_kept_with_the_result(trained, tmp_path, cli, counted_clock, monkeypatch):
    counted = Clock.time_served

    def crowded(*arguments):
        warnings.warn(f"Timing was noisy: {next(numbers)}", NoisyTiming, stacklevel=1)
        found = counted(*arguments)
        return found._replace(interval=(found.speedup, found.speedup), crowded=True)

    numbers = itertools.count()
    monkeypatch.setattr(Clock, "time_served", crowded)
    result = cli("run", *flags(out=tmp_path / "run", speedup=1.1, **trained))
    assert result.err.count("Timing was noisy") == 1 and next(numbers) > 3
    assert all(each in result.out for each in ("and noisy)", "disturbed the timing"))


def test_threads_are_set_for_the_timing_alone():
    seen = []
    model = toys.net(ending=lambda main, _: (seen.append(torch.get_num_threads()), main)[1])
    clock = Clock(model, torch.zeros(1, 3, 8, 8), threads=2)
    clock.time_served([clock.start], 0)
    assert (set(seen), torch.get_num_threads()) == ({2}, 1)


def test_a_run_is_timed_in_onnx_runtime(tmp_path, cli, monkeypatch):
    seen, run = set(), onnxruntime.InferenceSession.run

    def noted(session, outputs, inputs):
        if len(session.get_outputs()) == 1:  # Not the quantiser's own pass, which puts out ranges.
            seen.add((session.get_session_options().intra_op_num_threads, len(inputs["images"])))
        return run(session, outputs, inputs)

    monkeypatch.setattr(onnxruntime.InferenceSession, "run", noted)
    out = toys.prune(
        toys.net(), tmp_path / "run", runtime="onnx", latency_threads=1, latency_batch=3, train_epochs=0
    )
    assert (
        seen == {(1, 3)}
        and json.loads(cli("inspect", out, "--json").out)["clock"] == "ONNX Runtime on 1 thread"
    )


def test_a_missing_runtime_is_refused_before_any_work(tmp_path, trained, refused, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert ".[onnx]" in refused("run", *flags(out=tmp_path / "run", runtime="onnx", **trained))
    assert not (tmp_path / "run").exists()


def test_models_are_timed_with_the_kernels_that_serve_them():
    seen, model = [], torch.nn.Identity()
    model.register_forward_hook(lambda *_: seen.append(torch.are_deterministic_algorithms_enabled()))
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        clock = Clock(model, torch.zeros(1, 2))
        clock.time_served([clock.start], 0)
        assert seen and not any(seen) and torch.is_deterministic_algorithms_warn_only_enabled()
    finally:
        torch.use_deterministic_algorithms(False)


def test_requests_are_timed_truly_on_a_machine_whose_speed_wanders(monkeypatch):
    """It is up to twice as slow for a while, and each request is off by a tenth more."""
    monkeypatch.setattr("time.perf_counter", partial(next, count()))  # A turn takes a second.
    found = []
    for rng in map(np.random.default_rng, range(40)):
        slowness = iter(np.repeat(rng.uniform(1, 2, 2000), 6))

        def request(*seconds, rng=rng, slowness=slowness):
            return Request(*(next(slowness) * rng.lognormal(0, 0.1) * np.array(seconds)))

        found.append(in_pairs([partial(request, 0.3, 0.6), partial(request, 0.1, 0.3)], 20))
    assert np.mean([each.interval[0] <= 2.25 <= each.interval[1] for each in found]) >= 0.85
    assert all(each.speedup == pytest.approx(2.25, rel=0.06) for each in found)
    assert found[0].phases.prompt_speedup == pytest.approx(1.5 * found[0].phases.generation_speedup)
